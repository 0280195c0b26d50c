"""Checks one memory access against the launch's regions, and against the earlier accesses to its bytes.

A stamp is a time, whether the access was atomic, and a thread. Blocks run in turn, so the time alone says
whether an access came before the last barrier, after it, or from another block.
"""

from __future__ import annotations

from hlow.backends.gpu.simulator import fibres
from hlow.backends.gpu.simulator.state import (
    Access,
    Fault,
    Kernel,
    OtherThread,
    Region,
    Runtime,
    Space,
    State,
    Thread,
)
from hlow.kernel.ir import I8, I64, POINTER, Function, Unit, Value

_TIME_SHIFT, _ATOMIC, _THREAD_MASK = 12, 1 << 11, (1 << 11) - 1


def _check_bytes(unit: Unit) -> Function:
    b = Runtime(unit, "check_bytes", [POINTER, I64, I64, POINTER, I64])
    pointer, nbytes, access, shadow, space = b.parameters
    thread, epoch = b.get(State.THREAD_ID), b.get(State.EPOCH)
    round_start, turn_start = b.get(State.ROUND_START), b.get(State.TURN_START)
    writes = access.eq(Access.WRITE) | access.eq(Access.ATOMIC_WRITE)
    atomic = access >= Access.ATOMIC_READ
    own = epoch << _TIME_SHIFT | thread | b.select(atomic, b.constant(_ATOMIC), 0)

    def from_another_block(stamp: Value) -> Value:
        time = stamp >> _TIME_SHIFT
        return space.eq(Space.GLOBAL) & (time >= round_start) & (time < turn_start)

    def is_unordered(stamp: Value) -> Value:
        concurrent = (stamp >> _TIME_SHIFT).eq(epoch) & (stamp & _THREAD_MASK).ne(thread)
        return concurrent | from_another_block(stamp)

    def report_if(condition: Value, fault: Fault, stamp: Value) -> None:
        with b.if_(condition, unlikely=True):
            other = b.select(
                from_another_block(stamp), int(OtherThread.OF_ANOTHER_BLOCK), stamp & _THREAD_MASK
            )
            b.set(State.FAULT_OTHER, other)
            fibres.abort(b, fault)

    def merged(stamp: Value) -> Value:
        """Whichever stamp the more later accesses would race with."""
        several = b.select(is_unordered(stamp), own | int(OtherThread.SEVERAL), own)
        return b.select(from_another_block(stamp), stamp, several)

    with b.loop(0, nbytes) as byte:
        stamps = b.offset(shadow, byte * 2, I64)
        written, read = b.load(I64, stamps, 0), b.load(I64, stamps, 1)
        # Threads may store equal values in one place, as tiles that are clamped at an edge do.
        unchanged = b.load(I8, pointer, byte).eq(b.load(I8, b.address(State.STAGED), byte))
        harmless = b.select((written & _ATOMIC).ne(0), atomic, access.eq(Access.WRITE) & unchanged)
        report_if(is_unordered(written) & ~harmless, Fault.RACE_WITH_WRITE, written)
        report_if(writes & is_unordered(read), Fault.RACE_WITH_READ, read)
        with b.if_(writes):
            b.store(merged(written), stamps, 0)
        with b.if_(access.eq(Access.READ)):
            b.store(merged(read), stamps, 1)
    return b.function


def check(unit: Unit) -> Function:
    """(pointer, bytes, alignment, Access, line). A write's value is staged first."""
    check_bytes = _check_bytes(unit)
    b = Runtime(unit, "check", [POINTER, I64, I64, I64, I64])
    pointer, nbytes, alignment, access, line = b.parameters
    address = b.cast("ptrtoint", pointer, I64)
    b.set(State.LINE, line)
    b.set(State.FAULT_ADDRESS, address)
    b.set(State.FAULT_BYTES, nbytes)
    b.set(State.FAULT_ACCESS, access)

    def lies_in(start: Value, size: Value) -> Value:
        return (address >= start) & (address - start <= size - nbytes)

    with b.if_((address & alignment - 1).ne(0), unlikely=True):
        fibres.abort(b, Fault.MISALIGNED)
    stack_bytes = b.of_kernel(Kernel.STACK_BYTES)
    with b.if_(lies_in(b.field(b.get(State.THREAD, POINTER), Thread.STACK_TOP) - stack_bytes, stack_bytes)):
        b.return_()
    with b.loop(0, b.get(State.REGION_COUNT)) as number:
        region = b.offset(b.get(State.REGIONS, POINTER), number * len(Region), I64)
        start = b.field(region, Region.START)
        with b.if_(lies_in(start, b.field(region, Region.BYTES))):
            space = b.field(region, Region.SPACE)
            with b.if_(space.ne(Space.CONSTANT)):
                shadow = b.offset(b.field(region, Region.SHADOW, POINTER), (address - start) * 2, I64)
                b.call(check_bytes, pointer, nbytes, access, shadow, space)
                b.return_()
            with b.if_(access.eq(Access.READ)):
                b.return_()
    fibres.abort(b, Fault.STRAY)
    return b.function
