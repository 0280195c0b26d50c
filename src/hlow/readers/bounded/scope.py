"""What inference knows within one computation: the values of sizes, and the checks that it has added."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlow.hlo import build, custom_calls, dtypes, ops, sizes
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node, post_order
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size, Symbol
from hlow.hlo.verifier import check_node
from hlow.readers.bounded.markers import UNBOUNDED
from hlow.readers.bounded.resizing import resized, resized_along
from hlow.readers.bounded.values import Known, known_elements

Place = tuple[int, int]  # an operand's number, and an axis of it


class Symbols:
    """Those of one module."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self.of_arguments: set[Symbol] = set()
        self.equal: dict[Symbol, int] = {}  # what an argument's size has turned out to be

    def fresh(self, hint: str, bound: int) -> int:
        is_open = any(symbol.high == sizes.MAX_SIZE for symbol in sizes.symbols_in([bound]))
        high = None if is_open else sizes.greatest(bound)
        stem, copies = re.sub(r"[\W_]+", "_", hint, flags=re.ASCII).strip("_"), 1
        name = stem
        while name in self._names:
            copies += 1
            name = f"{stem}_{copies}"
        self._names.add(name)
        return sizes.symbol(name, 0, high)

    def forget_data_sizes(self) -> None:
        self._names = {symbol.name for symbol in self.of_arguments}

    def resolved(self, size: int) -> int:
        while any(symbol in self.equal for symbol in sizes.symbols_in([size])):
            size = sizes.substitute(size, self.equal)
        return size

    def unify(self, a: int, b: int) -> None:
        """Makes two sizes one, if the arguments' shapes can say so."""
        a, b = self.resolved(a), self.resolved(b)
        if not self.of_arguments.issuperset(sizes.symbols_in([a, b])):
            return
        for size, other in ((b, a), (a, b)):
            symbol = sizes.as_symbol(size)
            is_free = symbol is not None and symbol not in sizes.symbols_in([other])
            if symbol and is_free and sizes.least(other) >= 0 and sizes.greatest(other) <= symbol.high:
                self.equal[symbol] = other
                return


class Scope:
    def __init__(self, symbols: Symbols, always_runs: bool) -> None:
        self.symbols = symbols
        self.always_runs = always_runs  # A branch or a loop may need sizes to be equal only when it runs.
        self.known: dict[Node, Known] = {}
        self.effects: list[Node] = []
        self._own_symbols: set[Symbol] = set()
        self.source: Node  # the node at its bounds that is being translated
        self._adopted: set[Node] = set()
        self._checked: set[tuple[int, int]] = set()

    def adopt(self, result: Node) -> Node:
        """Verifies and labels the nodes that are new. A known scalar becomes its formula."""
        for node in post_order([result], self._adopted):
            check_node(node)
            node.metadata = node.metadata or self.source.metadata
            if node.has_effect:
                self.effects.append(node)
            if (elements := known_elements(node, self.known)) is not None:
                self.known[node] = elements
        (value, *_) = self.known.get(result) or (None,)
        if value is None or result.dims or result.op is ops.CONSTANT:
            return result
        plain = build.constant(value, result.dtype)
        self.known[plain] = (value,)
        post_order([plain], self._adopted)
        return plain

    def check(self, holds: Node, complaint: str) -> None:
        source = self.source
        self.adopt(custom_calls.check(holds, f"{source.name or source.op.name}: {complaint}"))

    def require_equal(self, a: int, b: int) -> None:
        if a == b or (a, b) in self._checked:
            return
        self._checked.add((a, b))
        if self.always_runs:
            self.symbols.unify(a, b)
        same = build.compare("EQ", build.constant(a, dtypes.S64), build.constant(b, dtypes.S64))
        self.check(same, f"the sizes {a} and {b} must be equal")

    def common(self, found: Sequence[int], bound: int) -> int:
        """The size of dimensions that must be equal. As on XLA, one at the bound follows the others."""
        first, *others = [size for size in found if size != bound] or [bound]
        for other in others:
            self.require_equal(first, other)
        return first

    def agreeing(self, operands: Sequence[Node], groups: Sequence[Sequence[Place]]) -> list[Node]:
        """The operands, with one size for each group of their dimensions."""
        dims = [list(x.dims) for x in operands]
        for group in groups:
            bound = self.source.operands[group[0][0]].dims[group[0][1]]
            size = self.common([dims[number][axis] for number, axis in group], bound)
            for number, axis in group:
                dims[number][axis] = size
        return list(map(resized, operands, dims))

    def at_bound(self, x: Node, axis: int, bound: int) -> Node:
        """For an op that has no meaning at any other size."""
        require(bound != UNBOUNDED, f"dimension {axis} of an operand needs a bound")
        self.require_equal(bound, x.dims[axis])
        return resized_along(x, axis, bound)

    def with_size(self, x: Node, axis: int, count: Node, bound: int) -> Node:
        """The array, with as many elements along an axis as an integer scalar says."""
        require(bound != UNBOUNDED, "a size that is set at run time needs a bound")
        count = self.adopt(count)
        (size,) = self.known.get(count, (None,))
        if size is None:  # Padding checks a symbol against its range.
            needs_check = isinstance(bound, Size) or bound == 0
        else:
            needs_check = sizes.least(size) < 0 or sizes.least(bound - size) < 0
        if needs_check:
            wide = build.convert(count, dtypes.S64)
            low, high = build.constant(0, dtypes.S64), build.constant(bound, dtypes.S64)
            is_inside = build.compare("EQ", wide, build.make(ops.CLAMP, low, wide, high))
            self.check(is_inside, f"a size must be from 0 to its bound, {bound}")
        if size is not None:
            return resized_along(x, axis, sizes.minimum(sizes.maximum(size, 0), bound))
        return self.with_symbol(resized_along(x, axis, bound), axis, count)

    def with_symbol(self, x: Node, axis: int, count: Node) -> Node:
        """Cuts an axis that is at its bound to a size that only the data tells."""
        size = self.symbols.fresh(f"{stem_of(self.source.name) or 'data'}_size", x.dims[axis])
        if not isinstance(size, Size):
            return x
        self._own_symbols.update(sizes.symbols_in([size]))
        shape = ArrayShape(x.dtype, (*x.dims[:axis], size, *x.dims[axis + 1 :]))
        x = self.adopt(build.make(ops.SET_DIMENSION_SIZE, x, count, shape=shape, dimension=axis))
        self._learn(count, size)
        return x

    def has_set(self, size: int) -> bool:
        """Whether a size has a symbol that cannot leave this computation."""
        return not self._own_symbols.isdisjoint(sizes.symbols_in([size]))

    def holds_a_size(self, x: Node) -> bool:
        return any(isinstance(element, Size) for element in self.known.get(x, ()))

    def size_of(self, count: Node, bound: int) -> int:
        return self.with_size(build.full([bound], False, dtypes.PRED), 0, count, bound).dims[0]

    def _learn(self, count: Node, size: int) -> None:
        """So that whatever else is cut to this count gets the same symbol."""
        self.known[count] = (size,)
        while count.op in (ops.RESHAPE, ops.CONVERT, ops.SLICE, ops.CONCATENATE, ops.COPY):
            source = count.operands[0]
            is_exact = source.dtype.is_integer and source.dtype.bits <= count.dtype.bits
            if len(count.operands) > 1 or source.array.size != 1 or not is_exact:
                return
            count = source
            self.known[count] = (size,)


def stem_of(name: str) -> str:
    """Without the number that XLA adds to make a name unique."""
    return re.sub(r"(\.\d+)+$", "", name)
