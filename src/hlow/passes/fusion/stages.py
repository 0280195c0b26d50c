"""Chooses the values that get loops of their own, the stages. Others are recomputed where they are read."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.iteration import VIEWS, has_loops, is_pointwise, rough_cost
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.cost_model import (
    LARGE_BYTES,
    Axes,
    Cone,
    CostModel,
    Stage,
    Use,
    Uses,
    moves_minor_axis,
)
from hlow.passes.fusion.in_place import first_overwrites, may_read_what_it_changes, memory_of, targets_of
from hlow.passes.fusion.operand_indices import preserved_axes

_CHEAP = 6  # instructions that are quicker to repeat than to store and load
_CHEAP_TRAFFIC = 1.6  # times its own size: what a cheap value may read
_SLIVER = 64  # times smaller
_MOST_SOURCES = 32  # that a cone lists; one with more is far from cheap anyway

_PARTS = (ops.SLICE, ops.DYNAMIC_SLICE, ops.GATHER)
_EMBEDDING = (ops.PAD, ops.CONCATENATE, ops.DYNAMIC_UPDATE_SLICE)


def is_scalar_constant(node: Node) -> bool:
    return node.op is ops.CONSTANT and node.array.size == 1 and node.attrs["value"] is not None


def is_large_temporary(node: Node) -> bool:
    """Whether freeing it early is worth a launch, which takes a small part of the time that making it did."""
    source = memory_of(node)
    while source.op is ops.GET_TUPLE_ELEMENT:
        source = source.operands[0]
    is_given = source.op in (ops.PARAMETER, ops.CONSTANT)
    return not is_given and sum(leaf.nbytes for leaf in leaves(node.shape)) >= LARGE_BYTES


def _is_fusible(node: Node) -> bool:
    return has_loops(node) and all(
        leaf.size and leaf.dtype is not dtypes.TOKEN for leaf in leaves(node.shape)
    )


def _cones(computation: Computation) -> dict[Node, Cone]:
    cones: dict[Node, Cone] = {}
    for node in computation.nodes:
        if not is_pointwise(node) or not _is_fusible(node):
            continue
        cost, nbytes, size = rough_cost(node), 0.0, node.array.size
        sources: set[Node] = set()
        for operand in dict.fromkeys(node.operands):
            cone, shape = cones.get(operand), operand.array
            is_inlined = cone and (cone.is_cheap or len(computation.users[operand]) == 1)
            if node.op is ops.BROADCAST or not cone or not is_inlined:
                cone = Cone(0, shape.nbytes, True, frozenset({operand}))
            sources |= cone.sources if len(sources) <= _MOST_SOURCES else set()
            if node.op is ops.REDUCE:
                cost += (cone.cost + 1) * max(shape.size // size, 1)
                nbytes += cone.nbytes
            else:
                cost += cone.cost
                nbytes += cone.nbytes * size / max(size, shape.size)
        reads_little = nbytes <= _CHEAP_TRAFFIC * size * max(node.dtype.itemsize, 4)
        cones[node] = Cone(cost, nbytes, cost <= _CHEAP and reads_little, frozenset(sources))
    return cones


class Stages:
    """The stages of a computation, each with what it reads."""

    def __init__(self, computation: Computation, costs: CostModel) -> None:
        self._costs = costs
        self.stages: dict[Node, Stage] = {}
        self.loaded: set[Node] = set()  # what stages read from memory
        self.exposed: set[Node] = {computation.root}  # what something other than a stage needs in memory
        self.reasons: dict[Node, str] = {}  # why a value that could be recomputed is stored
        self._users = computation.users
        self._uses: dict[Node, Uses] = {}
        self._position = {node: n for n, node in enumerate(computation.nodes)}
        self._overwritten_at = first_overwrites(computation)
        self._cautious: set[Stage] = set()  # updates that may read their targets in other places
        self._other_indices: dict[Hashable, int] = {}
        cones = _cones(computation)
        for node in reversed(computation.nodes):
            uses = self._uses.pop(node, {})
            if (uses or node in self.exposed or node.has_effect) and not is_scalar_constant(node):
                self._place(node, cones.get(node), uses)

    def _reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        """One that correctness demands, or else the cost model's."""
        if node.op is ops.IOTA:
            return None
        if not all(use.nesting.has_room_for(node) for use in uses.values()):
            return "the reader's expression would grow too deep"
        if node.op is not ops.BROADCAST and any(stage in self._cautious for stage, _ in uses):
            return "an update must be complete before its target changes"
        if self._would_be_read_late(node, uses):
            return "it is read from an array before that is updated in place"
        if self._would_keep_alive(node):
            return "it is a sliver of a large temporary, which can die once this is taken"
        if reason := self._costs.reason_to_store(node, cone, uses):
            return reason
        return "it is needed in memory anyway" if node in self.exposed and node.op not in VIEWS else None

    def _would_be_read_late(self, node: Node, uses: Uses) -> bool:
        """Whether it is a small part of an array that is overwritten before some use of it, as in a swap."""
        if node.op not in _PARTS or 2 * node.array.size > node.operands[0].array.size:
            return False
        overwritten_at = self._overwritten_at.get(memory_of(node.operands[0]), math.inf)
        return any(self._position[stage.node] > overwritten_at for stage, _ in uses)

    def _would_keep_alive(self, node: Node) -> bool:
        source = node.operands[0] if node.op in _PARTS else None
        if not source or is_pointwise(memory_of(source)) or not is_large_temporary(source):
            return False
        return len(self._users[source]) == 1 and _SLIVER * node.array.size <= source.array.size

    def _place(self, node: Node, cone: Cone | None, uses: Uses) -> None:
        is_exposed = node in self.exposed
        if node.op is ops.GET_TUPLE_ELEMENT and _is_fusible(node.operands[0]):
            self._uses.setdefault(node.operands[0], {}).update(uses)
            self.exposed.update(node.operands if is_exposed else ())
            self.loaded.update([node] if uses else ())
            return
        if cone and (reason := self._reason_to_store(node, cone, uses)):
            self.reasons[node] = reason
        is_loaded = not cone or node in self.reasons
        if not _is_fusible(node) or (node.op is ops.RESHAPE and (is_loaded or is_exposed)):
            self.exposed.add(node)  # A reshape of stored memory costs nothing.
            self.exposed.update(node.operands)
        elif is_loaded or is_exposed:
            self._start_stage(node)
        for (stage, axes), use in uses.items():
            if is_loaded:
                self.loaded.add(node)
                stage.reads.append((node, axes))
            else:
                stage.cost += rough_cost(node) * use.copies
                self._reach_operands(stage, node, axes, use, is_own=False)

    def _start_stage(self, node: Node) -> None:
        stage = self.stages[node] = Stage(node)
        self.exposed.update(stage.targets)
        is_shared = any(len(self._users[x]) > 1 or len(self._users[memory_of(x)]) > 1 for x in stage.targets)
        if is_shared and may_read_what_it_changes(node, self._position):
            self._cautious.add(stage)
        use = Use(allowance=0) if moves_minor_axis(node) else Use()
        self._reach_operands(stage, node, tuple(range(len(stage.loops.sizes))), use, is_own=True)

    def _reach_operands(self, stage: Stage, node: Node, axes: Axes, use: Use, is_own: bool) -> None:
        stage.frontier.discard(node)
        stage.frontier.update(operand for operand in node.operands if not is_scalar_constant(operand))
        copies = use.copies
        if node.op is ops.REDUCE and is_pointwise(node):
            copies *= node.operands[0].array.size // node.array.size
        count = stage.size if is_own else node.array.size
        may_repeat = node.op not in _EMBEDDING and not ops.is_elementwise(node) and not stage.loops.serial
        nesting = use.nesting.through(node)
        for operand, inner in self._operand_axes(node, axes):
            if is_scalar_constant(operand):
                continue
            repeats = use.repeats or node.op is ops.BROADCAST or may_repeat and count > operand.array.size
            below = Use(repeats, copies, nesting, use.allowance, use.is_padded or node.op is ops.PAD)
            if is_own and stage.matmul:
                below = self._costs.use_of_factor(stage, operand, below)
            if operand.array.size <= 1:  # Working out one number does not disturb a copy.
                below = below._replace(allowance=math.inf, is_padded=False)
            key = stage, tuple([axis if size != 1 else -1 for axis, size in zip(inner, operand.dims)])
            uses = self._uses.setdefault(operand, {})
            uses[key] = below.or_worse(uses[key]) if key in uses else below

    def _other(self, *identity: Hashable) -> int:
        return self._other_indices.setdefault(identity, -2 - len(self._other_indices))

    def _operand_axes(self, node: Node, axes: Axes) -> Iterator[tuple[Node, Axes]]:
        if ops.is_elementwise(node):
            yield from ((operand, axes) for operand in node.operands)
            return
        skipped = len(targets_of(node))
        for position, operand in list(enumerate(node.operands))[skipped:]:
            same = preserved_axes(node, position)
            dims = range(operand.rank)
            yield (
                operand,
                tuple(axes[same[d]] if d in same else self._other(node, position, d, axes) for d in dims),
            )
