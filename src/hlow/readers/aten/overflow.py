"""Refuses a scalar that its type cannot hold, as eager does in `half.masked_fill(mask, -1e9)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from hlow.readers.aten.types import FROM_TORCH

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]
_LARGEST_INTEGER = torch.iinfo(torch.int64).max

# The arguments that eager converts with a check. It lets others wrap, such as that of `x + 300`.
_CHECKED = {
    aten.full.default: "fill_value",
    aten.full_like.default: "fill_value",
    aten.fill.Scalar: "value",
    aten.scalar_tensor.default: "s",
    aten.masked_fill.Scalar: "value",
    aten.index_fill.int_Scalar: "value",
    aten.scatter.value: "value",
    aten.constant_pad_nd.default: "value",
    aten.threshold.default: "value",
    aten.clamp.default: "min max",
    aten.add.Tensor: "alpha",
    aten.sub.Tensor: "alpha",
}


def _overflows(value: Any, dtype: torch.dtype | None) -> bool:
    if dtype is None or dtype not in FROM_TORCH or dtype is torch.bool:
        return False
    if isinstance(value, torch.SymInt):
        return _integer_argument_overflows(value, dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return math.isfinite(value) and abs(value) > torch.finfo(dtype).max
    lowest, highest = _limits(dtype)
    return not lowest <= value <= (float(highest) if isinstance(value, float) else highest)


def _integer_argument_overflows(value: torch.SymInt, dtype: torch.dtype) -> bool:
    """Asking makes it a guard, so torch traces again when the answer changes."""
    lowest, highest = _limits(dtype)
    return highest < _LARGEST_INTEGER and (guard_or_false(value < lowest) or guard_or_false(value > highest))


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    if dtype.is_floating_point or dtype.is_complex:
        return int(torch.finfo(dtype).min), int(torch.finfo(dtype).max)
    limits = torch.iinfo(dtype)
    lowest = limits.min if dtype.is_signed else -limits.max  # An unsigned type lets negative numbers wrap.
    return lowest, limits.max


def _type_of_result(given: dict[str, Any]) -> torch.dtype | None:
    if given.get("dtype") or not isinstance(given.get("self"), torch.Tensor):
        return given.get("dtype")
    promoting = [given[name] for name in ("other", "min", "max") if given.get(name) is not None]
    types = [torch.result_type(given["self"], other) for other in promoting]
    return next((each for each in types if each != given["self"].dtype), given["self"].dtype)


def _is_exempt(op: Any, given: dict[str, Any], dtype: torch.dtype) -> bool:
    """Eager converts nothing where it pads nothing, and fills a single narrow float without its check."""
    if op is aten.constant_pad_nd.default:
        return all(amount <= 0 for amount in given["pad"])
    if op is aten.scalar_tensor.default:
        return dtype.is_floating_point  # Decompositions make these where eager has no check.
    if op not in (aten.full.default, aten.full_like.default, aten.fill.Scalar):
        return False
    count = math.prod(given["size"]) if "size" in given else given["self"].numel()
    return dtype in (torch.float16, torch.bfloat16) and statically_known_true(count == 1)


def _checked(op: Any, decomposition: Callable[..., Any] | None, *arguments: Any, **keywords: Any) -> Any:
    given = dict(zip((each.name for each in op._schema.arguments), arguments)) | keywords
    values = [x for x in map(given.get, _CHECKED[op].split()) if isinstance(x, int | float | torch.SymInt)]
    for value in values:
        dtype = _type_of_result(given)
        if _overflows(value, dtype) and not _is_exempt(op, given, dtype):
            raise RuntimeError(f"{op.name()}: {value} cannot be converted to {dtype} without overflow")
    return decomposition(*arguments, **keywords) if decomposition else NotImplemented


def refusing_overflow(table: Table) -> Table:
    return table | {op: partial(_checked, op, table.get(op)) for op in _CHECKED}
