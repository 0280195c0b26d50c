"""Custom calls that stand for plain HLO."""

from __future__ import annotations

from hlow.errors import HlowError
from hlow.hlo import build, ops
from hlow.hlo.custom_calls import ANNOTATIONS, DCE_SINK, SHARD_BORDERS, SPARSE_PRODUCT, UNINITIALISED
from hlow.hlo.formulas import special
from hlow.hlo.ir import Node, Op
from hlow.hlo.rewrite import Rule
from hlow.hlo.shapes import leaves
from hlow.passes.expand import factorisations
from hlow.passes.expand.lapack_layouts import with_usual_layouts
from hlow.passes.expand.sparse_products import sparse_product
from hlow.passes.expand.tiny_lapack import expand_tiny_lapack
from hlow.readers.stablehlo.call_attributes import decode_config


def _annotation(node: Node) -> Node | None:
    """One that splits or joins shards stays, as a call that hlow cannot run."""
    same = build.one_or_tuple(node.operands)
    return None if node.attrs["target"] in SHARD_BORDERS and same.shape != node.shape else same


def _elementwise(op: Op) -> Rule:
    return lambda node: build.make(op, _only_operand(node))


def _only_operand(node: Node) -> Node:
    if len(node.operands) != 1 or node.operands[0].is_tuple:
        raise HlowError("it takes one array")
    return node.operands[0]


def _top_k(node: Node) -> Node:
    x, results = _only_operand(node), leaves(node.shape)
    if not results or not results[0].dims:
        raise HlowError("it returns values and their indices")
    return build.make(ops.TOPK, x, k=results[0].dims[-1])


def _approximate_top_k(node: Node) -> Node:
    """The exact answer, which meets any recall target. Operands are (*inputs, *initial values)."""
    config, results = decode_config(node), leaves(node.shape)
    axis, inputs = config.get("reduction_dim"), node.operands[: len(results)]
    if len(node.called) != 1 or not inputs or any(x.is_tuple for x in inputs):
        raise HlowError("it takes arrays and a comparator")
    if not isinstance(axis, int) or not 0 <= axis < results[0].rank:
        raise HlowError(f"reduction_dim {axis} is not a dimension of the result")
    ordered = build.make(ops.SORT, *inputs, dimension=axis, to_apply=node.called[0], is_stable=True)
    count = results[0].dims[axis]
    return build.one_or_tuple([build.slice_along(x, axis, 0, count) for x in build.elements(ordered)])


_BY_TARGET: dict[str, Rule] = {
    **dict.fromkeys(ANNOTATIONS, _annotation),
    **factorisations.BY_TARGET,
    UNINITIALISED: lambda node: build.zeros(node.shape),  # so that reading it always gives the same
    DCE_SINK: lambda node: build.tuple_([]),
    SPARSE_PRODUCT: sparse_product,
    "TopK": _top_k,
    "mhlo.topk": _top_k,
    "ApproxTopK": _approximate_top_k,
    "mhlo.erf": _elementwise(ops.ERF),
    "mhlo.tan": _elementwise(ops.TAN),
    "cpu_lgamma_ffi": lambda node: special.lgamma(_only_operand(node)),
    "cpu_digamma_ffi": lambda node: special.digamma(_only_operand(node)),
}


def custom_call(node: Node) -> Node | None:
    return with_usual_layouts(node) or _BY_TARGET.get(node.attrs["target"], expand_tiny_lapack)(node)
