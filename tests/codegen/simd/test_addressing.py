"""Loads and stores whose places are spaced out or come from data, with a guard page against each array."""

import jax
import numpy as np
import pytest
from jax import lax
from support.cpu_targets import MACHINES
from support.decisions import AVX512, Decisions, array
from support.guard_pages import run_guarded

import hlow


def check(function, arguments, wanted, machines=MACHINES[:3]):
    with jax.enable_x64():
        module = hlow.parse(jax.jit(function).lower(*arguments).as_text())
    for machine in machines:
        for at_end in True, False:
            for got, want in zip(run_guarded(module, machine, arguments, at_end), wanted, strict=True):
                np.testing.assert_array_equal(got, want)


def polynomial(x):
    """Enough arithmetic that vectors are worth their shuffles."""
    total = x
    for n in range(10):
        total = total * x + n
    return total


def spaced(x, step):
    return polynomial(lax.slice(x, [0], x.shape, [step]))


@pytest.mark.parametrize("step, gathers", [(5, False), (12, False), (13, True)])
def test_avx512_loads_whole_vectors_up_to_a_step_of_12(step, gathers):
    assert (
        "gather" in Decisions(lambda x: spaced(x, step), array(13 * step), machine=AVX512).code
    ) == gathers


@pytest.mark.parametrize("step, dtype", [*((n, np.float32) for n in (*range(5, 13), 20)), (6, np.float64)])
def test_a_strided_load_stays_between_the_first_and_last_elements(step, dtype):
    def both_ways(*arrays):
        return [spaced(x[::way], step) for x in arrays for way in (1, -1)]

    arrays = [np.linspace(-1, 1, step * (count - 1) + 1, dtype=dtype) for count in (11, 29, 1003)]
    wanted = [polynomial(x[:: way * step]) for x in arrays for way in (1, -1)]
    check(both_ways, arrays, wanted, MACHINES[:2])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint32])
def test_a_loops_scalar_index_is_clamped(dtype):
    def tally(counts, places):
        def trip(counts, place):
            seen = lax.dynamic_slice(counts, [place], [1], allow_negative_indices=False)
            return lax.dynamic_update_slice(counts, seen + 1, [place], allow_negative_indices=False), seen[0]

        return lax.scan(trip, counts, places)

    limits = np.iinfo(dtype)
    places = [3, 0, 36, 37, 38, -1, -37, limits.min, limits.max, limits.max // 2 + 1, 35, 3] * 5
    places = [place for place in places if place >= limits.min]
    counts = 100 * np.arange(37, dtype=np.int32)
    final, seen = counts.copy(), []
    for place in (min(max(place, 0), 36) for place in places):
        seen.append(final[place])
        final[place] += 1
    check(tally, [counts, np.array(places, dtype)], [final, seen], MACHINES[:1])


@pytest.mark.parametrize("stray", [None, 0, 70, 202])
def test_a_scatter_drops_only_the_update_that_is_out_of_range(stray):
    places, updates = np.arange(203, dtype=np.int32) * 7 % 11, np.arange(203, dtype=np.float32)
    if stray is not None:
        places[stray] = 11
    wanted = np.bincount(places, updates, 12)[:11]
    check(lambda x, at, u: x.at[at].add(u), [np.zeros(11, np.float32), places, updates], [wanted])
