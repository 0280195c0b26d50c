"""The rows that a sort or a top-k orders."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import leaves
from hlow.schedule.library.keys import Order, find_keys


@dataclass(frozen=True)
class Rows:
    """Each result holds the first `kept` elements of an operand's ordered rows; one more, their positions."""

    count: int
    length: int
    stride: int
    kept: int
    orders: tuple[Order, ...]  # most significant first; none unless the comparator is an order of keys
    # What each order compares, from the comparator's parameters. A top-k compares the elements themselves.
    key_functions: tuple[Computation, ...] = field(compare=False)

    @property
    def key_bits(self) -> int:
        return sum(order.bits for order in self.orders)

    def __str__(self) -> str:
        keys = ", then ".join(map(str, self.orders)) or "the comparator"
        return f"{self.count} of length {self.length} and stride {self.stride}, first {self.kept} by {keys}"


def _rows(node: Node, dimension: int, orders: list[Order], key_functions: list[Computation]) -> Rows:
    dims = node.operands[0].dims
    length = dims[dimension]
    stride = math.prod(dims[dimension + 1 :])
    kept = leaves(node.shape)[0].dims[dimension]
    return Rows(math.prod(dims) // length, length, stride, kept, tuple(orders), tuple(key_functions))


def rows_to_sort(node: Node) -> Rows:
    comparator = node.attrs["to_apply"]
    keys = find_keys(comparator) or []
    functions = [Computation("key", comparator.parameters, key.value) for key in keys]
    return _rows(node, node.attrs["dimension"], [key.order for key in keys], functions)


def rows_of_top_k(node: Node) -> Rows:
    (x,) = node.operands
    return _rows(node, x.rank - 1, [Order(x.dtype, node.attrs["largest"], total=True)], [])
