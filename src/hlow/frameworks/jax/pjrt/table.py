"""Loads the native slots, and fills the table that JAX calls through."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.backends.artifact import Artifact, as_blob
from hlow.compiler import cache
from hlow.errors import HlowError
from hlow.frameworks.jax.pjrt.abi import (
    ANSWER,
    API_SLOT_COUNT,
    ERROR_FUNCTIONS,
    LAYOUTS_EXTENSION,
    MAX_RANK,
    MEMORY_FUNCTIONS,
    SLOT_COUNT,
    SLOTS,
    VERSION,
    Code,
    State,
)
from hlow.target import cpu
from hlow.toolchain import native

STATE, NEW_BUFFER = "hlow_pjrt_state", "hlow_pjrt_new_buffer"
NO_DELETER = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0  # It does nothing.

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


def reply(values: Sequence[int], position: int = ANSWER) -> Words:
    return Words([position, len(values), *values])


@functools.cache
def row_major(rank: int) -> int:
    serialised = "{" + ",".join(map(str, reversed(range(rank)))) + "}"
    return forever(reply([*text(forever(serialised.encode())), 0, NO_DELETER])).address


def slot_symbol(slot: int | str) -> str:
    return f"hlow_pjrt_{slot}"


def _addresses(slots: Iterable[int | str]) -> list[int]:
    return [_library().address(slot_symbol(slot)) for slot in slots]


@functools.cache
def _error_functions() -> int:
    """It starts with its own size, that of the part of an error which is public, and no extensions."""
    return constant(8 * (3 + len(ERROR_FUNCTIONS)), 8, 0, *_addresses(ERROR_FUNCTIONS))


def new_memory() -> int:
    functions = constant(8 * (3 + len(MEMORY_FUNCTIONS)), 0, 8, *_addresses(MEMORY_FUNCTIONS))
    return constant(functions, 0)


def _error(code: Code, message: str) -> bytes:
    encoded = message.encode(errors="replace")
    return struct.pack("3q", _error_functions(), code, len(encoded)) + encoded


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
    from hlow.frameworks.jax.pjrt.slots import object_code

    return Artifact({}, [as_blob(object_code())])


@functools.cache
def _library() -> native.Library:
    code = cache.fetch(("pjrt", cpu.host().description()), b"", _build).blobs[0].tobytes()
    symbols = [*map(slot_symbol, [*range(SLOT_COUNT), *ERROR_FUNCTIONS, *MEMORY_FUNCTIONS]), NEW_BUFFER]
    return forever(native.Library(code, symbols, imports={STATE: _state.address}))


@functools.cache
def buffer_maker() -> Callable[[int, Any], int]:
    """Takes the address of a blank buffer and an array, and gives a handle."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(
        _library().address(NEW_BUFFER)
    )


def fill(replies: Replies, handlers: Mapping[str, Handler]) -> int:
    """The address of a PJRT_Api."""
    objects = {State.DESCRIBE_ERROR: _describe, State.COPY_ARRAY: np.array, State.ARRAY_TYPE: np.ndarray}
    for field, value in objects.items():
        _state.values[field] = id(forever(value))
    errors = {
        State.STOPPED_ERROR: (Code.INTERNAL, "Python is shutting down or out of resources"),
        State.DELETED_ERROR: (Code.INVALID_ARGUMENT, "a buffer has been deleted or donated"),
        State.COUNT_ERROR: (Code.INVALID_ARGUMENT, "the program takes another number of arguments"),
        State.CANCELLED_ERROR: (Code.CANCELLED, "interrupted"),
        State.RANK_ERROR: (Code.INVALID_ARGUMENT, f"an array may have at most {MAX_RANK} dimensions"),
    }
    for field, (code, message) in errors.items():
        _state.values[field], _ = text(forever(_error(code, f"hlow: {message}")))
    _state.values[State.MAIN_THREAD] = threading.main_thread().ident
    _state.values[State.LAYOUTS] = constant(*map(row_major, range(MAX_RANK + 1)))
    by_slot = {SLOTS[name]: handler for name, handler in handlers.items()}
    for slot in range(SLOT_COUNT):
        handler = by_slot.get(slot) or functools.partial(_unimplemented, slot)
        _state.values[len(State) + 2 * slot + 1] = id(forever(handler))
    for name, (position, values) in replies.items():
        _state.values[len(State) + 2 * SLOTS[name]] = forever(reply(values, position)).address

    # Every structure of PJRT starts with its size in bytes. Each of these also points to the next extension.
    version = [24, 0, VERSION[0] | VERSION[1] << 32]
    slots, layout_slots = _addresses(range(API_SLOT_COUNT)), _addresses(range(API_SLOT_COUNT, SLOT_COUNT))
    layouts = constant(8 * (3 + len(layout_slots)), LAYOUTS_EXTENSION, 0, *layout_slots)
    return constant(8 * (2 + len(version) + len(slots)), layouts, *version, *slots)
