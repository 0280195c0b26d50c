"""Large windows become small ones, and short dots become maps. XLA gives the answers."""

import jax
import numpy as np
import pytest
from jax import lax
from support.pass_checks import nodes_of
from support.random_contractions import whole

import hlow
from hlow.hlo import ops
from hlow.passes.inline import inline_calls
from hlow.passes.layout.contractions import canonicalise_contractions


def rewritten(function, *arguments):
    lowered = jax.jit(function).lower(*arguments)
    np.testing.assert_array_equal(hlow.compile(lowered)(*arguments), lowered.compile()(*arguments))
    return canonicalise_contractions(inline_calls(hlow.parse(lowered)))


def largest_window(module):
    reductions = nodes_of(module, ops.REDUCE_WINDOW)
    return max(np.prod([along.size for along in node.attrs["window"]]) for node in reductions)


@pytest.mark.parametrize("op, initial", [(lax.add, 0.0), (lax.max, -np.inf), (lax.min, 1.0)])
@pytest.mark.parametrize(
    "shape, window, strides, padding, largest",
    [
        ((70, 90), (15, 11), (1, 1), "SAME", 15),
        ((3, 2000), (1, 211), (1, 1), [(0, 0), (210, -3)], 15),
        ((2000, 3), (100, 1), (1, 1), "VALID", 10),
        ((30, 40, 50), (7, 7, 7), (2, 1, 1), "SAME", 7),
        ((80, 80, 40), (3, 3, 1), (1, 1, 1), "SAME", 9),
    ],
)
def test_overlapping_windows_share_their_work(op, initial, shape, window, strides, padding, largest):
    x = whole(np.random.default_rng(0), shape, np.float32)
    x.flat[1000] = np.inf
    module = rewritten(lambda x: lax.reduce_window(x, initial, op, window, strides, padding), x)
    assert largest_window(module) == largest


def test_a_sum_that_starts_from_something_is_left_whole():
    x = whole(np.random.default_rng(0), (70, 90), np.float32)
    module = rewritten(lambda x: lax.reduce_window(x, 1.0, lax.add, (15, 11), (1, 1), "VALID"), x)
    assert largest_window(module) == 165


@pytest.mark.parametrize(
    "equation, left, right, is_map",
    [
        ("nk,kc->nc", (2000, 3), (3, 3), True),
        ("ki,jk->ij", (4, 90), (70, 4), True),
        ("aibj,jci->abc", (9, 2, 11, 2), (2, 50, 2), True),
        ("ik,jk->ij", (90, 5), (70, 5), False),
        ("bik,bkj->bij", (900, 3, 3), (900, 3, 3), False),
    ],
)
def test_short_dots(equation, left, right, is_map):
    rng = np.random.default_rng(0)
    arguments = whole(rng, left, np.float32), whole(rng, right, np.float32)
    module = rewritten(lambda x, y: jax.numpy.einsum(equation, x, y), *arguments)
    assert bool(nodes_of(module, ops.DOT)) != is_map
