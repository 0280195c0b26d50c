"""The special functions against mpmath, and at their edges."""

import math

import ml_dtypes
import mpmath
import numpy as np
import pytest

from hlow import parse
from hlow.hlo import build
from hlow.hlo.formulas import special
from hlow.hlo.ir import Computation
from hlow.passes.expand import expand
from hlow.reference import evaluate

INF, NAN = math.inf, math.nan
WIDE = [np.float32, np.float64]


def apply(builder, *arrays):
    return evaluate(Computation("f", [], builder(*map(build.constant, arrays))), [])


def worst_error(builder, exact, *arrays, floor=0.0):
    """In epsilons of the exact value, or of `floor` where that is larger."""
    limits = np.finfo(arrays[0].dtype)
    with mpmath.workdps(40):
        want = [exact(*(mpmath.mpf(float(x)) for x in row)) for row in zip(*arrays)]
        errors = [
            float(abs(float(got) - w) / max(abs(w), floor, float(limits.tiny)) / float(limits.eps))
            for got, w in zip(apply(builder, *arrays), want)
        ]
    return np.max(errors)


def spread(low, high, dtype, logarithmic=False, count=200):
    rng = np.random.default_rng(0)
    if logarithmic:
        return np.exp(rng.uniform(math.log(low), math.log(high), count)).astype(dtype)
    return rng.uniform(low, high, count).astype(dtype)


def positives(dtype):
    near_zeros = [
        root + sign * spread(1e-6, 0.1, dtype, True, 10) for root in (1, 1.46163, 2) for sign in (1, -1)
    ]
    return np.concatenate([spread(0, 12, dtype), spread(1e-30, 1e30, dtype, True), *near_zeros])


def lgamma(x):
    return mpmath.loggamma(x).real


@pytest.mark.parametrize("dtype", WIDE)
class TestAccuracy:
    def test_erfc(self, dtype):
        x = np.concatenate([spread(-4, 4, dtype), spread(0, 9 if dtype is np.float32 else 26, dtype)])
        assert worst_error(special.erfc, mpmath.erfc, x) < 3

    def test_erf_inv(self, dtype):
        edge = 1 - spread(np.finfo(dtype).epsneg, 0.1, dtype, True)
        x = np.concatenate([spread(-1, 1, dtype), spread(1e-30, 1, dtype, True, 30), edge])
        assert worst_error(special.erf_inv, mpmath.erfinv, x) < 3

    def test_bessel_i1e(self, dtype):
        x = np.concatenate([spread(-30, 30, dtype), spread(1e-30, 1e30, dtype, True)])
        assert worst_error(special.bessel_i1e, lambda a: mpmath.besseli(1, a) * mpmath.exp(-abs(a)), x) < 3

    def test_lgamma(self, dtype):
        assert worst_error(special.lgamma, lgamma, positives(dtype)) < 3
        assert worst_error(special.lgamma, lgamma, spread(-30, 0, dtype), floor=2) < 4

    def test_digamma(self, dtype):
        assert worst_error(special.digamma, mpmath.digamma, positives(dtype)) < 3
        assert worst_error(special.digamma, mpmath.digamma, spread(-30, 0, dtype), floor=3) < 4

    def test_zeta(self, dtype):
        s, q = spread(1.001, 8, dtype), spread(0.01, 1000, dtype, True)[::-1]
        assert worst_error(special.zeta, mpmath.zeta, s, q) < 6

    def test_zeta_far_left_of_zero(self, dtype):
        s, q = np.array([2, 2, 3, 4, 3], dtype), np.array([-0.25, -40.5, -20.25, -3.125, -0.75], dtype)
        assert worst_error(special.zeta, mpmath.zeta, s, q) < 4

    def test_polygamma(self, dtype):
        n, x = np.arange(60, dtype=dtype) % 6, spread(0.05, 50, dtype, True, 60)
        assert worst_error(special.polygamma, mpmath.polygamma, n, x) < 5

    def test_log2(self, dtype):
        assert worst_error(special.log2, lambda x: mpmath.log(x, 2), positives(dtype)) < 2
        powers = np.arange(-126, 128)
        np.testing.assert_array_equal(apply(special.log2, np.ldexp(1.0, powers).astype(dtype)), powers)


@pytest.mark.parametrize("dtype", [*WIDE, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "builder, rows",
    [
        (special.erfc, [(0, 1), (INF, 0), (-INF, 2), (NAN, NAN), (100, 0)]),
        (special.erf_inv, [(0, 0), (1, INF), (-1, -INF), (1.5, NAN), (NAN, NAN), (INF, NAN)]),
        (special.bessel_i1e, [(0, 0), (INF, 0), (-INF, 0), (NAN, NAN)]),
        (special.lgamma, [(1, 0), (2, 0), (0, INF), (-3, INF), (INF, INF), (-INF, INF), (NAN, NAN)]),
        (special.digamma, [(0, NAN), (-2, NAN), (INF, INF), (-INF, NAN), (NAN, NAN)]),
        (
            special.zeta,
            [(1, 2, INF), (0.5, 2, NAN), (2, -1, INF), (3, 0, NAN), (2.5, -0.5, NAN), (2, INF, 0)],
        ),
        (special.zeta, [(6e4, 1, 1), (INF, 1, 1), (INF, 2, 0), (NAN, 1, NAN), (2, NAN, NAN)]),
        (special.polygamma, [(-1, 2, NAN), (0.5, 2, NAN), (1, 0, INF), (2, INF, 0)]),
        (special.log2, [(0, -INF), (-2, NAN), (INF, INF), (NAN, NAN)]),
    ],
)
def test_edges(builder, rows, dtype):
    *arguments, want = np.array(rows).T.astype(dtype)
    got = apply(builder, *arguments)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(float), want.astype(float))


@pytest.mark.parametrize("dtype", [*WIDE, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_next_after(dtype):
    limits = ml_dtypes.finfo(dtype)
    values = np.array([0, limits.smallest_subnormal, limits.tiny, 1, 3, limits.max, INF, NAN], dtype)
    x, y = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    with np.errstate(all="ignore"):
        want = np.nextafter(x, y).astype(float)
    np.testing.assert_array_equal(apply(special.next_after, x, y).astype(float), want)


def test_next_after_reaches_the_only_zero_of_a_type_without_negative_zero():
    x = np.array([-(2.0**-10)], ml_dtypes.float8_e4m3fnuz)
    assert apply(special.next_after, x, -x).astype(float) == [0]


@pytest.mark.parametrize("name, exact", [("lgamma", math.lgamma), ("digamma", mpmath.digamma)])
def test_the_custom_calls_that_jax_emits_in_hlo_expand(name, exact):
    module = parse(f"""HloModule m
        ENTRY main {{
          x = f64[] parameter(0)
          ROOT y = f64[] custom-call(x), custom_call_target="cpu_{name}_ffi"
        }}""")
    assert evaluate(expand(module).entry, [np.float64(3.5)]) == pytest.approx(float(exact(3.5)), rel=1e-15)


def test_complex_functions():
    z = spread(-3, 3, np.float64) + 1j * spread(-3, 3, np.float64)[::-1]
    for builder, want in [(special.atan, np.arctan), (special.log2, np.log2), (special.exp2, np.exp2)]:
        np.testing.assert_allclose(apply(builder, z), want(z), rtol=1e-14)
    np.testing.assert_array_equal(apply(special.conjugate, z), z.conj())
