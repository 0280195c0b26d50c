"""The native side of the plug-in: the slots that every call uses, and the way into Python for the rest.

A bare ctypes callback will not do. JAX drops buffers with an exception pending, and after Python has ended.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hlow.frameworks.jax.pjrt import records
from hlow.frameworks.jax.pjrt.abi import (
    ANSWER,
    DELETED,
    HANDLE,
    MAX_RANK,
    PIN,
    PROGRAM_SLOTS,
    SLOT_COUNT,
    SLOTS,
    Buffer,
    Discarded,
    Error,
    Loaded,
    Reply,
    State,
)
from hlow.frameworks.jax.pjrt.table import NEW_BUFFER, STATE, slot_symbol
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Type, Unit, Value
from hlow.kernel.render import llvm
from hlow.runtime import python_entry
from hlow.target import cpu
from hlow.toolchain import native

# Words of PJRT_LoadedExecutable_Execute_Args, and of its options.
_OPTIONS, _ARGUMENT_LISTS, _ARGUMENT_COUNT, _OUTPUT_LISTS, _EVENTS = 3, 4, 6, 7, 8
_KEPT, _KEPT_COUNT = 7, 8
_LAYOUT_RANK, _DEFAULT_LAYOUT = 5, 6  # of PJRT_Layouts_PJRT_Client_GetDefaultLayout_Args

_READERS = ("Buffer_ToHostBuffer", "Buffer_CopyToDevice", "Buffer_CopyToMemory")


class _Code(records.Code):
    """A function that speaks Python's C API."""

    @property
    def state(self) -> Value:
        return self.address_of(STATE)

    @property
    def discarded(self) -> Value:
        return self.offset(self.state, State.DISCARDED, POINTER)

    def shared_error(self, which: State) -> Value:
        return self.copied_error(self.load(POINTER, self.state, which))

    def give(self, args: Value, reply: Value) -> None:
        with self.loop(0, self.load(I64, reply, Reply.LENGTH)) as n:
            self.store(self.load(I64, reply, n + len(Reply)), args, self.load(I64, reply, Reply.POSITION) + n)

    def uses(self, buffer: Value) -> Value:
        return self.atomic_load(I64, self.offset(buffer, Buffer.USES, I64))

    def change_uses(self, buffer: Value, how: str, amount: int) -> Value:
        """Gives the word as it was."""
        return self.atomic(how, self.offset(buffer, Buffer.USES, I64), self.constant(amount))

    def is_interrupted(self) -> Value:
        """Whether the pending exception is one that JAX must not turn into an error, such as Ctrl-C."""
        is_error = self.c(
            "PyErr_ExceptionMatches", I32, self.load(POINTER, self.address_of("PyExc_Exception"))
        )
        main_thread = self.load(I64, self.state, State.MAIN_THREAD)
        return is_error.eq(0) & self.c("PyThread_get_thread_ident", I64).eq(main_thread)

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
        self.take_exception, self.raise_later = self._take_exception(), self._raise_later()
        self.take_error, self.enter = self._take_error(), self._enter()
        self.dispatch, self.discard = self._dispatch(), self._discard()

    def function(self, name: str, *parameters: Type, result: Type = POINTER) -> _Code:
        return _Code(self.unit, name, parameters, result)

    # Python

    def _enter(self) -> Function:
        """Runs body(x, y) under the GIL with no exception pending, unless Python has ended."""
        b = self.function("enter", POINTER, POINTER, POINTER, I64)
        body, x, y, must_run = b.parameters
        with b.if_(b.c("Py_IsInitialized", I32).eq(0), unlikely=True):
            with b.if_(must_run.ne(0)):
                b.return_(b.shared_error(State.STOPPED_ERROR))
            b.return_(b.null)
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

    def _take_exception(self) -> Function:
        b = self.function("take_exception")
        raised = b.local(POINTER, 3)  # its type, itself and its traceback
        for name in ("PyErr_Fetch", "PyErr_NormalizeException"):
            b.c(name, VOID, *(b.offset(raised, n, POINTER) for n in range(3)))
        for n in (0, 2):
            b.c("Py_DecRef", VOID, b.load(POINTER, raised, n))
        b.return_(b.load(POINTER, raised, 1))
        return b.function

    def _raise_later(self) -> Function:
        """Has the main thread raise an exception once it is back in Python. This takes the reference.

        The slot must then succeed: after an error, the caller would be past its `except` by that time.
        """
        b = self.function("raise_now", POINTER, result=I32)
        (exception,), raise_now = b.parameters, b.function
        kind = b.c("PyObject_Type", POINTER, exception)
        b.c("PyErr_SetObject", VOID, kind, exception)
        for reference in kind, exception:
            b.c("Py_DecRef", VOID, reference)
        b.return_(-1)

        b = self.function("raise_later", POINTER, result=VOID)
        b.c("Py_AddPendingCall", I32, b.address_of(raise_now), b.parameters[0])
        return b.function

    def _take_error(self) -> Function:
        """Turns the pending exception into an error."""
        b = self.function("take_error")
        exception = b.call(self.take_exception)
        record = b.c(
            "PyObject_CallOneArg", POINTER, b.load(POINTER, b.state, State.DESCRIBE_ERROR), exception
        )
        b.c("Py_DecRef", VOID, exception)
        with b.if_(record.eq(0)):
            with b.if_(b.is_interrupted()):
                b.call(self.raise_later, b.call(self.take_exception))
            b.c("PyErr_Clear", VOID)
            b.return_(b.shared_error(State.STOPPED_ERROR))
        error = b.copied_error(b.c("PyBytes_AsString", POINTER, record))
        b.c("Py_DecRef", VOID, record)
        b.return_(error)
        return b.function

    def _call_handler(self) -> Function:
        """A handler that is interrupted starts again. A compile is too long for that, so it fails, and the
        interrupt replaces its error in JAX's own Python code."""
        b = self.function("call_handler", POINTER, POINTER)
        args, slot = b.parameters[0], b.cast("ptrtoint", b.parameters[1], I64)
        handler = b.load(POINTER, b.state, 2 * slot + len(State) + 1)
        address = b.c("PyLong_FromVoidPtr", POINTER, args)
        interrupt, error = b.variable(b.null), b.variable(b.null)
        with b.forever():
            result = b.c("PyObject_CallOneArg", POINTER, handler, address)
            b.c("Py_DecRef", VOID, result)
            b.leave_if(result.ne(0))
            with b.if_(b.is_interrupted()):
                b.c("Py_DecRef", VOID, interrupt.get())
                interrupt.set(b.call(self.take_exception))
                with b.if_(slot.eq(SLOTS["Client_Compile"])):
                    error.set(b.shared_error(State.CANCELLED_ERROR))
            with b.else_():
                error.set(b.call(self.take_error))
            b.leave_if(error.get().ne(0))
        b.c("Py_DecRef", VOID, address)
        with b.if_(interrupt.get().ne(0), unlikely=True):
            b.call(self.raise_later, interrupt.get())
        b.return_(error.get())
        return b.function

    def _dispatch(self) -> Function:
        """Copies the slot's reply if it has one, or else calls its handler."""
        b = self.function("dispatch", POINTER, I64)
        args, slot = b.parameters
        reply = b.load(POINTER, b.state, 2 * slot + len(State))
        with b.if_(reply.eq(0)):
            body = b.address_of(self._call_handler())
            b.return_(b.call(self.enter, body, args, b.cast("inttoptr", slot, POINTER), 1))
        b.give(args, reply)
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
        """Lets go of a deleted buffer's array. Of threads that come here together, one gets it."""
        b = self.function("release", POINTER, result=VOID)
        (buffer,) = b.parameters
        array = b.atomic("xchg", b.offset(buffer, Buffer.ARRAY, POINTER), b.null)
        with b.if_(array.ne(0)):
            b.c("Py_DecRef", VOID, array)
            with b.if_(b.is_set(buffer, Buffer.ON_RELEASE)):
                argument = b.load(POINTER, buffer, Buffer.ON_RELEASE_ARGUMENT)
                b.call_pointer(b.load(POINTER, buffer, Buffer.ON_RELEASE), VOID, b.null, argument)
        return b.function

    def delete(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_(b.change_uses(buffer, "or", DELETED).eq(0)):
            b.call(self.release, buffer)

    def destroy(self, b: _Code, args: Value, buffer: Value) -> None:
        b.call(self.release, buffer)
        b.c("free", VOID, buffer)

    def pin(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_((b.change_uses(buffer, "add", PIN) & DELETED).ne(0), unlikely=True):
            self.unpin(b, args, buffer)
            b.return_(b.shared_error(State.DELETED_ERROR))

    def unpin(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_(b.change_uses(buffer, "sub", PIN).eq(PIN | DELETED)):
            b.call(self.release, buffer)

    def pinned(self, name: str) -> _Writer:
        """For a handler that reads the array, which another thread could otherwise release or donate."""

        def write(b: _Code, args: Value, buffer: Value) -> None:
            self.pin(b, args, buffer)
            error = b.call(self.dispatch, args, SLOTS[name])
            self.unpin(b, args, buffer)
            with b.if_(error.ne(0), unlikely=True):
                b.return_(error)

        return self.locked(write, must_run=True)

    # Executables

    def execute(self, b: _Code, args: Value, loaded: Value) -> None:
        count = b.load(I64, args, _ARGUMENT_COUNT)
        buffers = b.load(POINTER, b.load(POINTER, args, _ARGUMENT_LISTS))
        with b.if_(count.ne(b.load(I64, loaded, Loaded.PARAMETER_COUNT)), unlikely=True):
            b.return_(b.shared_error(State.COUNT_ERROR))
        uses, error = b.variable(0), b.variable(b.null)
        with b.loop(0, count) as n:
            uses.set(uses.get() | b.change_uses(b.load(POINTER, buffers, n), "add", PIN))
        with b.if_((uses.get() & DELETED).ne(0), unlikely=True):
            # A loop in C, such as `functools.reduce`, passes on the results of a call that was interrupted.
            has_raised = b.c("Py_MakePendingCalls", I32).ne(0)
            with b.if_(has_raised & b.is_interrupted()):
                self._give_up(b, args, loaded)
            with b.else_():
                b.c("PyErr_Clear", VOID)
                error.set(b.shared_error(State.DELETED_ERROR))
        with b.else_():
            error.set(self._run(b, args, loaded, buffers, count))
        with b.loop(0, count) as n:
            self.unpin(b, args, b.load(POINTER, buffers, n))
        with b.if_(error.get().ne(0), unlikely=True):
            b.return_(error.get())

    def _run(self, b: _Code, args: Value, loaded: Value, buffers: Value, count: Value) -> Value:
        """Runs the program on pinned buffers, and gives an error or null."""
        arrays = b.c("PyTuple_New", POINTER, count)
        with b.loop(0, count) as n:
            array = b.load(POINTER, b.load(POINTER, buffers, n), Buffer.ARRAY)
            b.c("Py_IncRef", VOID, array)
            b.c("PyTuple_SetItem", I32, arrays, n, array)
        results, error = b.variable(b.null), b.variable(b.null)
        # A signal that has come already is handled while the donated arguments are still whole.
        with b.if_(b.c("PyErr_CheckSignals", I32).eq(0)):
            may_run = self._donate(b, b.load(POINTER, args, _OPTIONS), loaded, buffers, arrays)
            with b.if_(may_run):
                results.set(b.c("PyObject_CallOneArg", POINTER, b.load(POINTER, loaded, Loaded.RUN), arrays))

        with b.if_(results.get().ne(0)):
            with self._outputs(b, args, loaded) as (n, blank, output):
                b.store(
                    b.call(self.new_buffer, blank, b.c("PyTuple_GetItem", POINTER, results.get(), n)), output
                )
            b.c("Py_DecRef", VOID, results.get())
        with b.else_():
            with b.if_(b.is_interrupted()):
                self._give_up(b, args, loaded)
            with b.else_():
                error.set(b.call(self.take_error))
        b.c("Py_DecRef", VOID, arrays)
        return error.get()

    def _give_up(self, b: _Code, args: Value, loaded: Value) -> None:
        """The results are born deleted. The interrupt is raised before Python code can see them."""
        b.call(self.raise_later, b.call(self.take_exception))
        nothing = b.c("PyTuple_New", POINTER, b.constant(0))
        with self._outputs(b, args, loaded) as (_, blank, output):
            buffer = b.call(self.new_buffer, blank, nothing)
            self.delete(b, args, buffer)
            b.store(buffer, output)
        b.c("Py_DecRef", VOID, nothing)

    def _donate(self, b: _Code, options: Value, loaded: Value, buffers: Value, arrays: Value) -> Value:
        """Deletes the donated buffers. One that is in use elsewhere lives on, and the program gets a copy."""
        succeeded = b.variable(1)
        with b.each(options, _KEPT, _KEPT_COUNT) as n:
            b.change_uses(b.load(POINTER, buffers, n), "add", PIN)
        with b.each(loaded, Loaded.DONATED, Loaded.DONATED_COUNT) as n:
            buffer = b.load(POINTER, buffers, n)
            uses = b.variable(b.uses(buffer))
            with b.if_(uses.get().eq(PIN)):
                uses.set(b.change_uses(buffer, "or", DELETED))  # Another thread may just have pinned it.
            with b.if_(uses.get().ne(PIN) | b.is_set(buffer, Buffer.IS_BORROWED), unlikely=True):
                function = b.load(POINTER, b.state, State.COPY_ARRAY)
                copy = b.c("PyObject_CallOneArg", POINTER, function, b.load(POINTER, buffer, Buffer.ARRAY))
                b.c("PyTuple_SetItem", I32, arrays, n, copy)
                succeeded.set(b.resize(copy.ne(0), I64, False))
            b.leave_if(succeeded.get().eq(0))
        with b.each(options, _KEPT, _KEPT_COUNT) as n:
            b.change_uses(b.load(POINTER, buffers, n), "sub", PIN)
        return succeeded.get().ne(0)

    @contextmanager
    def _outputs(self, b: _Code, args: Value, loaded: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over each result's number, its blank buffer and the place for its handle."""
        outputs = b.load(POINTER, b.load(POINTER, args, _OUTPUT_LISTS))
        with b.loop(0, b.load(I64, loaded, Loaded.RESULT_COUNT)) as n:
            yield (
                n,
                b.load(POINTER, b.load(POINTER, loaded, Loaded.RESULTS), n),
                b.offset(outputs, n, POINTER),
            )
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
                b.call(self.enter, body, args, handle, 0)

        return enter

    def locked(self, write: _Writer, must_run: bool = False) -> _Writer:
        """Once Python has ended, the slot fails if it must run, and otherwise does nothing."""

        def enter(b: _Code, args: Value, handle: Value) -> None:
            error = b.call(self.enter, b.address_of(self._body(write)), args, handle, int(must_run))
            with b.if_(error.ne(0), unlikely=True):
                b.return_(error)

        return enter

    def all(self) -> list[Function]:
        writers: dict[str, _Writer] = {
            "Error_Destroy": lambda b, args, error: b.c("free", VOID, error),
            "Error_Message": _error_message,
            "Error_GetCode": _field(Error.CODE),
            "Event_OnReady": _on_ready,
            "LoadedExecutable_Destroy": self.destructor(_destroy_executable),
            "LoadedExecutable_GetExecutable": lambda b, args, loaded: b.store(loaded, args, ANSWER),
            "LoadedExecutable_Execute": self.locked(self.execute, must_run=True),
            **{name: _program_reply(number) for number, name in enumerate(PROGRAM_SLOTS)},
            **{name: self.pinned(name) for name in _READERS},
            "Buffer_Destroy": self.destructor(self.destroy),
            "Buffer_Delete": self.locked(self.delete),
            "Buffer_IncreaseExternalReferenceCount": self.locked(self.pin),
            "Buffer_DecreaseExternalReferenceCount": self.locked(self.unpin),
            "Buffer_ElementType": _field(Buffer.ELEMENT_TYPE),
            "Buffer_OnDeviceSizeInBytes": _field(Buffer.NBYTES),
            "Buffer_IsDeleted": lambda b, args, buffer: b.store(b.uses(buffer) & DELETED, args, ANSWER),
            "Buffer_UnsafePointer": _field(Buffer.DATA),
            "Buffer_OpaqueDeviceMemoryDataPointer": _field(Buffer.DATA),
            "Buffer_IsOnCpu": _is_on_cpu,
            "Buffer_Dimensions": _dimensions,
            "Buffer_UnpaddedDimensions": _dimensions,
            "Buffer_Layout": lambda b, args, buffer: _layout(
                b, b.load(I64, buffer, Buffer.RANK), args, ANSWER
            ),
            "Client_DefaultLayout": _default_layout,
            "Layout_Serialize": lambda b, args, layout: b.give(args, layout),
        }
        written = {SLOTS[name]: self.slot(slot_symbol(SLOTS[name]), write) for name, write in writers.items()}
        functions = [written.get(n) or self._dispatched(n) for n in range(SLOT_COUNT)]
        for n, function in enumerate(functions):
            function.name = slot_symbol(n)
        self.new_buffer.name = NEW_BUFFER
        return [*functions, self.new_buffer, *records.functions(self.unit)]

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
    b.give_message(error, b.offset(args, ANSWER, I64), b.offset(args, ANSWER + 1, I64))


def _program_reply(number: int) -> _Writer:
    return lambda b, args, loaded: b.give(
        args, b.load(POINTER, b.load(POINTER, loaded, Loaded.REPLIES), number)
    )


def _layout(b: _Code, rank: Value, args: Value, position: int) -> None:
    b.store(b.load(POINTER, b.load(POINTER, b.state, State.LAYOUTS), rank), args, position)


def _default_layout(b: _Code, args: Value, client: Value) -> None:
    rank = b.load(I64, args, _LAYOUT_RANK)
    with b.if_(rank > MAX_RANK, unlikely=True):
        b.return_(b.shared_error(State.RANK_ERROR))
    _layout(b, rank, args, _DEFAULT_LAYOUT)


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
