"""hlow's own side of a call to a handler. A handler sees only the addresses of these."""

from __future__ import annotations

from enum import IntEnum

from hlow.kernel.ir import I8, I32, I64, POINTER
from hlow.kernel.structs import Field, Inline, Struct
from hlow.runtime.ffi import abi

ALIGNMENT = 64  # of XLA's buffers, which handlers may rely on


class Convention(IntEnum):
    """By the numbers of a custom call's API versions."""

    PLAIN = 1  # void f(result, operands)
    WITH_STATUS = 2  # void f(result, operands, status)
    WITH_TEXT = 3  # void f(result, operands, text, length, status)
    TYPED = 4  # error *f(frame)


class Failure(Struct):
    """An XLA_FFI_Error, in one block from `malloc`."""

    code = Field(I32)
    message = Inline(I8, 0)


class Lock(Struct):
    mutex = Inline(I64, 16)
    condition = Inline(I64, 16)

    def open(self) -> None:
        null = self.b.constant(0, POINTER)
        self.b.call_c("pthread_mutex_init", I32, self.mutex, null)
        self.b.call_c("pthread_cond_init", I32, self.condition, null)

    def acquire(self) -> None:
        self.b.call_c("pthread_mutex_lock", I32, self.mutex)

    def release(self) -> None:
        self.b.call_c("pthread_mutex_unlock", I32, self.mutex)

    def wait(self) -> None:
        self.b.call_c("pthread_cond_wait", I32, self.condition, self.mutex)

    def notify(self) -> None:
        self.b.call_c("pthread_cond_signal", I32, self.condition)


class Future(Lock):
    is_done = Field(I32)
    failure = Field(POINTER)


class Task(Struct):
    next = Field(POINTER)
    function = Field(POINTER)
    data = Field(POINTER)


class Shared(Lock):
    """One for the process. The lock is for the queue of tasks and the counts that follow it."""

    first = Field(POINTER)
    last = Field(POINTER)
    queued = Field(I64)
    workers = Field(I64)
    idle = Field(I64)
    runs = Inline(I64)  # how many have been given an id here


class Caller(Struct):
    """What the plug-in says of the run on this thread."""

    run_id = Field(I64)
    device_ordinal = Field(I32)
    replica_id = Field(I32)
    partition_id = Field(I32)
    replica_count = Field(I32)
    partition_count = Field(I32)


class State(Struct):
    """With no `object`, it also stands for a registered type."""

    type_id = Field(I64)  # zero if there is no state
    object = Field(POINTER)
    deleter = Field(POINTER)


class Passage(abi.Buffer):
    """How one operand or result gets to the handler. The handler's array is rows of `length` elements."""

    holder = Field(I64)  # the array whose memory it uses: itself, or for an aliased operand the result
    is_read = Field(I32)
    is_rearranged = Field(I32)  # The handler's order or packing is not hlow's.
    nbytes = Field(I64)  # of the handler's array
    bits = Field(I64)  # of one of its elements
    rows = Field(I64)
    length = Field(I64)
    stride = Field(I64)  # along a row, in elements of hlow's array
    row_axes = Field(POINTER)  # the other axes, minor to major, each as its size and its stride
    row_rank = Field(I64)


class Site(Struct):
    """A call site, which no run changes."""

    owner = Field(POINTER)  # the Python object, as for any custom call
    frame = Inline(I64, abi.CallFrame.SIZE // 8)
    handlers = Inline(POINTER, len(abi.Stage))
    convention = Field(I32)
    has_tuple_result = Field(I32)
    text = Field(POINTER)
    text_length = Field(I64)
    passages = Field(POINTER)  # the operands', then the results'
    operand_count = Field(I64)
    array_count = Field(I64)
    state = Inline(I64, State.SIZE // 8)  # from the instantiate stage
    types = Field(POINTER)
    type_count = Field(I64)
    no_options = Field(POINTER)  # an empty `abi.Attrs`
    threads = Field(I64)
    shared = Field(POINTER)
    caller_key = Field(I64)  # for `pthread_getspecific`


class Context(Struct):
    """One call."""

    site = Field(POINTER)
    run = Field(POINTER)  # a `RunRecord`, or null while instantiating
    caller = Field(POINTER)  # or null
    stage = Field(I32)
    states = Inline(I64, abi.Stage.EXECUTE * State.SIZE // 8)  # one for each earlier stage
