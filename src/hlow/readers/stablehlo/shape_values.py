"""Works out the small integer arrays that a program computes its shapes with, as numbers or `Size`s.

An element that depends on data gets a symbol of its own, so `(start + n) - start` is still `n`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node, Op
from hlow.hlo.sizes import Size, Symbol, maximum
from hlow.readers import size_arrays
from hlow.readers.size_arrays import ON_INTEGERS, POLYNOMIAL, Elements, is_short, sign
from hlow.readers.stablehlo import conditions
from hlow.readers.stablehlo.conditions import Condition, Truth

_MAX_NESTING, _MAX_FORMULA_LENGTH = 24, 8000
_REMAINDER_GROWTH = 4  # A remainder that rounds towards zero spells its dividend out several times.
_DATA = "data "  # begins the names of the symbols of data, as no size's name can

_ON_TRUTHS: dict[Op, Callable[..., Truth]] = {
    ops.NOT: conditions.negation,
    ops.AND: conditions.both,
    ops.OR: conditions.either,
    ops.XOR: conditions.differ,
}
_OTHERS = (ops.CONSTANT, ops.SIZE, ops.COMPARE, ops.SELECT, ops.DIVIDE, ops.REMAINDER, ops.CONVERT)


def _has_rule(node: Node) -> bool:
    is_left_out = node.op is ops.CONSTANT and node.attrs["value"] is None
    if is_left_out or not all(map(is_short, [node, *node.operands])):
        return False
    elementwise = _ON_TRUTHS if node.dtype is dtypes.PRED else ON_INTEGERS
    return size_arrays.only_moves(node) or node.op in elementwise or node.op in _OTHERS


def _through_calls(node: Node) -> Node:
    """The node, here or in a function that was called, whose value this is."""
    path: list[int] = []
    found = node
    while True:
        if found.op is ops.GET_TUPLE_ELEMENT:
            path.append(found.attrs["index"])
            found = found.operands[0]
        elif found.op is ops.TUPLE and path:
            found = found.operands[path.pop()]
        elif found.op is ops.CALL:
            found = found.attrs["to_apply"].root
        else:
            return node if path else found


def _may_overflow(node: Node, elements: Elements) -> bool:
    held = size_arrays.range_of(node)
    formulas = (x for x in elements if isinstance(x, Size))
    return any(sizes.least(x) not in held or sizes.greatest(x) not in held for x in formulas)


def depends_on_data(element: Any) -> bool:
    return isinstance(element, Size) and any(x.name.startswith(_DATA) for x in sizes.symbols_in([element]))


class ShapeValues:
    def __init__(self) -> None:
        self._elements: dict[Node, Elements] = {}
        self._is_known: dict[Node, bool] = {}
        self._may_wrap: set[Node] = set()  # Their formulas hold only while no step overflows.
        self._data_count = 0
        self._has_given_up = False  # on a formula, which a called function then takes for data
        self._bounds: dict[Symbol, int] = {}
        # A choice that rounds a truncated quotient or remainder down, and the formula that it comes to.
        self._floored: dict[tuple[Truth, int, int], int] = {}

    def share(self, inner: Node, outer: Node) -> None:
        """Notes that a parameter always has the value of this node."""
        if (elements := self.known(outer)) is not None:
            self._elements[inner], self._is_known[inner] = elements, True
            if outer in self._may_wrap:
                self._may_wrap.add(inner)

    def limit(self, count: Node, bound: int) -> None:
        """Notes that a scalar is a size that data sets."""
        self._elements[count] = (element := self._data(),)
        self._bounds.update(dict.fromkeys(sizes.symbols_in([element]), bound))

    def bound(self, element: int) -> int | None:
        """Of an element in which the only data are such sizes."""
        if any(x.name.startswith(_DATA) and x not in self._bounds for x in sizes.symbols_in([element])):
            return None
        terms = [sizes.polynomial({monomial: factor}) for monomial, factor in sizes.terms_of(element).items()]
        lowering = [
            term for term in terms if depends_on_data(term) and min(sizes.terms_of(term).values()) < 0
        ]
        return sizes.substitute(element - sum(lowering), self._bounds)

    def plainest(self, node: Node) -> Node:
        """The node, or a new constant if it is a scalar that is always one number or one symbol."""
        if not is_short(node) or node.dims or (elements := self.certain(node)) is None:
            return node
        (value,) = elements
        is_plain = isinstance(value, int) or (isinstance(value, Size) and sizes.as_symbol(value))
        return build.constant(value, node.dtype) if is_plain else node

    def known(self, node: Node) -> Elements | None:
        """The elements, unless data has a part in them."""
        if not self._comes_from_sizes(node):
            return None
        elements = self.elements(node)
        return None if any(map(depends_on_data, elements)) else elements

    def certain(self, node: Node) -> Elements | None:
        """The same, for a use as a value. No valid shape overflows, but a value wraps round."""
        elements = self.known(node)
        return None if node in self._may_wrap else elements

    def require_followed(self, node: Node) -> None:
        """Refuses sizes that no data has a part in, but whose formulas were given up."""
        require(
            self.known(node) is not None or not (self._comes_from_sizes(node) or self._has_given_up),
            "its sizes come from the arguments' by arithmetic that hlow cannot follow: "
            f"a formula nests more than {_MAX_NESTING} divisions, minima and maxima, or may overflow",
        )

    def elements(self, root: Node) -> Elements:
        require(is_short(root), f"{root.shape} cannot hold sizes")
        pending = [root]
        while pending:
            node = pending[-1]
            source = _through_calls(node)
            # A function serves many calls, so what is data to it has no one symbol outside.
            is_passed_on = source is not node and self._comes_from_sizes(source)
            inputs = [source] if is_passed_on else node.operands if _has_rule(node) else ()
            if node in self._elements:
                pending.pop()
            elif missing := [x for x in inputs if x not in self._elements]:
                pending += missing
            else:
                self._elements[node] = self._elements[source] if is_passed_on else self._evaluate(node)
                if not self._may_wrap.isdisjoint(inputs) or _may_overflow(node, self._elements[node]):
                    self._may_wrap.add(node)
        return self._elements[root]

    def _comes_from_sizes(self, root: Node) -> bool:
        """Much cheaper than working the elements out."""
        found, pending = self._is_known, [root]
        while pending:
            node = pending.pop()
            if node in found:
                continue
            source = _through_calls(node)
            inputs = node.operands if source is node else [source]
            if source is node and not _has_rule(node):
                found[node] = False
            elif missing := [x for x in inputs if x not in found]:
                pending += [node, *missing]
            else:
                found[node] = all(found[x] for x in inputs)
        return found[root]

    def _data(self) -> int:
        self._data_count += 1
        return sizes.of(Symbol(f"{_DATA}{self._data_count}", -(2**63), 2**63))

    def _too_complex(self) -> int:
        self._has_given_up = True
        return self._data()

    def _evaluate(self, node: Node) -> Elements:
        if not _has_rule(node):
            return tuple([self._data() for _ in range(node.array.size)])
        if node.op is ops.CONSTANT:
            return tuple(map(int, node.value.ravel()))
        if node.op is ops.SIZE:
            return (node.attrs["size"],)
        inputs = [self._elements[x] for x in node.operands]
        if size_arrays.only_moves(node):
            return size_arrays.moved(node, inputs)
        return tuple([self._stored(self._apply(node, row), node) for row in zip(*inputs)])

    def _apply(self, node: Node, row: Sequence[Any]) -> Any:
        op = node.op
        gives_truth = node.dtype is dtypes.PRED
        takes_truth = node.operands[-1].dtype is dtypes.PRED
        if any(map(depends_on_data, row)) and (op not in POLYNOMIAL or gives_truth):
            return self._data()
        if op in _ON_TRUTHS:
            return _ON_TRUTHS[op](*row)
        if op is ops.COMPARE and takes_truth and node.attrs["direction"] == "NE":
            return conditions.differ(*row)
        if op is ops.SELECT and not isinstance(row[0], Condition):
            return row[1] if row[0] else row[2]
        if op is ops.SELECT and tuple(row) in self._floored:
            return self._floored[row[0], row[1], row[2]]
        deepest = _MAX_NESTING * (_REMAINDER_GROWTH if op is ops.COMPARE else 1)
        if op not in POLYNOMIAL and size_arrays.nesting(row) > deepest:
            return self._too_complex()
        numbers = [conditions.indicator(x) for x in (row[1:] if op is ops.SELECT else row)]
        if op is ops.COMPARE:
            return conditions.compare(node.attrs["direction"], *numbers)
        if op in (ops.DIVIDE, ops.REMAINDER):
            quotient, remainder = self._divide(*numbers)
            return quotient if op is ops.DIVIDE else remainder
        result = conditions.choose(row[0], *numbers) if op is ops.SELECT else ON_INTEGERS[op](*numbers)
        return conditions.compare("NE", result, 0) if gives_truth else result

    def _divide(self, a: int, b: int) -> tuple[int, int]:
        """Rounds towards zero. JAX then mends that to round down, which is far shorter as a formula."""
        if b == 0:
            return -1, a
        quotient = sizes.floor_divide(maximum(a, 0), abs(b)) - sizes.floor_divide(maximum(-a, 0), abs(b))
        if conditions.at_least(b, 1) != 1:
            quotient = conditions.choose(conditions.equal(b, 0), -1, quotient * sign(b))
            return quotient, a - quotient * b
        rest = a - quotient * b
        is_inexact = conditions.compare("NE", rest, 0)
        signs_differ, is_negative = conditions.compare("NE", sign(a), 1), conditions.compare("LT", rest, 0)
        self._floored[conditions.both(signs_differ, is_inexact), quotient - 1, quotient] = a // b
        self._floored[conditions.both(is_negative, is_inexact), rest + b, rest] = a % b
        return quotient, rest

    def _stored(self, element: Any, node: Node) -> Any:
        """The element as the node's type holds it. Sizes are taken to fit a signed word."""
        held = size_arrays.range_of(node)
        if isinstance(element, int):
            return (element - held.start) % (held.stop - held.start) + held.start
        if len(repr(element)) > _MAX_FORMULA_LENGTH:
            return self._too_complex()
        if isinstance(element, Condition) or node.dtype in (dtypes.S32, dtypes.S64):
            return element
        return element if sizes.least(element) in held and sizes.greatest(element) in held else self._data()
