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
_LEAST_OVERLAP = 1e-11  # of istft's windows


def _corrects(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """The function takes torch's decomposition, then the op's arguments."""

    def register(function: Callable[..., Any]) -> None:
        for op in ops:
            key = torch._C.DispatchKey.CompositeImplicitAutograd
            composite = op.py_kernels.get(key, partial(op._op_dk, key))
            CORRECTIONS[op] = partial(function, decomposition_table.get(op, composite))

    return register


def require(holds: Tensor, complaint: str) -> None:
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
    require((indices >= 0) & (indices < math.prod(sizes)), "max_unpool: an index is out of range")
    return torchs(x, indices, sizes, *rest)


@_corrects(aten.binary_cross_entropy.default)
def _cross_entropy(torchs: Any, x: Tensor, target: Tensor, *rest: Any) -> Any:
    for name, each in ("input", x), ("target", target):
        require((each >= 0) & (each <= 1), f"binary_cross_entropy: the {name} must lie between 0 and 1")
    return torchs(x, target, *rest)


@_corrects(aten.quantile.default, aten.nanquantile.default)
def _quantile(torchs: Any, x: Tensor, q: Tensor, *rest: Any, **keywords: Any) -> Any:
    require((q >= 0) & (q <= 1), "quantile: q must lie between 0 and 1")
    return torchs(x, q, *rest, **keywords)


@_corrects(aten._linalg_check_errors.default)
def _factorised(torchs: Any, info: Tensor, name: str, *, is_matrix: bool) -> None:
    require(info == 0, f"{name}: a matrix is {'not positive-definite' if 'cholesky' in name else 'singular'}")


@_corrects(aten.istft.default)
def _inverse_stft(torchs: Any, x: Tensor, width: int, *options: Any, **keywords: Any) -> Tensor:
    """Every sample must lie under some window."""
    signal = torchs(x, width, *options, **keywords)
    given = dict(zip((each.name for each in aten.istft.default._schema.arguments[2:]), options)) | keywords
    hop, window, frames = given.get("hop_length") or width // 4, given.get("window"), x.shape[-1]
    if window is None:
        window = torch.ones(given.get("win_length") or width, device=x.device)
    margin = width - window.shape[0]
    squares = aten.constant_pad_nd(window * window, (margin // 2, margin - margin // 2))
    overlap = aten.unfold_backward(squares.expand(frames, width), [width + hop * (frames - 1)], 0, width, hop)
    start = width // 2 if given.get("center", True) else 0
    require(
        ~(overlap[start : start + signal.shape[-1]].abs() < _LEAST_OVERLAP), "istft: the windows leave a gap"
    )
    return signal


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
    require((labels >= -1) & (labels < rows.shape[1]), "multilabel_margin_loss: a target is out of range")
    counts = (labels < 0).cumsum(1) == 0
    margins = 1 - rows.gather(1, labels * counts)[:, :, None] + rows[:, None]
    is_term = counts[:, :, None] & (is_label.view(rows.shape) == 0)[:, None] & (margins > 0)
    losses = torch.where(is_term, margins, 0).sum((1, 2)) / rows.shape[1]
    return _reduced(losses if x.ndim == 2 else losses.squeeze(0), reduction), is_label
