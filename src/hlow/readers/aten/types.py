"""torch's element types and strides in HLO's terms, and its tensors in NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from hlow.hlo import dtypes

Array = np.ndarray[Any, Any]

FROM_TORCH = {
    torch.bool: dtypes.PRED,
    torch.uint8: dtypes.U8,
    torch.int8: dtypes.S8,
    torch.int16: dtypes.S16,
    torch.int32: dtypes.S32,
    torch.int64: dtypes.S64,
    torch.float8_e4m3fn: dtypes.F8E4M3FN,
    torch.float8_e4m3fnuz: dtypes.F8E4M3FNUZ,
    torch.float8_e5m2: dtypes.F8E5M2,
    torch.float8_e5m2fnuz: dtypes.F8E5M2FNUZ,
    torch.bfloat16: dtypes.BF16,
    torch.float16: dtypes.F16,
    torch.float32: dtypes.F32,
    torch.float64: dtypes.F64,
    torch.complex64: dtypes.C64,
    torch.complex128: dtypes.C128,
}
TO_TORCH = {ours: theirs for theirs, ours in FROM_TORCH.items()}
# torch cannot give or take NumPy's arrays of these types, so they cross as integers.
_AS_INTEGERS = {
    theirs: dtypes.signed(ours.bits)
    for theirs, ours in FROM_TORCH.items()
    if ours.is_narrow_float and ours is not dtypes.F16
}
_OF_NUMPY = {FROM_TORCH[theirs].numpy: theirs for theirs in _AS_INTEGERS}


def to_array(tensor: torch.Tensor) -> Array:
    """Over the same memory, as with `to_tensor`."""
    if integers := _AS_INTEGERS.get(tensor.dtype):
        bits = tensor.detach().resolve_neg().view(TO_TORCH[integers])
        return bits.numpy().view(FROM_TORCH[tensor.dtype].numpy)
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if dtype := _OF_NUMPY.get(array.dtype):
        return torch.from_numpy(array.view(_AS_INTEGERS[dtype].numpy)).view(dtype)
    return torch.from_numpy(array)
