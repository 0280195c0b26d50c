import itertools

import mpmath
import numpy as np
import pytest
from support.expansion import check_against_reference, run_expanded, whole

from hlow.hlo import build, dtypes, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = [np.complex64, np.complex128]
# op: (NumPy's function, mpmath's)
FUNCTIONS = {
    ops.ABS: (np.abs, abs),
    ops.SIGN: (None, mpmath.sign),
    ops.SQRT: (np.sqrt, mpmath.sqrt),
    ops.RSQRT: (None, lambda z: 1 / mpmath.sqrt(z)),
    ops.CBRT: (None, mpmath.cbrt),
    ops.EXPONENTIAL: (np.exp, mpmath.exp),
    ops.EXPONENTIAL_MINUS_ONE: (None, mpmath.expm1),
    ops.LOG: (np.log, mpmath.log),
    ops.LOG_PLUS_ONE: (None, lambda z: mpmath.log(1 + z)),
    ops.LOGISTIC: (None, lambda z: 1 / (1 + mpmath.exp(-z))),
    ops.SINE: (np.sin, mpmath.sin),
    ops.COSINE: (np.cos, mpmath.cos),
    ops.TAN: (np.tan, mpmath.tan),
    ops.SINH: (np.sinh, mpmath.sinh),
    ops.COSH: (np.cosh, mpmath.cosh),
    ops.TANH: (np.tanh, mpmath.tanh),
    ops.ASIN: (np.arcsin, mpmath.asin),
    ops.ACOS: (np.arccos, mpmath.acos),
    ops.ASINH: (np.arcsinh, mpmath.asinh),
    ops.ACOSH: (np.arccosh, mpmath.acosh),
    ops.ATANH: (np.arctanh, mpmath.atanh),
}


def run(op, *arrays):
    return run_expanded(lambda *nodes: build.make(op, *nodes), *arrays)


def grid(parts, dtype):
    return np.array([complex(re, im) for re, im in itertools.product(parts, repeat=2)], dtype)


def whole_range(dtype):
    """Points off the axes: tiny, huge, near ±1, near π and on either side of the overflow of exp."""
    limits = np.finfo(dtype)
    top, eps = float(limits.max), float(limits.eps)
    sizes = [float(limits.tiny) * 3, eps / 7, 0.3, 1 - 4 * eps, 1, np.pi, 14, np.log(top) + 0.4, 9 / eps]
    return grid([*sizes, top * 0.9, -top / 5, -1e-3, -1, -0.8, -np.log(top) - 0.2], dtype)


def assert_accurate(got, function, arguments, epsilons):
    limits = np.finfo(got.dtype)
    with mpmath.workprec(limits.maxexp + 150):
        want = np.array(
            [complex(function(*map(mpmath.mpc, point))) for point in zip(*map(np.ndarray.tolist, arguments))]
        )
    size = np.maximum(abs(want.real), abs(want.imag))
    in_range = size < float(limits.max)
    assert in_range.sum() > len(want) / 3
    wrong = in_range & ~(abs(got - want) <= epsilons * float(limits.eps) * size + 4 * float(limits.tiny))
    assert not wrong.any(), ([x[wrong][:4] for x in arguments], got[wrong][:4], want[wrong][:4])
    assert np.isinf(got[~in_range]).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", FUNCTIONS, ids=str)
def test_functions_are_accurate_over_the_whole_range(op, dtype):
    z = whole_range(dtype)
    assert_accurate(run(op, z), FUNCTIONS[op][1], [z], 6)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", [op for op, (function, _) in FUNCTIONS.items() if function], ids=str)
def test_special_values_and_branch_cuts_follow_c(op, dtype):
    z = grid([0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 30, -30, np.inf, -np.inf, np.nan], dtype)
    got, want = run(op, z), FUNCTIONS[op][0](z)
    finite = np.isfinite(z)
    for part in (np.real, np.imag):
        # Beside an infinite or NaN argument, C leaves many signs open.
        np.testing.assert_allclose(abs(part(got)), abs(part(want)), rtol=1e-5)
        np.testing.assert_array_equal(np.signbit(part(got))[finite], np.signbit(part(want))[finite])


@pytest.mark.parametrize("dtype", TYPES)
def test_division_keeps_its_range(dtype):
    z, w = np.random.default_rng(0).choice(whole_range(dtype), (2, 1500))
    assert_accurate(run(ops.DIVIDE, z, w), lambda a, b: a / b, [z, w], 4)


def test_division_by_zero_and_of_infinities():
    inf = np.inf
    z = np.complex64([1 - 2j, 1 + 1j, complex(inf, inf), 0, complex(inf, 1)])
    w = np.complex64([0, complex(inf, -inf), 2, 0, complex(inf, 1)])
    got = run(ops.DIVIDE, z, w)
    np.testing.assert_array_equal(got.real, [inf, 0, inf, np.nan, np.nan])
    np.testing.assert_array_equal(got.imag, [-inf, 0, inf, np.nan, np.nan])


@pytest.mark.parametrize("dtype", TYPES)
def test_power(dtype):
    rng = np.random.default_rng(1)
    z, w = (rng.normal(size=(2, 200)) + 1j * rng.normal(size=(2, 200))).astype(dtype)
    assert_accurate(run(ops.POWER, z, w), mpmath.power, [z, w], 16)
    huge, half = np.array([[np.finfo(dtype).max * (0.9 + 0.9j)], [0.5]], dtype)
    assert_accurate(run(ops.POWER, huge, half), mpmath.power, [huge, half], 16)
    z, w = np.array([[0, 0, np.nan, 1, 2], [0, 2 + 1j, 0, np.nan, 10]], dtype)
    np.testing.assert_array_equal(run(ops.POWER, z, w), [1, 0, 1, 1, 1024])


def test_atan2_extends_the_real_function():
    y, x = np.random.default_rng(2).normal(size=(2, 50)) * 1e200
    np.testing.assert_allclose(run(ops.ATAN2, y + 0j, x + 0j), np.arctan2(y, x), atol=1e-14)


@pytest.mark.parametrize("direction", ["EQ", "NE", "LT", "LE", "GT", "GE"])
def test_comparison_is_lexicographic(direction):
    z, w = whole(3, (2, 60), dtypes.C64, -1, 2)
    function = getattr(z, f"__{direction.lower()}__")
    np.testing.assert_array_equal(
        run_expanded(lambda a, b: build.compare(direction, a, b), z, w), function(w)
    )


@pytest.mark.parametrize(
    "op", [ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.MAXIMUM, ops.MINIMUM, ops.CLAMP], ids=str
)
def test_exact_arithmetic(op):
    arrays = whole(4, (op.arity, 60), dtypes.C128, 1, 4)
    check_against_reference(lambda *nodes: build.make(op, *nodes), *arrays)


@pytest.mark.parametrize("other", [dtypes.PRED, dtypes.S8, dtypes.BF16, dtypes.F64, dtypes.C128], ids=str)
def test_conversions(other):
    check_against_reference(lambda z: build.convert(z, other), whole(5, (40,), dtypes.C64, -1, 2))
    check_against_reference(lambda x: build.convert(x, dtypes.C64), whole(6, (40,), other))


def test_iota():
    np.testing.assert_array_equal(run_expanded(lambda: build.iota((2, 3), 1, dtypes.C64)), [[0, 1, 2]] * 2)


@pytest.mark.parametrize("op", [ops.ADD, ops.MULTIPLY], ids=str)
def test_reductions(op):
    check_against_reference(
        lambda z: build.reduce(op, z, int(op is ops.MULTIPLY), [1]),
        whole(7, (3, 5), dtypes.C64),
        tolerance=1e-7,
    )


def test_broadcast_constants():
    def body(z):
        return build.make(
            ops.MULTIPLY, z, build.broadcast(build.constant(np.complex64([2j, 3 - 1j])), (2, 3), [0])
        )

    z = whole(8, (2, 3), dtypes.C64)
    np.testing.assert_array_equal(run_expanded(body, z), z * [[2j], [3 - 1j]])
