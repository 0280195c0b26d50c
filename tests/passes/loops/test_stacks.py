"""What a scan need not stack, and what a branch need not be given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.decisions import AVX512, Decisions
from support.pass_checks import assert_identical, nodes_of

import hlow
from hlow.hlo import ops

X = np.arange(100, dtype=np.float32) % 7 - 3


def checked(function, *arguments):
    got = hlow.compile(jax.jit(function).lower(*arguments))(*arguments)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(function(*arguments)), strict=True):
        assert_identical(*map(np.asarray, pair))
    return Decisions(function, *arguments, machine=AVX512).module


def test_only_what_depends_on_earlier_trips_is_stacked_and_only_once():
    def both_ways(x):
        pair = x[:2]

        def step(carry, v):
            total, count = carry
            return (total + v, count - 1), (total, total, v, count, 2.0, jnp.where(v < 0, v + 5, v) * pair)

        return [lax.scan(step, (0.0, 9), x, reverse=reverse)[1] for reverse in (False, True)]

    module = checked(both_ways, X)
    assert len(nodes_of(module, ops.WHILE)) == len(nodes_of(module, ops.DYNAMIC_UPDATE_SLICE)) == 2


def test_a_constant_bounds_a_loop_inside_a_branch():
    def doubled(x, flag):
        def repeat(x, count):
            return lax.fori_loop(0, count, lambda _, x: x + x, x)

        return lax.cond(flag, repeat, lambda x, _: x, x, 3)

    assert not nodes_of(checked(doubled, X, np.True_), ops.WHILE)
