"""Gives a weight of 2 or 4 bits to the program as the bytes that hold it, and ordinary ops that unpack them.

    s4[64,96] constant  ->  bytes  = u8[192,16] constant
                            shifts = u8[192,2,16] iota along the middle axis, times 4
                            reshape(convert(broadcast(bytes) >> shifts))

No back end need know of it, and fusion computes each element where it is read. See `hlo/sub_byte.py`.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_module, weight_of
from hlow.hlo.sub_byte import RUN_BYTES, is_sub_byte, per_byte
from hlow.hlo.weights import Weight


def unpack_where_read(module: Module) -> Module:
    """The weights must have their final order."""

    def unpacked(node: Node) -> Node | None:
        weight = _sub_byte_weight(node)
        return _elements(weight) if weight else None

    if not any(map(_sub_byte_weight, module.nodes_of([ops.CONSTANT]))):
        return module
    return rewrite_module(rewrite_module(module, _without_pack), unpacked)


def _sub_byte_weight(node: Node) -> Weight | None:
    weight = weight_of(node)
    return weight if weight and is_sub_byte(node.dtype) else None


def _without_pack(node: Node) -> Node | None:
    """A weight's own `pack` moves nothing by now, and would only store what has been unpacked."""
    return node.operands[0] if node.op is ops.PACK and _sub_byte_weight(node.operands[0]) else None


def _elements(weight: Weight) -> Node:
    dtype = weight.store.dtype
    runs = weight.store.laid_out(weight.order).reshape(-1, RUN_BYTES)
    stored = build.pack(build.constant(runs), (0, 1))  # No rewrite can then fold them into another constant.
    dims = len(runs), per_byte(dtype), RUN_BYTES
    shifts = build.make(ops.MULTIPLY, build.iota(dims, 1, dtypes.U8), build.full(dims, dtype.bits, dtypes.U8))
    shifted = build.make(ops.SHIFT_RIGHT_LOGICAL, build.broadcast(stored, dims, (0, 2)), shifts)
    # A conversion to a narrower integer keeps the low bits.
    fields = build.convert(shifted, dtype if dtype.is_integer else dtypes.unsigned(dtype.bits))
    if dtype.is_float:
        fields = build.bitcast_convert(fields, dtype)
    if fields.array.size > weight.size:
        fields = build.slice_along(build.reshape(fields, [fields.array.size]), 0, 0, weight.size)
    return build.reshape(fields, weight.shape)
