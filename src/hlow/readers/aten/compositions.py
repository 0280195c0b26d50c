"""Rarer ops that torch has no usable decomposition for, written with commoner ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from hlow.readers.aten.corrections import require
from hlow.readers.aten.scales import require_of_floats

aten = torch.ops.aten

COMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_UNBLOCKED = {ScalingType.TensorWise.value, ScalingType.RowWise.value}


def _composes(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda function: COMPOSITIONS.update(dict.fromkeys(ops, function))


@_composes(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_gradient(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where((x >= -limit) & (x <= limit), 0, gradient)


@_composes(aten.scatter_reduce.two)
def _scattered_mean(
    x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, include_self: bool = True
) -> Any:
    if kind != "mean":
        return NotImplemented
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    counts = torch.full_like(x, int(include_self), dtype=torch.int64)
    counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64)).clamp(min=1)
    return (total / counts if x.is_floating_point() or x.is_complex() else total // counts).to(x.dtype)


@_composes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    torch._check(reduce in ("add", "multiply"), lambda: "scatter can only add or multiply")
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@_composes(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, **options: Any) -> Tensor:
    torch._check(kind != "sum", lambda: "index_reduce takes prod, mean, amax or amin")
    for axis, (ours, theirs) in enumerate(zip(x.shape, source.shape)):
        wanted = index.numel() if axis == dim % x.ndim else ours
        torch._check(theirs == wanted, lambda: f"a source of {source.shape} does not fit {x.shape}")
    along = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return x.scatter_reduce(dim, index.long().reshape(along).expand(source.shape), source, kind, **options)


@_composes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    torch._check(index.dtype is torch.int64, lambda: f"put needs indices of int64, not {index.dtype}")
    torch._check(index.numel() == source.numel(), lambda: "put needs as many indices as values")
    flat = aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.view(x.shape)


@_composes(aten.masked_scatter_backward.default)
def _picked_in_order(gradient: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    gradient, mask = (each.reshape(-1) for each in torch.broadcast_tensors(gradient, mask))
    return _packed(gradient, mask, math.prod(sizes), 0).view(sizes)


def _packed(values: Tensor, mask: Tensor, count: int, fill: int) -> Tensor:
    """The first `count` values that the mask picks. All others go to a spare place."""
    places = torch.where(mask, (mask.cumsum(0) - 1).clamp(max=count), count)
    return aten.index_put(values.new_full([count + 1], fill), [places], values)[:count]


@_composes(aten.nonzero_static.default)
def _first_nonzeros(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    torch._check(size >= 0, lambda: "nonzero_static needs a size that is not negative")
    if not x.ndim:
        return x.new_empty([size, 0], dtype=torch.int64)
    places = _packed(torch.arange(x.numel(), device=x.device), x.reshape(-1) != 0, size, -1)
    steps = [torch.sym_max(math.prod(x.shape[axis:]), 1) for axis in range(x.ndim + 1)]
    columns = [places % outer // inner for outer, inner in zip(steps, steps[1:])]
    return torch.where(places[:, None] < 0, fill_value, torch.stack(columns, 1))


@_composes(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    torch._check(bins > 0 and low <= high, lambda: "histc needs some bins, and min <= max")
    x = x.reshape(-1)
    first, last = x.aminmax() if low == high and x.numel() else (x.new_full([], low), x.new_full([], high))
    first, last = (torch.where(first == last, edge + step, edge) for edge, step in ((first, -1), (last, 1)))
    require(first.isfinite() & last.isfinite(), "histc: the range is not finite")
    places = ((x - first) * bins / (last - first)).long().clamp(0, bins - 1)
    counts = aten.index_put(places.new_zeros(bins), [places], ((x >= first) & (x <= last)).long(), True)
    return counts.to(x.dtype)


@_composes(aten._trilinear.default)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *options: Any) -> Tensor:
    """What `F.bilinear` and its gradients call. Each operand lacks the axes that its list names."""
    rank = a.ndim + len(options[0])
    *present, kept = (sorted(set(range(rank)) - {axis % rank for axis in axes}) for axes in options[:4])
    operands = list(zip((a, b, c), present))

    def after(pair: Sequence[int]) -> list[int]:
        """The axes of two operands' product."""
        (third,) = (axes for number, axes in enumerate(present) if number not in pair)
        return sorted({axis for number in pair for axis in present[number]} & {*third, *kept})

    pair = min(((0, 1), (1, 2), (0, 2)), key=lambda pair: len(after(pair)))
    partial = torch.einsum(*operands[pair[0]], *operands[pair[1]], after(pair))
    return torch.einsum(partial, after(pair), *operands[3 - sum(pair)], kept)


@_composes(aten.addbmm.default)
def _sum_of_products(bias: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    torch._check(x.shape[0] == y.shape[0], lambda: f"batches of {x.shape} and {y.shape} do not match")
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors)


def _scaled(x: Tensor, y: Tensor, x_scale: Tensor, y_scale: Tensor, bias: Tensor | None) -> Tensor:
    """The product of 8-bit floats, with one scale for each matrix, or for each row of x and column of y."""
    for scale, each in (x_scale, (x.shape[0], 1)), (y_scale, (1, y.shape[1])):
        fits = scale.numel() == 1 or scale.shape == each
        torch._check(fits, lambda found=scale.shape, each=each: f"scales must be one or {each}, not {found}")
        require_of_floats(scale)
    product = x.float() @ y.float() * (x_scale.reshape(-1, 1) * y_scale.reshape(1, -1))
    return product if bias is None else product + bias


@_composes(aten._scaled_mm.default)
def _scaled_product(x: Tensor, y: Tensor, x_scale: Tensor, y_scale: Tensor, *rest: Any, **named: Any) -> Any:
    given = dict(zip(("bias", "scale_result", "out_dtype"), rest)) | named
    product, dtype = _scaled(x, y, x_scale, y_scale, given.get("bias")), given.get("out_dtype")
    # Eager scales the result only if the call names an 8-bit type for it.
    if dtype and dtype.itemsize == 1 and given.get("scale_result") is not None:
        require_of_floats(given["scale_result"])
        product = product / given["scale_result"].reshape(())
    return product.to(dtype or x.dtype)


@_composes(aten._scaled_mm_v2.default)
def _scaled_product_by_recipe(x: Tensor, y: Tensor, *rest: Any, **named: Any) -> Any:
    x_scales, x_recipes, _, y_scales, y_recipes, _, bias, dtype = rest[:8]
    axes = rest[8] if rest[8:] else named.get("contraction_dim")
    if axes or len(x_scales) != 1 or len(y_scales) != 1 or not _UNBLOCKED.issuperset(x_recipes + y_recipes):
        return NotImplemented
    return _scaled(x, y, x_scales[0], y_scales[0], bias).to(dtype or x.dtype)


@_composes(*(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)))
def _replication_gradient(gradient: Tensor, x: Tensor, amounts: Sequence[int]) -> Tensor:
    for axis, before in zip(reversed(range(x.ndim)), amounts[::2]):
        places = (torch.arange(gradient.shape[axis], device=x.device) - before).clamp(0, x.shape[axis] - 1)
        zeros = gradient.new_zeros([*gradient.shape[:axis], *x.shape[axis:]])
        gradient = aten.index_put(zeros, [*[None] * axis, places], gradient, True)
    return gradient


@_composes(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    wide, scale = x.to(torch.promote_types(x.dtype, torch.float32)), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


@_composes(aten.unbind_copy.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.clone(memory_format=torch.contiguous_format) for part in x.unbind(dim)]


@_composes(aten._efficientzerotensor.default)
def _zeros(size: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)
