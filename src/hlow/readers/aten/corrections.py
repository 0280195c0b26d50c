"""Decompositions to replace those of torch's that miss one of eager's errors, or give another value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import sym_eq

aten = torch.ops.aten

CORRECTIONS: dict[Any, Callable[..., Any]] = {}
_NO_REDUCTION, _MEAN = 0, 1
_BILINEAR = _ZEROS = 0


def _corrects(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """The function takes torch's decomposition, then the op's arguments."""

    def register(function: Callable[..., Any]) -> None:
        for op in ops:
            CORRECTIONS[op] = lambda *args, op=op, **keywords: function(
                decomposition_table[op], *args, **keywords
            )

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


@_corrects(aten.grid_sampler_2d.default)
def _sample(torchs: Any, x: Tensor, grid: Tensor, mode: int = 0, padding: int = 0, *rest: Any) -> Any:
    """A point that is not finite gives NaN, where torch's takes it to lie in the padding."""
    samples = torchs(x, grid, mode, padding, *rest)
    if (mode, padding) != (_BILINEAR, _ZEROS):
        return samples
    return torch.where(grid.isfinite().all(3)[:, None], samples, math.nan)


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
    """A single sample has no batch axis."""
    losses = torchs(x, target, p, margin, weight, _NO_REDUCTION)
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
