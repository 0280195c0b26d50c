"""Gives every value a buffer, in place where liveness allows, and lists the thunks."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.hlo.sizes import least
from hlow.plan.arena import assign_offsets
from hlow.plan.flow import Flow, FlowValue, Step
from hlow.plan.thunks import Buffer, Call, Conditional, Copy, MayShare, Part, Plan, Run, Thunk, While, walk
from hlow.schedule.base import Schedule

_LARGE_BYTES = 4096
# A computation is planned afresh for each user, so that it can work in place. A nest of shared ones would
# grow exponentially, so after this many repeated steps those with control flow become routines.
_REPEATED_STEPS = 10_000


class _Routine(NamedTuple):
    call: Call
    inputs: list[Buffer]
    results: list[Buffer]


Parts = Iterable[tuple[Buffer, Part | None]]  # what is enough to copy into each of these buffers


def _copies(moves: Iterable[tuple[Buffer, Buffer]], parts: Parts = ()) -> list[Thunk]:
    """Copies from each source to its target, which take effect as if all at once."""
    part_of = dict(parts)
    pending = {target: source for source, target in moves if source is not target and target.nbytes}
    readers = Counter(pending.values())
    free = [target for target in pending if not readers[target]]
    copies: list[Thunk] = []
    while pending:
        if not free:  # Only cycles are left.
            target, source = next(iter(pending.items()))
            pending[target] = Buffer(source.nbytes)
            copies.append(Copy(source, pending[target], part_of.get(target)))
            free.append(source)
        target = free.pop()
        source = pending.pop(target)
        copies.append(Copy(source, target, part_of.get(target)))
        readers[source] -= 1
        if source in pending and not readers[source]:
            free.append(source)
    return copies


class _Planner:
    def __init__(self, schedule_of: Callable[[Node], Schedule], may_share: MayShare | None) -> None:
        self.schedule_of, self._may_share = schedule_of, may_share
        self.routines: list[list[Thunk]] = []
        self._flows: dict[Computation, Flow] = {}
        self._routine_of: dict[Computation, _Routine] = {}
        self._planned: set[Computation] = set()
        self._repeated_steps = 0

    def reusable(self, node: Node) -> dict[int, Sequence[int]]:
        """Result -> the operands whose memory both the kernel and the back end let it take."""
        offered, may_share = self.schedule_of(node).reusable, self._may_share
        if may_share is None:
            return offered
        return {
            result: [n for n in operands if may_share(node, result, n)]
            for result, operands in offered.items()
        }

    def flow(self, computation: Computation) -> Flow:
        if computation not in self._flows:
            self._flows[computation] = Flow(computation, self.schedule_of, self.flow)
        return self._flows[computation]

    def discard(self) -> None:
        """Steps and their values point at each other, and would keep the whole module for the collector."""
        for flow in self._flows.values():
            for step in flow.steps:
                vars(step).clear()

    def plan(
        self,
        computation: Computation,
        inputs: list[Buffer],
        owned: Collection[Buffer],
        targets: list[Buffer],
        parts: Sequence[Part | None] = (),
    ) -> list[Thunk]:
        """Thunks that leave the computation's results in `targets`. They may overwrite the `owned` inputs."""
        flow = self.flow(computation)
        if computation in self._planned and any(step.node.op in _RULES for step in flow.steps):
            self._repeated_steps += len(flow.steps)
            if self._repeated_steps > _REPEATED_STEPS:
                return self.call(computation, inputs, targets)
        self._planned.add(computation)
        return _Scope(self, flow, inputs, owned, targets, parts).thunks

    def call(self, computation: Computation, inputs: list[Buffer], targets: list[Buffer]) -> list[Thunk]:
        """The same through the computation's routine, at the price of copying what goes in and out."""
        flow = self.flow(computation)
        if computation not in self._routine_of:
            own_inputs = [Buffer(value.shape.nbytes) for value in flow.inputs]
            results = [Buffer(value.shape.nbytes) for value in flow.results]
            self.routines.append(_Scope(self, flow, own_inputs, own_inputs, results).thunks)
            self._routine_of[computation] = _Routine(Call(len(self.routines) - 1), own_inputs, results)
        routine = self._routine_of[computation]
        # What a loop only passes on is already in its target, which may be read-only.
        unchanged = dict(zip(flow.inputs, inputs))
        sources = [unchanged.get(value, buffer) for value, buffer in zip(flow.results, routine.results)]
        return [*_copies(zip(inputs, routine.inputs)), routine.call, *_copies(zip(sources, targets))]

    def loop(self, step: Step, state: list[Buffer]) -> While:
        """Large state that a trip cannot update in place goes to a twin buffer, and back in the next trip."""
        test, body = step.node.attrs["condition"], step.node.attrs["body"]

        def check(buffers: list[Buffer], predicate: Buffer) -> list[Thunk]:
            return self.plan(test, buffers, (), [predicate])

        def trip(before: list[Buffer], after: list[Buffer]) -> list[Thunk]:
            return self.plan(body, before, [before[n] for n in step.updates], after, step.parts)

        predicate, thunks = Buffer(1), trip(state, state)
        copied = {thunk.target for thunk in thunks if isinstance(thunk, Copy)}
        twins = {buffer: Buffer(buffer.nbytes) for buffer in state if buffer in copied}
        twins = {buffer: twin for buffer, twin in twins.items() if buffer.nbytes >= _LARGE_BYTES}
        is_innermost = not any(isinstance(thunk, While) for thunk in walk(thunks))
        if twins and is_innermost and not test.effects:
            other, goes_on = [twins.get(buffer, buffer) for buffer in state], Buffer(1)
            branches = [trip(other, state), _copies(zip(other, state), zip(state, step.parts))]
            thunks = [*trip(state, other), *check(other, goes_on), Conditional(goes_on, branches, step.node)]
        return While(check(state, predicate), predicate, thunks, step.node, [state[n] for n in step.updates])


class _Scope:
    """Plans one computation to leave its results in `targets`. It may overwrite the `owned` inputs."""

    def __init__(
        self,
        planner: _Planner,
        flow: Flow,
        inputs: Sequence[Buffer],
        owned: Collection[Buffer],
        targets: list[Buffer],
        parts: Sequence[Part | None] = (),
    ) -> None:
        self.planner = planner
        self.thunks: list[Thunk] = []
        self.buffers = dict(zip(flow.inputs, inputs, strict=True))
        self.targets = set(targets)
        owned = set(owned)
        # The value in each buffer that this scope may write.
        self.tenant = {buffer: value for value, buffer in self.buffers.items() if buffer in owned}
        self._posted: dict[Step, Run] = {}  # by the step that waits for it
        self.unread: dict[FlowValue, int] = {}
        self.wanted = dict(zip(reversed(flow.results), reversed(targets)))
        order = flow.schedule({v: self.tenant[b] for v, b in self.wanted.items() if b in self.tenant})
        last_reader = {value: step for step in order for value in step.operands}
        for step in reversed(order):
            for result, operand in (self._best_reused(step, last_reader) | step.updates).items():
                new, old = step.results[result], step.operands[operand]
                if new in self.wanted and not self.wanted[new].is_short and last_reader[old] is step:
                    self.wanted.setdefault(old, self.wanted[new])
        for step in order:
            for value in step.places:
                self.unread[value] = self.unread.get(value, len(value.readers)) - 1
            if step in self._posted:
                self.thunks.append(replace(self._posted.pop(step), phase="wait"))
            else:
                _RULES.get(step.node.op, _Scope.run)(self, step)
        self.thunks += _copies(zip(map(self.buffer, flow.results), targets), zip(targets, parts))

    def _best_reused(self, step: Step, last_reader: dict[FlowValue, Step]) -> dict[int, int]:
        """Result -> an operand that could be made in the result's memory, and so take none of the arena."""
        if step.node.op in _RULES or not step.results:
            return {}
        dying = {
            operand: old.shape.nbytes
            for operand, old in enumerate(step.operands)
            if old.maker and last_reader[old] is step and not old.is_result
            if old.shape.nbytes >= _LARGE_BYTES
        }
        best = {}
        for result, operands in self.planner.reusable(step.node).items() if dying else ():
            nbytes = step.results[result].shape.nbytes
            if (operand := next((n for n in reversed(operands) if dying.get(n) == nbytes), None)) is not None:
                best[result] = operand
        return best

    def buffer(self, value: FlowValue) -> Buffer:
        if value not in self.buffers:
            assert value.constant is not None
            data = value.constant.value if "value" in value.constant.attrs else np.zeros((), np.bool_)
            self.buffers[value] = Buffer(value.shape.nbytes, "constant", data=data)
        return self.buffers[value]

    def is_spent(self, value: FlowValue) -> bool:
        """Whether nothing after the current step needs the value, and its buffer is ours to write."""
        is_ours = self.tenant.get(self.buffer(value)) is value
        return is_ours and not value.is_result and not self.unread.get(value, len(value.readers))

    def place(
        self,
        step: Step,
        result: int,
        shareable: Callable[[FlowValue], bool],
        choices: Iterable[Buffer] = (),
    ) -> Buffer:
        """Finds a buffer for a result. `shareable` tells whether it may lie on top of one of the operands."""
        value = step.results[result]

        def is_free(buffer: Buffer) -> bool:
            old = self.tenant.get(buffer)
            if old is None or old.maker is step:
                return old is None
            return self.is_spent(old) and (old not in step.places or shareable(old))

        options = [self.wanted[value]] if value in self.wanted else []
        if result in step.updates and self.is_spent(old := step.operands[step.updates[result]]):
            options.insert(0, self.buffer(old))
        buffer = next(filter(is_free, itertools.chain(options, choices)), None) or Buffer(value.shape.nbytes)
        self.buffers[value], self.tenant[buffer] = buffer, value
        return buffer

    def run(self, step: Step) -> None:
        schedule, reusable = self.planner.schedule_of(step.node), self.planner.reusable(step.node)

        def may_share(result: int, old: FlowValue) -> bool:
            places = step.places[old]
            if result in step.updates and places != [step.updates[result]]:
                return False
            return all(n in reusable.get(result, ()) for n in places)

        operands, results = [self.buffer(value) for value in step.operands], []
        spare = {
            n: old.shape.nbytes
            for n, old in enumerate(step.operands)
            if self.is_spent(old) and operands[n] not in self.targets
        }
        for result, value in enumerate(step.results):
            nbytes, allowed = value.shape.nbytes, reusable.get(result, ()) if spare else ()
            choices = (operands[n] for n in allowed if spare.get(n) == nbytes)
            results.append(self.place(step, result, partial(may_share, result), choices))
        if moves := [(operands[operand], results[result]) for result, operand in step.updates.items()]:
            self.thunks += _copies(moves, zip(results, step.parts))
        workspaces = [Buffer(each.nbytes) for each in schedule.workspaces]
        run = Run(step.node, operands, results, workspaces, schedule)
        self.thunks.append(run)
        if step.wait:
            # What a result had to start as may be a copy, and the original need not last.
            for result, operand in step.updates.items():
                operands[operand] = results[result]
            run.phase, self._posted[step.wait] = "post", run

    def loop(self, step: Step) -> None:
        initial = [self.buffer(value) for value in step.operands]

        def starts_only(place: int, old: FlowValue) -> bool:
            return step.places[old] == [place]

        state = list(initial)
        for n in step.updates:
            state[n] = self.place(step, n, partial(starts_only, n))
        self.thunks += _copies(((initial[n], state[n]) for n in step.updates), zip(state, step.parts))
        self.thunks.append(self.planner.loop(step, state))

    def conditional(self, step: Step) -> None:
        branches = step.node.attrs["branches"]
        if len(branches) == 1:
            return self.call(step)
        selector, *rest = step.operands
        given = []
        for branch in branches:
            count = len(self.planner.flow(branch).inputs)
            given.append(rest[:count])
            rest = rest[count:]
        repeated = {value for values in given for value, count in Counter(values).items() if count > 1}
        owned = [self.buffer(v) for v in step.operands[1:] if v not in repeated and self.is_spent(v)]
        results = [self.place(step, n, lambda old: old not in repeated) for n in range(len(step.results))]
        plans = [
            self.planner.plan(branch, [self.buffer(value) for value in values], owned, results, step.parts)
            for branch, values in zip(branches, given)
        ]
        self.thunks.append(Conditional(self.buffer(selector), plans, step.node))

    def call(self, step: Step) -> None:
        """A conditional of one branch is a call that was too large to inline."""
        inputs = [self.buffer(value) for value in step.operands[1:]]
        results = [self.place(step, n, lambda old: True) for n in range(len(step.results))]
        self.thunks += self.planner.call(step.node.attrs["branches"][0], inputs, results)


_RULES = {ops.WHILE: _Scope.loop, ops.CONDITIONAL: _Scope.conditional}


def _pair_donations(flow: Flow, donated: Collection[int], pinned: Mapping[int, int]) -> dict[int, int]:
    """Result -> the donated argument whose memory it takes: the one it updates, or else one of its size."""
    spare = {flow.inputs[n]: n for n in sorted(set(donated).difference(pinned.values()))}
    pairs = dict(pinned)
    origins: dict[FlowValue, FlowValue] = {}
    for step in flow.steps if spare else ():
        for result, operand in step.updates.items():
            origins[step.results[result]] = origins.get(step.operands[operand], step.operands[operand])
    for result, value in enumerate(flow.results):
        value = origins.get(value, value)
        if value in spare and result not in pairs:
            pairs[result] = spare.pop(value)
    by_shape: dict[ArrayShape, list[int]] = {}
    for value, n in reversed(spare.items()):
        by_shape.setdefault(value.shape, []).append(n)
    for result, value in enumerate(flow.results):
        if result not in pairs and by_shape.get(value.shape):
            pairs[result] = by_shape[value.shape].pop()
    return pairs


def make_plan(
    module: Module,
    schedule_of: Callable[[Node], Schedule],
    donated: Collection[int] = (),
    may_share: MayShare | None = None,
    pinned: Mapping[int, int] | None = None,
    rearrange: Callable[[Plan], None] = lambda plan: None,
) -> Plan:
    """`donated` numbers the argument arrays that the program may overwrite. `pinned` is as in `Options`.

    `rearrange` may change the order of the thunks before the arena is laid out.
    """
    planner = _Planner(schedule_of, may_share)
    flow = planner.flow(module.entry)
    arguments = [Buffer(value.shape.nbytes, "argument", n) for n, value in enumerate(flow.inputs)]
    varying = module.varying
    short = varying.result_rows if varying else {}
    donated = [n for n in donated if not varying or n not in varying.parameter_rows]
    pairs = _pair_donations(flow, donated, pinned or {})
    pairs = {result: n for result, n in pairs.items() if result not in short}
    shapes = list(leaves(module.entry.root.shape))
    may_end_early = {n for n, rows in short.items() if least(rows) < shapes[n].dims[0]}
    results = [
        arguments[pairs[n]] if n in pairs else Buffer(shape.nbytes, "result", n, is_short=n in may_end_early)
        for n, shape in enumerate(shapes)
    ]
    scope = _Scope(planner, flow, arguments, [arguments[n] for n in donated], results)
    plan = Plan(scope.thunks, results, planner.routines, sizes=varying and arguments[varying.sizes])
    assert not any(isinstance(x, Copy) and x.target.is_short for x in plan.thunks), "it would copy padding"
    rearrange(plan)
    plan.arena_bytes = assign_offsets(plan)
    planner.discard()
    return plan
