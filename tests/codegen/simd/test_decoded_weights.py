"""Quantised weights, however they are spelled: right, decoded inside their matmul, and never stored wide."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import amx
from support.cpu_targets import CPU_TARGETS, MACHINES
from support.decisions import AVX2, AVX512, Decisions
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_decodings import random_product
from support.weight_formats import FORMATS

import hlow
from hlow.schedule.simd.dot_products import DotProducts

each_format = pytest.mark.parametrize("name", FORMATS)


def layer(name, rows, outputs, inputs):
    """The function, its arguments, and the decoded weights."""
    rng = np.random.default_rng(0)
    stored, decode = FORMATS[name](rng, outputs, inputs)
    x = rng.standard_normal((*rows, inputs), np.float32)
    return (lambda x, *stored: x @ decode(jnp, *stored).T), (x, *stored), decode(np, *stored)


def assert_close(got, x, weights):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    np.testing.assert_array_less(np.abs(got - x @ weights.T), 1e-6 * (np.abs(x) @ np.abs(weights.T)))


@each_format
@pytest.mark.parametrize("rows", [(), (3,), (40,)], ids=str)
def test_products_agree_with_float64_and_stay_inside_their_arrays(name, rows):
    rng = np.random.default_rng([list(FORMATS).index(name), *rows])
    outputs, inputs = int(rng.choice([130, 192, 257])), 128 * int(rng.choice([3, 9, 19]))
    function, arguments, weights = layer(name, rows, outputs, inputs)
    module, machine = hlow.parse(jax.jit(function).lower(*arguments)), MACHINES[rng.integers(len(MACHINES))]
    (got,) = run_guarded(module, machine, arguments, at_end=rng.random() < 0.7)
    assert_close(got, arguments[0], weights)


@each_format
@pytest.mark.parametrize("target", CPU_TARGETS)
def test_a_unit_vector_picks_the_very_weights(name, target):
    _, (x, *stored), weights = layer(name, (), 128, 256)
    decode = FORMATS[name](np.random.default_rng(0), 128, 256)[1]
    product = hlow.compile(jax.jit(lambda x, *stored: decode(jnp, *stored) @ x).lower(x, *stored), target)
    columns = [product(unit, *stored) for unit in np.eye(256, dtype=np.float32)]
    assert_identical(np.stack(columns, 1) + 0, weights + 0)


@each_format
@pytest.mark.parametrize("rows", [1, 6, 300])
def test_no_widened_weight_is_stored(name, rows):
    function, arguments, weights = layer(name, (rows,), 1024, 1024)
    found = Decisions(function, *arguments, machine=AVX512)
    (run,) = found.runs
    assert len(run.schedule.nests.nests) == 1 and found.plan.arena_bytes < weights.size // 2


@pytest.mark.parametrize("name", ["nibbles_in_halves", "nibbles_through_a_table", "s8_in_groups"])
def test_weights_stay_narrow_before_a_loop_and_as_constants(name):
    function, (x, *stored), weights = layer(name, (1,), 512, 512)

    def repeated(x, count, *stored):
        return jax.lax.fori_loop(0, count, lambda _, x: jnp.tanh(function(x, *stored)), x)

    assert Decisions(repeated, x, 3, *stored, machine=AVX2).plan.arena_bytes < weights.size // 8
    constants = Decisions(lambda x: function(x, *map(jnp.asarray, stored)), x, machine=AVX2).constants
    assert f"{stored[0].dtype.kind.replace('i', 's')}8[" in str(constants)
    assert "f32[512,512]" not in constants


@pytest.mark.parametrize(
    "name",
    [
        *("s4_in_groups", "nibbles_in_halves", "nibbles_side_by_side_with_offsets", "nibbles_in_words"),
        *("signed_nibbles_rounded_to_bf16", "two_bits", "nibbles_through_a_table", "microscaled_floats"),
    ],
)
def test_codes_of_four_bits_are_looked_up_in_a_register(name):
    function, arguments, _ = layer(name, (1,), 256, 1024)
    found = Decisions(function, *arguments, machine=AVX512)
    assert [type(each) for each in found.strategies] == [DotProducts]
    assert "permvar" in found.code and "gather" not in found.code


def test_vectors_follow_codes_that_take_no_more_room_than_their_scales():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 1024), np.float32)
    codes, scales = rng.integers(0, 256, (256, 8, 16), np.uint8), rng.random((256, 64, 1)).astype(np.float16)

    def decode(xp, codes, scales):
        bits = xp.stack([codes >> n & 1 for n in range(8)], -2).reshape(256, 64, 16)
        return (bits.astype(np.float32) * scales.astype(np.float32)).reshape(256, 1024)

    def function(x, *stored):
        return x @ decode(jnp, *stored).T

    (product,) = Decisions(function, x, codes, scales, machine=AVX512).strategies
    assert product.vector is product.matmul.depths[-1] and product.lanes == 16
    assert_close(hlow.jit(function)(x, codes, scales), x, decode(np, codes, scales))


@pytest.mark.parametrize("seed", range(30))
def test_random_formats_in_random_products(seed):
    rng = np.random.default_rng(seed)
    function, x, stored = random_product(rng)
    with jax.enable_x64():
        module = hlow.parse(jax.jit(partial(function, jnp), keep_unused=True).lower(x, *stored))
    with amx.modelled() if seed % 5 == 4 else nullcontext(MACHINES[seed % 5]) as machine:
        (got,) = run_guarded(module, machine, [x, *stored], at_end=rng.random() < 0.7)
    np.testing.assert_array_equal(got, function(np, x, *stored))


def test_two_matrices_times_one_vector_share_a_launch_and_keep_their_rows_whole():
    function, (x, *gate), _ = layer("nibbles_in_halves", (1,), 1536, 512)
    down, (_, *back), _ = layer("nibbles_in_halves", (1,), 512, 1536)

    def block(x, gate, up, back):
        return down(jax.nn.silu(function(x, *gate)) * function(x, *up), *back)

    found = Decisions(block, x, gate, gate, back, machine=AVX512)
    assert len(found.launches) == 2 and not any(run.schedule.workspaces for run in found.runs)


@pytest.mark.parametrize("name", ["s8_inputs_first", "words_inputs_first"])
def test_a_few_rows_share_each_decoded_vector(name):
    function, arguments, _ = layer(name, (4,), 1024, 1024)
    product = Decisions(function, *arguments, machine=AVX512).strategies[0]
    assert [axis.size for axis in product.jammed] == [4]


@pytest.mark.parametrize("name", ["nibbles_in_halves", "bf16", "s8_inputs_first"])
def test_a_launch_names_the_matrix_for_idle_threads_to_fetch(name):
    function, arguments, _ = layer(name, (1,), 1024, 1024)
    found = Decisions(function, *arguments, machine=AVX512)
    (run,) = found.runs
    assert run.operands[found.launches[0].streams].nbytes == arguments[1].nbytes


STEPS = [
    lambda xp, x, n: x >> n,
    lambda xp, x, n: x << n,
    lambda xp, x, n: x & (1 << min(n, 6)) - 1,
    lambda xp, x, n: x - n,
    lambda xp, x, n: x // (1 << min(n, 6)),
    lambda xp, x, n: x % (1 << min(n, 6)),
    lambda xp, x, n: xp.where(x > n, x, x * 3),
    *(
        lambda xp, x, n, dtype=dtype: x.astype(dtype)
        for dtype in (np.int8, np.uint8, np.int16, np.int32, np.uint32)
    ),
    *(
        lambda xp, x, n, dtype=dtype: x.astype(dtype).astype(np.int8)
        for dtype in (ml_dtypes.int4, ml_dtypes.uint2)
    ),
]


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("seed", range(8))
def test_random_bit_fields(seed, target):
    rng = np.random.default_rng(seed)
    words = rng.integers(0, 1 << 32, 531).astype([np.int8, np.uint8, np.uint16, np.int32][seed % 4])
    chains = [rng.integers((len(STEPS), 7), size=(rng.integers(2, 6), 2)).tolist() for _ in range(40)]

    def decoded(xp, x, chain):
        for step, number in chain:
            x = STEPS[step](xp, x, number + 1)
        return x.astype(np.float32) * np.float32(0.3)

    program = jax.jit(lambda x: [decoded(jnp, x, chain) for chain in chains]).lower(words)
    assert_identical(
        list(hlow.compile(program, target)(words)), [decoded(np, words, each) for each in chains]
    )
