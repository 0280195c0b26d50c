"""Whole programs under the checker: scaled-down benchmarks are clean, and faults in their kernels are not."""

import os
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import ROOT
from support import gpu_programs as programs
from support.gpu_targets import CUDA, ROCM

import hlow
from hlow.kernel.grid import Grid

SCRIPT = ROOT / "benchmarks/gpu.py"


def race(*arguments):
    command = [sys.executable, SCRIPT, "--small", "--no-tests", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} if "--target" not in arguments else None
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        (CUDA, "softmax layer_norm_grad table_statistics transposes odd_matmul matmul_f16 conv_3x3 cumsum"),
        (CUDA, "attention_1024 message_passing spectral_filter heat_stencil gaussian_process_f64 mlp_train"),
        (ROCM, "column_softmax nbody_forces table_statistics matmul_bf16 histogram top_k kmeans"),
    ],
)
def test_scaled_down_workloads_are_clean_and_right(target, names):
    done = race("--target", target, "--rounds", "0", *names.split())
    count = len(names.split())
    assert done.returncode == 0 and f"all: {count}/{count} right" in done.stdout, done.stdout + done.stderr


def test_the_race_reports_the_matmul():
    done = race("--target", "cuda+sim", "--rounds", "1", "vendor")
    assert done.returncode == 0 and "TFLOP/s" in done.stdout and "vendor: 1/1 right, " in done.stdout


def test_the_last_mean_leaves_out_calls_that_are_short_on_both_sides(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    summary = runpy.run_path(str(SCRIPT))["format_long_summary"]
    short, won, lost = (
        {"xla": xla, "hlow": ours} for xla, ours in [(9e-4, 1e-4), (4e-3, 5e-4), (8e-4, 16e-4)]
    )
    assert summary([short, won, lost, {"error": "wrong"}]) == "over 1 ms: 2/2 right, 2.00x, worst 0.50x"
    assert summary([short]) == "over 1 ms: none"


def test_the_race_needs_a_gpu():
    done = race()
    assert done.returncode == 1 and done.stderr.startswith("gpu.py: ") and "Traceback" not in done.stderr


@pytest.mark.parametrize("target", ["cuda:sm_90+sim+check", "rocm:gfx942+sim+check"])
def test_a_generator_that_forgets_its_barriers_is_caught(target, monkeypatch):
    monkeypatch.setattr(Grid, "barrier", lambda self: None)
    x = programs.normal(96, 96)
    with pytest.raises(hlow.HlowError, match=r"kernel \w+: race: .* shared memory"):
        hlow.compile(jax.jit(jax.numpy.matmul).lower(x, x), target)(x, x)


def test_a_store_just_past_a_buffer_is_caught(monkeypatch):
    """The allocation is rounded up, so only the buffer's own size can tell."""
    store = Grid.store
    monkeypatch.setattr(
        Grid, "store", lambda b, x, pointer, *at, **mask: store(b, x, b.offset(pointer, 16), *at, **mask)
    )
    with pytest.raises(hlow.HlowError, match=r"stray access: .* offset 4000 of argument \d \(4000 bytes"):
        hlow.compile(programs.SQUARE, "cuda:sm_90+sim+check")(np.ones(1000, np.float32))
