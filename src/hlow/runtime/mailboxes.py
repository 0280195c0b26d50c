"""How one worker is started, told that a caller has work for it, put to sleep and woken.

Its mail is one word: two flags, and for each team a small count of its rings. So one atomic addition both
rings and learns whether the worker needs waking, and the worker reads its mail without writing. Mail is only
a hint. A count that carries, or comes full circle, costs a needless look at a team, or one launch's help.
"""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct

TEAMS = 8  # callers that can have workers at once

_STARTED, _ASLEEP = 1, 2
_FLAGS = _STARTED | _ASLEEP
_COUNT_BITS = 7


class Mailbox(Struct):
    """It starts as zeros, and fills whole pairs of cache lines."""

    mail = Inline(I64)
    pool = Field(POINTER)
    mutex = Inline(I64, 16, word=16)
    condition = Inline(I64, 16)

    def rings(self) -> Value:
        return self.b.atomic_load(I64, self.mail) & ~_FLAGS

    def ring(self, team: Value, pool: Value, worker: Value) -> None:
        """`worker` points to the address of what a new thread runs, which is given the mailbox."""
        b = self.b
        before = b.atomic("add", self.mail, _one_ring(b, team))
        with b.if_((before & _FLAGS).ne(_STARTED), unlikely=True):
            b.call(_rouse(b.unit), self.base, pool, worker)

    def open(self) -> None:
        """By the worker itself. Nobody else uses these until it has said that it is asleep."""
        b, null = self.b, self.b.constant(0, POINTER)
        b.call_c("pthread_mutex_init", I32, self.mutex, null)
        b.call_c("pthread_cond_init", I32, self.condition, null)

    def sleep(self, seen: Value) -> None:
        """Unless the rings are no longer those seen. It may wake for no reason.

        No wake-up is lost. A ring either comes before the flag and is seen here, or after it and sees the
        flag. Whoever then clears the flag takes the mutex before signalling, and so only once the wait began.
        """
        b = self.b
        b.call_c("pthread_mutex_lock", I32, self.mutex)
        with b.if_((b.atomic("or", self.mail, b.constant(_ASLEEP)) & ~_FLAGS).eq(seen)):
            b.call_c("pthread_cond_wait", I32, self.condition, self.mutex)
        b.atomic("and", self.mail, b.constant(~_ASLEEP))
        b.call_c("pthread_mutex_unlock", I32, self.mutex)


def _one_ring(b: Builder, team: Value) -> Value:
    return b.op("shl", b.constant(1 << 64 - TEAMS * _COUNT_BITS), team * _COUNT_BITS)


def rings_of(b: Builder, team: Value) -> Value:
    """The bits of the mail that are this team's."""
    return _one_ring(b, team) * ((1 << _COUNT_BITS) - 1)


def _rouse(unit: Unit) -> Function:
    """If the system refuses a thread, it is not asked again, and the others do that one's share."""
    b = Builder(unit, "rouse", [POINTER] * 3)
    base, pool, worker = b.parameters
    mailbox = Mailbox(b, base)
    with b.if_((b.atomic("or", mailbox.mail, b.constant(_STARTED)) & _STARTED).eq(0)):
        mailbox.pool = pool
        b.call_c("pthread_create", I32, b.local(I64), b.constant(0, POINTER), b.load(POINTER, worker), base)
    with b.if_((b.atomic("and", mailbox.mail, b.constant(~_ASLEEP)) & _ASLEEP).ne(0)):
        b.call_c("pthread_mutex_lock", I32, mailbox.mutex)
        b.call_c("pthread_mutex_unlock", I32, mailbox.mutex)
        b.call_c("pthread_cond_signal", I32, mailbox.condition)
    return b.function
