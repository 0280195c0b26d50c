"""Decompositions to replace those of torch's that miss one of eager's errors, or give another value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import sym_eq

aten = torch.ops.aten

CORRECTIONS: dict[Any, Callable[..., Any]] = {}
_NO_REDUCTION, _MEAN = 0, 1
_NEAREST, _BICUBIC = 1, 2
_ZEROS = 0


def _corrects(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """The function takes torch's decomposition, then the op's arguments."""

    def register(function: Callable[..., Any]) -> None:
        for op in ops:
            composite = partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
            CORRECTIONS[op] = partial(function, decomposition_table.get(op, composite))

    return register


def _require(holds: Tensor, complaint: str) -> None:
    aten._assert_async.msg(holds.all(), complaint)


@_corrects(aten.index_add.default, aten.index_copy.default)
def _no_index_from_the_end(
    torchs: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, **keywords: Any
) -> Any:
    if x.ndim and source.ndim:
        others = [[size for axis, size in enumerate(y.shape) if axis != dim % x.ndim] for y in (x, source)]
        torch._check(sym_eq(*others), lambda: f"a source of {source.shape} does not fit {x.shape}")
    # Past the end, so that the check which `index_put` has anyway refuses it.
    return torchs(x, dim, torch.where(index < 0, x.shape[dim] if x.ndim else 1, index), source, **keywords)


@_corrects(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_from_the_end(torchs: Any, x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """It is decomposed to `index_copy`, but may count from the end."""
    return torchs(x, dim, torch.where(index < 0, index + (x.shape[dim] if x.ndim else 1), index), value)


@_corrects(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(torchs: Any, x: Tensor, indices: Tensor, sizes: Sequence[int], *rest: Any) -> Any:
    _require((indices >= 0) & (indices < math.prod(sizes)), "max_unpool: an index is out of range")
    return torchs(x, indices, sizes, *rest)


@_corrects(aten.binary_cross_entropy.default)
def _cross_entropy(torchs: Any, x: Tensor, target: Tensor, *rest: Any) -> Any:
    for name, each in ("input", x), ("target", target):
        _require((each >= 0) & (each <= 1), f"binary_cross_entropy: the {name} must lie between 0 and 1")
    return torchs(x, target, *rest)


@_corrects(aten.quantile.default, aten.nanquantile.default)
def _quantile(torchs: Any, x: Tensor, q: Tensor, *rest: Any, **keywords: Any) -> Any:
    _require((q >= 0) & (q <= 1), "quantile: q must lie between 0 and 1")
    return torchs(x, q, *rest, **keywords)


@_corrects(aten.grid_sampler_2d.default)
def _sample(torchs: Any, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """Padding is zero pixels. torch's has zero weights, which hide a NaN point and spread a NaN pixel."""
    if mode == _BICUBIC or padding != _ZEROS:
        return torchs(x, grid, mode, padding, align_corners)
    dtype = torch.promote_types(x.dtype, torch.float32)

    def neighbours(points: Tensor, size: int) -> list[tuple[Tensor, Tensor | int]]:
        middle = (size - 1) / 2
        places = (points + 1) * middle if align_corners else (points + 1) * (size / 2) - 0.5
        if mode == _NEAREST:
            return [(places.round(), 1)]
        first = places.floor()
        return [(first, 1 - (places - first)), (first + 1, places - first)]

    images, channels, height, width = x.shape
    image = torch.arange(images, device=x.device).view(-1, 1, 1, 1)
    channel = torch.arange(channels, device=x.device).view(-1, 1, 1)
    across, down = grid.to(dtype)[:, None].unbind(4)
    terms = []
    for row, row_weight in neighbours(down, height):
        for column, column_weight in neighbours(across, width):
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            place = (torch.where(is_inside, each, 0).long() for each in (row, column))
            pixels = aten._unsafe_index(x, [image, channel, *place]).to(dtype)
            terms.append(torch.where(is_inside, pixels, 0) * (row_weight * column_weight))
    return sum(terms[1:], terms[0]).to(x.dtype)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NO_REDUCTION:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@_corrects(aten.multi_margin_loss.default)
def _margin_loss(
    torchs: Any,
    x: Tensor,
    target: Tensor,
    p: Any = 1,
    margin: Any = 1,
    weight: Any = None,
    reduction: int = _MEAN,
) -> Tensor:
    """A single sample has no batch axis, and a margin that is NaN counts as met."""
    torchs(x, target, p, margin, weight, reduction)  # for its checks of the sizes
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    margins = margin - rows.gather(1, labels) + rows
    is_term = (margins > 0) & (torch.arange(rows.shape[1], device=x.device) != labels)
    terms = torch.where(is_term, margins, 0) ** p
    if weight is not None:
        terms = torch.where(is_term, terms * weight.reshape(-1)[labels], 0)
    losses = terms.mean(1)
    return _reduced(losses if target.ndim else losses.squeeze(0), reduction)


@_corrects(aten.multilabel_margin_loss_forward.default)
def _labels_margin_loss(torchs: Any, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The labels of a sample end at its first -1. torch's counts those after it as label 0."""
    _, is_label = torchs(x, target, reduction)
    rows, labels = torch.atleast_2d(x, target)
    _require((labels >= -1) & (labels < rows.shape[1]), "multilabel_margin_loss: a target is out of range")
    counts = (labels < 0).cumsum(1) == 0
    margins = 1 - rows.gather(1, labels * counts)[:, :, None] + rows[:, None]
    is_term = counts[:, :, None] & (is_label.view(rows.shape) == 0)[:, None] & (margins > 0)
    losses = torch.where(is_term, margins, 0).sum((1, 2)) / rows.shape[1]
    return _reduced(losses if x.ndim == 2 else losses.squeeze(0), reduction), is_label
