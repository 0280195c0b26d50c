"""Turns a plan and its kernels into the interpreter's table."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlow.codegen.generator import Generator
from hlow.codegen.kernels import MEMO_BYTES, External, Launch, Sizes, Table
from hlow.codegen.simd.whole_loop import loop_kernel
from hlow.hlo import costs
from hlow.hlo.ir import Node
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Function, Unit
from hlow.passes.fusion.fuse import copying_fusion
from hlow.plan.thunks import Buffer, Call, Conditional, Copy, Plan, Run, Thunk, While, grouped
from hlow.runtime.image import Code, Image, Static, StepInfo
from hlow.runtime.interpreter import POINTERS_OFFSET, Base, Opcode, TableHeader, TableStep
from hlow.runtime.joint_launch import OWNER_BYTES, joint_launch
from hlow.target.machine import MOST_CORES
from hlow.target.widths import launch_width

_Recipe = tuple[int, int]  # the fields of an `interpreter.Recipe`
_Row = Any  # a `TableStep` in ctypes, whose target is set late where that step is still to come

_WORKSPACE, _ARENA, _NULL = map(Base.OWN.source, range(3))
_COPY_TASK_BYTES = 1 << 16
_STEP_CYCLES = 20
_NO_CODE = Code([], {})
_ALIGNMENT = 128  # so that no two threads' scratch shares a pair of cache lines


class _Prepared(NamedTuple):
    launch: Launch
    recipes: list[_Recipe]
    info: StepInfo


def _own_name(function: Function) -> str:
    return function.name


def _round_up(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _copy_function(unit: Unit) -> Function:
    """Its buffers are the source, the target and the size."""
    b = Builder(unit, "copy", [POINTER, I64, POINTER])
    buffers, task, _ = b.parameters
    start = task * _COPY_TASK_BYTES
    source, target = (b.offset(b.load(POINTER, buffers, n), start) for n in range(2))
    size = b.cast("ptrtoint", b.load(POINTER, buffers, 2), I64)
    b.copy(target, source, b.op("smin", size - start, _COPY_TASK_BYTES))
    return b.function


class Assembler:
    def __init__(
        self,
        plan: Plan,
        generator: Generator[Launch],
        symbol_of: Callable[[Function], str] = _own_name,
        names: Mapping[Node, str] | None = None,
    ) -> None:
        self.plan, self.generator, self._symbol_of = plan, generator, symbol_of
        self._names = names or {}
        self.functions: dict[Function, None] = {}
        self._steps: list[_Row] = []
        self._recipes: list[_Recipe] = []
        self._statics: list[Static] = []
        self._static_numbers: dict[Hashable, int] = {}
        self._infos: dict[int, StepInfo] = {}
        self._calls: list[_Row] = []
        self._scratch_bytes = 0
        self._cycles = 0
        self._is_parallel = False
        self._last_shared: _Row | None = None  # the latest launch that other threads may work on
        starts = []
        for thunks in (plan.thunks, *plan.routines):
            starts.append(len(self._steps))
            self._sequence(thunks)
            self._add(Opcode.RETURN)
        for call in self._calls:
            call.target = starts[1 + call.target]

    def image(self, code: Code = _NO_CODE) -> Image:
        arena = _round_up(POINTERS_OFFSET + 8 * len(self._recipes))
        header = TableHeader.words(
            recipes=TableHeader.SIZE + TableStep.SIZE * len(self._steps),
            recipe_count=len(self._recipes),
            arena=arena,
            scratch=arena + _round_up(self.plan.arena_bytes),
            scratch_step=_round_up(MEMO_BYTES + self._scratch_bytes),
        )
        parts = [np.array(header, np.int64), *self._steps, np.array(self._recipes, np.int64)]
        table = np.frombuffer(b"".join(map(bytes, parts)), np.uint8)
        plan, is_parallel = self.plan, self._is_parallel
        return Image(code, table, self._statics, plan.arena_bytes, is_parallel, plan.donations, self._infos)

    def _static(self, static: Static) -> _Recipe:
        key = id(static) if isinstance(static, np.ndarray) else static
        if key not in self._static_numbers:
            self._static_numbers[key] = len(self._statics)
            self._statics.append(static)
        return Base.STATIC.source(self._static_numbers[key]), 0

    def _recipe(self, buffer: Buffer) -> _Recipe:
        if buffer.data is not None:
            return self._static(buffer.data)
        if buffer.kind == "temporary":
            return _ARENA, buffer.number
        return (Base.ARGUMENT if buffer.kind == "argument" else Base.RESULT).source(buffer.number), 0

    def _add(self, opcode: Opcode, recipes: Sequence[_Recipe] = (), **fields: int) -> _Row:
        self._steps.append(TableStep.ctype()(opcode=opcode, pointer=len(self._recipes), **fields))
        self._recipes += recipes
        self._cycles += _STEP_CYCLES
        return self._steps[-1]

    def _launch(self, launch: Launch, recipes: Sequence[_Recipe], info: StepInfo) -> None:
        self.functions[launch.function] = None
        self._infos[len(self._steps)] = info
        self._cycles += int(launch.cycles)
        width = self._width(launch)
        opcode = Opcode.COUNTED if launch.counter else Opcode.LAUNCH
        if launch.counter:
            self.functions[launch.counter] = None
            self._recipes.append(self._static(self._symbol_of(launch.counter)))
        self._is_parallel |= width > 1
        recipes = [self._static(self._symbol_of(launch.function)), *recipes]
        step = self._add(opcode, recipes, count=launch.tasks, width=width)
        if width > 1:
            self._last_shared = step

    def _width(self, launch: Launch) -> int:
        """Where sizes vary, there may be more tasks than at the bounds, since they are evened out."""
        tasks = MOST_CORES if launch.counter else launch.tasks
        return launch_width(self.generator.unit.machine, launch.cycles, tasks)

    def _announce(self, matrix: Buffer, width: int) -> None:
        """Has the threads that finish the last launch fetch this for the next. Nothing may be writing it."""
        if self._last_shared is not None and (matrix.kind == "argument" or matrix.data is not None):
            self._last_shared.target = len(self._recipes)
            self._recipes += [self._recipe(matrix), (_NULL, matrix.nbytes), (_NULL, width)]

    def _sequence(self, thunks: Sequence[Thunk]) -> None:
        for thunk, *beside in grouped(thunks):
            match thunk:
                case Run() if beside:
                    self._group([thunk, *beside])
                case Run():
                    self._run(thunk)
                case Copy():
                    self._copy(thunk)
                case While():
                    self._loop(thunk)
                case Conditional():
                    self._conditional(thunk)
                case Call():
                    self._calls.append(self._add(Opcode.CALL, target=thunk.routine))

    def _name(self, node: Node) -> str:
        return self._names.get(node) or node.name or node.op.name

    def _prepared(self, run: Run) -> list[_Prepared]:
        kernel = self.generator.kernel(run.node)
        recipes = [self._recipe(buffer) for buffer in run.operands + run.results + run.workspaces]
        for resource in kernel.resources[len(run.workspaces) :]:
            if isinstance(resource, Table | External):
                recipes.append(self._static(resource.data if isinstance(resource, Table) else resource))
            elif isinstance(resource, Sizes):
                assert self.plan.sizes
                recipes.append(self._recipe(self.plan.sizes))
            else:
                recipes.append((_WORKSPACE, 0))
        self._scratch_bytes = max(self._scratch_bytes, kernel.scratch_bytes)
        node, nbytes = run.node, sum(buffer.nbytes for buffer in {*run.operands, *run.results})
        info = StepInfo(f"{self._name(node)} {node.shape}", costs.flops(node), nbytes, costs.sources(node))
        later = info._replace(flops=0, nbytes=0)
        if run.phase:
            post, wait = kernel.launches
            info = (info if run.phase == "post" else later)._replace(name=f"{info.name}, {run.phase}")
            return [_Prepared(post if run.phase == "post" else wait, recipes, info)]
        return [_Prepared(launch, recipes, later if n else info) for n, launch in enumerate(kernel.launches)]

    def _run(self, run: Run) -> None:
        for launch, recipes, info in self._prepared(run):
            if launch.streams is not None and (width := self._width(launch)) > 1:
                self._announce(run.operands[launch.streams], width)
            self._launch(launch, recipes, info)

    def _group(self, runs: Sequence[Run]) -> None:
        """The first launches of all the kernels become one, then their second launches, and so on."""
        kernels, unit = [self._prepared(run) for run in runs], self.generator.unit
        infos = [launches[0].info for launches in kernels if launches]
        info = StepInfo(
            f"{infos[0].name}, and {len(infos) - 1} beside it",
            sum(each.flops for each in infos),
            sum(each.nbytes for each in infos),
            tuple(dict.fromkeys(line for each in infos for line in each.sources)),
        )
        scratch_bytes = _round_up(max(self.generator.kernel(run.node).scratch_bytes for run in runs))
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes + OWNER_BYTES)
        for phase in itertools.zip_longest(*kernels):
            recipes: list[_Recipe] = []
            members = []
            for launch, buffers, _ in filter(None, phase):
                self.functions[launch.function] = None
                members.append((launch, len(recipes)))
                recipes += [self._static(self._symbol_of(launch.function)), *buffers]
            launch, tasks = joint_launch(unit, members, scratch_bytes)
            self._launch(launch, [self._static(tasks), *recipes], info)
            info = info._replace(flops=0, nbytes=0)

    def _copy(self, copy: Copy) -> None:
        if copy.part:
            node = copying_fusion(*copy.part)
            return self._run(Run(node, [copy.source], [copy.target], [], self.generator.schedules.of(node)))
        unit, nbytes = self.generator.unit, copy.target.nbytes
        function = unit.shared("copy", lambda: _copy_function(unit))
        launch = Launch(function, tasks=-(-nbytes // _COPY_TASK_BYTES), cycles=copy.cycles)
        recipes = [self._recipe(copy.source), self._recipe(copy.target), (_NULL, nbytes)]
        self._launch(launch, recipes, StepInfo("copy", 0, 2 * nbytes, ()))

    def _loop(self, loop: While) -> None:
        if loop.whole:
            whole = loop_kernel(loop, loop.whole, self.generator)
            self._scratch_bytes = max(self._scratch_bytes, whole.scratch_bytes)
            info = StepInfo(f"{self._name(loop.node)} (whole loop)", 0, 0, costs.sources(loop.node))
            self._launch(whole.launch, [*map(self._recipe, whole.buffers), (_WORKSPACE, 0)], info)
            return
        start, cycles = len(self._steps), self._cycles
        self._sequence(loop.condition)
        leave = self._add(Opcode.BRANCH, [self._recipe(loop.predicate)])
        self._sequence(loop.body)
        self._add(Opcode.JUMP, target=start, count=self._cycles - cycles)
        leave.target = len(self._steps)

    def _conditional(self, choice: Conditional) -> None:
        selector, exits = [self._recipe(choice.selector)], []
        entries: list[_Row | None]  # the jump into each branch; a true selector falls into the first
        if choice.selector.nbytes == 1:
            entries = [None, self._add(Opcode.BRANCH, selector)]
        else:
            self._add(Opcode.SWITCH, selector, count=len(choice.branches) - 1)
            entries = [self._add(Opcode.JUMP) for _ in choice.branches]
        for entry, branch in zip(entries, choice.branches):
            if entry is not None:
                entry.target = len(self._steps)
            self._sequence(branch)
            exits.append(self._add(Opcode.JUMP))
        for jump in exits:
            jump.target = len(self._steps)
