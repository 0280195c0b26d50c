"""Native code for the life of a buffer."""

from __future__ import annotations

from hlow.frameworks.jax.pjrt.abi import DELETED, NEW_BUFFER, PIN, BufferRecord
from hlow.frameworks.jax.pjrt.native import events
from hlow.frameworks.jax.pjrt.native.code import Code
from hlow.frameworks.jax.pjrt.native.into_python import IntoPython, Writer
from hlow.frameworks.jax.pjrt.slot_names import SLOTS
from hlow.kernel.ir import POINTER, VOID, Function, Value
from hlow.runtime import python_entry


class NativeBuffers:
    def __init__(self, python: IntoPython) -> None:
        self._python = python
        self.finish_event, self.drop_event = events.finish(python.unit), events.drop(python.unit)
        self.new, self._release = self._new_function(), self._release_function()

    def _new_function(self) -> Function:
        """A copy of a blank buffer, holding an array and the event of its filling. It needs the GIL."""
        b = self._python.function(NEW_BUFFER, POINTER, POINTER, POINTER)
        blank, array, event = b.parameters
        nbytes = BufferRecord.SIZE + 8 * BufferRecord(b, blank).rank
        buffer = BufferRecord(b, b.call_c("malloc", POINTER, nbytes))
        b.copy(buffer.base, blank, nbytes)
        b.call_c("Py_IncRef", VOID, array)
        buffer.array = array
        buffer.data = python_entry.array_data(b, array, b.state.array_type)
        buffer.filled = b.shared(event)
        b.return_(buffer.base)
        return b.function

    def _release_function(self) -> Function:
        """Lets go of a deleted buffer's array. Of threads that come here together, one gets it."""
        b = self._python.function("release", POINTER, result=VOID)
        buffer = BufferRecord(b, b.parameters[0])
        array = b.atomic("xchg", buffer.address(BufferRecord.array), b.null)
        with b.if_(array.ne(0)):
            b.call_c("Py_DecRef", VOID, array)
            with b.if_(buffer.released.ne(0)):
                b.call(self.finish_event, buffer.released, b.null)
                b.call(self.drop_event, buffer.released)
        return b.function

    def delete(self, b: Code, args: Value, buffer: Value) -> None:
        with b.if_(b.change_uses(buffer, "or", DELETED).eq(0)):
            b.call(self._release, buffer)

    def destroy(self, b: Code, args: Value, buffer: Value) -> None:
        b.call(self._release, buffer)
        b.call(self.drop_event, BufferRecord(b, buffer).filled)
        b.call_c("free", VOID, buffer)

    def pin(self, b: Code, args: Value, buffer: Value) -> None:
        with b.if_((b.change_uses(buffer, "add", PIN) & DELETED).ne(0), unlikely=True):
            self.unpin(b, args, buffer)
            b.return_(b.copied_error(b.state.deleted_error))

    def unpin(self, b: Code, args: Value, buffer: Value) -> None:
        with b.if_(b.change_uses(buffer, "sub", PIN).eq(PIN | DELETED)):
            b.call(self._release, buffer)

    def pinned(self, name: str) -> Writer:
        """For a handler that reads the array, which another thread could otherwise release or donate."""

        def write(b: Code, args: Value, buffer: Value) -> None:
            self.pin(b, args, buffer)
            error = b.call(self._python.dispatch, args, SLOTS[name])
            self.unpin(b, args, buffer)
            b.return_if(error.ne(0), error, unlikely=True)

        return self._python.locked(write, must_run=True)
