"""The custom calls that JAX emits for the CPU, against JAX's own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import linalg
from support.oracle import assert_close, assert_identical

import hlow
from hlow.reference import evaluate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def both(function, *arguments):
    with jax.enable_x64():
        jitted = jax.jit(function)
        module = hlow.parse(jitted.lower(*arguments).as_text())
        return evaluate(module.entry, arguments), jax.tree.leaves(jitted(*arguments))


def normal(dims, dtype):
    real, imag = np.random.default_rng(dims).normal(size=(2, *dims))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def of_any_matrix(a):
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    reflectors = reflectors.mT
    return [
        linalg.lu(a),
        linalg.qr(a, full_matrices=True),
        linalg.qr(a, pivoting=True, full_matrices=False),
        linalg.ormqr(reflectors, scales, a, transpose=True),
        linalg.ormqr(reflectors, scales, a.mT, left=False),
        linalg.svd(a, full_matrices=False),
        linalg.svd(a, compute_uv=False),
        linalg.svd(a, algorithm=linalg.SvdAlgorithm.QR),
    ]


def of_square_matrix(a):
    bands = a[..., 0, :], a[..., -1, :] + 3, a[..., :, 0]
    return [
        linalg.cholesky(a @ a.mT.conj() + jnp.eye(a.shape[-1], dtype=a.dtype)),
        jnp.linalg.solve(a, a.mT),
        linalg.triangular_solve(a, a, transpose_a=True, conjugate_a=True, unit_diagonal=True),
        linalg.eigh(a, symmetrize_input=False, lower=False),
        linalg.eig(a),
        jnp.linalg.eigvals(a),
        linalg.schur(a),
        linalg.hessenberg(a),
        linalg.tridiagonal(a),
        linalg.tridiagonal_solve(*bands, a),
        linalg.tridiagonal_solve(*bands, a, perturb_singular=True),
    ]


@pytest.mark.parametrize(
    "dims, dtype",
    [((2, 5, 3), np.float32), ((3, 5), np.complex128), ((2, 1, 1), np.float64), ((0, 3, 2), np.complex64)],
)
def test_factorisations_of_any_matrix(dims, dtype):
    assert_close(*both(of_any_matrix, normal(dims, dtype)))


@pytest.mark.parametrize(
    "dims, dtype", [((2, 3, 5, 5), np.float64), ((4, 4), np.complex64), ((2, 1, 1), np.float32)]
)
def test_factorisations_of_square_matrices(dims, dtype):
    assert_close(*both(of_square_matrix, normal(dims, dtype)))


def test_a_failed_factorisation_spoils_only_its_own_matrix():
    a = np.float32([[[2, 1], [1, 2]], [[1, np.nan], [np.nan, -1]], [[1, 2], [2, 1]]])

    def function(a):
        return jnp.linalg.cholesky(a[::2]), jnp.linalg.svd(a), jnp.linalg.eig(a)

    assert_close(*both(function, a))


def test_a_perturbed_solve_finds_the_null_vector():
    below, diagonal, above = np.float64([[0, -1, -1], [1, 2, 1], [-1, -1, 0]])
    got, _ = both(
        lambda *xs: linalg.tridiagonal_solve(*xs, perturb_singular=True), below, diagonal, above, np.eye(3)
    )
    assert_close(got / got[0], np.ones((3, 3)))


def test_approximate_top_k_is_exact():
    x = normal((3, 400), np.float32)
    assert_identical(*both(lambda x: (lax.approx_max_k(x, 5), lax.approx_min_k(x, 2, 0)), x))


def test_the_top_k_call_of_optimised_hlo():
    x = normal((3, 400), np.float32)
    compiled = jax.jit(lambda x: lax.top_k(x, 4)).lower(x).compile()
    assert_identical(evaluate(hlow.parse(compiled.as_text()).entry, [x]), compiled(x))
