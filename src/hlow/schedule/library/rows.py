"""The rows that a sort or a top-k orders."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import leaves
from hlow.schedule.library.keys import KeyOrder, find_keys


@dataclass(frozen=True)
class Rows:
    """Each result holds the first `kept` elements of an operand's ordered rows; one more, their positions."""

    count: int
    length: int
    stride: int
    kept: int
    orders: tuple[KeyOrder, ...]  # most significant first; none unless the comparator is an order of keys
    # What each order compares, from the comparator's parameters. A top-k compares the elements themselves.
    key_functions: tuple[Computation, ...] = field(compare=False)
    live: int  # `count`, or a `Size` if only so many are real

    @property
    def key_bits(self) -> int:
        return sum(order.bits for order in self.orders)

    def __str__(self) -> str:
        keys = ", then ".join(map(str, self.orders)) or "the comparator"
        return f"{self.live} of length {self.length} and stride {self.stride}, first {self.kept} by {keys}"


def rows_of(node: Node) -> Rows:
    """Of a sort or a top-k."""
    x, functions = node.operands[0], []
    if node.op is ops.TOPK:
        dimension, orders = x.rank - 1, [KeyOrder(x.dtype, node.attrs["largest"], total=True)]
    else:
        dimension, comparator = node.attrs["dimension"], node.attrs["to_apply"]
        keys = find_keys(comparator) or []
        orders = [key.order for key in keys]
        functions = [Computation("key", comparator.parameters, key.value) for key in keys]
    length, stride = x.dims[dimension], math.prod(x.dims[dimension + 1 :])
    kept = leaves(node.shape)[0].dims[dimension]
    count = x.array.size // length
    live = node.attrs.get("live_rows", count)
    return Rows(count, length, stride, kept, tuple(orders), tuple(functions), live)
