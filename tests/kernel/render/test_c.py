"""Kernels rendered as C give what the same kernels give through LLVM, or what Python's integers say."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support import elementwise_runner

import hlow
from hlow.hlo import dtypes, ops
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, Type, Unit
from hlow.kernel.render import c
from hlow.target import cpu

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

PLAIN = replace(cpu.host(), features=cpu.host().features & {"fma"})
FLAGS = [
    "-std=c11",
    "-O1",
    "-ffp-contract=off",
    "-Wall",
    "-Wno-unused",
    "-Wno-tautological-compare",
    "-Werror",
    "-shared",
    "-fPIC",
]


@pytest.fixture
def in_c(tmp_path):
    def compile_kernel(build, arrays, machine=None):
        b = Builder(Unit(PLAIN), "test", [POINTER] * arrays)
        build(b, *b.parameters)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
        source = c.render([b.function], PLAIN)
        subprocess.run(["cc", *FLAGS, "-xc", "-", "-o", path, "-lm"], input=source, text=True, check=True)
        function = ctypes.CDLL(str(path))[b.function.name]
        return lambda *arrays: function(*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

    return compile_kernel


def samples(dtype, seed):
    bits = np.random.default_rng(seed).integers(0, 256, 400 * dtype.itemsize, np.uint8).view(dtype.numpy)
    return np.concatenate([bits, np.roll(np.arange(-8, 40), seed).astype(dtype.numpy)])


@pytest.mark.parametrize(
    "op, type",
    [
        *[(op, "f64") for op in (ops.SINE, ops.POWER)],
        *[(op, "f32") for op in (ops.TAN, ops.MAXIMUM, ops.REMAINDER)],
        *[(ops.MULTIPLY, type) for type in ("f16", "u16")],
        *[(op, "s8") for op in (ops.DIVIDE, ops.SHIFT_RIGHT_ARITHMETIC, ops.COUNT_LEADING_ZEROS)],
        *[(op, "s64") for op in (ops.POWER, ops.POPCNT)],
    ],
    ids=str,
)
def test_elementwise_ops_match_llvm(op, type, in_c, monkeypatch):
    operands = [samples(dtypes.BY_NAME[type], seed) for seed in range(op.arity)]
    want = elementwise_runner.run(op, *operands, lanes=2, machine=PLAIN)
    monkeypatch.setattr(elementwise_runner, "compile_kernel", in_c)
    np.testing.assert_array_equal(elementwise_runner.run(op, *operands, lanes=2), want)


def test_wide_integers(in_c):
    wide = Type("int", 192)

    def build(b, out, given):
        x, y = b.load(wide, given), b.load(wide, given, 1)
        results = (
            x + y,
            x - y,
            x * y,
            x << 70,
            x >> 64,
            b.op("ashr", x, 131),
            b.cast("sext", b.load(I32, given), wide),
        )
        for n, value in enumerate(results):
            b.store(value, out, n)

    run, random = in_c(build, 2), np.random.default_rng(0)
    for data in (random.bytes(48), b"\xff" * 48, b"\xff" * 16 + bytes(8) + b"\1" + bytes(23)):
        run(out := np.zeros((7, 24), np.uint8), np.frombuffer(data, np.uint8))
        x, y, low = (int.from_bytes(part, "little", signed=True) for part in (data[:24], data[24:], data[:4]))
        want = x + y, x - y, x * y, x << 70, x % 2**192 >> 64, x >> 131, low
        assert [int.from_bytes(row, "little") for row in out] == [n % 2**192 for n in want]


def test_masks_gathers_and_shuffles(in_c):
    def build(b, out, given):
        x = b.load(I32.times(4), given)
        b.store(b.gather(I32, given, x, x < 4), out)
        b.store(b.shuffle(x, x + 10, [7, 0, 5, 2]), out, 4, mask=x.ne(0))
        b.store(b.resize(b.mask_bits(x > 1), I32, False), out, 8)
        b.store(b.extract(x, b.load(I32, given, 3)), out, 9)

    in_c(build, 2)(out := np.full(10, -1, np.int32), np.int32([3, 0, 1 << 28, 2]))
    assert out.tolist() == [2, 3, 0, 1 << 28, 12, -1, 10, 1 << 28, 0b1101, 1 << 28]


def test_an_intrinsic_is_refused():
    b = Builder(Unit(PLAIN), "test", [POINTER])
    b.store(b.intrinsic("llvm.bswap.i32", I32, b.load(I32, b.parameters[0])), b.parameters[0])
    with pytest.raises(hlow.HlowError, match="llvm.bswap.i32.* has no form in C"):
        c.render([b.function], PLAIN)
