"""Every row of the table that a CPU here or under qemu can run, against NumPy in 64 bits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.random_contractions import random_convolution, random_einsum, random_use, whole
from support.shipping_tools import need_target

import hlow
from hlow.compiler.pipeline import backend_for
from hlow.explain.record import emit
from hlow.hlo import dtypes
from hlow.kernel.matrix_instructions import INSTRUCTIONS
from hlow.target.matrix_units import MATRIX_UNITS

ARM = [
    ("+dotprod", "s8", "s8", "sdot"),
    ("+dotprod", "u8", "u8", "udot"),
    ("+dotprod", "u8", "s8", "sdot"),
    ("+dotprod", "s8", "u8", "udot"),
    ("+dotprod+i8mm", "s8", "s8", "smmla"),
    ("+i8mm", "u8", "u8", "ummla"),
    ("+i8mm", "u8", "s8", "usmmla"),
    ("+i8mm", "s8", "u8", "ummla"),
    ("+bf16", "bf16", "bf16", "bfmmla"),
]


def factor(rng, shape, name):
    dtype = dtypes.BY_NAME[name].numpy
    if name == "bf16":
        return whole(rng, shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def matmul(x, w):
    total = "f32" if x.dtype == jnp.bfloat16 else "s32"
    shapes = [f"{dtypes.from_numpy(each.dtype)}{list(each.shape)}" for each in (x, w)]
    return f"""ENTRY e {{
      x = {shapes[0]} parameter(0)
      w = {shapes[1]} parameter(1)
      ROOT y = {total}[{len(x)},{len(w)}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
    }}"""


def check(x, w, target, instruction):
    need_target("aarch64")
    got = hlow.compile(matmul(x, w), target)(x, w)
    np.testing.assert_array_equal(got, x.astype(np.float64) @ w.astype(np.float64).T)
    assert re.search(rf"\s{instruction}\s+v\d+\.4s", emit(matmul(x, w), backend_for(target), "asm").decode())


def test_each_row_for_a_cpu_has_its_instruction_and_is_of_a_kind_that_the_microkernel_knows():
    units = [unit for unit in MATRIX_UNITS if not unit.warp_columns and not unit.tile_side]
    assert {unit.instruction for unit in units} == set(INSTRUCTIONS)
    for unit in units:
        left, right = dtypes.BY_NAME[unit.left], dtypes.BY_NAME[unit.right]
        assert unit.rows in (1, 2) and left.bits == right.bits == 32 * unit.rows / unit.parts < 32, unit
        assert left.is_integer or left is right is dtypes.BF16, unit
        assert left.bits == 8 or not unit.flips_left, unit


@pytest.mark.parametrize("rows, depth, columns", [(64, 128, 48), (37, 133, 23), (41, 200, 6), (45, 2500, 44)])
@pytest.mark.parametrize("features, left, right, instruction", ARM)
def test_arm(features, left, right, instruction, rows, depth, columns):
    rng = np.random.default_rng(rows)
    check(
        factor(rng, (rows, depth), left),
        factor(rng, (columns, depth), right),
        "aarch64" + features,
        instruction,
    )


@pytest.mark.parametrize(
    "left, right, instruction", [("s8", "s8", "sdot"), ("u8", "s8", "sdot"), ("bf16", "bf16", "bfdot")]
)
def test_a_few_rows_on_arm_take_the_unit_of_one_row(left, right, instruction):
    rng = np.random.default_rng(0)
    check(
        factor(rng, (3, 520), left), factor(rng, (50, 520), right), "aarch64+dotprod+i8mm+bf16", instruction
    )


@pytest.mark.parametrize("depth", [6, 8])
def test_a_sum_that_would_be_one_word_takes_a_smaller_unit(depth):
    rng = np.random.default_rng(0)
    check(factor(rng, (64, depth), "s8"), factor(rng, (32, depth), "s8"), "aarch64+dotprod+i8mm", "sdot")


def test_bfmmla_stays_within_an_ulp_for_each_addition():
    need_target("aarch64")
    x, w = np.random.default_rng(0).random((2, 40, 512)).astype(jnp.bfloat16)
    got = hlow.compile(matmul(x, w), "aarch64+bf16")(x, w)
    np.testing.assert_allclose(got, x.astype(np.float64) @ w.astype(np.float64).T, rtol=32 * 2.0**-23)


@pytest.mark.parametrize("seed", range(27))
def test_random_contractions_on_arm(seed):
    need_target("aarch64")
    rng, (features, *types, _) = np.random.default_rng(seed), ARM[seed % len(ARM)]
    product, shapes = (random_einsum if seed % 2 else random_convolution)(rng)
    x, w = (factor(rng, *pair) for pair in zip(shapes, types))
    wide = np.float32 if "bf16" in types else np.int32
    function, arguments = random_use(rng, lambda *xs: product(*(jnp.astype(x, wide) for x in xs)), x, w)
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    got = hlow.compile(lowered, "aarch64" + features)(*arguments)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, lowered.compile()(*arguments))), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_feature_of_another_processor_is_refused():
    with pytest.raises(hlow.HlowError, match=r"unknown feature \+i8mm in 'riscv64\+i8mm'"):
        hlow.compile("ENTRY e { ROOT x = f32[] parameter(0) }", "riscv64+i8mm")


@pytest.mark.parametrize("target", ["cpu", "aarch64+dotprod", "aarch64+i8mm"])
@pytest.mark.parametrize("left, right", [("s8", "s8"), ("u8", "s8"), ("s8", "u8"), ("u8", "u8")])
def test_a_right_factor_that_comes_in_words(target, left, right):
    need_target("aarch64")
    rng, parts = np.random.default_rng(0), 8 if "i8mm" in target else 4
    x, w = factor(rng, (64, 64, parts), left), factor(rng, (64, 256, parts), right)
    text = f"""ENTRY e {{
      x = {left}[64,64,{parts}] parameter(0)
      w = {right}[64,256,{parts}] parameter(1)
      ROOT y = s32[64,256] dot(x, w), lhs_contracting_dims={{1,2}}, rhs_contracting_dims={{0,2}}
    }}"""
    np.testing.assert_array_equal(
        hlow.compile(text, target)(x, w), np.einsum("mkp,knp->mn", x.astype(int), w.astype(int))
    )
