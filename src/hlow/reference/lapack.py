"""jaxlib's LAPACK custom calls and XLA's portable ones, one matrix at a time through SciPy.

Each function takes the call's attributes and one matrix's operands. None stands for a result left unwritten.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hlow.hlo.custom_calls import EIGH, HOUSEHOLDER_PRODUCT, LU, QR, eigh_options
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.readers.stablehlo.call_attributes import decode_config
from hlow.reference.algorithms import solve_triangular
from hlow.reference.values import Array, Value, complex_from, native

Config = dict[str, Any]
Results = tuple[Any, ...]

# What jaxlib reports in place of iterating on a matrix that holds NaN or infinity.
_NOT_FINITE = -4


def _call(name: str, like: Array, *arguments: Any, **options: Any) -> Results:
    """Calls the routine of the array's type. Its real name stands for the complex one too."""
    from scipy.linalg import get_lapack_funcs

    if like.dtype.kind == "c":
        name = re.sub("^or", "un", re.sub("^sy", "he", name))
    return get_lapack_funcs(name, dtype=like.dtype)(*arguments, **options)


def _is(config: Config, key: str, letter: str) -> bool:
    return config[key] == ord(letter)


def _potrf(config: Config, a: Array) -> Results:
    return _call("potrf", a, a, lower=_is(config, "uplo", "L"), clean=False)


def _getrf(config: Config, a: Array) -> Results:
    factors, pivots, info = _call("getrf", a, a)
    return factors, pivots + 1, info


def _trsm(config: Config, a: Array, b: Array, alpha: Array | None = None) -> Results:
    x = solve_triangular(
        a,
        b if alpha is None else alpha * b,
        left_side=_is(config, "side", "L"),
        lower=_is(config, "uplo", "L"),
        unit_diagonal=_is(config, "diag", "U"),
        transpose_a={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[chr(config["trans_x"])],
    )
    return (x,)


def _geqrf(config: Config, a: Array) -> Results:
    return _call("geqrf", a, a, lwork=_workspace(a))[:2]


def _geqp3(config: Config, a: Array, fixed_columns: Array) -> Results:
    if fixed_columns.any():
        raise ValueError("SciPy cannot fix columns in front")
    return _call("geqp3", a, a, lwork=_workspace(a))[:3]


def _orgqr(config: Config, a: Array, scales: Array) -> Results:
    if not scales.size:
        return (np.eye(*a.shape),)
    return _call("orgqr", a, a, scales, lwork=_workspace(a))[:1]


def _ormqr(config: Config, a: Array, scales: Array, c: Array) -> Results:
    if not scales.size:
        return (c,)
    side = "L" if config["left"] else "R"
    transpose = ("C" if a.dtype.kind == "c" else "T") if config["transpose"] else "N"
    return _call("ormqr", a, side, transpose, a[:, : len(scales)], scales, c, _workspace(c))[:1]


def _workspace(a: Array) -> int:
    """Enough for the blocked algorithms."""
    return 64 * (max(a.shape) + 66)


def _syevd(config: Config, a: Array) -> Results:
    with_vectors, lower = _is(config, "mode", "V"), _is(config, "uplo", "L")
    values, vectors, info = _call("syevd", a, a, compute_v=with_vectors, lower=lower)
    return vectors if with_vectors else None, values, info


def _geev(config: Config, a: Array) -> Results:
    real = a.dtype.kind == "f"
    if not np.isfinite(a).all():
        return *[None] * (3 + real), _NOT_FINITE
    wanted = _is(config, "compute_left", "V"), _is(config, "compute_right", "V")
    *values, left, right, info = _call("geev", a, a, *wanted, lwork=_workspace(a))
    vectors = [
        None if not computed else _unpack_pairs(values[1], packed) if real else packed
        for computed, packed in zip(wanted, (left, right))
    ]
    return *values, *vectors, info


def _unpack_pairs(imaginary_parts: Array, packed: Array) -> Array:
    """Two real columns hold the two parts of a conjugate pair of eigenvectors."""
    vectors = complex_from(packed, np.zeros_like(packed))
    first = np.flatnonzero(imaginary_parts > 0)
    vectors[:, first] = complex_from(packed[:, first], packed[:, first + 1])
    vectors[:, first + 1] = vectors[:, first].conj()
    return vectors


def _svd(name: str) -> Callable[[Config, Array], Results]:
    def routine(config: Config, a: Array) -> Results:
        if not np.isfinite(a).all():
            return None, None, None, None, _NOT_FINITE
        with_vectors, full = not _is(config, "mode", "N"), _is(config, "mode", "A")
        size, _ = _call(f"{name}_lwork", a, *a.shape, compute_uv=with_vectors, full_matrices=full)
        lwork = int(size.real * 1.001) + 1  # f32 may have rounded the size down
        u, values, vt, info = _call(name, a, a, compute_uv=with_vectors, full_matrices=full, lwork=lwork)
        return (None, values, u, vt, info) if with_vectors else (None, values, None, None, info)

    return routine


def _gees(config: Config, a: Array) -> Results:
    if not _is(config, "sort", "N"):
        raise ValueError("eigenvalues cannot be sorted")
    if not np.isfinite(a).all():
        return *[None] * (4 + (a.dtype.kind == "f")), _NOT_FINITE
    with_vectors = _is(config, "mode", "V")
    form, selected, *values, vectors, _, info = _call(
        "gees", a, lambda *value: False, a, compute_v=with_vectors, lwork=_workspace(a)
    )
    return form, vectors if with_vectors else None, *values, selected, info


def _gehrd(config: Config, a: Array) -> Results:
    if len(a) == 1:
        return a, None, 0
    return _call("gehrd", a, a, lo=config["low"] - 1, hi=config["high"] - 1, lwork=_workspace(a))


def _sytrd(config: Config, a: Array) -> Results:
    if len(a) == 1:
        return a.real, a[0].real, None, None, 0
    return _call("sytrd", a, a, lower=_is(config, "uplo", "L"), lwork=_workspace(a))


def _gtsv(config: Config, below: Array, diagonal: Array, above: Array, b: Array) -> Results:
    if len(diagonal) == 1:
        return below, diagonal, above, b / diagonal, int(diagonal[0] == 0)
    second_above, diagonal, first_above, x, info = _call("gtsv", b, below[1:], diagonal, above[:-1], b)
    return np.append(below[0], second_above), diagonal, np.append(first_above, above[-1]), x, info


def _perturbed_gtsv(config: Config, below: Array, diagonal: Array, above: Array, b: Array) -> Results:
    """A pivot that vanishes becomes a rounding error's size, so that inverse iteration stays finite."""
    bands = np.zeros((4, len(diagonal)), b.dtype)
    bands[1, 1:], bands[2], bands[3, :-1] = above[:-1], diagonal, below[1:]
    factors, pivots, _ = _call("gbtrf", b, bands, 1, 1)
    limits = np.finfo(b.dtype)
    factors[2, abs(factors[2]) < limits.tiny] = max(limits.eps * abs(factors[:3]).max(), limits.tiny)
    return _call("gbtrs", b, factors, 1, 1, b, pivots)[:1]


def _portable_lu(config: Config, a: Array) -> Results:
    factors, pivots, _ = _call("getrf", a, a) if a.size else (a, (), 0)
    rows = np.arange(len(a))
    for step, pivot in enumerate(pivots):
        rows[[step, pivot]] = rows[[pivot, step]]
    return factors, pivots, rows


def _portable_eigh(config: Config, a: Array) -> Results:
    values, vectors, info = _call("syevd", a, a, lower=config["is_lower"])
    if info:
        return np.nan, np.nan
    # Unsorted, the pairs of rows and columns that only pad the matrix must stay last.
    last_rows = [int(np.flatnonzero(vector)[-1]) for vector in vectors.T]
    order = slice(None) if config["is_sorted"] else np.argsort(last_rows, kind="stable")
    return vectors[:, order], values[order]


_ROUTINES: dict[str, Callable[..., Results]] = {
    "potrf": _potrf,
    "getrf": _getrf,
    "trsm": _trsm,
    "geqrf": _geqrf,
    "geqp3": _geqp3,
    "orgqr": _orgqr,
    "ungqr": _orgqr,
    "ormqr": _ormqr,
    "unmqr": _ormqr,
    "syevd": _syevd,
    "heevd": _syevd,
    "geev": _geev,
    "gesdd": _svd("gesdd"),
    "gesvd": _svd("gesvd"),
    "gees": _gees,
    "gehrd": _gehrd,
    "sytrd": _sytrd,
    "hetrd": _sytrd,
    "gtsv": _gtsv,
}

TARGETS = {f"lapack_{prefix}{name}_ffi": routine for name, routine in _ROUTINES.items() for prefix in "sdcz"}
TARGETS["tridiagonal_solve_perturbed_ffi"] = _perturbed_gtsv
TARGETS |= {QR: _geqrf, HOUSEHOLDER_PRODUCT: _orgqr, LU: _portable_lu, EIGH: _portable_eigh}


def run(node: Node, *operands: Array) -> Value:
    routine = TARGETS[node.attrs["target"]]
    is_eigh = routine is _portable_eigh
    config = dict(zip(("is_lower", "is_sorted"), eigh_options(node))) if is_eigh else decode_config(node)
    operands = tuple(map(native, operands))
    results = [np.zeros(shape.dims, shape.dtype.numpy) for shape in leaves(node.shape)]
    matrices = max(operands, key=np.ndim)
    if matrices.size or routine in (_ormqr, _portable_lu):
        for index in np.ndindex(matrices.shape[:-2]):
            computed = routine(config, *(x[index] if x.ndim else x for x in operands))
            for result, values in zip(results, computed):
                if values is not None:
                    result[index] = values
    return tuple(results) if node.is_tuple else results[0]
