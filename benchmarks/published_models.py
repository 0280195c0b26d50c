"""Race hlow against the runtimes that people deploy, on published models.

Every contender gets the same float32 model, as `torch.export` captures it, with constant weights and all the
cores. They take turns in rounds. The ratio is the fastest peer's time over hlow's: more than 1 means that
hlow is ahead. The exit status is 1 if a model fails, or if a contender disagrees with eager torch.

Needs `pip install jax torch transformers onnx onnxscript onnxruntime openvino`.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stub, and reports nothing.
# ruff: noqa: E402

import onnxruntime
import openvino
import torch
import transformers
from agreement import require_agreement
from outcomes import attempt, tally
from timing import ROUNDS, take_turns

import hlow
from hlow.runtime.threads import thread_count

ROUND_SECONDS = 0.4  # Two calls or more of the slowest model.
REST_SECONDS = 0.25  # ONNX Runtime's and OpenVINO's idle threads spin for a long time.
ALLOWED_ERROR = {32: 1e-4}  # Tight enough to catch a peer that computes in bf16.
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


def with_openvino(path, arrays):
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16, where the processor has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


@torch.no_grad()
def measure(build, rounds, onnx_path):
    torch.manual_seed(0)
    model, named = build()
    model, inputs = FirstOutput(model, list(named)).eval(), tuple(named.values())
    arrays = [tensor.numpy() for tensor in inputs]
    program = torch.export.export(model, inputs)

    start = time.perf_counter()
    executable = hlow.compile(program)
    row = {"compile": time.perf_counter() - start}
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(program, f=onnx_path)
    calls = {
        "hlow": lambda: executable(*arrays),
        "onnxruntime": with_onnx_runtime(onnx_path, arrays),
        "openvino": with_openvino(onnx_path, arrays),
        "eager": lambda: model(*inputs).numpy(),
    }

    expected = calls["eager"]()
    for contender, call in calls.items():
        try:
            require_agreement(call(), expected, ALLOWED_ERROR)
        except ValueError as error:
            raise ValueError(f"{contender}'s {error}") from None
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
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--check-only", action="store_true", help="compare results, but time no runs")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(THREADS)
    rows = {}
    for name in options.names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = attempt(
                measure, MODELS[name], 0 if options.check_only else ROUNDS, f"{folder}/model.onnx"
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
