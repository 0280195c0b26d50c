"""Native code for events, which any thread may use without the GIL.

jaxlib asks about one while it holds a lock that a thread with the GIL may be waiting for.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.frameworks.jax.pjrt.abi import DROP_EVENT, FINISH_EVENT, WHEN_READY, EventRecord, Waiter
from hlow.frameworks.jax.pjrt.native.code import Code
from hlow.kernel.ir import I32, POINTER, VOID, Function, Unit


@contextmanager
def _locked(event: EventRecord) -> Iterator[None]:
    b = event.b
    with b.forever():
        b.leave_if(b.atomic("xchg", event.lock, b.constant(1)).eq(0))
        b.call_c("sched_yield", I32)
    yield
    b.atomic("xchg", event.lock, b.constant(0))


def when_ready(unit: Unit) -> Function:
    """f(event, callback, argument) has `callback(error or null, argument)` called, perhaps at once."""
    b = Code(unit, WHEN_READY, [POINTER] * 3)
    handle, callback, argument = b.parameters
    event = EventRecord(b, handle)
    with b.if_(~b.is_ready(handle)):
        with _locked(event):
            is_early = ~b.is_ready(handle)
            with b.if_(is_early):
                waiter = Waiter(b, b.call_c("malloc", POINTER, b.constant(Waiter.SIZE)))
                waiter.callback, waiter.argument = callback, argument
                waiter.next = event.waiters
                event.waiters = waiter.base
        b.return_if(is_early)
    b.call_pointer(callback, VOID, b.error_of(handle), argument)
    return b.function


def finish(unit: Unit) -> Function:
    """f(event, error or null). The event keeps a copy of the error."""
    b = Code(unit, FINISH_EVENT, [POINTER] * 2)
    handle, error = b.parameters
    event = EventRecord(b, handle)
    with b.if_(error.ne(0)):
        event.error = b.copied_error(error)
    with _locked(event):
        b.atomic("xchg", event.is_ready, b.constant(1))
    rest = b.variable(event.waiters)
    with b.forever():
        waiter = Waiter(b, rest.get())
        b.leave_if(waiter.base.eq(0))
        b.call_pointer(waiter.callback, VOID, b.error_of(handle), waiter.argument)
        rest.set(waiter.next)
        b.call_c("free", VOID, waiter.base)
    return b.function


def drop(unit: Unit) -> Function:
    """f(event) gives up one reference."""
    b = Code(unit, DROP_EVENT, [POINTER])
    event = EventRecord(b, b.parameters[0])
    with b.if_(event.base.ne(b.state.ready)), b.if_(b.atomic("sub", event.references, b.constant(1)).eq(1)):
        b.call_c("free", VOID, event.error)
        b.call_c("free", VOID, event.base)
    return b.function
