"""Running plans: on OpenCL for real, and on the simulator."""

import copy
import ctypes
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
import pytest
from support import gpu_programs as programs
from support.gpu_programs import module, normal
from support.gpu_targets import OPENCL, UNCHECKED
from support.grid_devices import lowered

import hlow
from hlow.backends import registry
from hlow.backends.gpu import dlpack
from hlow.backends.gpu.device import OutOfDeviceMemory
from hlow.backends.gpu.memory import Pool
from hlow.backends.gpu.simulator.device import Simulator
from hlow.backends.interface import Options
from hlow.compiler import pipeline
from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape
from hlow.target.gpu import nvidia

SIMULATED = "cuda:sm_90+sim"
both = pytest.mark.parametrize("target", dict.fromkeys([OPENCL, UNCHECKED]))


def spy(monkeypatch, target, method):
    """The arguments of each call of one of the device's methods."""
    device, calls = registry.find(target).open_device(), []
    original = getattr(device, method)
    monkeypatch.setattr(device, method, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def spy_on_launches(monkeypatch, target):
    """Each launch that runs. One that is recorded, as in a CUDA graph, counts each time it is replayed."""
    device, launches = registry.find(target).open_device(), spy(monkeypatch, target, "launch")
    original = device.record

    def record(work):
        before = len(launches)
        replay = original(work)
        recorded, launches[before:] = launches[before:], []
        return replay and (lambda: launches.extend(recorded) or replay())

    monkeypatch.setattr(device, "record", record)
    return launches


@both
def test_results_stay_on_the_device_from_call_to_call(target, monkeypatch):
    square, x = hlow.compile(programs.SQUARE, target), normal(1000)
    writes, reads = spy(monkeypatch, target, "write"), spy(monkeypatch, target, "read")
    first = square(x)
    second = square(first)
    assert (len(writes), len(reads)) == (1, 0)
    np.testing.assert_array_equal(second, (x * x) * (x * x))
    np.testing.assert_array_equal(first, x * x)
    np.testing.assert_array_equal(np.from_dlpack(first, device="cpu"), x * x)


@both
def test_a_copy_of_a_result_outlives_it(target):
    square, x = hlow.compile(programs.SQUARE, target), normal(1000)
    copies = [copy.deepcopy(square(x)), copy.copy(square(x))]
    square(x + 1)
    np.testing.assert_array_equal(copies, [x * x] * 2)


def test_a_forked_child_is_refused_the_driver(monkeypatch):
    square, x = hlow.compile(programs.SQUARE, OPENCL), normal(1000)
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(hlow.HlowError, match="before this process forked"):
        square(x)


@pytest.mark.parametrize("count, is_on_cpu", [(28, False), (29, True)])
def test_a_long_sort_of_many_arrays_leaves_buffers_for_its_workspaces(count, is_on_cpu):
    rows = [jax.ShapeDtypeStruct((4200,), np.int64)] * count
    backend, program = registry.find("opencl:generic"), lowered(lambda *x: jax.lax.sort(x, num_keys=3), *rows)
    assert bool(pipeline.build(program, backend, Options()).fallbacks) == is_on_cpu


def test_a_grid_that_no_device_can_launch_is_refused():
    with pytest.raises(hlow.HlowError, match="blocks, and a launch takes 2,147,483,647"):
        hlow.compile(f"ROOT y = f32[{1 << 42}] iota(), iota_dimension=0", SIMULATED)


@both
def test_memory_is_recycled_only_when_dropped(target, monkeypatch):
    layers, xs = hlow.compile(programs.LAYERS, target), [normal(8, 8, seed=n) for n in range(4)]
    kept = [layers(x) for x in xs]
    layers(xs[0])
    allocations = spy(monkeypatch, target, "allocate")
    for _ in range(5):
        layers(xs[0])
    assert not allocations
    for x, y in zip(xs, kept):
        np.testing.assert_allclose(y, programs.layers(x), atol=1e-5)


@both
def test_a_loop_whose_length_depends_on_the_data(target):
    run, x = hlow.compile(programs.loop("parameter(1)"), target), normal(2048)
    for trips in (0, 1, 4, 7):
        np.testing.assert_array_equal(run(x, trips), programs.looped(x, trips))


@pytest.mark.parametrize(("target", "trips"), [(UNCHECKED, 40), (UNCHECKED, 41), (OPENCL, 3001)])
def test_a_counted_loop_never_reads_its_predicate(target, trips, monkeypatch):
    run, x = hlow.compile(programs.loop(f"constant({trips})"), target), normal(2048)
    reads, launches = spy(monkeypatch, target, "read"), spy_on_launches(monkeypatch, target)
    y = run(x)
    assert not reads and len(launches) >= trips
    np.testing.assert_array_equal(y, programs.looped(x, trips))


def test_conditionals():
    x = normal(64)
    answers = np.sort(x), x[::-1], x + x
    for type, choices in (("pred", {True: 0, False: 1}), ("s32", {0: 0, 1: 1, 2: 2, 256: 2, -1: 2})):
        run = hlow.compile(programs.choice(type), UNCHECKED)
        for selector, branch in choices.items():
            np.testing.assert_array_equal(run(x, selector), answers[branch])


@both
def test_donation(target):
    text = module(
        """x = f32[1000] parameter(0) y = f32[1000] parameter(1) r = f32[1000] reverse(y), dimensions={0}
        ROOT z = f32[1000] add(x, r)"""
    )
    add, x = hlow.compile(text, target, donate=[0]), normal(1000)
    once = add(x.copy(), x)
    twice = add(once, x)
    assert twice.address == once.address
    expected = x + x[::-1] + x[::-1]
    np.testing.assert_array_equal(add(twice, twice), expected + expected[::-1])
    np.testing.assert_array_equal(twice, expected)


@both
def test_programs_without_kernels(target):
    text = module(
        """x = bf16[3] parameter(0) e = f32[0,2] parameter(1) c = s32[2] constant({1, 2})
        ROOT t = (bf16[3], bf16[3], f32[0,2], s32[2]) tuple(x, x, e, c)"""
    )
    x, empty = np.array([1, 2, 3], ml_dtypes.bfloat16), np.zeros((0, 2), np.float32)
    run = hlow.compile(text, target)
    first = run(x, empty)
    for got, expected in zip(run(first[0], first[2]), (x, x, empty, np.array([1, 2], np.int32))):
        np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def test_threads_share_an_executable():
    layers, xs = hlow.compile(programs.LAYERS, OPENCL), [normal(8, 8, seed=n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(xs, pool.map(lambda x: np.asarray(layers(x)), xs)):
            np.testing.assert_allclose(y, programs.layers(x), atol=1e-5)


def test_arrays_move_between_devices_and_are_checked():
    x = normal(1000)
    y = hlow.compile(programs.SQUARE, OPENCL)(hlow.compile(programs.SQUARE, SIMULATED)(x))
    np.testing.assert_array_equal(hlow.compile(programs.SQUARE, "cpu")(y), ((x * x) ** 2) ** 2)
    with pytest.raises(hlow.HlowError, match=r"parameter 0 \(x\) is f32\[8,8\].*f32\[1000\]"):
        hlow.compile(programs.LAYERS, OPENCL)(y)


def test_jit_takes_its_own_results_without_a_copy(monkeypatch):
    step, x = hlow.jit(lambda state: {"x": state["x"] * 2}, target=SIMULATED), normal(50)
    state = step({"x": x})
    writes = spy(monkeypatch, SIMULATED, "write")
    np.testing.assert_array_equal(step(state)["x"], x * 4)
    assert not writes


def test_what_the_device_cannot_run_goes_to_the_cpu_and_is_reported():
    hlow.register_custom_call("gpu_test_roll", lambda x: np.roll(x, 1))
    text = module(
        """x = f32[9] parameter(0) y = f32[9] multiply(x, x)
        z = f32[9] custom-call(y), custom_call_target="gpu_test_roll" ROOT r = f32[9] add(z, x)"""
    )
    with pytest.warns(hlow.FallbackWarning, match="gpu_test_roll"):
        run = hlow.compile(text, OPENCL)
    x = normal(9)
    np.testing.assert_array_equal(run(x), np.roll(x * x, 1) + x)


def test_exhausted_memory_is_an_error_that_can_be_survived():
    text = module("x = f32[] parameter(0) ROOT y = f32[200000,200000] broadcast(x), dimensions={}")
    with pytest.raises(hlow.HlowError, match="out of memory on .*cannot allocate 1"):
        hlow.compile(text, OPENCL)(1.0)
    np.testing.assert_array_equal(hlow.compile(programs.SQUARE, OPENCL)(np.full(1000, 3, "f")), 9)


def test_spare_memory_is_given_up_before_an_allocation_fails():
    class Small(Simulator):
        def allocate(self, nbytes):
            if self._allocations:
                raise OutOfDeviceMemory("full")
            return super().allocate(nbytes)

    pool = Pool(device := Small(nvidia("sm_90")))
    pool.take(1000)
    held = pool.take(5000)
    assert list(device._allocations) == [held.address]
    with pytest.raises(OutOfDeviceMemory):
        pool.take(1000)


class Foreign:
    """Another library's array. The simulator's memory is the host's, so NumPy's can pose as the device's."""

    def __init__(self, array, device):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream):
        return self.array.__dlpack__()


def test_dlpack_lends_memory_both_ways(monkeypatch):
    square, device = hlow.compile(programs.SQUARE, SIMULATED), registry.find(SIMULATED).open_device()
    monkeypatch.setattr(device, "dlpack", (dlpack.CUDA, 0))
    writes, waits = spy(monkeypatch, SIMULATED, "write"), spy(monkeypatch, SIMULATED, "synchronise_others")
    x = normal(2001)
    for view in (x[:1000], x[1:1001]):  # The second is not aligned.
        np.testing.assert_array_equal(y := square(Foreign(view, device.dlpack)), view * view)
    assert not writes
    with pytest.raises(hlow.HlowError, match="contiguous"):
        square(Foreign(x[:2000:2], device.dlpack))

    lent, address = dlpack.borrow(y, None), y.address
    assert (lent.address, str(lent.shape), y.__dlpack_device__()) == (address, "f32[1000]", device.dlpack)
    del y
    assert square(x[:1000]).address != address and not waits
    np.testing.assert_array_equal((ctypes.c_float * 1000).from_address(address), view * view)
    del lent
    square(x[:1000])
    assert len(waits) == 1


@pytest.mark.parametrize("name", ["pred", "s8", "u32", "f16", "bf16", "f8e4m3fn", "f8e5m2", "f32", "c64"])
def test_jax_reads_our_capsules(name):
    import jax.dlpack

    dtype = dtypes.BY_NAME[name]
    array = np.arange(6).reshape(2, 3).astype(dtype.numpy)

    class Ours:
        __dlpack_device__ = staticmethod(lambda: (dlpack.CPU, 0))

        def __dlpack__(self, **options):
            return dlpack.export(array, array.ctypes.data, ArrayShape(dtype, (2, 3)), (dlpack.CPU, 0))

    np.testing.assert_array_equal(np.asarray(theirs := jax.dlpack.from_dlpack(Ours())), array, strict=True)
    assert dlpack.borrow(theirs, None).shape == ArrayShape(dtype, (2, 3))


def test_a_capsule_that_nobody_takes_lets_go():
    owner = np.zeros(4, np.float32)
    alive = weakref.ref(owner)
    capsule = dlpack.export(owner, owner.ctypes.data, ArrayShape(dtypes.F32, (4,)), (dlpack.CUDA, 0))
    del owner
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None
