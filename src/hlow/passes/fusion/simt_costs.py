"""What pays to fuse on a grid, where one block runs all the stages of a tile."""

from __future__ import annotations

import math

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.iteration import VIEWS, is_pointwise
from hlow.hlo.shapes import leaves
from hlow.passes.fusion import cost_model
from hlow.passes.fusion.cost_model import Axes, Cone, CostModel, Group, Stage, Trial, Uses
from hlow.passes.grid.concatenations import MOST_PARTS
from hlow.passes.grid.scatters import FEW_UPDATES, ordered_updates
from hlow.target.gpu import BLOCK_ELEMENTS, NARROWEST_TILE, Gpu

_EPILOGUE_COST = 64  # it is repeated for each of a thread's sums
_FINISHING = 16  # times smaller than the stage that it follows
_REARRANGING = VIEWS - {ops.DYNAMIC_SLICE} | {ops.PAD}


def _wide_axes(stage: Stage) -> list[int]:
    return [axis for axis, size in enumerate(stage.loops.sizes) if size > 1]


def _is_one_nest(members: Group, made: set[Node]) -> bool:
    """Maps and reductions that can all run in the same loops need no tiles."""
    seed = next(iter(members))
    own = tuple(axis if size > 1 else -1 for axis, size in enumerate(seed.loops.sizes))
    in_registers = {(member.node, own) for member in members if is_pointwise(member.node)}
    return len({m.loops.reduced for m in members} - {()}) <= 1 and all(
        (is_pointwise(member.node) or member.node.op is ops.REDUCE)
        and (member.loops.sizes, axes) == (seed.loops.sizes, members[seed])
        and all((node, read) in in_registers for node, read in member.reads if node in made)
        for member, axes in members.items()
    )


class SimtCosts(CostModel):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        most_inputs = self.gpu.max_buffers - 2 * MOST_PARTS
        if any(len(stage.frontier.union(node.operands)) > most_inputs for stage, _ in uses):
            return "the reader would need more buffers than a launch takes"
        # A matmul pads and rearranges its operands as it loads them.
        if uses and all(stage.matmul for stage, _ in uses) and node.op in _REARRANGING:
            return None
        return cost_model.reason_on_any_machine(node, cone, uses)

    def tileable_axes(self, stage: Stage) -> list[int]:
        loops = stage.loops
        whole = loops.reduced + loops.serial
        return [] if loops.result is None else [axis for axis in _wide_axes(stage) if axis not in whole]

    def reason_to_keep_apart(self, trial: Trial) -> str | None:
        stage, members = trial.stage, trial.members | trial.changed
        seed = next(iter(members))
        inputs = len({*trial.loaded, *(node for node, _ in stage.reads)})
        outputs = sum(len(leaves(member.node.shape)) for member in members)
        if inputs + 2 * outputs > self.gpu.max_buffers:  # A result may need a workspace.
            return "the fusion would need more buffers than a launch takes"
        if stage.matmul:
            return "on a GPU, a matmul starts a kernel of its own"
        if seed.matmul:
            is_cheap = sum(member.cost for member in members if member is not seed) <= _EPILOGUE_COST
            is_alike = is_pointwise(stage.node) and stage.node.dims == seed.node.dims
            is_epilogue = is_cheap and is_alike and members[stage] == tuple(self.tileable_axes(seed))
            return (
                None
                if is_epilogue
                else "on a GPU, only cheap elementwise work may follow a matmul in its kernel"
            )
        if any(m.node.op is ops.SCATTER and ordered_updates(m.node) > FEW_UPDATES for m in (seed, stage)):
            return "a scatter of many updates has a kernel of its own"
        largest = max(members, key=lambda member: member.size)
        if largest.size <= BLOCK_ELEMENTS // 2:
            return None
        if any(list(axes) != sorted(axes) for axes in members.values()):
            return "they run along their shared loops in different orders"
        # Small stages may follow a nest that takes the whole device: they finish its totals.
        main = {m: axes for m, axes in members.items() if _FINISHING * m.size > largest.size}
        if _is_one_nest(main, {member.node for member in trial.members}):
            return None
        return self._reason_in_blocks(trial, largest, members[largest])

    def _reason_in_blocks(self, trial: Trial, largest: Stage, axes: Axes) -> str | None:
        tiles = float(math.prod(largest.loops.sizes[axis] for axis in axes))
        large = [read for node, read in largest.reads if 2 * leaves(node.shape)[0].size >= largest.size]
        minor = {read[-1] for read in large if read} or set(_wide_axes(largest)[-1:])
        if minor.intersection(axes):  # A tile must then be wide enough for its loads to coalesce.
            preparation = sum(member.size for member in trial.members)
            dwarfs_the_rest = trial.stage.size > cost_model.FAR_MORE_WORK * preparation
            if dwarfs_the_rest and len(axes) < len(self.tileable_axes(trial.stage)):
                return "a little preparation must not cut what follows into narrow strips"
            tiles = max(tiles / NARROWEST_TILE, 1)
        is_quick = largest.size / tiles <= BLOCK_ELEMENTS
        if is_quick or tiles >= 0.75 * self.gpu.multiprocessors:
            return None
        return "the loops that they share give too few blocks to fill the device"
