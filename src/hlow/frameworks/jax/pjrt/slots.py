"""The native side of the plug-in: the slots that every call uses, and the way into Python for the rest.

A bare ctypes callback will not do. JAX drops buffers with an exception pending, and after Python has ended.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hlow.frameworks.jax.pjrt import records
from hlow.frameworks.jax.pjrt.abi import (
    DELETED,
    MAX_RANK,
    NEW_BUFFER,
    PIN,
    PROGRAM_SLOTS,
    SLOT_COUNT,
    STATE,
    BufferRecord,
    Discarded,
    ErrorRecord,
    ExecutableRecord,
    PluginState,
    Reply,
    slot_symbol,
)
from hlow.frameworks.jax.pjrt.arguments import (
    DefaultLayoutArgs,
    ExecuteArgs,
    ExecuteOptions,
    HandleArgs,
    OnReadyArgs,
    QueryArgs,
)
from hlow.frameworks.jax.pjrt.slot_names import SLOTS
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Type, Unit, Value
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field
from hlow.runtime import python_entry
from hlow.target import cpu
from hlow.toolchain import native

_READERS = ("Buffer_ToHostBuffer", "Buffer_CopyToDevice", "Buffer_CopyToMemory")


class _Code(Builder):
    """A function that speaks Python's C API."""

    @property
    def state(self) -> PluginState:
        return PluginState(self, self.address_of(STATE))

    @property
    def null(self) -> Value:
        return self.constant(0, POINTER)

    def copied_error(self, error: Value) -> Value:
        """One for JAX to own. Any thread may destroy it, even after Python has ended."""
        nbytes = ErrorRecord(self, error).length + ErrorRecord.SIZE
        copy = self.call_c("malloc", POINTER, nbytes)
        self.copy(copy, error, nbytes)
        return copy

    def give(self, args: Value, address: Value) -> None:
        reply = Reply(self, address)
        target = self.offset(args, reply.offset)
        with self.loop(0, reply.length) as n:
            self.store(self.load(I64, reply.values, n), target, n)

    def answer(self, args: Value, value: Value) -> None:
        self.store(value, QueryArgs(self, args).answer)

    def uses(self, buffer: Value) -> Value:
        return self.atomic_load(I64, BufferRecord(self, buffer).uses)

    def change_uses(self, buffer: Value, how: str, amount: int) -> Value:
        """Gives the word as it was."""
        return self.atomic(how, BufferRecord(self, buffer).uses, self.constant(amount))

    def is_interrupted(self) -> Value:
        """Whether the pending exception is one that JAX must not turn into an error, such as Ctrl-C."""
        exception_type = self.load(POINTER, self.address_of("PyExc_Exception"))
        is_error = self.call_c("PyErr_ExceptionMatches", I32, exception_type)
        return is_error.eq(0) & self.call_c("PyThread_get_thread_ident", I64).eq(self.state.main_thread)

    @contextmanager
    def each(self, numbers: Value, count: Value) -> Iterator[Value]:
        with self.loop(0, count) as n:
            yield self.load(I64, numbers, n)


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
        with b.if_(b.call_c("Py_IsInitialized", I32).eq(0), unlikely=True):
            with b.if_(must_run.ne(0)):
                b.return_(b.copied_error(b.state.stopped_error))
            b.return_(b.null)
        lock, pending = b.call_c("PyGILState_Ensure", I32), b.local(POINTER, 3)
        b.call_c("PyErr_Fetch", VOID, *(b.offset(pending, n, POINTER) for n in range(3)))
        with b.if_(b.atomic_load(POINTER, b.state.discarded).ne(0), unlikely=True):
            b.call(self._destroy_discarded())
        error = b.call_pointer(body, POINTER, x, y)
        b.call_c("PyErr_Restore", VOID, *(b.load(POINTER, pending, n) for n in range(3)))
        b.call_c("PyGILState_Release", VOID, lock)
        b.return_(error)
        return b.function

    def _discard(self) -> Function:
        """Puts a handle on the list of the discarded. It takes no lock, which a fork could leave held."""
        b = self.function("discard", POINTER, POINTER, result=VOID)
        destroy, handle = b.parameters
        entry = Discarded(b, b.call_c("malloc", POINTER, b.constant(Discarded.SIZE)))
        entry.destroy, entry.handle = destroy, handle
        first, last = b.variable(entry.base), b.variable(entry.base)
        with b.forever():
            Discarded(b, last.get()).next = b.atomic("xchg", b.state.discarded, b.null)
            first.set(b.atomic("xchg", b.state.discarded, first.get()))
            b.leave_if(first.get().eq(0))
            # What another thread listed between the two exchanges goes back in the same way.
            last.set(first.get())
            with b.forever():
                following = Discarded(b, last.get()).next
                b.leave_if(following.eq(0))
                last.set(following)
        return b.function

    def _destroy_discarded(self) -> Function:
        b = self.function("destroy_discarded", result=VOID)
        rest = b.variable(b.atomic("xchg", b.state.discarded, b.null))
        with b.forever():
            entry = Discarded(b, rest.get())
            b.leave_if(entry.base.eq(0))
            b.call_pointer(entry.destroy, POINTER, b.null, entry.handle)
            rest.set(entry.next)
            b.call_c("free", VOID, entry.base)
        return b.function

    def _take_exception(self) -> Function:
        b = self.function("take_exception")
        raised = b.local(POINTER, 3)  # its type, itself and its traceback
        for name in ("PyErr_Fetch", "PyErr_NormalizeException"):
            b.call_c(name, VOID, *(b.offset(raised, n, POINTER) for n in range(3)))
        for n in (0, 2):
            b.call_c("Py_DecRef", VOID, b.load(POINTER, raised, n))
        b.return_(b.load(POINTER, raised, 1))
        return b.function

    def _raise_later(self) -> Function:
        """Has the main thread raise an exception once it is back in Python. This takes the reference.

        The slot must then succeed: after an error, the caller would be past its `except` by that time.
        """
        b = self.function("raise_now", POINTER, result=I32)
        (exception,), raise_now = b.parameters, b.function
        kind = b.call_c("PyObject_Type", POINTER, exception)
        b.call_c("PyErr_SetObject", VOID, kind, exception)
        for reference in kind, exception:
            b.call_c("Py_DecRef", VOID, reference)
        b.return_(-1)

        b = self.function("raise_later", POINTER, result=VOID)
        b.call_c("Py_AddPendingCall", I32, b.address_of(raise_now), b.parameters[0])
        return b.function

    def _take_error(self) -> Function:
        """Turns the pending exception into an error."""
        b = self.function("take_error")
        exception = b.call(self.take_exception)
        record = b.call_c("PyObject_CallOneArg", POINTER, b.state.describe_error, exception)
        b.call_c("Py_DecRef", VOID, exception)
        with b.if_(record.eq(0)):
            with b.if_(b.is_interrupted()):
                b.call(self.raise_later, b.call(self.take_exception))
            b.call_c("PyErr_Clear", VOID)
            b.return_(b.copied_error(b.state.stopped_error))
        error = b.copied_error(b.call_c("PyBytes_AsString", POINTER, record))
        b.call_c("Py_DecRef", VOID, record)
        b.return_(error)
        return b.function

    def _call_handler(self) -> Function:
        """A handler that is interrupted starts again. A compile is too long for that, so it fails, and the
        interrupt replaces its error in JAX's own Python code."""
        b = self.function("call_handler", POINTER, POINTER)
        args, slot = b.parameters[0], b.cast("ptrtoint", b.parameters[1], I64)
        handler = b.load(POINTER, b.state.handlers, slot)
        address = b.call_c("PyLong_FromVoidPtr", POINTER, args)
        interrupt, error = b.variable(b.null), b.variable(b.null)
        with b.forever():
            result = b.call_c("PyObject_CallOneArg", POINTER, handler, address)
            b.call_c("Py_DecRef", VOID, result)
            b.leave_if(result.ne(0))
            with b.if_(b.is_interrupted()):
                b.call_c("Py_DecRef", VOID, interrupt.get())
                interrupt.set(b.call(self.take_exception))
                with b.if_(slot.eq(SLOTS["Client_Compile"])):
                    error.set(b.copied_error(b.state.cancelled_error))
            with b.else_():
                error.set(b.call(self.take_error))
            b.leave_if(error.get().ne(0))
        b.call_c("Py_DecRef", VOID, address)
        with b.if_(interrupt.get().ne(0), unlikely=True):
            b.call(self.raise_later, interrupt.get())
        b.return_(error.get())
        return b.function

    def _dispatch(self) -> Function:
        """Copies the slot's reply if it has one, or else calls its handler."""
        b = self.function("dispatch", POINTER, I64)
        args, slot = b.parameters
        reply = b.load(POINTER, b.state.replies, slot)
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
        nbytes = BufferRecord.SIZE + 8 * BufferRecord(b, blank).rank
        buffer = BufferRecord(b, b.call_c("malloc", POINTER, nbytes))
        b.copy(buffer.base, blank, nbytes)
        b.call_c("Py_IncRef", VOID, array)
        buffer.array = array
        buffer.data = python_entry.dense_data(b, array, b.state.array_type)
        b.return_(buffer.base)
        return b.function

    def _release(self) -> Function:
        """Lets go of a deleted buffer's array. Of threads that come here together, one gets it."""
        b = self.function("release", POINTER, result=VOID)
        buffer = BufferRecord(b, b.parameters[0])
        array = b.atomic("xchg", buffer.address(BufferRecord.array), b.null)
        with b.if_(array.ne(0)):
            b.call_c("Py_DecRef", VOID, array)
            with b.if_(buffer.on_release.ne(0)):
                b.call_pointer(buffer.on_release, VOID, b.null, buffer.on_release_argument)
        return b.function

    def delete(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_(b.change_uses(buffer, "or", DELETED).eq(0)):
            b.call(self.release, buffer)

    def destroy(self, b: _Code, args: Value, buffer: Value) -> None:
        b.call(self.release, buffer)
        b.call_c("free", VOID, buffer)

    def pin(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_((b.change_uses(buffer, "add", PIN) & DELETED).ne(0), unlikely=True):
            self.unpin(b, args, buffer)
            b.return_(b.copied_error(b.state.deleted_error))

    def unpin(self, b: _Code, args: Value, buffer: Value) -> None:
        with b.if_(b.change_uses(buffer, "sub", PIN).eq(PIN | DELETED)):
            b.call(self.release, buffer)

    def pinned(self, name: str) -> _Writer:
        """For a handler that reads the array, which another thread could otherwise release or donate."""

        def write(b: _Code, args: Value, buffer: Value) -> None:
            self.pin(b, args, buffer)
            error = b.call(self.dispatch, args, SLOTS[name])
            self.unpin(b, args, buffer)
            b.return_if(error.ne(0), error, unlikely=True)

        return self.locked(write, must_run=True)

    # Executables

    def execute(self, b: _Code, address: Value, handle: Value) -> None:
        args, loaded = ExecuteArgs(b, address), ExecutableRecord(b, handle)
        count, buffers = args.num_args, b.load(POINTER, args.argument_lists)
        with b.if_(count.ne(loaded.parameter_count), unlikely=True):
            b.return_(b.copied_error(b.state.count_error))
        uses, error = b.variable(0), b.variable(b.null)
        with b.loop(0, count) as n:
            uses.set(uses.get() | b.change_uses(b.load(POINTER, buffers, n), "add", PIN))
        with b.if_((uses.get() & DELETED).ne(0), unlikely=True):
            # A loop in C, such as `functools.reduce`, passes on the results of a call that was interrupted.
            has_raised = b.call_c("Py_MakePendingCalls", I32).ne(0)
            with b.if_(has_raised & b.is_interrupted()):
                self._give_up(b, args, loaded)
            with b.else_():
                b.call_c("PyErr_Clear", VOID)
                error.set(b.copied_error(b.state.deleted_error))
        with b.else_():
            error.set(self._run(b, args, loaded, buffers, count))
        with b.loop(0, count) as n:
            self.unpin(b, address, b.load(POINTER, buffers, n))
        with b.if_(error.get().ne(0), unlikely=True):
            b.return_(error.get())

    def _run(
        self, b: _Code, args: ExecuteArgs, loaded: ExecutableRecord, buffers: Value, count: Value
    ) -> Value:
        """Runs the program on pinned buffers, and gives an error or null."""
        arrays = b.call_c("PyTuple_New", POINTER, count)
        with b.loop(0, count) as n:
            array = BufferRecord(b, b.load(POINTER, buffers, n)).array
            b.call_c("Py_IncRef", VOID, array)
            b.call_c("PyTuple_SetItem", I32, arrays, n, array)
        results, error = b.variable(b.null), b.variable(b.null)
        # A signal that has come already is handled while the donated arguments are still whole.
        with b.if_(b.call_c("PyErr_CheckSignals", I32).eq(0)):
            may_run = self._donate(b, ExecuteOptions(b, args.options), loaded, buffers, arrays)
            with b.if_(may_run):
                results.set(b.call_c("PyObject_CallOneArg", POINTER, loaded.run, arrays))

        with b.if_(results.get().ne(0)):
            with self._outputs(b, args, loaded) as (n, blank, output):
                array = b.call_c("PyTuple_GetItem", POINTER, results.get(), n)
                b.store(b.call(self.new_buffer, blank, array), output)
            b.call_c("Py_DecRef", VOID, results.get())
        with b.else_():
            with b.if_(b.is_interrupted()):
                self._give_up(b, args, loaded)
            with b.else_():
                error.set(b.call(self.take_error))
        b.call_c("Py_DecRef", VOID, arrays)
        return error.get()

    def _give_up(self, b: _Code, args: ExecuteArgs, loaded: ExecutableRecord) -> None:
        """The results are born deleted. The interrupt is raised before Python code can see them."""
        b.call(self.raise_later, b.call(self.take_exception))
        nothing = b.call_c("PyTuple_New", POINTER, b.constant(0))
        with self._outputs(b, args, loaded) as (_, blank, output):
            buffer = b.call(self.new_buffer, blank, nothing)
            self.delete(b, args.base, buffer)
            b.store(buffer, output)
        b.call_c("Py_DecRef", VOID, nothing)

    def _donate(
        self, b: _Code, options: ExecuteOptions, loaded: ExecutableRecord, buffers: Value, arrays: Value
    ) -> Value:
        """Deletes the donated buffers. One that is in use elsewhere lives on, and the program gets a copy."""
        succeeded = b.variable(1)
        kept = options.non_donatable_input_indices, options.num_non_donatable_input_indices
        with b.each(*kept) as n:
            b.change_uses(b.load(POINTER, buffers, n), "add", PIN)
        with b.each(loaded.donated, loaded.donated_count) as n:
            buffer = BufferRecord(b, b.load(POINTER, buffers, n))
            uses = b.variable(b.uses(buffer.base))
            with b.if_(uses.get().eq(PIN)):
                uses.set(b.change_uses(buffer.base, "or", DELETED))  # Another thread may just have pinned it.
            with b.if_(uses.get().ne(PIN) | buffer.is_borrowed.ne(0), unlikely=True):
                copy = b.call_c("PyObject_CallOneArg", POINTER, b.state.copy_array, buffer.array)
                b.call_c("PyTuple_SetItem", I32, arrays, n, copy)
                succeeded.set(b.resize(copy.ne(0), I64, False))
            b.leave_if(succeeded.get().eq(0))
        with b.each(*kept) as n:
            b.change_uses(b.load(POINTER, buffers, n), "sub", PIN)
        return succeeded.get().ne(0)

    @contextmanager
    def _outputs(
        self, b: _Code, args: ExecuteArgs, loaded: ExecutableRecord
    ) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over each result's number, its blank buffer and the place for its handle."""
        outputs = b.load(POINTER, args.output_lists)
        with b.loop(0, loaded.result_count) as n:
            yield n, b.load(POINTER, loaded.results, n), b.offset(outputs, n, POINTER)
        with b.if_(args.device_complete_events.ne(0)):
            b.store(b.state.base, args.device_complete_events)

    # The table

    def slot(self, name: str, write: _Writer) -> Function:
        b = self.function(name, POINTER)
        write(b, b.parameters[0], HandleArgs(b, b.parameters[0]).handle)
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
            with b.if_(b.call_c("PyGILState_GetThisThreadState", POINTER).eq(0), unlikely=True):
                b.call(self.discard, body, handle)
            with b.else_():
                b.call(self.enter, body, args, handle, 0)

        return enter

    def locked(self, write: _Writer, must_run: bool = False) -> _Writer:
        """Once Python has ended, the slot fails if it must run, and otherwise does nothing."""

        def enter(b: _Code, args: Value, handle: Value) -> None:
            error = b.call(self.enter, b.address_of(self._body(write)), args, handle, int(must_run))
            b.return_if(error.ne(0), error, unlikely=True)

        return enter

    def all(self) -> list[Function]:
        writers: dict[str, _Writer] = {
            "Error_Destroy": lambda b, args, error: b.call_c("free", VOID, error),
            "Error_Message": _error_message,
            "Error_GetCode": _field(ErrorRecord.code),
            "Event_OnReady": _on_ready,
            "LoadedExecutable_Destroy": self.destructor(_destroy_executable),
            "LoadedExecutable_GetExecutable": lambda b, args, loaded: b.answer(args, loaded),
            "LoadedExecutable_Execute": self.locked(self.execute, must_run=True),
            **{name: _program_reply(number) for number, name in enumerate(PROGRAM_SLOTS)},
            **{name: self.pinned(name) for name in _READERS},
            "Buffer_Destroy": self.destructor(self.destroy),
            "Buffer_Delete": self.locked(self.delete),
            "Buffer_IncreaseExternalReferenceCount": self.locked(self.pin),
            "Buffer_DecreaseExternalReferenceCount": self.locked(self.unpin),
            "Buffer_ElementType": _field(BufferRecord.element_type),
            "Buffer_OnDeviceSizeInBytes": _field(BufferRecord.nbytes),
            "Buffer_IsDeleted": lambda b, args, buffer: b.answer(args, b.uses(buffer) & DELETED),
            "Buffer_UnsafePointer": _field(BufferRecord.data),
            "Buffer_OpaqueDeviceMemoryDataPointer": _field(BufferRecord.data),
            "Buffer_IsOnCpu": _is_on_cpu,
            "Buffer_Dimensions": _dimensions,
            "Buffer_UnpaddedDimensions": _dimensions,
            "Buffer_Layout": _buffer_layout,
            "Client_DefaultLayout": _default_layout,
            "Layout_Serialize": lambda b, args, layout: b.give(args, layout),
        }
        written = {SLOTS[name]: self.slot(slot_symbol(SLOTS[name]), write) for name, write in writers.items()}
        functions = [(written.get(n) or self._dispatched(n)).named(slot_symbol(n)) for n in range(SLOT_COUNT)]
        return [*functions, self.new_buffer.named(NEW_BUFFER), *records.functions(self.unit)]

    def _dispatched(self, slot: int) -> Function:
        b = self.function(slot_symbol(slot), POINTER)
        b.return_(b.call(self.dispatch, b.parameters[0], slot))
        return b.function


_Writer = Callable[[_Code, Value, Value], object]  # gets a slot's structure, and the handle in it


def _field(field: Field) -> _Writer:
    return lambda b, args, record: b.answer(args, b.load(field.type, b.offset(record, field.offset)))


def _is_on_cpu(b: _Code, args: Value, buffer: Value) -> None:
    b.answer(args, b.resize(BufferRecord(b, buffer).data.ne(0), I64, False))


def _dimensions(b: _Code, args: Value, buffer: Value) -> None:
    b.answer(args, BufferRecord(b, buffer).dims)
    QueryArgs(b, args).answer_size = BufferRecord(b, buffer).rank


def _destroy_executable(b: _Code, args: Value, loaded: Value) -> None:
    b.call_c("Py_DecRef", VOID, ExecutableRecord(b, loaded).owner)


def _error_message(b: _Code, args: Value, error: Value) -> None:
    b.answer(args, ErrorRecord(b, error).message)
    QueryArgs(b, args).answer_size = ErrorRecord(b, error).length


def _program_reply(number: int) -> _Writer:
    return lambda b, args, loaded: b.give(args, b.load(POINTER, ExecutableRecord(b, loaded).replies, number))


def _buffer_layout(b: _Code, args: Value, buffer: Value) -> None:
    b.answer(args, b.load(POINTER, b.state.layouts, BufferRecord(b, buffer).rank))


def _default_layout(b: _Code, address: Value, client: Value) -> None:
    args = DefaultLayoutArgs(b, address)
    with b.if_(args.num_dims > MAX_RANK, unlikely=True):
        b.return_(b.copied_error(b.state.rank_error))
    args.layout = b.load(POINTER, b.state.layouts, args.num_dims)


def _on_ready(b: _Code, address: Value, event: Value) -> None:
    """Programs run to their end in `Execute`, so the state stands for every event but a buffer's release."""
    args, buffer = OnReadyArgs(b, address), BufferRecord(b, event)
    with b.if_(event.eq(b.state.base)):
        b.call_pointer(args.callback, VOID, b.null, args.user_arg)
    with b.else_():
        buffer.on_release_argument = args.user_arg
        buffer.on_release = args.callback


def object_code() -> bytes:
    slots = _Slots()
    return native.to_object(llvm.render(slots.all(), slots.unit.machine), slots.unit.machine)
