"""Native code for the two handles that start with a table of their own functions: errors and the memory."""

from __future__ import annotations

from hlow.frameworks.jax.pjrt.abi import ErrorRecord, MemoryRecord, UserData, slot_symbol
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, VOID, Function, Type, Unit


def functions(unit: Unit) -> list[Function]:
    """Those that `abi.ERROR_FUNCTIONS` and `abi.MEMORY_FUNCTIONS` name."""
    made: list[Function] = []

    def function(name: str, pointers: int, result: Type = VOID) -> Builder:
        b = Builder(unit, name, [POINTER] * pointers, result)
        made.append(b.function.named(slot_symbol(name)))
        return b

    b = function("error_destroy", 1)
    b.call_c("free", VOID, *b.parameters)

    b = function("error_message", 3)
    error, (message, length) = ErrorRecord(b, b.parameters[0]), b.parameters[1:]
    b.store(error.message, message)
    b.store(error.length, length)

    b = function("error_code", 1, I32)
    b.return_(b.cast("trunc", ErrorRecord(b, b.parameters[0]).code, I32))

    function("error_payloads", 3)  # Our errors have none to visit.

    b = function("memory_get_user_data", 2, POINTER)
    memory, key = b.parameters
    rest = b.variable(MemoryRecord(b, memory).user_data)
    with b.forever():
        entry = UserData(b, rest.get())
        b.leave_if(entry.base.eq(0))
        with b.if_(entry.key.eq(key)):
            b.return_(entry.data)
        rest.set(entry.next)
    b.return_(0)

    b = function("memory_set_user_data", 4)
    memory, key, data, _ = b.parameters  # The last is a destructor, and the memory is never destroyed.
    entry = UserData(b, b.call_c("malloc", POINTER, b.constant(UserData.SIZE)))
    entry.key, entry.data = key, data
    entry.next = MemoryRecord(b, memory).user_data
    MemoryRecord(b, memory).user_data = entry.base
    return made
