import gc
import os

import jax
import numpy as np
import pytest
from support.cpu_targets import MACHINES
from support.guard_pages import run_guarded
from support.random_contractions import whole
from support.random_programs import random_case

import hlow
from hlow.hlo import ops

needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs /proc")


def hostile(array, rng):
    if array.dtype.kind not in "iu":
        return array
    limits = np.iinfo(array.dtype)
    extremes = np.array([limits.min, limits.max, limits.max // 2 + 1, limits.max // 4096, 0, 1], array.dtype)
    return np.where(rng.random(array.shape) < 0.7, rng.choice(extremes, array.shape), ~array)


def check_guarded(seed, large):
    case, machine = random_case(seed, large), MACHINES[seed // 2 % len(MACHINES)]
    case.check(run_guarded(case.module, machine, case.arguments, at_end=seed % 2))
    if not any(node.op is ops.WHILE for node in case.module.entry.nodes):  # A count could become endless.
        rng = np.random.default_rng(seed)
        run_guarded(case.module, machine, [hostile(x, rng) for x in case.arguments], at_end=seed % 3 > 0)


@pytest.mark.parametrize("seed", range(600, 640))
def test_no_index_reaches_outside_a_buffer(seed):
    check_guarded(seed, large=seed % 8 == 0)


@pytest.mark.parametrize(
    "seed, every_type, machine",
    [(6745, False, 1), (2000265, True, 1), (2001600, False, 0), (2002065, True, 1)],
)
@pytest.mark.parametrize("at_end", [False, True])
def test_a_register_whose_lanes_are_all_off_is_not_read(seed, every_type, machine, at_end):
    case = random_case(seed, every_type=every_type)
    case.check(run_guarded(case.module, MACHINES[machine], case.arguments, at_end))


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(action, count):
    for n in range(count // 5):
        action(n)
    before = resident_bytes()
    for n in range(count):
        action(count + n)
    return resident_bytes() - before


@needs_proc
def test_calls_leave_memory_flat():
    executable = hlow.compile(
        "x = f32[10000] parameter(0)\nROOT r = (f32[10000], f32[10000]) tuple(x, negate(x))"
    )
    x = np.ones(10_000, np.float32)
    assert growth(lambda _: executable(x), 100_000) < 1 << 20


@needs_proc
def test_compiling_and_dropping_keeps_little():
    def cycle(n):
        assert (
            hlow.compile(f"x = f32[{n + 1}] parameter(0)\nr = f32[{n + 1}] add(x, x)")(np.ones(n + 1, "f"))[n]
            == 2
        )

    assert growth(cycle, 200) < 200 * 200_000


@pytest.mark.parametrize("machine", MACHINES[:2])
@pytest.mark.parametrize("at_end", [False, True])
def test_looking_ahead_stops_at_the_last_index(machine, at_end):
    rng = np.random.default_rng(0)
    table, (sources, targets) = whole(rng, (9000, 40), np.float32), rng.integers(0, 9000, (2, 5003), np.int32)

    def picks(table, sources, targets):
        return table.at[targets].add(table[sources]), (table[sources] * table[targets]).sum(1)

    module = hlow.parse(jax.jit(picks).lower(table, sources, targets))
    added, products = run_guarded(module, machine, [table, sources, targets], at_end)
    np.testing.assert_array_equal(products, (table[sources] * table[targets]).sum(1))
    np.add.at(table, targets, table[sources])
    np.testing.assert_array_equal(added, table)
