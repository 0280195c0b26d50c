"""Inference on three published models: hlow against eager torch and Inductor. Needs `transformers`.

Each contender runs in a forked process of its own with empty caches, so that none inherits another's traces
or spinning threads. Cold time is the first call: tracing, compiling and one run.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from timing import one_round

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "resnet50": ("microsoft/resnet-50", transformers.AutoModelForImageClassification),
}
CONTENDERS = ("eager", "hlow", "inductor")
TOKENS = 128
THREADS = torch.get_num_threads()
loaded = {}  # what the forked processes inherit


def load(name, batch):
    repository, kind = MODELS[name]
    model = kind.from_pretrained(repository).eval()
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}
    tokens = torch.randint(model.config.vocab_size, (batch, TOKENS))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}


def measure(contender, seconds, cache):
    """The cold time, the median time of a call, and the result."""
    os.environ["HLOW_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ["HLOW_THREADS"] = str(THREADS)
    torch.set_num_threads(THREADS)
    warnings.filterwarnings("error", "hlow leaves")
    model, inputs = loaded["model"]

    with torch.no_grad():
        start = time.perf_counter()
        if contender != "eager":
            model = torch.compile(model, backend=contender, fullgraph=True)
        result = model(**inputs)[0]
        cold = time.perf_counter() - start
        return cold, one_round(lambda: model(**inputs), seconds), result.numpy()


def in_own_process(contender, seconds):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, contender, seconds, cache).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="for timing each contender on each model")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"unknown model {min(unknown)}")

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, {THREADS} threads, batch {arguments.batch}, {TOKENS} tokens")
    print(f"{'model':12}{'contender':10}{'call, ms':>10}{'cold, s':>10}{'error':>10}")
    ratios = {contender: [] for contender in CONTENDERS}
    for name in arguments.models or MODELS:
        loaded["model"], rows = load(name, arguments.batch), {}
        for contender in CONTENDERS:
            cold, call, result = rows[contender] = in_own_process(contender, arguments.seconds)
            expected = rows["eager"][2]
            error = abs(result - expected).max() / abs(expected).max()
            print(f"{name:12}{contender:10}{call * 1e3:10.1f}{cold:10.1f}{error:10.0e}", flush=True)
            if not error < 1e-4:
                sys.exit(f"{contender} disagrees with eager torch")
        for contender in CONTENDERS:
            ratios[contender].append(rows[contender][1] / rows["hlow"][1])
    for peer in ("eager", "inductor"):
        print(f"hlow's speed over {peer}'s, geometric mean: {statistics.geometric_mean(ratios[peer]):.2f}")


if __name__ == "__main__":
    main()
