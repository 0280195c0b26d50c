"""Moves conversions into and out of contractions, whose operands may be narrower than their sums.

    f32 dot(convert(bf16 x), convert(s8 w))  <->  f32 dot(bf16 x, s8 w)

The right side is the core's form, from which a matrix unit is chosen. The left is for those without one.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS, VIEWS
from hlow.hlo.shapes import ArrayShape
from hlow.passes.fold import fold, splat_value

SUM_TYPES = (dtypes.F32, dtypes.F64, dtypes.S32, dtypes.U32, dtypes.S64, dtypes.U64)

_MOST_MOVES = 8  # between a conversion and its contraction; this bounds the search
_SLICES = (ops.SLICE, ops.DYNAMIC_SLICE)


def widens_exactly(narrow: DType, wide: DType) -> bool:
    """A float of 16 bits or more holds every integer of half its width. Only f32 and f64 hold all floats."""
    if narrow.bits >= wide.bits or narrow is dtypes.F8E8M0FNU:  # That has no zero to be padded with.
        return False
    if wide.is_float:
        return narrow.is_integer and wide.bits >= 16 or narrow.is_float and wide.bits >= 32
    return wide.is_integer and narrow.kind in ("unsigned", wide.kind)


def has_core_types(contraction: Node) -> bool:
    total = contraction.dtype
    factors = (x.dtype for x in contraction.operands)
    return total in SUM_TYPES and all(each is total or widens_exactly(each, total) for each in factors)


def is_mixed(node: Node) -> bool:
    """Whether it is a core contraction with an operand narrower than its sums."""
    if node.op not in CONTRACTIONS or not has_core_types(node):
        return False
    return any(x.dtype is not node.dtype for x in node.operands)


def _only_moves(node: Node) -> bool:
    """Whether a conversion gives the same before the node as after it. Zero padding must be +0."""
    if node.op is not ops.PAD:
        return node.op in VIEWS
    fill = splat_value(node.operands[1])
    return fill is not None and not any(fill.tobytes())


def _moved(move: Node, source: Node) -> Node:
    """The same view or padding, of a source of another type."""
    others = [build.constant(0, source.dtype)] if move.op is ops.PAD else move.operands[1:]
    shape = ArrayShape(source.dtype, move.dims)
    return Node(move.op, shape, (source, *others), move.attrs, move.name, move.metadata)


def unconverted(x: Node, moves: int = _MOST_MOVES) -> Node | None:
    """x as it would be without the conversion that it starts from, if there is one."""
    if x.op is ops.CONVERT:
        return x.operands[0]
    if moves and _only_moves(x) and (source := unconverted(x.operands[0], moves - 1)):
        return _moved(x, source)
    if moves and x.op is ops.CONCATENATE:
        parts = [
            part for each in x.operands if (part := unconverted(each, moves // 4))
        ]  # The search branches.
        if len(parts) == len(x.operands) and len({part.dtype for part in parts}) == 1:
            return build.concatenate(parts, x.attrs["dimension"])
    return None


def absorb_conversions(node: Node) -> Node | None:
    """dot(widen(x), y) -> dot(x, y), also through views, zero padding and concatenation"""
    if node.op not in CONTRACTIONS or not has_core_types(node):
        return None
    operands = []
    for x in node.operands:
        narrow = unconverted(x) if x.dtype is node.dtype else None
        operands.append(narrow if narrow and widens_exactly(narrow.dtype, node.dtype) else x)
    return None if tuple(operands) == node.operands else node.with_operands(operands)


class Widener:
    """The rule dot(x, y) -> dot(widen(x), widen(y)), for one module, whose dots share what it makes."""

    def __init__(self) -> None:
        self._made: dict[tuple[Node, DType], Node] = {}

    def __call__(self, node: Node) -> Node | None:
        if not is_mixed(node):
            return None
        return node.with_operands([self._widened(x, node.dtype, _MOST_MOVES) for x in node.operands])

    def _widened(self, x: Node, dtype: DType, moves: int) -> Node:
        """Padding comes after the conversion, so that a window's taps do not each convert an element."""
        if x.dtype is dtype:
            return x
        if (x, dtype) not in self._made:
            if moves and _only_moves(x) and x.op not in _SLICES:
                self._made[x, dtype] = _moved(x, self._widened(x.operands[0], dtype, moves - 1))
            else:
                converted = build.convert(x, dtype)
                self._made[x, dtype] = fold(converted) or converted
        return self._made[x, dtype]
