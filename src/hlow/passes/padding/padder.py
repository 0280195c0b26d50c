"""The walk that copies a symbolic computation at its bounds, and the tools that its rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hlow.errors import HlowError
from hlow.hlo import build, ops, sizes
from hlow.hlo.attributes import Padding
from hlow.hlo.dtypes import S64, DType
from hlow.hlo.formulas.expression import Term, apply, counting_type, iota, where
from hlow.hlo.ir import Node, Op, post_order
from hlow.hlo.shapes import Shape, leaves
from hlow.hlo.sizes import NeedsFixedSize, Size, Symbol, greatest, least
from hlow.hlo.symbolic import replace_in_attrs, replace_in_shape

# rule(padder, the symbolic node, *its operands at their bounds)
PaddingRule = Callable[..., Node]

_CONTROL = ops.WHILE, ops.CONDITIONAL, ops.CALL  # Whatever their shapes, their bodies may need the sizes.


def bounds(dims: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(greatest, dims))


def at_bounds(shape: Shape) -> Shape:
    return replace_in_shape(shape, greatest)


def varying_axes(dims: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(dims) if isinstance(size, Size)]


def _has_sizes(node: Node) -> bool:
    shapes = (leaf for x in (node, *node.operands) for leaf in leaves(x.shape))
    found: list[int] = []
    replace_in_attrs(node.attrs, found.append)
    return bool(found) or any(varying_axes(shape.dims) for shape in shapes)


def _floor_divide(a: Term | int, b: Term | int) -> Term:
    model = a if isinstance(a, Term) else b
    assert isinstance(model, Term)
    a, b = model.like(a), model.like(b)
    return where(b.equals(0), 0, where(a < 0, a - (b - 1), a) / b)


_FUNCTIONS = {
    "//": _floor_divide,
    "max": lambda a, b: apply(ops.MAXIMUM, a, b),
    "min": lambda a, b: apply(ops.MINIMUM, a, b),
}


def select_first(x: Node, axis: int, count: Node, fill: Node) -> Node:
    """What a `mask` means: x before `count` along the axis, and `fill` from there on."""
    is_real = iota(x.dims, axis, count.dtype) < Term(count).filling(x.dims)
    return where(is_real, Term(x), Term(fill).filling(x.dims)).node


def by_parts(function: Callable[..., Node], *operands: Node) -> Node:
    """Complex arithmetic becomes that of the parts, whose loops must each find their own mask."""
    if not operands[0].dtype.is_complex:
        return function(*operands)
    parts = (function(*(build.make(part, x) for x in operands)) for part in (ops.REAL, ops.IMAG))
    return build.make(ops.COMPLEX, *parts)


class Padder:
    """Each array keeps its real elements at their own indices. All others are padding, of any value."""

    def __init__(
        self, rules: Mapping[Op, PaddingRule], symbols: Mapping[Symbol, Node], limits: Sequence[Symbol]
    ) -> None:
        """`symbols` has s64 values. Loops will be able to stop at sizes that have only those in `limits`."""
        self.rules, self.symbols, self.limits = rules, dict(symbols), limits
        self.copies: dict[Node, Node] = {}
        self.effects: list[Node] = []
        self._seen: set[Node] = set()
        self._labelled: set[Node] = set()
        self._sizes: dict[int, Node] = {}

    def bind(self, node: Node, copy: Node) -> None:
        self.copies[node] = copy
        self._seen.add(node)
        self._labelled.add(copy)

    def value(self, root: Node) -> Node:
        """A rule may also ask for a symbolic node that it has made of the original's operands."""
        for node in post_order([root], self._seen):
            try:
                copy = self._copy(node, [self.copies[operand] for operand in node.operands])
            except NeedsFixedSize as error:
                raise NeedsFixedSize(_located(node, str(error))) from None
            if copy.shape != at_bounds(node.shape):
                copy = self._resized_like(copy, node.shape)
            for made in post_order([copy], self._labelled):
                made.metadata = made.metadata or node.metadata
            self.copies[node] = copy
        return self.copies[root]

    def _copy(self, node: Node, operands: list[Node]) -> Node:
        rule = self.rules.get(node.op)
        if rule and (node.op in _CONTROL or _has_sizes(node)):
            return rule(self, node, *operands)
        if _has_sizes(node) and not ops.is_elementwise(node):
            raise NeedsFixedSize("its result depends on the shape in a way that hlow cannot pad")
        return self.same(node, *operands)

    def _resized_like(self, x: Node, shape: Shape) -> Node:
        """The bound of a result's size need not be the size that the operands' bounds give."""
        parts = zip(build.elements(x), leaves(shape))
        return build.nested((self.resized(part, bounds(leaf.dims)) for part, leaf in parts), shape)

    def same(self, node: Node, *operands: Node, **attrs: Any) -> Node:
        """The node's own op on these operands."""
        if any(x.op is ops.SIZE for callee in node.called for x in callee.nodes):
            raise NeedsFixedSize("the function that it applies reads a size")
        attrs = replace_in_attrs({**node.attrs, **attrs}, greatest)
        copy = build.make(node.op, *operands, shape=at_bounds(node.shape), **attrs)
        return self.kept(build.labelled(copy, node.name, node.metadata))

    def kept(self, copy: Node) -> Node:
        if copy.has_effect:
            self.effects.append(copy)
        return copy

    def size(self, size: int, dtype: DType = S64) -> Node:
        if not isinstance(size, Size):
            return build.constant(size, dtype)
        if size not in self._sizes:
            if unknown := [x.name for x in sizes.symbols_in([size]) if x not in self.symbols]:
                raise HlowError(f"nothing sets the size {unknown[0]} before it is needed")
            self._sizes[size] = sizes.fold(size, lambda x: Term(self.symbols[x]), _FUNCTIONS).node
        return build.convert(self._sizes[size], dtype)

    def spread(self, size: int, like: Node) -> Term:
        """The size in every element of an integer array."""
        return Term(self.size(size, like.dtype)).filling(like.dims)

    def can_limit(self, size: int) -> bool:
        return bool(self.limits) and all(symbol in self.limits for symbol in sizes.symbols_in([size]))

    def masked(self, x: Node, axis: int, size: int, fill: Node) -> Node:
        """With `fill` in the padding along one axis."""
        if least(size) >= x.dims[axis]:
            return x
        count = self.size(size, counting_type(x.dims[axis]))
        if not self.can_limit(size):
            return select_first(x, axis, count, fill)
        return by_parts(
            lambda x, fill: build.make(ops.MASK, x, count, fill, dimension=axis, size=size), x, fill
        )

    def marked(self, x: Node, dims: Sequence[int]) -> Node:
        """Says that no padding is needed, for an op whose reads would not show it."""
        for axis in varying_axes(dims):
            if self.can_limit(dims[axis]):
                x = build.make(ops.MASK, x, dimension=axis, size=dims[axis])
        return x

    def all_marked(self, x: Node, shape: Shape) -> Node:
        """The same for each array of a tuple."""
        if not any(varying_axes(leaf.dims) for leaf in leaves(shape)):
            return x
        return build.nested(
            map(self.marked, build.arrays_of(x), (leaf.dims for leaf in leaves(shape))), shape
        )

    def resized(self, x: Node, dims: Sequence[int]) -> Node:
        """With more or less padding."""
        x = build.slice_(x, [0] * x.rank, map(min, x.dims, dims))
        extra = [Padding(high=new - old) for new, old in zip(dims, x.dims)]
        return build.pad(x, build.constant(0, x.dtype), extra)

    def window(self, x: Node, axis: int, start: int, length: int, fill: Node) -> Node:
        """x[start : start + length] along an axis, with `fill` where that lies outside x."""
        low, high = max(-least(start), 0), max(greatest(start) + length - x.dims[axis], 0)
        x = build.pad(x, fill, [Padding(low, high) if d == axis else Padding() for d in range(x.rank)])
        if not isinstance(start, Size):
            return build.slice_along(x, axis, start + low, start + low + length)
        starts = [self.size(start + low if d == axis else 0) for d in range(x.rank)]
        return build.make(ops.DYNAMIC_SLICE, x, *starts, sizes=(*x.dims[:axis], length, *x.dims[axis + 1 :]))


def _located(node: Node, problem: str) -> str:
    """The innermost node names the place."""
    if " varies, and " in problem:
        return problem
    what, source = node.attrs.get("target", node.op.name), node.metadata
    place = f" at {source.source_file}:{source.source_line}" if source and source.source_file else ""
    return f"a size of {what}{place} varies, and {problem}"
