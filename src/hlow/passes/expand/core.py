"""The core: what is left of HLO after expansion, and all that a code generator has to know."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.shapes import leaves
from hlow.passes.scalar_functions import is_straight
from hlow.passes.widening import has_core_types

# Their `to_apply` holds only scalar elementwise ops, constants and tuples.
COMBINING = (ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER, ops.SORT)

_ON_ANY_TYPE = {
    *(ops.PARAMETER, ops.CONSTANT, ops.COMPLEX, ops.REAL, ops.IMAG, ops.SELECT),
    *(ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.PAD, ops.CONCATENATE),
    *(ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER, ops.FFT, ops.CUSTOM_CALL, ops.PACK),
    *(
        ops.TUPLE,
        ops.GET_TUPLE_ELEMENT,
        ops.WHILE,
        ops.CONDITIONAL,
        ops.AFTER_ALL,
        ops.FUSION,
        ops.OPT_BARRIER,
        *(ops.MASK, ops.SPLIT_ROWS, ops.MERGE_ROWS),
    ),
}


def _is_core(node: Node) -> bool:
    if node.op in _ON_ANY_TYPE:
        return True
    if node.op in COMBINING:
        return is_straight(node.attrs["to_apply"])
    types = {leaf.dtype for x in (node, *node.operands) for leaf in leaves(x.shape)}
    if any(dtype.is_complex for dtype in types):
        return False
    if node.op is ops.CONVOLUTION and (
        node.attrs["batch_group_count"] != 1 or any(along.reversed for along in node.attrs["window"])
    ):
        return False
    if node.op in (ops.DOT, ops.CONVOLUTION):
        return has_core_types(node)
    return ops.is_elementwise(node) or node.op in (ops.IOTA, ops.TOPK, ops.RNG_GET_AND_UPDATE_STATE)


def check_core(module: Module) -> None:
    """Asserts that the module holds only core ops."""
    for computation in module.computations:
        for node in computation.nodes:
            assert _is_core(node), f"`{node!r}` in {computation.name} is outside the core"
