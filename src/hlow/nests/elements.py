"""The expression for one element of a pointwise node. Views turn into index arithmetic here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from hlow.hlo import dtypes, ops
from hlow.hlo.attributes import IndexingDims, Padding
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.iteration import VIEWS, reshape_groups, rough_cost
from hlow.hlo.scalars import evaluate_scalar
from hlow.nests import index as ix
from hlow.nests.index import ZERO, Index
from hlow.nests.ir import (
    Apply,
    Array,
    Choose,
    Clamped,
    Constant,
    Expr,
    Indices,
    Load,
    Position,
    inside,
    open_tests,
    variables_of,
)


class Elements:
    """Lowers nodes to expressions, down to loads from the nodes that have arrays."""

    def __init__(self, arrays: dict[Node, list[Array]]) -> None:
        self.arrays = arrays
        # By place, and then by node: a chain of elementwise ops then hashes its indices only once.
        self._known: dict[Indices, dict[Node, Expr]] = {}

    def at(self, node: Node, indices: Sequence[Index]) -> Expr:
        place = tuple([index if size != 1 else ZERO for index, size in zip(indices, node.dims)])
        return self._at(node, place, self._known.setdefault(place, {}))

    def _at(self, node: Node, place: Indices, known: dict[Node, Expr]) -> Expr:
        expr = known.get(node)
        if expr is None:
            arrays = self.arrays.get(node)
            expr = known[node] = Load(arrays[0], place) if arrays else self._compute(node, place, known)
        return expr

    def remember(self, node: Node, place: Indices, value: Expr) -> None:
        """A node that has an array need then not be loaded from there."""
        self._known.setdefault(place, {})[node] = value

    def compute(self, node: Node, place: Indices) -> Expr:
        """Even if it has an array. The index along a dimension of size 1 must be zero."""
        return self._compute(node, place, self._known.setdefault(place, {}))

    def _compute(self, node: Node, place: Indices, known: dict[Node, Expr]) -> Expr:
        if rule := _RULES.get(node.op):
            return rule(self, node, place)
        dims = node.dims
        expr = _apply(
            node, [self._at(x, place, known) if x.dims == dims else self.at(x, place) for x in node.operands]
        )
        expr.origin = node
        return expr

    def start(self, node: Node, indices: Sequence[Index], low: int, high: int) -> Index:
        """An element of an integer node as an index, clamped."""
        expr = self.at(node, indices)
        if low == high:
            return ix.constant(low)
        if isinstance(expr, Constant):
            return ix.constant(min(max(int(expr.value), low), high))
        return ix.of(Clamped(expr, low, high, variables_of(expr)))

    def window_starts(self, starts: Sequence[Node], whole: Node, sizes: Sequence[int]) -> list[Index]:
        return [self.start(start, (), 0, dim - size) for start, dim, size in zip(starts, whole.dims, sizes)]

    def indexed(
        self,
        whole: Node,
        starts: Node,
        dims: IndexingDims,
        sizes: Sequence[int],
        indices: Indices,
        margin: int,
    ) -> tuple[list[Index], list[Index]]:
        """For gather and scatter: where the window starts in `whole`, and where the element lies within it.

        Starts are clamped to `margin` beyond the places where the window fits.
        """
        batch = [index for d, index in enumerate(indices) if d not in dims.window]
        corner, within = [ZERO] * whole.rank, [ZERO] * whole.rank
        vector = dims.index_vector_dim
        for component, d in enumerate(dims.index_map):
            place = batch[:vector] + [ix.constant(component)] * (vector < starts.rank) + batch[vector:]
            corner[d] = self.start(starts, place, -margin, whole.dims[d] - sizes[d] + margin)
        for d, source in zip(dims.operand_batch, dims.indices_batch):
            within[d] = batch[source - (source > vector)]
        for d, source in zip(dims.operand_window(whole.rank), dims.window):
            within[d] = indices[source]
        return corner, within

    def padded(self, node: Node, padding: Iterable[Padding], indices: Sequence[Index], fill: Expr) -> Expr:
        inner, tests = [], []
        for index, (low, _, interior), size in zip(indices, padding, node.dims):
            shifted = index - low
            inner.append(shifted // (interior + 1))
            tests += inside(shifted, (size - 1) * (interior + 1) + 1)
            if interior:
                tests.append(0 - shifted % (interior + 1))
        return choose(tests, lambda: self.at(node, inner), lambda: fill)


def choose(tests: Sequence[Index], if_so: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
    if any(test.high < 0 for test in tests):
        return otherwise()
    undecided = open_tests(tests)
    return Choose(undecided, if_so(), otherwise()) if undecided else if_so()


def _apply(node: Node, args: Sequence[Expr]) -> Expr:
    if node.op is ops.CONSTANT:
        return Constant(node.value.reshape(())[()], node.dtype)
    return Apply(node.op, node.attrs, node.dtype, args, rough_cost(node))


def combined(combiner: Computation, args: Sequence[Expr]) -> list[Expr]:
    return evaluate_scalar(combiner, args, _apply)


def _iota(elements: Elements, node: Node, indices: Indices) -> Expr:
    dimension = node.attrs["dimension"]
    position = Position(indices[dimension], dtypes.S32 if node.dims[dimension] < 2**31 else dtypes.S64)
    return position if position.dtype is node.dtype else Apply(ops.CONVERT, {}, node.dtype, [position])


def _view(elements: Elements, node: Node, indices: Indices) -> Expr:
    return elements.at(node.operands[0], _source_indices(elements, node, indices))


def merged_indices(node: Node, indices: Indices) -> Indices:
    """For `split-rows` and `merge-rows`: an element's place on the merged side."""
    axis, sizes = node.attrs["dimension"], node.attrs["sizes"]
    stop = axis + len(sizes)
    return (*indices[:axis], ix.ravel_real(indices[axis:stop], sizes), *indices[stop:])


def _source_indices(elements: Elements, node: Node, indices: Indices) -> list[Index]:
    """Where in its first operand a view finds an element."""
    (source, *starts), attrs = node.operands, node.attrs
    match node.op:
        case ops.BROADCAST:
            return [indices[d] for d in attrs["dimensions"]]
        case ops.TRANSPOSE:
            return [indices[attrs["dimensions"].index(d)] for d in range(node.rank)]
        case ops.REVERSE:
            flipped = attrs["dimensions"]
            return [node.dims[d] - 1 - index if d in flipped else index for d, index in enumerate(indices)]
        case ops.SLICE:
            ranges = zip(indices, attrs["starts"], attrs["strides"])
            return [index * stride + start for index, start, stride in ranges]
        case ops.SPLIT_ROWS:
            return list(merged_indices(node, indices))
        case ops.DYNAMIC_SLICE:
            corner = elements.window_starts(starts, source, node.dims)
            return [start + index for start, index in zip(corner, indices)]
        case ops.GATHER:
            corner, within = elements.indexed(
                source, starts[0], node.indexing_dims, attrs["sizes"], indices, 0
            )
            return [start + index for start, index in zip(corner, within)]
    assert node.op is ops.RESHAPE
    inner: dict[int, Index] = {}
    for these, those in reshape_groups(source.dims, node.dims):
        if len(these) == len(those) == 1:
            inner[these[0]] = indices[those[0]]
            continue
        position = ix.ravel([indices[d] for d in those], [node.dims[d] for d in those])
        inner |= zip(these, ix.unravel(position, [source.dims[d] for d in these]))
    return [inner.get(d, ZERO) for d in range(source.rank)]


def _pad(elements: Elements, node: Node, indices: Indices) -> Expr:
    source, fill = node.operands
    return elements.padded(source, node.attrs["padding"], indices, elements.at(fill, ()))


def _concatenate(elements: Elements, node: Node, indices: Indices) -> Expr:
    axis = node.attrs["dimension"]
    starts = [0, *itertools.accumulate(part.dims[axis] for part in node.operands)]

    def part(n: int) -> Expr:
        return elements.at(
            node.operands[n], (*indices[:axis], indices[axis] - starts[n], *indices[axis + 1 :])
        )

    return _among(part, indices[axis], starts, 0, len(node.operands) - 1)


def _among(part: Callable[[int], Expr], index: Index, starts: list[int], first: int, last: int) -> Expr:
    if first == last:
        return part(first)
    middle = (first + last + 1) // 2
    return choose(
        [index - starts[middle]],
        lambda: _among(part, index, starts, middle, last),
        lambda: _among(part, index, starts, first, middle - 1),
    )


def _dynamic_update_slice(elements: Elements, node: Node, indices: Indices) -> Expr:
    source, update, *starts = node.operands
    corner = elements.window_starts(starts, source, update.dims)
    inner = [index - start for index, start in zip(indices, corner)]
    tests = [test for index, size in zip(inner, update.dims) for test in inside(index, size)]
    return choose(tests, lambda: elements.at(update, inner), lambda: elements.at(source, indices))


def _unrolled_reduce(elements: Elements, node: Node, indices: Indices) -> Expr:
    source, initial = node.operands
    reduced, kept = node.attrs["dimensions"], iter(indices)
    choices = [
        map(ix.constant, range(size)) if d in reduced else [next(kept)] for d, size in enumerate(source.dims)
    ]
    assert math.prod(source.dims), "empty reductions are simplified away"
    total = elements.at(initial, ())
    for place in itertools.product(*choices):
        (total,) = combined(node.attrs["to_apply"], [total, elements.at(source, place)])
    return total


def _tuple_element(elements: Elements, node: Node, indices: Indices) -> Expr:
    return Load(elements.arrays[node.operands[0]][node.attrs["index"]], indices)


_RULES: dict[Op, Callable[[Elements, Node, Indices], Expr]] = {
    **dict.fromkeys((*VIEWS, ops.GATHER), _view),
    ops.IOTA: _iota,
    ops.PAD: _pad,
    ops.CONCATENATE: _concatenate,
    ops.DYNAMIC_UPDATE_SLICE: _dynamic_update_slice,
    ops.REDUCE: _unrolled_reduce,
    ops.GET_TUPLE_ELEMENT: _tuple_element,
}
