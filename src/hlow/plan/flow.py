"""The arrays that flow through a computation, with tuples and reshapes seen through, and their order."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.plan.overlap import InFlight
from hlow.plan.thunks import Part
from hlow.schedule.base import Schedule

_SAME_MEMORY = (ops.RESHAPE, ops.COPY, ops.OPT_BARRIER, ops.ADD_DEPENDENCY)


@dataclass(eq=False)
class FlowValue:
    shape: ArrayShape
    maker: Step | None = None
    constant: Node | None = None
    readers: list[Step] = field(default_factory=list)
    is_result: bool = False

    @property
    def finisher(self) -> Step | None:
        """The step after which it can be read."""
        return self.maker and (self.maker.wait or self.maker)


@dataclass(eq=False)
class Step:
    node: Node
    operands: list[FlowValue]
    results: list[FlowValue] = field(default_factory=list)
    # Result -> the operand that it is best computed on top of.
    updates: dict[int, int] = field(default_factory=dict)
    follows: list[Step] = field(default_factory=list)  # besides the makers of its operands
    # If it only starts its work: the step that waits for that, and so reads all that it still uses.
    wait: Step | None = None
    places: dict[FlowValue, list[int]] = field(init=False)  # of each value among the operands

    def __post_init__(self) -> None:
        self.places = {}
        for place, value in enumerate(self.operands):
            self.places.setdefault(value, []).append(place)

    @property
    def parts(self) -> list[Part | None]:
        """For each result, what is worth copying into its buffer, unless that is everything."""
        if self.node.op is ops.FUSION:
            stages = build.elements(self.node.attrs["to_apply"].root)
            needed = [stage.attrs.get("needed_dims", [stage.dims])[0] for stage in stages]
        else:
            needed = list(self.node.attrs.get("needed_dims", ()))
        pairs = itertools.zip_longest(leaves(self.node.shape), needed)
        return [Part(shape, dims) if dims and dims != shape.dims else None for shape, dims in pairs]


def _element_starts(shape: Shape) -> list[int]:
    """Where each element of a tuple begins among its arrays, and where the last one ends."""
    assert isinstance(shape, TupleShape)
    return [0, *itertools.accumulate(len(leaves(element)) for element in shape.elements)]


def _receives_more(post: Step) -> bool:
    return sum(v.shape.nbytes for v in post.results) > sum(v.shape.nbytes for v in post.operands)


def _as_needed(
    steps: list[Step], before: dict[Step, set[Step]], urgent: list[Step], ends: list[Step]
) -> list[Step]:
    """Each step as late as can be, the longest chain first. So a weight is gathered just before its use."""
    position, depth = {step: n for n, step in enumerate(steps)}, dict.fromkeys(steps, 0)
    communicating: set[Step] = set()
    for step in steps:
        if step.wait or not communicating.isdisjoint(before[step]):
            communicating.add(step)
        depth[step] = 1 + max(map(depth.__getitem__, before[step]), default=0)
    order: dict[Step, None] = {}
    # Results that need no message are left for last, or to fill a wait.
    stack = [*urgent, *sorted(ends, key=lambda end: end not in communicating), *steps][::-1]
    while stack:
        if missing := [each for each in before[stack[-1]] if each not in order]:
            stack += sorted(missing, key=lambda each: (depth[each], -position[each]))
        else:
            order.setdefault(stack.pop())
    return list(order)


class Flow:
    inputs: list[FlowValue]
    results: list[FlowValue]

    def __init__(
        self,
        computation: Computation,
        schedule_of: Callable[[Node], Schedule],
        flow_of: Callable[[Computation], Flow],
    ) -> None:
        self.steps: list[Step] = []
        values: dict[Node, list[FlowValue]] = {}
        starts: dict[Node, list[int]] = {}
        # A barrier is a step that does nothing. What reads through it waits for all that goes into it.
        self._barriers: list[Step] = []
        behind: dict[Node, list[Step]] = {}
        for node in computation.nodes:
            through = [each for x in node.operands for each in behind.get(x, ())] if behind else []
            barriers = list(dict.fromkeys(through))
            if node.op is ops.OPT_BARRIER:
                makers = [value.finisher for value in values[node.operands[0]] if value.finisher]
                self._barriers.append(Step(node, [], follows=barriers + makers))
                behind[node] = self._barriers[-1:]
            elif barriers and node.op in (ops.TUPLE, ops.GET_TUPLE_ELEMENT, *_SAME_MEMORY):
                behind[node] = barriers
            if node.op is ops.GET_TUPLE_ELEMENT:
                source, index = node.operands[0], node.attrs["index"]
                if source not in starts:
                    starts[source] = _element_starts(source.shape)
                values[node] = values[source][starts[source][index] : starts[source][index + 1]]
            elif node.op is ops.TUPLE:
                values[node] = [value for operand in node.operands for value in values[operand]]
            elif node.op in _SAME_MEMORY:
                values[node] = values[node.operands[0]]
            elif node.op is ops.PARAMETER:
                values[node] = [FlowValue(leaf) for leaf in leaves(node.shape)]
            elif node.op in (ops.CONSTANT, ops.AFTER_ALL):
                values[node] = [FlowValue(node.array, constant=node)]
            else:
                step = Step(node, [value for operand in node.operands for value in values[operand]])
                step.follows = barriers
                step.results = values[node] = [FlowValue(leaf, step) for leaf in leaves(node.shape)]
                if node.op is ops.WHILE:
                    body = flow_of(node.attrs["body"])
                    for n, value in enumerate(body.results):
                        if value is body.inputs[n]:
                            step.results[n] = step.operands[n]
                        else:
                            step.updates[n] = n
                elif node.op is not ops.CONDITIONAL:
                    step.updates = dict(schedule_of(node).updates)
                self._add(step)
                if node.op is ops.CUSTOM_CALL and schedule_of(node).is_asynchronous:
                    read = [x for n, x in enumerate(step.operands) if n not in step.updates.values()]
                    step.wait = Step(node, read + step.results, follows=[step])
                    self._add(step.wait)
        self.inputs = [value for parameter in computation.parameters for value in values[parameter]]
        self.results = values[computation.root]
        for value in self.results:
            value.is_result = True

    def _add(self, step: Step) -> None:
        for value in step.places:
            value.readers.append(step)
        self.steps.append(step)

    def schedule(self, replaces: dict[FlowValue, FlowValue]) -> list[Step]:
        """An order that keeps little memory live, and reads a value before anything overwrites it.

        `replaces` maps a result to the input whose memory it should end up in.
        """
        steps = self._barriers + self.steps
        waits = {step.wait for step in self.steps if step.wait}
        effects = [step for step in self.steps if step.node.has_effect and step not in waits]
        before = {step: {*step.follows, *(v.finisher for v in step.operands if v.finisher)} for step in steps}
        for wait in waits:
            before[wait].discard(wait)
        if waits:
            urgent = [step for step in effects if not (step.wait and _receives_more(step))]
            steps = _as_needed(steps, before, urgent, [v.finisher for v in self.results if v.finisher])
        for earlier, later in zip(effects, effects[1:]):
            before[later].add(earlier)
        position = {step: n for n, step in enumerate(steps)}
        after: dict[Step, list[Step]] = {step: [] for step in steps}
        overwrites: dict[Step, list[FlowValue]] = {}
        watchers: dict[FlowValue, list[Step]] = {}
        for step in steps:
            for earlier in before[step]:
                after[earlier].append(step)
            overwrites[step] = [step.operands[n] for n in step.updates.values()]
            overwrites[step] += [replaces[value] for value in step.results if value in replaces]
            for value in overwrites[step]:
                watchers.setdefault(value, []).append(step)
        unread = {value: set(value.readers) for step in self.steps for value in step.operands}
        ready: list[tuple[int, int, int]] = []

        def offer(step: Step) -> None:
            if not before[step] and step not in waits:
                spoiled = [v for v in overwrites[step] if any(x is not step for x in unread.get(v, ()))]
                freed = {v for v in step.operands if v.maker and len(unread[v]) == 1 and not v.is_result}
                made = [v for v in step.results if v.maker is step and not v.is_result]
                # Steps that need no more memory go before those that do.
                turn = int(sum(v.shape.nbytes for v in made) > sum(v.shape.nbytes for v in freed))
                if waits and not freed:
                    turn = 1  # There is no hurry, and it may yet fill a wait.
                if step.wait and all(v.maker for v in step.operands):
                    turn = -1  # What has been computed to be sent leaves at once.
                heapq.heappush(ready, (sum(v.shape.nbytes for v in spoiled), turn, position[step]))

        for step in steps:
            offer(step)
        order: dict[Step, None] = {}
        in_flight = InFlight[Step]()
        while ready or in_flight:
            if ready and steps[ready[0][-1]] in order:
                heapq.heappop(ready)
                continue
            # A wait is put off only for work that spoils nothing. The next message may always leave first.
            other = steps[ready[0][-1]] if ready and not ready[0][0] else None
            if in_flight and (not other or in_flight.is_crowded() or in_flight.is_due() and not other.wait):
                step = in_flight.take()
            elif (step := steps[heapq.heappop(ready)[-1]]).wait:
                in_flight.post(step.wait, step.node)
            else:
                in_flight.run(step.node)
            order[step] = None
            changed = set(after[step])
            for later in after[step]:
                before[later].discard(step)
            for value in step.operands:
                unread[value].discard(step)
                if len(unread[value]) <= 1:
                    changed.update(unread[value], watchers.get(value, ()))
            for each in changed:
                offer(each)
        return [step for step in order if step.node.op is not ops.OPT_BARRIER]
