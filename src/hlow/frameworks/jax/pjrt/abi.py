"""What the plug-in needs to know of the PJRT C API, and the records that it hands out as handles."""

from __future__ import annotations

from enum import IntEnum

from hlow.frameworks.jax.pjrt.slot_names import SLOTS
from hlow.kernel.ir import I8, I64, POINTER
from hlow.kernel.structs import Field, Inline, Struct

SLOT_COUNT = len(SLOTS)
# Symbols
STATE = "hlow_pjrt_state"
NEW_BUFFER = "hlow_pjrt_new_buffer"
WHEN_READY = "hlow_pjrt_when_ready"
FINISH_EVENT = "hlow_pjrt_finish_event"
DROP_EVENT = "hlow_pjrt_drop_event"

# fmt: off
# PJRT_Buffer_Type, by hlow's names.
ELEMENT_TYPES = [
    "invalid", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64", "bf16",
    "c64", "c128", "f8e5m2", "f8e4m3fn", "f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz", "s4", "u4",
    "token", "s2", "u2", "f8e4m3", "f8e3m4", "f8e8m0fnu", "f4e2m1fn", "s1", "u1", "f6e2m3fn", "f6e3m2fn",
]
# fmt: on


def slot_symbol(slot: int | str) -> str:
    return f"hlow_pjrt_{slot}"


class ErrorCode(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class ErrorRecord(Struct):
    functions = Field(POINTER)  # a PJRT_Error_FunctionTable
    code = Field(I64)
    length = Field(I64)
    message = Inline(I8, 0)


class EventRecord(Struct):
    """It starts as zeros, but for its references."""

    references = Inline(I64)
    lock = Inline(I64)  # for the next two
    is_ready = Inline(I64)
    waiters = Field(POINTER)  # a list of `Waiter`
    error = Field(POINTER)  # null if it succeeded


class Waiter(Struct):
    callback = Field(POINTER)
    argument = Field(POINTER)
    next = Field(POINTER)


class Replying(Struct):
    """A client, a device, a memory or an executable, which has its own answers to some slots."""

    owner = Field(POINTER)  # the Python object that keeps all this alive
    replies = Field(POINTER)  # points to a `Reply`, or null, for each slot


class MemoryRecord(Replying):
    """In place of an owner it has a PJRT_Memory_FunctionTable."""

    user_data = Field(POINTER)  # a list of `UserData`, the newest first
    device = Field(POINTER)


class UserData(Struct):
    key = Field(POINTER)
    data = Field(POINTER)
    next = Field(POINTER)


ERROR_FUNCTIONS = ["error_destroy", "error_message", "error_code", "error_payloads"]
MEMORY_FUNCTIONS = ["memory_get_user_data", "memory_set_user_data"]
MAX_RANK = 64  # NumPy's

# A pin is a NumPy view or a running program, which keeps a buffer's array from being released or overwritten.
DELETED, PIN = 1, 2


class BufferRecord(Struct):
    array = Field(POINTER)  # a NumPy array or a back end's device array; null once released
    data = Field(POINTER)  # null unless the array is on the host
    uses = Inline(I64)  # DELETED or not, plus a PIN for each. One atomic word, since Python may have no GIL.
    filled = Field(POINTER)  # an event
    released = Field(POINTER)  # an event if the array's memory is borrowed, or else null
    memory = Field(POINTER)
    layout = Field(POINTER)
    element_type = Field(I64)
    nbytes = Field(I64)
    rank = Field(I64)
    dims = Inline(I64, 0)


class ExecutableRecord(Replying):
    start = Field(POINTER)  # a Python function like `Dispatcher.start`
    run = Field(POINTER)  # one from a tuple of arrays to another, or null if every call must use `start`
    device_count = Field(I64)  # in this process
    parameter_count = Field(I64)
    donated = Field(POINTER)  # points to the numbers of arguments
    donated_count = Field(I64)
    results = Field(POINTER)  # points to the address of a blank buffer for each device and result
    result_count = Field(I64)


class PluginState(Struct):
    """What native code shares with Python."""

    describe_error = Field(POINTER)  # a Python function from an exception to the bytes of an `ErrorRecord`
    spare = Field(POINTER)  # one from an array and the address of its event to a copy
    jobs = Field(POINTER)  # the dict of those that are unfinished
    end_of_call = Field(POINTER)  # `interrupts.END_OF_CALL`
    ready = Inline(I64, EventRecord.SIZE // 8)  # the event of whatever is done when its slot returns
    array_type = Field(POINTER)
    main_thread = Field(I64)
    stopped_error = Field(POINTER)
    deleted_error = Field(POINTER)
    count_error = Field(POINTER)
    rank_error = Field(POINTER)
    cancelled_error = Field(POINTER)
    discarded = Inline(POINTER)  # an atomic list of `Discarded`
    layouts = Inline(POINTER, MAX_RANK + 1)  # row-major. A layout is its `Reply` to Layout_Serialize.
    replies = Inline(POINTER, SLOT_COUNT)  # a `Reply`, or null
    handlers = Inline(POINTER, SLOT_COUNT)  # a Python function, for a slot with no reply


class Discarded(Struct):
    """A handle that one of JAX's own threads has dropped, for the next holder of the GIL to destroy."""

    destroy = Field(POINTER)
    handle = Field(POINTER)
    next = Field(POINTER)


class Reply(Struct):
    """A slot's unchanging output."""

    offset = Field(I64)  # in the slot's structure
    length = Field(I64)  # in words
    values = Inline(I64, 0)
