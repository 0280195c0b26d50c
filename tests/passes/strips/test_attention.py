"""Attention from JAX: what is decided at full size, and the values of compiled strips."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import AVX2, Decisions, array
from support.gpu_targets import CUDA
from support.pass_checks import nodes_of

import hlow
from hlow.hlo import ops
from hlow.passes.strips import mine
from hlow.passes.strips.limits import Limits

HEADS, DEPTH = 4, 64
TINY = Limits(huge=2000, swelling=4, strip=600, rows=8, skipping_from=32, columns=8)

attend = jax.nn.dot_product_attention
causal = partial(attend, is_causal=True)


def spelled_out(q, k, v, mask):
    scores = jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def triangle(q):
    return jnp.tri(q.shape[1], dtype=bool)


def padding(v):
    return (v[:, None, None, :, 0, 0] > -1).at[..., 0].set(True)


def distances(q):
    places = jnp.arange(q.shape[1], dtype=q.dtype)
    return -jnp.abs(places[:, None] - places)[None, None]


def scanned(q, k, v, wrap=lambda layer: layer):
    mask = triangle(q) & padding(v)

    def layer(x, scale):
        return x + spelled_out(x * scale, x, v, mask), None

    return jax.lax.scan(wrap(layer), q, k[0, :6])[0]


FORMS = {
    "plain": attend,
    "causal": causal,
    "window": partial(causal, local_window_size=(20, 0)),
    "grouped": lambda q, k, v: causal(q, k[:, :, :2], v[:, :, :2]),
    "padded": lambda q, k, v: attend(q, k, v, mask=padding(v)),
    "biased": lambda q, k, v: attend(q, k, v, bias=distances(q)),
    "spelled out": lambda q, k, v: spelled_out(q, k, v, triangle(q)),
    "two layers": lambda q, k, v: causal(causal(q, k, v), k, v),
    "scanned": scanned,
    "rematerialised": lambda q, k, v: jax.checkpoint(spelled_out)(q, k, v, triangle(q) & padding(v)),
    "checkpointed": partial(scanned, wrap=jax.checkpoint),
}


def with_gradients(function):
    def both(*arguments):
        result, pull_back = jax.vjp(function, *arguments)
        return result, *pull_back(jnp.cos(result))

    return both


@cache
def decided(name, tokens, gradients):
    function = with_gradients(FORMS[name]) if gradients else FORMS[name]
    return Decisions(function, *[array(1, tokens, HEADS, DEPTH)] * 3, machine=AVX2)


def skips(decisions):
    return bool(nodes_of(decisions.module, ops.CONDITIONAL))


@pytest.mark.parametrize("name", FORMS)
def test_scratch_is_a_few_queries_where_a_head_of_scores_would_be_hundreds(name):
    tokens = 100_003
    queries = 4 * tokens * HEADS * DEPTH
    assert decided(name, tokens, False).plan.arena_bytes < 8 * queries
    assert decided(name, tokens, True).plan.arena_bytes < (60 if name == "scanned" else 20) * queries


@pytest.mark.parametrize("name", ["causal", "window", "grouped", "spelled out", "scanned"])
def test_blocks_that_a_mask_rules_out_are_skipped(name):
    assert skips(decided(name, 100_003, False)) and skips(decided(name, 100_003, True))


@pytest.mark.parametrize("name", ["plain", "padded", "biased"])
def test_nothing_else_is_skipped(name):
    assert not skips(decided(name, 100_003, True))


def test_small_attention_is_left_alone():
    decisions = decided("causal", 512, True)
    assert not skips(decisions) and not nodes_of(decisions.module, ops.WHILE)


def test_what_fusion_does_not_store_is_left_to_it():
    assert not nodes_of(decided("plain", 4096, False).module, ops.WHILE)


def test_bands_do_not_store_what_the_whole_would_not():
    def added_mask(q, k, v):
        scores = q @ k.swapaxes(1, 2) + jnp.where(triangle(q), 0, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    decisions = Decisions(added_mask, *[array(4, 4099, 32)] * 3, machine=AVX2)
    assert skips(decisions) and decisions.plan.arena_bytes < 4 * 4099**2


def test_a_matmul_is_not_recomputed_to_be_compared_with_its_own_top():
    def best(q, k):
        scores = q @ k.T
        return jnp.where(scores >= jax.lax.top_k(scores, 2)[0][:, 1:], scores, 0) @ k

    assert not nodes_of(Decisions(best, array(9001, 64), array(9001, 64), machine=AVX2).module, ops.WHILE)


def test_the_gradient_of_a_maximum_finds_the_maximum_again_in_its_own_strip():
    def loss(q, k):
        return jnp.sin((q @ k.T).max(1).cumsum()).sum()

    module = Decisions(jax.grad(loss), array(32768, 64), array(32768, 64), machine=AVX2).module
    maxima = [x for x in nodes_of(module, ops.REDUCE) if x.attrs["to_apply"].root.op is ops.MAXIMUM]
    assert len(maxima) == len(nodes_of(module, ops.WHILE)) == 2


@pytest.fixture
def tiny_strips(monkeypatch):
    """Small programs are cut up as huge ones are, whatever fusion could do for them."""
    monkeypatch.setattr(mine, "FOR_CORES", TINY)
    monkeypatch.setattr(mine, "FOR_GRIDS", TINY._replace(skipping_from=None))
    monkeypatch.setattr(mine, "fuse", lambda module, machine: module)


def inputs(tokens=67):
    return list(np.random.default_rng(0).normal(size=(3, 1, tokens, HEADS, 4)).astype(np.float32))


def assert_like_xla(executable, function, arguments):
    for got, want in zip(executable(*arguments), function(*arguments), strict=True):
        scale = np.abs(np.nan_to_num(want, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * scale)


@pytest.mark.parametrize("name", ["window", "grouped", "padded", "scanned"])
def test_values_and_gradients(name, tiny_strips):
    function = jax.jit(with_gradients(FORMS[name]))
    assert_like_xla(hlow.compile(function.lower(*inputs())), function, inputs())


def test_a_skipped_block_still_gives_its_nan_and_its_weight(tiny_strips):
    def finite_fill(q, k, v):
        scores = jnp.where(triangle(q), jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e4)
        weights = jax.nn.softmax(scores)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), jnp.einsum("bhqk,bkhd->bqhd", weights, k)

    function = jax.jit(finite_fill)
    assert skips(Decisions(finite_fill, *inputs(), machine=AVX2))
    executable = hlow.compile(function.lower(*inputs()))
    for odd in np.nan, np.inf:
        q, k, v = inputs()
        v[0, -1, 0, 0] = odd
        assert np.isnan(executable(q, k, v)[0][0, 0, 0, 0])
        assert_like_xla(executable, function, (q, k, v))
    # The first row's only score is far below the fill, so all of its weight goes to masked keys.
    q, k, v = inputs()
    q[0, 0], k[0, 0] = 100, -100
    np.testing.assert_allclose(executable(q, k, v)[0][0, 0], v[0, 1:].mean(0), atol=1e-6)


@pytest.mark.parametrize("offset", [np.uint8(20), np.int16(20), np.int8(-3)])
def test_a_mask_that_is_shifted_by_a_narrow_integer_loses_no_keys(offset, tiny_strips):
    @jax.jit
    def shifted(q, k, v, offset):
        places = jnp.arange(q.shape[1])
        distance = places[:, None] - places
        return spelled_out(q, k, v, (distance + offset.astype(jnp.int32) >= 0) | (distance == 0))

    arguments = (*inputs(), offset)
    got = hlow.compile(shifted.lower(*arguments))(*arguments)
    np.testing.assert_allclose(got, shifted(*arguments), rtol=0, atol=2e-5)


def test_strips_on_a_gpu(tiny_strips):
    function = jax.jit(with_gradients(FORMS["grouped"]))
    executable = hlow.compile(function.lower(*inputs(41)), target=CUDA)
    assert executable.memory.temp_bytes < 4 * HEADS * 41**2
    assert_like_xla(executable, function, inputs(41))
