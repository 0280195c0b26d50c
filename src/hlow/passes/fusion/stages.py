"""Chooses the values that get loops of their own, the stages. Others are recomputed where they are read."""

from __future__ import annotations

import math
from collections.abc import Hashable

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.iteration import VIEWS, has_loops, is_pointwise, rough_cost
from hlow.hlo.shapes import leaves, total_bytes
from hlow.passes.fusion.cost_model import (
    LARGE_BYTES,
    PART_CODE,
    Axes,
    Cone,
    CostModel,
    Stage,
    Use,
    Uses,
    moves_minor_axis,
)
from hlow.passes.fusion.in_place import first_overwrites, may_read_what_it_changes, memory_of
from hlow.passes.fusion.operand_indices import Nesting, added_nesting, preserved_axes

_CHEAP = 6  # instructions that are quicker to repeat than to store and load
_CHEAP_TRAFFIC = 1.6  # times its own size: what a cheap value may read
_SLIVER = 64  # times smaller
_MOST_SOURCES = 32  # that a cone lists; one with more is far from cheap anyway
# Instructions in one stage. LLVM's time grows faster than a function's length, and beside this much
# arithmetic one more store and load cost about nothing.
_MOST_CODE = 1500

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
    return not is_given and total_bytes(node.shape) >= LARGE_BYTES


def _is_fusible(node: Node) -> bool:
    return has_loops(node) and all(
        leaf.size and leaf.dtype is not dtypes.TOKEN for leaf in leaves(node.shape)
    )


def _cones(computation: Computation) -> dict[Node, Cone]:
    """For each node that could be recomputed."""
    cones: dict[Node, Cone] = {}
    users = computation.users
    for node in computation.nodes:
        if not is_pointwise(node):
            continue
        op, size, dtype = node.op, node.array.size, node.dtype
        if not size or dtype is dtypes.TOKEN:
            continue
        cost, nbytes = rough_cost(node), 0.0
        sources: frozenset[Node] = frozenset()
        for operand in dict.fromkeys(node.operands):
            cone, shape = cones.get(operand), operand.array
            if op is not ops.BROADCAST and cone and (cone.is_cheap or len(users[operand]) == 1):
                its_cost, its_bytes, _, its_sources = cone
            else:
                its_cost, its_bytes, its_sources = 0, shape.nbytes, frozenset((operand,))
            if len(sources) <= _MOST_SOURCES:
                sources = sources | its_sources if sources else its_sources
            if op is ops.REDUCE:
                cost += (its_cost + 1) * max(shape.size // size, 1)
                nbytes += its_bytes
            else:
                cost += its_cost
                nbytes += its_bytes * size / max(size, shape.size)
        is_cheap = cost <= _CHEAP and nbytes <= _CHEAP_TRAFFIC * size * max(dtype.itemsize, 4)
        cones[node] = Cone(cost, nbytes, is_cheap, sources)
    return cones


def _is_too_full(stage: Stage, cone: Cone) -> bool:
    """A cone of modest size goes in whole or not at all, so that the cut leaves one value live, not many."""
    room = _MOST_CODE - stage.code - len(stage.frontier)
    return room < (cone.cost if 2 * cone.cost <= _MOST_CODE else 1)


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
        self._literals = set(filter(is_scalar_constant, computation.nodes))  # They are part of the code.
        cones = _cones(computation)
        for node in reversed(computation.nodes):
            uses = self._uses.pop(node, {})
            if (uses or node in self.exposed or node.has_effect) and node not in self._literals:
                self._place(node, cones.get(node), uses)

    def _reason_to_store(self, node: Node, step: Nesting, cone: Cone, uses: Uses) -> str | None:
        """One that correctness demands, or else the cost model's."""
        op = node.op
        if op is ops.IOTA:
            return None
        for use in uses.values():
            if not use.nesting.has_room_for(step) and not self._is_a_splat(node):
                return "the reader's expression would grow too deep"
        if self._cautious and op is not ops.BROADCAST and any(stage in self._cautious for stage, _ in uses):
            return "an update must be complete before its target changes"
        if op in _PARTS and self._would_be_read_late(node, uses):
            return "it is read from an array before that is updated in place"
        if op in _PARTS and self._would_keep_alive(node):
            return "it is a sliver of a large temporary, which can die once this is taken"
        if reason := self._costs.reason_to_store(node, cone, uses):
            return reason
        if not cone.is_cheap and op not in VIEWS and any(_is_too_full(stage, cone) for stage, _ in uses):
            return "the reader's code would grow too long"
        return "it is needed in memory anyway" if node in self.exposed and op not in VIEWS else None

    def _is_a_splat(self, node: Node) -> bool:
        return node.op is ops.BROADCAST and node.operands[0] in self._literals

    def _would_be_read_late(self, node: Node, uses: Uses) -> bool:
        """Whether it is a small part of an array that is overwritten before some use of it, as in a swap."""
        if 2 * node.array.size > node.operands[0].array.size:
            return False
        overwritten_at = self._overwritten_at.get(memory_of(node.operands[0]), math.inf)
        return any(self._position[stage.node] > overwritten_at for stage, _ in uses)

    def _would_keep_alive(self, node: Node) -> bool:
        source = node.operands[0]
        if is_pointwise(memory_of(source)) or not is_large_temporary(source):
            return False
        return len(self._users[source]) == 1 and _SLIVER * node.array.size <= source.array.size

    def _place(self, node: Node, cone: Cone | None, uses: Uses) -> None:
        is_exposed = node in self.exposed
        if node.op is ops.GET_TUPLE_ELEMENT and _is_fusible(node.operands[0]):
            self._uses.setdefault(node.operands[0], {}).update(uses)
            self.exposed.update(node.operands if is_exposed else ())
            self.loaded.update([node] if uses else ())
            return
        step = added_nesting(node)
        if cone and (reason := self._reason_to_store(node, step, cone, uses)):
            self.reasons[node] = reason
        is_loaded = not cone or node in self.reasons
        if is_loaded or is_exposed:
            if node.op is ops.RESHAPE or not (cone or _is_fusible(node)):
                self.exposed.add(node)  # A reshape of stored memory costs nothing.
                self.exposed.update(node.operands)
            else:
                self._start_stage(node, step)
        for (stage, axes), use in uses.items():
            if is_loaded:
                self.loaded.add(node)
                stage.reads.append((node, axes))
            else:
                stage.cost += rough_cost(node) * use.copies
                self._reach_operands(stage, node, step, axes, use, is_own=False)

    def _start_stage(self, node: Node, step: Nesting) -> None:
        stage = self.stages[node] = Stage(node)
        self.exposed.update(stage.targets)
        is_shared = any(len(self._users[x]) > 1 or len(self._users[memory_of(x)]) > 1 for x in stage.targets)
        if is_shared and may_read_what_it_changes(node, self._position):
            self._cautious.add(stage)
        use = Use(allowance=0) if moves_minor_axis(node) else Use()
        self._reach_operands(stage, node, step, tuple(range(len(stage.loops.sizes))), use, is_own=True)

    def _reach_operands(
        self, stage: Stage, node: Node, step: Nesting, axes: Axes, use: Use, is_own: bool
    ) -> None:
        op, is_elementwise = node.op, ops.is_elementwise(node)
        repeats, copies, nesting, allowance, is_padded, parts = use
        stage.code += rough_cost(node) * copies * (parts.bit_count() or 1)
        if op is ops.REDUCE and is_pointwise(node):
            copies *= node.operands[0].array.size // node.array.size
        repeats, is_padded = repeats or op is ops.BROADCAST, is_padded or op is ops.PAD
        inner = Use(repeats, copies, nesting.through(step), allowance, is_padded, parts)
        stage.frontier.discard(node)
        for position, operand in enumerate(node.operands):
            if operand in self._literals:
                continue
            stage.frontier.add(operand)
            if is_own and position < len(stage.targets):
                continue
            if is_elementwise and not is_own and operand.dims == node.dims:
                key, below = (stage, axes), inner
            else:
                key = stage, self._operand_axes(node, position, axes, is_elementwise)
                below = self._use_of_operand(stage, node, operand, inner, is_own)
            if op is ops.CONCATENATE:
                below = below._replace(parts=1 << stage.part_count)
                stage.part_count += 1
                stage.code += PART_CODE
            uses = self._uses.setdefault(operand, {})
            known = uses.setdefault(key, below)
            if known != below:
                uses[key] = below.or_worse(known)

    def _use_of_operand(self, stage: Stage, node: Node, operand: Node, use: Use, is_own: bool) -> Use:
        size = operand.array.size
        has_more_points = not use.repeats and (stage.size if is_own else node.array.size) > size
        if has_more_points and not (node.op in _EMBEDDING or ops.is_elementwise(node) or stage.loops.serial):
            use = use._replace(repeats=True)
        if is_own and stage.matmul:
            use = self._costs.use_of_factor(stage, operand, use)
        if size <= 1 and (use.is_padded or use.allowance < math.inf):
            use = use._replace(allowance=math.inf, is_padded=False)  # One number does not disturb a copy.
        return use

    def _operand_axes(self, node: Node, position: int, axes: Axes, is_elementwise: bool) -> Axes:
        dims = node.operands[position].dims
        if is_elementwise or not dims:
            return tuple([axis if size != 1 else -1 for axis, size in zip(axes, dims)])
        same, others = preserved_axes(node, position), self._other_indices
        found = [-1] * len(dims)
        for d, size in enumerate(dims):
            if size != 1 and d in same:
                found[d] = axes[same[d]]
            elif size != 1:
                found[d] = others.setdefault((node, position, d, axes), -2 - len(others))
        return tuple(found)
