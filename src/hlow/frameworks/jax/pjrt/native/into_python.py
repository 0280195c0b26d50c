"""The way from native code into Python.

A bare ctypes callback will not do. JAX drops buffers with an exception pending, and after Python has ended.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from hlow.frameworks.jax.pjrt.abi import Discarded
from hlow.frameworks.jax.pjrt.native.code import Code
from hlow.frameworks.jax.pjrt.slot_names import SLOTS
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Type, Unit, Value

Writer = Callable[[Code, Value, Value], object]  # gets a slot's structure, and the handle in it

_COMPILING = (
    "Client_Compile",
    "Executable_DeserializeAndLoad",
    "Executable_OptimizedProgram",
    "Executable_GetCostAnalysis",
)


class IntoPython:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.take_exception, self.raise_later = self._take_exception(), self._raise_later()
        self.take_error, self.enter = self._take_error(), self._enter()
        self.dispatch, self.discard = self._dispatch(), self._discard()

    def function(self, name: str, *parameters: Type, result: Type = POINTER) -> Code:
        return Code(self.unit, name, parameters, result)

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
                with b.if_(functools.reduce(operator.or_, (slot.eq(SLOTS[name]) for name in _COMPILING))):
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

    def _body(self, write: Writer) -> Function:
        b = self.function("body", POINTER, POINTER)
        write(b, *b.parameters)
        b.return_(b.null)
        return b.function

    def destructor(self, write: Writer) -> Writer:
        """JAX's own threads must not wait for the GIL: Python ends a thread that does so during
        shutdown, and JAX then waits for that thread for ever."""

        def enter(b: Code, args: Value, handle: Value) -> None:
            body = b.address_of(self._body(write))
            with b.if_(b.call_c("PyGILState_GetThisThreadState", POINTER).eq(0), unlikely=True):
                b.call(self.discard, body, handle)
            with b.else_():
                b.call(self.enter, body, args, handle, 0)

        return enter

    def locked(self, write: Writer, must_run: bool = False) -> Writer:
        """Once Python has ended, the slot fails if it must run, and otherwise does nothing."""

        def enter(b: Code, args: Value, handle: Value) -> None:
            error = b.call(self.enter, b.address_of(self._body(write)), args, handle, int(must_run))
            b.return_if(error.ne(0), error, unlikely=True)

        return enter
