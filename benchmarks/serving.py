"""Published models on inputs whose sizes change: an embedding service, and `generate()` with its own cache.

The service gets five requests to warm up, then 200 of sizes that it has not seen. Its time is their total,
with any compiling that they set off. Contenders take turns by twenties. Generation repeats its first request,
then takes two with other prompts.

Needs `pip install torch transformers onnx onnxscript onnxruntime`.
"""

import contextlib
import copy
import io
import itertools
import logging
import os
import random
import sys
import tempfile
import time
import warnings

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")
# ruff: noqa: E402

import numpy as np
import onnxruntime
import torch
import transformers

import hlow
from hlow.runtime.threads import thread_count

THREADS = thread_count(None)
WARM_UP = [(2, 12), (4, 30), (1, 9), (1, 50), (7, 100)]
BATCHES, LENGTHS, REQUESTS, TURN = range(1, 9), range(4, 129), 200, 20
REST_SECONDS = 0.25  # Idle threads spin for a while.
PROMPTS = ["Why is the sky blue?", "Name three rivers, and say where each one ends.", "Write a poem on rain."]
NEW_TOKENS = 64


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


def request(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length * 3 // 4 :] = 0
    return torch.randint(1000, 20000, (batch, length)), mask


def encoders(folder):
    model = Encoder().eval()
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    program = torch.export.export(model, request(2, 12), dynamic_shapes=(axes, axes))
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(program, f=f"{folder}/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(
        f"{folder}/model.onnx", options, providers=["CPUExecutionProvider"]
    )
    exported = hlow.compile(program)
    return {
        "eager": model,
        "hlow, torch.compile": torch.compile(model, backend="hlow"),
        "onnxruntime": lambda ids, mask: session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0],
        "hlow, exported": lambda ids, mask: exported(ids.numpy(), mask.numpy()),
    }


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def embeddings():
    unseen = [dims for dims in itertools.product(BATCHES, LENGTHS) if dims not in WARM_UP]
    requests = [request(*dims) for dims in random.Random(0).sample(unseen, REQUESTS)]
    with tempfile.TemporaryDirectory() as folder:
        contenders = encoders(folder)
    for dims, encode in itertools.product(WARM_UP, contenders.values()):
        encode(*request(*dims))
    totals = dict.fromkeys(contenders, 0.0)
    for first in range(0, REQUESTS, TURN):
        expected = None
        for name, encode in contenders.items():
            time.sleep(REST_SECONDS)
            seconds, results = zip(*(timed(encode, *each) for each in requests[first : first + TURN]))
            totals[name] += sum(seconds)
            expected = expected or results
            for found, wanted in zip(results, expected):
                np.testing.assert_allclose(found, wanted, atol=1e-4, err_msg=name)
    for name, seconds in totals.items():
        print(f"MiniLM   {name:20}{seconds / REQUESTS * 1e3:7.1f} ms each {totals['eager'] / seconds:6.2f}x")


def generation():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    compiled = copy.deepcopy(eager)
    compiled.forward = torch.compile(compiled.forward, backend="hlow")
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    for prompt in [PROMPTS[0], *PROMPTS]:
        inputs = tokenizer(prompt, return_tensors="pt")
        slow, wanted = timed(eager.generate, **inputs, **settings)
        time.sleep(REST_SECONDS)
        quick, found = timed(compiled.generate, **inputs, **settings)
        assert torch.equal(found, wanted), "the tokens differ"
        times = f"eager {slow / NEW_TOKENS * 1e3:6.1f}, hlow {quick / NEW_TOKENS * 1e3:6.1f} ms a token"
        print(f"SmolLM2  {inputs['input_ids'].shape[1]:3} tokens of prompt: {times} {slow / quick:6.2f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(THREADS)
    with torch.no_grad():
        for job in (embeddings, generation):
            if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
                job()
