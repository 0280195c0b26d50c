"""Gives Python functions addresses that compiled code can call."""

from __future__ import annotations

import functools
from collections.abc import Callable

from hlow.kernel.ir import Unit
from hlow.kernel.render import llvm
from hlow.runtime.python_callback import CALLABLE, python_callback
from hlow.target import cpu
from hlow.toolchain import llvm_driver, native

Callback = Callable[[int, int], None]

_ENTRY = "hlow_callback"
_LINKED: dict[Callback, native.Library] = {}


@functools.cache
def _code() -> bytes:
    unit = Unit(cpu.host())
    function = python_callback(unit)
    function.name = _ENTRY
    return native.to_object(llvm.render([function], unit.machine), unit.machine)


def address_of(function: Callback) -> int:
    """Of `int f(word, word)`, valid for the life of the process. The program's call raises what `f` does."""
    with llvm_driver.LOCK:
        if function not in _LINKED:
            _LINKED[function] = native.Library(_code(), [_ENTRY], imports={CALLABLE: id(function)})
    return _LINKED[function].address(_ENTRY)
