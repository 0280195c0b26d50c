"""Native code for the two handles that start with a table of their own functions: errors and the memory."""

from __future__ import annotations

from hlow.frameworks.jax.pjrt.abi import Error, Memory, UserData
from hlow.frameworks.jax.pjrt.table import slot_symbol
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Type, Unit, Value


class Code(Builder):
    """A function that calls C and handles errors."""

    def c(self, name: str, result: Type, *args: Value) -> Value:
        return self.call_pointer(self.address_of(name), result, *args)

    @property
    def null(self) -> Value:
        return self.cast("inttoptr", self.constant(0), POINTER)

    def copied_error(self, error: Value) -> Value:
        """One for JAX to own. Any thread may destroy it, even after Python has ended."""
        nbytes = self.load(I64, error, Error.LENGTH) + 8 * len(Error)
        copy = self.c("malloc", POINTER, nbytes)
        self.copy(copy, error, nbytes)
        return copy

    def give_message(self, error: Value, message: Value, length: Value) -> None:
        self.store(self.offset(error, len(Error), I64), message)
        self.store(self.load(I64, error, Error.LENGTH), length)


def functions(unit: Unit) -> list[Function]:
    """Those that `abi.ERROR_FUNCTIONS` and `abi.MEMORY_FUNCTIONS` name."""
    named: dict[str, Function] = {}

    def function(name: str, pointers: int, result: Type = VOID) -> Code:
        b = Code(unit, name, [POINTER] * pointers, result)
        named[name] = b.function
        return b

    b = function("error_destroy", 1)
    b.c("free", VOID, *b.parameters)

    b = function("error_message", 3)
    b.give_message(*b.parameters)

    b = function("error_code", 1, I32)
    b.return_(b.cast("trunc", b.load(I64, b.parameters[0], Error.CODE), I32))

    function("error_payloads", 3)  # Our errors have none to visit.

    b = function("memory_get_user_data", 2, POINTER)
    memory, key = b.parameters
    entry = b.variable(b.load(POINTER, memory, Memory.USER_DATA))
    with b.forever():
        b.leave_if(entry.get().eq(0))
        with b.if_(b.load(POINTER, entry.get(), UserData.KEY).eq(key)):
            b.return_(b.load(POINTER, entry.get(), UserData.DATA))
        entry.set(b.load(POINTER, entry.get(), UserData.NEXT))
    b.return_(b.null)

    b = function("memory_set_user_data", 4)
    memory, key, data, _ = b.parameters  # The last is a destructor, and the memory is never destroyed.
    added = b.c("malloc", POINTER, b.constant(8 * len(UserData)))
    for field, value in zip(UserData, (key, data, b.load(POINTER, memory, Memory.USER_DATA))):
        b.store(value, added, field)
    b.store(added, memory, Memory.USER_DATA)

    for name, each in named.items():
        each.name = slot_symbol(name)
    return list(named.values())
