"""Lowers a plan and its kernels to the steps of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hlow.backends.artifact import Array
from hlow.backends.gpu.device import Entry
from hlow.backends.gpu.program import ARENA, Place, Program, Step
from hlow.backends.interface import Signature
from hlow.codegen.kernels import Workspace
from hlow.codegen.simt.kernels import GridKernel
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.kernel.grid import GridLaunch
from hlow.passes.loops.control import Code, inlined
from hlow.passes.loops.loop_form import Loop
from hlow.plan.thunks import Buffer, Call, Conditional, Copy, Plan, Run, Thunk, While, walk

KernelOf = Callable[[Node], GridKernel]


def launches_of(plan: Plan, kernel_of: KernelOf) -> list[GridLaunch]:
    """Each distinct launch, in the order of first use."""
    thunks = walk([thunk for thunks in (plan.thunks, *plan.routines) for thunk in thunks])
    runs = (thunk for thunk in thunks if isinstance(thunk, Run))
    return list(dict.fromkeys(launch for run in runs for launch in kernel_of(run.node).launches))


def _trip_count(node: Node) -> int | None:
    """Of a loop whose counting has been fused."""

    def opened(value: Node) -> Node:
        if value.op is not ops.FUSION or value.is_tuple or value.dims:
            return value
        return inlined(value.attrs["to_apply"], list(map(opened, value.operands))).value

    loop = Loop(node)
    loop.test = Code(opened(loop.test.value), loop.test.effects)
    loop.updates = {
        variable: opened(update) if variable.dtype.is_integer else update
        for variable, update in loop.updates.items()
    }
    loop.initial = {variable: opened(value) for variable, value in loop.initial.items()}
    return None if loop.test.effects else loop.trip_count()


def _holding(data: Array) -> Buffer:
    return Buffer(data.nbytes, "constant", data=data)


class _Lowering:
    def __init__(self, kernel_of: KernelOf, launches: Sequence[GridLaunch], signature: Signature) -> None:
        self.kernel_of = kernel_of
        self.numbers = {launch: number for number, launch in enumerate(launches)}
        self.first_result = 1 + len(signature.parameters)
        self.first_constant = self.first_result + len(signature.results)
        self.constants: dict[int, tuple[int, Array]] = {}
        self.barrier_word = np.zeros(1, np.uint32)

    def constant(self, data: Array) -> Place:
        number, _ = self.constants.setdefault(id(data), (len(self.constants), data))
        return [self.first_constant + number, 0]

    def place(self, buffer: Buffer) -> Place:
        if buffer.data is not None:
            return self.constant(buffer.data)
        if buffer.kind == "temporary":
            return [ARENA, int(buffer.number)]
        return [buffer.number + (1 if buffer.kind == "argument" else self.first_result), 0]

    def steps(self, thunks: Sequence[Thunk]) -> list[Step]:
        return [step for thunk in thunks for step in self.lower(thunk)]

    def lower(self, thunk: Thunk) -> Iterator[Step]:
        match thunk:
            case Run():
                yield from self.run(thunk)
            case Copy() if thunk.target.nbytes:
                yield ["copy", self.place(thunk.target), self.place(thunk.source), int(thunk.target.nbytes)]
            case While():
                yield from self.loop(thunk)
            case Conditional():
                branches = [self.steps(branch) for branch in thunk.branches]
                yield ["switch", self.place(thunk.selector), thunk.selector.nbytes, branches]
            case Call():
                yield ["call", thunk.routine]

    def run(self, run: Run) -> Iterator[Step]:
        kernel, workspaces = self.kernel_of(run.node), iter(run.workspaces)
        buffers = run.operands + run.results
        for resource in kernel.resources:
            buffers.append(next(workspaces) if isinstance(resource, Workspace) else _holding(resource[0]))
        for launch in kernel.launches:
            used = [buffers[n] for n in launch.buffers]
            if launch.cooperative:
                used.append(_holding(self.barrier_word))
            yield ["launch", self.numbers[launch], list(map(self.place, used)), [int(x.nbytes) for x in used]]

    def loop(self, loop: While) -> Iterator[Step]:
        """With a known trip count, the host never has to wait for a predicate."""
        trips, last = _trip_count(loop.node), loop.body[-1] if loop.body else None
        if trips is None:
            yield ["while", self.steps(loop.condition), self.place(loop.predicate), self.steps(loop.body)]
        elif isinstance(last, Conditional) and last.node is loop.node:  # The body holds two trips.
            first = self.steps(
                [x for x in loop.body[:-1] if not (isinstance(x, Run) and x.results == [last.selector])]
            )
            yield ["repeat", trips // 2, first + self.steps(last.branches[0])]
            if trips % 2:
                yield from first + self.steps(last.branches[1])
        else:
            yield ["repeat", trips, self.steps(loop.body)]


def lower_launches(
    plan: Plan,
    kernel_of: KernelOf,
    launches: Sequence[GridLaunch],
    signature: Signature,
    chip: str,
    binary: bytes,
) -> Program:
    lowering = _Lowering(kernel_of, launches, signature)
    steps, *routines = (lowering.steps(thunks) for thunks in (plan.thunks, *plan.routines))
    return Program(
        chip,
        [Entry(x.function.name, int(x.blocks), int(x.threads), x.cooperative) for x in launches],
        steps,
        routines,
        int(plan.arena_bytes),
        [data for _, data in lowering.constants.values()],
        {n: buffer.number for n, buffer in enumerate(plan.results) if buffer.kind == "argument"},
        binary,
    )
