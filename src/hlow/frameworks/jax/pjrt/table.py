"""Loads the native slots, and fills the table that JAX calls through."""

from __future__ import annotations

import ctypes
import functools
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hlow.backends.artifact import Artifact, as_blob
from hlow.compiler import cache
from hlow.errors import HandlerError, HlowError, OutOfMemory
from hlow.frameworks.jax import interrupts
from hlow.frameworks.jax.pjrt.abi import (
    DROP_EVENT,
    ERROR_FUNCTIONS,
    FINISH_EVENT,
    MAX_RANK,
    MEMORY_FUNCTIONS,
    NEW_BUFFER,
    SLOT_COUNT,
    STATE,
    WHEN_READY,
    ErrorCode,
    ErrorRecord,
    EventRecord,
    PluginState,
    Reply,
    Replying,
    slot_symbol,
)
from hlow.frameworks.jax.pjrt.arguments import QueryArgs
from hlow.frameworks.jax.pjrt.slot_names import (
    API_SLOTS,
    EXTENSION_SLOTS,
    PROFILER_EXTENSION,
    PROFILER_SLOTS,
    SLOTS,
    VERSION,
)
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


def lasting_text(value: str) -> tuple[int, int]:
    return text(forever(value.encode()))


def reply(values: Sequence[int], first: Field = QueryArgs.answer) -> Words:
    return Words([*Reply.words(offset=first.offset, length=len(values)), *values])


class Replier:
    """The memory of an `abi.Replying`, and of its replies."""

    def __init__(self, kind: type[Replying] = Replying, **fields: int) -> None:
        self._table = (ctypes.c_int64 * SLOT_COUNT)()
        self._replies: list[Words] = []
        self.fields = kind.ctype()(replies=ctypes.addressof(self._table), **fields)
        self.address = ctypes.addressof(self.fields)

    def reply(self, answers: Mapping[str, Sequence[int]]) -> Self:
        for slot, values in answers.items():
            self._replies.append(words := reply(values))
            self._table[SLOTS[slot]] = words.address
        return self


def owner_of(handle: int) -> Any:
    return ctypes.py_object.from_address(handle + Replying.owner.offset).value


def _addresses(slots: Iterable[int | str]) -> list[int]:
    return [_library().address(slot_symbol(slot)) for slot in slots]


@functools.cache
def _error_functions() -> int:
    """It starts with its own size, that of the part of an error which is public, and no extensions."""
    return constant(8 * (3 + len(ERROR_FUNCTIONS)), 8, 0, *_addresses(ERROR_FUNCTIONS))


@functools.cache
def memory_functions() -> int:
    return constant(8 * (3 + len(MEMORY_FUNCTIONS)), 0, 8, *_addresses(MEMORY_FUNCTIONS))


def _error(code: int, message: str) -> bytes:
    encoded = message.encode(errors="replace")
    return bytes(ErrorRecord.ctype()(functions=_error_functions(), code=code, length=len(encoded))) + encoded


def _lasting_error(message: str, code: ErrorCode = ErrorCode.INVALID_ARGUMENT) -> int:
    return text(forever(_error(code, f"hlow: {message}")))[0]


class _EarlierFailure(Exception):
    """That of the program which was to make an argument. It holds the bytes of the `ErrorRecord`."""


def _describe(failure: BaseException) -> bytes:
    if isinstance(failure, _EarlierFailure):
        return failure.args[0]
    if isinstance(failure, OutOfMemory):
        return _error(ErrorCode.RESOURCE_EXHAUSTED, f"hlow: {failure}")
    if isinstance(failure, KeyboardInterrupt):
        return _error(ErrorCode.CANCELLED, "interrupted")
    if isinstance(failure, NotImplementedError):
        return _error(ErrorCode.UNIMPLEMENTED, f"hlow: {failure}")
    if isinstance(failure, MemoryError):
        return _error(ErrorCode.RESOURCE_EXHAUSTED, f"hlow: out of memory. {failure}")
    if isinstance(failure, HandlerError):
        return _error(failure.code, f"hlow: {failure}")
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
READY_EVENT = ctypes.addressof(_state) + PluginState.ready.offset
EventRecord.at(READY_EVENT).is_ready = True


def _build() -> Artifact:
    from hlow.frameworks.jax.pjrt.native.slots import object_code

    return Artifact({}, [as_blob(object_code())])


@functools.cache
def _library() -> native.Library:
    code = cache.fetch(("pjrt", cpu.host().description()), b"", _build).blobs[0].tobytes()
    symbols = [*map(slot_symbol, [*range(SLOT_COUNT), *ERROR_FUNCTIONS, *MEMORY_FUNCTIONS])]
    symbols += [NEW_BUFFER, WHEN_READY, FINISH_EVENT, DROP_EVENT]
    return forever(native.Library(code, symbols, imports={STATE: ctypes.addressof(_state)}))


@functools.cache
def buffer_maker() -> Callable[[int, Any, int], int]:
    """Takes the address of a blank buffer, an array and the event of its filling, and gives a handle."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(_library().address(NEW_BUFFER))


_calloc = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.PyDLL(None)))


@functools.cache
def _event_function(symbol: str, parameter_count: int, kind: Any = ctypes.PYFUNCTYPE) -> Callable[..., None]:
    return kind(None, *[ctypes.c_void_p] * parameter_count)(_library().address(symbol))


def new_event(references: int) -> int:
    EventRecord.at(event := _calloc(1, EventRecord.SIZE)).references = references
    return event


def when_ready(event: int, callback: int, argument: int) -> None:
    _event_function(WHEN_READY, 3)(event, callback, argument)


def finish_event(event: int, failure: BaseException | None) -> None:
    """It lets go of the GIL, since JAX's callbacks may take locks."""
    _event_function(FINISH_EVENT, 2, ctypes.CFUNCTYPE)(event, None if failure is None else _describe(failure))


def drop_event(event: int) -> None:
    _event_function(DROP_EVENT, 1)(event)


def error_of(event: int) -> Exception | None:
    """For an event that is ready."""
    if not (error := EventRecord.at(event).error):
        return None
    return _EarlierFailure(ctypes.string_at(error, ErrorRecord.SIZE + ErrorRecord.at(error).length))


def set_replies(replies: Replies) -> None:
    for name, (first, values) in replies.items():
        _state.replies[SLOTS[name]] = forever(reply(values, first)).address


def fill(
    replies: Replies, handlers: Mapping[str, Handler], spare: object, jobs: object, layouts: Sequence[int]
) -> int:
    """The address of a PJRT_Api."""
    _state.describe_error = id(forever(_describe))
    _state.spare, _state.jobs = id(forever(spare)), id(jobs)
    _state.end_of_call = id(forever(interrupts.END_OF_CALL))
    _state.array_type = id(np.ndarray)
    _state.main_thread = threading.main_thread().ident
    _state.stopped_error = _lasting_error("Python is shutting down or out of resources", ErrorCode.INTERNAL)
    _state.deleted_error = _lasting_error("a buffer has been deleted or donated")
    _state.count_error = _lasting_error("the program takes another number of devices or arguments")
    _state.rank_error = _lasting_error(f"an array may have at most {MAX_RANK} dimensions")
    _state.cancelled_error = _lasting_error("interrupted", ErrorCode.CANCELLED)
    _state.layouts[:] = layouts
    for name, slot in SLOTS.items():
        _state.handlers[slot] = id(forever(handlers.get(name) or functools.partial(_unimplemented, name)))
    set_replies(replies)

    # Every structure of PJRT starts with its size in bytes. Each of these also points to the next extension.
    version = [24, 0, VERSION[0] | VERSION[1] << 32]
    profiler = constant(8 * (2 + len(PROFILER_SLOTS)), 0, *_addresses(map(SLOTS.__getitem__, PROFILER_SLOTS)))
    extension = constant(8 * 5, PROFILER_EXTENSION, 0, profiler, 0)
    for kind, names in EXTENSION_SLOTS.items():
        extension = constant(
            8 * (3 + len(names)), kind, extension, *_addresses(map(SLOTS.__getitem__, names))
        )
    slots = _addresses(range(len(API_SLOTS)))
    return constant(8 * (2 + len(version) + len(slots)), extension, *version, *slots)
