"""Native code for `Execute`, the slot that every call of a program comes through."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.frameworks.jax.pjrt.abi import DELETED, PIN, BufferRecord, ExecutableRecord
from hlow.frameworks.jax.pjrt.arguments import ExecuteArgs, ExecuteOptions
from hlow.frameworks.jax.pjrt.native.buffers import NativeBuffers
from hlow.frameworks.jax.pjrt.native.code import Code
from hlow.frameworks.jax.pjrt.native.into_python import IntoPython, Writer
from hlow.kernel.ir import I32, I64, POINTER, VOID, Value


def execute(python: IntoPython, buffers: NativeBuffers) -> Writer:
    return lambda b, args, handle: _Call(b, python, buffers, args, handle).write()


class _Call:
    """Python takes and returns the arrays of all the devices in one tuple, device by device."""

    def __init__(
        self, b: Code, python: IntoPython, buffers: NativeBuffers, args: Value, handle: Value
    ) -> None:
        self.b, self.python, self.buffers = b, python, buffers
        self.args, self.loaded = ExecuteArgs(b, args), ExecutableRecord(b, handle)
        self.error = b.variable(b.null)

    def write(self) -> None:
        b, args, loaded = self.b, self.args, self.loaded
        # A process may call a program in which none of its devices has a part, and then passes nothing.
        has_wrong_count = args.num_args.ne(loaded.parameter_count) & args.num_devices.ne(0)
        with b.if_(has_wrong_count | args.num_devices.ne(loaded.device_count)):
            b.return_(b.copied_error(b.state.count_error))
        uses = b.variable(0)
        with self._arguments() as (_, buffer):
            uses.set(uses.get() | b.change_uses(buffer.base, "add", PIN))
        with b.if_((uses.get() & DELETED).ne(0), unlikely=True):
            # A loop in C, such as `functools.reduce`, passes on the results of a call that was interrupted.
            has_raised = b.call_c("Py_MakePendingCalls", I32).ne(0)
            with b.if_(has_raised & b.is_interrupted()):
                self._give_up()
            with b.else_():
                b.call_c("PyErr_Clear", VOID)
                self.error.set(b.copied_error(b.state.deleted_error))
        with b.else_():
            self._run_on_pinned_buffers()
        with self._arguments() as (_, buffer):
            self.buffers.unpin(b, args.base, buffer.base)
        b.return_if(self.error.get().ne(0), self.error.get(), unlikely=True)

    @contextmanager
    def _devices(self) -> Iterator[tuple[Value, Value]]:
        """A loop over each device's first place in the tuple of arguments, and its list of buffers."""
        with self.b.loop(0, self.args.num_devices) as device:
            yield device * self.args.num_args, self.b.load(POINTER, self.args.argument_lists, device)

    @contextmanager
    def _arguments(self) -> Iterator[tuple[Value, BufferRecord]]:
        with self._devices() as (first, buffers), self.b.loop(0, self.args.num_args) as n:
            yield first + n, BufferRecord(self.b, self.b.load(POINTER, buffers, n))

    def _run_on_pinned_buffers(self) -> None:
        b, args, loaded = self.b, self.args, self.loaded
        arrays = b.call_c("PyTuple_New", POINTER, args.num_devices * args.num_args)
        must_plan = b.variable(loaded.run.eq(0))
        with self._arguments() as (place, buffer):
            b.call_c("Py_IncRef", VOID, buffer.array)
            b.call_c("PyTuple_SetItem", I32, arrays, place, buffer.array)
            must_plan.set(must_plan.get() | ~b.has_succeeded(buffer.filled))
        is_called = b.variable(0)
        with b.if_(self._donate(arrays)):
            with b.if_(loaded.donated_count.ne(0)):  # An unfinished job may be reading what was donated.
                must_plan.set(must_plan.get() | b.call_c("PyDict_Size", I64, b.state.jobs).ne(0))
            with b.if_(must_plan.get(), unlikely=True):
                is_called.set(self._start(arrays))
            with b.else_():
                is_called.set(self._run(arrays))
        with b.if_(is_called.get().eq(0), unlikely=True):
            with b.if_(b.is_interrupted()):
                self._give_up()
            with b.else_():
                self.error.set(b.call(self.python.take_error))
        b.call_c("Py_DecRef", VOID, arrays)

    def _run(self, arrays: Value) -> Value:
        """Like the next, it gives 0 if Python has raised."""
        b = self.b
        results = b.call_c("PyObject_CallOneArg", POINTER, self.loaded.run, arrays)
        with b.if_(results.ne(0)):
            self._give(results, b.state.ready)
            b.call_c("Py_DecRef", VOID, results)
        return b.resize(results.ne(0), I64, False)

    def _start(self, arrays: Value) -> Value:
        b = self.b
        awaited, borrowed = b.call_c("PySet_New", POINTER, b.null), b.variable(0)
        with self._arguments() as (_, buffer):
            borrowed.set(borrowed.get() + b.resize(buffer.released.ne(0), I64, False))
            with b.if_(~b.has_succeeded(buffer.filled)):
                address = b.call_c("PyLong_FromVoidPtr", POINTER, buffer.filled)
                b.call_c("PySet_Add", I32, awaited, address)
                b.call_c("Py_DecRef", VOID, address)
        has_borrowed = b.call_c("PyBool_FromLong", POINTER, borrowed.get())
        pair = b.call_python(self.loaded.start, arrays, awaited, has_borrowed)
        with b.if_(pair.ne(0)):
            results, address = (b.call_c("PyTuple_GetItem", POINTER, pair, b.constant(n)) for n in range(2))
            event = b.call_c("PyLong_AsVoidPtr", POINTER, address)
            self._give(results, event)
            b.call(self.buffers.drop_event, event)
            with b.if_(self.loaded.donated_count.ne(0) & b.is_main_thread()):
                b.call_c("Py_AddPendingCall", I32, b.address_of("PyObject_IsTrue"), b.state.end_of_call)
        for value in (pair, awaited, has_borrowed):
            b.call_c("Py_DecRef", VOID, value)
        return b.resize(pair.ne(0), I64, False)

    def _give(self, results: Value, event: Value) -> None:
        b = self.b
        with self._outputs(event) as (place, blank, output):
            array = b.call_c("PyTuple_GetItem", POINTER, results, place)
            b.store(b.call(self.buffers.new, blank, array, event), output)

    def _give_up(self) -> None:
        """The results are born deleted. The interrupt is raised before Python code can see them."""
        b = self.b
        b.call(self.python.raise_later, b.call(self.python.take_exception))
        nothing = b.call_c("PyTuple_New", POINTER, b.constant(0))
        with self._outputs(b.state.ready) as (_, blank, output):
            buffer = b.call(self.buffers.new, blank, nothing, b.state.ready)
            self.buffers.delete(b, self.args.base, buffer)
            b.store(buffer, output)
        b.call_c("Py_DecRef", VOID, nothing)

    def _donate(self, arrays: Value) -> Value:
        """Deletes the donated buffers. One that is in use elsewhere lives on, and the program gets a copy.

        Copies take time, so they and any signal that has come are dealt with before anything is deleted.
        """
        b = self.b
        succeeded = b.variable(1)

        def spare_if_used(place: Value, buffer: BufferRecord, uses: Value) -> None:
            with b.if_(uses.ne(PIN) | buffer.released.ne(0), unlikely=True):
                is_original = b.call_c("PyTuple_GetItem", POINTER, arrays, place).eq(buffer.array)
                with b.if_(is_original & succeeded.get().ne(0)):
                    event = b.call_c("PyLong_FromVoidPtr", POINTER, buffer.filled)
                    spared = b.call_python(b.state.spare, buffer.array, event)
                    b.call_c("Py_DecRef", VOID, event)
                    b.call_c("PyTuple_SetItem", I32, arrays, place, spared)
                    succeeded.set(b.resize(spared.ne(0), I64, False))

        self._change_kept("add")
        with self._donated() as (place, buffer):
            spare_if_used(place, buffer, b.uses(buffer.base))
        with b.if_(succeeded.get().ne(0)):
            succeeded.set(b.resize(b.call_c("PyErr_CheckSignals", I32).eq(0), I64, False))
        with self._donated() as (place, buffer), b.if_(succeeded.get().ne(0)):
            uses = b.variable(b.uses(buffer.base))
            with b.if_(uses.get().eq(PIN)):
                uses.set(b.change_uses(buffer.base, "or", DELETED))
            spare_if_used(place, buffer, uses.get())  # Another thread may just have pinned it.
        self._change_kept("sub")
        return succeeded.get().ne(0)

    @contextmanager
    def _donated(self) -> Iterator[tuple[Value, BufferRecord]]:
        b, loaded = self.b, self.loaded
        with self._devices() as (first, buffers), b.each(loaded.donated, loaded.donated_count) as n:
            yield first + n, BufferRecord(b, b.load(POINTER, buffers, n))

    def _change_kept(self, how: str) -> None:
        """Pins or unpins the arguments that JAX does not donate in this call."""
        b, options = self.b, ExecuteOptions(self.b, self.args.options)
        kept = options.non_donatable_input_indices, options.num_non_donatable_input_indices
        with self._devices() as (_, buffers), b.each(*kept) as n:
            b.change_uses(b.load(POINTER, buffers, n), how, PIN)

    @contextmanager
    def _outputs(self, event: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over each result's place in the tuple, its blank buffer and the room for its handle."""
        b, args, loaded = self.b, self.args, self.loaded
        with b.loop(0, args.num_devices) as device:
            outputs = b.load(POINTER, args.output_lists, device)
            with b.loop(0, loaded.result_count) as n:
                place = device * loaded.result_count + n
                yield place, b.load(POINTER, loaded.results, place), b.offset(outputs, n, POINTER)
            with b.if_(args.device_complete_events.ne(0)):
                b.store(b.shared(event), args.device_complete_events, device)
