"""Makes the grid kernel for each node of a fused module."""

from __future__ import annotations

from hlow.codegen.generator import BaseGenerator
from hlow.codegen.simt.kernels import GridKernel, routine_kernel
from hlow.codegen.simt.matmul import launch_matmul
from hlow.codegen.simt.scatter import launch_scatter
from hlow.codegen.simt.site import Fusion
from hlow.codegen.simt.tiles import launch_tiles
from hlow.codegen.simt.transpose import launch_transposed
from hlow.errors import HlowError
from hlow.hlo import dtypes, ops
from hlow.hlo.custom_calls import CLAIMED, UNINITIALISED
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.kernel.ir import Unit
from hlow.nests.build import build_nests, overwritable
from hlow.nests.ir import Load, Nest, Nests
from hlow.passes.expand.core import COMBINING
from hlow.passes.fusion.config import FusionConfig
from hlow.target.gpu import Gpu

_MOST_WORKSPACES = 4  # of a sort, which has one for each word of its widest items


def supports(node: Node, gpu: Gpu) -> bool:
    """Of an instruction that has been expanded, and not yet fused."""
    if not gpu.has_f64 and _needs_f64(node):
        return False
    # Results take as many buffers again as operands.
    if node.op in COMBINING and 2 * len(node.operands) + _MOST_WORKSPACES > gpu.max_buffers:
        return False
    if node.op is not ops.CUSTOM_CALL or node.attrs["target"] == UNINITIALISED:
        return True
    from hlow.codegen.simt.library.factors import has_factors_kernel

    return has_factors_kernel(node)


def _needs_f64(node: Node) -> bool:
    """Besides f64 itself: the reduction of a huge angle, and what f32 would round twice."""
    if node.op is ops.CONVERT and node.dtype.is_narrow_float and node.operands[0].dtype.bits == 64:
        return True
    if node.op in (ops.SINE, ops.COSINE, ops.TAN) or node.op is ops.FMA and node.dtype.is_narrow_float:
        return True
    types = {leaf.dtype for x in (node, *node.operands) for leaf in leaves(x.shape)}
    return bool(types & {dtypes.F64, dtypes.C128, dtypes.F8E8M0FNU})


class GridGenerator(BaseGenerator[GridKernel]):
    """For a unit whose machine is a `Gpu`, and a module that has been through `passes.grid.grid_passes`."""

    def _generate(self, node: Node) -> GridKernel:
        # The library is imported on first use, as most programs need none of it.
        match node.op:
            case ops.FUSION:
                return fusion_kernel(self.unit, node)
            case ops.CUSTOM_CALL if node.attrs["target"] == UNINITIALISED:
                return GridKernel()
            case ops.CUSTOM_CALL if node.attrs["backend_config"] == CLAIMED:
                return routine_kernel(node)
            case ops.CUSTOM_CALL:
                from hlow.codegen.simt.library.factors import factors_kernel

                return factors_kernel(self.unit, node)
            case ops.SORT:
                from hlow.codegen.simt.library.sort import sort_kernel

                return sort_kernel(self.unit, node)
            case ops.TOPK:
                from hlow.codegen.simt.library.topk import topk_kernel

                return topk_kernel(self.unit, node)
            case ops.FFT:
                from hlow.codegen.simt.library.fft import fft_kernel

                return fft_kernel(self.unit, node)
        raise HlowError(f"no kernel for {node!r}")


def fusion_kernel(unit: Unit, node: Node) -> GridKernel:
    found = build_nests(node, unit.machine)
    fusion, nests, (first, *others) = Fusion(unit, node, found), found.nests, FusionConfig.of(node).stages
    fusion.kernel.may_overwrite = _overwritable(found)
    if first.op is ops.SCATTER and not others:
        nests = launch_scatter(fusion, first, *nests)
    while nests:
        nests = _launch_first(fusion, nests)
    return fusion.kernel


def _launch_first(fusion: Fusion, nests: list[Nest]) -> list[Nest]:
    """Launches the first nest, with others if they can join it, and gives those that are left."""
    if nests[0].is_matmul and (rest := launch_matmul(fusion, nests)) is not None:
        return rest
    if len(nests) == 1 and launch_transposed(fusion, nests[0]):
        return []
    return list(launch_tiles(fusion, nests))


def _overwritable(found: Nests) -> dict[int, list[int]]:
    """A load that is out of bounds reads its array's first element, which another thread might be writing."""
    guarded = {x.array for nest in found.nests for x in nest.expressions() if isinstance(x, Load) and x.tests}
    return {
        result: [n for n in operands if found.operands[n] not in guarded]
        for result, operands in overwritable(found, is_cut=True).items()
    }
