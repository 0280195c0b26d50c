"""Describes results, and compares them with the reference evaluator's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from hlow.compiler.arguments import Array
from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Module
from hlow.hlo.shapes import leaves

_SHOWN = 8
# Rounding a factor to 8 bits costs about 1% of a product's norm, and a deep model has many in a row.
_MOST_RELAXED_ERROR = 0.1


def as_tuple(results: Any) -> tuple[Array, ...]:
    return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))


def _widened(array: Array) -> Array:
    """Flat, and of a type that NumPy computes with."""
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.is_narrow_float:
        return array.reshape(-1).astype(np.float32)
    return array.reshape(-1).astype(np.int8) if dtype.is_integer and dtype.bits < 8 else array.reshape(-1)


@np.errstate(all="ignore")
def summary(array: Array) -> str:
    flat = _widened(array)
    shown = [f"{x:.6g}" if flat.dtype.kind in "fc" else str(x) for x in flat[:_SHOWN].tolist()]
    if flat.size <= _SHOWN:
        return f"[{', '.join(shown)}]" if array.ndim else shown[0]
    text = f"[{', '.join(shown[:4])}, ...]"
    if flat.dtype.kind == "b":
        return f"{text}  {np.count_nonzero(flat):,} true"
    finite = flat[np.isfinite(flat)]
    if finite.size and flat.dtype.kind != "c":
        form = ".6g" if flat.dtype.kind == "f" else "d"
        text += f"  min {finite.min():{form}}  mean {finite.mean(dtype=float):.6g}  max {finite.max():{form}}"
    nans = int(np.count_nonzero(np.isnan(flat)))
    counts = {"NaN": nans, "infinite": flat.size - finite.size - nans}
    return text + "".join(f"  {count:,} {name}" for name, count in counts.items() if count)


def _tolerance(dtype: DType) -> float:
    return {64: 1e-9, 32: 1e-4}.get(dtype.real.bits) or 2 * float(ml_dtypes.finfo(dtype.numpy).eps)


def _inner_tolerance(module: Module) -> float:
    """A result is no more precise than the values that it is computed from."""
    used = {
        leaf.dtype
        for computation in module.computations
        for node in computation.nodes
        if node.operands
        for leaf in leaves(node.shape)
    }
    return max((_tolerance(x) for x in used if x.real.is_float and x.bits >= 16), default=0.0)


@np.errstate(all="ignore")
def _agree(got: Array, wanted: Array, tolerance: float) -> Array:
    sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
    # A sum that cancels keeps the error of its terms, which are about as large as its neighbours.
    typical = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
    allowed = tolerance * np.abs(wanted) + tolerance * typical + np.finfo(wanted.dtype).tiny
    close = np.isfinite(wanted) & (np.abs(got - wanted) <= allowed)
    return close | (got == wanted) | (np.isnan(got) & np.isnan(wanted))


def differences(module: Module, values: Sequence[Array], expected: Sequence[Array]) -> list[str]:
    lines, inner = [], _inner_tolerance(module)
    for n, shape in enumerate(leaves(module.entry.root.shape)):
        if shape.dtype is dtypes.TOKEN:
            continue
        got, wanted = _widened(values[n]), _widened(expected[n])
        if shape.dtype.real.is_float:
            agree = _agree(got, wanted, max(inner, _tolerance(shape.dtype)))
        else:
            agree = got == wanted
        if (wrong := np.flatnonzero(~agree)).size:
            first = wrong[0]
            place = [int(i) for i in np.unravel_index(first, shape.dims)]
            lines.append(
                f"check failed: out{n} differs in {wrong.size:,} of {shape.size:,} elements; "
                f"at {place} it is {got[first]!s}, and the reference has {wanted[first]!s}"
            )
    return lines


@np.errstate(all="ignore")
def _relative_error(got: Array, wanted: Array) -> float:
    """In the 2-norm, over what should be finite. It is infinite if only one of them is finite somewhere."""
    finite = np.isfinite(wanted)
    if (finite != np.isfinite(got)).any():
        return np.inf
    got, wanted = (x[finite].astype(np.complex128) for x in (got, wanted))
    if (got == wanted).all():
        return 0.0
    largest = max(np.abs(got).max(), np.abs(wanted).max())  # Squares must not overflow.
    return float(np.linalg.norm((got - wanted) / largest) / np.linalg.norm(wanted / largest))


def relaxed_distances(
    module: Module, values: Sequence[Array], expected: Sequence[Array]
) -> tuple[list[str], list[str]]:
    """How far each result is from the reference, and a failure for each that is too far to be of use."""
    distances, failures = [], []
    for n, shape in enumerate(leaves(module.entry.root.shape)):
        if shape.dtype is dtypes.TOKEN:
            continue
        got, wanted = _widened(values[n]), _widened(expected[n])
        if not shape.dtype.real.is_float:  # An argmax may rightly go either way.
            changed = np.count_nonzero(got != wanted)
            distances.append(f"relaxed: out{n} differs in {changed:,} of {shape.size:,} elements")
            continue
        error = _relative_error(got, wanted)
        distances.append(f"relaxed: out{n} has a relative error of {error:.2g}")
        if error > _MOST_RELAXED_ERROR:
            limit = f"{_MOST_RELAXED_ERROR:.0%}"
            failures.append(f"check failed: --relaxed moves out{n} by more than {limit} of its norm")
    return distances, failures
