import numpy as np
import pytest

import hlow
from hlow.hlo import ops
from hlow.hlo.rewrite import bind_parameters
from hlow.passes.precompute import precompute

_ADD = "add {{ a = {0}[] parameter(0)\n b = {0}[] parameter(1)\n ROOT s = {0}[] add(a, b) }}"
CODES = np.random.default_rng(0).integers(-128, 128, (300, 200)).astype(np.int8)


def precomputed(weights, body, total="s32"):
    """The root of a program on one constant, w."""
    name = {"int8": "s8", "float32": "f32"}[weights.dtype.name]
    text = f"HloModule m\n{_ADD.format(total)}\nENTRY e {{ w = {name}[300,200] parameter(0)\n{body} }}"
    return precompute(bind_parameters(hlow.parse(text), {0: weights})).entry.root


def column_sums(total):
    return f"""wide = {total}[300,200] convert(w)
        zero = {total}[] constant(0)
        ROOT sums = {total}[200] reduce(wide, zero), dimensions={{0}}, to_apply=add"""


def test_column_sums_of_large_weights_are_a_constant():
    np.testing.assert_array_equal(precomputed(CODES, column_sums("s32")).value, CODES.sum(0))


def test_weights_are_rounded_once():
    weights = CODES / np.float32(7)
    root = precomputed(weights, "ROOT narrow = f16[300,200] convert(w)")
    np.testing.assert_array_equal(root.value, weights.astype(np.float16))


@pytest.mark.parametrize(
    "body, total", [(column_sums("f32"), "f32"), ("ROOT wide = bf16[300,200] convert(w)", "s32")]
)
def test_sums_of_floats_and_wider_weights_are_left(body, total):
    assert precomputed(CODES, body, total).op is not ops.CONSTANT
