"""Matmuls whose factors are widened on the way in, against XLA's on factors that were widened beforehand."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cpu_targets import MACHINES, compile_for
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_contractions import random_convolution, random_einsum, random_use, whole

import hlow
from hlow.hlo import ops
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.pipeline import run_passes

TYPES = [
    (jnp.bfloat16, jnp.bfloat16),
    (np.int8, np.int8),
    (np.uint8, np.int8),
    (jnp.bfloat16, jnp.bfloat16),
    (np.int8, np.uint8),
    (np.uint8, np.uint8),
    (np.float16, np.float16),
    (np.int16, np.int16),
    (np.int16, np.uint8),
]


def narrow(rng, shape, dtype):
    if not np.issubdtype(dtype, np.integer):
        return whole(rng, shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def check(seed):
    rng = np.random.default_rng(seed)
    product, shapes = (random_einsum if seed % 2 else random_convolution)(rng)
    x, w = (narrow(rng, *pair) for pair in zip(shapes, TYPES[seed % len(TYPES)]))
    wide = np.int32 if x.dtype.kind in "iu" else np.float32
    function, arguments = random_use(rng, lambda *xs: product(*(jnp.astype(x, wide) for x in xs)), x, w)
    if x.dtype == np.float16:
        function, arguments = lambda x, w: product(x.astype(wide), w.astype(wide)), (x, w)
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    want = [np.asarray(x) + 0 for x in jax.tree.leaves(lowered.compile()(*arguments))]
    machine = MACHINES[0 if seed % 5 < 3 else seed // 5 % len(MACHINES)]
    got = run_guarded(hlow.parse(lowered), machine, list(arguments), at_end=seed // 2 % 2)
    assert_identical([x + 0 for x in got], want)


@pytest.mark.parametrize("seed", range(54))
def test_random_contractions(seed):
    check(seed)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("rows, depth", [(3, 1024), (20, 903), (70, 700)])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, jnp.bfloat16])
def test_weights_are_scaled_as_they_are_packed(dtype, rows, depth, is_transposed):
    rng = np.random.default_rng(rows)
    x, scales = whole(rng, (rows, depth), np.float32), whole(rng, 610, np.float32)
    w = whole(rng, (610, depth) if is_transposed else (depth, 610), dtype)

    def product(x, w, scales):
        return x @ (((w.T if is_transposed else w).astype(np.float32) - 1) * scales)

    executable = compile_for(MACHINES[rows % 2], hlow.parse(jax.jit(product).lower(x, w, scales)), threads=1)
    assert_identical(executable(x, w, scales) + 0, product(x, w, scales) + 0)
    assert executable.memory.temp_bytes < 2 * w.size


def test_computed_and_padded_factors_stay_narrow_where_the_machine_can_pack_them():
    def layers(x, w):
        y = jnp.tanh(x)
        return [jax.lax.conv(y, each, (1, 1), "SAME") for each in (w, -w)]

    x, w = np.ones((2, 16, 9, 9), jnp.bfloat16), np.ones((16, 16, 3, 3), jnp.bfloat16)
    zen4 = replace(MACHINES[0], chip="znver4", features=frozenset({"avx512bf16"}))
    module = run_passes(hlow.parse(jax.jit(layers).lower(x, w)), zen4)
    found = [node for each in module.computations for node in each.nodes if node.op is ops.CONVOLUTION]
    assert [unit_of(node, zen4).instruction for node in found] == ["vdpbf16ps"] * 2


def test_a_factor_that_has_no_zero_is_widened_before_it_is_padded():
    text = """ENTRY e {
      x = f8e8m0fnu[1,6,1] parameter(0)
      w = f32[3,1,1] parameter(1)
      wide = f32[1,6,1] convert(x)
      ROOT y = f32[1,6,1] convolution(wide, w), window={size=3 pad=1_1}, dim_labels=b0f_0io->b0f
    }"""
    y = hlow.compile(text)(np.ones((1, 6, 1), jnp.float8_e8m0fnu), np.ones((3, 1, 1), np.float32))
    assert y.ravel().tolist() == [2, 3, 3, 3, 3, 2]
