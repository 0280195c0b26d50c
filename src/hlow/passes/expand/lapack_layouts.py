"""A LAPACK call reads and writes memory as column-major matrices, whatever layouts it names.

JAX's rules name that very layout. With any other, LAPACK sees the same elements in another order.
"""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.custom_calls import lapack_reorderings
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, TupleShape, argsort, leaves


def _reordered(x: Node, written: tuple[int, ...], read: tuple[int, ...]) -> Node:
    memory = build.reshape(build.transpose(x, written[::-1]), [x.dims[axis] for axis in reversed(read)])
    return build.transpose(memory, argsort(read[::-1]))


def with_usual_layouts(node: Node) -> Node | None:
    if (orders := lapack_reorderings(node)) is None:
        return None
    count = len(node.operands)
    operands = [_reordered(x, *order) for x, order in zip(node.operands, orders)]
    shapes = [
        ArrayShape(x.dtype, x.dims, order.usual) for x, order in zip(leaves(node.shape), orders[count:])
    ]
    shape = TupleShape(tuple(shapes)) if node.is_tuple else shapes[0]
    attrs = node.attrs | {"operand_layouts": tuple(order.usual for order in orders[:count])}
    results = build.arrays_of(Node(ops.CUSTOM_CALL, shape, tuple(operands), attrs))
    reordered = (_reordered(x, order.usual, order.named) for x, order in zip(results, orders[count:]))
    return build.nested(reordered, node.shape)
