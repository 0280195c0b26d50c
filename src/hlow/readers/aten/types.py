"""torch's element types and strides in HLO's terms, and its tensors in NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape

Array = np.ndarray[Any, Any]

FROM_TORCH = {
    torch.bool: dtypes.PRED,
    torch.uint8: dtypes.U8,
    torch.int8: dtypes.S8,
    torch.int16: dtypes.S16,
    torch.int32: dtypes.S32,
    torch.int64: dtypes.S64,
    torch.bfloat16: dtypes.BF16,
    torch.float16: dtypes.F16,
    torch.float32: dtypes.F32,
    torch.float64: dtypes.F64,
}
TO_TORCH = {ours: theirs for theirs, ours in FROM_TORCH.items()}


def shape_of(tensor: torch.Tensor) -> ArrayShape:
    return ArrayShape(FROM_TORCH[tensor.dtype], tuple(tensor.shape))


def memory_order(dims: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The axes from major to minor, or None if the elements have gaps or overlap."""
    if 0 in dims:
        return tuple(range(len(dims)))
    moving = sorted((axis for axis, size in enumerate(dims) if size > 1), key=lambda axis: -strides[axis])
    step = 1
    for axis in reversed(moving):
        if strides[axis] != step:
            return None
        step *= dims[axis]
    pending = iter(moving)
    return tuple(next(pending) if size > 1 else axis for axis, size in enumerate(dims))


def to_array(tensor: torch.Tensor) -> Array:
    """Over the same memory, as with `to_tensor`."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
