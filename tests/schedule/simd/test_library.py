"""Which algorithm a sort, an FFT or a factorisation gets on a described CPU. Nothing here runs."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg
from support.decisions import AVX2, AVX512, MANY_CORES, Decisions, array

import hlow
from hlow.codegen.generator import Generator
from hlow.hlo import ops
from hlow.schedule.base import Workspace
from hlow.schedule.scheduler import decide
from hlow.schedule.simd.library.calls import CustomCall
from hlow.schedule.simd.library.fft import Fold, Move, Rearrange, Sweep, Weigh
from hlow.schedule.simd.library.lapack import Cholesky, LapackCall, SmallLu, Threads, TriangularSolve
from hlow.schedule.simd.library.sort import MergeSort, RadixSort, SortingNetwork, Tournament
from hlow.target.widths import launch_width


def checked(module, machine=AVX2):
    """The schedule of the module's one library node, which must be all that its kernel needs."""
    nodes = [node for each in module.computations for node in each.nodes]
    (node,) = [node for node in nodes if node.op in (ops.SORT, ops.TOPK, ops.FFT, ops.CUSTOM_CALL)]
    generator = Generator(machine)
    schedule = generator.schedules.of(node)
    assert schedule == decide(node, machine)
    assert len({each.name for each in schedule.workspaces}) == len(schedule.workspaces)
    kernel = generator.kernel(node)
    assert tuple(each for each in kernel.resources if isinstance(each, Workspace)) == schedule.workspaces
    return schedule


def schedule_of(function, *arguments, machine=AVX2):
    return checked(Decisions(function, *arguments, machine=machine).module, machine)


@pytest.mark.parametrize(("machine", "lanes"), [(AVX2, 8), (AVX512, 16)])
def test_many_short_rows_take_a_lane_each_of_a_network(machine, lanes):
    schedule = schedule_of(jnp.sort, array(1000, 40), machine=machine)
    assert isinstance(schedule, SortingNetwork) and schedule.lanes == lanes


@pytest.mark.parametrize(
    ("dims", "chunks"), [((2, 1500), 1), ((8, 100_000), 1), ((100_000,), 6), ((1 << 22,), 16)]
)
def test_long_rows_get_a_radix_sort_and_threads_share_a_few(dims, chunks):
    schedule = schedule_of(jnp.sort, array(*dims))
    assert isinstance(schedule, RadixSort) and schedule.chunks == chunks
    assert bool(schedule.workspaces) == (chunks > 1)


@pytest.mark.parametrize(
    ("dims", "cores", "chunks"),
    [
        ((1 << 22,), 16, 64),
        ((1 << 22,), 64, 256),
        ((700_000,), 16, 32),
        ((8, 100_000), 16, 6),
        ((32, 100_000), 16, 1),
    ],
)
def test_a_radix_sort_has_whole_rounds_of_chunks_for_the_cores(dims, cores, chunks):
    assert schedule_of(jnp.sort, array(*dims), machine=replace(AVX2, cores=cores)).chunks == chunks


@pytest.mark.parametrize(
    ("dims", "tasks"), [("3,50", 1), ("1,1000000", 245), ("8,100000", 200), ("100,10000", 100)]
)
def test_a_comparator_without_keys_gets_a_merge_sort_with_the_same_chunks_on_any_cores(dims, tasks):
    program = """HloModule m
    by_difference {
      x = s32[] parameter(0)
      y = s32[] parameter(1)
      difference = s32[] subtract(x, y)
      zero = s32[] constant(0)
      ROOT less = pred[] compare(difference, zero), direction=LT
    }
    ENTRY main {
      x = s32[DIMS] parameter(0)
      ROOT sorted = s32[DIMS] sort(x), dimensions={1}, to_apply=by_difference
    }"""
    few, many = (checked(hlow.parse(program.replace("DIMS", dims)), each) for each in (AVX2, MANY_CORES))
    assert isinstance(many, MergeSort) and few.chunk_bits == many.chunk_bits and many.tasks.count >= tasks
    assert many.level_tasks is None or many.level_tasks.count == tasks


@pytest.mark.parametrize(
    ("cores", "k", "selects"), [(2, 20_000, False), (16, 100, False), (16, 20_000, True)]
)
def test_many_cores_select_by_radix_rather_than_play_many_serial_rounds(cores, k, selects):
    schedule = schedule_of(lambda x: jax.lax.top_k(x, k), array(1 << 20), machine=replace(AVX2, cores=cores))
    assert schedule.selects if selects else isinstance(schedule, Tournament)


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (jnp.sort, (2000, 100_000)),
        (lambda x: jax.lax.top_k(x, x.shape[1] // 1000), (20_000, 50_000)),
        (jnp.fft.rfft, (1003, 1005)),
    ],
)
def test_another_length_shares_all_but_a_short_function(function, lengths):
    def functions(length):
        code = Decisions(function, array(64, length), machine=AVX512).code
        return set(re.split(r"function @\w+", re.sub(r"call @\w+", "call", code)))

    first, second = map(functions, lengths)
    (new,) = second - first
    assert new.count("\n") < 70


@pytest.mark.parametrize(
    ("dims", "k", "kind"),
    [((8, 50_000), 40, Tournament), ((2, 3000), 3000, RadixSort), ((1000, 8), 4, SortingNetwork)],
)
def test_top_k_sorts_when_it_keeps_most_of_a_row(dims, k, kind):
    assert isinstance(schedule_of(lambda x: jax.lax.top_k(x, k), array(*dims)), kind)


@pytest.mark.parametrize(("rows", "is_shared"), [(1, True), (8, False)])
def test_threads_share_the_scan_of_a_few_long_rows(rows, is_shared):
    schedule = schedule_of(lambda x: jax.lax.top_k(x, 40), array(rows, 200_000))
    assert bool(schedule.scan_tasks) == bool(schedule.workspaces) == is_shared


@pytest.mark.parametrize(("machine", "radices"), [(AVX2, (4, 4, 4, 8)), (AVX512, (8, 8, 8))])
def test_the_registers_decide_the_radices(machine, radices):
    (sweep,) = schedule_of(jnp.fft.fft, array(64, 512, dtype=np.complex64), machine=machine).steps
    assert sweep.radices == radices and sweep.lanes == machine.lanes(4)


def test_an_image_is_transformed_in_the_result_and_in_whole_vectors():
    schedule = schedule_of(jnp.fft.fft2, array(128, 128, dtype=np.complex64))
    moves = [(sweep.move_in, sweep.move_out) for sweep in schedule.steps]
    assert moves == [(Move.ALONG, Move.ALONG), (Move.ACROSS, Move.ACROSS)] and not schedule.workspaces


def test_one_long_line_is_folded_into_a_matrix():
    columns, rows, fold = schedule_of(jnp.fft.rfft, array(1 << 17)).steps
    assert columns.transforms.twisted and columns.transforms.length == rows.transforms.length == 256
    assert isinstance(fold, Fold)


def test_a_prime_length_becomes_a_convolution():
    (sweep,) = schedule_of(jnp.fft.fft, array(64, 17, dtype=np.complex64)).steps
    assert sweep.bluestein_length == 36
    steps = schedule_of(jnp.fft.fft, array(4099, dtype=np.complex64)).steps
    assert list(map(type, steps)) == [Weigh, Sweep, Sweep, Weigh, Sweep, Sweep, Weigh]


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (jnp.fft.fft, (1 << 22,)),
        (jnp.fft.fft, (3_000_000,)),
        (jnp.fft.fft, (1_000_003,)),
        (jnp.fft.fft, (8 * 125_003,)),
        (jnp.fft.fft2, (2048, 2048)),
        (jnp.fft.fft2, (1 << 20, 4)),
        (jnp.fft.fft2, (4, 1 << 20)),
        (jnp.fft.fftn, (128, 128, 128)),
    ],
)
def test_every_step_of_a_large_fft_has_tasks_for_64_cores(function, dims):
    x = array(*dims, dtype=np.complex64)
    few, many = (Decisions(function, x, machine=each).runs[0].schedule for each in (AVX512, MANY_CORES))
    assert few == many and min(step.tasks.count for step in many.steps) >= 64


def test_few_long_columns_are_transformed_as_rows():
    steps = schedule_of(jnp.fft.fft2, array(1 << 17, 4, dtype=np.complex64)).steps
    assert list(map(type, steps)) == [Sweep, Rearrange, Sweep, Sweep, Rearrange]


def solve(a, b):
    return linalg.triangular_solve(a, b, left_side=True, transpose_a=True)


@pytest.mark.parametrize(
    ("function", "arguments", "kind"),
    [
        (linalg.cholesky, [array(500, 500)], Cholesky),
        (linalg.cholesky, [array(3000, 3000)], LapackCall),
        (linalg.cholesky, [array(50, 50, dtype=np.complex64)], LapackCall),
        (linalg.lu, [array(100, 32, 32)], SmallLu),
        (linalg.lu, [array(100, 33, 33)], LapackCall),
        (solve, [array(1000, 1000), array(1000, 30)], TriangularSolve),
    ],
)
def test_real_matrices_of_moderate_size_need_no_lapack(function, arguments, kind):
    assert isinstance(schedule_of(function, *arguments), kind)


@pytest.mark.parametrize(("order", "is_pipelined"), [(40, False), (500, True)])
def test_threads_share_a_large_cholesky_in_place(order, is_pipelined):
    schedule = schedule_of(linalg.cholesky, array(order, order))
    assert schedule.is_pipelined == is_pipelined and schedule.updates == {0: 0}


@pytest.mark.parametrize(("cores", "vectors"), [(2, 3), (16, 2), (64, 2)])
def test_many_cores_get_narrower_panels_and_are_told_the_work(cores, vectors):
    machine, a = replace(AVX512, cores=cores), array(1000, 1000)
    factor = schedule_of(linalg.cholesky, a, machine=machine)
    solution = schedule_of(solve, a, array(1000, 500), machine=machine)
    for schedule in (factor, solution):
        assert schedule.panel.vectors == vectors and schedule.tasks.cycles > 1000**3 / 6 / 32


def test_a_batch_of_lapack_calls_is_worth_many_threads():
    tasks = schedule_of(jnp.linalg.eigh, array(1000, 20, 20), machine=MANY_CORES).tasks
    assert launch_width(MANY_CORES, tasks.cycles, tasks.count) == tasks.count > 16


def test_one_vector_against_a_large_transposed_triangle_goes_to_trsv():
    assert schedule_of(solve, array(1000, 1000), array(1000, 1)).routine == "strsv"


@pytest.mark.parametrize(
    ("dims", "threads"),
    [((20, 20), Threads.ONE), ((100, 20, 20), Threads.OURS), ((500, 500), Threads.OPENBLAS)],
)
def test_only_large_matrices_get_the_threads_of_openblas(dims, threads):
    assert schedule_of(jnp.linalg.eigh, array(*dims)).threads is threads


def test_only_a_square_matrix_is_transposed_in_place():
    square, tall = (schedule_of(linalg.lu, array(rows, 40)) for rows in (40, 60))
    assert square.updates == {0: 0} and not square.workspaces
    assert tall.may_overwrite == {0: (0,)} and list(tall.private_offsets) == ["a"]


def test_a_users_call_updates_what_it_aliases():
    program = """x = f32[3] parameter(0)
    ROOT y = f32[3] custom-call(x), custom_call_target="mine", output_to_operand_aliasing={{}: (0, {})}"""
    assert checked(hlow.parse(program)) == CustomCall("mine", updates={0: 0})


def test_a_schedule_prints_its_decisions():
    assert str(schedule_of(jnp.sort, array(2, 1500))).splitlines() == [
        "radix sort",
        "  rows: 2 of length 1500 and stride 1, first 1500 by f32 ascending",
        "  tasks: 2, for 2 pieces and 66288 cycles",
        "  lanes: 8",
        "  digit bits: 11",
    ]
