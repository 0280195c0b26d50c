"""How a weight of 2 or 4 bits lies in memory and in files: several elements to a byte.

Each run of 16 bytes holds the next 32 or 64 elements. Field `f` of byte `j`, counted from the low bits, is
element `16 * f + j` of the run. So one shift of a run's bytes gives 16 neighbours, with no shuffle. Zeros
fill the last run. `passes/unpacking.py` reads this from a program.
"""

from __future__ import annotations

import numpy as np

from hlow.hlo.dtypes import DType
from hlow.hlo.orders import Array

RUN_BYTES = 16


def is_sub_byte(dtype: DType) -> bool:
    """Whether a weight's elements share bytes. Those of `pred` and of the 6-bit floats do not."""
    return dtype.bits in (2, 4)


def per_byte(dtype: DType) -> int:
    return 8 // dtype.bits


def stored_bytes(dtype: DType, size: int) -> int:
    if not is_sub_byte(dtype):
        return size * dtype.itemsize
    return -(-size // (RUN_BYTES * per_byte(dtype))) * RUN_BYTES


def encode(elements: Array, dtype: DType, out: Array) -> None:
    """Fills the bytes `out` with the elements, in row-major order."""
    codes = np.zeros((out.size // RUN_BYTES, per_byte(dtype), RUN_BYTES), np.uint8)
    # A view of other bytes, such as an int8's, may have high bits that are no part of the value.
    real = codes.reshape(-1)[: elements.size].reshape(elements.shape)
    np.bitwise_and(elements.view(np.uint8), _mask(dtype), out=real)
    codes <<= _shifts(dtype)
    np.bitwise_or.reduce(codes, axis=1, out=out.reshape(-1, RUN_BYTES))


def decode(data: Array, dtype: DType, size: int) -> Array:
    """The flat elements, one to a byte as NumPy has them."""
    codes = data.reshape(-1, 1, RUN_BYTES) >> _shifts(dtype)
    codes &= _mask(dtype)
    elements: Array = codes.reshape(-1)[:size].view(dtype.numpy)
    return elements


def _shifts(dtype: DType) -> Array:
    return np.arange(0, 8, dtype.bits, dtype=np.uint8)[:, None]


def _mask(dtype: DType) -> np.uint8:
    return np.uint8((1 << dtype.bits) - 1)
