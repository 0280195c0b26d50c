"""Counts the work that loops do, and asks the host every few milliseconds whether the program is to go on."""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Operand, Value

CANCELLED = 2  # as a status; a custom call that fails leaves 1
_CYCLES_BETWEEN_POLLS = 1 << 25
# A run's record is 64-bit words. The first holds its status, an i32.
_CYCLES_LEFT, _IS_CANCELLED, _CONTEXT = 1, 2, 3


def start_record(b: Builder, record: Value, is_cancelled: Value, context: Value) -> None:
    """`is_cancelled` is null, or i32 f(context)."""
    b.store(b.constant(0, I32), record)
    for word, value in (
        (_CYCLES_LEFT, b.constant(_CYCLES_BETWEEN_POLLS)),
        (_IS_CANCELLED, is_cancelled),
        (_CONTEXT, context),
    ):
        b.store(value, b.offset(record, word, I64))


class Stopwatch:
    """Keeps the count in a register until it is closed."""

    def __init__(self, b: Builder, record: Value) -> None:
        self.b, self.record = b, record
        self.left = b.variable(b.load(I64, record, _CYCLES_LEFT))

    def spend(self, cycles: Operand) -> Value:
        """Whether the program has just been cancelled."""
        b, is_over = self.b, self.b.variable(0, I32)
        self.left.set(self.left.get() - cycles)
        with b.if_(self.left.get() < 0, unlikely=True):
            self.left.set(_CYCLES_BETWEEN_POLLS)
            ask, context = (b.load(POINTER, b.offset(self.record, n, I64)) for n in (_IS_CANCELLED, _CONTEXT))
            with b.if_(ask.ne(0)):
                is_over.set(b.call_pointer(ask, I32, context))
                b.store(is_over.get() * CANCELLED, self.record)
        return is_over.get().ne(0)

    def close(self) -> None:
        self.b.store(self.left.get(), self.record, _CYCLES_LEFT)
