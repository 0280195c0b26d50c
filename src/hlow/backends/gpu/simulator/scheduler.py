"""Runs a grid on one host thread.

A block takes its turn warp by warp, each until its lanes wait at a barrier. Ordinary blocks run one after
another. Those of a cooperative launch take turns in rounds, and a thread gives up its turn at each atomic.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.backends.gpu.simulator import fibres
from hlow.backends.gpu.simulator.state import (
    PAYLOAD_BYTES,
    Fault,
    RegionRecord,
    Runtime,
    Space,
    Thread,
    ThreadStatus,
)
from hlow.kernel.ir import BOOL, I16, I32, I64, POINTER, VOID, Function, Unit, Value

# Rounds in which threads do nothing but poll, before that counts as waiting for ever.
_MOST_IDLE_ROUNDS = 20_000

# Undefined memory holds this byte, which makes a NaN of every float.
POISON = 0xFF


def _poison(b: Runtime, pointer: Value, nbytes: Value) -> None:
    b.call_c("memset", POINTER, pointer, b.constant(POISON, I32), nbytes)


def _stop_at_fault(b: Runtime, *result: int) -> None:
    b.return_if(b.state.fault.ne(0), *result, unlikely=True)


@contextmanager
def _shared_variables(b: Runtime) -> Iterator[tuple[Value, Value]]:
    variables = b.kernel.variables
    with b.loop(0, b.kernel.variable_count) as number:
        region = RegionRecord(b, variables, number)
        with b.if_(region.space.eq(Space.SHARED)):
            yield region.start, region.nbytes


def _call_kernel(b: Runtime) -> None:
    b.call_pointer(b.kernel.entry, VOID, b.state.arguments)


def _thread_main(unit: Unit) -> Function:
    b = Runtime(unit, "thread_main", [])
    _call_kernel(b)
    b.state.line = 0
    b.state.idle_rounds = 0
    fibres.suspend(b, ThreadStatus.FINISHED)
    return b.function


def _meeting(unit: Unit) -> Function:
    """(block, first, stop, status) -> whether these threads all wait in that way, at one line.

    If some do, and the others can never join them, that is a fault. GPUs let a barrier or a shuffle go on
    without finished threads, but OpenCL does not, so a checked launch counts them.
    """
    b = Runtime(unit, "meeting", [POINTER, I64, I64, I64], I64)
    block, first, stop, wanted = b.parameters
    leader = b.variable(-1)
    with b.loop(first, stop) as number:
        status = Thread(b, block, number).status
        b.return_if(status.eq(ThreadStatus.PAUSED), 0)
        leader.set(b.select(status.eq(wanted) & (leader.get() < 0), number, leader.get()))
    b.return_if(leader.get() < 0, 0)
    line, unchecked = Thread(b, block, leader.get()).line, b.state.regions.eq(0)
    with b.loop(first, stop) as number:
        own_line = Thread(b, block, number).line
        with b.if_(own_line.ne(line) & ~(own_line.eq(0) & unchecked), unlikely=True):
            at_barrier = wanted.eq(ThreadStatus.AT_BARRIER)
            b.state.fault = b.select(at_barrier, b.constant(Fault.DIVERGENT_BARRIER), Fault.DIVERGENT_WARP)
            b.state.thread_id = leader.get()
            b.state.line = line
            b.state.fault_other = number
            b.state.fault_other_line = own_line
            b.return_(0)
    b.return_(1)
    return b.function


def _wake(b: Runtime, block: Value, first: Value | int, stop: Value, status: ThreadStatus) -> None:
    with b.loop(first, stop) as number:
        thread = Thread(b, block, number)
        with b.if_(thread.status.eq(status)):
            thread.status = ThreadStatus.READY


def _exchange(b: Runtime, block: Value, first: Value, stop: Value) -> None:
    with b.loop(0, b.state.warp) as lane:
        slot = b.offset(b.state.exchange, lane * PAYLOAD_BYTES)
        thread = Thread(b, block, b.op("smin", first + lane, stop - 1))
        with b.if_((first + lane < stop) & thread.status.eq(ThreadStatus.AT_EXCHANGE)):
            b.copy(slot, thread.payload, PAYLOAD_BYTES)
            thread.status = ThreadStatus.READY
        with b.else_():
            _poison(b, slot, b.constant(PAYLOAD_BYTES))


def _turn(unit: Unit) -> Function:
    """Runs a block as far as it can go. Returns whether it has more to do."""
    meeting = _meeting(unit)
    b = Runtime(unit, "turn", [POINTER], I64)
    (block,) = b.parameters
    threads, warp = b.state.threads, b.state.warp
    _wake(b, block, 0, threads, ThreadStatus.PAUSED)
    with b.forever():
        with b.loop(0, threads, warp) as first:
            stop = b.op("smin", first + warp, threads)
            with b.forever():
                with b.loop(first, stop) as number:
                    thread = Thread(b, block, number)
                    with b.if_(thread.status.eq(ThreadStatus.READY)):
                        b.state.thread_id = number
                        fibres.resume(b, thread)
                        _stop_at_fault(b, 0)
                b.leave_if(b.call(meeting, block, first, stop, int(ThreadStatus.AT_EXCHANGE)).eq(0))
                _exchange(b, block, first, stop)
            _stop_at_fault(b, 0)
        b.leave_if(b.call(meeting, block, 0, threads, int(ThreadStatus.AT_BARRIER)).eq(0))
        _wake(b, block, 0, threads, ThreadStatus.AT_BARRIER)
        b.state.idle_rounds = 0
        b.tick()
    with b.loop(0, threads) as number:
        b.return_if(Thread(b, block, number).status.eq(ThreadStatus.PAUSED), 1)
    b.return_(0)
    return b.function


def _reserve(b: Runtime, nbytes: Value) -> Value:
    """Only the pages that get used cost anything."""
    with b.if_(b.state.memory_bytes < nbytes):
        b.call_c("free", VOID, b.state.memory)
        b.state.memory = b.call_c("malloc", POINTER, nbytes)
        b.state.memory_bytes = nbytes
        with b.if_(b.state.memory.eq(0)):
            b.state.memory_bytes = 0
            b.state.fault = Fault.OUT_OF_MEMORY
            b.return_()
    return b.state.memory


def _run_fibres(unit: Unit) -> Function:
    main, turn = _thread_main(unit), _turn(unit)
    b = Runtime(unit, "run_fibres", [])
    blocks, threads, stack_bytes = b.state.blocks, b.state.threads, b.kernel.stack_bytes
    cooperative = b.state.cooperative.ne(0)
    resident = b.select(cooperative, blocks, 1)
    shared_bytes = b.variable(0)
    with _shared_variables(b) as (_, nbytes):
        shared_bytes.set(shared_bytes.get() + nbytes)
    # Each resident block has its threads' records, their stacks, and a copy of its shared memory.
    stacks_at, shared_at = threads * Thread.SIZE, threads * (stack_bytes + Thread.SIZE)
    block_bytes = (shared_at + shared_bytes.get() + 63) & -64  # whole cache lines
    memory = _reserve(b, resident * block_bytes)

    def swap_shared(block: Value, restore: bool) -> None:
        with b.if_(cooperative):
            saved = b.variable(b.offset(block, shared_at))
            with _shared_variables(b) as (start, nbytes):
                target, source = (start, saved.get()) if restore else (saved.get(), start)
                b.copy(target, source, nbytes)
                saved.set(b.offset(saved.get(), nbytes))

    with b.loop(0, blocks, resident) as first:
        with _shared_variables(b) as (start, nbytes):
            _poison(b, start, nbytes)
        with b.loop(0, resident) as place:
            block = b.offset(memory, place * block_bytes)
            swap_shared(block, restore=False)
            with b.loop(0, threads) as number:
                top = b.offset(block, stacks_at + (number + 1) * stack_bytes)
                fibres.prepare(b, Thread(b, block, number), top, main)
        b.state.turn_start = b.tick()
        b.state.idle_rounds = 0
        with b.forever():
            unfinished = b.variable(0, BOOL)
            with b.if_(cooperative):
                b.state.round_start = b.tick()
            with b.loop(0, resident) as place:
                block = b.offset(memory, place * block_bytes)
                b.state.block_id = first + place
                with b.if_(cooperative):
                    b.state.turn_start = b.tick()
                swap_shared(block, restore=True)
                unfinished.set(b.call(turn, block).ne(0) | unfinished.get())
                _stop_at_fault(b)
                swap_shared(block, restore=False)
            b.leave_if(~unfinished.get())
            b.state.idle_rounds += 1
            with b.if_(b.state.idle_rounds > _MOST_IDLE_ROUNDS):
                b.state.fault = Fault.DEADLOCK
                b.return_()
    return b.function


def _describe_grid_to_amd(b: Runtime, blocks: Value, threads: Value) -> None:
    packet, hidden = b.state.dispatch_packet, b.state.implicit_arguments
    for record, at, type, extent in (
        (packet, 4, I16, threads),
        (packet, 12, I32, blocks * threads),
        (hidden, 0, I32, blocks),
        (hidden, 12, I16, threads),
    ):
        for axis, size in enumerate((extent, b.constant(1), b.constant(1))):
            b.store(b.resize(size, type, False), b.offset(record, at), axis)


def launch(unit: Unit) -> Function:
    """(kernel, arguments, blocks, threads, cooperative) -> a Fault."""
    run_fibres = _run_fibres(unit)
    b = Runtime(unit, "launch", [POINTER, POINTER, I64, I64, I64], I64)
    kernel, arguments, blocks, threads, cooperative = b.parameters
    b.state.kernel, b.state.arguments = kernel, arguments
    b.state.blocks, b.state.threads, b.state.cooperative = blocks, threads, cooperative
    b.state.warp = b.kernel.warp
    b.state.fault = Fault.NONE
    b.state.thread = 0
    b.state.round_start = b.tick()
    _describe_grid_to_amd(b, blocks, threads)
    with b.if_((b.kernel.waits | cooperative).ne(0)):
        b.call(run_fibres)
    with b.else_(), b.loop(0, blocks) as block:
        b.state.block_id = block
        with b.loop(0, threads) as thread:
            b.state.thread_id = thread
            _call_kernel(b)
    b.return_(b.state.fault)
    return b.function
