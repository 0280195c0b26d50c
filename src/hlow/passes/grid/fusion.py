"""Which stages pay to fuse on a grid, where one block runs all the stages of a tile."""

from __future__ import annotations

import math

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import VIEWS, is_pointwise
from hlow.hlo.rewrite import rewrite_module
from hlow.hlo.shapes import leaves
from hlow.passes.fusion.fuse import fuse_with
from hlow.passes.fusion.grouping import FAR_MORE_WORK, Group, OpenGroup
from hlow.passes.fusion.stages import Axes, Cone, Stage, Stages, Use, Uses, is_scalar_constant
from hlow.passes.grid.scatters import FEW_UPDATES, ordered_updates
from hlow.target.gpu import BLOCK_ELEMENTS, NARROWEST_TILE, Gpu

_EPILOGUE_COST = 64  # it is repeated for each of a thread's sums
_FINISHING = 16  # times smaller than the stage that it follows
_REARRANGING = VIEWS - {ops.DYNAMIC_SLICE} | {ops.PAD}
_MOST_PARTS = 8  # of one concatenation, whose every element chooses among them all


class _GridStages(Stages):
    matmul_producers = None

    def __init__(self, computation: Computation, gpu: Gpu) -> None:
        self._most_inputs = gpu.max_buffers - 2 * _MOST_PARTS
        self._inputs: dict[Stage, set[Node]] = {}  # what each stage would read, if it recomputed no more
        super().__init__(computation, gpu)

    def reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        if any(len(self._inputs[stage].union(node.operands)) > self._most_inputs for stage, _ in uses):
            return "the reader would need more buffers than a launch takes"
        # A matmul pads and rearranges its operands as it loads them.
        if uses and all(stage.matmul for stage, _ in uses) and node.op in _REARRANGING:
            return None
        return super().reason_to_store(node, cone, uses)

    def _reach_operands(self, stage: Stage, node: Node, axes: Axes, use: Use, is_own: bool) -> None:
        inputs = self._inputs.setdefault(stage, set())
        inputs.discard(node)
        inputs.update(operand for operand in node.operands if not is_scalar_constant(operand))
        super()._reach_operands(stage, node, axes, use, is_own)


def _wide_axes(stage: Stage) -> list[int]:
    return [axis for axis, size in enumerate(stage.loops.sizes) if size > 1]


class _GridGroup(OpenGroup):
    machine: Gpu

    @staticmethod
    def tileable_axes(stage: Stage) -> list[int]:
        loops = stage.loops
        whole = loops.reduced + loops.serial
        return [] if loops.result is None else [axis for axis in _wide_axes(stage) if axis not in whole]

    def pays(self, stage: Stage, trial: Group) -> bool:
        members = self.members | trial
        seed = next(iter(members))
        inputs = len(self.readers.keys() | {node for node, _ in stage.reads})
        outputs = sum(len(leaves(member.node.shape)) for member in members)
        if inputs + 2 * outputs > self.machine.max_buffers:  # A result may need a workspace.
            return self.refuse("the fusion would need more buffers than a launch takes")
        if stage.matmul:
            return self.refuse("on a GPU, a matmul starts a kernel of its own")
        if seed.matmul:
            self.refusal = "on a GPU, only cheap elementwise work may follow a matmul in its kernel"
            is_cheap = sum(member.cost for member in members if member is not seed) <= _EPILOGUE_COST
            is_alike = is_pointwise(stage.node) and stage.node.dims == seed.node.dims
            return is_cheap and is_alike and trial[stage] == tuple(self.tileable_axes(seed))
        if any(m.node.op is ops.SCATTER and ordered_updates(m.node) > FEW_UPDATES for m in (seed, stage)):
            return self.refuse("a scatter of many updates has a kernel of its own")
        largest = max(members, key=lambda member: member.size)
        if largest.size <= BLOCK_ELEMENTS // 2:
            return True
        if any(list(axes) != sorted(axes) for axes in members.values()):
            return self.refuse("they run along their shared loops in different orders")
        self.refusal = "the loops that they share give too few blocks to fill the device"
        # Small stages may follow a nest that takes the whole device: they finish its totals.
        main = {m: axes for m, axes in members.items() if _FINISHING * m.size > largest.size}
        return self._is_one_nest(main) or self._fills_device(stage, largest, members[largest])

    def _is_one_nest(self, members: Group) -> bool:
        """Maps and reductions that can all run in the same loops need no tiles."""
        seed = next(iter(members))
        own = tuple(axis if size > 1 else -1 for axis, size in enumerate(seed.loops.sizes))
        passed = {(member.node, own) for member in members if is_pointwise(member.node)}
        return len({m.loops.reduced for m in members} - {()}) <= 1 and all(
            (is_pointwise(member.node) or member.node.op is ops.REDUCE)
            and (member.loops.sizes, axes) == (seed.loops.sizes, members[seed])
            and all((node, read) in passed for node, read in member.reads if node in self.by_node)
            for member, axes in members.items()
        )

    def _fills_device(self, stage: Stage, largest: Stage, axes: Axes) -> bool:
        tiles = float(math.prod(largest.loops.sizes[axis] for axis in axes))
        large = [read for node, read in largest.reads if 2 * leaves(node.shape)[0].size >= largest.size]
        minor = {read[-1] for read in large if read}
        if set(axes) & (minor or set(_wide_axes(largest)[-1:])):
            dwarfs_the_rest = stage.size > FAR_MORE_WORK * sum(member.size for member in self.members)
            if dwarfs_the_rest and len(axes) < len(self.tileable_axes(stage)):
                return self.refuse("a little preparation must not cut what follows into narrow strips")
            tiles = max(tiles / NARROWEST_TILE, 1)
        return largest.size / tiles <= BLOCK_ELEMENTS or 4 * tiles >= 3 * self.machine.multiprocessors


def fuse_for_grid(module: Module, gpu: Gpu) -> Module:
    return fuse_with(module, lambda body: _GridStages(body, gpu), lambda seed: _GridGroup(seed, gpu))


def split_concatenations(module: Module) -> Module:
    """Makes a long concatenation a tree of short ones, so that fusion can stop at any of them."""

    def rule(node: Node) -> Node | None:
        if node.op is not ops.CONCATENATE or len(node.operands) <= _MOST_PARTS:
            return None
        parts, axis = list(node.operands), node.attrs["dimension"]
        while len(parts) > 1:
            runs = [parts[n : n + _MOST_PARTS] for n in range(0, len(parts), _MOST_PARTS)]
            parts = [build.concatenate(run, axis) for run in runs]
        return parts[0]

    return rewrite_module(module, rule)
