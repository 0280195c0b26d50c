"""Moves arrays between the host and buffers."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.frameworks.jax.pjrt.abi import ELEMENT_TYPES, HANDLE, Buffer
from hlow.frameworks.jax.pjrt.table import READY_EVENT, Handler, Words, buffer_maker, object_at, words_at
from hlow.hlo import dtypes

Array = np.ndarray[Any, Any]

_LOW_HALF = 0xFFFFFFFF  # An enum shares its word with padding.
_ZERO_COPY = 2  # the first PJRT_HostBufferSemantics that lets us keep the caller's memory
_MINOR_TO_MAJOR = 4  # the word of a PJRT_Buffer_MemoryLayout
# XLA's rule. Programs that refill an array after `device_put` work only because most arrays fail it.
_BORROWED_ALIGNMENT = 64


@functools.lru_cache(maxsize=1024)
def blank(element_type: int, dims: tuple[int, ...], is_borrowed: bool = False) -> Words:
    fields = {
        Buffer.IS_BORROWED: is_borrowed,
        Buffer.ELEMENT_TYPE: element_type,
        Buffer.NBYTES: math.prod(dims) * _numpy_type(element_type).itemsize,
        Buffer.RANK: len(dims),
    }
    return Words([*(fields.get(field, 0) for field in Buffer), *dims])


@functools.cache
def _numpy_type(element_type: int) -> np.dtype[Any]:
    name = ELEMENT_TYPES[element_type] if element_type < len(ELEMENT_TYPES) else f"number {element_type}"
    if name not in dtypes.BY_NAME:
        raise NotImplementedError(f"arrays of the element type {name} are not supported")
    return dtypes.BY_NAME[name].numpy


_Memory = ctypes.c_char * (1 << 62)


def _view(address: int, dtype: np.dtype[Any], dims: tuple[int, ...], strides: Any = None) -> Array:
    if not address:
        return np.zeros(dims, dtype)
    # Starting the memory at its first byte allows for negative strides.
    memory: Any = _Memory.from_address(1)
    return np.ndarray(dims, dtype, memory, address - 1, strides)


def _from_host(address: int) -> None:
    args = words_at(address)
    data, element_type, dims, rank, strides, stride_count, semantics = args[3:10]
    element_type, dims = element_type & _LOW_HALF, tuple(words_at(dims)[:rank]) if rank else ()
    strides = words_at(strides)[:stride_count] if stride_count else None
    array = _view(data, _numpy_type(element_type), dims, strides)
    may_borrow = semantics & _LOW_HALF >= _ZERO_COPY and data % _BORROWED_ALIGNMENT == 0
    is_borrowed = may_borrow and array.flags.c_contiguous
    record = blank(element_type, dims, is_borrowed)
    buffer = buffer_maker()(record.address, array if is_borrowed else array.copy())
    args[13:15] = buffer if is_borrowed else READY_EVENT, buffer  # the event of its release, and the result


def _from_dlpack(address: int) -> None:
    args = words_at(address)
    data, dims, rank, element_type, layout, _, on_release, argument = args[3:11]
    element_type, dims = element_type & _LOW_HALF, tuple(words_at(dims)[:rank]) if rank else ()
    order = words_at(words_at(layout)[_MINOR_TO_MAJOR])[:rank][::-1] if layout and rank else range(rank)
    stored = _view(data, _numpy_type(element_type), tuple(dims[n] for n in order))
    array = np.require(stored.transpose(np.argsort(order)) if rank else stored, requirements=["C", "A"])
    record = blank(element_type, dims, is_borrowed=True)
    args[12] = buffer = buffer_maker()(record.address, array)
    words_at(buffer)[Buffer.ON_RELEASE : Buffer.ON_RELEASE_ARGUMENT + 1] = on_release, argument


def _contents(buffer: int) -> tuple[Array, int]:
    """The array of a pinned buffer, on the host, and its element type."""
    return np.asarray(object_at(buffer, Buffer.ARRAY)), words_at(buffer)[Buffer.ELEMENT_TYPE]


def _to_host(address: int) -> None:
    args = words_at(address)
    array, _ = _contents(args[HANDLE])
    target, size = args[4:6]
    if not target:
        args[5] = array.nbytes
    elif size < array.nbytes:
        raise HlowError(f"{size} bytes cannot hold an array of {array.nbytes}")
    else:
        _view(target, array.dtype, array.shape)[...] = array
    args[6] = READY_EVENT


def _copy(address: int) -> None:
    args = words_at(address)
    array, element_type = _contents(args[HANDLE])
    record = blank(element_type, array.shape)
    args[4] = buffer_maker()(record.address, array.copy())


HANDLERS: dict[str, Handler] = {
    "Client_BufferFromHostBuffer": _from_host,
    "Client_CreateViewOfDeviceBuffer": _from_dlpack,
    "Buffer_ToHostBuffer": _to_host,
    "Buffer_CopyToDevice": _copy,
    "Buffer_CopyToMemory": _copy,
}
