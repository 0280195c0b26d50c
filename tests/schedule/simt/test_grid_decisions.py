"""What is decided for a grid. Values stay right when a strategy stops being chosen, so they cannot tell."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import ROOT, gpu_programs
from support.grid_devices import DEVICES, scheduled_nodes, schedules

import hlow
from hlow.codegen.generator import Generator
from hlow.codegen.simt.kernels import GridTask
from hlow.passes.pipeline import grid_passes, run_passes
from hlow.plan.planner import make_plan
from hlow.schedule.chains import LONGEST_CHAIN
from hlow.schedule.scheduler import decide
from hlow.schedule.simt.fusion import ScatterLaunch
from hlow.schedule.simt.library.calls import BlockFactorisation
from hlow.schedule.simt.library.fft import Bluestein, FourStep, GridFft, InBlock
from hlow.schedule.simt.library.sort import BitonicSort
from hlow.schedule.simt.matmul import MatmulLaunch
from hlow.schedule.simt.threads import Team
from hlow.schedule.simt.tiles import TileLaunch
from hlow.schedule.simt.transpose import TransposeLaunch
from hlow.target.gpu import amd, nvidia, opencl

H100 = nvidia("sm_90")


def only(function, *shapes, gpu=H100, dtype=np.float32, kind=object):
    (schedule,) = (x for x in schedules(function, *shapes, gpu=gpu, dtype=dtype) if isinstance(x, kind))
    return schedule


def only_mapping(*arguments, **options):
    (launch,) = only(*arguments, **options).launches
    return launch.phases[0].nests[0]


def dense(x, w, bias):
    return jnp.maximum(x @ w + bias, 0)


def add_rows(x, updates):
    return x.at[updates[:, 0].astype(np.int32)].add(updates)


EVERY_KIND = {
    "tiles": (jax.nn.softmax, (512, 1000)),
    "split sum": (jnp.mean, (1 << 22,)),
    "matmul": (dense, (512, 256), (256, 512), (512,)),
    "split-K that is split again": (jnp.matmul, (8, 77333), (77333, 3)),
    "transpose": (lambda x, y: x.T + y, (100, 200), (200, 100)),
    "scatter": (add_rows, (50, 8), (500, 8)),
    "sort": (jnp.argsort, (2, 10000)),
    "top-k": (lambda x: lax.top_k(x, 5), (2, 100000)),
    "fft": (jnp.fft.rfftn, (17, 10007)),
    "factorisations": (jnp.linalg.solve, (20, 20), (20, 70)),
}


@pytest.mark.parametrize("gpu", [H100, amd("gfx942"), DEVICES["plain"]], ids=["nvidia", "amd", "plain"])
@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_schedule_is_plain_data_that_its_kernel_follows(name, gpu):
    generator = Generator(gpu)
    for node in scheduled_nodes(*EVERY_KIND[name], gpu=gpu):
        schedule, again = decide(node, gpu), decide(node, gpu)
        assert schedule == again and str(schedule) == str(again) and "0x" not in str(schedule)
        kernel, count = generator.kernel(node), len(schedule.workspaces)
        assert len({each.name for each in schedule.workspaces}) == count
        assert tuple(kernel.resources[:count]) == schedule.workspaces
        if hasattr(schedule, "launches"):
            grids = [[(x.blocks, x.threads) for x in each.launches] for each in (schedule, kernel)]
            assert grids[0] == grids[1]


def test_planning_generates_no_code(monkeypatch):
    monkeypatch.delattr(GridTask, "launch")
    module = run_passes(hlow.parse(gpu_programs.TOTAL), H100, table=grid_passes())
    assert make_plan(module, Generator(H100).schedules.of, (), None).arena_bytes


def test_the_docs_show_a_schedule_as_it_prints():
    assert (
        f"```text\n{only(lambda x: x.sum(0), (9000, 288))}\n```" in (ROOT / "docs/gpu-kernels.md").read_text()
    )


@pytest.mark.parametrize("dtype, lanes", [(np.float64, 2), (np.float32, 4), (jnp.bfloat16, 8)])
def test_a_map_takes_whole_vectors_and_may_overwrite_its_operand(dtype, lanes):
    assert only_mapping(jnp.negative, (1 << 22,), dtype=dtype).lanes == lanes
    assert only(jnp.negative, (1 << 22,), dtype=dtype).reusable == {0: [0]}


@pytest.mark.parametrize(
    "gpu, team",
    [
        (H100, Team(256, 1, 5, (8,))),
        (amd("gfx942"), Team(256, 1, 6, (4,))),
        (opencl(), Team(256, 1, 0, (8, 8, 4))),
    ],
)
def test_neighbours_share_a_row_and_shuffle_as_far_as_the_device_can(gpu, team):
    mapping = only_mapping(lambda x: x.sum(1), (4096, 4096), gpu=gpu)
    assert mapping.is_team_adjacent and mapping.run == 4 and mapping.team == team


def test_a_combiner_that_does_not_commute_has_no_team():
    def in_order(x):
        return lax.reduce(x, np.int32(0), lambda a, b: a * 3 + b, (1,))

    assert only_mapping(in_order, (70, 3000), dtype=np.int32).team.size == 1


def test_a_long_sum_in_one_thread_goes_in_blocks():
    steps = only_mapping(lambda x: x.sum(0), (9000, 1 << 20)).steps
    assert steps.steps > LONGEST_CHAIN >= steps.block.steps


def test_a_softmax_passes_values_in_shared_memory_while_they_fit():
    short, long = only(jax.nn.softmax, (4096, 1000)), only(jax.nn.softmax, (4096, 20000))
    assert not short.workspaces and len(short.launches[0].kept_on_chip) == 3
    assert [each.nbytes for each in long.workspaces] == [4096 * 20000 * 4]


def test_a_sum_to_one_result_is_split_among_blocks():
    (together,) = only(jnp.sum, (1 << 22,)).launches
    assert [phase.chunks for phase in together.phases] == [512, 1]
    assert [len(launch.phases) for launch in only(jnp.sum, (1 << 22,), gpu=opencl()).launches] == [1, 1]


def test_a_dense_layer_is_one_large_tiled_product_with_an_epilogue():
    schedule = only(dense, (4096, 1024), (1024, 4096), (4096,))
    (launch,) = schedule.launches
    assert (launch.tile.rows, launch.tile.columns, launch.split_k) == (128, 128, 1)
    assert launch.epilogue and not launch.stores_sums and not schedule.workspaces


def test_a_deep_product_with_few_tiles_splits_k():
    schedule = only(jnp.matmul, (64, 8192), (8192, 64))
    product, total = schedule.launches
    assert product.split_k > 1 and isinstance(total, TileLaunch)
    assert [each.nbytes for each in schedule.workspaces] == [product.split_k * 64 * 64 * 4]


@pytest.mark.parametrize("chip, instruction", [("sm_75", "multiply-add"), ("sm_80", "mma")])
def test_narrow_factors_take_the_unit_of_the_chip(chip, instruction):
    launch = only(jnp.matmul, (2048, 512), (512, 2048), gpu=nvidia(chip), dtype=jnp.bfloat16).launches[0]
    assert launch.unit.instruction == instruction
    assert launch.left.is_loaded_along_depth and not launch.right.is_loaded_along_depth
    assert launch.left.is_depth_minor == (instruction == "mma")


def test_the_groups_of_a_convolution_are_a_batch():
    def grouped(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=4
        )

    roles = only(grouped, (8, 32, 32, 64), (3, 3, 16, 128)).launches[0].roles
    assert [v.extent for v in roles.batch] == [4] and [v.extent for v in roles.columns] == [32]


@pytest.mark.parametrize(
    "function, shapes, dtype, kind",
    [
        (jnp.matmul, [(512, 512), (512, 512)], np.float32, MatmulLaunch),
        (jnp.matmul, [(512, 512), (512,)], np.float32, TileLaunch),
        (jnp.transpose, [(100, 200)], np.float32, TransposeLaunch),
        (jnp.transpose, [(100, 3)], np.float32, TileLaunch),
        (add_rows, [(50, 8), (500, 8)], np.float32, ScatterLaunch),
        (add_rows, [(50, 8), (4, 8)], np.float32, TileLaunch),
    ],
)
def test_the_strategy(function, shapes, dtype, kind):
    assert isinstance(schedules(function, *shapes, gpu=H100, dtype=dtype)[-1].launches[0], kind)


@pytest.mark.parametrize("dtype, atomic", [(np.int32, "add"), (np.float32, None)])
def test_only_integers_are_scattered_by_atomics(dtype, atomic):
    schedule = schedules(add_rows, (50, 8), (500, 8), gpu=H100, dtype=dtype)[-1]
    assert schedule.updates and schedule.launches[0].atomic == atomic


def test_rows_that_fit_in_a_tile_are_sorted_in_one_launch():
    short, long = (only(jnp.sort, (8, length), kind=BitonicSort) for length in (4096, 4097))
    assert short.by_keys and len(short.launches) == 1 and not short.workspaces
    assert len(long.launches) == 3 and len(long.workspaces) == long.words


@pytest.mark.parametrize("k, kept", [(5, 8), (1024, 1024), (1025, 0)])
def test_top_k_selects_unless_it_keeps_much_of_a_tile(k, kept):
    assert only(lambda x: lax.top_k(x, k), (2, 10000), kind=BitonicSort).launches[0].kept == kept


@pytest.mark.parametrize("length, method", [(4096, InBlock), (1 << 16, FourStep), (1009, Bluestein)])
def test_the_method_of_an_fft(length, method):
    schedule = only(jnp.fft.fft, (4, length), dtype=np.complex64, kind=GridFft)
    assert isinstance(schedule.last_axis, method) and len(schedule.workspaces) == (method is not InBlock)


@pytest.mark.parametrize("most", [64, 128, 1024])
def test_a_factorisation_keeps_to_the_threads_that_a_block_may_have(most):
    gpu = replace(H100, max_threads=most)
    schedule = only(jnp.linalg.cholesky, (3, 40, 40), gpu=gpu, kind=BlockFactorisation)
    assert (schedule.blocks, schedule.threads, schedule.updates) == (3, min(most, 256), {0: 0})
