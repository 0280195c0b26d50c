"""Loads the native slots, and fills the table that JAX calls through."""

from __future__ import annotations

import ctypes
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.backends.artifact import Artifact, as_blob
from hlow.backends.cpu import native
from hlow.compiler import cache
from hlow.errors import HlowError
from hlow.frameworks.pjrt.abi import SLOT_COUNT, SLOTS, VERSION, Code, State
from hlow.target import cpu

STATE, NEW_BUFFER = "hlow_pjrt_state", "hlow_pjrt_new_buffer"

Handler = Callable[[int], None]  # gets the address of a slot's structure
Replies = Mapping[str, tuple[int, Sequence[int]]]  # by slot: the first word to write, and what to write

# Takes an address. Only the words that the structure has are ever touched.
words_at: Callable[[int], Any] = (ctypes.c_int64 * (1 << 20)).from_address


def object_at(record: int, field: int) -> Any:
    return ctypes.py_object.from_address(record + 8 * field).value


class Words:
    """Memory for JAX to read."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values = (ctypes.c_int64 * max(len(values), 1))(*values)
        self.address = ctypes.addressof(self.values)


def forever(value: Any) -> Any:
    """JAX calls the plug-in even while Python tears its modules down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def constant(*values: int) -> int:
    return forever(Words(values)).address


def text(value: bytes) -> tuple[int, int]:
    """A pointer and a length, valid for as long as `value` lives."""
    return ctypes.cast(ctypes.c_char_p(value), ctypes.c_void_p).value or 0, len(value)


def slot_symbol(slot: int) -> str:
    return f"hlow_pjrt_{slot}"


def _error(code: Code, message: str) -> bytes:
    return bytes([code]) + message.encode(errors="replace")


def _describe(failure: BaseException) -> bytes:
    if isinstance(failure, KeyboardInterrupt):
        return _error(Code.CANCELLED, "interrupted")
    if isinstance(failure, NotImplementedError):
        return _error(Code.UNIMPLEMENTED, f"hlow: {failure}")
    if isinstance(failure, MemoryError):
        return _error(Code.RESOURCE_EXHAUSTED, f"hlow: out of memory. {failure}")
    if isinstance(failure, HlowError) and failure.__cause__ is None:
        return _error(Code.INVALID_ARGUMENT, f"hlow: {failure}")
    # As from XLA, a callback's exception arrives as the text of its traceback, which Equinox relies on.
    cause = failure.__cause__ if isinstance(failure, HlowError) else None
    place = "a callback raised an exception" if cause else "internal error"
    return _error(Code.INTERNAL, f"hlow: {place}:\n{''.join(traceback.format_exception(cause or failure))}")


def _unimplemented(slot: int, args: int) -> None:
    raise NotImplementedError(f"the plug-in lacks this part of PJRT (slot {slot})")


_state = forever(Words([0] * (len(State) + 2 * SLOT_COUNT)))
READY_EVENT = _state.address


def _build() -> Artifact:
    from hlow.frameworks.pjrt.slots import object_code

    return Artifact({}, [as_blob(object_code())])


@functools.cache
def _library() -> native.Library:
    code = cache.fetch(("pjrt", cpu.host().description()), b"", _build).blobs[0].tobytes()
    symbols = [*map(slot_symbol, range(SLOT_COUNT)), NEW_BUFFER]
    return forever(native.Library(code, symbols, imports={STATE: _state.address}))


@functools.cache
def buffer_maker() -> Callable[[int, Any], int]:
    """Takes the address of a blank buffer and an array, and gives a handle."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(
        _library().address(NEW_BUFFER)
    )


def fill(replies: Replies, handlers: Mapping[str, Handler]) -> int:
    """The address of a PJRT_Api."""
    shared = {
        State.DESCRIBE_ERROR: _describe,
        State.COPY_ARRAY: np.array,
        State.ARRAY_TYPE: np.ndarray,
        State.INTERRUPT_TYPE: KeyboardInterrupt,
        State.STOPPED_ERROR: _error(Code.INTERNAL, "hlow: Python is shutting down or out of resources"),
        State.DELETED_ERROR: _error(Code.INVALID_ARGUMENT, "hlow: a buffer has been deleted or donated"),
        State.COUNT_ERROR: _error(
            Code.INVALID_ARGUMENT, "hlow: the program takes another number of arguments"
        ),
    }
    for field, value in shared.items():
        _state.values[field] = id(forever(value))
    by_slot = {SLOTS[name]: handler for name, handler in handlers.items()}
    for slot in range(SLOT_COUNT):
        handler = by_slot.get(slot) or functools.partial(_unimplemented, slot)
        _state.values[len(State) + 2 * slot + 1] = id(forever(handler))
    for name, (position, values) in replies.items():
        _state.values[len(State) + 2 * SLOTS[name]] = constant(position, len(values), *values)

    # Like every structure of PJRT, both start with their size in bytes and a null list of extensions.
    version = [24, 0, VERSION[0] | VERSION[1] << 32]
    slots = [_library().address(slot_symbol(slot)) for slot in range(SLOT_COUNT)]
    return constant(8 * (2 + len(version) + SLOT_COUNT), 0, *version, *slots)
