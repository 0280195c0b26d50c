"""Which instructions a grid can run."""

from __future__ import annotations

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.passes.expand.core import COMBINING
from hlow.target.gpu import Gpu

_MOST_WORKSPACES = 4  # of a sort, which has one for each word of its widest items


def supports(node: Node, gpu: Gpu) -> bool:
    """Of an instruction that has been expanded, and not yet fused."""
    if not gpu.has_f64 and _needs_f64(node):
        return False
    # Results take as many buffers again as operands.
    if node.op in COMBINING and 2 * len(node.operands) + _MOST_WORKSPACES > gpu.max_buffers:
        return False
    if node.op is not ops.CUSTOM_CALL:
        return True
    from hlow.schedule.simt.library.calls import has_kernel

    return has_kernel(node)


def _needs_f64(node: Node) -> bool:
    """Besides f64 itself: the reduction of a huge angle, and what f32 would round twice."""
    if node.op is ops.CONVERT and node.dtype.is_narrow_float and node.operands[0].dtype.bits == 64:
        return True
    if node.op in (ops.SINE, ops.COSINE, ops.TAN) or node.op is ops.FMA and node.dtype.is_narrow_float:
        return True
    types = {leaf.dtype for x in (node, *node.operands) for leaf in leaves(x.shape)}
    return bool(types & {dtypes.F64, dtypes.C128, dtypes.F8E8M0FNU})
