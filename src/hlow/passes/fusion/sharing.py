"""Lets fusions that differ only in a few numbers share one kernel, by making those numbers operands.

A Python loop over x[i] leaves a fusion for each i, with i in its constants and in the starts of its slices:

    f(x) = x[3:4] * 3    g(x) = x[7:8] * 7    ->    h(x, shift, c) = dynamic-slice(x[3:8], shift) * c
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Node, post_order
from hlow.hlo.iteration import CONTRACTIONS, rough_cost
from hlow.hlo.rewrite import moved
from hlow.passes.cse import cse_key
from hlow.passes.decoding import WIDENED_BYTES
from hlow.passes.fusion.config import FusionConfig
from hlow.passes.fusion.cost_model import PART_CODE
from hlow.passes.fusion.in_place import memory_of
from hlow.passes.fusion.replacing import replace_nodes
from hlow.passes.fusion.stages import is_scalar_constant

# A kernel that knows its numbers is a little quicker, so sharing must save this many instructions to compile.
_LEAST_SAVING = 1000
_KERNEL_CODE = 64  # instructions that take as long to compile as an empty kernel
_SHORT_BODY = 64  # fusions; a loop of no more may become one function, whose constant indices matter

# These take a number from a register as quickly as from their code, and give the same bits. A power, a
# shift, a maximum or a division of integers does not.
_INDIFFERENT = {
    *(ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.COMPARE, ops.SELECT, ops.XOR),
    *(ops.CONCATENATE, ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE),
}


def _is_indifferent(user: Node, body: Computation) -> bool:
    if user.op is ops.BROADCAST:
        return all(_is_indifferent(each, body) for each in body.users[user])
    return user.op in _INDIFFERENT or user.op is ops.DIVIDE and user.dtype.is_float


def _open_nodes(fusion: Node) -> set[Node]:
    """The constants and slices whose numbers could be operands. A slice of a pad, say, settles its tests."""
    body = fusion.attrs["to_apply"]
    in_memory = {*body.parameters, *FusionConfig.of(fusion).stages}
    # How a large factor is read, packed and fetched ahead depends on how it is spelled.
    factors = (x for node in body.nodes_of(set(CONTRACTIONS)) for x in node.operands)
    fixed = set(post_order(x for x in factors if x.array.size * 4 > WIDENED_BYTES))
    slices = [x for x in body.nodes_of({ops.SLICE}) if memory_of(x.operands[0]) in in_memory]
    scalars = filter(is_scalar_constant, body.nodes_of({ops.CONSTANT}))
    numbers = [x for x in scalars if all(_is_indifferent(user, body) for user in body.users[x])]
    return {*slices, *numbers} - fixed


class _Member(NamedTuple):
    fusion: Node
    numbers: dict[int, Hashable]  # by position in the body: a constant's bytes, or a slice's starts


def _families(fusions: Iterable[Node]) -> Iterable[list[_Member]]:
    families: dict[Hashable, list[_Member]] = {}
    for fusion in fusions:
        body = fusion.attrs["to_apply"]
        places, is_open = {node: n for n, node in enumerate(body.nodes)}, _open_nodes(fusion)
        keys: list[Hashable] = []
        numbers: dict[int, Hashable] = {}
        for place, node in enumerate(body.nodes):
            operands = tuple([places[operand] for operand in node.operands])
            if node in is_open:
                keys.append((node.op, operands, node.shape, node.attrs.get("strides")))
                numbers[place] = node.attrs["starts"] if node.op is ops.SLICE else node.value.tobytes()
            else:
                keys.append(cse_key(node, operands))
        families.setdefault((*keys, places[body.root]), []).append(_Member(fusion, numbers))
    return families.values()


class _Shift(NamedTuple):
    """Where a family's slices start along one axis: at `first`, and then an operand's number further."""

    first: int
    most: int = 0
    operand: int | None = None


class _Family:
    """Numbers that vary together take one operand, so that slices side by side share their arithmetic."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self._members = members
        self._columns: dict[Hashable, int] = {}
        self._operands: list[list[Node]] = []  # each for all the members
        self._constants: dict[int, int] = {}
        self._slices: dict[int, list[_Shift]] = {}
        for place in members[0].numbers:
            column = tuple([member.numbers[place] for member in members])
            if len(set(column)) == 1:
                continue
            nodes = [member.fusion.attrs["to_apply"].nodes[place] for member in members]
            if nodes[0].op is ops.SLICE:
                self._slices[place] = [self._shift(each) for each in zip(*(x.attrs["starts"] for x in nodes))]
            else:
                self._constants[place] = self._operand((nodes[0].shape, column), nodes)

    def _operand(self, key: Hashable, constants: Iterable[Node]) -> int:
        if key not in self._columns:
            self._columns[key] = len(self._operands)
            self._operands.append(list(constants))
        return self._columns[key]

    def _shift(self, starts: Sequence[int]) -> _Shift:
        first = min(starts)
        shifts = tuple([start - first for start in starts])
        if not any(shifts):
            return _Shift(first)
        constants = (build.constant(shift, dtypes.S64) for shift in shifts)
        return _Shift(first, max(shifts), self._operand(shifts, constants))

    def rebuilt(self, member: int, operands: Sequence[Node]) -> Node:
        fusion = self._members[member].fusion
        body, config = fusion.attrs["to_apply"], FusionConfig.of(fusion)
        given = [constants[member] for constants in self._operands]
        added = [build.parameter(n, x.shape) for n, x in enumerate(given, len(body.parameters))]
        new: dict[Node, Node] = {}
        for place, old in enumerate(body.nodes):
            node = moved(old, new)
            if place in self._constants:
                node = added[self._constants[place]]
            elif place in self._slices:
                node = build.labelled(_shifted(node, self._slices[place], added), old.name, old.metadata)
            new[old] = node
        stages = {new[node]: axes for node, axes in config.stages.items()}
        body = Computation(body.name, [*(new[x] for x in body.parameters), *added], new[body.root], stages)
        fusion = fusion.with_attrs(to_apply=body, backend_config=config._replace(stages=stages).text(body))
        return fusion.with_operands([*operands, *given])


def _shifted(part: Node, shifts: Sequence[_Shift], operands: Sequence[Node]) -> Node:
    strides, zero = part.attrs["strides"], build.constant(0, dtypes.S64)
    spans = tuple([(size - 1) * stride + 1 for size, stride in zip(part.dims, strides)])
    ends = [shift.first + shift.most + span for shift, span in zip(shifts, spans)]
    reach = build.slice_(part.operands[0], [shift.first for shift in shifts], ends)
    starts = [zero if shift.operand is None else operands[shift.operand] for shift in shifts]
    window = build.make(ops.DYNAMIC_SLICE, reach, *starts, sizes=spans)
    return build.slice_(window, [0] * part.rank, spans, strides)


def _is_worth_sharing(fusion: Node, kernels: int) -> bool:
    if kernels == 1:
        return False
    body = fusion.attrs["to_apply"]
    code = sum(map(rough_cost, body.nodes))
    code += PART_CODE * sum(len(node.operands) for node in body.nodes_of({ops.CONCATENATE}))
    return (kernels - 1) * (_KERNEL_CODE + code) >= _LEAST_SAVING


def share_kernels(computation: Computation, runs_once: bool) -> Computation:
    fusions = computation.nodes_of({ops.FUSION})
    if not runs_once and len(fusions) <= _SHORT_BODY:
        return computation
    alike: dict[Hashable, list[Node]] = {}  # at a glance, which spares most programs a closer look
    for fusion in fusions:
        alike.setdefault((fusion.shape, fusion.attrs["backend_config"]), []).append(fusion)
    found: dict[Node, tuple[_Family, int]] = {}
    for group in (each for each in alike.values() if _is_worth_sharing(each[0], len(each))):
        for members in _families(group):
            if _is_worth_sharing(members[0].fusion, len({tuple(each.numbers.values()) for each in members})):
                family = _Family(members)
                found |= {each.fusion: (family, n) for n, each in enumerate(members)}

    def rebuilt(fusion: Node, operands: list[Node]) -> Node:
        family, member = found[fusion]
        return family.rebuilt(member, operands)

    return replace_nodes(computation, {fusion: fusion.operands for fusion in found}, rebuilt)
