"""Tiled products on simulated GPUs, on whole numbers so that any order of a sum is exact."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.grid_devices import DEVICES, lowered, run_on, xla_results
from support.oracle import assert_close
from support.random_contractions import random_convolution, random_einsum, random_use, whole


def check(device, function, arguments):
    program = lowered(function, *arguments)
    assert_close(run_on(device, program, arguments), xla_results(program, arguments), tolerance=0)


@pytest.mark.parametrize(
    "seed", [*range(0, 24, 2), 1, 5, 7, 9, 11, 13, 17]
)  # The simulator is slow on the rest.
def test_random_contractions(seed):
    rng = np.random.default_rng(seed)
    product, shapes = (random_einsum if seed % 2 else random_convolution)(rng)
    dtype = rng.choice([np.float32] * 4 + [np.float64] + [np.int32] * (seed % 2))
    check(list(DEVICES)[seed % 3], *random_use(rng, product, *(whole(rng, shape, dtype) for shape in shapes)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "formula, sizes, dtype",
    [
        ("mk,kn->mn", (256, 128, 96), jnp.bfloat16),
        ("km,nk->mn", (136, 72, 104), np.float16),
        ("mk,nk->mn", (35, 51, 77), jnp.bfloat16),
        ("km,kn->mn", (7, 20, 3000), np.float16),
        ("mk,kn->mn", (256, 256, 24), np.float32),
    ],
)
def test_every_layout_with_an_epilogue(formula, sizes, dtype, device):
    rng, size = np.random.default_rng(0), dict(zip("mnk", sizes))
    x, w = (whole(rng, [size[d] for d in term], dtype) for term in formula[:5].split(","))

    def layer(x, w, bias):
        y = jnp.einsum(formula, x, w, preferred_element_type=np.float32)
        return jnp.maximum(y + bias, 0).astype(dtype)

    check(device, layer, [x, w, whole(rng, size["n"], np.float32)])


@pytest.mark.parametrize("channels", [3, 16])
def test_a_padded_convolution_on_tensor_cores(channels):
    def convolve(x, w):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, layout, preferred_element_type="f")

    rng = np.random.default_rng(0)
    check(
        "nvidia",
        convolve,
        [whole(rng, s, jnp.bfloat16) for s in [(2, 9, 11, channels), (3, 3, channels, 24)]],
    )


def test_an_infinity_stays_in_its_own_row():
    x, w = np.ones((20, 13), np.float32), np.ones((13, 20), np.float32)
    x[3, 12] = w[12, 19] = np.inf
    check("nvidia", jnp.matmul, [x, w])
