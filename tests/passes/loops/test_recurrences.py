"""Scalar recurrences that run in stretches give the very bits of the loop that NumPy runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX512, Decisions
from support.pass_checks import assert_identical, module_of, nodes_of, transformed

import hlow
from hlow.hlo import ops
from hlow.passes.loops.recurrences import sweep_recurrences

TRIPS = 20_003
X = np.random.default_rng(0).standard_normal(TRIPS).astype(np.float32)


def scanned(step, reverse=False):
    def both(state, x):
        return step(state, x, jnp), state

    return lambda xs: lax.scan(both, xs[0], xs, reverse=reverse)


def looped(step, xs, reverse=False):
    state, before = xs[0], []
    with np.errstate(all="ignore"):
        for x in xs[::-1] if reverse else xs:
            before.append(state)
            state = xs.dtype.type(step(state, x, np))
    return np.asarray(state), np.array(before[::-1] if reverse else before)


def run(function, *arguments):
    return jax.tree.leaves(hlow.compile(jax.jit(function).lower(*arguments))(*arguments))


def states(function, *arguments):
    """The shapes that the compiled loops carry."""
    module = Decisions(function, *arguments, machine=AVX512).module
    return {shape.dims for loop in nodes_of(module, ops.WHILE) for shape in loop.shape.elements}


FORGETFUL = {
    "average": lambda s, x, _: 0.9 * s + 0.1 * x,
    "average by correction": lambda s, x, _: s + (x - s) / 8,
    "slower than a stretch": lambda s, x, _: 0.9999 * s + x,
    "sums between resets": lambda s, x, xp: xp.where(x > 2, 0 * x, s + x),
    "never forgets": lambda s, x, _: s * (1 + x * 1e-4) + x,
    "negative zeros": lambda s, x, _: s * 0.5 + -abs(x * 0),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", FORGETFUL)
def test_stretches_give_the_bits_of_the_loop(name, reverse):
    function = scanned(FORGETFUL[name], reverse)
    for pair in zip(run(function, X), looped(FORGETFUL[name], X, reverse), strict=True):
        assert_identical(*pair)
    assert len(nodes_of(Decisions(function, X, machine=AVX512).module, ops.WHILE)) == 4, "none for the stack"


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
@pytest.mark.parametrize("trips", [8192, 8223, 140_000])
def test_a_value_that_is_never_forgotten_reaches_the_end(spoiler, trips):
    xs = np.resize(X, trips).astype(np.float64)
    xs[700] = spoiler
    with jax.enable_x64(True):
        got = run(scanned(FORGETFUL["average"]), xs)
    for pair in zip(got, looped(FORGETFUL["average"], xs), strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize("step", [lambda s, x, _: s + x, lambda s, x, _: s * x, lambda s, x, _: s * s + x])
def test_sums_products_and_nonlinear_steps_stay_scalar(step):
    assert (1, 16) not in states(scanned(step), X)


def test_filters_in_series_with_looked_up_inputs_and_a_run_time_gain():
    def filtered(gain, table, picks):
        def step(state, pick):
            first, second, total = state
            return (gain * first + table[pick], 0.5 * second + first, total + second), None

        return lax.scan(step, (0.0, 1.0, 0.0), picks)[0]

    gain, picks = np.float32(0.7), np.random.default_rng(1).integers(-50, 60, TRIPS, np.int32)
    first, second, total = np.float32([0, 1, 0])
    for pick in picks:
        first, second, total = gain * first + X[:50][min(pick, 49)], 0.5 * second + first, total + second
    assert run(filtered, gain, X[:50], picks) == [first, second, total]
    loops = nodes_of(Decisions(filtered, gain, X[:50], picks, machine=AVX512).module, ops.WHILE)
    assert len(loops) == 9, "four for each filter, and one for the total"


def test_many_filters_side_by_side_stay_in_one_loop():
    def bank(xs):
        return lax.scan(lambda all_, x: ([s / (2 + n) + x for n, s in enumerate(all_)], None), [0.0] * 30, xs)

    assert len(nodes_of(Decisions(bank, X, machine=AVX512).module, ops.WHILE)) == 1


def test_the_last_test_of_a_loop_sees_the_last_state():
    state = """
      state = (s32[], f32[], f32[8192]) parameter(0)
      i = s32[] get-tuple-element(state), index=0
      s = f32[] get-tuple-element(state), index=1"""
    callees = f"""
    test {{ {state}
      logged = f32[] custom-call(s), custom_call_target="log", custom_call_has_side_effect=true
      trips = s32[] constant(8192)
      ROOT more = pred[] compare(i, trips), direction=LT
    }}
    step {{ {state}
      xs = f32[8192] get-tuple-element(state), index=2
      x = f32[] convert(i)
      half = f32[] constant(0.5)
      kept = f32[] multiply(s, half)
      sum = f32[] add(kept, x)
      one = s32[] constant(1)
      next = s32[] add(i, one)
      ROOT result = (s32[], f32[], f32[8192]) tuple(next, sum, xs)
    }}"""
    entry = """
      xs = f32[8192] parameter(0)
      i = s32[] constant(0)
      s = f32[] constant(0)
      start = (s32[], f32[], f32[8192]) tuple(i, s, xs)
      loop = (s32[], f32[], f32[8192]) while(start), condition=test, body=step"""
    transformed([lambda module: sweep_recurrences(module, AVX512)], module_of(entry, callees), trials=1)


def test_a_loop_without_arrays_gets_no_table():
    def decay(s):
        return lax.fori_loop(0, 10**6, lambda i, s: 0.5 * s + i, s)

    assert states(decay, np.float32(1)) == {()}


def test_a_scan_of_scalars_that_carries_nothing_is_no_loop():
    def mapped(xs):
        return lax.map(lambda x: jnp.exp(jnp.sin(x)) * xs[(x * 9).astype(int) % 7], xs)

    assert not states(mapped, X[:100])
    picks = (X[:100] * np.float32(9)).astype(int) % 7
    want = np.exp(np.sin(X[:100].astype(np.float64))) * X[picks]
    np.testing.assert_allclose(run(mapped, X[:100])[0], want, rtol=1e-6)
