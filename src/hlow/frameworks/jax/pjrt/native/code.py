"""What all of the plug-in's native functions are written with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.frameworks.jax.pjrt.abi import STATE, BufferRecord, ErrorRecord, EventRecord, PluginState, Reply
from hlow.frameworks.jax.pjrt.arguments import QueryArgs
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Value


class Code(Builder):
    """A function that knows the plug-in's records, and Python's C API."""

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

    def is_ready(self, event: Value) -> Value:
        return self.atomic_load(I64, EventRecord(self, event).is_ready).ne(0)

    def has_succeeded(self, event: Value) -> Value:
        return self.is_ready(event) & EventRecord(self, event).error.eq(0)

    def error_of(self, event: Value) -> Value:
        """A copy of a ready event's error, or null."""
        error = self.variable(EventRecord(self, event).error)
        with self.if_(error.get().ne(0), unlikely=True):
            error.set(self.copied_error(error.get()))
        return error.get()

    def shared(self, event: Value) -> Value:
        """One more reference to it. Those to the event that is always ready are not counted."""
        with self.if_(event.ne(self.state.ready), unlikely=True):
            self.atomic("add", EventRecord(self, event).references, self.constant(1))
        return event

    def call_python(self, function: Value, *objects: Value) -> Value:
        vector = self.local(POINTER, len(objects))
        for n, value in enumerate(objects):
            self.store(value, vector, n)
        return self.call_c(
            "PyObject_Vectorcall", POINTER, function, vector, self.constant(len(objects)), self.null
        )

    def is_interrupted(self) -> Value:
        """Whether the pending exception is one that JAX must not turn into an error, such as Ctrl-C."""
        exception_type = self.load(POINTER, self.address_of("PyExc_Exception"))
        is_error = self.call_c("PyErr_ExceptionMatches", I32, exception_type)
        return is_error.eq(0) & self.is_main_thread()

    def is_main_thread(self) -> Value:
        return self.call_c("PyThread_get_thread_ident", I64).eq(self.state.main_thread)

    @contextmanager
    def each(self, numbers: Value, count: Value) -> Iterator[Value]:
        with self.loop(0, count) as n:
            yield self.load(I64, numbers, n)
