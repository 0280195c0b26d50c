"""What the cost models let a matmul recompute, on either side of each limit."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX2, AVX512, Decisions, array
from support.oracle import assert_identical

import hlow
from hlow.hlo import ops
from hlow.passes.fusion.config import FusionConfig


def stored(function, *arguments, machine=AVX512):
    """The ops that have loops of their own."""
    nodes = Decisions(function, *arguments, machine=machine).module.entry.nodes
    return [x.op.name for node in nodes if node.op is ops.FUSION for x in FusionConfig.of(node).stages]


def scaled(x, w):
    return x @ (w * np.float32(0.5))


def masked(x, w):
    return x @ ((w >> 2) & 15).astype(np.float32)


@pytest.mark.parametrize("function", [scaled, masked])
@pytest.mark.parametrize(
    "machine, rows, side, is_stored",
    [
        (AVX2, 128, 1024, False),
        (AVX2, 256, 1024, True),
        (AVX512, 256, 1024, False),
        (AVX512, 512, 1024, True),
        (AVX512, 8, 256, True),
        (replace(AVX512, l2_bytes=8 << 20), 8, 1024, False),
    ],
)
def test_a_large_factor_of_few_rows_is_computed_as_it_is_packed(function, machine, rows, side, is_stored):
    found = stored(function, array(rows, side), array(side, side, dtype=np.int32), machine=machine)
    assert (found != ["dot"]) is is_stored
    narrow = stored(function, array(rows, side), array(side, side, dtype=np.int8), machine=machine)
    assert narrow == ["dot"]


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize(
    "factor",
    [
        lambda w: (w >> 2) & 15,
        lambda w: jnp.where(w > 0, w, -1),
        lambda w: lax.bitcast_convert_type(w, "u1").T,
    ],
)
def test_and_has_the_right_values(factor, rows):
    rng = np.random.default_rng(rows)
    x, w = rng.integers(-2, 3, (rows, 1030)).astype("f4"), rng.integers(-128, 128, (1030, 1030), "i1")
    function = jax.jit(lambda x, w: x @ factor(w).astype("f4"))
    assert_identical(hlow.compile(function.lower(x, w))(x, w) + 0, np.asarray(function(x, w)) + 0)


def test_a_costly_op_is_stored_even_then():
    assert stored(lambda x, w: x @ jnp.exp(w), array(8, 1024), array(1024, 1024)) == ["exponential", "dot"]


@pytest.mark.parametrize(
    "image, window, is_stored",
    [
        ((8, 56, 56, 64), 3, False),
        ((1, 56, 56, 64), 3, True),
        ((32, 56, 56, 8), 3, True),
        ((64, 8, 8, 64), 5, True),
    ],
    ids=["large", "in the cache", "few channels", "wide window"],
)
def test_only_a_large_image_is_padded_tile_by_tile(image, window, is_stored):
    def layer(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    assert ("pad" in stored(layer, array(*image), array(window, window, image[-1], 64))) is is_stored
