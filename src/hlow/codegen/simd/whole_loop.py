"""A loop of short trips as one function, with its kernels inlined and its small buffers in registers."""

from __future__ import annotations

from typing import NamedTuple

from hlow.codegen.control import StepEmitter
from hlow.codegen.generator import Generator
from hlow.codegen.kernels import Launch, clear_memo
from hlow.codegen.stopwatch import RunRecord, Stopwatch
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I64, POINTER, Type, Value
from hlow.plan.thunks import Buffer, Copy, Run, Thunk, While, WholeLoop, buffers_in, buffers_of, walk


class LoopKernel(NamedTuple):
    launch: Launch
    buffers: list[Buffer]  # The run's record follows them.
    scratch_bytes: int


class _Inliner(StepEmitter[Thunk, Buffer]):
    def __init__(self, loop: While, in_registers: list[Buffer], generator: Generator[Launch]) -> None:
        self.generator = generator
        self.b = b = Builder(generator.unit, "loop", [POINTER, I64, POINTER])
        table, _, self.scratch = b.parameters
        self.buffers = buffers_in([loop])
        changed = {buffer for _, written in map(buffers_of, walk([loop])) for buffer in written}
        outside = {buffer: b.load(POINTER, table, n) for n, buffer in enumerate(self.buffers)}
        local = {each: b.local(I8, each.nbytes) for each in in_registers}
        self.pointers = outside | local
        self.stopwatch = Stopwatch(RunRecord(b, b.load(POINTER, table, len(self.buffers))))

        for buffer in local:  # One that changes and is not state lives within a trip, so it is never copied.
            if buffer in loop.state or buffer not in changed:
                b.copy(local[buffer], outside[buffer], buffer.nbytes)
        self.emit_steps([loop])
        for buffer in local:
            if buffer in loop.state and buffer in changed:
                b.copy(outside[buffer], local[buffer], buffer.nbytes)
        self.stopwatch.close()

    def read(self, cell: Buffer, type: Type) -> Value:
        return self.b.load(type, self.pointers[cell])

    def end_of_body(self, loop: While) -> None:
        assert loop.whole  # as is every loop inside one
        is_cancelled = self.stopwatch.spend(int(loop.whole.cycles))
        self.b.return_if(is_cancelled, unlikely=True)

    def perform(self, step: Thunk) -> None:
        match step:
            case Run():
                self._run(step)
            case Copy():
                self.b.copy(self.pointers[step.target], self.pointers[step.source], step.target.nbytes)

    def _run(self, run: Run) -> None:
        b, buffers = self.b, run.operands + run.results
        table = b.local(POINTER, len(buffers))
        for n, buffer in enumerate(buffers):
            b.store(self.pointers[buffer], table, n)
        for launch in self.generator.kernel(run.node).launches:
            launch.function.inline = True
            if launch.tasks > 1:
                clear_memo(b, self.scratch)
            with b.loop(0, launch.tasks) as task:
                b.call(launch.function, table, task, self.scratch)


def loop_kernel(loop: While, whole: WholeLoop, generator: Generator[Launch]) -> LoopKernel:
    kernels = [generator.kernel(thunk.node) for thunk in walk([loop]) if isinstance(thunk, Run)]
    assert not any(kernel.resources for kernel in kernels)
    inlined = _Inliner(loop, whole.in_registers, generator)
    scratch_bytes = max((kernel.scratch_bytes for kernel in kernels), default=0)
    return LoopKernel(Launch(inlined.b.function, 1, whole.cycles), inlined.buffers, scratch_bytes)
