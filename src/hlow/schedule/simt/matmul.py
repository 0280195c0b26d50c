"""A dot or a convolution as a tiled matrix product: its tile, its panels, split-K and the epilogue.

Rows, columns and depth are each any number of the nest's variables, so a convolution is an implicit GEMM.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlow.nests import index as ix
from hlow.nests.forms import forms_of, split_factors
from hlow.nests.index import Atom, Index, Var, volume
from hlow.nests.ir import Array, Expr, Load, Nest, reachable, work
from hlow.nests.products import Roles, product_of
from hlow.schedule.simt.launch import NestsLaunch, computed_by
from hlow.schedule.simt.tiles import in_chunks
from hlow.schedule.simt.traits import heaviest_loads, runs_along
from hlow.target.gpu import ALIGNMENT, Gpu
from hlow.target.matrix_units import MatrixUnit

# The side of a tile -> among how many threads, or warps on tensor cores, it is split.
_THREAD_SPLITS = {16: 8, 32: 8, 64: 16, 128: 16}
_WARP_ROW_SPLITS = {16: 1, 32: 2, 64: 2, 128: 2}
_WARP_COLUMN_SPLITS = {16: 1, 32: 2, 64: 4, 128: 4}
_LONG_LINE_BYTES = 512  # of a panel, from which a step is half as deep, to spare registers

_MULTIPLY_ADDS_A_CYCLE = 128  # of a multiprocessor, without tensor cores
_LOAD_COST, _TENSOR_LOAD_COST = 16, 48  # of bringing in one element, counted in products
_LATENCY_CYCLES = 400  # of one step, however little it does
_RESIDENT_BLOCKS = 4
_LAUNCH_CYCLES = 5000
_BYTES_A_CYCLE = 8  # that memory delivers to each multiprocessor
_MOST_SUM_BYTES = 256  # of one thread's registers
_MOST_LOADED = 32  # elements that one thread holds for the next step
_LEAST_CHUNK_STEPS = 4
_LEAN_EPILOGUE = 6  # the most work in an epilogue that leaves registers for a second block


@dataclass(frozen=True)
class BlockTile:
    """The sums that a block holds. Its workers, which are threads or warps, form a rectangle over them."""

    rows: int
    columns: int
    depth: int  # of one step
    workers_down: int
    workers_across: int


@dataclass(frozen=True)
class Panel:
    """A factor's part of one step, `side` rows or columns, in shared memory. There are two stages of it."""

    side: int
    depth: int
    pitch: int
    is_depth_minor: bool
    is_loaded_along_depth: bool  # Neighbouring threads follow the factor's contiguous side.
    run: int  # elements that a thread loads together

    @property
    def stage_size(self) -> int:
        return self.pitch * (self.side if self.is_depth_minor else self.depth)


@dataclass(frozen=True, kw_only=True)
class MatmulLaunch(NestsLaunch):
    """A second nest is the epilogue: a map of the sums, element for element."""

    unit: MatrixUnit
    tile: BlockTile
    left: Panel
    right: Panel
    split_k: int = 1  # blocks that share the depth of one tile
    steps: int  # in each of them
    epilogue: tuple[str, ...]
    stores_sums: bool
    roles: Roles = field(compare=False)
    grouped: dict[Atom, Index] = field(compare=False)  # the nest's variables that `roles` has in two parts
    chunk: Var = field(compare=False)

    @property
    def kept_on_chip(self) -> Collection[str]:
        return () if self.stores_sums else computed_by(self.nests[0])


def _grouped_roles(nest: Nest) -> tuple[Roles, dict[Atom, Index]]:
    """The features of a grouped convolution are a batch of groups, each with its own columns."""
    roles = Roles.of(nest)
    left_forms = forms_of(reachable(product_of(nest).args[:1]))
    batch: list[Var] = []
    columns = {variable: variable for variable in roles.columns}
    grouped: dict[Atom, Index] = {}
    for variable in roles.batch:
        batch.append(variable)
        for size in split_factors(left_forms, variable):
            group = Var(variable.extent // size, f"{variable}_group")
            column = Var(size, f"{variable}_column")
            whole = ix.of(group) * size + ix.of(column)
            if not any({variable, column} & x.substitute({variable: whole}).variables for x in left_forms):
                batch[-1], columns[variable], grouped[variable] = group, column, whole
                break
    return roles._replace(batch=batch, columns=[columns[v] for v in nest.variables if v in columns]), grouped


class _Factor(NamedTuple):
    value: Expr
    lines: int  # its rows or columns
    is_contiguous_in_depth: bool


class _TileChooser:
    def __init__(self, nest: Nest, roles: Roles, gpu: Gpu) -> None:
        product = product_of(nest)
        self.roles, self.gpu = roles, gpu
        self.unit = product.unit
        self.on_tensor_cores = self.unit.warp_depth > 0
        self.itemsize = product.args[0].dtype.itemsize
        self.depth = volume(roles.depth)
        self.left, self.right = (
            _Factor(x, volume(lines), runs_along(heaviest_loads(reachable([x])), roles.depth, lines))
            for x, lines in zip(product.args, (roles.rows, roles.columns))
        )

    def choose(self) -> tuple[BlockTile, int] | None:
        """The tile, and the chunks of split-K."""
        choices = []
        for tile in filter(self._fits, self._tiles()):
            most_chunks = max(self.depth // (_LEAST_CHUNK_STEPS * tile.depth), 1)
            choices += [(tile, 1 << n) for n in range(most_chunks.bit_length())]
        return min(choices, key=lambda choice: self._cycles(*choice), default=None)

    def _tiles(self) -> list[BlockTile]:
        splits = (_WARP_ROW_SPLITS, _WARP_COLUMN_SPLITS) if self.on_tensor_cores else (_THREAD_SPLITS,) * 2
        tiles = []
        for (rows, down), (columns, across) in itertools.product(*(each.items() for each in splits)):
            has_long_lines = max(rows, columns) * self.itemsize >= _LONG_LINE_BYTES
            depth = 2 * self.unit.warp_depth if self.on_tensor_cores else 8 if has_long_lines else 16
            tiles.append(BlockTile(rows, columns, depth, down, across))
        return tiles

    def threads(self, tile: BlockTile) -> int:
        return tile.workers_down * tile.workers_across * (self.gpu.warp if self.on_tensor_cores else 1)

    def count(self, tile: BlockTile) -> int:
        down = math.ceil(self.left.lines / tile.rows)
        across = math.ceil(self.right.lines / tile.columns)
        return volume(self.roles.batch) * down * across

    def steps(self, tile: BlockTile, chunks: int) -> int:
        return math.ceil(self.depth / tile.depth / chunks)

    def panels(self, tile: BlockTile) -> tuple[Panel, Panel]:
        return self._panel(tile, self.left, tile.rows), self._panel(tile, self.right, tile.columns)

    def _panel(self, tile: BlockTile, factor: _Factor, side: int) -> Panel:
        vector = ALIGNMENT // self.itemsize
        # Tensor cores load a panel either way round. Outer products want vectors of rows and of columns.
        is_depth_minor = self.on_tensor_cores and factor.is_contiguous_in_depth
        # Lines are padded by one vector, so that consecutive ones start in different banks.
        pitch = (tile.depth if is_depth_minor else side) + vector
        for_a_thread = side * tile.depth // self.threads(tile)
        run = math.gcd(vector, for_a_thread, self.depth if factor.is_contiguous_in_depth else factor.lines)
        return Panel(side, tile.depth, pitch, is_depth_minor, factor.is_contiguous_in_depth, run)

    def _fits(self, tile: BlockTile) -> bool:
        gpu, threads = self.gpu, self.threads(tile)
        sum_bytes = tile.rows * tile.columns * max(self.itemsize, 4) // threads
        return (
            sum_bytes <= min(_MOST_SUM_BYTES, 2 * gpu.vector_registers)  # half of a thread's registers
            and (tile.rows + tile.columns) * tile.depth <= _MOST_LOADED * threads
            and threads <= gpu.max_threads
            and sum(2 * panel.stage_size * self.itemsize for panel in self.panels(tile)) <= gpu.shared_bytes
        )

    def _cycles(self, tile: BlockTile, chunks: int) -> float:
        """A rough model, which weighs reuse within a tile against keeping the device busy."""
        unit, multiprocessors = self.unit, self.gpu.multiprocessors
        if self.on_tensor_cores:
            load_cost = _TENSOR_LOAD_COST
            products_a_cycle = unit.per_cycle * unit.rows * unit.warp_columns * unit.warp_depth
        else:
            load_cost = _LOAD_COST
            products_a_cycle = _MULTIPLY_ADDS_A_CYCLE
        products = tile.rows * tile.columns + load_cost * (tile.rows + tile.columns)
        busy = products * tile.depth / products_a_cycle
        turns = math.ceil(self.count(tile) * chunks / multiprocessors)
        waiting = math.ceil(turns / _RESIDENT_BLOCKS) * _LATENCY_CYCLES
        cycles = (self.steps(tile, chunks) + 1) * max(turns * busy, waiting + busy)
        if chunks == 1:
            return cycles
        # Each chunk writes four bytes for each result, which a second launch reads.
        moved = 8 * chunks * volume(self.roles.batch) * self.left.lines * self.right.lines
        return cycles + (_LAUNCH_CYCLES + moved / (_BYTES_A_CYCLE * multiprocessors))

    def has_lean_loads(self, tile: BlockTile) -> bool:
        """Whether both factors are plain copies, and one of them is not transposed on its way."""
        panels = self.panels(tile)
        is_one_straight = any(panel.is_depth_minor == panel.is_loaded_along_depth for panel in panels)
        return is_one_straight and all(map(self._is_plain_copy, (self.left, self.right), panels))

    def _is_plain_copy(self, factor: _Factor, panel: Panel) -> bool:
        """Of whole vectors, from addresses that take no division or test."""
        load = factor.value
        if not isinstance(load, Load) or load.tests or factor.lines % panel.side or self.depth % panel.depth:
            return False
        address = load.array.address(load.indices)
        least, *others = sorted(address.terms.values())
        is_plain = len(self.roles.depth) == 1 and all(isinstance(atom, Var) for atom in address.terms)
        return is_plain and least == 1 and math.gcd(panel.run, address.offset, *others) == panel.run


def _is_epilogue(candidate: Nest, nest: Nest) -> bool:
    """Whether it is a map that reads each of the nest's sums only at that sum's own point."""
    (sums,) = nest.reductions
    has_same_loops = [v.extent for v in candidate.variables] == [v.extent for v in nest.kept]
    if candidate.reductions or candidate.serial or not has_same_loops:
        return False
    same: dict[Atom, Index] = dict(zip(candidate.variables, map(ix.of, nest.kept)))
    reads = [indices for array, indices in candidate.reads() if array in sums.arrays]
    return all(tuple(i.substitute(same) for i in indices) == sums.indices for indices in reads)


def schedule_matmul(
    nests: Sequence[Nest], results: Collection[Array], gpu: Gpu
) -> tuple[MatmulLaunch, Sequence[Nest]] | None:
    """Takes the first nest, and gives those that are left; or None, if plain loops would do better."""
    nest, *later = nests
    roles, grouped = _grouped_roles(nest)
    is_gemv = min(volume(roles.rows), volume(roles.columns)) == 1  # It reuses nothing that a tile would hold.
    chooser = _TileChooser(nest, roles, gpu)
    if is_gemv or not (choice := chooser.choose()):
        return None
    tile, chunks = choice
    chunk, epilogue = Var(chunks, "chunk"), []
    if chunks > 1:
        nest, final = in_chunks(nest, chunk)
        later.insert(0, final)
    elif later and _is_epilogue(later[0], nest):
        epilogue = [later.pop(0)]
    (sums,) = nest.reductions[0].arrays
    is_read_later = any(array is sums for each in later for array, _ in each.reads())
    # A second block works while the first waits at its barrier, but leaves few registers to spare.
    has_lean_epilogue = all(work(each.expressions) <= _LEAN_EPILOGUE for each in epilogue)
    left, right = chooser.panels(tile)
    launch = MatmulLaunch(
        blocks=chooser.count(tile) * chunks,
        threads=chooser.threads(tile),
        nests=(nest, *epilogue),
        unit=chooser.unit,
        tile=tile,
        left=left,
        right=right,
        split_k=chunks,
        steps=chooser.steps(tile, chunks),
        epilogue=computed_by(*epilogue),
        stores_sums=sums in results or is_read_later or not epilogue,
        resident=2 if has_lean_epilogue and chooser.has_lean_loads(tile) else 1,
        roles=roles,
        grouped=grouped,
        chunk=chunk,
    )
    return launch, later
