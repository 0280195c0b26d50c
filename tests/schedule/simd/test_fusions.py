"""The schedules of a CPU's fusions, read as data."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.cpu_targets import MACHINES
from support.decisions import AVX2, AVX512, DESCRIBED, MANY_CORES, ZEN_5, Decisions, array
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_contractions import random_convolution, random_einsum, random_use, whole

import hlow
from hlow.hlo import ops
from hlow.hlo.rewrite import rewrite_module
from hlow.passes.fusion.config import with_tiles
from hlow.passes.pipeline import run_passes
from hlow.schedule.scheduler import decide
from hlow.schedule.simd.fusion import other_tile_sizes
from hlow.schedule.simd.register_tiles import Reading

INDICES = array(1 << 11, dtype=np.uint32)  # too few for many cores to share
STRATEGIES = {
    "register tiles": (jnp.matmul, array(256, 256), array(256, 256)),
    "dot products": (lambda x, w: x @ w.T, array(4, 2048), array(512, 2048)),
    "block transpose": (jnp.transpose, array(300, 500)),
    "element scatter": (lambda x, i: x.at[i].add(1.0), array(1 << 20), INDICES),
    "vector loops": (jax.nn.softmax, array(300, 500)),
}


@pytest.mark.parametrize("machine", DESCRIBED.values(), ids=DESCRIBED)
@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_is_chosen_and_its_schedule_is_a_value(name, machine):
    run = Decisions(*STRATEGIES[name], machine=machine).runs[-1]
    assert name in run.schedule.summary.split(", ") and f"strategy: {name}" in str(run.schedule)
    again = decide(run.node, machine)
    assert again == run.schedule and str(again) == str(run.schedule)
    assert decide(run.node, AVX512 if machine is AVX2 else AVX2) != run.schedule
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.schedule.launches[0].tiling.sizes = ()


@pytest.mark.parametrize(
    "function, dims, role, with_axes, vector_extent",
    [
        (lambda x: x.sum(0), (64, 512), "parallel", [], 512),
        (lambda x: x.sum(1), (8, 4096), "reduced", [], 4096),
        (lambda x: x.sum(1), (1000, 48), "reduced", ["rows"], 48),
        (lambda x: jnp.cumsum(x, 1), (2, 4096), "serial", [], 4096),
        (lambda x: x[:, ::-1] * x[:, :1], (5000, 3), "parallel", ["components"], 5000),
    ],
)
def test_the_vector_axis(function, dims, role, with_axes, vector_extent):
    loops = Decisions(function, array(*dims), machine=AVX512).strategies[0]
    assert (loops.vector.role, loops.vector.variable.extent, loops.lanes) == (role, vector_extent, 16)
    assert [name for name in ("rows", "components") if getattr(loops, name)] == with_axes


@pytest.mark.parametrize(
    "function, shapes, reading",
    [
        (jnp.matmul, [(512, 512), (512, 512)], Reading.PACKED_BY_FIRST_TILE),
        (lambda x, w: x @ w.T, [(512, 512), (512, 512)], Reading.PACKED_BY_COPY),
        (jnp.matmul, [(512, 32), (32, 64)], Reading.IN_PLACE),
        (lambda x: x @ np.eye(512, dtype=np.float32), [(512, 512)], Reading.IN_PLACE),
    ],
)
def test_how_the_right_factor_is_read(function, shapes, reading):
    (tiles,) = Decisions(function, *(array(*dims) for dims in shapes), machine=AVX512).strategies
    assert (tiles.left.reading, tiles.right.reading) == (Reading.IN_PLACE, reading)


def test_a_few_rows_stream_a_large_factor():
    (tiles,) = Decisions(jnp.matmul, array(16, 4096), array(4096, 4096), machine=AVX512).strategies
    assert tiles.order.streams and tiles.depth_blocks[0] <= 48


def test_a_long_sum_is_split_alike_on_any_number_of_cores():
    few, many = (Decisions(jnp.sum, array(1 << 24), machine=x).runs[0].schedule for x in (AVX512, MANY_CORES))
    assert few == many and len(few.launches) == 2 and len(few.workspaces) == 1


def test_a_deep_narrow_matmul_keeps_its_unit_when_its_sum_is_split():
    def gram(x):
        return jnp.dot(x, x.T, preferred_element_type=np.int32)

    found = Decisions(gram, array(48, 1 << 16, dtype=np.int8), machine=AVX2)
    assert found.runs[0].schedule.workspaces and found.strategies[0].matmul.unit.instruction == "pmaddwd"


def test_planning_imports_no_code_generator():
    script = """
import sys
from hlow import parse
from hlow.passes.pipeline import run_passes
from hlow.plan.planner import make_plan
from hlow.schedule.scheduler import Schedules
from hlow.target.cross import MACHINES
machine = MACHINES["aarch64"]
plan = make_plan(run_passes(parse(sys.argv[1]), machine), Schedules(machine).of)
print(len(plan.kernels), [name for name in sys.modules if name.startswith(("hlow.kernel", "hlow.codegen"))])
"""
    program = (ROOT / "examples/softmax.hlo").read_text()
    assert subprocess.check_output([sys.executable, "-c", script, program], text=True) == "1 []\n"


@pytest.mark.parametrize("seed", range(24))
def test_any_tiles_that_tuning_may_try_are_right(seed, monkeypatch):
    rng, machine = np.random.default_rng(seed), MACHINES[seed % len(MACHINES)]
    product, shapes = (random_einsum if seed % 2 else random_convolution)(rng)
    function, arguments = random_use(rng, product, *(whole(rng, dims, np.float32) for dims in shapes))
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)

    def retile(node):
        sizes = other_tile_sizes(decide(node, machine), machine) if node.op is ops.FUSION else []
        return with_tiles(node, sizes[rng.integers(len(sizes))]) if sizes else None

    monkeypatch.setattr("support.guard_pages.run_passes", lambda *xs: rewrite_module(run_passes(*xs), retile))
    got = run_guarded(hlow.parse(lowered), machine, list(arguments), at_end=seed // 2 % 2)
    want = jax.tree.leaves(lowered.compile()(*arguments))
    assert_identical([x + 0 for x in got], [np.asarray(x) + 0 for x in want])


def test_packed_weights_are_prefetched_only_by_the_first_tile_that_reads_them():
    weights = np.eye(768, 1536, dtype=np.float32)
    (tiles,) = Decisions(lambda x: x @ weights, array(1024, 768), machine=AVX512).strategies
    assert tiles.right.reading is Reading.IN_PLACE and tiles.right.prefetch and tiles.right.memo_slot == 0


@pytest.mark.parametrize(
    "rows, left, strategy",
    [(16, np.int8, "dot products"), (64, np.int8, "register tiles"), (16, np.float32, "dot products")],
)
def test_weights_that_lie_along_the_depth_are_packed_only_where_panels_win(rows, left, strategy):
    weights, total = np.eye(1024, dtype=np.int8)[::-1], np.int32 if left is np.int8 else left

    def layer(x):
        return x.astype(total) @ jnp.asarray(weights).astype(total).T

    (run,) = Decisions(layer, array(rows, 1024, dtype=left), machine=ZEN_5).runs
    assert run.schedule.summary == strategy


def test_one_register_tile_leaves_packed_weights_to_the_hardware_prefetcher():
    weights = np.eye(1024, dtype=np.float32)
    (tiles,) = Decisions(lambda x: x @ weights, array(4, 1024), machine=AVX512).strategies
    assert tiles.right.reading is Reading.IN_PLACE and tiles.right.prefetch is None


def test_a_few_narrow_columns_are_widened_once():
    narrow = array(512, 2, dtype=jnp.float8_e4m3fn)
    found = Decisions(lambda x, w: x @ w.astype(np.float32), array(512, 512), narrow, machine=AVX512)
    assert str(found.runs[0].node.shape) == "f32[2,512]"


def test_concatenated_factors_reach_a_narrow_unit():
    def joined(x, y, w):
        return jnp.concatenate([x.astype(np.int32), y.astype(np.int32)], 1) @ w.astype(np.int32)

    halves, weights = [array(256, 128, dtype=np.int8)] * 2, array(256, 256, dtype=np.int8)
    assert Decisions(joined, *halves, weights, machine=ZEN_5).strategies[-1].matmul.unit.parts == 4


@pytest.mark.parametrize("columns", [2, 3, 4])
def test_points_times_a_tiny_matrix_run_across_the_points(columns):
    (loops,) = Decisions(jnp.matmul, array(100_000, 3), array(3, columns), machine=AVX512).strategies
    assert loops.vector.role == "parallel" and loops.components.size == columns


def test_a_transpose_among_other_ops_still_goes_in_blocks():
    (run,) = Decisions(lambda x: (x + x.T) / 2, array(500, 500), machine=DESCRIBED["avx512"]).runs
    assert "block transpose" in run.schedule.summary


@pytest.mark.parametrize(("rows", "is_far"), [(128, False), (4096, True)])
def test_only_a_left_factor_beyond_the_cache_is_prefetched(rows, is_far):
    decisions = Decisions(jnp.matmul, array(rows, 384), array(384, 384), machine=DESCRIBED["avx512"])
    assert [tiles.left.prefetches for tiles in decisions.strategies] == [is_far]
