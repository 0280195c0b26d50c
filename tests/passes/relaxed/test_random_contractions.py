"""Random dots and convolutions with every rewrite that applies, whether or not it gains, against XLA."""

import jax
import numpy as np
import pytest
from support.decisions import ZEN_5, Decisions
from support.oracle import assert_close
from support.random_contractions import random_convolution, random_einsum, random_use, whole

from hlow.passes import relaxed as relaxing
from hlow.passes.relaxed import bf16_products, rounded_activations, winograd

CASES = 3


def with_integer_weights(rng):
    product, (left, right) = random_einsum(rng)
    scale = rng.uniform(0.5, 2, [size if rng.random() < 0.3 else 1 for size in right]).astype(np.float32)
    return (lambda x, w: product(x, (w.astype(np.int8).astype(np.float32) - 1) * scale)), (left, right)


def small_filters(rng):
    while True:
        product, (image, taps) = random_convolution(rng)
        if taps.count(3) >= 2 and "window_strides=(1, 1)" in str(
            jax.make_jaxpr(product)(np.ones(image), np.ones(taps))
        ):
            return product, (image, taps)


@pytest.mark.parametrize(
    "rewrite, make, tolerance",
    [
        (bf16_products, random_einsum, 0),
        (bf16_products, random_convolution, 0),
        (rounded_activations, with_integer_weights, 0.03),
        (winograd, small_filters, 1e-4),
    ],
)
def test_against_xla(relaxed, monkeypatch, rewrite, make, tolerance):
    monkeypatch.setattr(relaxing, "_REWRITES", [rewrite.offer])
    monkeypatch.setattr(relaxing, "_LEAST_GAIN", 0)
    used = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        product, shapes = make(rng)
        function, arguments = product, [whole(rng, shape, np.float32) for shape in shapes]
        if rewrite is bf16_products and rng.random() < 0.5:  # Its small whole numbers stay exact.
            function, arguments = random_use(rng, product, *arguments)
        if Decisions(function, *arguments, machine=ZEN_5, relaxed=True).relaxations:
            got, _ = relaxed(function, *arguments, machine=ZEN_5)
            assert_close(got, jax.jit(function)(*arguments), tolerance)
            if (used := used + 1) == CASES:
                break
    assert used == CASES
