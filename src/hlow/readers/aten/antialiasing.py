"""`F.interpolate(antialias=True)`. The filters follow from the sizes, so they are constants."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas.expression import Term, iota, where
from hlow.readers.aten.arrays import Dims, along, literal, reduce, take, wide
from hlow.readers.aten.table import OpCall, rule

Floats = NDArray[Any]
Filter = tuple[Callable[[Floats], Floats], int]  # a weight for each distance, and the distance where it ends


def _cubic(x: Floats) -> Floats:
    """Keys' filter, with a = -1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))


_FILTERS: dict[str, Filter] = {"bilinear": (lambda x: np.maximum(1 - x, 0), 1), "bicubic": (_cubic, 2)}


def _taps(kind: Filter, before: int, after: int, step: Any) -> tuple[Floats, Floats, Floats]:
    """The output, the input and the weight of every term. They round as torch's do, in the type of `step`."""
    (weight_at, radius), real = kind, type(step)
    stretch = max(step, real(1))
    centres = (np.float64(step) * (np.arange(after) + 0.5)).astype(real)
    firsts = np.maximum((centres - radius * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centres + radius * stretch + 0.5).astype(int), before)
    outputs, offsets = np.nonzero(np.arange((ends - firsts).max()) < (ends - firsts)[:, None])
    inputs = firsts[outputs] + offsets
    weights = weight_at(abs((inputs.astype(real) - centres[outputs] + 0.5) / stretch))
    totals = np.bincount(outputs, weights)[outputs]
    return outputs, inputs, weights / np.where(totals == 0, 1, totals)


def _filtered(x: Term, axis: int, count: int, outputs: Floats, inputs: Floats, weights: Floats) -> Term:
    """The inputs of each output are a range."""
    firsts, lengths = np.full(count, x.dims[axis]), np.bincount(outputs, minlength=count)
    np.minimum.at(firsts, outputs, inputs)
    table = np.zeros((count, max(lengths.max(), 1)))
    table[outputs, inputs - firsts[outputs]] = weights
    offsets = iota(table.shape, 1, dtypes.S32)
    first, length = (along(literal(each, dtypes.S32), table.shape, [0]) for each in (firsts, lengths))
    pixels, axes = take(x, axis, first + offsets), [axis, axis + 1]
    terms = pixels * along(literal(table, x.dtype), pixels.dims, axes)
    return reduce(ops.ADD, where(along(offsets < length, terms.dims, axes), terms, 0), [axis + 1])


def _resized(kind: Filter, is_gradient: bool, call: OpCall, x: Term, *options: Any) -> Term:
    *_, align_corners, height_scale, width_scale = options
    sizes: tuple[Dims, Dims] = (call.dims, x.dims) if is_gradient else (x.dims, call.dims)
    x, real = wide(x), call.wide.numpy.type
    for axis, scale in (3, width_scale), (2, height_scale):
        before, after = (int(dims[axis]) for dims in sizes)
        if before == after:
            continue
        if align_corners:
            step = real(before - 1) / real(after - 1) if after > 1 else real(0)
        else:
            step = real(1 / scale) if scale else real(before) / real(after)
        outputs, inputs, weights = _taps(kind, before, after, step)
        if is_gradient:
            outputs, inputs = inputs, outputs
        x = _filtered(x, axis, call.dims[axis], outputs, inputs, weights)
    return x


def _has_integers(x: Any, *_: Any) -> bool:
    return not x.meta["val"].is_floating_point()


for _name, _kind in _FILTERS.items():
    rule(f"_upsample_{_name}2d_aa", unless=_has_integers)(partial(_resized, _kind, False))
    rule(f"_upsample_{_name}2d_aa_backward")(partial(_resized, _kind, True))
