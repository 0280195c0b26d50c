"""A trip of a loop costs what it touches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX512, Decisions
from support.pass_checks import assert_identical, module_of, transformed

import hlow
from hlow.passes.sparse.updates import update_in_place
from hlow.plan.thunks import Copy, Run, While, walk

SIZE, TRIPS = 20_000, 40
rng = np.random.default_rng(0)
TABLE = rng.standard_normal(SIZE, np.float32)
PLACES = rng.integers(0, SIZE, TRIPS, np.int32)
BLOCKS = rng.integers(0, SIZE, (TRIPS, 20), np.int32)


def over(places, step, start):
    return lax.scan(lambda state, i: (step(state, i), None), start, places)[0]


def lookups(table, places):
    return over(places, lambda h, i: jnp.tanh(h + table[i].sum() * table[i - 1].sum()), 0.0)


def nested_lookups(table, blocks):
    return over(blocks, lambda h, places: over(places, lambda h, i: jnp.tanh(h + table[i]), h), 0.0)


def lookup_in_a_branch(table, places):
    return over(places, lambda h, i: lax.cond(i % 2, lambda: jnp.tanh(h + table[i]), lambda: h / 2), 0.0)


def lookup_through_views(table, places):
    return over(places, lambda h, i: jnp.tanh(h + table[1:][i] - table.reshape(100, -1)[i % 100, 3]), 0.0)


def history(table, places):
    return over(places, lambda t, i: t.at[i].set(jnp.tanh(t[i - 1] + t[i // 2])), table).sum()


def flips(table, places):
    return over(places, lambda t, i: jnp.where(t[i] > t[i - 1], t.at[i].multiply(-1), t), table)


def swaps(table, places):
    return over(places, lambda t, i: jnp.where(t[i] > t[0], t.at[i].set(t[0]).at[0].set(t[i]), t), table)


def either_update(table, places):
    return over(
        places, lambda t, i: lax.cond(t[i] > 0, lambda: t.at[i].add(1), lambda: t.at[i // 2].set(2)), table
    )


def fills_until(table, places):
    def step(state):
        return (state[0] + 1, state[1].at[state[0]].set(1))

    return lax.while_loop(lambda state: state[0] < places[0] % 50, step, (0, table))[1]


def maxima(table, blocks):
    return over(blocks, lambda t, i: jnp.maximum(t, jax.ops.segment_max(i / SIZE, i, SIZE)), table)


def batched(function, places=PLACES):
    return jax.vmap(function), np.stack([TABLE, -TABLE]), np.stack([places, places[::-1]])


PROGRAMS = {
    "gradient of lookups": (jax.grad(lookups), TABLE, PLACES),
    "gradient of gathers": (jax.grad(lookups), TABLE, BLOCKS),
    "batched gradient": batched(jax.grad(lookups)),
    "gradient of nested loops": (jax.grad(nested_lookups), TABLE, BLOCKS),
    "gradient of a branch": (jax.grad(lookup_in_a_branch), TABLE, PLACES),
    "batched gradient of a branch": batched(jax.grad(lookup_in_a_branch)),
    "gradient through views": (jax.grad(lookup_through_views), TABLE, PLACES),
    "gradient through a history": (jax.grad(history), TABLE, PLACES),
    "where": (flips, TABLE, PLACES),
    "batched where": batched(flips),
    "swap": (swaps, TABLE, PLACES),
    "batched swap": batched(swaps),
    "batched cond": batched(either_update),
    "batched while": batched(fills_until),
    "maxima": (maxima, TABLE, BLOCKS),
}


def elements_touched(thunk):
    if isinstance(thunk, Copy):
        return thunk.target.nbytes // 4
    found = thunk.schedule.nests if isinstance(thunk, Run) else None
    return max(nest.size for nest in found.nests) if found else 0


def most_in_a_trip(function, *arguments):
    """For each outermost loop: the elements of its largest kernel or copy."""
    loops = [x for x in Decisions(function, *arguments, machine=AVX512).plan.thunks if isinstance(x, While)]
    return [max(map(elements_touched, walk([loop]))) for loop in loops]


def compiled(function, *arguments):
    return hlow.compile(jax.jit(function).lower(*arguments))(*arguments)


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_trip_passes_over_the_table(name):
    function, *arguments = PROGRAMS[name]
    assert max(most_in_a_trip(function, *arguments)) < 100
    np.testing.assert_allclose(compiled(function, *arguments), function(*arguments), rtol=1e-3, atol=1e-5)


def histogram(counts, blocks):
    return over(blocks, lambda c, i: c + jnp.zeros(SIZE).at[i].add(1), counts)


def test_a_table_from_outside_is_settled_by_first_trips_of_its_own():
    counts = np.full(SIZE, -0.0, np.float32)
    first_trips, the_rest = most_in_a_trip(histogram, counts, BLOCKS)
    assert first_trips == SIZE and the_rest < 100
    want = np.bincount(BLOCKS.ravel(), minlength=SIZE).astype(np.float32)
    assert_identical(compiled(histogram, counts, BLOCKS), want)


def test_a_large_total_does_not_swallow_small_terms():
    counts, blocks = np.full(SIZE, 2.0**24, np.float32), np.zeros_like(BLOCKS)
    assert compiled(histogram, counts, blocks)[0] == 2**24 + blocks.size


def test_negative_zero_stays_where_every_trip_adds_it():
    def add_zeros(table, places, trips):
        def term(i):
            return lax.dynamic_update_slice(jnp.zeros(SIZE), jnp.full(1, -0.0), (places[i],))

        return lax.fori_loop(0, trips, lambda i, t: t + term(i), table)

    table, places = np.full(SIZE, -0.0, np.float32), np.int32([7, 7, 8])
    signs = [np.signbit(compiled(add_zeros, table, places, np.int32(trips))) for trips in range(4)]
    assert [each.sum() for each in signs] == [SIZE, 1, 1, 0]


def test_several_lookups_share_one_table_of_zeros():
    def energy(table, a, b):
        return (table[a] * table[b] + table[a + 1] * table[b + 1]).sum()

    decisions = Decisions(jax.grad(energy), TABLE, PLACES, PLACES, machine=AVX512)
    assert sum(elements_touched(thunk) == SIZE for thunk in decisions.plan.thunks) == 1
    assert decisions.plan.arena_bytes < TABLE.nbytes // 10


def test_the_gradient_of_unstacking_is_linear_in_the_rows():
    def unrolled(x):
        h = x[0]
        for row in x:
            h = jnp.tanh(h + row)
        return h.sum()

    x = TABLE.reshape(TRIPS, -1)
    nests = [
        nest
        for run in Decisions(jax.grad(unrolled), x, machine=AVX512).runs
        for nest in run.schedule.nests.nests
    ]
    assert max(len(nest.expressions) for nest in nests if nest.size == SIZE) < 5
    np.testing.assert_allclose(compiled(jax.grad(unrolled), x), jax.grad(unrolled)(x), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("rows", [slice(0, 2), slice(1, 3)])
def test_the_gradient_of_batched_lookups_in_some_rows(rows):
    def energy(table, picks):
        return jnp.take_along_axis(table[rows], picks, 1).sum() + (table * table).sum()

    table, picks = TABLE.reshape(4, -1), np.int32([[1, 2], [5, -1]])
    want = table + table
    want[rows][[[0], [1]], picks] += 1
    np.testing.assert_allclose(compiled(jax.grad(energy), table, picks), want, rtol=1e-6)


BUMPED = """
  zero = f32[] constant(0)
  zeros = f32[200] broadcast(zero), dimensions={}
  bump = f32[1] constant({1})
  sparse = f32[200] dynamic-update-slice(zeros, bump, i)
  bumped = f32[200] add(table, sparse)"""
STATE = """
  state = (s32[], f32[200]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  table = f32[200] get-tuple-element(state), index=1"""


def loop_of_bumps(test, step, callees=""):
    """A loop over `STATE` that the pass must leave with the same values and effects."""
    callees += f"""
    test {{ {STATE}
      {test}
    }}
    step {{ {STATE}
      one = s32[] constant(1)
      next = s32[] add(i, one)
      {step}
      ROOT result = (s32[], f32[200]) tuple(next, bumped)
    }}"""
    entry = """
      table = f32[200] parameter(0)
      i = s32[] constant(0)
      start = (s32[], f32[200]) tuple(i, table)
      loop = (s32[], f32[200]) while(start), condition=test, body=step"""
    transformed([update_in_place], module_of(entry, callees))


def test_every_test_of_a_loop_keeps_its_effects():
    test = """
      logged = s32[] custom-call(i), custom_call_target="log", custom_call_has_side_effect=true
      three = s32[] constant(3)
      ROOT more = pred[] compare(i, three), direction=LT"""
    loop_of_bumps(test, BUMPED)


def test_a_branch_that_the_test_shares_may_get_negative_zeros_from_it():
    branches = f"""
    bump {{ {STATE} {BUMPED}
      ROOT same = f32[200] copy(bumped)
    }}
    keep {{ {STATE}
      ROOT same = f32[200] copy(table)
    }}"""

    def bump_of(name):
        return f"""
          three = s32[] constant(3)
          more = pred[] compare(i, three), direction=LT
          given = (s32[], f32[200]) tuple(i, {name})
          bumped = f32[200] conditional(more, given, given), true_computation=bump, false_computation=keep"""

    test = f"""{bump_of("table")}
      logged = f32[200] custom-call(bumped), custom_call_target="log", custom_call_has_side_effect=true
      ROOT same = pred[] copy(more)"""
    step = f"""two = f32[] constant(2)
      twos = f32[200] broadcast(two), dimensions={{}} {bump_of("twos")}"""
    loop_of_bumps(test, step, branches)
