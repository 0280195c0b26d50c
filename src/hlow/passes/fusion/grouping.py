"""Groups stages that share outer loops, so that they can run one tile at a time.

One group is open at a time, and takes in stages whose inputs are ready, so groups cannot form a cycle.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from hlow.hlo import ops
from hlow.hlo.combiners import can_reorder
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.stages import Axes, Stage, Stages
from hlow.passes.fusion.unfused import Refusals
from hlow.target.machine import NOMINAL_CORES, Machine
from hlow.target.matrix_units import MOST_KEPT_WHOLE_BYTES, most_kept_bytes

# For each stage, in running order, its own axis along each of the group's shared axes.
Group = dict[Stage, Axes]

_SMALL_CYCLES = 8_000  # a stage this small need not be cut into tiles
_ENOUGH_TILES = 2 * NOMINAL_CORES
_LONG_RUN = 1024  # elements in a row that memory delivers at full speed
_MAX_GROUP_COST = 1200  # roughly, in instructions; LLVM is slow on long functions
_MAX_SIBLINGS = 24  # stages that are tried for sharing no more than an input
_TINY = 16  # elements
FAR_MORE_WORK = 50  # times
_DEEP = 64  # times its result's side; such a matmul is also cut along its depth
_LAUNCH_ELEMENTS = 4_000  # a launch takes as long as packing this many


def _tileable_axes(stage: Stage) -> list[int]:
    loops = stage.loops
    if stage.node.op is ops.SCATTER:
        numbers = stage.node.attrs["dims"]
        window = zip(numbers.operand_window(stage.node.operands[0].rank), numbers.window)
        ordered = {*loops.serial, *(axis for d, axis in window if d in numbers.index_map)}
        return [axis for axis, size in enumerate(loops.sizes) if size > 1 and axis not in ordered]
    can_split_sum = loops.reduced and stage.node.op in (ops.REDUCE, ops.DOT) and not stage.matmul
    whole = loops.serial + (() if can_split_sum and can_reorder(stage.node) else loops.reduced)
    if stage.matmul and stage.matmul.depth >= max(_DEEP * stage.node.array.size**0.5, 4096):
        whole = tuple(axis for axis in loops.reduced if loops.sizes[axis] > 1)[1:]
    return [axis for axis, size in enumerate(loops.sizes) if size > 1 and axis not in whole]


def _repeated_elements(stage: Stage, axes: Iterable[int]) -> int:
    """How much of a matmul's operands every core must take in, if only these axes can be cut."""
    matmul, sizes = stage.matmul, stage.loops.sizes
    if not matmul:
        return 0
    options = dict.fromkeys(matmul.row_axes, matmul.columns) | dict.fromkeys(matmul.column_axes, matmul.rows)
    return matmul.depth * min((options.get(axis, 0) for axis in axes if sizes[axis] > 1), default=0)


def _tile_count(stage: Stage, axes: Iterable[int]) -> float:
    """How many tiles these axes can make without cutting the stage's large arrays into short runs."""
    large = [(node, read) for node, read in stage.reads if 4 * leaves(node.shape)[0].size >= stage.size]
    if stage.loops.result and not stage.loops.reduced:
        large.append((stage.node, stage.loops.result))
    minor = {next((axis for axis in reversed(read) if axis != -1), -1) for _, read in large}
    return math.prod(max(stage.loops.sizes[axis] / (_LONG_RUN if axis in minor else 1), 1) for axis in axes)


def _unshared_packing(stage: Stage, axes: Axes) -> int:
    """The bytes of a matmul's packed operand that every tile needs whole."""
    matmul = stage.matmul
    if not matmul:
        return 0
    columns = matmul.columns / math.prod(stage.loops.sizes[a] for a in matmul.column_axes if a in axes)
    return int(columns * matmul.depth * stage.node.dtype.itemsize) if columns > 1 else 0


class OpenGroup:
    """Which stages can share axes is the same everywhere. `pays` decides here for cores with vectors."""

    tileable_axes = staticmethod(_tileable_axes)

    def __init__(self, seed: Stage, machine: Machine) -> None:
        self.machine = machine
        self.members: Group = {}
        self.by_node: dict[Node, Stage] = {}
        self.readers: dict[Node, tuple[Stage, Axes]] = {}
        self.cost = 0
        self.refusal = ""  # why the last stage on trial was turned away
        self._is_chain = False  # whether the stage on trial reads what the group makes
        self._record(seed, tuple(self.tileable_axes(seed)))

    def _record(self, stage: Stage, axes: Axes) -> None:
        self.members[stage] = axes
        self.by_node[stage.node] = stage
        self.cost += min(stage.cost, 8) + len(stage.reads)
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
        self._is_chain = bool(made)
        if not made and shared:
            node, read = max(shared, key=lambda pair: leaves(pair[0].shape)[0].size)
            swept = stage.matmul.rows * stage.matmul.depth if stage.matmul else stage.size
            if 2 * leaves(node.shape)[0].size >= swept:
                made = [(*self.readers[node], read)]
        return [
            [dict(zip(theirs or (), ours)).get(a) for a in self.members[other]]
            for other, theirs, ours in made
        ]

    def refuse(self, reason: str) -> bool:
        self.refusal = reason
        return False

    def _runs_well(self, stage: Stage, axes: Axes) -> bool:
        if stage.cycles <= _SMALL_CYCLES:
            return True
        everything = _tileable_axes(stage)
        if len(axes) == len(everything):
            return True
        repeated = _repeated_elements(stage, axes) - _repeated_elements(stage, everything)
        saved = 2 * sum(leaf.size for leaf in leaves(stage.node.shape)) if self._is_chain else 0
        if repeated > _LAUNCH_ELEMENTS + saved:
            return self.refuse("with shared tiles, every core would have to pack a matmul's whole operand")
        tiles = _tile_count(stage, axes)
        if tiles < min(_ENOUGH_TILES, _tile_count(stage, everything), stage.cycles / _SMALL_CYCLES):
            return self.refuse("the loops that they share give too few tiles to keep the cores busy")
        shares_rows = stage.matmul and set(axes) & set(stage.matmul.row_axes)
        rows_in_a_tile = min(24, tiles / 4) if shares_rows else 1
        result_bytes = sum(leaf.nbytes for leaf in leaves(stage.node.shape))
        room = max(self.machine.l2_bytes / 2, min(result_bytes / 64, 2**20))
        if result_bytes / tiles * rows_in_a_tile > room:
            return self.refuse("a tile along the loops that they share would not fit in the cache")
        return True

    def _updates_in_place(self, stage: Stage) -> bool:
        return bool(stage.targets or next(iter(self.members)).targets)

    def add(self, stage: Stage) -> bool:
        if any(target in self.by_node for target in stage.targets):
            return self.refuse("an update in place must start from an array that is in memory")
        if self.cost > _MAX_GROUP_COST:
            return self.refuse("the fusion has reached its largest size")
        links, tileable = self._links(stage), self.tileable_axes(stage)
        count = len(next(iter(self.members.values())))
        ours = [{link[shared] for link in links} for shared in range(count)]
        chosen = {
            n: axis for n, axes in enumerate(ours) if len(axes) == 1 for axis in tileable if axis in axes
        }
        if self._updates_in_place(stage) or len(set(chosen.values())) < len(chosen):
            chosen = {}
        trial = {stage: tuple(chosen.values())}
        if len(chosen) < count or stage.matmul:
            trial = {member: tuple(axes[n] for n in chosen) for member, axes in self.members.items()} | trial
        self.refusal = "the target's cost model finds them quicker apart"
        if not self.pays(stage, trial):
            return False
        self.members.update(trial)
        self._record(stage, trial[stage])
        return True

    def pays(self, stage: Stage, trial: Group) -> bool:
        """`trial` has the shared axes of the new stage, and of every member whose axes would change."""
        loses_axes = len(trial[stage]) < len(_tileable_axes(stage))
        if loses_axes and stage.cycles > max(
            _SMALL_CYCLES, FAR_MORE_WORK * sum(m.cycles for m in self.members)
        ):
            return self.refuse(
                "the reader does far more work, and a little preparation must not set its tiles"
            )
        if not trial[stage]:
            is_small = max(member.cycles for member in (stage, *self.members)) <= _SMALL_CYCLES
            if self._updates_in_place(stage):
                return is_small or self.refuse("a large update in place shares its loops with nothing")
            return is_small or self.refuse(
                "they have no outer loop in common, and are too large for one tile"
            )
        return all(self._runs_well(*member) for member in trial.items()) and self._packing_fits(trial)

    def _packing_fits(self, trial: Group) -> bool:
        """More may be kept where that saves storing something far larger."""
        largest = max(leaf.nbytes for stage in trial for leaf in leaves(stage.node.shape))
        room = max(most_kept_bytes(self.machine), min(largest / 8, 2 * MOST_KEPT_WHOLE_BYTES))
        packed = [_unshared_packing(*member) for member in trial.items()]
        fits = sum(packed) <= room and max(packed) <= MOST_KEPT_WHOLE_BYTES
        return fits or self.refuse(
            "every tile would need a matmul's whole operand, which is too large to keep"
        )


class _Schedule:
    """Which of the stages, and of the nodes that stay outside them, have all their inputs."""

    def __init__(self, computation: Computation, found: Stages) -> None:
        stages = self._stages = found.stages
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
        self.done: set[Node] = set()
        self._ready: list[tuple[bool, int, int, Node]] = []
        self._release(nodes)

    def _release(self, candidates: Iterable[Node]) -> list[Node]:
        released = [node for node in candidates if not self.waiting[node]]
        for node in released:
            # Shallow work goes first, so that the side inputs of a chain are ready when its group is open.
            heapq.heappush(self._ready, (node in self._stages, self._depth[node], self.position[node], node))
        return released

    def __iter__(self) -> Iterator[Node]:
        """The next node that is ready, until all are finished."""
        while self._ready:
            node = heapq.heappop(self._ready)[-1]
            if node not in self.done:
                yield node

    def finish(self, node: Node) -> list[Node]:
        """Gives the nodes that were waiting only for this one."""
        self.done.add(node)
        for follower in self.followers[node]:
            self.waiting[follower] -= 1
        return self._release(self.followers[node])

    def finish_stage(self, stage: Stage) -> list[Node]:
        """Gives the stages that are ready and read either this one or one of its inputs."""
        nearby = self.finish(stage.node)
        for read, _ in stage.reads:
            if len(self.followers[read]) <= _MAX_SIBLINGS:
                nearby += self.followers[read]
        return [node for node in nearby if node in self._stages and not self.waiting[node]]

    def tiny_stages(self) -> list[Node]:
        """Those that are ready, unless there is much to search."""
        if len(self._ready) > _MAX_SIBLINGS:
            return []
        return [node for *_, node in self._ready if node in self._stages and self._stages[node].size <= _TINY]


def group_stages(
    computation: Computation,
    found: Stages,
    open_group: Callable[[Stage], OpenGroup],
    refusals: Refusals | None = None,
) -> list[Group | Node]:
    """The groups, and the nodes that stay outside them, in an order in which they can run."""
    stages, schedule = found.stages, _Schedule(computation, found)
    order: list[Group | Node] = []
    for seed in schedule:
        if seed not in stages:
            order.append(seed)
            schedule.finish(seed)
            continue
        group = open_group(stages[seed])
        fresh = schedule.finish_stage(stages[seed])
        if computation.root.is_tuple and stages[seed].size <= _TINY:
            fresh += schedule.tiny_stages()  # Unrelated ones share a launch too, as in a loop's body.
        candidates: list[tuple[bool, int, Node]] = []
        while fresh or candidates:
            for node in fresh:
                heapq.heappush(candidates, (bool(stages[node].targets), schedule.position[node], node))
            node, fresh = heapq.heappop(candidates)[-1], []
            if node in schedule.done:
                continue
            if group.add(stages[node]):
                fresh = schedule.finish_stage(stages[node])
            elif refusals is not None:
                refusals[node, seed] = group.refusal
        if refusals is not None:
            for late in (
                x for member in group.by_node for x in schedule.followers[member] if schedule.waiting[x]
            ):
                refusals[late, seed] = next(x for x in schedule.needs[late] if x not in schedule.done)
        order.append(group.members)
    return order
