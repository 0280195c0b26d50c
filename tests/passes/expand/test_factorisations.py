"""Programs that JAX lowers for a TPU, where it leaves factorisations to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import hlow

TARGETS = pytest.mark.parametrize("target", ["cpu", "reference"])
TYPES = pytest.mark.parametrize("dtype", [np.float32, np.complex64])
SHAPES = pytest.mark.parametrize("dims", [(3, 3), (2, 7, 5), (2, 1, 5, 9), (40, 40)])


def matrices(dims, dtype):
    re, im = np.random.default_rng(0).normal(size=(2, *dims))
    return (re + 1j * im if dtype is np.complex64 else re).astype(dtype)


def hermitian(dims, dtype):
    a = matrices(dims, dtype)
    return a + a.conj().swapaxes(-1, -2)


def run_for_tpu(function, a, target, call):
    text = jax.jit(function).trace(a).lower(lowering_platforms=("tpu",)).as_text()
    assert f"@{call}(" in text
    return hlow.compile(text, target)(a)


def assert_near(got, want):
    np.testing.assert_allclose(got, want, atol=2e-5 * max(abs(want).max(), 1))


@TARGETS
@TYPES
@SHAPES
def test_qr(dims, dtype, target):
    a = matrices(dims, dtype)
    got = run_for_tpu(lambda x: tuple(jnp.linalg.qr(x)), a, target, "Qr")
    for factor, want in zip(got, np.linalg.qr(a.astype(np.complex128))):
        assert_near(factor, want)


@TARGETS
@TYPES
@SHAPES
def test_lu(dims, dtype, target):
    a = matrices(dims, dtype)
    factors, pivots, rows = run_for_tpu(lax.linalg.lu, a, target, "LuDecomposition")
    for index in np.ndindex(dims[:-2]):
        want, want_pivots = scipy.linalg.lu_factor(a[index].astype(np.complex128))
        assert_near(factors[index], want)
        assert pivots[index].tolist() == want_pivots.tolist()
        steps = len(want_pivots)
        lower = np.tril(want, -1)[:, :steps] + np.eye(dims[-2], steps)
        assert_near(a[index][rows[index]], lower @ np.triu(want)[:steps])


@TARGETS
@TYPES
@pytest.mark.parametrize("lower", [False, True])
def test_eigh_reads_one_triangle(lower, dtype, target):
    a = hermitian((2, 6, 6), dtype)
    half = np.tril(a) if lower else np.triu(a)
    vectors, values = run_for_tpu(
        lambda x: lax.linalg.eigh(x, lower=lower, symmetrize_input=False), half, target, "Eigh"
    )
    assert_near(values, np.linalg.eigvalsh(a.astype(np.complex128)))
    assert_near(a @ vectors, vectors * values[:, None])


@TARGETS
@TYPES
def test_unsorted_eigh_leaves_padding_last(dtype, target):
    a = np.pad(hermitian((5, 5), dtype), (0, 3))
    vectors, values = run_for_tpu(lambda x: lax.linalg.eigh(x, sort_eigenvalues=False), a, target, "Eigh")
    assert_near(np.sort(values[:5]), np.linalg.eigvalsh(a[:5, :5].astype(np.complex128)))
    assert_near(a @ vectors, vectors * values)
    assert_near(abs(vectors[:, 5:]), np.eye(8)[:, 5:])


def test_a_large_eigh_which_jax_divides_into_padded_blocks():
    a = hermitian((300, 300), np.float32)
    values = run_for_tpu(jnp.linalg.eigvalsh, a, "cpu", "Eigh")
    assert_near(values, np.linalg.eigvalsh(a.astype(np.float64)))


@TARGETS
def test_lu_of_no_columns_moves_no_row(target):
    text = """a = f32[3,0] parameter(0)
    ROOT r = (f32[3,0], s32[0], s32[3]) custom-call(a), custom_call_target="LuDecomposition" """
    assert hlow.compile(text, target)(np.ones((3, 0), np.float32))[2].tolist() == [0, 1, 2]


@TARGETS
def test_a_narrow_type(target):
    text = """a = bf16[2,1] constant({{3}, {4}})
    ROOT r = (bf16[2,1], bf16[1]) custom-call(a), custom_call_target="Qr" """
    factors, scales = hlow.compile(text, target)()
    assert factors.astype(float).tolist() == [[-5], [0.5]] and abs(float(scales[0]) - 1.6) < 2**-8


@pytest.mark.parametrize(
    "call", ["Qr", "Eigh", "LuDecomposition", "ProductOfElementaryHouseholderReflectors"]
)
@pytest.mark.parametrize("operands", ["", "v", "a", "a, a", "a, v"])
def test_a_malformed_call_is_refused(call, operands):
    text = f"""a = f32[2,2] parameter(0)\nv = f32[3] parameter(1)
    ROOT r = f32[5] custom-call({operands}), custom_call_target="{call}" """
    with pytest.raises(hlow.HlowError, match=call):
        hlow.compile(text)
