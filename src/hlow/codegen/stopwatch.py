"""Counts the work that loops do, and asks the host every few milliseconds whether the program is to go on."""

from __future__ import annotations

from hlow.kernel.ir import I32, I64, POINTER, Operand, Value
from hlow.kernel.structs import Field, Struct

CANCELLED = 2  # as a status; a custom call that fails leaves 1
_CYCLES_BETWEEN_POLLS = 1 << 25


class RunRecord(Struct):
    status = Field(I32)  # first, since kernels are given the record's address as that of the status
    cycles_left = Field(I64)
    is_cancelled = Field(POINTER)  # null, or i32 f(context)
    context = Field(POINTER)
    threads = Field(I64)  # that the run may use; a kernel may do less spare work for fewer
    id = Field(I64)  # zero until the run calls one of XLA's handlers
    clean_up = Field(POINTER)  # null, or void f(to_clean), which is called if the run stops early
    to_clean = Field(POINTER)

    def start(self, is_cancelled: Value, context: Value, threads: Value) -> None:
        self.threads = self.b.op("smax", threads, 1)
        self.status = 0
        self.id = 0
        self.clean_up = 0
        self.cycles_left = _CYCLES_BETWEEN_POLLS
        self.is_cancelled = is_cancelled
        self.context = context


class Stopwatch:
    """Keeps the count in a register until it is closed."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.left = record.b.variable(record.cycles_left)

    def spend(self, cycles: Operand) -> Value:
        """Whether the program has just been cancelled."""
        record, b = self.record, self.record.b
        is_over = b.variable(0, I32)
        self.left.set(self.left.get() - cycles)
        with b.if_(self.left.get() < 0, unlikely=True):
            self.left.set(_CYCLES_BETWEEN_POLLS)
            ask, context = record.is_cancelled, record.context
            with b.if_(ask.ne(0)):
                is_over.set(b.call_pointer(ask, I32, context))
                record.status = is_over.get() * CANCELLED
        return is_over.get().ne(0)

    def close(self) -> None:
        self.record.cycles_left = self.left.get()
