import runpy
import subprocess
import sys

import jax
import numpy as np
import scipy.special
from support import ROOT

import hlow


def test_softmax():
    x = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    expected = scipy.special.softmax(x.astype(np.float64), axis=1)
    np.testing.assert_allclose(hlow.compile(ROOT / "examples/softmax.hlo")(x), expected, rtol=1e-6)


def test_a_tiny_gpt2_generates_what_xla_does_without_a_cache():
    example = runpy.run_path(str(ROOT / "examples/gpt2.py"))
    rng, width = np.random.default_rng(0), 24
    shapes = {"wte": (101, width), "wpe": (32, width), "ln_f": (width,)}
    for n in range(2):
        shapes |= {f"h.{n}.ln_1": (width,), f"h.{n}.ln_2": (width,)}
        shapes |= {f"h.{n}.attn.c_attn": (width, 3 * width), f"h.{n}.attn.c_proj": (width, width)}
        shapes |= {f"h.{n}.mlp.c_fc": (width, 4 * width), f"h.{n}.mlp.c_proj": (4 * width, width)}
    weights = {f"{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {
        f"{name}.bias": rng.standard_normal(shape[-1], np.float32) / 10 for name, shape in shapes.items()
    }
    config, prompt = {"n_head": 3, "n_embd": width, "n_layer": 2}, [5, 17, 99]

    text, _ = example["generate"](hlow.jit, weights, config, prompt, 12)
    assert text == example["generate"](jax.jit, weights, config, prompt, 12)[0]
    assert len(set(text)) > 2
    empty = np.zeros((2, 2, 14, 3, 8), np.float32)
    last, _ = jax.jit(example["forward"], static_argnames="heads")(
        weights, empty, np.array(prompt + text[:-1]), 0, heads=3
    )
    assert last.item() == text[-1]


def test_the_benchmark_of_matrix_units_runs():
    command = [sys.executable, ROOT / "benchmarks/matrix_units.py", "p@v", "--rounds", "0"]
    assert "3/3 right" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_race_runs():
    command = [sys.executable, ROOT / "benchmarks/race.py", "--check-only", "mlp_train", "cumsum"]
    assert "all: 2/2 right" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
