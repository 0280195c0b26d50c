"""jax.numpy, lax, random and scipy on the plug-in against XLA, with types and shapes drawn from a seed.

SWEEP_SEED picks another draw.
"""

import os
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import pytest
from jax import lax, random

SEED = int(os.environ.get("SWEEP_SEED", 0))
BATCH = 6  # functions to a program, since starting a compiler takes longer than a function does

WIDE = ["float32", "float64"]
FLOAT = [*WIDE, "float16", "bfloat16"]
INEXACT = [*WIDE, "complex64", "complex128"]
INTEGER = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
EXACT = [*INTEGER, "bool"]
REAL = [*FLOAT, *INTEGER]
NUMBER = [*INEXACT, "int8", "int32", "int64", "uint32"]
ANY = [*REAL, "bool", "complex64"]
SIZES = [2, 3, 5, 8, 17, 33]
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-10}

CASES = {}


def cases(module, names, types, arguments, **options):
    """Each letter of `arguments` is one of the keys in `draw`."""
    for name in names.split():
        case(f"{module.__name__}.{name}", partial(getattr(module, name), **options), types, arguments)


def case(name, function, types, arguments):
    CASES[name] = function, types, arguments


def draw(rng, dtype, letters):
    n, m = (int(size) for size in rng.choice(SIZES, 2))
    shape = (*rng.choice([1, 2, 3], rng.integers(2)), n, m)

    def values(shape, low=-3, high=3):
        if jnp.issubdtype(dtype, np.inexact):
            x = rng.uniform(low, high, shape)
            return (x + 1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else x).astype(dtype)
        x = rng.integers(1 if low > 0 else -9, 9, shape)
        return x % 2 == 0 if dtype.kind == "b" else x.astype(dtype)

    def definite():
        x = values((n, n), -1, 1)
        return x @ x.conj().T / n + np.diag(np.arange(1, n + 1)).astype(dtype)

    makers = {
        "x": lambda: values(shape),
        "r": lambda: values((m,)),  # a row, which broadcasts against x
        "p": lambda: values(shape, 0.2, 3),  # positive
        "u": lambda: values(shape, 0.05, 0.95),  # within the unit interval
        "v": lambda: values((n,)),
        "M": lambda: values((n, m)),
        "N": lambda: values((m, n)),
        "S": lambda: values((n, n), -1, 1) / n + np.eye(n, dtype=dtype),  # well conditioned
        "P": definite,
        "I": lambda: values((2, 3, n + 3, m + 3)),  # images
        "K": lambda: values((4, 3, 3, 2)),  # their filters
        "i": lambda: rng.integers(-n - 1, n + 2, 7, np.int32),  # some out of range
        "k": lambda: random.key(int(rng.integers(1 << 30))),
        "d": lambda: np.zeros(shape, dtype),  # only its shape and type matter
    }
    return [makers[letter]() for letter in letters]


# fmt: off
cases(jnp, "sin cos tan sinh cosh tanh exp exp2 expm1", FLOAT + INEXACT, "x")
cases(jnp, "arctan arcsinh square reciprocal sinc", FLOAT + INEXACT, "x")
cases(jnp, "sqrt log log2 log10 log1p", FLOAT + INEXACT, "p")
cases(jnp, "arcsin arccos arctanh", FLOAT + INEXACT, "u")
cases(jnp, "cbrt floor ceil rint trunc signbit isfinite frexp modf deg2rad", FLOAT, "x")
cases(jnp, "abs sign negative conj angle", NUMBER, "x")
cases(jnp, "add multiply maximum minimum equal less_equal logical_xor", ANY, "xr")
cases(jnp, "arctan2 hypot logaddexp logaddexp2 copysign nextafter heaviside", FLOAT, "xr")
cases(jnp, "divide power", INEXACT + ["int32"], "pp")
cases(jnp, "floor_divide remainder fmod", WIDE + INTEGER, "xp")
cases(jnp, "gcd lcm left_shift right_shift bitwise_xor bitwise_and", INTEGER, "xp")
cases(jnp, "invert bitwise_count packbits", EXACT, "x")
cases(jnp, "sum mean var cumsum diff", NUMBER, "x", axis=-1)
cases(jnp, "prod cumprod", INEXACT + INTEGER, "p", axis=-2)
cases(jnp, "max min argmax argmin any all count_nonzero ptp sort argsort median", REAL, "x", axis=-2)
cases(jnp, "nansum nanmax nanargmin std trapezoid unwrap", WIDE, "x")
cases(jnp, "flip tril triu transpose diagonal trace rot90 ravel", ANY, "M")
cases(jnp, "matmul kron", NUMBER, "MN")
cases(jnp, "convolve correlate outer polyval", INEXACT, "vr")
cases(jnp, "cov corrcoef gradient", WIDE, "M")
cases(jnp, "isin", INTEGER, "xv")
cases(jnp, "nonzero unique", EXACT, "v", size=6)
cases(jnp, "roll", ANY, "x", shift=3, axis=-1)
cases(jnp, "tile", ANY, "x", reps=(2, 3))
cases(jnp, "repeat", ANY, "x", repeats=3, axis=-1)
cases(jnp, "take", ANY, "Mi", axis=0)
cases(jnp, "quantile", WIDE, "x", q=0.3, axis=-1)
cases(jnp, "bincount", INTEGER[:4], "v", length=9)
case("histogram", lambda v: jnp.histogram(v, 5, (-3.3, 3.1)), WIDE, "v")
case("searchsorted", lambda v, x: jnp.searchsorted(jnp.sort(v), x), REAL, "vx")
case("interp", lambda x, v: jnp.interp(x, jnp.linspace(-2, 2, len(v)), v), WIDE, "xv")
case("einsum", partial(jnp.einsum, "...ij,jk,k->...i"), NUMBER, "xNv")
case("concatenate", lambda x, y: jnp.concatenate([x, y, x], -2), ANY, "xp")
case("where", lambda x, y: jnp.where(x > y, x, y[::-1]), REAL, "xr")
for mode in ("constant", "edge", "reflect", "wrap"):
    case(f"pad {mode}", partial(jnp.pad, pad_width=(2, 3), mode=mode), ANY, "x")
for verb in ("add", "multiply", "max"):
    case(f"at {verb}", lambda x, i, r, verb=verb: getattr(x.at[i], verb)(r), WIDE + INTEGER, "Mir")
for name in ("float16", "int8", "uint32", "bool", "float8_e4m3fn"):
    case(f"astype {name}", partial(lax.convert_element_type, new_dtype=name), WIDE + EXACT, "x")

cases(jnp.fft, "fft ifft fft2 irfft", INEXACT, "x")
cases(jnp.fft, "rfft rfftn", WIDE, "x")
cases(jnp.linalg, "inv det slogdet pinv matrix_rank cond qr norm", INEXACT, "S")
cases(jnp.linalg, "cholesky eigvalsh", INEXACT, "P")
cases(jnp.linalg, "solve", INEXACT, "SM")
cases(jnp.linalg, "svdvals", INEXACT, "x")
cases(jnp.linalg, "matrix_power", INEXACT, "S", n=-3)
case("lstsq", lambda a, b: jnp.linalg.lstsq(a, b)[0], INEXACT, "Sv")
case("eigh", lambda a: abs(jnp.linalg.eigh(a)[1]), INEXACT, "P")
case("eig", lambda a: jnp.sort(jnp.linalg.eig(a)[0].real), INEXACT, "P")
case("svd", lambda a: (lambda u, s, v: u * s @ v)(*jnp.linalg.svd(a, full_matrices=False)), INEXACT, "M")

cases(lax, "erf erfc logistic bessel_i0e bessel_i1e round", WIDE, "x")
cases(lax, "lgamma digamma rsqrt", WIDE, "p")
cases(lax, "clz population_count", INTEGER, "x")
cases(lax, "div rem shift_right_logical shift_right_arithmetic", INTEGER, "xx")
cases(lax, "clamp", REAL, "xxp")
cases(lax, "cummax cummin", REAL, "x", axis=1, reverse=True)
cases(lax, "cumlogsumexp", WIDE, "x")
cases(lax, "top_k", REAL, "x", k=2)
cases(lax, "integer_pow", NUMBER, "x", y=5)
cases(lax, "reduce_precision", WIDE, "x", exponent_bits=4, mantissa_bits=3)
cases(lax, "bitcast_convert_type", REAL, "x", new_dtype=np.uint8)
cases(lax, "conv", FLOAT + INEXACT, "IK", window_strides=(2, 1), padding="SAME")
cases(lax, "conv_general_dilated", WIDE, "IK", window_strides=(1, 2), padding=[(2, -1), (1, 3)],
      lhs_dilation=(2, 1), rhs_dilation=(1, 2))
case("conv gradient", jax.grad(lambda x, k: (lax.conv(x, k, (2, 2), "SAME") ** 2).sum(), (0, 1)), WIDE, "IK")
case("max pool gradient", jax.grad(lambda x: (
    lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 1), "SAME") ** 2).sum()), WIDE, "I")
case("lax.pad", lambda x: lax.pad(x, x[0, 0], [(1, -1, 2), (-1, 2, 1)]), ANY, "M")
case("dynamic_slice", lambda x, i: lax.dynamic_slice(x, i[:2], (2, 1)), ANY, "Mi")
case("dynamic_update_slice", lambda x, i: lax.dynamic_update_slice(x, x[:1, 1:], i[:2]), ANY, "Mi")
case("sort by two keys", lambda x, y: lax.sort((x, y), num_keys=2), INTEGER, "xx")
case("scan", lambda r, x: lax.scan(lambda c, row: (c + row, c * row), r, x, reverse=True), NUMBER, "rM")
case("associative_scan", partial(lax.associative_scan, jnp.add), NUMBER, "M")
case("while_loop", jax.vmap(partial(lax.while_loop, lambda x: x.sum() < 50, lambda x: 2 * abs(x))), WIDE, "M")
case("switch", lambda i, x: lax.switch(i[0], [jnp.sin, jnp.abs, jnp.flip], x), FLOAT, "ix")
case("tridiagonal_solve", lambda v, b: lax.linalg.tridiagonal_solve(
    v.at[0].set(0), v + 20, v.at[-1].set(0), b), WIDE, "vM")

for name in ["uniform", "normal", "exponential", "gumbel", "laplace", "logistic", "rademacher"]:
    case(f"random.{name}", lambda k, d, f=name: getattr(random, f)(k, d.shape, dtype=d.dtype), WIDE, "kd")
case("random.bits", lambda k, d: random.bits(k, d.shape, d.dtype), INTEGER[4:], "kd")
case("random.randint", lambda k, d: random.randint(k, d.shape, 3, 100, d.dtype), INTEGER, "kd")
case("random.split", lambda k: random.key_data(random.split(random.fold_in(k, 7), 5)), WIDE, "k")
case("rbg", lambda d: random.bits(random.key(3, impl="rbg"), d.shape, d.dtype), INTEGER[4:], "d")
cases(random, "permutation choice", ANY, "kv")
cases(random, "bernoulli geometric", WIDE, "ku")
cases(random, "categorical", WIDE, "kx")
cases(random, "gamma poisson", ["float64"], "kp")
cases(random, "multivariate_normal", WIDE, "kvP")

cases(jsp.special, "expit ndtr log_ndtr logsumexp softmax log_softmax i0 i1", WIDE, "x")
cases(jsp.special, "erfinv logit ndtri entr", WIDE, "u")
cases(jsp.special, "gamma spence", WIDE, "p")
cases(jsp.special, "gammainc gammaincc betaln xlogy", WIDE, "pp")
cases(jsp.special, "betainc", WIDE, "ppu")
case("zeta", lambda x, q: jsp.special.zeta(x + 1, q), WIDE, "pp")
cases(jsp.linalg, "lu expm hessenberg", INEXACT, "S")
cases(jsp.linalg, "solve_triangular", INEXACT, "SM", lower=True, trans=2)
cases(jsp.linalg, "sqrtm", INEXACT, "P")
cases(jsp.signal, "convolve2d fftconvolve", WIDE, "MM")
cases(jsp.fft, "dct", WIDE, "x")
cases(jsp.stats, "rankdata", WIDE, "v")
cases(jsp.stats.t, "logpdf", WIDE, "xp")
cases(jsp.stats.multivariate_normal, "logpdf", WIDE, "vvP")
case("map_coordinates", lambda m, x, p: jsp.ndimage.map_coordinates(m, [x, p], 1), WIDE, "Mxp")
case("cg", lambda a, b: jsp.sparse.linalg.cg(a, b, tol=1e-13, maxiter=99)[0], ["float64"], "Pv")
# fmt: on


def check(name, ours, theirs, dtype):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        x, y, label = np.asarray(x), np.asarray(y), f"{name} of {dtype}"
        assert (x.shape, x.dtype) == (y.shape, y.dtype), label
        tolerance = TOLERANCES.get(y.real.dtype.name, 0)
        if jnp.issubdtype(y.dtype, np.inexact):
            x, y = x.astype(complex), y.astype(complex)
            scale = np.sqrt(np.mean(abs(y[np.isfinite(y)]) ** 2)) if np.isfinite(y).any() else 0
            np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance * scale, err_msg=label)
        else:
            np.testing.assert_array_equal(x, y, err_msg=label)


@pytest.mark.parametrize("start", range(0, len(CASES), BATCH), ids=lambda n: list(CASES)[n])
def test_functions_agree_with_xla(start, plugin_device):
    names, dtypes, arguments = list(CASES)[start : start + BATCH], [], []

    @partial(jax.jit, keep_unused=True, compiler_options={"xla_backend_optimization_level": 0})  # for speed
    def program(inputs):
        return [CASES[name][0](*x) for name, x in zip(names, inputs)]

    with jax.enable_x64(True):
        for name in names:
            rng, (_, types, letters) = np.random.default_rng([SEED, zlib.crc32(name.encode())]), CASES[name]
            dtypes.append(jnp.dtype(str(rng.choice(types))))
            arguments.append(draw(rng, dtypes[-1], letters))
        theirs, ours = program(arguments), program(jax.device_put(arguments, plugin_device))
    assert all(x.device == plugin_device for x in jax.tree.leaves(ours))
    for each in zip(names, ours, theirs, dtypes):
        check(*each)
