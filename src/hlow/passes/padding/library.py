"""Sorts, FFTs, factorisations and custom calls. Padding along a batch axis does no harm to any of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.hlo import build, dtypes, lapack, ops
from hlow.hlo.custom_calls import lapack_reorderings
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, counting_type, iota
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import inlined
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.hlo.sizes import NeedsFixedSize, Size, greatest
from hlow.passes.expand.custom_calls import custom_call as as_plain_ops
from hlow.passes.padding.padder import Padder, varying_axes


def _padding_last(comparator: Computation) -> Computation:
    """It takes a first pair of arguments, which are 1 for padding."""

    def body(a: Node, b: Node, *others: Node) -> Node:
        in_order = Term(inlined(comparator, others).value)
        return ((Term(a) < Term(b)) | Term(a).equals(Term(b)) & in_order).node

    shapes = [*[ArrayShape(dtypes.U8)] * 2, *(each.shape for each in comparator.parameters)]
    return build.computation(comparator.name, shapes, body)


def sort(p: Padder, node: Node, *operands: Node) -> Node:
    axis, dims = node.attrs["dimension"], node.operands[0].dims
    if not isinstance(dims[axis], Size):
        return p.same(node, *(p.marked(x, dims) for x in operands))
    places = iota(operands[0].dims, axis, counting_type(operands[0].dims[axis]))
    is_padding = (places >= p.spread(dims[axis], places.node)).to(dtypes.U8)
    arrays = (p.marked(x, (*dims[:axis], 0, *dims[axis + 1 :])) for x in (is_padding.node, *operands))
    ordered = p.same(node, *arrays, to_apply=_padding_last(node.attrs["to_apply"]))
    return build.one_or_tuple(build.elements(ordered)[1:])


def _last_in_order(dtype: DType, is_descending: bool) -> Node:
    """In the total order of floats, the two ends are NaNs with every bit of the payload set."""
    if dtype.is_float:
        all_ones = (1 << dtype.bits) - 1
        bits = all_ones if is_descending else all_ones >> 1
        return build.bitcast_convert(build.constant(bits, dtypes.unsigned(dtype.bits)), dtype)
    if dtype is dtypes.PRED:
        return build.constant(not is_descending, dtype)
    limits = np.iinfo(dtype.numpy)
    return build.constant(limits.min if is_descending else limits.max, dtype)


def topk(p: Padder, node: Node, x: Node) -> Node:
    """Of equal elements the earlier comes first, so padding never takes a real one's place."""
    dims = node.operands[0].dims
    x = p.resized(x, (*x.dims[:-1], max(x.dims[-1], greatest(node.attrs["k"]))))
    if dims[-1] != x.dims[-1]:
        is_plain_integer = not x.dtype.is_float and x.dtype.bits in (1, 8)
        if x.dtype.bits < 16 and not is_plain_integer:
            raise NeedsFixedSize(f"hlow has no padding for {x.dtype} there")
        x = p.masked(x, x.rank - 1, dims[-1], _last_in_order(x.dtype, node.attrs["largest"]))
    return p.same(node, p.marked(x, dims[:-1]))


def _on_batches(p: Padder, node: Node, operands: Sequence[Node], batch_rank: int) -> Node:
    shapes = [leaf for x in (node, *node.operands) for leaf in leaves(x.shape)]
    if any(varying_axes(shape.dims[batch_rank:]) for shape in shapes):
        raise NeedsFixedSize("only its batch may")
    return _cleared(p, node, operands)


def _cleared(p: Padder, node: Node, operands: Sequence[Node]) -> Node:
    """The padding becomes zeros, as stray values could keep an iteration going, or be slow subnormals."""
    cleared = []
    for x, given in zip(operands, node.operands):
        for axis in varying_axes(given.dims):
            x = p.masked(x, axis, given.dims[axis], build.constant(0, x.dtype))
        cleared.append(x)
    return p.same(node, *cleared)


def fft(p: Padder, node: Node, x: Node) -> Node:
    return _on_batches(p, node, [x], x.rank - len(node.attrs["lengths"]))


def on_matrices(p: Padder, node: Node, *operands: Node) -> Node:
    return _on_batches(p, node, operands, max(x.rank for x in operands) - 2)


def triangular_solve(p: Padder, node: Node, *operands: Node) -> Node:
    """Each right-hand side is solved for by itself, so their number may vary too."""
    order_varies = varying_axes(node.operands[0].dims[-2:])
    return on_matrices(p, node, *operands) if order_varies else _cleared(p, node, operands)


def custom_call(p: Padder, node: Node, *operands: Node) -> Node:
    if not any(varying_axes(leaf.dims) for x in (node, *node.operands) for leaf in leaves(x.shape)):
        return p.same(node, *operands)
    if (target := node.attrs["target"]) in lapack.TARGETS and not lapack_reorderings(node):
        return (triangular_solve if "trsm" in target else on_matrices)(p, node, *operands)
    if (plain := as_plain_ops(node)) is None or plain.op is ops.CUSTOM_CALL and plain.attrs == node.attrs:
        raise NeedsFixedSize("hlow cannot tell what it would make of padding")
    return p.value(plain)
