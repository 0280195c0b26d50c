"""Moves arrays between the host and buffers."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.frameworks.jax.pjrt.abi import ELEMENT_TYPES, BufferRecord
from hlow.frameworks.jax.pjrt.arguments import (
    CopyArgs,
    CreateViewArgs,
    FromHostArgs,
    MemoryLayout,
    ToHostArgs,
)
from hlow.frameworks.jax.pjrt.table import READY_EVENT, Handler, Words, buffer_maker, words_at
from hlow.hlo import dtypes

Array = np.ndarray[Any, Any]

_ZERO_COPY = 2  # the first PJRT_HostBufferSemantics that lets us keep the caller's memory
# XLA's rule. Programs that refill an array after `device_put` work only because most arrays fail it.
_BORROWED_ALIGNMENT = 64


@functools.lru_cache(maxsize=1024)
def blank(element_type: int, dims: tuple[int, ...], is_borrowed: bool = False) -> Words:
    nbytes = math.prod(dims) * _numpy_type(element_type).itemsize
    fields = BufferRecord.words(
        is_borrowed=is_borrowed, element_type=element_type, nbytes=nbytes, rank=len(dims)
    )
    return Words([*fields, *dims])


@functools.cache
def _numpy_type(element_type: int) -> np.dtype[Any]:
    name = ELEMENT_TYPES[element_type] if element_type < len(ELEMENT_TYPES) else f"number {element_type}"
    if name not in dtypes.BY_NAME:
        raise NotImplementedError(f"arrays of the element type {name} are not supported")
    return dtypes.BY_NAME[name].numpy


_AllMemory = ctypes.c_char * (1 << 62)


def _view(address: int, dtype: np.dtype[Any], dims: tuple[int, ...], strides: Any = None) -> Array:
    if not address:
        return np.zeros(dims, dtype)
    # Starting the memory at its first byte allows for negative strides.
    memory: Any = _AllMemory.from_address(1)
    return np.ndarray(dims, dtype, memory, address - 1, strides)


def _numbers(address: int, count: int) -> tuple[int, ...]:
    return tuple(words_at(address)[:count]) if count else ()


def _from_host(address: int) -> None:
    args = FromHostArgs.at(address)
    data, element_type = args.data, args.type
    dims = _numbers(args.dims, args.num_dims)
    strides = _numbers(args.byte_strides, args.num_byte_strides) or None
    array = _view(data, _numpy_type(element_type), dims, strides)
    may_borrow = args.host_buffer_semantics >= _ZERO_COPY and data % _BORROWED_ALIGNMENT == 0
    is_borrowed = may_borrow and array.flags.c_contiguous
    record = blank(element_type, dims, is_borrowed)
    args.buffer = buffer = buffer_maker()(record.address, array if is_borrowed else array.copy())
    args.done_with_host_buffer = buffer if is_borrowed else READY_EVENT


def _from_dlpack(address: int) -> None:
    args = CreateViewArgs.at(address)
    dims, rank = _numbers(args.dims, args.num_dims), args.num_dims
    order = _numbers(MemoryLayout.at(args.layout).minor_to_major, rank)[::-1] if args.layout else range(rank)
    stored = _view(args.device_buffer_ptr, _numpy_type(args.element_type), tuple(dims[n] for n in order))
    array = np.require(stored.transpose(np.argsort(order)) if rank else stored, requirements=["C", "A"])
    record = blank(args.element_type, dims, is_borrowed=True)
    args.buffer = buffer_maker()(record.address, array)
    buffer = BufferRecord.at(args.buffer)
    buffer.on_release = args.on_delete_callback
    buffer.on_release_argument = args.on_delete_callback_arg


def _contents(buffer: int) -> Array:
    """The array of a pinned buffer, on the host."""
    return np.asarray(ctypes.py_object.from_address(buffer + BufferRecord.array.offset).value)


def _to_host(address: int) -> None:
    args = ToHostArgs.at(address)
    array = _contents(args.handle)
    if not args.dst:
        args.dst_size = array.nbytes
    elif args.dst_size < array.nbytes:
        raise HlowError(f"{args.dst_size} bytes cannot hold an array of {array.nbytes}")
    else:
        _view(args.dst, array.dtype, array.shape)[...] = array
    args.event = READY_EVENT


def _copy(address: int) -> None:
    args = CopyArgs.at(address)
    array = _contents(args.handle)
    record = blank(BufferRecord.at(args.handle).element_type, array.shape)
    args.dst_buffer = buffer_maker()(record.address, array.copy())


HANDLERS: dict[str, Handler] = {
    "Client_BufferFromHostBuffer": _from_host,
    "Client_CreateViewOfDeviceBuffer": _from_dlpack,
    "Buffer_ToHostBuffer": _to_host,
    "Buffer_CopyToDevice": _copy,
    "Buffer_CopyToMemory": _copy,
}
