"""`torch.linalg`. Where a sign or an order is free, what is compared does not depend on it."""

import math

import numpy as np
import pytest
import torch
from support.torch_checks import check, compiled, exported
from torch import linalg

import hlow

BOTH_KINDS = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)


def matrices(*dims, dtype=torch.float64):
    return torch.randn(dims, dtype=dtype).requires_grad_()


@BOTH_KINDS
def test_cholesky_and_triangular_systems(dtype):
    def function(a, b):
        factor = linalg.cholesky(a @ a.mH + torch.eye(5), upper=True)
        solved = linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True)
        return factor, solved, torch.cholesky_solve(b, factor, True), torch.cholesky_inverse(factor.mH)

    check(function, matrices(2, 5, 5, dtype=dtype), matrices(5, 3, dtype=dtype))


@BOTH_KINDS
def test_what_comes_from_lu(dtype):
    def function(a, b):
        solved = linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.solve(a, b.mT, left=False).real
        return solved, linalg.inv(a), linalg.det(a), linalg.slogdet(a.mT), linalg.lu(b)

    check(function, matrices(2, 5, 5, dtype=dtype), matrices(5, 3, dtype=dtype))


def test_qr():
    def function(a):
        fixed = a.detach()
        applied = torch.ormqr(*torch.geqrf(fixed), fixed, transpose=True)
        return linalg.qr(a), linalg.qr(a.mT), linalg.qr(fixed, "complete"), linalg.qr(fixed, "r"), applied

    check(function, matrices(2, 5, 3))


@BOTH_KINDS
def test_spectra(dtype):
    def function(a, b):
        (values, vectors), (left, sizes, right) = linalg.eigh(a, "U"), linalg.svd(b, full_matrices=False)
        roots, directions = linalg.eig(a)
        residual = a.to(roots.dtype) @ directions - directions * roots[:, None]
        return values, vectors.abs(), sizes, left @ right, linalg.pinv(b), roots.abs().sort()[0], residual

    # torch cannot trace the gradients of complex vectors.
    inputs = (
        matrices(*dims, dtype=dtype).requires_grad_(not dtype.is_complex) for dims in ((2, 4, 4), (3, 5))
    )
    check(function, *inputs)


def test_small_singular_values_are_dropped():
    def function(a):
        inverses = linalg.pinv(a), linalg.pinv(a, atol=0.5), linalg.pinv(a, rtol=0.01, hermitian=True)
        return inverses, linalg.matrix_rank(a), linalg.matrix_norm(a, "nuc"), linalg.cond(a[:2, :2])

    check(function, torch.diag(torch.tensor([-3.0, 0.25, 1e-3, 1e-9])))


def test_each_matrix_is_squared_as_often_as_it_needs():
    scales = torch.tensor([0, 0.1, 1, 9], dtype=torch.float64).view(4, 1, 1)
    check(lambda a: linalg.matrix_exp(a * scales), matrices(4, 3, 3))
    assert compiled(linalg.matrix_exp)(torch.full((2, 2), math.inf)).isnan().all()


def test_empty_matrices():
    check(lambda a: (linalg.det(a), linalg.inv(a), linalg.svd(a.new_ones(3, 0))), torch.ones(2, 0, 0))


@pytest.mark.parametrize(
    "function, fill, complaint",
    [
        (linalg.inv, 1, "singular"),
        (linalg.cholesky, 1, "not positive-definite"),
        (linalg.cholesky, math.nan, "not positive-definite"),
        (linalg.svdvals, math.nan, "NaN"),
        (linalg.eig, math.inf, "infinity"),
    ],
)
def test_eagers_errors(function, fill, complaint):
    good, bad = torch.eye(6), torch.full((6, 6), float(fill))
    with pytest.raises(RuntimeError):
        function(bad)
    with pytest.raises(RuntimeError, match=complaint):
        compiled(lambda a: function(a))(bad)
    executable = exported(lambda a: function(a), good)
    executable(good.numpy())
    with pytest.raises(hlow.HlowError, match=complaint):
        executable(bad.numpy())


def test_a_failure_can_be_a_result():
    a = torch.stack([torch.eye(6), torch.ones(6, 6), torch.eye(6)])
    a[2, 3, 3] = math.nan
    check(lambda a: (linalg.cholesky_ex(a).info, linalg.inv_ex(a[:2]).info), a)


def test_a_program_that_was_already_decomposed():
    module = type("Inverse", (torch.nn.Module,), {"forward": lambda self, a: linalg.inv(a)})()
    executable = hlow.compile(torch.export.export(module, (torch.eye(2),)).run_decompositions())
    np.testing.assert_allclose(executable(np.eye(2, dtype=np.float32) * 2), np.eye(2) / 2)
    with pytest.raises(hlow.HlowError, match="singular"):
        executable(np.ones((2, 2), np.float32))


def test_relaxed_numerics_leave_the_products_inside_an_algorithm_alone():
    a = torch.randn(96, 96, generator=torch.Generator().manual_seed(0)) / 4
    got = torch.compile(torch.linalg.matrix_exp, backend="hlow", options={"relaxed": True})(a)
    wanted = torch.linalg.matrix_exp(a.double())
    assert (got - wanted).norm() < 1e-5 * wanted.norm()
