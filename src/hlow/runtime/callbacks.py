"""Gives Python functions addresses that compiled code can call.

A ctypes callback will not do: it swallows a Ctrl-C that comes as it starts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, VOID, Unit
from hlow.kernel.render import llvm
from hlow.target import cpu
from hlow.toolchain import llvm_driver, native

Callback = Callable[[int, int], None]

_ENTRY = "hlow_callback"
_CALLABLE = "hlow_callable"  # the symbol to link to the Python object
_LINKED: dict[Callback, native.Library] = {}


@functools.cache
def _code() -> bytes:
    """Defines i32 f(word, word), which passes both as ints and gives 1 if the callable raised.

    The exception stays set, so it reaches whoever entered the program, and nothing more is called until then.
    """
    b = Builder(Unit(cpu.host()), "callback", [POINTER, POINTER], I32)
    state, arguments = b.call_c("PyGILState_Ensure", I32), b.local(POINTER, 2)
    with b.if_(b.call_c("PyErr_Occurred", POINTER).eq(0)):
        numbers = [b.call_c("PyLong_FromVoidPtr", POINTER, word) for word in b.parameters]
        for position, number in enumerate(numbers):
            b.store(number, arguments, position)
        count, no_keywords = b.constant(len(numbers)), b.constant(0, POINTER)
        result = b.call_c(
            "PyObject_Vectorcall", POINTER, b.address_of(_CALLABLE), arguments, count, no_keywords
        )
        for reference in (*numbers, result):
            b.call_c("Py_DecRef", VOID, reference)
    has_raised = b.call_c("PyErr_Occurred", POINTER).ne(0)
    b.call_c("PyGILState_Release", VOID, state)
    b.return_(b.cast("zext", has_raised, I32))
    return native.to_object(llvm.render([b.function.named(_ENTRY)], b.machine), b.machine)


def address_of(function: Callback) -> int:
    """Of `int f(word, word)`, valid for the life of the process. The program's call raises what `f` does."""
    with llvm_driver.LOCK:
        if function not in _LINKED:
            _LINKED[function] = native.Library(_code(), [_ENTRY], imports={_CALLABLE: id(function)})
    return _LINKED[function].address(_ENTRY)
