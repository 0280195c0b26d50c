"""The real cuda and rocm devices on the stub drivers. test_drivers.py runs these in another process."""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import gpu_programs as programs
from support import stub_drivers
from support.gpu_programs import module, normal

import hlow
from hlow.backends import registry
from hlow.backends.gpu import dlpack
from hlow.backends.gpu.arrays import DeviceArray
from hlow.backends.gpu.device import Entry

FOLDER = Path(os.environ["STUB_MODULES"])
only_cuda = pytest.mark.parametrize("kind", ["cuda"])


class Counts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("refusals", "launches", "cooperative_launches", "graph_launches", "transfers"),
            *("dead", "allocations", "streams", "modules", "functions", "graphs", "executable_graphs"),
        )
    ]


@pytest.fixture(params=["cuda", "rocm"])
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def counts(kind):
    stub = ctypes.CDLL(str(FOLDER / stub_drivers.LIBRARIES[kind]))
    counts = Counts.in_dll(stub, "stub_counts")
    counts.refusals = counts.launches = counts.cooperative_launches = counts.graph_launches = (
        counts.transfers
    ) = 0
    with stub_drivers.registering(FOLDER):
        yield counts
    assert counts.refusals == 0
    assert kind != "cuda" or stub.stub_context_depth() == 0


def test_results_stay_on_the_device(kind, counts):
    square, x = hlow.compile(programs.SQUARE, kind), normal(1000)
    y = square(square(x))
    assert (counts.launches, counts.transfers) == (2, 1)
    np.testing.assert_array_equal(y, (x * x) * (x * x))


@only_cuda
def test_a_cubin_and_older_ptx_load(kind):
    for target in ("cuda:sm_90+cubin", "cuda:sm_80"):
        np.testing.assert_array_equal(hlow.compile(programs.SQUARE, target)(np.full(1000, 3, "f")), 9)


def test_code_for_another_chip_never_reaches_the_driver(kind):
    with pytest.raises(hlow.HlowError, match="cannot run on Stub"):
        hlow.compile(programs.SQUARE, {"cuda": "cuda:sm_100", "rocm": "rocm:gfx90a"}[kind])


def test_a_cooperative_launch_is_cut_down_to_what_fits(kind, counts):
    total = hlow.compile(programs.TOTAL, {"cuda": "cuda:sm_90", "rocm": "rocm:gfx942"}[kind])
    for seed in range(3):
        x = normal(programs.TOTAL_SIZE, seed=seed)
        np.testing.assert_allclose(total(x), x.sum(dtype=np.float64), atol=1e-3)
    assert counts.cooperative_launches == 3


@only_cuda
def test_a_fixed_plan_is_replayed_as_a_graph(kind, counts):
    run = hlow.compile(programs.loop("constant(9)"), kind)
    for seed in range(6):
        x = normal(2048, seed=seed)
        np.testing.assert_array_equal(run(x), programs.looped(x, 9))
    launches, graph_launches = counts.launches, counts.graph_launches
    run(x)
    assert (counts.launches, counts.graph_launches) == (launches, graph_launches + 1)


def test_the_host_steers_a_loop(kind):
    run, x = hlow.compile(programs.loop("parameter(1)"), kind), normal(2048)
    for trips in (0, 7, 4):
        np.testing.assert_array_equal(run(x, trips), programs.looped(x, trips))


def test_any_thread_may_call(kind):
    square, xs = hlow.compile(programs.SQUARE, kind), [normal(1000, seed=n) for n in range(12)]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda x: np.asarray(square(x)), xs)), np.square(xs))


def test_dropped_programs_are_unloaded(kind, counts):
    run = hlow.compile(programs.loop("constant(9)"), kind)
    for _ in range(4):
        run(normal(2048))
    assert counts.executable_graphs or kind == "rocm"
    del run
    gc.collect()
    square = hlow.compile(programs.SQUARE, kind)
    square(normal(1000))
    assert (counts.modules, counts.graphs, counts.executable_graphs) == (1, 0, 0)


def test_exhausted_memory_is_survived(kind):
    def filling(count):
        return hlow.compile(
            module(f"x = f32[] parameter(0) ROOT y = f32[{count}] broadcast(x), dimensions={{}}"), kind
        )

    floats = int(os.environ["STUB_MEMORY_BYTES"]) // 4
    held = filling(floats // 2)(1.0)
    larger = filling(floats * 5 // 8)
    with pytest.raises(hlow.HlowError, match="out of memory on Stub .* GPU: cannot allocate"):
        larger(2.0)
    del held
    np.testing.assert_array_equal(larger(2.0), 2)


class Lender:
    """Another library's array, whose contents are still on their way when it is lent."""

    def __init__(self, device, x):
        self.device, self.x, self.shape = device, x, hlow.parse(programs.SQUARE).entry.root.shape
        with device.current():
            self.address, self.staging = device.allocate(x.nbytes), device.allocate(x.nbytes)
            device.write(self.staging, x.view(np.uint8))

    def __dlpack_device__(self):
        return self.device.dlpack

    def __dlpack__(self, stream):
        assert stream == self.device.stream
        with self.device.current():
            self.device.copy(self.address, self.staging, self.x.nbytes)
        return dlpack.export(self, self.address, self.shape, self.device.dlpack)


def test_dlpack_moves_no_data(kind, counts):
    square, device, x = hlow.compile(programs.SQUARE, kind), registry.find(kind).open_device(), normal(1000)
    lender = Lender(device, x)
    counts.transfers = 0
    y = square(lender)
    assert y.__dlpack_device__() == ({"cuda": 2, "rocm": 10}[kind], 0)
    borrowed = DeviceArray(device, *dlpack.borrow(y, None))
    del y
    square(square(lender))
    assert counts.transfers == 0
    np.testing.assert_array_equal(borrowed, x * x)


def test_a_device_that_is_not_there(kind):
    with pytest.raises(hlow.HlowError, match=f"no {kind} device 1"):
        hlow.compile(programs.SQUARE, kind, device=1)


def test_the_stub_refuses_what_a_driver_would(kind, counts):
    device = registry.find(kind).open_device()
    with device.current():
        address = device.allocate(256)
        for misuse in (
            lambda: device.write(address, np.zeros(257, np.uint8)),
            lambda: device.free(address + 8),
            lambda: device.load(b"not a module" * 9, [Entry("kernel", 1, 1)]),
        ):
            with pytest.raises(hlow.HlowError, match="failed with"):
                misuse()
    assert counts.refusals == 3
    counts.refusals = 0
