"""Schedules one launch: a task runs every nest on one tile, and what passes between them stays in scratch."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.nests import index as ix
from hlow.nests.index import Index
from hlow.nests.ir import Array, Indices, Load, Nest, variables_of
from hlow.nests.products import product_of
from hlow.schedule.simd.axes import Loops
from hlow.schedule.simd.divisions import OwnedScatter, RunningChunk
from hlow.schedule.simd.dot_products import DotProducts, as_dot_products
from hlow.schedule.simd.halos import Halo, halo_box, schedule_halo
from hlow.schedule.simd.live_tiles import LiveTiles, live_tiles
from hlow.schedule.simd.loops import LoopStrategy, VectorLoops, schedule_loops
from hlow.schedule.simd.matrix_tiles import as_matrix_tiles
from hlow.schedule.simd.products import far_load, tile_product
from hlow.schedule.simd.register_tiles import RegisterTiles, SumOrder, as_register_tiles, room_to_keep
from hlow.schedule.simd.scratch import Scratch
from hlow.schedule.simd.streams import AHEAD_BYTES
from hlow.schedule.simd.tiling import Tiling, mean_step, nest_cycles
from hlow.target.machine import LINE_BYTES, Machine

_STACK_BYTES = 64  # an array this small goes on the stack, from where LLVM can promote it to registers

Strategy = LoopStrategy | DotProducts | RegisterTiles | RunningChunk | OwnedScatter


@dataclass(frozen=True)
class ArrayTile:
    """The one tile that exists of an array that passes between nests."""

    array: Array = field(compare=False)
    cut_by: tuple[int | None, ...]  # for each dimension, the shared axis that it runs along
    dims: tuple[int, ...]
    offset: int | None  # in scratch, or else it is on the stack

    def __str__(self) -> str:
        place = "on the stack" if self.offset is None else f"at {self.offset}"
        return f"{self.array}{list(self.dims)} {place}"


@dataclass(frozen=True)
class Prefetch:
    """A large array of the nest's own shape, which is fetched so many elements ahead of the nest's point."""

    array: Array = field(compare=False)
    position: Index = field(compare=False)
    ahead: int

    def __str__(self) -> str:
        return f"{self.array} + {self.ahead}"


@dataclass(frozen=True)
class ScheduledNest:
    nest: Nest = field(compare=False)
    loops: Loops = field(compare=False)
    keeps: tuple[ArrayTile, ...]
    # Split-K: total -> where each chunk of the summed axes leaves its share, for a later launch to add.
    shares: Mapping[Array, Array] = field(compare=False)
    prefetches: tuple[Prefetch, ...]
    halo: Halo | None
    right_moves_along: tuple[int, ...]  # the shared axes along which a matmul's right factor changes
    strategy: Strategy


@dataclass(frozen=True)
class TiledLaunch:
    tiling: Tiling
    scratch_bytes: int  # for each thread
    nests: tuple[ScheduledNest, ...]
    live: LiveTiles | None = None  # if some loop stops at a run-time size
    streams: Array | None = field(default=None, compare=False)  # Idle threads fetch their parts beforehand.
    fills: tuple[Array, ...] = field(default=(), compare=False)  # for a later launch, besides any shares
    needs_threads: bool = False  # A run that has only one skips it.

    @property
    def tiles_that_run(self) -> Tiling:
        return self.live.tiling if self.live else self.tiling

    @property
    def workspaces(self) -> list[Array]:
        return [*self.fills, *(array for each in self.nests for array in each.shares.values())]

    @property
    def orders(self) -> list[Hashable]:
        """For each nest, all that decides its bits."""
        return [each.strategy.order for each in self.nests]

    def with_strategy(self, strategy: Strategy, *fills: Array) -> TiledLaunch:
        """Another, for its one nest."""
        (only,) = self.nests
        return replace(self, nests=(replace(only, strategy=strategy, prefetches=()),), fills=fills)


def schedule_launch(
    nests: Sequence[Nest],
    inner: Collection[Array],
    tiling: Tiling,
    machine: Machine,
    like: Sequence[Hashable] = (),
) -> TiledLaunch:
    """Only these nests use the `inner` arrays. With `like`, sums try to keep those `orders`."""
    chooser = _Chooser(nests, inner, tiling, machine)
    orders = like or [None] * len(nests)
    scheduled = tuple(chooser.nest(number, order) for number, order in enumerate(orders))
    live, streams = live_tiles(nests, tiling, machine), _streamed(nests, tiling, machine)
    return TiledLaunch(tiling, chooser.scratch.nbytes, scheduled, live, streams)


def _large_factor(nest: Nest, machine: Machine) -> Load | None:
    product = nest.reductions[0].product if nest.reductions else None
    loads = filter(None, (far_load(factor, machine) for factor in (product.args if product else ())))
    return max(loads, key=lambda load: load.array.shape.nbytes, default=None)


def _streamed(nests: Sequence[Nest], tiling: Tiling, machine: Machine) -> Array | None:
    """The first matrix that the tiles, in their order, read from its start to its end."""
    outermost = next((axis for axis in tiling.order if tiling.tiles(axis) > 1), None)
    for nest in nests:
        if outermost is not None and (load := _large_factor(nest, machine)):
            step = mean_step(load.array.address(load.indices), nest.tiled[outermost])
            if math.isclose(step * tiling.extents[outermost], load.array.shape.size):
                return load.array.memory
    return None


def shares_of(total: Array, chunks: int) -> Array:
    dtype = total.shape.dtype
    line = LINE_BYTES // dtype.itemsize  # Threads must not write to one cache line.
    step = -(-total.shape.size // line) * line
    shape = ArrayShape(dtype, (chunks, *total.shape.dims))
    return Array(f"{total}_shares", shape, strides=(step, *total.strides))


def _extents(nest: Nest) -> list[int]:
    return [variable.extent for variable in nest.variables]


def _position(nest: Nest, dims: Sequence[int]) -> Index:
    return ix.ravel_real([*map(ix.of, nest.variables)], dims)


class _Chooser:
    """Takes the nests in order, as the scratch of each depends on what is still live."""

    def __init__(
        self, nests: Sequence[Nest], inner: Collection[Array], tiling: Tiling, machine: Machine
    ) -> None:
        self.nests, self.inner, self.tiling, self.machine = nests, inner, tiling, machine
        self.scratch = Scratch()
        self.strides: dict[Array, tuple[int, ...]] = {}
        self.live: list[ArrayTile] = []
        self.last_use = {array: n for n, nest in enumerate(nests) for array, _ in nest.reads()}
        takes_turns = tiling.count > 1 and not any(nest.is_matmul for nest in nests)
        self.prefetcher = max(nests, key=lambda nest: nest_cycles(nest, machine)) if takes_turns else None

    def nest(self, number: int, like: Hashable) -> ScheduledNest:
        nest, tiling = self.nests[number], self.tiling
        tile = dict(zip(nest.tiled, tiling.sizes))
        shares = {}
        if any(nest.tiled[axis] in nest.reduced for axis in tiling.summed):
            totals = (array for each in nest.reductions for array in each.arrays)
            # Fewer tiles may fall into more chunks.
            varies = any(nest.tiled[axis].is_limited for axis in tiling.summed)
            chunks = min(tiling.most_chunks, tiling.summed_tiles) if varies else tiling.chunks
            shares = {total: shares_of(total, chunks) for total in totals}
        keeps = [self._keep(nest, x, at) for x, at in nest.writes() if x in self.inner and x not in shares]

        halo = None
        if nest.halo:
            self.strides[nest.halo[1].array] = row_major_strides(halo_box(nest.halo[1], tile))
            halo, nest = schedule_halo(nest, tile, self.strides, self.scratch, self.machine)
        loops = Loops(nest, tile, self.strides)
        moves = self._right_moves_along(nest) if nest.is_matmul else ()
        strategy = self._strategy(nest, loops, moves, like)
        prefetches: tuple[Prefetch, ...] = ()
        if isinstance(strategy, VectorLoops):  # The others fetch for themselves.
            prefetches = self._matrix_prefetch(nest) or self._prefetches(number)

        self.live += keeps
        spent = [each for each in self.live if self.last_use.get(each.array, 0) <= number]
        self.live = [each for each in self.live if self.last_use.get(each.array, 0) > number]
        self.scratch.end_nest([each.offset for each in spent if each.offset is not None])
        return ScheduledNest(nest, loops, tuple(keeps), shares, prefetches, halo, moves, strategy)

    def _strategy(self, nest: Nest, loops: Loops, moves: Sequence[int], like: Hashable) -> Strategy:
        """The first that takes the nest. A new strategy goes here, and in `codegen/simd/fusion.py`.

        A matmul's right factor `moves` along these shared axes.
        """
        machine, tiling = self.machine, self.tiling
        is_product = bool(nest.reductions and nest.reductions[0].product)
        matmul = tile_product(nest, loops, machine) if is_product else None
        if (
            matmul
            and not matmul.unit.tile_side
            and (dots := as_dot_products(matmul, loops, self.scratch, machine))
        ):
            return dots
        if matmul and nest.is_matmul:
            meets_it_again = any(tiling.tiles(axis) > 1 for axis in tiling.order if axis not in moves)
            can_keep = meets_it_again and self.scratch.has_memo_slot
            room = room_to_keep(nest, machine) if can_keep else 0
            order = like if isinstance(like, SumOrder) else None
            if matmul.unit.tile_side:
                return as_matrix_tiles(matmul, loops, self.scratch, machine, room)
            if tiles := as_register_tiles(matmul, loops, self.scratch, machine, room, order):
                return tiles
        return schedule_loops(nest, loops, loops.axes, machine, like)

    def _right_moves_along(self, nest: Nest) -> tuple[int, ...]:
        moving = variables_of(product_of(nest).args[1]) | nest.reduced | {nest.kept[-1]}
        return tuple(axis for axis in self.tiling.order if nest.tiled[axis] in moving)

    def _keep(self, nest: Nest, array: Array, indices: Indices) -> ArrayTile:
        cut_by = tuple(next((n for n, v in enumerate(nest.tiled) if v in i.variables), None) for i in indices)
        dims = tuple(size if n is None else self.tiling.sizes[n] for n, size in zip(cut_by, array.shape.dims))
        self.strides[array] = row_major_strides(dims)
        nbytes = math.prod(dims) * array.shape.dtype.itemsize
        return ArrayTile(array, cut_by, dims, None if nbytes <= _STACK_BYTES else self.scratch.take(nbytes))

    def _matrix_prefetch(self, nest: Nest) -> tuple[Prefetch, ...]:
        """For a GEMV in vector loops: further along its rows, or in the next tile if it sums down columns."""
        load = None if nest.is_matmul else _large_factor(nest, self.machine)
        if not load or load.array in self.inner or self.tiling.count == 1:
            return ()
        address, itemsize = load.array.address(load.indices), load.dtype.itemsize
        if address == _position(nest, _extents(nest)):
            return (Prefetch(load.array, address, AHEAD_BYTES // itemsize),)
        outermost = self.tiling.order[0]
        if outermost not in self.tiling.summed:
            return ()
        ahead = int(self.tiling.sizes[outermost] * mean_step(address, nest.tiled[outermost]))
        return (
            (Prefetch(load.array, address, ahead),) if ahead * itemsize <= self.machine.l2_bytes // 2 else ()
        )

    def _prefetches(self, number: int) -> tuple[Prefetch, ...]:
        """The busiest nest fetches what the others will need, or they would wait for memory by turns."""
        busiest, tiling = self.nests[number], self.tiling
        if busiest is not self.prefetcher:
            return ()
        extents, limits = _extents(busiest), [variable.limit for variable in busiest.variables]
        first_use: dict[Array, tuple[int, list[int]]] = {}
        for n, nest in enumerate(self.nests):
            if _extents(nest) != extents:
                continue
            for array, indices in nest.reads() + nest.writes():
                if array not in self.inner and array.shape.nbytes > 2 * self.machine.l2_bytes:
                    for dims in extents, limits:  # A caller's array has no padding.
                        if array.address(indices) == _position(nest, dims):
                            first_use.setdefault(array, (n, dims))
        fastest = [axis for axis in tiling.order if tiling.tiles(axis) > 1][-1]
        within = busiest.variables.index(busiest.tiled[fastest]) + 1

        def next_tile(dims: list[int]) -> int:
            return tiling.sizes[fastest] * math.prod(dims[within:])

        # If a tile is not one run, the hardware cannot fetch ahead even for the busiest nest.
        in_a_tile = math.prod(extents) // math.prod(tiling.extents) * math.prod(tiling.sizes)
        is_strided = next_tile(extents) != in_a_tile
        return tuple(
            Prefetch(array, _position(busiest, dims), next_tile(dims) if n <= number else 0)
            for array, (n, dims) in first_use.items()
            if n != number or (is_strided and len(self.nests) > 1)
        )
