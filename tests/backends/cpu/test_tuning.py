import time

import jax
import numpy as np
from support.oracle import assert_identical

import hlow
from hlow.backends.cpu import tuning
from hlow.compiler.pipeline import backend_for
from hlow.explain.record import Record
from hlow.schedule.simd.fusion import other_tile_sizes

X, W = (
    np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in [(700, 300), (300, 200)]
)
LOWERED = jax.jit(lambda x, w: abs(x @ w)).lower(X, W)


def test_the_tuner_keeps_the_tiles_that_run_fastest(monkeypatch, tmp_path):
    backend = backend_for("cpu")
    (run,) = Record(LOWERED, backend, ["plan"], stops=True).stages["plan"].kernels
    sizes = other_tile_sizes(run.schedule, backend.machine)
    assert len(sizes) >= 2 and run.schedule.launches[0].tiling.sizes not in sizes
    clock, loaded = [0.0], []

    class Timed(tuning.LoadedImage):
        """The third to be loaded, which has the second of the other sizes, takes half the time."""

        def __init__(self, *arguments):
            super().__init__(*arguments)
            loaded.append(self)

        def run(self, arguments):
            clock[0] += 1 if self is loaded[2] else 2
            return super().run(arguments)

    monkeypatch.setattr(tuning, "LoadedImage", Timed)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert_identical(hlow.compile(LOWERED, tune=True, dump=tmp_path)(X, W), abs(X @ W))
    (nests,) = tmp_path.glob("*/*nests.txt")
    assert f"sizes: {', '.join(map(str, sizes[1]))}\n" in nests.read_text()


def test_the_cache_remembers_the_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    assert_identical(hlow.compile(LOWERED, tune=True)(X, W), abs(X @ W))
    monkeypatch.delattr(tuning, "_fastest")
    assert_identical(hlow.compile(LOWERED, tune=True)(X, W), abs(X @ W))
