"""Scans, scatters and packing that only a machine of many cores divides: the decisions, values and bits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.cpu_targets import MACHINES, compile_for
from support.decisions import AVX2, AVX512, SAPPHIRE_RAPIDS, Decisions, array
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_contractions import random_convolution, random_einsum, random_use

import hlow
from hlow.schedule.simd.divisions import OwnedScatter, RunningChunk
from hlow.schedule.simd.register_tiles import Reading, RegisterTiles


def normal(*dims, dtype=np.float32):
    return lambda rng: rng.normal(size=dims).astype(dtype)


def integers(low, high, *dims, dtype=np.int32):
    return lambda rng: rng.integers(low, high, dims).astype(dtype)


def skewed(rows, count):
    return lambda rng: np.sort(rng.zipf(1.3, count) % rows).astype(np.int32)


def with_nan(rng):
    x = rng.normal(size=400_003).astype(np.float32)
    x[300_000] = np.nan
    return x


def adding(table, places, updates):
    return table.at[places].add(updates, mode="drop")


def setting(table, places, updates):
    return table.at[places].set(updates, mode="drop")


def convolution(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def in_integers(x, y):
    return jnp.matmul(x, y, preferred_element_type=np.int32)


def both_sums(x, w):
    y = x @ w
    return y - y.mean(0) + (y * y).mean(1, keepdims=True) / 1e3


SCANS = {
    "sum": (jnp.cumsum, normal(1 << 19)),
    "three levels of blocks, and a tail": (jnp.cumsum, normal(1_000_003)),
    "backwards": (lambda x: lax.cumsum(jnp.abs(x), reverse=True), normal(300_001)),
    "few rows": (lambda x: x.cumsum(1), normal(3, 150_001)),
    "columns": (lambda x: x.cumsum(0), normal(10_001, 37)),
    "the middle axis": (lambda x: x.cumsum(1), normal(2, 9000, 3, 8)),
    "maximum": (lax.cummax, with_nan),
    "minimum of columns, backwards": (lambda x: lax.cummin(x, 0, reverse=True), normal(20_001, 19)),
    "integers": (lambda x: x.cumsum(1), integers(-(2**31), 2**31, 2, 200_001)),
    "product of integers": (lambda x: jnp.cumprod(x | 1), integers(0, 99, 300_000)),
    "logarithms": (lax.cumlogsumexp, normal(50_001)),
}
SCATTERS = {
    "rows": (adding, normal(9000, 40), integers(-99, 9099, 10_001), normal(10_001, 40)),
    "wide rows": (adding, normal(700, 300), skewed(700, 1001), normal(1001, 300)),
    "copies too": (adding, normal(2000, 32), integers(0, 2000, 30_000), normal(30_000, 32)),
    "the last wins": (setting, normal(3000, 33), integers(0, 3000, 9000), normal(9000, 33)),
    "bags": (adding, normal(5000, 50), integers(0, 5000, 300, 23), normal(300, 23, 50)),
    "elements": (adding, normal(600_000), integers(-9, 600_009, 200_001), normal(200_001)),
    "two indices": (
        lambda table, i, j, updates: table.at[i, j].max(updates),
        *(normal(70, 90, 32), integers(0, 70, 8000), integers(0, 90, 8000), normal(8000, 32)),
    ),
    "a batch": (jax.vmap(adding), normal(2, 3000, 32), integers(0, 3000, 2, 5000), normal(2, 5000, 32)),
}
MATMULS = {
    "matmul": (jnp.matmul, normal(600, 2100), normal(2100, 128)),
    "transposed": (lambda x, y: jax.nn.relu(x @ y.T), normal(400, 2048), normal(128, 2048)),
    "convolution": (convolution, normal(1, 14, 14, 256), normal(3, 3, 256, 128)),
    "a split sum after it": (lambda x, y: ((x @ y) ** 2).sum(0), normal(1024, 2048), normal(2048, 128)),
    "bytes": (
        in_integers,
        *(integers(-128, 128, *dims, dtype=np.int8) for dims in [(600, 4096), (4096, 256)]),
    ),
}
FUSED = {
    "sums along both axes of a matmul": (both_sums, normal(768, 512), normal(512, 256)),
    "short rows after a matmul": (lambda x, w: jax.nn.softmax(x @ w), normal(400, 512), normal(512, 192)),
    "a total over a few images": (
        lambda x, w: (convolution(x, w) ** 2).sum(),
        normal(32, 12, 12, 32),
        normal(3, 3, 32, 64),
    ),
}
CASES = SCANS | SCATTERS | MATMULS | FUSED


def case(name):
    function, *makers = CASES[name]
    rng = np.random.default_rng(0)
    return function, [make(rng) for make in makers]


def decided(name, cores, machine=AVX512):
    function, arguments = case(name)
    return Decisions(function, *arguments, machine=replace(machine, cores=cores))


def has(kind, found):
    return any(isinstance(each, kind) for each in found.strategies)


@pytest.mark.parametrize("name", CASES)
def test_values_are_xlas_and_bits_are_those_of_two_cores(name):
    function, arguments = case(name)
    machine = MACHINES[list(CASES).index(name) % len(MACHINES)]
    module = hlow.parse(jax.jit(function).lower(*arguments).as_text())
    few, *many = (
        compile_for(replace(machine, cores=n), module, threads=3)(*arguments) for n in (2, 16, 64, 192)
    )
    for each in many:
        assert_identical(each, few)
    expected = np.asarray(jax.jit(function)(*arguments))
    tolerance = 2e-5 * np.nanmax(abs(expected)) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(many[0], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["few rows", "columns", "maximum", "rows", "copies too", "elements"])
def test_a_run_with_fewer_threads_gives_the_same(name):
    function, arguments = case(name)
    text = jax.jit(function).lower(*arguments).as_text()
    expected = compile_for(replace(MACHINES[0], cores=2), text)(*arguments)
    for threads in (1, 2, 7):
        run = compile_for(replace(MACHINES[0], cores=64), text, threads=threads)
        run(*(x[::-1].copy() for x in arguments))  # Its workspaces must not hold the right totals by chance.
        assert_identical(run(*arguments), expected)


@pytest.mark.parametrize("scan", [lax.cummax, lax.cummin])
def test_even_the_nans_of_a_running_extreme_keep_their_bits(scan):
    x = with_nan(np.random.default_rng(0))
    text = jax.jit(scan).lower(x).as_text()
    few, many = (compile_for(replace(MACHINES[0], cores=n), text, threads=3)(x) for n in (2, 64))
    assert many.tobytes() == few.tobytes()
    np.testing.assert_array_equal(many, scan(x))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "name", ["backwards", "columns", "maximum", "rows", "bags", "elements", "convolution"]
)
def test_nothing_outside_a_buffer_is_touched(name, at_end):
    function, arguments = case(name)
    module = hlow.parse(jax.jit(function).lower(*arguments).as_text())
    found = run_guarded(module, replace(MACHINES[2], cores=64), arguments, at_end)
    assert_identical(found, compile_for(MACHINES[2], module)(*arguments))


def divide_at_any_size(monkeypatch):
    for name in (
        "fusion._LONG_TASK_CYCLES",
        "shared_panels._LAUNCH_CYCLES",
        "shared_panels._LEAST_GAIN",
    ):
        monkeypatch.setattr(f"hlow.schedule.simd.{name}", 0)
    monkeypatch.setattr("hlow.schedule.simd.shared_panels._SHARING_CYCLES", 1)


@pytest.mark.parametrize("seed", range(10))
def test_random_contractions_keep_their_bits(seed, monkeypatch):
    divide_at_any_size(monkeypatch)
    rng, machine = np.random.default_rng(seed), MACHINES[seed % len(MACHINES)]
    product, shapes = (random_einsum, random_convolution)[seed % 3 == 0](rng)
    function, arguments = random_use(rng, product, *(normal(*dims)(rng) for dims in shapes))
    text = jax.jit(function).lower(*arguments).as_text()
    few, many = (compile_for(replace(machine, cores=n), text)(*arguments) for n in (2, 64))
    assert_identical(many, few)


def test_the_error_of_a_divided_scan_hardly_grows():
    x = np.full(1 << 22, 0.1, np.float32)
    found = compile_for(replace(MACHINES[0], cores=64), jax.jit(jnp.cumsum).lower(x).as_text())(x)
    np.testing.assert_allclose(found, x.astype(np.float64).cumsum(), rtol=2e-6)


@pytest.mark.parametrize("name", SCANS | SCATTERS)
def test_only_many_cores_divide_it(name):
    kind, many = RunningChunk if name in SCANS else OwnedScatter, decided(name, 64)
    assert has(kind, many) and not has(kind, decided(name, 2))
    (run,) = (
        run for run in many.runs if any(isinstance(x.nests[0].strategy, kind) for x in run.schedule.launches)
    )
    assert all(launch.tiling.task_count >= 16 for launch in run.schedule.launches)


@pytest.mark.parametrize("name", MATMULS)
def test_many_cores_share_panels_that_two_pack_for_themselves(name):
    few, many = decided(name, 2), decided(name, 64)
    assert few.packs_right_factor and not any("panels" in x.name for x in few.runs[-1].schedule.workspaces)
    assert not many.packs_right_factor and "panels" in many.runs[-1].schedule.workspaces[0].name


@pytest.mark.parametrize("machine", [AVX2, AVX512, SAPPHIRE_RAPIDS], ids=lambda machine: machine.chip)
def test_panels_that_one_thread_uses_are_not_shared(machine):
    found = Decisions(jnp.matmul, array(64, 512), array(512, 8192), machine=replace(machine, cores=16))
    (tiles,) = found.strategies
    assert isinstance(tiles, RegisterTiles) and tiles.right.reading is not Reading.IN_PLACE


@pytest.mark.parametrize("name", FUSED)
def test_sums_that_are_fused_with_a_matmul_leave_it_many_tasks(name):
    launches = [launch for run in decided(name, 64).runs for launch in run.schedule.launches]
    (tiling,) = (launch.tiling for launch in launches if any(each.nest.is_matmul for each in launch.nests))
    assert tiling.task_count >= 32


@pytest.mark.parametrize(
    "left, right",
    [
        ((768, 768), (768,)),
        ((768,), (768, 768)),
        ((8, 1 << 20), (1 << 20,)),
        ((4, 4096), (4096, 4096)),
        ((8192, 1024), (1024, 8)),
        ((64, 100_000), (100_000, 64)),
    ],
    ids=str,
)
def test_thin_matmuls_have_tasks_for_many_cores(left, right):
    found = Decisions(jnp.matmul, array(*left), array(*right), machine=replace(AVX512, cores=64))
    assert max(found.launches, key=lambda launch: launch.cycles).tasks >= 48


def test_a_few_rows_stay_together_while_there_are_columns_for_all_cores():
    found = Decisions(jnp.matmul, array(16, 4096), array(4096, 1024), machine=replace(AVX512, cores=16))
    assert found.runs[0].schedule.tiling.sizes == (16, 64)


def overlapping(table, starts, updates):
    return lax.scatter_add(table, starts, updates, lax.ScatterDimensionNumbers((1,), (), (0,)))


@pytest.mark.parametrize(
    "function, arguments",
    [
        (jnp.cumsum, [array(5000)]),
        (lambda x: x.cumsum(1), [array(256, 8192)]),
        (jnp.cumprod, [array(1 << 20)]),
        (overlapping, [array(1 << 20), array(50_000, 1, dtype=np.int32), array(50_000, 64)]),
        (adding, [array(9000, 40), array(50, dtype=np.int32), array(50, 40)]),
    ],
    ids=["short", "enough rows", "product of floats", "overlapping windows", "few updates"],
)
def test_what_stays_whole(function, arguments):
    found = Decisions(function, *arguments, machine=replace(AVX512, cores=64))
    assert not has(RunningChunk | OwnedScatter, found)
