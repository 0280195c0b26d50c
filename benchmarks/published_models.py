"""Race hlow against the runtimes that people deploy, on published models.

Every contender starts from the same float32 model, as `torch.export` captures it, with constant weights and
all the cores. For a name that ends in `_bf16` or `_int8`, each narrows it with its own tools. They take turns
in rounds. The ratio is the fastest peer's time over hlow's: more than 1 means that hlow is ahead. The exit
status is 1 if a model fails, or if a contender is too far from eager torch in float32.

Needs `pip install jax torch torchao transformers onnx onnxscript onnxruntime openvino`.
"""

import argparse
import contextlib
import copy
import io
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stub, and reports nothing.
# ruff: noqa: E402

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from outcomes import attempt, tally
from timing import ROUNDS, take_turns
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

import hlow
from hlow.readers.aten.types import to_array
from hlow.runtime.threads import thread_count

ROUND_SECONDS = 0.4  # Two calls or more of the slowest model.
REST_SECONDS = 0.25  # ONNX Runtime's and OpenVINO's idle threads spin for a long time.
THREADS = thread_count(None)


def tokens(batch, length):
    """All but the first sequence are padded, so that the mask matters."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length * 3 // 4 :] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def spectrogram():
    return {"input_features": torch.randn(1, 80, 3000)}


def load(repository):
    model = transformers.AutoModel.from_pretrained(repository, dtype=torch.float32).eval()
    model.config.use_cache = False
    return model


MODELS = {
    "minilm_query": lambda: (load("sentence-transformers/all-MiniLM-L6-v2"), tokens(1, 16)),
    "minilm_batch": lambda: (load("sentence-transformers/all-MiniLM-L6-v2"), tokens(16, 128)),
    "bert_base": lambda: (load("google-bert/bert-base-uncased"), tokens(1, 128)),
    "resnet50": lambda: (load("microsoft/resnet-50"), image()),
    "vit_base": lambda: (load("google/vit-base-patch16-224"), image()),
    "whisper_encoder": lambda: (load("openai/whisper-tiny").encoder, spectrogram()),
}


class FirstOutput(torch.nn.Module):
    """Gives a model the one signature that every exporter takes: tensors by position, and one result."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)))[0]


def with_onnx_runtime(path, arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {parameter.name: array for parameter, array in zip(session.get_inputs(), arrays)}
    return lambda: session.run(None, feed)[0]


def with_openvino(path, arrays, precision):
    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # The default is bf16, where the processor has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def f32_peers(path, arrays):
    return {"onnxruntime": with_onnx_runtime(path, arrays), "openvino": with_openvino(path, arrays, "f32")}


def bf16_peers(path, arrays):
    return {"openvino": with_openvino(path, arrays, "bf16")}


def int8_peers(path, arrays):
    """ONNX Runtime, with and without the fusions that it advises for a transformer before quantising."""
    plain = onnx.load(path)
    del plain.graph.value_info[:]  # The quantiser transposes weights, and would trip over their old shapes.
    fused = optimize_model(copy.deepcopy(plain), "bert", opt_level=0).model
    if all(each.domain != "com.microsoft" for each in fused.opset_import):
        fused.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    peers = {}
    for name, model in ("onnxruntime", plain), ("onnxruntime_fused", fused):
        quantization.quantize_dynamic(
            model,
            f"{path}.{name}",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        peers[name] = with_onnx_runtime(f"{path}.{name}", arrays)
    return peers


def in_bf16(model, inputs):
    return model.bfloat16(), tuple(x.bfloat16() if x.is_floating_point() else x for x in inputs)


def in_int8(model, inputs):
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return model, inputs


class Format(NamedTuple):
    narrow: Callable  # the model and its inputs, for hlow and eager torch
    peers: Callable


F32 = Format(lambda model, inputs: (model, inputs), f32_peers)
BF16 = Format(in_bf16, bf16_peers)
INT8 = Format(in_int8, int8_peers)

# The number is the error allowed against float32: relative, in the 2-norm. At 1e-4 a peer that used bf16
# would fail. The others are under twice what eager torch shows in that format: 0.013, 0.084 and 0.11.
RACES = {name: (build, F32, 1e-4) for name, build in MODELS.items()} | {
    "bert_base_bf16": (MODELS["bert_base"], BF16, 0.02),
    "resnet50_bf16": (MODELS["resnet50"], BF16, 0.15),  # Its features of a random image are sensitive.
    "bert_base_int8": (MODELS["bert_base"], INT8, 0.16),  # One scale serves its outliers badly.
}


def errors(calls, expected, allowed):
    found = {}
    for contender, call in calls.items():
        result = np.asarray(call(), np.float64)
        if result.shape != expected.shape:
            raise ValueError(f"{contender}'s result has the shape {result.shape}")
        found[contender] = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
        if not found[contender] <= allowed:
            raise ValueError(f"{contender}'s result is off by {found[contender]:.1e}")
    return found


@torch.no_grad()
def measure(build, number_format, allowed_error, rounds, onnx_path):
    torch.manual_seed(0)
    model, named = build()
    model, inputs = FirstOutput(model, list(named)).eval(), tuple(named.values())
    expected = model(*inputs).numpy()
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(torch.export.export(model, inputs), f=onnx_path)
        peers = number_format.peers(onnx_path, list(map(to_array, inputs)))

    model, inputs = number_format.narrow(model, inputs)
    arrays = list(map(to_array, inputs))
    program = torch.export.export(model, inputs)
    start = time.perf_counter()
    executable = hlow.compile(program)
    row = {"compile": time.perf_counter() - start}

    calls = {"hlow": lambda: executable(*arrays), **peers, "eager": lambda: to_array(model(*inputs))}
    row["errors"] = errors(calls, expected, allowed_error)
    if times := take_turns(calls, rounds, ROUND_SECONDS, REST_SECONDS):
        fastest_peer = min(seconds for contender, seconds in times.items() if contender != "hlow")
        row |= {"seconds": times, "ratio": fastest_peer / times["hlow"]}
    return row


def format_row(row):
    if "error" in row:
        return "FAILED " + row["error"]
    text = f"compile {row['compile']:4.1f} s"
    if "seconds" in row:
        times = "  ".join(
            f"{contender} {seconds * 1e3:7.1f}" for contender, seconds in row["seconds"].items()
        )
        text += f"   {times} ms {row['ratio']:6.2f}x"
    return text + "   errors: " + "  ".join(f"{who} {error:.1e}" for who, error in row["errors"].items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(RACES)}")
    parser.add_argument("--check-only", action="store_true", help="compare results, but time no runs")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(RACES):
        parser.error(f"there is no {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(THREADS)
    rows = {}
    for name in options.names or RACES:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = attempt(
                measure, *RACES[name], 0 if options.check_only else ROUNDS, f"{folder}/model.onnx"
            )
        print(f"{name:18}{format_row(rows[name])}", flush=True)
    summary = tally(rows.values())
    if ratios := [row["ratio"] for row in rows.values() if "ratio" in row]:
        summary += (
            f", {statistics.geometric_mean(ratios):.2f}x over the fastest peer, worst {min(ratios):.2f}x"
        )
    print(summary)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
