"""Finds the arrays that are huge beside what they are made from, and the small results that they lead to.

Such an array is *swollen*. It starts at a dot that is far larger than its factors, or at broadcasts and
iotas. A *sink* shrinks it again: a reduction, a dot, a gather or a top-k. Row statistics, such as a
softmax's maximum, are sinks that flow back into swollen arrays, perhaps through a little arithmetic. All
that these ties join is a *family*. Its sinks fall into *rounds*: those of one round can share a loop, and a
later round needs something whole that an earlier one led to. Attention is one round and its gradient
another, however far apart they are.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.iteration import is_pointwise
from hlow.hlo.shapes import leaves
from hlow.passes.disjoint_sets import DisjointSets
from hlow.passes.strips.axes import has_axes
from hlow.passes.strips.limits import Limits

SHRINKING = (ops.REDUCE, ops.DOT, ops.GATHER, ops.TOPK)
_MOST_ROUNDS = 4  # Each recomputes the swollen arrays. This is enough for a second derivative.
# Rounds come in runs, and matmuls wait for the last of theirs. So they are not recomputed only because some
# of their readers wait for a cheap sink, such as the sum of a one-hot array.
_LAST_OF_A_RUN = 0xFFFF


def size_of(node: Node) -> int:
    if not node.is_tuple:
        return node.array.size
    return max((leaf.size for leaf in leaves(node.shape)), default=0)


def swells(node: Node, limits: Limits) -> bool:
    """Whether it is a dot that is huge beside its factors."""
    if node.op is not ops.DOT:
        return False
    return node.array.size >= max(limits.huge, *(limits.swelling * x.array.size for x in node.operands))


class Member(NamedTuple):
    round: int  # the first whose loop could compute it
    source: int  # elements of the largest array that it swells from
    has_matmul: bool  # What has none, as a mask, is made anew in each family that has one, and joins none.
    is_swollen: bool
    is_sink: bool = False
    ties: tuple[Node, ...] = ()  # the operands in its family


@dataclass
class Family:
    rounds: dict[int, list[Node]] = field(default_factory=dict)  # the sinks of each
    swollen: list[Node] = field(default_factory=list)
    is_needed_whole: bool = False


class Families:
    def __init__(self, computation: Computation, limits: Limits) -> None:
        self._limits = limits
        self.members: dict[Node, Member] = {}
        self.ready: dict[Node, int] = {}  # the first round that can read a node whole
        self.counted: set[Node] = set()  # made from iotas and numbers alone
        # A matmul in strips of another shape may round otherwise. Its elements would then no longer equal
        # their own maximum, so these comparisons must share one run of it with all that they depend on.
        self.comparisons: set[Node] = set()
        self._first_rounds: dict[Node, int] = {}  # of the matmuls behind each member
        earlier_effect = dict(zip(computation.effects[1:], computation.effects))
        for node in computation.nodes:
            awaited = [*node.operands, earlier_effect[node]] if node in earlier_effect else node.operands
            self.ready[node] = max((self.ready[x] for x in awaited), default=0)
            if node.op is ops.CONSTANT and node.array.size == 1:
                self.counted.add(node)
            if not has_axes(node):
                continue
            if is_pointwise(node) and self.counted.issuperset(node.operands):
                self.counted.add(node)
            if member := self._member(node):
                self.members[node] = member
                if member.is_sink:
                    self.ready[node] = member.round + 1
                behind = (self._first_rounds[x] for x in member.ties)
                self._first_rounds[node] = min(behind, default=member.round)
                if node.op is ops.COMPARE and member.is_swollen and member.has_matmul:
                    self.comparisons.add(node)
        self.worthwhile = [family for family in self._families(computation) if self._is_worthwhile(family)]

    def _is_swollen(self, node: Node, source: int) -> bool:
        return not node.is_tuple and node.array.size >= max(self._limits.huge, self._limits.swelling * source)

    def _member(self, node: Node) -> Member | None:
        if swells(node, self._limits):
            source = max(map(size_of, node.operands))
            return Member(self.ready[node] | _LAST_OF_A_RUN, source, has_matmul=True, is_swollen=True)
        ties = self._ties(node)
        tied = [self.members[x] for x in ties]
        has_matmul = any(member.has_matmul for member in tied)
        rounds = [self.members[x].round if x in ties else self.ready[x] for x in node.operands]
        round_ = max(rounds, default=0)
        if has_matmul:  # Joined with a bias or a mask that is in memory, it is still not worth storing.
            source = max(member.source for member in tied)
            round_ |= _LAST_OF_A_RUN
        else:
            source = max(map(self._source, node.operands), default=1)
        may_swell = node.op is not ops.DOT and not (has_matmul and node.op is ops.REDUCE)
        if may_swell and self._is_swollen(node, source):
            return Member(round_, source, has_matmul, is_swollen=True, ties=ties)
        if any(member.is_swollen for member in tied):
            is_sink = node.op in SHRINKING
            return Member(round_, source, has_matmul, False, is_sink, ties) if is_sink else None
        follows_statistics = is_pointwise(node) and any(member.round == round_ for member in tied)
        return Member(round_, source, has_matmul, is_swollen=False, ties=ties) if follows_statistics else None

    def _source(self, node: Node) -> int:
        member = self.members.get(node)
        return member.source if member and member.is_swollen else size_of(node)

    def _ties(self, node: Node) -> tuple[Node, ...]:
        found = [x for x in node.operands if self._can_be_read_in_strips(x)]
        if node.op is ops.DOT:
            largest = max(map(size_of, node.operands))
            found = [x for x in found if size_of(x) == largest or not self.members[x].is_swollen]
        return tuple([x for x in found if self.members[x].has_matmul] or found)

    def _can_be_read_in_strips(self, node: Node) -> bool:
        member = self.members.get(node)
        if not member or (node.op in (ops.BROADCAST, ops.IOTA) and not member.ties):
            return False
        if not member.is_sink:
            return True
        is_one_array = node.op is ops.REDUCE and not node.is_tuple
        return is_one_array and node.array.size > 1 and not self._is_swollen(node, member.source)

    def _families(self, computation: Computation) -> list[Family]:
        sets: DisjointSets[Node] = DisjointSets()
        for node, member in self.members.items():
            for operand in member.ties:
                sets.join(node, operand)
        found: dict[Node, Family] = {}
        for node, member in self.members.items():
            family = found.setdefault(sets.find(node), Family())
            if member.is_sink:
                family.rounds.setdefault(member.round, []).append(node)
            elif member.is_swollen:
                family.swollen.append(node)
                readers_take_strips = all(self._takes_strips(user, node) for user in computation.users[node])
                family.is_needed_whole |= node is computation.root or not readers_take_strips
                family.is_needed_whole |= node in self.comparisons and member.round > self._first_rounds[node]
        return list(found.values())

    def _takes_strips(self, user: Node, node: Node) -> bool:
        member = self.members.get(user)
        return member is not None and (node in member.ties or not self.members[node].has_matmul)

    def _is_worthwhile(self, family: Family) -> bool:
        if family.is_needed_whole or not 0 < len(family.rounds) <= _MOST_ROUNDS:
            return False
        largest_result = max(size_of(sink) for sinks in family.rounds.values() for sink in sinks)
        return largest_result * self._limits.swelling <= 2 * max(map(size_of, family.swollen))
