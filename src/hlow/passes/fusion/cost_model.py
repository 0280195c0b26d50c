"""What fusion asks a machine: whether to store a value, and whether stages are quicker together."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.attributes import Padding
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS, VIEWS, iteration, rough_cost
from hlow.passes.fusion.in_place import targets_of
from hlow.passes.fusion.operand_indices import Nesting
from hlow.passes.layout.matmuls import as_matmul

# For each dimension of a value, the stage's axis that it runs along, or a negative number that stands for
# some other index. Equal numbers are equal indices.
Axes = tuple[int, ...]

LARGE_BYTES = 1 << 20  # An array this large crowds a matmul's panels out of any core's second cache.
PART_CODE = 2  # instructions for the loop of one part of a concatenation
FAR_MORE_WORK = 50  # times
CONVERSION_COST = 0.5  # instructions, as most of one hides in the load or the store beside it
_CHEAP_IN_A_LOOP = 2  # instructions that are quicker to repeat than to load
_RECOMPUTATION = 12  # instructions that may be repeated in all, to save storing one value
_MAX_COPIES = 32  # of one value's code
_GEMV_ROWS, _GEMV_DEPTH = 128, 256


def is_wide_gemv(node: Node) -> bool:
    """Whether it is a vector times many long rows, which memory delivers best whole and in order."""
    if node.op is not ops.DOT or node.dot_dims.lhs_batch or node.array.size < _GEMV_ROWS:
        return False
    dims, depth = node.dot_dims, math.prod(iteration(node).sizes[node.rank :])
    sides = zip(node.operands, (dims.lhs_contracting, dims.rhs_contracting))
    return depth >= _GEMV_DEPTH and any(
        x.array.size == node.array.size * depth and x.rank - 1 in summed for x, summed in sides
    )


class Stage:
    """A value that has loops of its own."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.loops = iteration(node)
        self.limits = node.attrs.get("loop_limits", self.loops.sizes)
        self.matmul = as_matmul(node)
        self.is_wide_gemv = is_wide_gemv(node)
        self.size = math.prod(self.loops.sizes)
        self.targets = targets_of(node)
        self.reads: list[tuple[Node, Axes]] = []
        self.frontier: set[Node] = set()  # what it would read, if it recomputed no more than it does so far
        self.cost = 1 + rough_cost(node)
        self.code = 0  # instructions to compile, where `cost` counts those that one element runs
        self.part_count = 0  # of its concatenations

    @property
    def inputs(self) -> list[Node]:
        """What must be in memory before it runs."""
        return [*(node for node, _ in self.reads), *self.targets]

    @cached_property
    def work(self) -> int:
        """Its instructions, if each took one element. Not to be asked until all that it reads is known."""
        return self.size * (1 if self.matmul else self.cost + len(self.reads))


class Use(NamedTuple):
    """How a stage comes to evaluate a value."""

    repeats: bool = False  # each element more than once
    copies: int = 1  # in this many places of its code
    nesting: Nesting = Nesting()
    # Where the stage only copies the value, as into a panel: the most that one op on the way may cost.
    allowance: float = math.inf
    is_padded: bool = False  # on the way
    parts: int = 0  # a bit for each part of a concatenation that needs it, and may get a loop of its own

    def or_worse(self, other: Use) -> Use:
        return Use(
            self.repeats or other.repeats,
            max(self.copies, other.copies),
            self.nesting.or_worse(other.nesting),
            min(self.allowance, other.allowance),
            self.is_padded or other.is_padded,
            self.parts | other.parts,
        )


Uses = dict[tuple[Stage, Axes], Use]
# For each stage, in running order, its own axis along each of the group's shared axes.
Group = dict[Stage, Axes]


class Cone(NamedTuple):
    """What it takes to recompute a value from those that will probably be stored."""

    cost: int
    nbytes: float
    is_cheap: bool
    sources: frozenset[Node]  # those values


class Trial(NamedTuple):
    """A stage that could join a group."""

    stage: Stage
    members: Group  # so far
    changed: Group  # the shared axes of the stage, and of every member whose axes would change
    loaded: Collection[Node]  # what the members read
    is_chain: bool  # whether the stage reads what they make
    total_work: int  # of the members
    most_work: int  # of one member


class CostModel(ABC):
    """Each reason is shown by `hlow explain`."""

    @abstractmethod
    def reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        """Why the value is better stored than recomputed where it is used, if it is."""

    @abstractmethod
    def tileable_axes(self, stage: Stage) -> list[int]:
        """Those along which the stage may be cut."""

    @abstractmethod
    def reason_to_keep_apart(self, trial: Trial) -> str | None:
        """Why the stage is better off outside the group, if it is."""

    def use_of_factor(self, matmul: Stage, factor: Node, use: Use) -> Use:
        """How a matmul evaluates an operand, given how a plain loop would."""
        return use


def moves_minor_axis(node: Node, shortest: int = 8) -> bool:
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


def _cost_in_a_copy(node: Node) -> float:
    """Instructions for each vector. An op that tests or looks up indices leaves no plain copy at all."""
    if node.op in VIEWS:
        return 0
    if node.op in (ops.CONVERT, ops.BITCAST_CONVERT):
        return CONVERSION_COST
    return rough_cost(node) if ops.is_elementwise(node) else _RECOMPUTATION


def reason_on_any_machine(
    node: Node, cone: Cone, uses: Uses, storing_cost: Callable[[Node, Cone, Uses], float] | None = None
) -> str | None:
    """To store a value, where instructions and loads cost about the same.

    `storing_cost` is in instructions too, for a value that would have to go out to memory and back.
    """
    op, repeats = node.op, False
    for (stage, _), use in uses.items():
        repeats |= use.repeats
        if use.allowance < math.inf and _cost_in_a_copy(node) > use.allowance:
            copy = "the packing of a matmul's operand" if stage.matmul else "a transpose in blocks"
            return f"it would slow {copy} by more than storing it costs"
    if op in VIEWS:
        return _reason_for_a_view(node, uses)
    if _pads_minor_axis(node) and any(stage.size >= 8 * node.array.size for stage, _ in uses):
        return "every tap of a window would test its bounds lane by lane"
    if op is ops.REDUCE:
        copies = sum(use.copies for use in uses.values())
        if copies * node.operands[0].array.size > _MAX_COPIES * node.array.size:
            return "the unrolled reduction would make too much code"
    if repeats and not _may_repeat(node, cone):
        return "each element is read several times, and is not cheap enough to compute that often"
    if len(uses) > 1:
        storing = storing_cost(node, cone, uses) if storing_cost else 0
        affordable = max(_RECOMPUTATION * cone.is_cheap, storing)
        if not affordable or cone.cost * (len(uses) - 1) > affordable:
            return "it is read in several places, and is not cheap enough to compute in each"
    return None


def _may_repeat(node: Node, cone: Cone) -> bool:
    if node.array.size == 1:  # One number is worked out before the loops, so it may cost more.
        return cone.cost <= _RECOMPUTATION
    return cone.cost <= _CHEAP_IN_A_LOOP and cone.is_cheap


def _reason_for_a_view(node: Node, uses: Uses) -> str | None:
    if moves_minor_axis(node, shortest=2):
        if any(use.repeats and not stage.matmul for (stage, _), use in uses.items()):
            return "each of its elements would be gathered across rows several times"
        if moves_minor_axis(node):
            size = node.array.size
            is_read = any(stage.node.op not in CONTRACTIONS and 2 * stage.size >= size for stage, _ in uses)
            return "a transpose of the last dimension is quicker in blocks" if is_read else None
    is_everywhere = len(uses) > _MAX_COPIES and node.op is not ops.BROADCAST
    return "it is read in too many places" if is_everywhere else None
