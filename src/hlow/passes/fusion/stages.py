"""Chooses the values that get loops of their own, the stages. Others are recomputed where they are read."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from hlow.hlo import dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.iteration import (
    CONTRACTIONS,
    UPDATES,
    VIEWS,
    as_matmul,
    has_loops,
    is_pointwise,
    iteration,
    pads_its_input,
    rough_cost,
)
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.operand_indices import Nesting, preserved_axes
from hlow.target.machine import Machine

# For each dimension of a value, the stage's axis that it runs along, or a negative number that stands for
# some other index. Equal numbers are equal indices.
Axes = tuple[int, ...]

_CHEAP = 6  # instructions that are quicker to repeat than to store and load
_CHEAP_IN_A_LOOP = 2
_RECOMPUTATION = 12  # instructions that may be repeated in all, to save storing one value
_CHEAP_TRAFFIC = 1.6  # times its own size: what a cheap value may read
_MAX_COPIES = 32  # of one value's code
_ELEMENTS_PER_CYCLE = 16

_COPIES_ONLY = VIEWS | {ops.IOTA}
_EMBEDDING = (ops.PAD, ops.CONCATENATE, ops.DYNAMIC_UPDATE_SLICE)
_PACKING = _COPIES_ONLY | {ops.CONVERT}
_DEQUANTISING = _PACKING | {ops.ADD, ops.SUBTRACT, ops.MULTIPLY}
_FEW_ROWS, _LARGE_FACTOR = 128, 1 << 18


class Stage:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.loops = iteration(node)
        self.matmul = as_matmul(node)
        self.size = math.prod(self.loops.sizes)
        # The arrays that it changes in place, if it is an update.
        self.targets = node.operands[: len(leaves(node.shape))] if self.loops.result is None else ()
        self.reads: list[tuple[Node, Axes]] = []
        self.cost = 1 + rough_cost(node)

    @property
    def inputs(self) -> list[Node]:
        """What must be in memory before it runs."""
        return [*(node for node, _ in self.reads), *self.targets]

    @property
    def cycles(self) -> float:
        instructions = 1 if self.matmul else self.cost + len(self.reads)
        return self.size * instructions / _ELEMENTS_PER_CYCLE


class Use(NamedTuple):
    """How a stage comes to evaluate a value."""

    repeats: bool = False  # each element more than once
    copies: int = 1  # in this many places of its code
    nesting: Nesting = Nesting()
    allowed: frozenset[Op] | None = None  # the only ops that it may recompute here


Uses = dict[tuple[Stage, Axes], Use]


class Cone(NamedTuple):
    """What it takes to recompute a value from those that will probably be stored."""

    cost: int
    nbytes: float
    is_cheap: bool


def is_scalar_constant(node: Node) -> bool:
    return node.op is ops.CONSTANT and node.array.size == 1 and node.attrs["value"] is not None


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
        for operand in dict.fromkeys(node.operands):
            cone, shape = cones.get(operand), operand.array
            is_inlined = cone and (cone.is_cheap or len(computation.users[operand]) == 1)
            if node.op is ops.BROADCAST or not cone or not is_inlined:
                cone = Cone(0, shape.nbytes, True)
            if node.op is ops.REDUCE:
                cost += (cone.cost + 1) * max(shape.size // size, 1)
                nbytes += cone.nbytes
            else:
                cost += cone.cost
                nbytes += cone.nbytes * size / max(size, shape.size)
        reads_little = nbytes <= _CHEAP_TRAFFIC * size * max(node.dtype.itemsize, 4)
        cones[node] = Cone(cost, nbytes, cost <= _CHEAP and reads_little)
    return cones


def _moves_minor_axis(node: Node, shortest: int = 8) -> bool:
    """Whether the node is a transpose that is better done in blocks than by gathering."""
    if node.op is not ops.TRANSPOSE or node.array.size < 2 * shortest**3:
        return False
    source = node.operands[0].dims
    wide = [d for d in node.attrs["dimensions"] if source[d] > 1]
    return wide[-1] != max(wide) and min(source[wide[-1]], source[max(wide)]) >= shortest


def _pads_minor_axis(node: Node) -> bool:
    if node.op is not ops.PAD:
        return False
    wide = [edge for edge, size in zip(node.attrs["padding"], node.dims) if size > 1]
    return bool(wide) and wide[-1] != Padding()


def _reason_in_a_reader(node: Node, uses: Uses) -> str | None:
    for (stage, _), use in uses.items():
        if use.allowed and node.op not in use.allowed:
            if stage.matmul:
                return "a matmul takes in only views and conversions of its operands"
            if stage.targets:
                return "an update must be complete before its target changes"
            return "a transpose in blocks takes in only views"
    is_repeated = any(use.repeats and not stage.matmul for (stage, _), use in uses.items())
    if is_repeated and _moves_minor_axis(node, shortest=2):
        return "each of its elements would be gathered across rows several times"
    return None


def _reason_in_its_cost(node: Node, cone: Cone, uses: Uses) -> str | None:
    size = node.array.size
    if _moves_minor_axis(node):
        is_read = any(stage.node.op not in CONTRACTIONS and 2 * stage.size >= size for stage, _ in uses)
        return "a transpose of the last dimension is quicker in blocks" if is_read else None
    if _pads_minor_axis(node) and any(stage.size >= 8 * size for stage, _ in uses):
        return "every tap of a window would test its bounds lane by lane"
    if node.op in VIEWS:
        is_everywhere = len(uses) > _MAX_COPIES and node.op is not ops.BROADCAST
        return "it is read in too many places" if is_everywhere else None
    copies = sum(use.copies for use in uses.values())
    if node.op is ops.REDUCE and copies * node.operands[0].array.size > _MAX_COPIES * size:
        return "the unrolled reduction would make too much code"
    if any(use.repeats for use in uses.values()):
        may_repeat = (
            cone.cost <= _RECOMPUTATION if size == 1 else cone.cost <= _CHEAP_IN_A_LOOP and cone.is_cheap
        )
        if not may_repeat:
            return "each element is read several times, and is not cheap enough to compute that often"
    if len(uses) > 1 and not (cone.is_cheap and cone.cost * (len(uses) - 1) <= _RECOMPUTATION):
        return "it is read in several places, and is not cheap enough to compute in each"
    return None


def _allowed_below(node: Node, operand: Node, allowed: frozenset[Op] | None) -> frozenset[Op] | None:
    """What may be recomputed at an operand of the node, given what may be at the node."""
    if operand.array.size <= 1:  # Working out one number does not disturb a copy.
        return None if allowed in (_DEQUANTISING, _PACKING, _COPIES_ONLY) else allowed
    return (
        frozenset({ops.RESHAPE, ops.SLICE})
        if node.op is ops.PAD and allowed in (_PACKING, _DEQUANTISING)
        else allowed
    )


def _is_packed_once(stage: Stage, operand: Node) -> bool:
    """Whether it is the right factor of so few rows that storing it would cost as much as the matmul."""
    if not stage.matmul or stage.matmul.rows > _FEW_ROWS or operand.array.size < _LARGE_FACTOR:
        return False
    return stage.node.op is ops.DOT and operand is stage.node.operands[1] is not stage.node.operands[0]


class Stages:
    """The stages of a computation, each with what it reads."""

    matmul_producers: frozenset[Op] | None = _PACKING  # what a matmul may recompute; None allows anything

    def __init__(self, computation: Computation, machine: Machine) -> None:
        self.machine = machine
        self.stages: dict[Node, Stage] = {}
        self.loaded: set[Node] = set()  # what stages read from memory
        self.exposed: set[Node] = {computation.root}  # what something other than a stage needs in memory
        self.reasons: dict[Node, str] = {}  # why a value that could be recomputed is stored
        self._users = computation.users
        self._uses: dict[Node, Uses] = {}
        self._other_indices: dict[Hashable, int] = {}
        cones = _cones(computation)
        for node in reversed(computation.nodes):
            uses = self._uses.pop(node, {})
            if (uses or node in self.exposed or node.has_effect) and not is_scalar_constant(node):
                self._place(node, cones.get(node), uses)

    def reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        """The target's cost model: why the value is better stored than recomputed, if it is."""
        if node.op is ops.IOTA:
            return None
        if len(uses) == 1:
            ((reader, _),) = uses
            if reader.matmul and pads_its_input(reader.node) and reader.node.operands[0] is node:
                return None
        return _reason_in_a_reader(node, uses) or _reason_in_its_cost(node, cone, uses)

    def _decide(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        """The cost model's reason, or one that holds on every target."""
        if node.operands and not all(use.nesting.has_room_for(node) for use in uses.values()):
            return "the reader's expression would grow too deep"
        if reason := self.reason_to_store(node, cone, uses):
            return reason
        return (
            "it is needed in memory anyway" if node in self.exposed and node.op not in _COPIES_ONLY else None
        )

    def _place(self, node: Node, cone: Cone | None, uses: Uses) -> None:
        is_exposed = node in self.exposed
        if node.op is ops.GET_TUPLE_ELEMENT and _is_fusible(node.operands[0]):
            self._uses.setdefault(node.operands[0], {}).update(uses)
            self.exposed.update(node.operands if is_exposed else ())
            self.loaded.update([node] if uses else ())
            return
        if cone and (reason := self._decide(node, cone, uses)):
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
        allowed = self.matmul_producers if stage.matmul else _COPIES_ONLY if _moves_minor_axis(node) else None
        self.exposed.update(stage.targets)
        if any(len(self._users[target]) > 1 for target in stage.targets):
            # The update may read the target, so it must be complete before the target changes.
            allowed = frozenset({ops.BROADCAST})
        self._reach_operands(
            stage, node, tuple(range(len(stage.loops.sizes))), Use(allowed=allowed), is_own=True
        )

    def _reach_operands(self, stage: Stage, node: Node, axes: Axes, use: Use, is_own: bool) -> None:
        copies = use.copies
        if node.op is ops.REDUCE and is_pointwise(node):
            copies *= node.operands[0].array.size // node.array.size
        count = stage.size if is_own else node.array.size
        may_repeat = node.op not in _EMBEDDING and ops.ELEMENTWISE not in node.op.traits
        nesting = use.nesting.through(node)
        for operand, inner in self._operand_axes(node, axes):
            if is_scalar_constant(operand):
                continue
            repeats = use.repeats or (may_repeat and count > operand.array.size and not stage.loops.serial)
            repeats |= node.op is ops.BROADCAST
            allowed = _allowed_below(node, operand, use.allowed)
            if is_own and allowed and _is_packed_once(stage, operand):
                repeats, allowed = False, _DEQUANTISING
            key = stage, tuple([axis if size != 1 else -1 for axis, size in zip(inner, operand.dims)])
            uses = self._uses.setdefault(operand, {})
            before = uses.get(key, use)
            uses[key] = Use(
                repeats or before.repeats,
                max(copies, before.copies),
                nesting.or_worse(before.nesting) if key in uses else nesting,
                allowed,
            )

    def _other(self, *identity: Hashable) -> int:
        return self._other_indices.setdefault(identity, -2 - len(self._other_indices))

    def _operand_axes(self, node: Node, axes: Axes) -> Iterator[tuple[Node, Axes]]:
        if ops.ELEMENTWISE in node.op.traits or node.op is ops.BITCAST_CONVERT:
            yield from ((operand, axes) for operand in node.operands)
            return
        skipped = len(leaves(node.shape)) if node.op in UPDATES and not is_pointwise(node) else 0
        for position, operand in list(enumerate(node.operands))[skipped:]:
            same = preserved_axes(node, position)
            dims = range(operand.rank)
            yield (
                operand,
                tuple(axes[same[d]] if d in same else self._other(node, position, d, axes) for d in dims),
            )
