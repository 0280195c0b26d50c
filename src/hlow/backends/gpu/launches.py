"""Lowers a plan and its kernels to the steps of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hlow.backends.artifact import Array
from hlow.backends.gpu.device import Entry
from hlow.backends.gpu.program import ARENA, DeviceCopy, DeviceLaunch, GpuProgram, GpuStep, MemoryRange
from hlow.backends.interface import Signature
from hlow.codegen.kernels import Table
from hlow.codegen.simt.kernels import GridKernel
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.rewrite import Code, inlined
from hlow.passes.loops.loop_form import OpenLoop
from hlow.plan.control import Repeat, Switch, WhileLoop
from hlow.plan.thunks import Buffer, Call, Conditional, Copy, Plan, Run, Thunk, While


def _trip_count(node: Node) -> int | None:
    """Of a loop whose counting has been fused."""

    def opened(value: Node) -> Node:
        if value.op is not ops.FUSION or value.is_tuple or value.dims:
            return value
        return inlined(value.attrs["to_apply"], list(map(opened, value.operands))).value

    loop = OpenLoop(node)
    loop.test = Code(opened(loop.test.value), loop.test.effects)
    loop.updates = {
        variable: opened(update) if variable.dtype.is_integer else update
        for variable, update in loop.updates.items()
    }
    loop.initial = {variable: opened(value) for variable, value in loop.initial.items()}
    return None if loop.test.effects else loop.trip_count()


def _holding(data: Array) -> Buffer:
    return Buffer(data.nbytes, "constant", data=data)


class LaunchLowering:
    def __init__(self, plan: Plan, kernel_of: Callable[[Node], GridKernel], signature: Signature) -> None:
        self.plan, self.kernel_of = plan, kernel_of
        # Each distinct launch, in the order of first use.
        self.launches = list(dict.fromkeys(x for run in plan.kernels for x in kernel_of(run.node).launches))
        self.numbers = {launch: number for number, launch in enumerate(self.launches)}
        self.first_result = 1 + len(signature.parameters)
        self.first_constant = self.first_result + len(signature.results)
        self.constants: dict[int, tuple[int, Array]] = {}
        self.barrier_word = np.zeros(1, np.uint32)

    def program(self, chip: str, binary: bytes) -> GpuProgram:
        plan = self.plan
        steps, *routines = (self.steps(thunks) for thunks in (plan.thunks, *plan.routines))
        entries = [
            Entry(x.function.name, int(x.blocks), int(x.threads), x.cooperative) for x in self.launches
        ]
        constants = [data for _, data in self.constants.values()]
        return GpuProgram(chip, entries, steps, routines, plan.arena_bytes, constants, plan.donations, binary)

    def place(self, buffer: Buffer) -> MemoryRange:
        nbytes = int(buffer.nbytes)
        if buffer.data is not None:
            number, _ = self.constants.setdefault(id(buffer.data), (len(self.constants), buffer.data))
            return MemoryRange(self.first_constant + number, 0, nbytes)
        if buffer.kind == "temporary":
            return MemoryRange(ARENA, int(buffer.number), nbytes)
        return MemoryRange(buffer.number + (1 if buffer.kind == "argument" else self.first_result), 0, nbytes)

    def steps(self, thunks: Sequence[Thunk]) -> list[GpuStep]:
        return [step for thunk in thunks for step in self.lower(thunk)]

    def lower(self, thunk: Thunk) -> Iterator[GpuStep]:
        match thunk:
            case Run():
                yield from self.run(thunk)
            case Copy() if thunk.target.nbytes:
                yield DeviceCopy([self.place(thunk.target), self.place(thunk.source)])
            case While():
                yield from self.loop(thunk)
            case Conditional():
                branches = [self.steps(branch) for branch in thunk.branches]
                yield Switch(self.place(thunk.selector), branches)
            case Call():
                yield thunk

    def run(self, run: Run) -> Iterator[GpuStep]:
        kernel = self.kernel_of(run.node)
        tables = [_holding(resource.data) for resource in kernel.resources if isinstance(resource, Table)]
        buffers = run.operands + run.results + run.workspaces + tables
        for launch in kernel.launches:
            used = [buffers[n] for n in launch.buffers]
            if launch.cooperative:
                used.append(_holding(self.barrier_word))
            yield DeviceLaunch(self.numbers[launch], list(map(self.place, used)))

    def loop(self, loop: While) -> Iterator[GpuStep]:
        """With a known trip count, the host never has to wait for a predicate."""
        trips = _trip_count(loop.node)
        last = loop.body[-1] if loop.body else None
        if trips is None:
            yield WhileLoop(self.steps(loop.condition), self.place(loop.predicate), self.steps(loop.body))
        elif isinstance(last, Conditional) and last.node is loop.node:
            # The body is a trip into twin buffers, a test, and then a trip back or else a copy back.
            untested = [
                x for x in loop.body[:-1] if not (isinstance(x, Run) and x.results == [last.selector])
            ]
            trip, (trip_back, copy_back) = self.steps(untested), last.branches
            yield Repeat(trips // 2, trip + self.steps(trip_back))
            if trips % 2:
                yield from trip + self.steps(copy_back)
        else:
            yield Repeat(trips, self.steps(loop.body))
