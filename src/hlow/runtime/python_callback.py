"""The way back into Python. A ctypes callback will not do: it swallows a Ctrl-C that comes as it starts."""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, VOID, Function, Unit

CALLABLE = "hlow_callable"  # the symbol to link to the Python object


def python_callback(unit: Unit) -> Function:
    """i32 f(word, word), which passes both as ints and gives 1 if the callable raised.

    The exception stays set, so it reaches whoever entered the program, and nothing more is called until then.
    """
    b = Builder(unit, "callback", [POINTER, POINTER], I32)
    state, arguments = b.call_c("PyGILState_Ensure", I32), b.local(POINTER, 2)
    with b.if_(b.call_c("PyErr_Occurred", POINTER).eq(0)):
        numbers = [b.call_c("PyLong_FromVoidPtr", POINTER, word) for word in b.parameters]
        for position, number in enumerate(numbers):
            b.store(number, arguments, position)
        count, no_keywords = b.constant(len(numbers)), b.constant(0, POINTER)
        result = b.call_c(
            "PyObject_Vectorcall", POINTER, b.address_of(CALLABLE), arguments, count, no_keywords
        )
        for reference in (*numbers, result):
            b.call_c("Py_DecRef", VOID, reference)
    has_raised = b.call_c("PyErr_Occurred", POINTER).ne(0)
    b.call_c("PyGILState_Release", VOID, state)
    b.return_(b.cast("zext", has_raised, I32))
    return b.function
