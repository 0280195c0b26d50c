"""The native side of the plug-in: the slots that every call uses, and the way into Python for the rest.

A bare ctypes callback will not do. JAX drops buffers with an exception pending, and after Python has ended.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hlow.backends.cpu import native
from hlow.backends.cpu.runtime import python_entry
from hlow.frameworks.pjrt.abi import (
    ANSWER,
    HANDLE,
    SLOT_COUNT,
    SLOTS,
    Buffer,
    Code,
    Discarded,
    Loaded,
    Reply,
    State,
)
from hlow.frameworks.pjrt.table import NEW_BUFFER, STATE, slot_symbol
from hlow.kernel import llvm
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Type, Unit, Value
from hlow.target import cpu

# Words of PJRT_LoadedExecutable_Execute_Args, and of its options.
_OPTIONS, _ARGUMENT_LISTS, _ARGUMENT_COUNT, _OUTPUT_LISTS, _EVENTS = 3, 4, 6, 7, 8
_KEPT, _KEPT_COUNT = 7, 8


class _Code(Builder):
    """A function that speaks Python's C API."""

    def c(self, name: str, result: Type, *args: Value) -> Value:
        return self.call_pointer(self.address_of(name), result, *args)

    @property
    def null(self) -> Value:
        return self.cast("inttoptr", self.constant(0), POINTER)

    @property
    def state(self) -> Value:
        return self.address_of(STATE)

    @property
    def discarded(self) -> Value:
        return self.offset(self.state, State.DISCARDED, POINTER)

    def shared_error(self, which: State) -> Value:
        error = self.load(POINTER, self.state, which)
        self.c("Py_IncRef", VOID, error)
        return error

    def add_to(self, record: Value, field: int, amount: int) -> None:
        self.store(self.load(I64, record, field) + amount, record, field)

    def is_set(self, record: Value, field: int) -> Value:
        return self.load(I64, record, field).ne(0)

    @contextmanager
    def each(self, record: Value, items: int, count: int) -> Iterator[Value]:
        with self.loop(0, self.load(I64, record, count)) as n:
            yield self.load(I64, self.load(POINTER, record, items), n)


class _Slots:
    def __init__(self) -> None:
        self.unit = Unit(cpu.host())
        self.new_buffer, self.release = self._new_buffer(), self._release()
        self.take_error, self.enter = self._take_error(), self._enter()
        self.dispatch, self.discard = self._dispatch(), self._discard()

    def function(self, name: str, *parameters: Type, result: Type = POINTER) -> _Code:
        return _Code(self.unit, name, parameters, result)

    # Python

    def _enter(self) -> Function:
        """Runs body(x, y) under the GIL with no exception pending, unless Python has ended."""
        b = self.function("enter", POINTER, POINTER, POINTER, POINTER)
        body, x, y, if_ended = b.parameters
        with b.if_(b.c("Py_IsInitialized", I32).eq(0), unlikely=True):
            b.return_(if_ended)
        lock, pending = b.c("PyGILState_Ensure", I32), b.local(POINTER, 3)
        b.c("PyErr_Fetch", VOID, *(b.offset(pending, n, POINTER) for n in range(3)))
        with b.if_(b.atomic_load(POINTER, b.discarded).ne(0), unlikely=True):
            b.call(self._destroy_discarded())
        error = b.call_pointer(body, POINTER, x, y)
        b.c("PyErr_Restore", VOID, *(b.load(POINTER, pending, n) for n in range(3)))
        b.c("PyGILState_Release", VOID, lock)
        b.return_(error)
        return b.function

    def _discard(self) -> Function:
        """Puts a handle on the list of the discarded. It takes no lock, which a fork could leave held."""
        b = self.function("discard", POINTER, POINTER, result=VOID)
        destroy, handle = b.parameters
        entry = b.c("malloc", POINTER, b.constant(8 * len(Discarded)))
        b.store(destroy, entry, Discarded.DESTROY)
        b.store(handle, entry, Discarded.HANDLE)
        first, last = b.variable(entry), b.variable(entry)
        with b.forever():
            b.store(b.atomic("xchg", b.discarded, b.null), last.get(), Discarded.NEXT)
            first.set(b.atomic("xchg", b.discarded, first.get()))
            b.leave_if(first.get().eq(0))
            # What another thread listed between the two exchanges goes back in the same way.
            last.set(first.get())
            with b.forever():
                b.leave_if(~b.is_set(last.get(), Discarded.NEXT))
                last.set(b.load(POINTER, last.get(), Discarded.NEXT))
        return b.function

    def _destroy_discarded(self) -> Function:
        b = self.function("destroy_discarded", result=VOID)
        rest = b.variable(b.atomic("xchg", b.discarded, b.null))
        with b.forever():
            entry = rest.get()
            b.leave_if(entry.eq(0))
            destroy, handle, following = (b.load(POINTER, entry, field) for field in Discarded)
            b.c("free", VOID, entry)
            b.call_pointer(destroy, POINTER, b.null, handle)
            rest.set(following)
        return b.function

    def _take_error(self) -> Function:
        """Turns the pending exception into an error. Ctrl-C is raised again once JAX is back in Python."""
        b = self.function("take_error")
        raised = b.local(POINTER, 3)
        for name in ("PyErr_Fetch", "PyErr_NormalizeException"):
            b.c(name, VOID, *(b.offset(raised, n, POINTER) for n in range(3)))
        describe = b.load(POINTER, b.state, State.DESCRIBE_ERROR)
        error = b.c("PyObject_CallOneArg", POINTER, describe, b.load(POINTER, raised, 1))
        for n in range(3):
            b.c("Py_DecRef", VOID, b.load(POINTER, raised, n))
        with b.if_(error.eq(0)):
            b.c("PyErr_Clear", VOID)
            b.return_(b.shared_error(State.STOPPED_ERROR))
        with b.if_(b.load(I8, b.c("PyBytes_AsString", POINTER, error)).eq(Code.CANCELLED)):
            thread = b.c("PyThread_get_thread_ident", I64)
            b.c("PyThreadState_SetAsyncExc", I32, thread, b.load(POINTER, b.state, State.INTERRUPT_TYPE))
        b.return_(error)
        return b.function

    def _call_handler(self) -> Function:
        b = self.function("call_handler", POINTER, POINTER)
        args, handler = b.parameters
        address = b.c("PyLong_FromVoidPtr", POINTER, args)
        result = b.c("PyObject_CallOneArg", POINTER, handler, address)
        b.c("Py_DecRef", VOID, address)
        with b.if_(result.eq(0)):
            b.return_(b.call(self.take_error))
        b.c("Py_DecRef", VOID, result)
        b.return_(b.null)
        return b.function

    def _dispatch(self) -> Function:
        """Copies the slot's reply if it has one, or else calls its handler."""
        b = self.function("dispatch", POINTER, I64)
        args, slot = b.parameters
        reply, handler = (b.load(POINTER, b.state, 2 * slot + len(State) + n) for n in range(2))
        with b.if_(reply.eq(0)):
            stopped = b.load(POINTER, b.state, State.STOPPED_ERROR)
            b.return_(b.call(self.enter, b.address_of(self._call_handler()), args, handler, stopped))
        with b.loop(0, b.load(I64, reply, Reply.LENGTH)) as n:
            b.store(b.load(I64, reply, n + len(Reply)), args, b.load(I64, reply, Reply.POSITION) + n)
        b.return_(b.null)
        return b.function

    # Buffers

    def _new_buffer(self) -> Function:
        """A copy of a blank buffer that holds an array. It needs the GIL."""
        b = self.function(NEW_BUFFER, POINTER, POINTER)
        blank, array = b.parameters
        nbytes = 8 * (b.load(I64, blank, Buffer.RANK) + len(Buffer))
        buffer = b.c("malloc", POINTER, nbytes)
        b.copy(buffer, blank, nbytes)
        b.c("Py_IncRef", VOID, array)
        b.store(array, buffer, Buffer.ARRAY)
        b.store(
            python_entry.dense_data(b, array, b.load(I64, b.state, State.ARRAY_TYPE)), buffer, Buffer.DATA
        )
        b.return_(buffer)
        return b.function

    def _release(self) -> Function:
        """Lets go of a deleted buffer's array, unless it is pinned."""
        b = self.function("release", POINTER, result=VOID)
        (buffer,) = b.parameters
        array = b.load(POINTER, buffer, Buffer.ARRAY)
        with b.if_(b.is_set(buffer, Buffer.IS_DELETED) & ~b.is_set(buffer, Buffer.PINS) & array.ne(0)):
            b.store(b.null, buffer, Buffer.ARRAY)
            b.c("Py_DecRef", VOID, array)
            with b.if_(b.is_set(buffer, Buffer.ON_RELEASE)):
                argument = b.load(POINTER, buffer, Buffer.ON_RELEASE_ARGUMENT)
                b.call_pointer(b.load(POINTER, buffer, Buffer.ON_RELEASE), VOID, b.null, argument)
        return b.function

    def delete(self, b: _Code, args: Value, buffer: Value) -> None:
        b.store(b.constant(1), buffer, Buffer.IS_DELETED)
        b.call(self.release, buffer)

    def destroy(self, b: _Code, args: Value, buffer: Value) -> None:
        b.store(b.constant(0), buffer, Buffer.PINS)
        self.delete(b, args, buffer)
        b.c("free", VOID, buffer)

    def pin(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_(b.is_set(buffer, Buffer.IS_DELETED), unlikely=True):
            b.return_(b.shared_error(State.DELETED_ERROR))
        b.add_to(buffer, Buffer.PINS, 1)

    def unpin(self, b: _Code, args: Value, buffer: Value) -> None:
        b.add_to(buffer, Buffer.PINS, -1)
        b.call(self.release, buffer)

    # Executables

    def execute(self, b: _Code, args: Value, loaded: Value) -> None:
        count = b.load(I64, args, _ARGUMENT_COUNT)
        buffers = b.load(POINTER, b.load(POINTER, args, _ARGUMENT_LISTS))
        with b.if_(count.ne(b.load(I64, loaded, Loaded.PARAMETER_COUNT)), unlikely=True):
            b.return_(b.shared_error(State.COUNT_ERROR))
        with b.loop(0, count) as n, b.if_(b.is_set(b.load(POINTER, buffers, n), Buffer.IS_DELETED), True):
            b.return_(b.shared_error(State.DELETED_ERROR))

        arrays = b.c("PyTuple_New", POINTER, count)
        with b.loop(0, count) as n:
            buffer = b.load(POINTER, buffers, n)
            b.add_to(buffer, Buffer.PINS, 1)
            b.c("Py_IncRef", VOID, b.load(POINTER, buffer, Buffer.ARRAY))
            b.c("PyTuple_SetItem", I32, arrays, n, b.load(POINTER, buffer, Buffer.ARRAY))
        results = b.variable(b.null)
        with b.if_(self._donate(b, b.load(POINTER, args, _OPTIONS), loaded, buffers, arrays)):
            results.set(b.c("PyObject_CallOneArg", POINTER, b.load(POINTER, loaded, Loaded.RUN), arrays))
        error = b.variable(b.null)
        with b.if_(results.get().eq(0), unlikely=True):
            error.set(b.call(self.take_error))
        with b.else_():
            self._give_results(b, args, loaded, results.get())
        b.c("Py_DecRef", VOID, arrays)
        with b.loop(0, count) as n:
            self.unpin(b, args, b.load(POINTER, buffers, n))
        with b.if_(error.get().ne(0), unlikely=True):
            b.return_(error.get())

    def _donate(self, b: _Code, options: Value, loaded: Value, buffers: Value, arrays: Value) -> Value:
        """Deletes the donated buffers. One that is in use elsewhere lives on, and the program gets a copy."""
        succeeded = b.variable(1)
        with b.each(options, _KEPT, _KEPT_COUNT) as n:
            b.add_to(b.load(POINTER, buffers, n), Buffer.PINS, 1)
        with b.each(loaded, Loaded.DONATED, Loaded.DONATED_COUNT) as n:
            buffer = b.load(POINTER, buffers, n)
            is_shared = b.load(I64, buffer, Buffer.PINS).ne(1)
            b.store(b.resize(~is_shared, I64, False), buffer, Buffer.IS_DELETED)
            with b.if_(is_shared | b.is_set(buffer, Buffer.IS_BORROWED), unlikely=True):
                function = b.load(POINTER, b.state, State.COPY_ARRAY)
                copy = b.c("PyObject_CallOneArg", POINTER, function, b.load(POINTER, buffer, Buffer.ARRAY))
                b.c("PyTuple_SetItem", I32, arrays, n, copy)
                succeeded.set(b.resize(copy.ne(0), I64, False))
            b.leave_if(succeeded.get().eq(0))
        with b.each(options, _KEPT, _KEPT_COUNT) as n:
            b.add_to(b.load(POINTER, buffers, n), Buffer.PINS, -1)
        return succeeded.get().ne(0)

    def _give_results(self, b: _Code, args: Value, loaded: Value, results: Value) -> None:
        outputs = b.load(POINTER, b.load(POINTER, args, _OUTPUT_LISTS))
        with b.loop(0, b.load(I64, loaded, Loaded.RESULT_COUNT)) as n:
            blank = b.load(POINTER, b.load(POINTER, loaded, Loaded.RESULTS), n)
            b.store(b.call(self.new_buffer, blank, b.c("PyTuple_GetItem", POINTER, results, n)), outputs, n)
        b.c("Py_DecRef", VOID, results)
        with b.if_(b.is_set(args, _EVENTS)):
            b.store(b.state, b.load(POINTER, args, _EVENTS))

    # The table

    def slot(self, name: str, write: _Writer) -> Function:
        b = self.function(name, POINTER)
        write(b, b.parameters[0], b.load(POINTER, b.parameters[0], HANDLE))
        b.return_(b.null)
        return b.function

    def _body(self, write: _Writer) -> Function:
        b = self.function("body", POINTER, POINTER)
        write(b, *b.parameters)
        b.return_(b.null)
        return b.function

    def destructor(self, write: _Writer) -> _Writer:
        """JAX's own threads must not wait for the GIL: Python ends a thread that does so during
        shutdown, and JAX then waits for that thread for ever."""

        def enter(b: _Code, args: Value, handle: Value) -> None:
            body = b.address_of(self._body(write))
            with b.if_(b.c("PyGILState_GetThisThreadState", POINTER).eq(0), unlikely=True):
                b.call(self.discard, body, handle)
            with b.else_():
                b.call(self.enter, body, args, handle, b.null)

        return enter

    def locked(self, write: _Writer, must_run: bool = False) -> _Writer:
        """Once Python has ended, the slot fails if it must run, and otherwise does nothing."""

        def enter(b: _Code, args: Value, handle: Value) -> None:
            if_ended = b.load(POINTER, b.state, State.STOPPED_ERROR) if must_run else b.null
            error = b.call(self.enter, b.address_of(self._body(write)), args, handle, if_ended)
            with b.if_(error.ne(0), unlikely=True):
                b.return_(error)

        return enter

    def all(self) -> list[Function]:
        writers: dict[str, _Writer] = {
            "Error_Destroy": self.destructor(lambda b, args, error: b.c("Py_DecRef", VOID, error)),
            "Error_Message": _error_message,
            "Error_GetCode": _error_code,
            "Event_OnReady": _on_ready,
            "LoadedExecutable_Destroy": self.destructor(_destroy_executable),
            "LoadedExecutable_GetExecutable": lambda b, args, loaded: b.store(loaded, args, ANSWER),
            "LoadedExecutable_Execute": self.locked(self.execute, must_run=True),
            "Executable_NumOutputs": _field(Loaded.RESULT_COUNT),
            "Buffer_Destroy": self.destructor(self.destroy),
            "Buffer_Delete": self.locked(self.delete),
            "Buffer_IncreaseExternalReferenceCount": self.locked(self.pin),
            "Buffer_DecreaseExternalReferenceCount": self.locked(self.unpin),
            "Buffer_ElementType": _field(Buffer.ELEMENT_TYPE),
            "Buffer_OnDeviceSizeInBytes": _field(Buffer.NBYTES),
            "Buffer_IsDeleted": _field(Buffer.IS_DELETED),
            "Buffer_UnsafePointer": _field(Buffer.DATA),
            "Buffer_OpaqueDeviceMemoryDataPointer": _field(Buffer.DATA),
            "Buffer_IsOnCpu": _is_on_cpu,
            "Buffer_Dimensions": _dimensions,
            "Buffer_UnpaddedDimensions": _dimensions,
        }
        written = {SLOTS[name]: self.slot(slot_symbol(SLOTS[name]), write) for name, write in writers.items()}
        functions = [written.get(n) or self._dispatched(n) for n in range(SLOT_COUNT)]
        for n, function in enumerate(functions):
            function.name = slot_symbol(n)
        self.new_buffer.name = NEW_BUFFER
        return [*functions, self.new_buffer]

    def _dispatched(self, slot: int) -> Function:
        b = self.function(slot_symbol(slot), POINTER)
        b.return_(b.call(self.dispatch, b.parameters[0], slot))
        return b.function


_Writer = Callable[[_Code, Value, Value], object]  # gets a slot's structure, and the handle in it


def _field(field: int) -> _Writer:
    return lambda b, args, record: b.store(b.load(I64, record, field), args, ANSWER)


def _is_on_cpu(b: _Code, args: Value, buffer: Value) -> None:
    b.store(b.resize(b.is_set(buffer, Buffer.DATA), I64, False), args, ANSWER)


def _dimensions(b: _Code, args: Value, buffer: Value) -> None:
    b.store(b.offset(buffer, len(Buffer), I64), args, ANSWER)
    b.store(b.load(I64, buffer, Buffer.RANK), args, ANSWER + 1)


def _destroy_executable(b: _Code, args: Value, loaded: Value) -> None:
    b.c("Py_DecRef", VOID, b.load(POINTER, loaded, Loaded.OWNER))


def _error_message(b: _Code, args: Value, error: Value) -> None:
    b.store(b.offset(b.c("PyBytes_AsString", POINTER, error), 1), args, ANSWER)
    b.store(b.c("PyBytes_Size", I64, error) - 1, args, ANSWER + 1)


def _error_code(b: _Code, args: Value, error: Value) -> None:
    b.store(b.resize(b.load(I8, b.c("PyBytes_AsString", POINTER, error)), I64, False), args, ANSWER)


def _on_ready(b: _Code, args: Value, event: Value) -> None:
    """Programs run to their end in `Execute`, so the state stands for every event but a buffer's release."""
    callback, argument = b.load(POINTER, args, ANSWER), b.load(POINTER, args, ANSWER + 1)
    with b.if_(event.eq(b.state)):
        b.call_pointer(callback, VOID, b.null, argument)
    with b.else_():
        b.store(argument, event, Buffer.ON_RELEASE_ARGUMENT)
        b.store(callback, event, Buffer.ON_RELEASE)


def object_code() -> bytes:
    slots = _Slots()
    return native.to_object(llvm.render(slots.all(), slots.unit.machine), slots.unit.machine)
