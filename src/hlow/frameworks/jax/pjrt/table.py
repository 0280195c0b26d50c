"""Loads the native slots, and fills the table that JAX calls through."""

from __future__ import annotations

import ctypes
import functools
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.backends.artifact import Artifact, as_blob
from hlow.compiler import cache
from hlow.errors import HlowError
from hlow.frameworks.jax.pjrt.abi import (
    ERROR_FUNCTIONS,
    MAX_RANK,
    MEMORY_FUNCTIONS,
    NEW_BUFFER,
    SLOT_COUNT,
    STATE,
    ErrorCode,
    ErrorRecord,
    MemoryRecord,
    PluginState,
    Reply,
    slot_symbol,
)
from hlow.frameworks.jax.pjrt.arguments import QueryArgs
from hlow.frameworks.jax.pjrt.slot_names import API_SLOTS, EXTENSION_SLOTS, SLOTS, VERSION
from hlow.kernel.structs import Field
from hlow.target import cpu
from hlow.toolchain import native

NO_DELETER = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value or 0  # It does nothing.

Handler = Callable[[int], None]  # gets the address of a slot's structure
Replies = Mapping[str, tuple[Field, Sequence[int]]]  # by slot: the first field to write, and the words

# Takes the address of an array. Only the words that it has are ever touched.
words_at: Callable[[int], Any] = (ctypes.c_int64 * (1 << 20)).from_address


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


def reply(values: Sequence[int], first: Field = QueryArgs.answer) -> Words:
    return Words([*Reply.words(offset=first.offset, length=len(values)), *values])


@functools.cache
def row_major(rank: int) -> int:
    serialised = "{" + ",".join(map(str, reversed(range(rank)))) + "}"
    return forever(reply([*text(forever(serialised.encode())), 0, NO_DELETER])).address


def _addresses(slots: Iterable[int | str]) -> list[int]:
    return [_library().address(slot_symbol(slot)) for slot in slots]


@functools.cache
def _error_functions() -> int:
    """It starts with its own size, that of the part of an error which is public, and no extensions."""
    return constant(8 * (3 + len(ERROR_FUNCTIONS)), 8, 0, *_addresses(ERROR_FUNCTIONS))


def new_memory() -> int:
    functions = constant(8 * (3 + len(MEMORY_FUNCTIONS)), 0, 8, *_addresses(MEMORY_FUNCTIONS))
    return constant(*MemoryRecord.words(functions=functions))


def _error(code: ErrorCode, message: str) -> bytes:
    encoded = message.encode(errors="replace")
    return bytes(ErrorRecord.ctype()(functions=_error_functions(), code=code, length=len(encoded))) + encoded


def _lasting_error(message: str, code: ErrorCode = ErrorCode.INVALID_ARGUMENT) -> int:
    return text(forever(_error(code, f"hlow: {message}")))[0]


def _describe(failure: BaseException) -> bytes:
    if isinstance(failure, KeyboardInterrupt):
        return _error(ErrorCode.CANCELLED, "interrupted")
    if isinstance(failure, NotImplementedError):
        return _error(ErrorCode.UNIMPLEMENTED, f"hlow: {failure}")
    if isinstance(failure, MemoryError):
        return _error(ErrorCode.RESOURCE_EXHAUSTED, f"hlow: out of memory. {failure}")
    if isinstance(failure, HlowError) and failure.__cause__ is None:
        return _error(ErrorCode.INVALID_ARGUMENT, f"hlow: {failure}")
    # As from XLA, a callback's exception arrives as the text of its traceback, which Equinox relies on.
    cause = failure.__cause__ if isinstance(failure, HlowError) else None
    place = "a callback raised an exception" if cause else "internal error"
    return _error(
        ErrorCode.INTERNAL, f"hlow: {place}:\n{''.join(traceback.format_exception(cause or failure))}"
    )


def _unimplemented(slot: str, args: int) -> None:
    raise NotImplementedError(f"the plug-in lacks PJRT_{slot}")


_state = forever(PluginState.ctype()())
READY_EVENT = ctypes.addressof(_state)


def _build() -> Artifact:
    from hlow.frameworks.jax.pjrt.slots import object_code

    return Artifact({}, [as_blob(object_code())])


@functools.cache
def _library() -> native.Library:
    code = cache.fetch(("pjrt", cpu.host().description()), b"", _build).blobs[0].tobytes()
    symbols = [*map(slot_symbol, [*range(SLOT_COUNT), *ERROR_FUNCTIONS, *MEMORY_FUNCTIONS]), NEW_BUFFER]
    return forever(native.Library(code, symbols, imports={STATE: ctypes.addressof(_state)}))


@functools.cache
def buffer_maker() -> Callable[[int, Any], int]:
    """Takes the address of a blank buffer and an array, and gives a handle."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(
        _library().address(NEW_BUFFER)
    )


def fill(replies: Replies, handlers: Mapping[str, Handler]) -> int:
    """The address of a PJRT_Api."""
    _state.describe_error = id(forever(_describe))
    _state.copy_array = id(forever(np.array))
    _state.array_type = id(np.ndarray)
    _state.main_thread = threading.main_thread().ident
    _state.stopped_error = _lasting_error("Python is shutting down or out of resources", ErrorCode.INTERNAL)
    _state.deleted_error = _lasting_error("a buffer has been deleted or donated")
    _state.count_error = _lasting_error("the program takes another number of arguments")
    _state.rank_error = _lasting_error(f"an array may have at most {MAX_RANK} dimensions")
    _state.cancelled_error = _lasting_error("interrupted", ErrorCode.CANCELLED)
    _state.layouts[:] = [row_major(rank) for rank in range(MAX_RANK + 1)]
    for name, slot in SLOTS.items():
        _state.handlers[slot] = id(forever(handlers.get(name) or functools.partial(_unimplemented, name)))
    for name, (first, values) in replies.items():
        _state.replies[SLOTS[name]] = forever(reply(values, first)).address

    # Every structure of PJRT starts with its size in bytes. Each of these also points to the next extension.
    version = [24, 0, VERSION[0] | VERSION[1] << 32]
    extension = 0
    for kind, names in EXTENSION_SLOTS.items():
        extension = constant(
            8 * (3 + len(names)), kind, extension, *_addresses(map(SLOTS.__getitem__, names))
        )
    slots = _addresses(range(len(API_SLOTS)))
    return constant(8 * (2 + len(version) + len(slots)), extension, *version, *slots)
