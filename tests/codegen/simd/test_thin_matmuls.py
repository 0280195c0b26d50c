"""Matmuls of few rows or few columns, whose vectors run along the sum, against XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cpu_targets import CPU_TARGETS, MACHINES, compile_for
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_contractions import random_use, whole

import hlow

TYPES = [
    (np.float32, np.float32),
    (np.int8, np.int8),
    (np.float32, np.int8),
    (jnp.bfloat16, jnp.bfloat16),
    (np.uint8, np.int8),
    (np.float64, np.float64),
    (np.uint8, np.uint8),
    (np.float32, np.float32),
    (np.int16, np.int16),
    (np.float16, np.float16),
    (np.int32, np.int32),
]
FORMS = "ik,nk->in", "bik,bnk->bin", "ibk,nk->bin", "ibk,nbk->in", "ik,bnk->ibn", "nk,ki->ni", "bnk,bki->bni"


def operand(rng, shape, dtype, is_integer):
    if not is_integer:
        return whole(rng, shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def check(seed):
    rng, form, types = np.random.default_rng(seed), FORMS[seed % len(FORMS)], TYPES[seed % len(TYPES)]
    depth = int(rng.choice([64, 256, 1100, 9000]) * rng.uniform(0.5, 1))
    sizes = {"i": rng.integers(2, 13), "n": rng.integers(3, 400_000 // depth), "b": rng.integers(2, 4)}
    sizes["k"] = depth if rng.random() < 0.3 else depth // 4 * 4
    shapes = [[sizes[letter] for letter in term] for term in form.partition("->")[0].split(",")]
    is_integer = np.issubdtype(types[0], np.integer)
    x, w = (operand(rng, *pair, is_integer) for pair in zip(shapes, types))
    wide = np.int32 if is_integer else np.promote_types(x.dtype, np.float32)

    def product(x, w):
        return jnp.einsum(form, jnp.astype(x, wide), jnp.astype(w, wide))

    is_plain = x.dtype == w.dtype == wide
    function, arguments = random_use(rng, product, x, w) if is_plain else (product, (x, w))
    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
        want = [np.asarray(x) + 0 for x in jax.tree.leaves(lowered.compile()(*arguments))]
    machine = MACHINES[rng.integers(len(MACHINES))]
    got = run_guarded(hlow.parse(lowered), machine, list(arguments), at_end=seed % 2)
    assert_identical([x + 0 for x in got], want)


@pytest.mark.parametrize("seed", range(44))
def test_random_thin_matmuls(seed):
    check(seed)


@pytest.mark.parametrize("rows, groups, size", [(2, 70, 32), (7, 9, 100), (18, 3, 1500)])
def test_weights_with_a_scale_for_each_group_are_never_stored_widened(rows, groups, size):
    rng = np.random.default_rng(rows)
    x, w = whole(rng, (rows, groups * size), np.float32), whole(rng, (301, groups, size), np.int8)
    scales = whole(rng, (301, groups, 1), np.float32)

    def product(x, w, scales):
        return x @ (w.astype(np.float32) * scales).reshape(301, -1).T

    executable = compile_for(MACHINES[rows % 3], hlow.parse(jax.jit(product).lower(x, w, scales)))
    assert_identical(executable(x, w, scales) + 0, product(x, w, scales) + 0)
    assert executable.memory.temp_bytes < w.size


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("types", [(np.int8, np.int8), (np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize("rows", [5, 70])
def test_bytes_keep_their_signs_with_and_without_vnni(rows, types, target):
    rng = np.random.default_rng(rows)
    x, w = (operand(rng, (count, 602), dtype, True) for count, dtype in zip((rows, 37), types))
    lowered = jax.jit(lambda x, w: x.astype(np.int32) @ w.astype(np.int32).T).lower(x, w)
    assert_identical(hlow.compile(lowered, target)(x, w), x.astype(np.int32) @ w.astype(np.int32).T)


@pytest.mark.parametrize("target", CPU_TARGETS)
def test_a_right_factor_that_ignores_the_columns_stays_on_the_right(target):
    rng = np.random.default_rng(0)
    p, q, k = whole(rng, (16,), np.float32), whole(rng, (4, 129), np.float32), np.float32([2, -3])

    def convolved(p, q, k):
        image, taps = jnp.einsum("f,xb->fxb", p, q), jnp.broadcast_to(k[:, None, None], (2, 5, 16))
        return jax.lax.conv_general_dilated(
            image, taps, (1,), "VALID", dimension_numbers=("CWN", "WOI", "NCW")
        )

    image = np.einsum("f,xb->bx", p, q)
    want = np.broadcast_to((k[0] * image[:, :-1] + k[1] * image[:, 1:])[:, None], (129, 5, 3))
    assert_identical(hlow.compile(jax.jit(convolved).lower(p, q, k), target)(p, q, k) + 0, want + 0)
