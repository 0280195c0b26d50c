"""Elementwise ops and conversions, against XLA and against exact arithmetic."""

import itertools
from fractions import Fraction

import jaxlib.version
import ml_dtypes
import numpy as np
import pytest
from support.oracle import assert_identical, assert_within, run_xla

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import BF16, C64, F16, F32, F64, PRED, S4, S32, S64, U4, U8, U64
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.reference import evaluate, evaluate_node

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NAN, INF = np.nan, np.inf
ELEMENTWISE = [op for op in ops.BY_NAME.values() if ops.ELEMENTWISE in op.traits]
PLAIN = [op for op in ELEMENTWISE if not op.required and op not in (ops.SELECT, ops.CONVERT, ops.COMPLEX)]
OLD_XLA = jaxlib.version.__version_info__ < (0, 11)  # Python 3.11 can have no newer one.


def apply(op, *arrays, **attrs):
    return evaluate_node(build.make(op, *map(build.constant, arrays), **attrs), arrays)


def converted(x, dtype):
    return apply(ops.CONVERT, x, shape=ArrayShape(dtype))


def corners(dtype):
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        low, high = int(limits.min), int(limits.max)
        values = {low, low + 1, high, -3, -1, 0, 1, 2, 3, dtype.bits - 1, dtype.bits, 100}
        return np.array(sorted(v for v in values if low <= v <= high), dtype.numpy)
    with np.errstate(all="ignore"):
        return np.array([NAN, INF, -INF, 0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 0.3, 9]).astype(dtype.numpy)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(corners(dtype), corners(dtype))]


def on_both(body, arrays):
    shapes = [build.constant(x).shape for x in arrays]
    module = Module("m", build.computation("main", shapes, lambda *xs: build.tuple_(body(*xs))))
    return evaluate(module.entry, arrays), run_xla(module, arrays)


def takes(op, dtype):
    return not op.kinds or dtype.kind in op.kinds


@pytest.mark.parametrize("dtype", [S4, U4, dtypes.S8, U8, S32, S64, U64, BF16, F16, F32, F64], ids=str)
def test_exact_ops_match_xla_at_the_corners(dtype):
    exact = [op for op in PLAIN if takes(op, dtype) and ops.APPROXIMATE not in op.traits and op.arity < 3]
    exact = [op for op in exact if op is not ops.MULHI and (op is not ops.ABS or dtype.kind != "unsigned")]
    exact = [op for op in exact if op is not ops.SIGN or dtype.kind != "unsigned"]
    if OLD_XLA and dtype is S4:  # It counts the bits of the sign-extended byte.
        exact.remove(ops.BY_NAME["popcnt"])

    def body(a, b):
        orders = itertools.product(["EQ", "NE", "LT", "LE", "GT", "GE"], {False, dtype.is_float})
        comparisons = [build.make(ops.COMPARE, a, b, direction=d, total_order=t) for d, t in orders]
        return [build.make(op, *[a, b][: op.arity]) for op in exact] + comparisons

    assert_identical(*on_both(body, pairs(dtype)))


def test_functions_match_xla_at_the_corners():
    functions = [op for op in PLAIN if ops.APPROXIMATE in op.traits]
    if OLD_XLA:
        lacking = {"asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"}
        functions = [op for op in functions if op.name not in lacking]
    got, want = on_both(lambda *xs: [build.make(op, *xs[: op.arity]) for op in functions], pairs(F32))
    assert_within(got, want, [1e-6 * np.nan_to_num(abs(x), posinf=0) for x in want])


@pytest.mark.parametrize("source", [S4, S64, U64, F16, F32, F64], ids=str)
def test_conversions_match_xla(source):
    x = corners(source)
    if source.is_float:
        with np.errstate(over="ignore"):
            x = np.append(x, np.array([255.5, -129, 2.0**31, 2.0**63, 2.0**64, -1e30]).astype(x.dtype))
    targets = [PRED, S4, U4, dtypes.S8, U8, S32, S64, U64, dtypes.F8E4M3FN, dtypes.F8E5M2, BF16, F32, C64]
    assert_identical(*on_both(lambda x: [build.convert(x, dtype) for dtype in targets], [x]))


@pytest.mark.parametrize("dtype", list(dtypes.BY_NAME.values())[:-1], ids=str)
def test_every_elementwise_op_takes_every_type_as_scalar_and_as_array(dtype):
    x = corners(dtype)
    for op in PLAIN:
        if takes(op, dtype):
            operands = [np.roll(x, shift) for shift in range(op.arity)]
            whole = apply(op, *operands)
            assert whole.dtype == build.make(op, *map(build.constant, operands)).dtype.numpy
            singly = [apply(op, *(np.asarray(y[i]) for y in operands)) for i in range(len(x))]
            bound = 1e-14 * np.nan_to_num(abs(whole.astype(complex)), posinf=0)
            assert_within(np.stack(singly), whole, [bound])


def test_conversions_round_once():
    just_past_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert float(converted(np.float64(just_past_a_tie), BF16)) == 1 + 2.0**-7
    assert float(converted(np.float64(1 + 2.0**-4 + 2.0**-40), dtypes.F8E4M3FN)) == 1.125
    assert float(converted(np.int64(2**60 + 2**52 + 1), BF16)) == 2.0**60 + 2.0**53
    assert float(converted(np.uint64(2**63 + 2**39 + 1), F32)) == 2.0**63 + 2.0**40
    assert float(converted(np.int64(-(2**60) - 2**36 - 1), F32)) == -(2.0**60) - 2.0**37


def test_subnormals_are_kept():
    tiny = np.float32(1e-44)
    assert apply(ops.ADD, tiny, tiny) == 2 * tiny != 0
    assert apply(ops.CEIL, np.asarray(1e-40, BF16.numpy)) == 1


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_fma_rounds_once(dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 200)).astype(dtype.numpy)
    c = -(a * b)  # leaves just what the product's rounding lost
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c)]
    assert_identical(apply(ops.FMA, a, b, c), np.array([float(x) for x in exact]).astype(dtype.numpy))


def test_fma_at_a_tie_and_past_overflow():
    a, b, c = np.float32([1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80])
    assert apply(ops.FMA, a, b, c) == np.float32(1 + 2.0**-11 + 2.0**-23)
    a, b, c = np.array([[1e308, 1e308, 1e308, -0.0], [2, 2, 4, 1], [-1e308, -INF, 1, -0.0]])
    assert_identical(apply(ops.FMA, a, b, c), np.array([1e308, -INF, INF, -0.0]))


@pytest.mark.parametrize("dtype", [S4, U8, S32, dtypes.U32, S64, U64], ids=str)
def test_mulhi(dtype):
    a, b = pairs(dtype)
    want = [int(x) * int(y) >> dtype.bits for x, y in zip(a, b)]
    assert_identical(apply(ops.MULHI, a, b), np.array(want, dtype.numpy))


def test_integer_power_wraps_and_truncates():
    base, exponent = np.int32([[3, 2, 1, -1, -1, 0, 0, -2], [21, -1, -5, -3, -4, 0, -1, 3]])
    assert apply(ops.POWER, base, exponent).tolist() == [3**21 % 2**32, 0, 1, -1, 1, 1, 0, -8]


def test_a_power_of_one_half_is_not_a_square_root():
    assert_identical(apply(ops.POWER, np.float64(-0.0), np.float64(0.5)), np.float64(0))
    assert apply(ops.POWER, np.float64(-INF), np.float64(0.5)) == INF


def test_complex_functions_keep_small_parts_and_huge_ranges():
    tiny, huge = np.complex128(3e-20 + 2e-21j), np.complex64(3e25 + 4e25j)
    for op in (ops.LOG_PLUS_ONE, ops.EXPONENTIAL_MINUS_ONE):
        np.testing.assert_allclose(apply(op, tiny), tiny, rtol=1e-15)
    np.testing.assert_allclose(apply(ops.ABS, huge), 5e25, rtol=1e-7)
    np.testing.assert_allclose(apply(ops.DIVIDE, np.complex64(1), huge), 1.2e-26 - 1.6e-26j, rtol=1e-7)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
def test_reduce_precision_matches_xla(dtype):
    rng = np.random.default_rng(1)
    x = np.append(
        corners(dtype), (rng.normal(size=300) * 2.0 ** rng.integers(-9, 13, 300)).astype(dtype.numpy)
    )

    def body(x):
        formats = [(5, 10), (8, 7), (4, 3), (2, 1), (11, 52)]
        return [build.make(ops.REDUCE_PRECISION, x, exponent_bits=e, mantissa_bits=m) for e, m in formats]

    assert_identical(*on_both(body, [x]))


def test_bitcast_convert_fills_wide_elements_from_the_low_end():
    def recast(x, dtype):
        return apply(ops.BITCAST_CONVERT, x, shape=ArrayShape(dtype))

    word = np.array([0x8765_4321], np.uint32)
    assert recast(word, U8).tolist() == [[0x21, 0x43, 0x65, 0x87]]
    assert recast(word, S4).astype(int).tolist() == [[1, 2, 3, 4, 5, 6, 7, -8]]
    assert recast(np.uint8(0b101), PRED).tolist() == [True, False, True] + [False] * 5
    for dtype in (PRED, dtypes.U2, S4, dtypes.F4E2M1FN, F16):
        assert_identical(recast(recast(word, dtype), dtypes.U32), word)
