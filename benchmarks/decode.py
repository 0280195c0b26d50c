"""SmolLM2-135M on hlow and on llama.cpp, from the same weights in the same format, in tokens a second.

"prompt" reads 128 tokens in one call, and "writing" then adds 64, one to a call. The model is ordinary JAX
under `hlow.jit`, with its weights as arguments, so none is prepared beforehand. Its logits must be XLA's.
llama.cpp's need only be near them, since it rounds activations too: to 8 bits, for q8_0 and q4_0.

Needs the last part of benchmarks/requirements.txt.
"""

import argparse
import ctypes
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")
# ruff: noqa: E402

import gguf
import jax
import jax.numpy as jnp
import llama_cpp
import numpy as np
import safetensors.numpy
from agreement import require_agreement
from huggingface_hub import hf_hub_download
from outcomes import attempt
from timing import ROUNDS, take_turns
from workloads.common import grouped_attention, indices, rms_norm, rotate
from workloads.language_models import store

import hlow
from hlow.runtime.threads import thread_count

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ["f32", "bf16", "q8_0", "q4_0"]
TOKENS = {"prompt": 128, "writing": 64}
CONTEXT = 256
HEAD = 64  # features
REST_SECONDS = 0.1  # llama.cpp's idle threads spin for a while.
PEER_ERROR = {32: 0.1}  # It shows only that both run the same model.


def encoded(matrix, form):
    """Rows in the format, as GGUF has them."""
    return gguf.quants.quantize(matrix, gguf.GGMLQuantizationType[form.upper()])


def as_arrays(rows, form):
    """A quantised block is an f16 scale and then 32 codes. JAX gets an array of each."""
    if form in ("f32", "bf16"):
        return rows.view(jnp.float32 if form == "f32" else jnp.bfloat16)
    code, count = (np.int8, 32) if form == "q8_0" else (np.uint8, 16)
    blocks = rows.view([("scale", np.float16, 1), ("codes", code, count)])
    return blocks["scale"].copy(), blocks["codes"].copy()


def in_f32(matrix):
    if not isinstance(matrix, tuple):
        return matrix.astype(jnp.float32)
    scales, codes = matrix
    if codes.dtype == jnp.uint8:  # q4_0 has a block's first half in the low nibbles, with a zero point of 8.
        low, high = codes & 15, codes >> 4
        codes = jnp.concatenate([low, high], -1).astype(jnp.int8) - 8
    values = codes.astype(jnp.float32) * scales.astype(jnp.float32)
    return values.reshape(len(values), -1)


def decoder_layer(config, layer, cache, x, start):
    def times(name, rows):
        return rows @ in_f32(layer[name]).T

    places = start + jnp.arange(len(x))
    h = rms_norm(x, layer["attn_norm"], config["rms_norm_eps"])
    query, key, value = (times(f"attn_{part}", h).reshape(len(x), -1, HEAD) for part in "qkv")
    query, key = (rotate(part, places, config["rope_theta"]) for part in (query, key))
    cache = store(cache, (key, value), start)
    x += times("attn_output", grouped_attention(query, *cache, jnp.arange(CONTEXT) <= places[:, None]))
    h = rms_norm(x, layer["ffn_norm"], config["rms_norm_eps"])
    return x + times("ffn_down", jax.nn.silu(times("ffn_gate", h)) * times("ffn_up", h)), cache


def next_logits(config, weights, caches, tokens, start):
    x, filled = in_f32(jax.tree.map(lambda part: part[tokens], weights["token_embd"])), []
    for number, cache in enumerate(caches):
        prefix = f"blk.{number}."
        layer = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
        x, cache = decoder_layer(config, layer, cache, x, start)
        filled.append(cache)
    last = rms_norm(x[-1], weights["output_norm"], config["rms_norm_eps"])
    return in_f32(weights["token_embd"]) @ last, filled


class InJax:
    """Like `InLlamaCpp`, a function of tokens and the first one's place, which keeps its own caches."""

    def __init__(self, jit, config, weights):
        self.step = partial(jit(partial(next_logits, config), donate_argnums=1), weights)
        dims = CONTEXT, config["num_key_value_heads"], HEAD
        layers = range(config["num_hidden_layers"])
        self.caches = [[np.zeros(dims, np.float32) for _ in range(2)] for _ in layers]

    def __call__(self, tokens, start):
        logits, self.caches = self.step(self.caches, tokens, start)
        return np.array(logits)


class InLlamaCpp:
    def __init__(self, path, config):
        self.words = config["vocab_size"]
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise RuntimeError("llama.cpp cannot load the model")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = CONTEXT
        settings.n_threads = settings.n_threads_batch = thread_count(None)
        self.context = llama_cpp.llama_init_from_model(self.model, settings)

    def __call__(self, tokens, start):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, start, -1)
        address = tokens.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        if status := llama_cpp.llama_decode(
            self.context, llama_cpp.llama_batch_get_one(address, len(tokens))
        ):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.array(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), [self.words]))

    def close(self):
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)


def published():
    """The model's settings, and its tensors by their names in GGUF."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = safetensors.numpy.load_file(hf_hub_download(MODEL, "model.safetensors"))
    return config, {names.get_name(key.removesuffix(".weight")): x for key, x in tensors.items()}


def write_gguf(path, config, tensors, form):
    file = gguf.GGUFWriter(path, "llama")
    for add, key in [
        (file.add_vocab_size, "vocab_size"),
        (file.add_block_count, "num_hidden_layers"),
        (file.add_embedding_length, "hidden_size"),
        (file.add_feed_forward_length, "intermediate_size"),
        (file.add_head_count, "num_attention_heads"),
        (file.add_head_count_kv, "num_key_value_heads"),
        (file.add_context_length, "max_position_embeddings"),
        (file.add_layer_norm_rms_eps, "rms_norm_eps"),
        (file.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[key])
    file.add_tokenizer_model("none")
    for name, tensor in tensors.items():
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp rotates neighbours, and not a head's two halves.
            tensor = tensor.reshape(-1, 2, HEAD // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType[form.upper() if tensor.ndim == 2 else "F32"]
        file.add_tensor(f"{name}.weight", tensor, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def write(model, token):
    for place in range(TOKENS["prompt"], TOKENS["prompt"] + TOKENS["writing"]):
        token = model(token, place).argmax(keepdims=True).astype(np.int32)


def measure(config, tensors, form, rounds):
    """For each job, each contender's tokens a second."""
    tensors = {name: x.astype(np.float32) for name, x in tensors.items()}
    matrices = {name: encoded(x, form) for name, x in tensors.items() if x.ndim == 2}
    weights = jax.device_put(tensors | {name: as_arrays(rows, form) for name, rows in matrices.items()})
    prompt = indices(np.random.default_rng(0), config["vocab_size"], TOKENS["prompt"])

    def first_logits(model):
        return model(prompt, 0), model(prompt[:1], len(prompt))

    expected = first_logits(InJax(jax.jit, config, weights))
    ours = InJax(hlow.jit, config, weights)
    require_agreement(first_logits(ours), expected)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"), config, tensors | matrices, form)
        peer = InLlamaCpp(path, config)
    try:
        require_agreement(first_logits(peer), expected, PEER_ERROR)
        calls = {}
        for name, model in {"hlow": ours, "llama.cpp": peer}.items():
            calls["prompt", name] = partial(model, prompt, 0)
            calls["writing", name] = partial(write, model, prompt[:1])
        rates = {}
        for (job, name), seconds in take_turns(calls, rounds, rest=REST_SECONDS).items():
            rates.setdefault(job, {})[name] = TOKENS[job] / seconds
        return rates
    finally:
        peer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "formats", nargs="*", metavar="FORMAT", help=f"of {', '.join(FORMATS)}; by default all"
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="0 only checks the logits")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    if unknown := set(options.formats) - set(FORMATS):
        parser.error(f"there is no format {min(unknown)}")
    llama_cpp.llama_backend_init()
    llama_cpp._logger.set_verbose(False)
    (config, tensors), rows = published(), {}
    print(f"{'':14}{'hlow':>10}{'llama.cpp':>10}")
    for form in options.formats or FORMATS:
        row = rows[form] = attempt(measure, config, tensors, form, options.rounds)
        if "error" in row or not row:
            print(f"{form:6}{row.get('error', 'right')}", flush=True)
            continue
        for job, rates in row.items():
            ours, theirs = rates["hlow"], rates["llama.cpp"]
            print(f"{form:6}{job:8}{ours:10.1f}{theirs:10.1f}{ours / theirs:7.2f}x", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return any("error" in row for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
