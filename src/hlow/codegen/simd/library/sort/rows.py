"""The rows that a sort or a top-k orders: where their elements lie, their keys and their results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlow.codegen.kernels import Task
from hlow.codegen.simd.library.sort.keys import Order, find_keys
from hlow.codegen.simd.library.tasks import divide
from hlow.codegen.simt.kernels import GridTask
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import leaves
from hlow.kernel.formats import decode, storage_type
from hlow.kernel.ir import I32, I64, Type, Value
from hlow.kernel.scalar import call_computation

AnyTask = Task | GridTask

# One element of each operand -> the values that are compared.
KeyValues = Callable[[AnyTask, list[Value]], Sequence[Value]]


class Rows:
    """Each result holds the first `kept` elements of an operand's ordered rows; one more, their positions."""

    def __init__(
        self,
        node: Node,
        dimension: int,
        orders: Sequence[Order] = (),
        key_values: KeyValues = lambda b, elements: elements,
    ) -> None:
        dims, results = node.operands[0].dims, leaves(node.shape)
        self.node = node
        self.length = dims[dimension]
        self.count = math.prod(dims) // self.length
        self.stride = math.prod(dims[dimension + 1 :])
        self.kept = results[0].dims[dimension]
        self.orders = orders
        self.key_bits = sum(order.bits for order in orders)
        self._key_values = key_values
        self._types = [storage_type(operand.dtype) for operand in node.operands]
        self._wants_positions = len(results) > len(node.operands)

    def _start(self, row: Value, length: int) -> Value:
        outer, inner = divide(row, self.stride)
        return outer * (length * self.stride) + inner

    def _operands(self, b: AnyTask, row: Value) -> list[tuple[Type, Value]]:
        start = self._start(row, self.length)
        return [(type, b.offset(b.operand(number), start, type)) for number, type in enumerate(self._types)]

    def _decode(self, b: AnyTask, stored: list[Value]) -> list[Value]:
        return [decode(b, x, operand.dtype) for x, operand in zip(stored, self.node.operands)]

    def at(self, b: AnyTask, row: Value, positions: Value) -> list[Value]:
        """Each operand's value at one position or a vector of them."""
        offsets = positions * self.stride
        return self._decode(b, [b.gather(type, start, offsets) for type, start in self._operands(b, row)])

    def along(self, b: AnyTask, row: Value, first: Value, lanes: int) -> list[Value]:
        """Each operand's values at successive positions."""
        if self.stride > 1:
            return self.at(b, row, first + b.vector(range(lanes), I64))
        return self._decode(b, [b.load(t.times(lanes), start, first) for t, start in self._operands(b, row)])

    def across(self, b: AnyTask, rows: Sequence[Value], position: Value) -> list[Value]:
        """Each operand's values in an aligned group of successive rows, of which the last may repeat."""
        lanes, offset = len(rows), position * self.stride
        if self.stride % lanes == 0:
            return self._decode(b, [b.load(t.times(lanes), x, offset) for t, x in self._operands(b, rows[0])])
        vectors = [b.constant(0, type.times(lanes)) for type in self._types]
        for lane, row in enumerate(rows):
            scalars = [b.load(type, start, offset) for type, start in self._operands(b, row)]
            vectors = [b.insert(vector, x, lane) for vector, x in zip(vectors, scalars)]
        return self._decode(b, vectors)

    def keys(self, b: AnyTask, elements: list[Value]) -> list[tuple[Value, int]]:
        """The keys with their widths, least significant first."""
        values = self._key_values(b, elements)
        return [(order.key(b, x), order.bits) for order, x in zip(self.orders, values, strict=True)][::-1]

    def precedes(self, b: AnyTask, row: Value, one: Value, other: Value) -> Value:
        """What a sort's comparator says of the elements at two positions."""
        arguments = _interleave(self.at(b, row, one), self.at(b, row, other))
        return call_computation(b, self.node.attrs["to_apply"], arguments)[0]

    def write(self, b: AnyTask, row: Value, rank: Value, position: Value) -> None:
        """Makes the element at `position` number `rank` of the results."""
        values = [b.load(type, start, position * self.stride) for type, start in self._operands(b, row)]
        if self._wants_positions:
            values.append(b.resize(position, I32, False))
        for number, x in enumerate(values):
            b.store(x, b.offset(b.result(number), self._start(row, self.kept), x.type), rank * self.stride)


def _interleave(lefts: list[Value], rights: list[Value]) -> list[Value]:
    return [x for pair in zip(lefts, rights) for x in pair]


def rows_to_sort(node: Node) -> Rows:
    """They have no `orders` unless the comparator is an order of keys."""
    comparator, keys = node.attrs["to_apply"], find_keys(node.attrs["to_apply"]) or []
    functions = [Computation("key", comparator.parameters, key.value) for key in keys]

    def key_values(b: AnyTask, elements: list[Value]) -> list[Value]:
        return [call_computation(b, function, _interleave(elements, elements))[0] for function in functions]

    return Rows(node, node.attrs["dimension"], [key.order for key in keys], key_values)


def rows_of_top_k(node: Node) -> Rows:
    (x,) = node.operands
    return Rows(node, x.rank - 1, [Order(x.dtype, node.attrs["largest"], total=True)])
