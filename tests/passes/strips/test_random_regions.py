"""Random programs over [batch, rows, columns], cut into tiny strips, against the same programs left whole."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import AVX2
from support.pass_checks import nodes_of
from support.random_programs import random_case

import hlow
from hlow.hlo import ops
from hlow.hlo.verifier import verify
from hlow.passes.pipeline import PASSES, run_passes
from hlow.passes.strips.limits import Limits
from hlow.passes.strips.mine import strip_mine_within
from hlow.reference import evaluate

BEFORE = PASSES[: [step.name for step in PASSES].index("strip-mine")]
LAYERED = range(40, 48)
SEEDS = range(LAYERED.stop)


def stripped(module, limits):
    result = strip_mine_within(module, limits, fused=lambda unfused: unfused)
    verify(result)
    return result


def random_function(rng, rows, columns):
    i, j = np.arange(rows)[:, None], np.arange(columns)
    shift, fill = int(rng.integers(-2, 5)), rng.choice([-np.inf, -1e30, -1e4, -3.0])

    def visible(kind):
        i, j = jnp.arange(rows)[:, None], jnp.arange(columns)
        return [j <= i + shift, j > i - shift, (j <= i) & (j > i - 7), np.tri(rows, columns, shift, bool)][
            kind
        ]

    kind = rng.integers(4)
    starts = [
        lambda q, k: jnp.einsum("bid,bjd->bij", q, k),
        lambda q, k: jnp.einsum("bjd,bid->bji", k, q).swapaxes(1, 2),
        lambda q, k: -((q[:, :, None] - k[:, None]) ** 2).sum(-1),
    ]
    middles = [
        lambda s, bias: jnp.tanh(s),
        lambda s, bias: s + bias,
        lambda s, bias: s * (i - j) / 8,
        lambda s, bias: s - s.mean(centred, keepdims=True),
        lambda s, bias: s[:, :, ::-1],
        lambda s, bias: jnp.cumsum(s, 2),
        lambda s, bias: jnp.concatenate([s[:, :, 3:], s[:, :, :3]], 2),
        lambda s, bias: s * s[::-1],
    ]
    masks = [
        lambda s: jax.nn.softmax(jnp.where(visible(kind), s, fill)),
        lambda s: jax.nn.softmax(s + jnp.where(visible(kind), 0, fill)),
        lambda s: jnp.where(visible(kind), s, 0),
        lambda s: s * visible(kind),
        lambda s: jax.nn.log_softmax(s),
    ]
    ends = [
        lambda s, q, k: jnp.einsum("bij,bjd->bid", s, k),
        lambda s, q, k: jnp.einsum("bij,bjd->bid", s, k * 2),
        lambda s, q, k: jnp.einsum("bij,bid->jd", s, q),
        lambda s, q, k: s.sum(),
        lambda s, q, k: s.max(1),
        lambda s, q, k: jnp.take_along_axis(s, (q > 0).astype(int), 2),
        lambda s, q, k: jax.lax.top_k(s, 2)[0],
        lambda s, q, k: s.argmax(2) * 1.0,
    ]
    centred = int(rng.integers(3))
    start, mask = rng.choice(starts), rng.choice(masks)
    middle, end = (
        rng.choice(middles, rng.integers(3)),
        rng.choice(ends, rng.integers(1, 3), p=[0.25] * 2 + [0.5 / 6] * 6),
    )

    def function(q, k, bias):
        s = start(q, k)
        for step in middle:
            s = step(s, bias)
        return [each(mask(s), q, k) for each in end]

    def loss(*arguments):
        results = function(*arguments)
        return sum(jnp.sin(x).sum() for x in results), results

    return jax.value_and_grad(loss, (0, 1), has_aux=True) if rng.random() < 0.6 else function


def random_layers(rng, rows, columns):
    """The gradient of a scan whose trips share a mask."""
    is_reversed, has_padding, fill = rng.random() < 0.5, rng.random() < 0.5, rng.choice([-np.inf, -1e30])
    weigh = rng.choice([jax.nn.softmax, jax.nn.sigmoid, lambda s: jnp.exp(s - s.max(2, keepdims=True))])

    def loss(q, k, bias):
        visible = jnp.arange(columns) <= jnp.arange(rows)[:, None]
        if has_padding:
            visible &= (bias[0] > -1).at[0].set(True)

        def layer(x, scale):
            s = jnp.where(visible, jnp.einsum("bid,bjd->bij", x * scale, k), fill)
            return jnp.tanh(x + jnp.einsum("bij,bjd->bid", weigh(s), k)), None

        return jnp.sin(jax.lax.scan(layer, q, bias[:6, :2], reverse=is_reversed)[0]).sum()

    return jax.value_and_grad(loss, (0, 1, 2))


@cache
def case(seed):
    rng = np.random.default_rng(seed)
    batch, rows, columns = rng.integers(1, 4), *rng.integers(17, 30, 2)
    shapes = [(batch, rows, 2), (batch, columns, 2), (rows, columns)]
    with jax.enable_x64():
        make = random_layers if seed in LAYERED else random_function
        function = jax.jit(make(rng, rows, columns), keep_unused=True)
        text = function.lower(*map(np.zeros, shapes)).as_text()
    module = run_passes(hlow.parse(text), AVX2, table=BEFORE)
    strip, least = int(rng.choice([40, 150])), int(rng.integers(1, 5))
    limits = Limits(huge=200, swelling=4, strip=strip, rows=least, chain=3, skipping_from=8, columns=2)
    return module, stripped(module, limits), shapes


def assert_close(got, want):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("seed", SEEDS)
def test_strips_keep_values_nan_and_infinities(seed):
    module, result, shapes = case(seed)
    rng = np.random.default_rng(seed)
    for odd in None, np.nan, np.inf, -np.inf:
        arguments = [rng.normal(size=shape) for shape in shapes]
        if odd:
            victim = arguments[rng.integers(3)]
            victim.flat[rng.integers(victim.size)] = odd
        assert_close(evaluate(result.entry, arguments), evaluate(module.entry, arguments))


def test_the_random_programs_reach_loops_and_skipping():
    results = [case(seed)[1] for seed in SEEDS]
    assert sum(bool(nodes_of(each, ops.WHILE)) for each in results) >= len(SEEDS) // 2
    assert sum(bool(nodes_of(each, ops.CONDITIONAL)) for each in results) >= 3


def test_the_random_scans_lose_their_stacks():
    def largest(module):
        return max(x.array.size for x in nodes_of(module, ops.DYNAMIC_UPDATE_SLICE))

    assert sum(2 * largest(after) < largest(before) for before, after, _ in map(case, LAYERED)) >= 3


def test_programs_of_any_ops_stay_valid():
    limits = Limits(huge=4, swelling=2, strip=2, rows=1, chain=2, skipping_from=2, columns=1)
    for seed in range(150):
        stripped(run_passes(random_case(seed).module, AVX2, table=BEFORE), limits)
