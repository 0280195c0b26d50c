"""What pays to fuse on cores with vectors and caches, each of which runs all the stages of a tile."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hlow.hlo import ops
from hlow.hlo.combiners import can_reorder
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS, matmul_of, pads_its_input
from hlow.hlo.shapes import leaves
from hlow.passes.decoding import decoders_in
from hlow.passes.fusion import cost_model
from hlow.passes.fusion.cost_model import LARGE_BYTES, Axes, Cone, CostModel, Group, Stage, Trial, Use, Uses
from hlow.passes.layout.matmuls import decodes_for_few_rows, packed_panels, unit_of
from hlow.target.machine import LINE_BYTES, NOMINAL_CORES, Machine
from hlow.target.matrix_units import MOST_KEPT_WHOLE_BYTES, most_kept_bytes

_SMALL_CYCLES = 8_000  # a stage this small need not be cut into tiles
_ENOUGH_TILES = 2 * NOMINAL_CORES
_LONG_RUN = 1024  # elements in a row that memory delivers at full speed
_DEEP = 64  # times its result's side; such a matmul is also cut along its depth
_LAUNCH_ELEMENTS = 4_000  # a launch takes as long as packing this many
_TURNING_COST = 3  # times that of reading an element in place, to transpose it into a panel
_MEMORY_BYTES_A_CYCLE = 8  # for one core, from beyond its own caches
_PIPES = 2  # vector instructions in a cycle
_MOST_FAN_OUT = 4  # times what they read, that siblings may write before one more is not worth its memory
_SWELLING = 2  # times its factors, from which a matmul's result is best kept in tiles
_STENCIL_TRAFFIC = 2.5  # times its own size: what a value that a stencil recomputes may be made from
_NOTICEABLE = 1 / 8  # of a matmul's time
_ONE_PANEL = 64  # columns, at most
_MOST_OVERLAP = 1 / 4  # of an image, that neighbouring tiles may both pad


def _turns_right_factor(node: Node) -> bool:
    right = node.operands[1]
    has_depth_last = node.op is ops.DOT and right.rank - 1 in node.dot_dims.rhs_contracting
    return has_depth_last and not packed_panels(right)


def _repeated_elements(stage: Stage, axes: Iterable[int]) -> int:
    """How much of a matmul's operands every core must take in, if only these axes can be cut."""
    matmul, sizes = stage.matmul, stage.loops.sizes
    if not matmul:
        return 0
    columns = matmul.columns * (_TURNING_COST if _turns_right_factor(stage.node) else 1)
    options = dict.fromkeys(matmul.row_axes, columns) | dict.fromkeys(matmul.column_axes, matmul.rows)
    return matmul.depth * min((options.get(axis, 0) for axis in axes if sizes[axis] > 1), default=0)


def _tile_count(stage: Stage, axes: Iterable[int]) -> float:
    """How many tiles these axes can make without cutting the stage's large arrays into short runs."""
    large = [(node, read) for node, read in stage.reads if 4 * leaves(node.shape)[0].size >= stage.size]
    if stage.loops.result and not stage.loops.reduced:
        large.append((stage.node, stage.loops.result))
    minor = {next((axis for axis in reversed(read) if axis != -1), -1) for _, read in large}
    return math.prod(max(stage.loops.sizes[axis] / (_LONG_RUN if axis in minor else 1), 1) for axis in axes)


def _unshared_packing(stage: Stage, axes: Axes) -> int:
    """The bytes of a matmul's packed operand that every tile needs whole."""
    matmul = stage.matmul
    if not matmul:
        return 0
    columns = matmul.columns / math.prod(stage.loops.sizes[a] for a in matmul.column_axes if a in axes)
    return int(columns * matmul.depth * stage.node.dtype.itemsize) if columns > 1 else 0


def _nbytes(nodes: Iterable[Node]) -> int:
    return sum(leaf.nbytes for node in nodes for leaf in leaves(node.shape))


def _fans_out(trial: Trial) -> bool:
    """Whether siblings would make far more large arrays at once than they read. Apart, each can die early."""
    if _nbytes([trial.stage.node]) < LARGE_BYTES:
        return False
    made = {stage.node for stage in trial.members}
    read = {*trial.loaded, *(node for node, _ in trial.stage.reads)}
    return _nbytes(made - read) >= _MOST_FAN_OUT * max(_nbytes(read - made), LARGE_BYTES)


def _swells(stage: Stage) -> bool:
    """Whether it is a batch of matmuls that give far more than they take, as attention's scores do."""
    if not stage.matmul or stage.node.op is not ops.DOT or stage.node.array.nbytes < LARGE_BYTES:
        return False
    return stage.node.array.nbytes >= _nbytes(stage.node.operands) * _SWELLING


def _rounds_left_factor(node: Node, stage: Stage, axes: Axes) -> bool:
    """Whether it rounds to a narrow float what the matmul reads again for each tap, or each few panels."""
    is_rounding = (
        node.op is ops.CONVERT and node.dtype.is_float and node.dtype.bits < node.operands[0].dtype.bits
    )
    if not is_rounding or not stage.matmul or not set(axes).isdisjoint(stage.matmul.column_axes):
        return False
    return stage.node.op is ops.CONVOLUTION or stage.matmul.columns > _ONE_PANEL


def _axes_for_readers(stage: Stage) -> set[int]:
    """The batch. What reads such a result tile by tile will want to share these axes."""
    batch = range(len(stage.node.dot_dims.lhs_batch))
    return {axis for axis in batch if stage.loops.sizes[axis] > 1}


class SimdCosts(CostModel):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        # The pipes are fed by a cache that gives one line a cycle. Elements count as 32 bits.
        self._elements_a_cycle = min(_PIPES * machine.lanes(4), LINE_BYTES // 4)
        self._small_work = _SMALL_CYCLES * self._elements_a_cycle
        self._decoders: dict[Stage, set[Node]] = {}
        self._reasons_in_tiles: dict[tuple[Stage, Axes, bool], str | None] = {}
        self._tileable: dict[Stage, list[int]] = {}

    def use_of_factor(self, matmul: Stage, factor: Node, use: Use) -> Use:
        """Every tile copies its part of a factor into panels: only what is nearly free may happen there."""
        if self._is_streamed(matmul, factor):
            return use._replace(repeats=False, allowance=1)
        return use._replace(allowance=cost_model.CONVERSION_COST)

    def _is_streamed(self, stage: Stage, factor: Node) -> bool:
        """Whether it is a right factor with so few rows beside it that storing it would slow the matmul.

        Each element is then packed about once, so a little arithmetic is cheapest there.
        """
        left, right = stage.node.operands
        if not stage.matmul or stage.node.op is not ops.DOT or factor is not right or factor is left:
            return False
        itemsize, unit = stage.node.dtype.itemsize, unit_of(stage.node, self.machine)
        leaves_cache = factor.array.size * itemsize >= LARGE_BYTES
        storing_cycles = 2 * itemsize / _MEMORY_BYTES_A_CYCLE  # for each element, out and back
        multiplying_cycles = stage.matmul.rows / (unit.per_cycle * unit.lanes(self.machine))
        return leaves_cache and storing_cycles >= _NOTICEABLE * multiplying_cycles

    def _decodes(self, stage: Stage, node: Node) -> bool:
        if stage not in self._decoders:
            self._decoders[stage] = decoders_in([stage.node])
        return node in self._decoders[stage]

    def reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        for stage, _ in uses:
            if stage.node.op in CONTRACTIONS:
                return self._reason_beside_a_contraction(node, cone, uses)
        return cost_model.reason_on_any_machine(node, cone, uses, self._storing_cost)

    def _reason_beside_a_contraction(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        if any(self._decodes(stage, node) for stage, _ in uses):
            uses = {key: use for key, use in uses.items() if not self._decodes(key[0], node)}
            if not uses:
                return None
        if any(_rounds_left_factor(node, *key) for key in uses):
            return "every tile of the matmul would round it again"
        if len(uses) == 1 and any(
            stage.matmul and self._pads_by_tiles(stage.node, node) for stage, _ in uses
        ):
            return None
        if self._narrows_a_factor(node, uses):
            return "it is narrower than what it is made from, and a matmul can then read it where it lies"
        is_in_halo = any(stage.matmul and use.is_padded for (stage, _), use in uses.items())
        if is_in_halo and node.op not in (ops.RESHAPE, ops.SLICE):
            return "a convolution pads each tile of it by copying whole rows"
        return cost_model.reason_on_any_machine(node, cone, uses, self._storing_cost)

    def _narrows_a_factor(self, node: Node, uses: Uses) -> bool:
        """Streamed weights aside, which are rounded as they are packed."""
        if node.op is not ops.CONVERT or node.dtype.itemsize >= node.operands[0].dtype.itemsize:
            return False
        return any(
            stage.matmul and use.allowance == cost_model.CONVERSION_COST for (stage, _), use in uses.items()
        )

    def _storing_cost(self, node: Node, cone: Cone, uses: Uses) -> float:
        """A stencil reads a value in shifted places, so no tile can keep it: it would go through memory."""
        leaves_cache = node.array.nbytes >= 2 * LARGE_BYTES
        is_stencil = leaves_cache and len({stage for stage, _ in uses}) == 1
        if not is_stencil or _nbytes(cone.sources) > _STENCIL_TRAFFIC * node.array.nbytes:
            return 0
        cycles = 2 * self.machine.vector_bytes / _MEMORY_BYTES_A_CYCLE  # for each vector, out and back
        return _PIPES * cycles

    def _pads_by_tiles(self, convolution: Node, image: Node) -> bool:
        """Whether the padded image is better made a halo at a time than stored."""
        if convolution.operands[0] is not image or not pads_its_input(convolution):
            return False
        leaves_cache = image.array.nbytes >= 1.5 * LARGE_BYTES
        copies_whole_lines = image.dims[-1] * image.dtype.itemsize >= LINE_BYTES
        # A filter's gradient has a window about as large as its image, so each tile would pad it all.
        window = convolution.operands[1].dims[:-2]
        overlaps_little = all(taps <= _MOST_OVERLAP * extent for taps, extent in zip(window, image.dims[1:]))
        return leaves_cache and copies_whole_lines and overlaps_little

    def tileable_axes(self, stage: Stage) -> list[int]:
        if stage not in self._tileable:
            self._tileable[stage] = self._find_tileable_axes(stage)
        return self._tileable[stage]

    def _find_tileable_axes(self, stage: Stage) -> list[int]:
        loops, node = stage.loops, stage.node
        whole = {*loops.serial, *loops.reduced}
        is_sum = bool(loops.reduced) and node.op in (ops.REDUCE, ops.DOT)
        if node.op is ops.SCATTER:
            numbers = node.indexing_dims
            window = zip(numbers.operand_window(node.operands[0].rank), numbers.window)
            whole.update(axis for d, axis in window if d in numbers.index_map)
        elif stage.matmul:
            wants_split_k = stage.matmul.depth >= max(_DEEP * node.array.size**0.5, 4096)
            if wants_split_k:
                whole.remove(next(axis for axis in loops.reduced if loops.sizes[axis] > 1))
        elif is_sum and can_reorder(node) and not stage.is_wide_gemv:
            whole = set(loops.serial)
            if decodes_for_few_rows(node):  # Each tile of rows would decode the weights again.
                whole.update(matmul_of(node).row_axes)
        return [axis for axis, size in enumerate(loops.sizes) if size > 1 and axis not in whole]

    def reason_to_keep_apart(self, trial: Trial) -> str | None:
        stage, axes = trial.stage, trial.changed[trial.stage]
        loses_axes = len(axes) < len(self.tileable_axes(stage))
        preparation = trial.total_work if loses_axes else math.inf
        if stage.work > max(self._small_work, cost_model.FAR_MORE_WORK * preparation):
            return "the reader does far more work, and a little preparation must not set its tiles"
        if not trial.is_chain and _fans_out(trial):
            return "it only shares an input, and would be one more large array that waits to be read"
        if _swells(stage) and not set(axes) >= _axes_for_readers(stage):
            return "its result is far larger than its factors, and would have to be stored for its readers"
        if axes:
            reasons = (self._reason_in_tiles(*member, trial.is_chain) for member in trial.changed.items())
            return next(filter(None, reasons), None) or self._reason_in_packing(trial.changed)
        if max(stage.work, trial.most_work) <= self._small_work:
            return None
        if stage.targets or next(iter(trial.members)).targets:
            return "a large update in place shares its loops with nothing"
        return "they have no outer loop in common, and are too large for one tile"

    def _reason_in_tiles(self, stage: Stage, axes: Axes, is_chain: bool) -> str | None:
        """Remembered, as each matmul asks of all members."""
        if (key := (stage, axes, is_chain)) not in self._reasons_in_tiles:
            self._reasons_in_tiles[key] = self._find_reason_in_tiles(*key)
        return self._reasons_in_tiles[key]

    def _find_reason_in_tiles(self, stage: Stage, axes: Axes, is_chain: bool) -> str | None:
        """Why the stage would run badly if it could be cut along only these axes."""
        cycles, everything = stage.work / self._elements_a_cycle, self.tileable_axes(stage)
        if cycles <= _SMALL_CYCLES or len(axes) == len(everything):
            return None
        repeated = _repeated_elements(stage, axes) - _repeated_elements(stage, everything)
        saved = 2 * sum(leaf.size for leaf in leaves(stage.node.shape)) if is_chain else 0
        if repeated > _LAUNCH_ELEMENTS + saved:
            return "with shared tiles, every core would have to pack a matmul's whole operand"
        tiles = _tile_count(stage, axes)
        if tiles < min(_ENOUGH_TILES, _tile_count(stage, everything), cycles / _SMALL_CYCLES):
            return "the loops that they share give too few tiles to keep the cores busy"
        # A matmul's tile needs a few register tiles' worth of rows, to repay reading its right factor.
        shares_rows = stage.matmul and set(axes) & set(stage.matmul.row_axes)
        rows_in_a_tile = min(24, tiles / 4) if shares_rows else 1
        result_bytes = _nbytes([stage.node])
        room = max(self.machine.l2_bytes / 2, min(result_bytes / 64, 2**20))
        if result_bytes / tiles * rows_in_a_tile > room:
            return "a tile along the loops that they share would not fit in the cache"
        return None

    def _reason_in_packing(self, changed: Group) -> str | None:
        """More may be kept where that saves storing something far larger."""
        packed = [_unshared_packing(stage, axes) for stage, axes in changed.items() if stage.matmul]
        if not packed:
            return None
        largest = max(leaf.nbytes for stage in changed for leaf in leaves(stage.node.shape))
        room = max(most_kept_bytes(self.machine), min(largest / 8, 2 * MOST_KEPT_WHOLE_BYTES))
        if sum(packed) > room or max(packed) > MOST_KEPT_WHOLE_BYTES:
            return "every tile would need a matmul's whole operand, which is too large to keep"
        return None
