"""Moves arrays between the host and buffers."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.frameworks.jax.pjrt import client, devices, jobs, layouts, table
from hlow.frameworks.jax.pjrt.abi import ELEMENT_TYPES, BufferRecord
from hlow.frameworks.jax.pjrt.arguments import (
    CopyToDeviceArgs,
    CopyToMemoryArgs,
    CreateViewArgs,
    FromHostArgs,
    MemoryLayout,
    ToHostArgs,
)
from hlow.frameworks.jax.pjrt.layouts import Layout
from hlow.frameworks.jax.pjrt.table import READY_EVENT, Handler, Words, buffer_maker, words_at
from hlow.hlo import dtypes

Array = np.ndarray[Any, Any]

_ZERO_COPY = 2  # the first PJRT_HostBufferSemantics that lets us keep the caller's memory
# XLA's rule. Programs that refill an array after `device_put` work only because most arrays fail it.
_BORROWED_ALIGNMENT = 64


@functools.lru_cache(maxsize=1024)
def blank(element_type: int, dims: tuple[int, ...], memory: int, layout: Layout | None = None) -> Words:
    fields = BufferRecord.words(
        memory=memory,
        layout=layouts.handle(layout or layouts.row_major(len(dims))),
        element_type=element_type,
        nbytes=math.prod(dims) * _numpy_type(element_type).itemsize,
        rank=len(dims),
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


def _layout_at(address: int, rank: int) -> Layout | None:
    """None for row-major."""
    if not address:
        return None
    given = MemoryLayout.at(address)
    if given.type or given.num_tiles:
        raise NotImplementedError("a layout may order an array's axes, but may not have tiles or strides")
    layout = _numbers(given.minor_to_major, rank)
    return None if layout == layouts.row_major(rank) else layout


def _view_in(layout: Layout | None, address: int, dtype: np.dtype[Any], dims: tuple[int, ...]) -> Array:
    if layout is None:
        return _view(address, dtype, dims)
    return layouts.as_seen(_view(address, dtype, layouts.stored_dims(dims, layout)), layout)


def _default_memory(device: int) -> int:
    return table.owner_of(device).default_memory


def _from_host(address: int) -> None:
    args = FromHostArgs.at(address)
    data, element_type = args.data, args.type
    dims = _numbers(args.dims, args.num_dims)
    strides = _numbers(args.byte_strides, args.num_byte_strides) or None
    layout = _layout_at(args.device_layout, len(dims)) if args.device_layout else None
    array = _view(data, _numpy_type(element_type), dims, strides)
    record = blank(element_type, dims, args.memory or _default_memory(args.device), layout)
    may_borrow = data % _BORROWED_ALIGNMENT == 0 and args.host_buffer_semantics >= _ZERO_COPY
    # A call must wait for a program that reads borrowed memory, and one for several processes cannot.
    if may_borrow and array.flags.c_contiguous and not layout and client.at(args.handle).is_alone:
        args.buffer = buffer_maker()(record.address, array, READY_EVENT)
        args.done_with_host_buffer = BufferRecord.at(args.buffer).released = table.new_event(references=2)
    else:
        copy = layouts.copy(array, layout) if layout else array.copy()
        args.buffer = buffer_maker()(record.address, copy, READY_EVENT)
        args.done_with_host_buffer = READY_EVENT


def _from_dlpack(address: int) -> None:
    args = CreateViewArgs.at(address)
    dims = _numbers(args.dims, args.num_dims)
    layout = _layout_at(args.layout, len(dims))
    array = _view_in(layout, args.device_buffer_ptr, _numpy_type(args.element_type), dims)
    if not array.flags.aligned:  # JAX then copies it, or by these words tells a caller who forbade that.
        raise HlowError(f"this buffer is not aligned to {array.dtype.alignment} bytes.")
    may_borrow = client.at(args.handle).is_alone
    array = np.require(array, requirements=["C"]) if may_borrow else array.copy()
    record = blank(args.element_type, dims, args.memory or _default_memory(args.device))
    args.buffer = buffer_maker()(record.address, array, READY_EVENT)
    BufferRecord.at(args.buffer).released = released = table.new_event(references=1)
    if args.on_delete_callback:
        table.when_ready(released, args.on_delete_callback, args.on_delete_callback_arg)


def _contents(buffer: int) -> Array:
    """The array of a pinned buffer, on the host."""
    return np.asarray(ctypes.py_object.from_address(buffer + BufferRecord.array.offset).value)


def _once_filled(buffer: int, action: Callable[[], None]) -> int:
    """Does what reads a buffer, now or as a job of its device. Gives a reference to the event of that."""
    record = BufferRecord.at(buffer)
    if record.filled not in jobs.UNFINISHED or jobs.is_device_thread() or jobs.is_exiting():
        jobs.wait_for([record.filled])
        action()
        return READY_EVENT

    def part(error: BaseException | None) -> None:
        if error:
            raise error
        action()

    job = jobs.Job({devices.of_memory(record.memory).place.device: part}, [record.filled])
    job.start()
    return job.event


def _to_host(address: int) -> None:
    args = ToHostArgs.at(address)
    array = _contents(args.handle)
    if not args.dst:
        args.dst_size, args.event = array.nbytes, READY_EVENT
    elif args.dst_size < array.nbytes:
        raise HlowError(f"{args.dst_size} bytes cannot hold an array of {array.nbytes}")
    else:
        target = _view_in(_layout_at(args.host_layout, array.ndim), args.dst, array.dtype, array.shape)
        args.event = _once_filled(args.handle, functools.partial(np.copyto, target, array))


def _copied(buffer: int, memory: int) -> int:
    """Like XLA's, it keeps the layout."""
    source, array = BufferRecord.at(buffer), _contents(buffer)
    layout = layouts.BY_HANDLE[source.layout]
    target = layouts.empty(
        array.shape, array.dtype, None if layout == layouts.row_major(array.ndim) else layout
    )
    event = _once_filled(buffer, functools.partial(np.copyto, target, array))
    copy = buffer_maker()(blank(source.element_type, array.shape, memory, layout).address, target, event)
    table.drop_event(event)
    return copy


def _copy_to_device(address: int) -> None:
    args = CopyToDeviceArgs.at(address)
    args.dst_buffer = _copied(args.handle, _default_memory(args.dst_device))


def _copy_to_memory(address: int) -> None:
    args = CopyToMemoryArgs.at(address)
    args.dst_buffer = _copied(args.handle, args.dst_memory)


def spare(array: Any, filled: int) -> Array:
    """A copy for a program to overwrite, in place of a donated array that is still in use."""
    jobs.wait_for([filled])
    return np.array(array)


HANDLERS: dict[str, Handler] = {
    "Client_BufferFromHostBuffer": _from_host,
    "Client_CreateViewOfDeviceBuffer": _from_dlpack,
    "Buffer_ToHostBuffer": _to_host,
    "Buffer_CopyToDevice": _copy_to_device,
    "Buffer_CopyToMemory": _copy_to_memory,
}
