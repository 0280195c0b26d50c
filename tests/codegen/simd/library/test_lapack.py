"""The LAPACK custom calls, against XLA where the answer is unique and by reconstruction where it is not."""

import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax.lax import linalg as lax_linalg
from support.cpu_targets import MACHINES, compile_for
from support.gpu_targets import CUDA, OPENCL, ROCM

import hlow

TYPES = [np.float32, np.float64, np.complex64, np.complex128]
every_type = pytest.mark.parametrize("dtype", TYPES)
# Between them these cover each element size, and real as well as complex.
two_types = pytest.mark.parametrize("dtype", [np.float32, np.complex128])


@pytest.fixture(autouse=True)
def wide_types_and_silence(capfd):
    """LAPACK reports a bad argument or too little workspace by printing."""
    with jax.enable_x64():
        yield
    assert capfd.readouterr().out == ""


def random(dtype, *shape):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.issubdtype(dtype, np.complexfloating) else real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def well_conditioned(dtype, *shape):
    return random(dtype, *shape) + 3 * np.sqrt(shape[-1]).item() * np.eye(shape[-1], dtype=dtype)


def positive_definite(dtype, *shape):
    a = well_conditioned(dtype, *shape)
    return a @ adjoint(a)


def run(function, *arguments, target="cpu"):
    text = jax.jit(function).lower(*arguments).as_text()
    assert "_ffi" in text
    executable = hlow.compile(text, target)
    assert not executable.fallbacks
    return [np.asarray(x) for x in jax.tree.leaves(executable(*arguments))]


def assert_close(got, want):
    want = np.asarray(want)
    assert got.shape == want.shape
    if not np.issubdtype(got.dtype, np.inexact):
        np.testing.assert_array_equal(got, want)
        return
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=500 * np.finfo(got.dtype).eps * scale)


def check(function, *arguments, target="cpu"):
    wanted = jax.tree.leaves(function(*map(jnp.asarray, arguments)))
    for got, want in zip(run(function, *arguments, target=target), wanted, strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


def each(function):
    """One program that applies the function to every argument, since compiling is most of a test's time.

    XLA takes them one at a time: on two cores, its batched LAPACK calls can wait on each other for ever.
    """
    return lambda *arguments: [jax.block_until_ready(jax.jit(function)(x)) for x in arguments]


def rectangles(dtype):
    shapes = [(9, 9), (2, 19, 7), (7, 19), (6, 1), (1, 6), (40, 10, 9)]
    return [random(dtype, *shape) for shape in shapes]


@every_type
def test_cholesky(dtype):
    shapes = [(7, 7), (2, 3, 9, 9), (45, 20, 20), (2, 210, 210)]
    check(each(jnp.linalg.cholesky), *(positive_definite(dtype, *shape) for shape in shapes))


def test_cholesky_reads_one_triangle_and_fails_for_one_item_only():
    a = positive_definite(np.float64, 3, 8, 8)
    a[:, 0, 5] = np.nan
    a[1, 4, 4] = -1
    (lower,) = run(lambda a: lax_linalg.cholesky(a, symmetrize_input=False), a)
    assert np.isnan(lower[1]).any()
    assert_close(lower[::2], np.linalg.cholesky(a[::2]))


@pytest.mark.parametrize("name", ["f64", "c128"])
@pytest.mark.parametrize(("n", "device"), [(9, "cpu"), (200, "cpu"), (37, CUDA)])
def test_upper_cholesky_keeps_the_other_triangle_and_tells_where_it_failed(name, n, device):
    a = positive_definite(np.float64 if name == "f64" else np.complex128, 2, n, n)
    a[1, n - 4, n - 4] = a[1, n - 1, n - 1] = -1
    shape, target = f"{name}[2,{n},{n}]", "dpotrf" if name == "f64" else "zpotrf"
    text = module(target, [shape], f"({shape}, s32[2])", "uplo = 85")
    factor, info = map(np.asarray, hlow.compile(text, device)(a))
    assert info.tolist() == [0, n - 3]
    assert_close(factor[0], np.linalg.cholesky(a[0], upper=True) + np.tril(a[0], -1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_factor_and_its_solutions_have_the_same_bits_on_any_number_of_cores(dtype):
    def factor_and_solve(a, b):
        lower = lax_linalg.cholesky(a, symmetrize_input=False)
        return lower, jsl.solve_triangular(lower, b, lower=True)

    a, b = positive_definite(dtype, 411, 411), random(dtype, 411, 101)
    text = jax.jit(factor_and_solve).lower(a, b).as_text()
    first, *others = (compile_for(replace(MACHINES[0], cores=n), text)(a, b) for n in (2, 16, 64))
    lower = np.linalg.cholesky(a.astype(np.float64))
    for number, want in enumerate([lower, np.linalg.solve(lower, b)]):
        assert_close(np.asarray(first[number]), want)
        assert all(np.array_equal(first[number], other[number]) for other in others)


def test_a_large_system_is_solved_through_its_cholesky_factor():
    a, b = positive_definite(np.float64, 1100, 1100), random(np.float64, 1100)
    (x,) = run(lambda a, b: jsl.cho_solve(jsl.cho_factor(a), b), a, b)
    assert_close(a @ x, b)


@two_types
@pytest.mark.parametrize(("width", "target"), [(1, "cpu"), (53, "cpu"), (53, CUDA)])
def test_triangular_solve_with_every_option(dtype, width, target):
    def solve_all(a, b):
        return [
            lax_linalg.triangular_solve(
                a,
                b if left else b.mT,
                left_side=left,
                lower=lower,
                transpose_a=transpose,
                conjugate_a=conjugate,
                unit_diagonal=lower == transpose,
            )
            for left in (False, True)
            for lower in (False, True)
            for transpose, conjugate in [(False, False), (True, False), (True, True)]
        ]

    check(solve_all, well_conditioned(dtype, 2, 11, 11) / 8, random(dtype, 2, 11, width), target=target)


def test_triangular_solve_of_a_matrix_by_itself():
    check(lambda a: jsl.solve_triangular(a + 1, a + 1), well_conditioned(np.float64, 9, 9))


@every_type
def test_lu(dtype):
    check(each(lax_linalg.lu), *rectangles(dtype))


def test_solve_inverse_and_determinant():
    def function(a, b):
        return jnp.linalg.solve(a, b), jnp.linalg.inv(a), jnp.linalg.slogdet(a), jsl.expm(a / 50), a

    check(function, well_conditioned(np.float64, 70, 70), random(np.float64, 70, 3))


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_lu_of_a_singular_matrix(target):
    check(lax_linalg.lu, np.ones((6, 6)), target=target)


@pytest.mark.parametrize(
    ("dtype", "target"), [(np.float32, CUDA), (np.complex128, ROCM), (np.complex64, OPENCL)]
)
def test_factors_on_a_grid(dtype, target):
    def factors(square, *rectangles):
        return jnp.linalg.cholesky(square), [lax_linalg.lu(a)[:2] for a in rectangles]

    rectangles = [random(dtype, *shape) for shape in ((2, 45, 37), (7, 19), (6, 1))]
    check(factors, positive_definite(dtype, 3, 35, 35), *rectangles, target=target)


@every_type
def test_qr(dtype):
    check(each(jnp.linalg.qr), *rectangles(dtype))


@two_types
def test_complete_and_pivoted_qr(dtype):
    def function(a):
        return jnp.linalg.qr(a, "complete"), jsl.qr(a, mode="economic", pivoting=True)

    check(each(function), *rectangles(dtype)[:3])


@two_types
def test_multiplying_by_q(dtype):
    def function(a, c):
        reflectors, taus = jnp.linalg.qr(a, "raw")
        return [
            lax_linalg.ormqr(reflectors.mT, taus, c if left else c.mT, left=left, transpose=transpose)
            for left in (False, True)
            for transpose in (False, True)
        ]

    check(function, random(dtype, 2, 9, 5), random(dtype, 2, 9, 3))


@every_type
@pytest.mark.parametrize("shape", [(1, 1), (6, 5, 5), (60, 60)])
def test_eigh(dtype, shape):
    a = random(dtype, *shape)
    results = run(lambda a: [jnp.linalg.eigh(a, side, symmetrize_input=False) for side in "LU"], a)
    for side, w, v in zip("LU", results[::2], results[1::2]):
        assert_close(w, np.linalg.eigvalsh(a, side))
        triangle = (lambda x: np.tril(x, -1)) if side == "L" else (lambda x: np.triu(x, 1))
        assert_close(triangle(v * w[..., None, :] @ adjoint(v)), triangle(a))


@every_type
@pytest.mark.parametrize("shape", [(1, 1), (6, 5, 5), (40, 40)])
def test_eig(dtype, shape):
    a = random(dtype, *shape)
    w, left, right, alone = run(lambda a: (lax_linalg.eig(a), jnp.linalg.eigvals(a)), a)
    assert_close(a @ right, right * w[..., None, :])
    assert_close(adjoint(left) @ a, w[..., None] * adjoint(left))
    assert_close(np.linalg.norm([left, right], axis=-2), np.ones((2, *w.shape)))
    assert_close(alone, jnp.linalg.eigvals(a))


@every_type
@pytest.mark.parametrize("algorithm", [lax_linalg.SvdAlgorithm.DEFAULT, lax_linalg.SvdAlgorithm.QR])
def test_svd(dtype, algorithm):
    def function(a):
        options = [{"compute_uv": False}, {"full_matrices": False}, {"full_matrices": True}]
        return [lax_linalg.svd(a, algorithm=algorithm, **option) for option in options]

    matrices = [random(dtype, *shape) for shape in [(3, 5, 5), (90, 30), (30, 40), (1, 4)]]
    results = iter(run(each(function), *matrices))
    for a in matrices:
        assert_close(next(results), np.linalg.svd(a, compute_uv=False))
        for _ in range(2):
            u, s, vt = next(results), next(results), next(results)
            k = s.shape[-1]
            assert_close(u[..., :k] * s[..., None, :] @ vt[..., :k, :], a)
            for gram in (adjoint(u) @ u, vt @ adjoint(vt)):
                assert_close(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape))


@every_type
def test_schur(dtype):
    a = random(dtype, 3, 12, 12)
    t, z, alone = run(lambda a: (lax_linalg.schur(a), lax_linalg.schur(a, compute_schur_vectors=False)), a)
    assert_close(z @ t @ adjoint(z), a)
    assert not np.tril(t, -2).any()
    assert_close(alone, t)


@every_type
def test_hessenberg_and_tridiagonal_forms(dtype):
    def function(a):
        return (
            jsl.hessenberg(a, calc_q=True),
            lax_linalg.tridiagonal(a),
            lax_linalg.tridiagonal(a, lower=False),
        )

    check(each(function), random(dtype, 2, 7, 7), random(dtype, 2, 2))


@every_type
@pytest.mark.parametrize("perturb", [False, True])
def test_tridiagonal_solve(dtype, perturb):
    def function(bands, b):
        return lax_linalg.tridiagonal_solve(bands[0], bands[1] + 2, bands[2], b, perturb_singular=perturb)

    check(function, random(dtype, 3, 2, 9), random(dtype, 2, 9, 4))


def test_perturbed_solve_of_a_singular_system_finds_the_null_vector():
    off, diagonal = np.full(3, -1.0), np.array([1.0, 2.0, 1.0])
    (x,) = run(
        lambda *x: lax_linalg.tridiagonal_solve(*x, perturb_singular=True), off, diagonal, off, np.eye(3, 1)
    )
    assert_close(x / x[0], np.ones((3, 1)))


def test_eigh_tridiagonal():
    diagonal, off = random(np.float64, 6), random(np.float64, 5)
    w, v = run(lambda d, e: jsl.eigh_tridiagonal(d, e, key=jax.random.key(0)), diagonal, off)
    assert_close(v * w @ v.T, np.diag(diagonal) + np.diag(off, 1) + np.diag(off, -1))


@two_types
def test_iterations_give_nan_for_an_item_that_is_not_finite(dtype):
    def function(a):
        by_qr = lax_linalg.svd(a, algorithm=lax_linalg.SvdAlgorithm.QR)
        return jnp.linalg.eigh(a), jnp.linalg.eig(a), jnp.linalg.svd(a), by_qr, lax_linalg.schur(a)

    a = random(dtype, 3, 30, 30)
    a[0, 7, 2], a[2, 29, 29] = np.nan, np.inf
    for result in run(function, a):
        assert np.isnan(result[::2]).all() and np.isfinite(result[1]).all()


def test_eigh_ignores_nan_in_the_other_triangle():
    a = random(np.float64, 6, 6)
    a[1, 4] = np.nan
    w, _ = run(lambda a: jnp.linalg.eigh(a, symmetrize_input=False), a)
    assert_close(w, np.linalg.eigvalsh(a))


def test_empty_matrices_and_batches():
    def function(none, no_rows, no_columns):
        square = jnp.linalg.cholesky(none), jnp.linalg.eigh(none), jnp.linalg.eig(none), lax_linalg.lu(none)
        return square, lax_linalg.lu(no_rows), lax_linalg.householder_product(no_columns, jnp.zeros(0))

    check(function, np.zeros((0, 6, 6)), np.zeros((2, 0, 6)), np.zeros((6, 5)))


def module(target, operands, result, config=""):
    parameters = "\n".join(f"p{n} = {shape} parameter({n})" for n, shape in enumerate(operands))
    names = ", ".join(f"p{n}" for n in range(len(operands)))
    return f"""HloModule m
    ENTRY main {{
      {parameters}
      ROOT call = {result} custom-call({names}), custom_call_target="lapack_{target}_ffi",
        api_version=API_VERSION_TYPED_FFI, backend_config="{{{config}}}"
    }}"""


SOLVE = "side = 76, uplo = 76, trans_x = 78, diag = 78"


@pytest.mark.parametrize(
    ("target", "operands", "result", "config", "message"),
    [
        ("dpotrf", ["f32[8,8]"], "(f32[8,8], s32[])", "uplo = 76", r"operand 0 must be f64\[8,8\]"),
        ("dpotrf", ["f64[8,9]"], "(f64[8,9], s32[])", "uplo = 76", r"operand 0 must be f64\[8,8\]"),
        ("dpotrf", ["f64[8]"], "(f64[8], s32[])", "uplo = 76", "operand 0 must be"),
        ("dpotrf", ["f64[8,8]"], "f64[8,8]", "uplo = 76", "1 operands and 2 results"),
        ("dpotrf", ["f64[8,8]"], "(f64[8,8], s32[])", "uplo = 77", "uplo must be"),
        ("dpotrf", ["f64[8,8]"], "(f64[8,8], s32[])", "", "attribute uplo"),
        ("dpotrf", ["f64[2,8,8]"], "(f64[2,8,8], s32[])", "uplo = 76", r"result 1 must be s32\[2\]"),
        ("dgetrf", ["f64[8,9]"], "(f64[8,9], s32[7], s32[])", "", r"result 1 must be s32\[8\]"),
        ("dtrsm", ["f64[8,8]", "f64[9,8]"], "f64[9,8]", SOLVE, "must fit"),
        ("dtrsm", ["f64[2,8,8]", "f64[1,8,8]"], "f64[1,8,8]", SOLVE, "operand 1 must be"),
        ("dorgqr", ["f64[8,9]", "f64[8]"], "f64[8,9]", "", "rows >= columns"),
        ("dgehrd", ["f64[8,8]"], "(f64[8,8], f64[7], s32[])", "low = 1, high = 9", "low <= high"),
        ("dgesdd", ["f64[9,8]"], "(f64[9,8], f64[8], f64[9,8], f64[8,8], s32[])", "mode = 65", "result 2"),
        (
            "ssyevd",
            ["f32[33000,33000]"],
            "(f32[33000,33000], f32[33000], s32[])",
            "mode=86, uplo=76",
            "32-bit",
        ),
    ],
)
def test_a_call_that_does_not_fit_its_routine_is_refused(target, operands, result, config, message):
    with pytest.raises(hlow.HlowError, match=message):
        hlow.compile(module(target, operands, result, config))


def test_a_loop_that_stacks_its_results_imports_no_lapack_kernel():
    stack = jax.jit(lambda xs: jax.lax.scan(lambda total, x: (total + x, total * x), xs[0], xs)[1])
    script = "import sys, hlow; hlow.compile(sys.argv[1]); print(*sys.modules)"
    text = stack.lower(np.ones((50, 64), np.float32)).as_text()
    imported = subprocess.check_output([sys.executable, "-c", script, text], text=True).split()
    assert "hlow.codegen.simd.library.calls" in imported  # for the array that it leaves blank
    assert not [name for name in imported if "library.lapack" in name]


def test_finding_lapack_leaves_scipy_linalg_unimported_and_intact():
    script = """
import sys
from hlow.runtime import externals
from hlow.codegen.kernels import External
assert externals.resolve(External("lapack", "dtrsm"), None) and "scipy.linalg" not in sys.modules
import scipy.linalg.cython_lapack
assert scipy.linalg.cython_lapack.__pyx_capi__ and scipy.linalg.expm([[0.0, 1.0], [0.0, 0.0]])[0, 1] == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
