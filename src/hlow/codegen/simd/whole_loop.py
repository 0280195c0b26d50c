"""A loop of short trips as one function, with its kernels inlined and its small buffers in registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hlow.codegen.generator import Generator
from hlow.codegen.kernels import Launch, clear_memo
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, Value
from hlow.plan.thunks import Buffer, Conditional, Copy, Run, Thunk, While, buffers_of, walk

_SHORT_TRIP_CYCLES = 4_000
_MOST_THUNKS = 64
_LOCAL_BYTES = 128
_CYCLES_AT_A_TIME = 1 << 24


class LoopKernel(NamedTuple):
    """Runs a few milliseconds of trips, so that the program can be cancelled, and leaves the predicate."""

    launch: Launch
    buffers: list[Buffer]
    scratch_bytes: int


def _trip_cycles(thunks: Sequence[Thunk], generator: Generator) -> float | None:
    cycles = 10.0
    for thunk in thunks:
        if isinstance(thunk, Copy):
            cycles += thunk.target.nbytes / 16
        elif isinstance(thunk, Conditional):
            branches = [_trip_cycles(branch, generator) for branch in thunk.branches]
            if None in branches:
                return None
            cycles += max(filter(None, branches))
        elif isinstance(thunk, Run) and not (kernel := generator.kernel(thunk.node)).resources:
            cycles += sum(launch.cycles for launch in kernel.launches)
        else:
            return None
    return cycles


def _branch_taken(b: Builder, choice: Conditional, selector: Value) -> Value:
    if choice.selector.nbytes == 1:
        return b.cast("zext", b.load(I8, selector).eq(0), I32)
    return b.op("umin", b.load(I32, selector), len(choice.branches) - 1)


def loop_kernel(loop: While, generator: Generator) -> LoopKernel | None:
    trip = loop.condition + loop.body
    thunks = list(itertools.islice(walk(trip), _MOST_THUNKS + 1))
    cycles = _trip_cycles(trip, generator) if len(thunks) <= _MOST_THUNKS else None
    if cycles is None or cycles > _SHORT_TRIP_CYCLES:
        return None
    b = Builder(generator.unit, "loop", [POINTER, I64, POINTER])
    table, _, scratch = b.parameters
    buffers = list(dict.fromkeys(buffer for thunk in thunks for buffer in sum(buffers_of(thunk), [])))
    written = {buffer for thunk in thunks for buffer in buffers_of(thunk)[1]}
    outside = {buffer: b.load(POINTER, table, n) for n, buffer in enumerate(buffers)}
    local = {buffer: b.local(I8, buffer.nbytes) for buffer in buffers if 0 < buffer.nbytes <= _LOCAL_BYTES}
    pointers = outside | local

    def run(thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            if isinstance(thunk, Copy):
                b.copy(pointers[thunk.target], pointers[thunk.source], thunk.target.nbytes)
                continue
            if isinstance(thunk, Conditional):
                taken = _branch_taken(b, thunk, pointers[thunk.selector])
                for number, branch in enumerate(thunk.branches):
                    with b.if_(taken.eq(number)):
                        run(branch)
                continue
            assert isinstance(thunk, Run)
            own = b.local(POINTER, len(thunk.operands + thunk.results))
            for n, buffer in enumerate(thunk.operands + thunk.results):
                b.store(pointers[buffer], own, n)
            for launch in generator.kernel(thunk.node).launches:
                launch.function.inline = True
                if launch.tasks > 1:
                    clear_memo(b, scratch)
                with b.loop(0, launch.tasks) as task:
                    b.call(launch.function, own, task, scratch)

    for buffer in local:
        if buffer in loop.state or buffer not in written:
            b.copy(local[buffer], outside[buffer], buffer.nbytes)
    with b.loop(0, int(_CYCLES_AT_A_TIME // cycles)):
        run(loop.condition)
        b.leave_if(b.load(I8, pointers[loop.predicate]).eq(0))
        run(loop.body)
    for buffer in local:
        if buffer in written and (buffer in loop.state or buffer is loop.predicate):
            b.copy(outside[buffer], local[buffer], buffer.nbytes)
    kernels = [generator.kernel(thunk.node) for thunk in thunks if isinstance(thunk, Run)]
    scratch_bytes = max((kernel.scratch_bytes for kernel in kernels), default=0)
    return LoopKernel(Launch(b.function, 1, 2 * _CYCLES_AT_A_TIME), buffers, scratch_bytes)
