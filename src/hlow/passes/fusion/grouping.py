"""Groups stages that share outer loops, so that they can run one tile at a time.

One group is open at a time, and takes in stages whose inputs are ready, so groups cannot form a cycle.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from hlow.hlo.exchanges import is_exchange
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.cost_model import Axes, CostModel, Group, Stage, Trial
from hlow.passes.fusion.in_place import memory_of
from hlow.passes.fusion.stages import Stages, is_large_temporary
from hlow.passes.fusion.unfused import Refusals

# LLVM's time grows faster than a function's length. So a group ends at a number of loops and loads, or else
# at a good place between two numbers of instructions.
_MAX_GROUP_COST = 1200
_ENOUGH_CODE, _MOST_CODE = 2400, 4000
_MAX_SIBLINGS = 24  # stages that are tried for sharing no more than an input
_TINY = 16  # elements
# A fusion cannot start until all that it reads has come from other devices. So exchanges count as done
# only this many bytes at a time, or one fusion could wait for every layer's weights, and hold them all.
_RECEIVED_BYTES = 1 << 22


class _Length:
    """Says when a group is long enough. It ends where few values are live, and a repeated stretch always at
    the same step, so that the groups are equal and share a kernel.

    What follows is not known yet, so it takes the first place that is as good as the best one lately.
    """

    def __init__(self) -> None:
        self._cost = self._code = 0
        self._best: tuple[int, str, int] | None = None
        self._has_ended = False

    def has_room_for(self, stage: Stage) -> bool:
        return not self._has_ended and self._cost <= _MAX_GROUP_COST and self._code + stage.code <= _MOST_CODE

    def add(self, stage: Stage, count_live: Callable[[], int]) -> None:
        self._cost += min(stage.cost, 8) + len(stage.reads)
        self._code += stage.code + len(stage.reads)
        if 2 * self._code >= _ENOUGH_CODE:
            place = count_live(), stage.node.op.name, stage.code
            if self._code < _ENOUGH_CODE:
                self._best = min(self._best or place, place)
            else:
                self._has_ended = place <= (self._best or place)


class _OpenGroup:
    """Finds the axes that a stage could share with the members. The cost model says whether that pays."""

    def __init__(self, seed: Stage, costs: CostModel) -> None:
        self._costs = costs
        self.members: Group = {}
        self.by_node: dict[Node, Stage] = {}
        self.readers: dict[Node, tuple[Stage, Axes]] = {}
        self._total_work = self._most_work = 0
        self._record(seed, tuple(costs.tileable_axes(seed)))

    def _record(self, stage: Stage, axes: Axes) -> None:
        self.members[stage] = axes
        self.by_node[stage.node] = stage
        self._total_work += stage.work
        self._most_work = max(self._most_work, stage.work)
        for node, read in stage.reads:
            self.readers.setdefault(node, (stage, read))

    def _links(self, stage: Stage) -> list[list[int | None]]:
        """For each value that ties the stage to the group: the stage's axis along each shared axis."""
        made = [
            (self.by_node[n], self.by_node[n].loops.result, read)
            for n, read in stage.reads
            if n in self.by_node
        ]
        shared = [(node, read) for node, read in stage.reads if node in self.readers]
        if not made and shared:
            node, read = max(shared, key=lambda pair: leaves(pair[0].shape)[0].size)
            swept = stage.matmul.rows * stage.matmul.depth if stage.matmul else stage.size
            if 2 * leaves(node.shape)[0].size >= swept:
                made = [(*self.readers[node], read)]
            elif self._is_twin(stage, other := self.readers[node][0]):
                made = [(other, other.loops.result, stage.loops.result or ())]
        return [
            [dict(zip(theirs or (), ours)).get(a) for a in self.members[other]]
            for other, theirs, ours in made
        ]

    @staticmethod
    def _is_twin(stage: Stage, other: Stage) -> bool:
        """Two matrices times one vector share no loop, but one launch can take a part of each."""
        return stage.is_wide_gemv and other.is_wide_gemv and stage.node.dims == other.node.dims

    def _shared_axes(self, stage: Stage) -> dict[int, int]:
        """Each of the group's axes that would stay shared, by its number, with the stage's axis along it."""
        seed, seed_axes = next(iter(self.members.items()))
        # Where an update in place writes is not known from its loops.
        if not seed_axes or stage.targets or seed.targets:
            return {}
        links, tileable = self._links(stage), self._costs.tileable_axes(stage)
        along = [{link[n] for link in links} for n in range(len(seed_axes))]
        agreed = {n: axis for n, axes in enumerate(along) for axis in tileable if axes == {axis}}
        agreed = {n: axis for n, axis in agreed.items() if stage.limits[axis] == seed.limits[seed_axes[n]]}
        return agreed if len(set(agreed.values())) == len(agreed) else {}

    def add(self, stage: Stage) -> str | None:
        """Takes the stage in, or says why not."""
        if any(target in self.by_node for target in stage.targets):
            return "an update in place must start from an array that is in memory"
        shared = self._shared_axes(stage)
        changed: Group = {}
        if len(shared) < len(next(iter(self.members.values()))) or stage.matmul:
            changed = {member: tuple(axes[n] for n in shared) for member, axes in self.members.items()}
        changed[stage] = tuple(shared.values())
        is_chain = any(node in self.by_node for node, _ in stage.reads)
        trial = Trial(stage, self.members, changed, self.readers, is_chain, self._total_work, self._most_work)
        reason = self._costs.reason_to_keep_apart(trial)
        if not reason:
            self.members.update(changed)
            self._record(stage, changed[stage])
        return reason


def _can_wait(stage: Stage) -> bool:
    """Whether it is tiny, and keeps nothing large alive while it waits for others to share its launch."""
    return stage.size <= _TINY and not any(is_large_temporary(node) for node, _ in stage.reads)


class _Updates:
    """Holds back an update in place while its target has still to be read, or it would need a copy."""

    def __init__(self, stages: dict[Node, Stage]) -> None:
        self._targets = {node: [*map(memory_of, x.targets)] for node, x in stages.items() if x.targets}
        # For each target's memory: the stages that will read it, and the updates that wait for them.
        self._readers: dict[Node, set[Node]] = {x: set() for each in self._targets.values() for x in each}
        self._waiting: dict[Node, list[Node]] = {}
        for stage in stages.values() if self._readers else ():
            for memory in self._memories_read(stage):
                self._readers[memory].add(stage.node)
        self.held: OrderedDict[Node, int] = OrderedDict()  # each with its turn
        self._turns = itertools.count()
        self._nearly_free: set[Node] = set()

    def _memories_read(self, stage: Stage) -> set[Node]:
        return {memory for node, _ in stage.reads if (memory := memory_of(node)) in self._readers}

    def would_spoil(self, node: Node) -> bool:
        return node in self._targets and any(
            len(self._readers[memory]) > (node in self._readers[memory]) for memory in self._targets[node]
        )

    def hold(self, node: Node) -> None:
        self.held[node] = next(self._turns)
        for memory in self._targets[node]:
            self._waiting.setdefault(memory, []).append(node)

    def finish(self, stage: Stage) -> None:
        for memory in self._memories_read(stage) if self._readers else ():
            self._readers[memory].remove(stage.node)
            if len(self._readers[memory]) <= 1:
                self._nearly_free.update(self._waiting.get(memory, ()))

    def release(self) -> list[Node]:
        """Those whose targets have been read by now. If there is none, the first goes, with a copy."""
        free = [node for node in self._nearly_free if node in self.held and not self.would_spoil(node)]
        released = sorted(free, key=self.held.__getitem__) or [next(iter(self.held))]
        self._nearly_free.clear()
        for node in released:
            del self.held[node]
        return released


class _ReadyList:
    """Which of the stages, and of the nodes that stay outside them, have all their inputs."""

    def __init__(self, computation: Computation, found: Stages) -> None:
        stages = self.stages = found.stages
        self.has_many_results = computation.root.is_tuple
        nodes = [node for node in computation.nodes if node in stages or node in found.exposed]
        self.position = {node: n for n, node in enumerate(nodes)}
        self.needs: dict[Node, list[Node]] = {}
        self.followers: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._depth: dict[Node, int] = {}
        previous_effect = dict(zip(computation.effects[1:], computation.effects))
        for node in nodes:
            inputs = [*(stages[node].inputs if node in stages else node.operands), previous_effect.get(node)]
            needs = self.needs[node] = [x for x in dict.fromkeys(inputs) if x in self.followers]
            for earlier in needs:
                self.followers[earlier].append(node)
            self._depth[node] = max((self._depth[earlier] for earlier in needs), default=0) + (node in stages)
        self.waiting = {node: len(needs) for node, needs in self.needs.items()}
        self.unread = {node: len(followers) for node, followers in self.followers.items()}
        self.done: set[Node] = set()
        self._queue: list[tuple[bool, int, int, Node]] = []
        self._received_bytes = 0
        self._held_exchanges: list[Node] = []
        self.updates = _Updates(stages)
        self._release(nodes)

    def _release(self, candidates: Iterable[Node]) -> list[Node]:
        released = [node for node in candidates if not self.waiting[node]]
        for node in released:
            if is_exchange(node) and not node.is_tuple and node.has_effect:
                self._received_bytes += node.array.nbytes
                if self._received_bytes > _RECEIVED_BYTES:
                    self._held_exchanges.append(node)
                    continue
            # Shallow work goes first, so that the side inputs of a chain are ready when its group is open.
            heapq.heappush(self._queue, (node in self.stages, self._depth[node], self.position[node], node))
        return released

    def __iter__(self) -> Iterator[Node]:
        """The next node that is ready, until all are finished."""
        while self._queue or self._held_exchanges or self.updates.held:
            if not self._queue and self._held_exchanges:
                self._received_bytes = self._held_exchanges[-1].array.nbytes
                yield self._held_exchanges.pop()
            elif not self._queue:
                yield from (node for node in self.updates.release() if node not in self.done)
            elif (node := heapq.heappop(self._queue)[-1]) not in self.done:
                if self.updates.would_spoil(node):
                    self.updates.hold(node)
                else:
                    yield node

    def finish(self, node: Node) -> list[Node]:
        """Gives the nodes that were waiting only for this one."""
        self.done.add(node)
        for earlier in self.needs[node]:
            self.unread[earlier] -= 1
        for follower in self.followers[node]:
            self.waiting[follower] -= 1
        return self._release(self.followers[node])

    def finish_stage(self, stage: Stage) -> list[Node]:
        """Gives the stages that are ready and read either this one or one of its inputs."""
        self.updates.finish(stage)
        nearby = self.finish(stage.node)
        for read, _ in stage.reads:
            if len(self.followers[read]) <= _MAX_SIBLINGS:
                nearby += self.followers[read]
        return [node for node in nearby if node in self.stages and not self.waiting[node]]

    def tiny_stages(self) -> list[Node]:
        """Those that are ready, unless there is much to search."""
        if len(self._queue) > _MAX_SIBLINGS:
            return []
        return [node for *_, node in self._queue if node in self.stages and _can_wait(self.stages[node])]


def _grow_group(seed: Stage, ready: _ReadyList, costs: CostModel, refusals: Refusals | None) -> Group:
    group, length = _OpenGroup(seed, costs), _Length()

    def count_live() -> int:
        return sum(ready.unread[node] > 0 for node in group.by_node)

    def reason_to_leave_out(stage: Stage) -> str | None:
        if ready.updates.would_spoil(stage.node):
            return "its target has still to be read"
        return group.add(stage) if length.has_room_for(stage) else "the fusion has reached its largest size"

    fresh = ready.finish_stage(seed)
    length.add(seed, count_live)
    if ready.has_many_results and _can_wait(seed):
        fresh += ready.tiny_stages()  # Unrelated ones share a launch too, as in a loop's body.
    candidates: list[tuple[bool, int, Node]] = []
    while fresh or candidates:
        for node in fresh:
            heapq.heappush(candidates, (bool(ready.stages[node].targets), ready.position[node], node))
        node, fresh = heapq.heappop(candidates)[-1], []
        if node in ready.done:
            continue
        stage = ready.stages[node]
        if not (reason := reason_to_leave_out(stage)):
            fresh = ready.finish_stage(stage)
            length.add(stage, count_live)
        elif refusals is not None:
            refusals[node, seed.node] = reason
    if refusals is not None:
        for late in (x for member in group.by_node for x in ready.followers[member] if ready.waiting[x]):
            refusals[late, seed.node] = next(x for x in ready.needs[late] if x not in ready.done)
    return group.members


def group_stages(
    computation: Computation, found: Stages, costs: CostModel, refusals: Refusals | None = None
) -> list[Group | Node]:
    """The groups, and the nodes that stay outside them, in an order in which they can run."""
    ready = _ReadyList(computation, found)
    order: list[Group | Node] = []
    for seed in ready:
        if seed in found.stages:
            order.append(_grow_group(found.stages[seed], ready, costs, refusals))
        else:
            order.append(seed)
            ready.finish(seed)
    return order
