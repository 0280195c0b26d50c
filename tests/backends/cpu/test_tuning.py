import jax
import numpy as np
import pytest
from support.oracle import assert_identical

import hlow
from hlow.backends.cpu import tuning
from hlow.codegen.simd.tiling import VARIANTS

X, W = (
    np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in [(700, 300), (300, 200)]
)
LOWERED = jax.jit(lambda x, w: (y := abs(x @ w), y.sum(0))).lower(X, W)
WANT = abs(X @ W), abs(X @ W).sum(0)


@pytest.mark.parametrize("variant", range(len(VARIANTS)))
def test_every_variant_is_right(variant, monkeypatch):
    monkeypatch.setattr(tuning, "_fastest", lambda *_: variant)
    assert_identical(hlow.compile(LOWERED, tune=True)(X, W), WANT)


def test_the_cache_remembers_the_choice(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    assert_identical(hlow.compile(LOWERED, tune=True)(X, W), WANT)
    monkeypatch.delattr(tuning, "_fastest")
    assert_identical(hlow.compile(LOWERED, tune=True)(X, W), WANT)
