"""Chains of views and lookups, whose index arithmetic compounds at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlow

ORDER = np.random.default_rng(0).permutation(210).astype(np.int32)


def restride(xp, x, order):
    return xp.tile(x, 11)[1::11]


def shuffle(xp, x, order):
    return x.reshape(6, 35).T.reshape(15, 14).T.reshape(-1)


def look_up(xp, x, order):
    return x[order]


def append(xp, x, order):
    return xp.concatenate([x, *[order[:1], order[-1:]] * 4])


@pytest.mark.parametrize(("step", "count"), [(restride, 24), (shuffle, 12), (look_up, 130), (append, 125)])
def test_a_long_chain_compiles_and_is_right(step, count):
    def chain(xp, x, order):
        for _ in range(count):
            x = step(xp, x, order)
        return x

    x = np.arange(210, dtype=np.int32)
    compiled = hlow.compile(jax.jit(lambda *xs: chain(jnp, *xs), keep_unused=True).lower(x, ORDER))
    np.testing.assert_array_equal(compiled(x, ORDER), chain(np, x, ORDER))
