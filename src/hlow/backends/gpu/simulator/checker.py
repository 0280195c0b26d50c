"""Checks one memory access against the launch's regions, and against the earlier accesses to its bytes.

A stamp is a time, whether the access was atomic, and a thread. Blocks run in turn, so the time alone says
whether an access came before the last barrier, after it, or from another block.
"""

from __future__ import annotations

from hlow.backends.gpu.simulator import fibres
from hlow.backends.gpu.simulator.state import Access, Fault, OtherThread, RegionRecord, Runtime, Space
from hlow.kernel.ir import I8, I64, POINTER, Function, Unit, Value
from hlow.kernel.structs import Field, Struct

_TIME_SHIFT, _ATOMIC, _THREAD_MASK = 12, 1 << 11, (1 << 11) - 1


class _Stamps(Struct):
    written = Field(I64)
    read = Field(I64)


def _check_bytes(unit: Unit) -> Function:
    b = Runtime(unit, "check_bytes", [POINTER, I64, I64, POINTER, I64])
    pointer, nbytes, access, shadow, space = b.parameters
    thread, epoch = b.state.thread_id, b.state.epoch
    round_start, turn_start = b.state.round_start, b.state.turn_start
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
            b.state.fault_other = other
            fibres.abort(b, fault)

    def merged(stamp: Value) -> Value:
        """Whichever stamp the more later accesses would race with."""
        several = b.select(is_unordered(stamp), own | int(OtherThread.SEVERAL), own)
        return b.select(from_another_block(stamp), stamp, several)

    with b.loop(0, nbytes) as byte:
        stamps = _Stamps(b, shadow, byte)
        written, read = stamps.written, stamps.read
        # Threads may store equal values in one place, as tiles that are clamped at an edge do.
        unchanged = b.load(I8, pointer, byte).eq(b.load(I8, b.state.staged, byte))
        harmless = b.select((written & _ATOMIC).ne(0), atomic, access.eq(Access.WRITE) & unchanged)
        report_if(is_unordered(written) & ~harmless, Fault.RACE_WITH_WRITE, written)
        report_if(writes & is_unordered(read), Fault.RACE_WITH_READ, read)
        with b.if_(writes):
            stamps.written = merged(written)
        with b.if_(access.eq(Access.READ)):
            stamps.read = merged(read)
    return b.function


def check(unit: Unit) -> Function:
    """(pointer, bytes, alignment, Access, line). A write's value is staged first."""
    check_bytes = _check_bytes(unit)
    b = Runtime(unit, "check", [POINTER, I64, I64, I64, I64])
    pointer, nbytes, alignment, access, line = b.parameters
    address = b.cast("ptrtoint", pointer, I64)
    b.state.line = line
    b.state.fault_address = address
    b.state.fault_bytes = nbytes
    b.state.fault_access = access

    def lies_in(start: Value, size: Value) -> Value:
        return (address >= start) & (address - start <= size - nbytes)

    with b.if_((address & alignment - 1).ne(0), unlikely=True):
        fibres.abort(b, Fault.MISALIGNED)
    stack_bytes = b.kernel.stack_bytes
    b.return_if(lies_in(b.cast("ptrtoint", b.thread.stack_top, I64) - stack_bytes, stack_bytes))
    with b.loop(0, b.state.region_count) as number:
        region = RegionRecord(b, b.state.regions, number)
        start = b.cast("ptrtoint", region.start, I64)
        with b.if_(lies_in(start, region.nbytes)):
            space = region.space
            with b.if_(space.ne(Space.CONSTANT)):
                shadow = b.offset(region.shadow, (address - start) * 2, I64)
                b.call(check_bytes, pointer, nbytes, access, shadow, space)
                b.return_()
            b.return_if(access.eq(Access.READ))
    fibres.abort(b, Fault.STRAY)
    return b.function
