"""The exact elementwise ops, against the NumPy reference evaluator, XLA and known values."""

import itertools
import zlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support import accuracy, oracle
from support.elementwise_runner import machines, run

from hlow.hlo import dtypes, ops
from hlow.kernel import formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import Unit
from hlow.reference.elementwise import RULES

MACHINES = machines()
REAL = [t for t in dtypes.BY_NAME.values() if t.kind not in ("complex", "token")]
FLOATS = [t for t in REAL if t.is_float]
PLAIN_OPS = [
    op
    for op in ops.BY_NAME.values()
    if ops.ELEMENTWISE in op.traits
    and ops.APPROXIMATE not in op.traits
    and op not in (ops.COMPARE, ops.CONVERT, ops.SELECT, ops.REDUCE_PRECISION, ops.COMPLEX)
]


def edges(dtype):
    if dtype.is_float:
        halves = np.array([0.49999997, 0.49999999999999994, 2.5, -2.5, 0.3, 7, 127.5, -128.5, 255.5])
        limits = np.outer([1, -1], 2.0 ** np.array([15, 23, 31, 32, 52, 63, 64])).ravel()
        with np.errstate(all="ignore"):
            return np.concatenate(
                [accuracy.special_values(dtype.numpy), np.append(halves, limits).astype(dtype.numpy)]
            )
    if dtype is dtypes.PRED:
        return np.array([False, True])
    info = ml_dtypes.iinfo(dtype.numpy)
    numbers = {0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, info.min, info.min + 1, info.max}
    return np.array(sorted(n for n in numbers if info.min <= n <= info.max), dtype.numpy)


def random(dtype, count, rng):
    bits = np.frombuffer(rng.bytes(count * dtype.itemsize), f"u{dtype.itemsize}")
    if dtype.is_integer:
        bits = bits >> rng.integers(0, 2, count, bits.dtype) * rng.integers(0, dtype.bits, count, bits.dtype)
    x = (bits & (1 << dtype.bits) - 1).view(dtype.numpy)
    if dtype.is_float:
        x[::2] = abs(rng.normal(0, 30, x[::2].size)).astype(dtype.numpy)
    return x


def operands(dtype, arity):
    """The first two pair every edge value with every other."""
    rng, special = np.random.default_rng(arity), edges(dtype)
    grids = [np.repeat(special, special.size), np.tile(special, special.size)]
    return [
        np.concatenate([grid, random(dtype, 1000, rng)])
        for grid in [*grids, rng.permutation(grids[0])][:arity]
    ]


def assert_same(got, want, label=""):
    assert got.dtype == want.dtype
    same = got.view(f"u{got.itemsize}") == want.view(f"u{want.itemsize}")
    with np.errstate(all="ignore"):
        wrong = np.flatnonzero(~(same | np.isnan(got.astype(float)) & np.isnan(want.astype(float))))
    assert not wrong.size, f"{label}: at {wrong[:5]}, {got[wrong[:5]]} is not {want[wrong[:5]]}"


def check(op, *args, result=None, **attrs):
    """Each case picks its own lane count and machine, so that together they cover the mixtures."""
    label = f"{op.name} {[x.dtype.name if x.ndim else x for x in args]} {result} {attrs}"
    pick = zlib.crc32(label.encode())
    lanes, chip = (1, 2, 4, 8, 8, 16)[pick % 6], list(MACHINES)[pick // 6 % len(MACHINES)]
    got = run(op, *args, result=result, lanes=lanes, machine=MACHINES[chip], **attrs)
    node = SimpleNamespace(dtype=dtypes.from_numpy(got.dtype), attrs=op.defaults | attrs)
    with np.errstate(all="ignore"):
        want = RULES[op](node, *np.broadcast_arrays(*args))
    assert_same(got, want, f"{label} x{lanes} on {chip}")


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_plain_ops(dtype):
    for op in PLAIN_OPS + [ops.POWER] * dtype.is_integer:
        if dtype.kind in op.kinds or not op.kinds:
            check(op, *operands(dtype, op.arity), result=dtypes.PRED if op is ops.IS_FINITE else None)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_compare(dtype):
    x, y = operands(dtype, 2)
    for direction in ("EQ", "NE", "LT", "GE"):
        check(ops.COMPARE, x, y, result=dtypes.PRED, direction=direction)


@pytest.mark.parametrize("dtype", [dtypes.F8E5M2, dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64], ids=str)
def test_total_order(dtype):
    ordered = np.array([-np.nan, -np.inf, -2, -1, -0.0, 0.0, 1, 2, np.inf, np.nan]).astype(dtype.numpy)
    i, j = np.indices((10, 10)).reshape(2, -1)
    got = run(ops.COMPARE, ordered[i], ordered[j], result=dtypes.PRED, direction="LE", total_order=True)
    assert_same(got, i <= j)


@pytest.mark.parametrize("source", REAL, ids=str)
def test_convert(source):
    x = np.concatenate([edges(source), random(source, 3000, np.random.default_rng(0))])
    common = source in (dtypes.F32, dtypes.F64, dtypes.S32, dtypes.U64)
    for result in REAL if common else [dtypes.F32, *REAL[REAL.index(source) % 5 :: 5]]:
        check(ops.CONVERT, x, result=result)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", [t for t in FLOATS if t.is_narrow_float], ids=str)
def test_narrow_floats_at_every_value_and_tie(dtype, machine):
    every = accuracy.samples(dtype.numpy, 0)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        ties = np.concatenate([ties, 2 * ties])
        near = np.concatenate([wide, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)])
        want = near.astype(dtype.numpy)
    assert_same(run(ops.CONVERT, every, result=dtypes.F32, machine=MACHINES[machine]), wide)
    assert_same(run(ops.CONVERT, near, result=dtype, machine=MACHINES[machine]), want)


@pytest.mark.parametrize(
    ("x", "result", "want"),
    [
        (np.float64(1 + 2**-8 + 2**-40), dtypes.BF16, 1 + 2**-7),
        (np.float64(1 + 2**-11 + 2**-40), dtypes.F16, 1 + 2**-10),
        (np.float64(1 + 3 * 2**-4 - 2**-40), dtypes.F8E4M3FN, 1.125),
        (np.int32(2**30 + 2**22 + 1), dtypes.BF16, 2**30 + 2**23),
        (np.int64(-(2**62) - 2**54 - 1), dtypes.BF16, -(2**62) - 2**55),
        (np.uint64(2**63 + 2**39 + 1), dtypes.F32, 2**63 + 2**40),
    ],
)
def test_conversions_round_once(x, result, want):
    assert float(run(ops.CONVERT, x[None], result=result)[0]) == want


def on_xla(op, result, *args):
    shapes = [f"{dtypes.from_numpy(x.dtype)}[{x.size}]" for x in args]
    lines = [f"p{k} = {shape} parameter({k})" for k, shape in enumerate(shapes)]
    lines.append(
        f"ROOT r = {result}[{args[0].size}] {op.name}({', '.join(f'p{k}' for k in range(len(args)))})"
    )
    return oracle.run_xla("HloModule m\nENTRY e {\n" + "\n".join(lines) + "\n}", args)


@pytest.mark.parametrize("dtype", [dtypes.S8, dtypes.U32, dtypes.S64], ids=str)
def test_integer_edges_match_xla(dtype):
    x, y = operands(dtype, 2)
    for op in (
        ops.DIVIDE,
        ops.REMAINDER,
        ops.SHIFT_LEFT,
        ops.SHIFT_RIGHT_LOGICAL,
        ops.SHIFT_RIGHT_ARITHMETIC,
    ):
        assert_same(run(op, x, y), on_xla(op, dtype, x, y), op.name)
    floats = edges(dtypes.F32)
    assert_same(run(ops.CONVERT, floats, result=dtype), on_xla(ops.CONVERT, dtype, floats))


def test_narrow_fma_rounds_once():
    x, y, z = np.array([[1.5], [1 + 3 * 2**-7], [2**-100]]).astype(ml_dtypes.bfloat16)
    assert float(run(ops.FMA, x, y, z)[0]) == 1.5 + 5 * 2**-7


@pytest.mark.parametrize("dtype", [dtypes.S4, dtypes.U8, dtypes.S32, dtypes.U64], ids=str)
def test_constant_integer_operands(dtype):
    (x,) = operands(dtype, 1)
    shifts = ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC
    numbers = np.array([0, 3, -1, dtype.bits]).astype(dtype.numpy)
    for op, number in itertools.product((ops.DIVIDE, ops.REMAINDER, ops.POWER, *shifts), numbers):
        check(op, x, number)


@pytest.mark.parametrize("op", [ops.MAXIMUM, ops.MINIMUM], ids=lambda op: op.name)
def test_extremes_with_a_constant(op):
    x = edges(dtypes.F32)
    for number in np.float32([0.0, -0.0, 2, -np.inf, np.nan]):
        check(op, x, number)
        check(op, number, x)


@pytest.mark.parametrize("dtype", [dtypes.F8E4M3FN, dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64], ids=str)
def test_reduce_precision(dtype):
    for exponent_bits, mantissa_bits in [(5, 10), (8, 7), (4, 2), (1, 0), (11, 52), (3, 30)]:
        check(
            ops.REDUCE_PRECISION,
            *operands(dtype, 1),
            exponent_bits=exponent_bits,
            mantissa_bits=mantissa_bits,
        )


@pytest.mark.parametrize("dtype", [t for t in REAL if t.bits in (4, 8, 16, 32, 64)], ids=str)
def test_bitcasts_keep_every_bit(dtype):
    unsigned = dtypes.unsigned(dtype.bits)
    bits = random(unsigned, 3000, np.random.default_rng(0))
    there = run(ops.BITCAST_CONVERT, bits, result=dtype)
    assert there.tobytes() == run(ops.BITCAST_CONVERT, there, result=unsigned).tobytes() == bits.tobytes()


@pytest.mark.parametrize("lanes", [1, 2, 8])
@pytest.mark.parametrize("dtype", [dtypes.C64, dtypes.C128], ids=str)
def test_complex_parts(dtype, lanes):
    real, imag = np.random.default_rng(0).normal(size=(2, 21)).astype(dtype.real.numpy)
    z = run(ops.COMPLEX, real, imag, result=dtype, lanes=lanes)
    assert np.array_equal(z, real + 1j * imag)
    assert_same(run(ops.REAL, z, result=dtype.real, lanes=lanes), real)
    assert_same(run(ops.IMAG, z, result=dtype.real, lanes=lanes), imag)
    other = dtype.numpy.type(2 - 3j)
    assert np.array_equal(run(ops.SELECT, real > 0, z, other, lanes=lanes), np.where(real > 0, z, other))


def test_any_nonzero_byte_is_true():
    assert run(ops.NOT, np.uint8([0, 1, 2, 255]).view(bool)).view(np.uint8).tolist() == [1, 0, 0, 0]


def test_constants_keep_their_payload():
    for bits in (0x7F800001, 0xFFC12345):
        nan = np.uint32(bits).view(np.float32)
        assert run(ops.SELECT, np.array([True]), nan, np.float32(0)).view(np.uint32)[0] == bits


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_copying_needs_no_conversion(dtype):
    b = Builder(Unit(MACHINES["host"]), "copy", [formats.storage_type(dtype)])
    assert formats.encode(b, formats.decode(b, b.parameters[0], dtype), dtype) is b.parameters[0]
