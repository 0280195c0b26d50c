"""FFTs against NumPy in float64."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support.cpu_targets import CPU_TARGETS, MACHINES, compile_for
from support.gpu_targets import CUDA, OPENCL, ROCM, UNCHECKED

import hlow
from hlow.codegen.generator import Generator
from hlow.codegen.kernels import Workspace
from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.schedule.library import fft_tables
from hlow.target import cpu

KINDS = {"FFT": np.fft.fftn, "IFFT": np.fft.ifftn, "RFFT": np.fft.rfftn, "IRFFT": np.fft.irfftn}


def signal(kind, dims, bits=32):
    rng = np.random.default_rng(0)
    if kind == "RFFT":
        return rng.standard_normal(dims).astype(f"f{bits // 8}")
    if kind == "IRFFT":
        dims = (*dims[:-1], dims[-1] // 2 + 1)
    return (rng.standard_normal(dims) + 1j * rng.standard_normal(dims)).astype(f"c{bits // 4}")


def module(kind, x, lengths):
    shape = ArrayShape(dtypes.from_numpy(x.dtype), x.shape)
    main = build.computation("main", [shape], lambda x: build.make(ops.FFT, x, kind=kind, lengths=lengths))
    return Module("test", main)


def check(kind, batch, lengths, bits=32, target="cpu"):
    x = signal(kind, batch + lengths, bits)
    assert_accurate(np.asarray(hlow.compile(module(kind, x, lengths), target)(x)), kind, x, lengths)


def assert_accurate(got, kind, x, lengths):
    want = KINDS[kind](x.astype(np.result_type(x, np.float64)), lengths, range(-len(lengths), 0))
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 6 * np.finfo(got.dtype).eps * np.abs(want).max()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("batch", "lengths", "bits"),
    [
        pytest.param((), (1,), 32, id="one element"),
        pytest.param((3, 7), (2 * 3 * 5 * 7,), 32, id="mixed radix"),
        pytest.param((5,), (11 * 13,), 64, id="odd"),
        pytest.param((20,), (2 * 17,), 64, id="prime factor"),
        pytest.param((3,), (12, 10), 32, id="two dimensions"),
        pytest.param((2,), (6, 5, 20), 64, id="three dimensions"),
        pytest.param((), (2, 19, 9), 32, id="three dimensions, the last odd"),
        pytest.param((), (2, 1800), 32, id="long"),
        pytest.param((), (2 * 4099,), 64, id="long prime"),
        pytest.param((2,), (8209,), 32, id="long and odd"),
    ],
)
@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_transforms_are_accurate(kind, batch, lengths, bits, target):
    check(kind, batch, lengths, bits, target)


@pytest.mark.parametrize(
    ("kind", "batch", "lengths", "target"),
    [
        ("FFT", (2,), (1 << 15,), UNCHECKED),
        ("IRFFT", (), (3 * 4096, 4), ROCM),
        ("RFFT", (70,), (4096,), OPENCL),
    ],
)
def test_lines_beyond_shared_memory(kind, batch, lengths, target):
    check(kind, batch, lengths, target=target)


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize("kind", ["RFFT", "IRFFT"])
def test_an_image_that_threads_share(kind, target):
    check(kind, (), (128, 256), target=target)


@pytest.mark.parametrize(
    ("kind", "batch", "lengths", "bits"),
    [
        pytest.param("FFT", (), (1 << 16,), 32, id="a power of two"),
        pytest.param("IFFT", (), (8 * 4099,), 32, id="a large prime factor"),
        pytest.param("RFFT", (), (32, 32, 48), 64, id="three dimensions"),
        pytest.param("IFFT", (2,), (8192, 3), 64, id="long columns"),
        pytest.param("IRFFT", (), (2053, 6), 32, id="long prime columns"),
        pytest.param("RFFT", (), (8192, 2, 3), 32, id="long columns of a volume"),
    ],
)
def test_bits_are_the_same_on_any_number_of_cores(kind, batch, lengths, bits):
    x = signal(kind, batch + lengths, bits)
    # With small panels, these lines count as long ones.
    with mock.patch("hlow.schedule.simd.library.fft._LARGEST_PANEL_BYTES", 1 << 16):
        machines = [replace(MACHINES[1], cores=cores) for cores in (2, 16, 64)]
        first, *others = (np.asarray(compile_for(each, module(kind, x, lengths))(x)) for each in machines)
    assert_accurate(first, kind, x, lengths)
    assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.parametrize("kind", KINDS)
def test_a_line_of_nan_or_huge_values_leaves_its_neighbours_alone(kind):
    x = signal(kind, (5, 32))
    transform = hlow.compile(module(kind, x, (32,)))
    spoiled = x * np.array([1, np.nan, 1, 1e30, 1], np.float32)[:, None]
    np.testing.assert_array_equal(transform(spoiled)[::2], transform(x)[::2])


@pytest.mark.parametrize("length", [1, 2, 17, 2050, 4099, 11_003, 70_001])
@pytest.mark.parametrize("inverse", [False, True])
def test_bluesteins_tables_are_accurate(length, inverse):
    padded = fft_tables.convolution_length(length)
    turns = (np.arange(length) ** 2 % (2 * length)).astype(np.longdouble) / length
    chirp = np.exp((1j if inverse else -1j) * np.arccos(np.longdouble(-1)) * turns)
    response = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    for got, want in zip(
        fft_tables.bluestein(length, padded, inverse), [chirp, np.fft.fft(response) / padded]
    ):
        assert np.abs(got - want).max() <= 6 * np.finfo(np.float64).eps * np.abs(want).max()


def test_real_inverse_needs_no_copy_of_its_spectrum():
    spectrum = build.parameter(0, ArrayShape(dtypes.C64, (1024, 513)))
    node = build.make(ops.FFT, spectrum, kind="IRFFT", lengths=(1024, 1024))
    kernel = Generator(cpu.host()).kernel(node)
    shared = sum(resource.nbytes for resource in kernel.resources if isinstance(resource, Workspace))
    assert shared + kernel.scratch_bytes < spectrum.array.nbytes / 10
