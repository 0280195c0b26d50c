"""Which small kernels share a launch, and that sharing one changes no result."""

import random
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cpu_targets import compile_for
from support.decisions import AVX512, MANY_CORES, Decisions, array
from support.oracle import assert_identical
from support.random_programs import random_case

import hlow
from hlow.backends.cpu import build
from hlow.compiler.dump.plans import PlanView
from hlow.plan import side_by_side
from hlow.plan.arena import assign_offsets
from hlow.plan.thunks import Buffer, Copy, Plan, Run, While, buffers_of, grouped
from hlow.plan.verifier import verify_plan
from hlow.runtime.interpreter import TableHeader, TableStep
from hlow.schedule.base import Schedule, Tasks
from hlow.schedule.simd.library.sort import MergeSort
from hlow.target import cpu


def sizes_of_groups(thunks):
    return [len(group) for group in grouped(thunks) if len(group) > 1]


def widths(decisions):
    image = decisions._lowered.image()
    first = image.table.ctypes.data + TableHeader.SIZE
    return [TableStep.at(first + number * TableStep.SIZE).width for number in image.steps]


def without_groups(machine, module):
    with mock.patch.object(build, "group_small_kernels") as left_out:
        run = compile_for(machine, module, threads=1)
    assert left_out.called
    return run


def updates(weights, gradients):
    return [w - 0.1 * g / jnp.sqrt(g * g + 1) for w, g in zip(weights, gradients)]


def sorts(*rows):
    return [jnp.sort(x) for x in rows]


def test_an_optimisers_updates_are_one_launch_as_wide_as_they_pay_for():
    leaves = [array(2048)] * 100
    few, many = (Decisions(updates, leaves, leaves, machine=each) for each in (AVX512, MANY_CORES))
    assert sizes_of_groups(few.plan.thunks) == [100] and len(widths(few)) == 1
    assert 16 < widths(many)[0] < 64
    listing = PlanView(few.plan).thunks_text().splitlines()
    assert all(line.startswith("   1") and line.endswith("beside the one before") for line in listing[1:])


def test_too_little_work_and_kernels_that_fill_the_cores_stay_apart():
    for size, count in (16, 100), (2048, 3), (1 << 20, 3):
        leaves = [array(size)] * count
        assert not sizes_of_groups(Decisions(updates, leaves, leaves, machine=AVX512).plan.thunks)


def test_narrow_launches_join_only_where_cores_are_left_over():
    leaves = [array(1 << 16)] * 4
    few, many = (Decisions(updates, leaves, leaves, machine=each) for each in (AVX512, MANY_CORES))
    assert not sizes_of_groups(few.plan.thunks) and sizes_of_groups(many.plan.thunks) == [4]
    assert widths(many)[0] > 2 * widths(Decisions(updates, leaves[:1], leaves[:1], machine=MANY_CORES))[0]


def test_sorts_of_one_task_join_in_a_loop():
    def trips(*rows):
        return jax.lax.fori_loop(0, 5, lambda _, rows: sorts(*(jnp.sin(9 * x) for x in rows)), list(rows))

    plan = Decisions(trips, array(3000), array(3100), array(3200), machine=AVX512).plan
    (loop,) = (thunk for thunk in plan.thunks if isinstance(thunk, While))
    assert 3 in sizes_of_groups(loop.body)
    verify_plan(plan)


NODE = hlow.parse("ROOT x = f32[] parameter(0)").entry.root


def made_up(reads, writes, cycles, tasks=1):
    return Run(NODE, reads, writes, [], MergeSort(None, Tasks(tasks, cycles)))


def planned(thunks, machine=AVX512):
    plan = Plan(list(thunks), [])
    side_by_side.group_small_kernels(plan, machine)
    plan.arena_bytes = assign_offsets(plan)
    return plan


def chains(count, nbytes, cycles):
    """Each makes a temporary, and then a result of it."""
    for n in range(count):
        yield made_up([], [between := Buffer(nbytes)], cycles)
        yield made_up([between], [Buffer(nbytes, "result", n)], cycles)


def test_a_kernel_that_mostly_moves_the_callers_data_stays_on_two_cores():
    assert not sizes_of_groups(planned(chains(50, 16 << 10, 4000)).thunks)
    assert sizes_of_groups(planned(chains(50, 16 << 10, 4000), MANY_CORES).thunks) == [50, 50]


def test_no_kernel_passes_one_that_might_call_out_or_fail():
    runs = [made_up([], [Buffer(64, "result", n)], 50_000) for n in range(5)]
    runs[2].schedule = Schedule()
    assert grouped(planned(runs).thunks) == [runs[:2], runs[2:3], runs[3:]]


def test_the_arena_hardly_grows():
    plan = planned(chains(1000, 16 << 10, 50_000))
    assert plan.arena_bytes <= 128 << 10 and min(map(len, grouped(plan.thunks))) > 1


def history(thunks):
    """For each thunk, who last wrote all that it touches; and the same at the end."""
    writers, seen = {}, {}
    for thunk in thunks:
        reads, writes = buffers_of(thunk)
        seen[thunk] = [writers.get(each) for each in reads + writes]
        writers |= dict.fromkeys(writes, thunk)
    return seen, writers


def test_random_steps_read_what_they_read_before():
    groups = 0
    for seed in range(200):
        rng = random.Random(seed)
        known, thunks = [Buffer(64, "argument", n) for n in range(8)], []
        for _ in range(rng.randrange(5, 60)):
            target = rng.choice(known) if rng.random() < 0.3 else Buffer(rng.choice([64, 4096, 60_000]))
            reads = rng.sample(known, rng.randint(1, 2))
            cycles, tasks = rng.choice([(10, 1), (9000, 1), (50_000, 1), (50_000, 4), (1e7, 256)])
            thunks.append(
                made_up(reads, [target], cycles, tasks) if rng.random() < 0.9 else Copy(reads[0], target)
            )
            known.append(target)
        plan = planned(thunks, rng.choice([AVX512, MANY_CORES]))
        assert history(plan.thunks) == history(thunks)
        verify_plan(plan)
        groups += len(sizes_of_groups(plan.thunks))
        assert sizes_of_groups(plan.thunks) or plan.thunks == thunks
    assert groups > 200


def test_the_verifier_finds_a_race():
    first, second = chains(1, 64, 1)
    second.is_beside_previous = True
    with pytest.raises(AssertionError, match="written beside"):
        verify_plan(Plan([first, second], []))


def mixture(a, b, c, d, x, y):
    """Matmuls that keep packed panels in scratch, split sums of two launches, sorts and running totals."""
    return a @ b, c @ d, a @ d, x.sum(), (y * y).sum(), *sorts(x[:3000], y[:2900]), jnp.cumsum(y[:9000])


@pytest.mark.parametrize("cores", [2, 64])
def test_a_group_gives_the_bits_of_one_thread_and_numpys_values(cores):
    rng, machine = np.random.default_rng(0), replace(cpu.host(), cores=cores)
    shapes = (200, 64), (64, 96), (200, 64), (64, 96), (300_000,), (310_000,)
    a, b, c, d, x, y = arguments = [rng.random(dims, np.float32) for dims in shapes]
    text = jax.jit(mixture).lower(*arguments).as_text()
    assert max(sizes_of_groups(Decisions(text, machine=machine).plan.thunks)) >= (2 if cores == 2 else 6)
    run = compile_for(machine, hlow.parse(text), threads=7)
    alone = without_groups(machine, hlow.parse(text))(*arguments)
    for _ in range(20):
        assert_identical(run(*arguments), alone)
    a, b, c, d, x, y = (each.astype(np.float64) for each in arguments)
    expected = a @ b, c @ d, a @ d, x.sum(), y @ y, np.sort(x[:3000]), np.sort(y[:2900]), y[:9000].cumsum()
    for found, wanted in zip(alone, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_random_programs_with_every_possible_group(monkeypatch):
    machine, groups = replace(cpu.host(), cores=64), []

    def group_and_count(plan, machine):
        side_by_side.group_small_kernels(plan, machine)
        groups.extend(sizes_of_groups(list(plan.all_thunks())))

    monkeypatch.setattr(side_by_side, "_LEAST_SAVED_CYCLES", 1e-9)
    monkeypatch.setattr(side_by_side, "_MOVE_CYCLES", -1e6)
    monkeypatch.setattr(build, "group_small_kernels", group_and_count)
    for seed in range(14):
        module, arguments, *_ = random_case(seed)
        together = compile_for(machine, module)(*arguments)
        assert_identical(together, without_groups(machine, module)(*arguments))
    assert len(groups) >= 3


@pytest.mark.parametrize("threads", [1, 3])
def test_a_thread_keeps_no_panels_from_another_member(threads):
    def products(*factors):
        return [x @ w.T for x, w in zip(factors[::2], factors[1::2])]

    rng, machine = np.random.default_rng(0), replace(cpu.host(), cores=256)
    arguments = [rng.random(dims, np.float32) for dims in [(600, 200), (48, 200)] * 3]
    module = hlow.parse(jax.jit(products).lower(*arguments).as_text())
    found = Decisions(str(module), machine=machine)
    assert sizes_of_groups(found.plan.thunks) == [3]
    assert all(each.right.panel_bytes and each.right.memo_slot is not None for each in found.strategies)
    expected = products(*(each.astype(np.float64) for each in arguments))
    np.testing.assert_allclose(compile_for(machine, module, threads=threads)(*arguments), expected, rtol=1e-5)
