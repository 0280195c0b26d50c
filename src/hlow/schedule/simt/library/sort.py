"""Sort and top-k as a bitonic network, in launches that each run part of it on tiles in shared memory.

What is sorted are items: an element's keys and its position, packed into words, or only its position if the
comparator has no keys. Top-k sorts runs of k items up and down in turn. The lesser of each pair across two
such runs are the best k of both, and need only one merge, so each round halves what is left of a tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.schedule.base import Schedule, Workspace
from hlow.schedule.library.rows import Rows, rows_of
from hlow.schedule.simt.launch import LaunchSchedule, power_above, power_below
from hlow.target.gpu import Gpu

ADJACENT_BITS = 4  # A tile that takes items from far apart takes them in runs of 16.
_ASCENDING = 62  # a bit that no index has
_MOST_ITEM_BITS = 256
_LARGEST_TILE, _SMALLEST_TILE = 4096, 512
_FEWEST_THREADS, _MOST_THREADS = 32, 512


class Exchange(NamedTuple):
    """Orders the pairs of a tile whose places differ in `bit`.

    With a `gap`, only one in 2**gap runs of the kept items takes part, and `bit` counts among those.
    """

    bit: int
    descending_bit: int  # of an item's index among all padded rows
    gap: int = 0

    def __str__(self) -> str:
        return str(self.bit)


class StoredItems(NamedTuple):
    """Rows of items, with a workspace for each word."""

    words: tuple[str, ...]
    length: int

    def __str__(self) -> str:
        return f"{', '.join(self.words)} (rows of {self.length})"


@dataclass(frozen=True, kw_only=True)
class NetworkLaunch(LaunchSchedule):
    tile: int
    padded_length: int  # of a row
    source: StoredItems | None  # or else the operands
    target: StoredItems | None  # or else the results
    skip: int = 0  # A place's bits from `ADJACENT_BITS` up lie this many bits higher in the item's index.
    kept: int = 0  # if only this many of each row's part of a tile are stored
    exchanges: tuple[Exchange, ...]


@dataclass(frozen=True, kw_only=True)
class BitonicSort(Schedule):
    rows: Rows
    by_keys: bool
    position_bits: int
    word_bits: int
    words: int  # of an item
    launches: tuple[NetworkLaunch, ...]


def _sorting(stages: int, last_descending_bit: int) -> Iterator[Exchange]:
    """Makes sorted runs of 2**stages items."""
    for stage in range(1, stages + 1):
        for bit in reversed(range(stage)):
            yield Exchange(bit, stage if stage < stages else last_descending_bit)


def _selecting(kept: int, span: int) -> Iterator[Exchange]:
    """Leaves the best `kept` of each `span` items at its start, in order."""
    bits, rounds = kept.bit_length() - 1, (span // kept).bit_length() - 1
    yield from _sorting(bits, bits if rounds else _ASCENDING)
    for gap in range(1, rounds + 1):
        yield Exchange(bits, _ASCENDING, gap - 1)
        for bit in reversed(range(bits)):
            yield Exchange(bit, bits + gap if gap < rounds else _ASCENDING, gap)


class _Network:
    def __init__(self, rows: Rows, words: int, word_bytes: int, gpu: Gpu) -> None:
        self.rows, self.words, self.word_bytes, self.gpu = rows, words, word_bytes, gpu
        self.largest_tile = min(power_below(gpu.shared_bytes // (words * word_bytes)), _LARGEST_TILE)
        self.workspaces: list[Workspace] = []

    def _storage(self, length: int) -> StoredItems:
        names = tuple(f"words{len(self.workspaces) + n}" for n in range(self.words))
        self.workspaces += [Workspace(name, self.rows.count * length * self.word_bytes) for name in names]
        return StoredItems(names, length)

    def _launch(
        self,
        exchanges: Iterable[Exchange],
        padded: int,
        source: StoredItems | None,
        target: StoredItems | None,
        skip: int = 0,
        kept: int = 0,
    ) -> NetworkLaunch:
        total = self.rows.count * padded
        # Short rows share a tile, so that a block has enough pairs for its threads.
        wanted = max(padded, min(power_above(total), _SMALLEST_TILE), 2)
        tile = min(wanted, self.largest_tile)
        return NetworkLaunch(
            blocks=ceil_div(total, tile),
            threads=min(max(tile // 2, _FEWEST_THREADS), _MOST_THREADS, self.gpu.max_threads),
            tile=tile,
            padded_length=padded,
            source=source,
            target=target,
            skip=skip,
            kept=kept,
            exchanges=tuple(exchanges),
        )

    def sort(self) -> Iterator[NetworkLaunch]:
        padded = power_above(self.rows.length)
        stages, tile_bits = padded.bit_length() - 1, self.largest_tile.bit_length() - 1
        if stages <= tile_bits:
            yield self._launch(_sorting(stages, _ASCENDING), padded, None, None)
            return
        items = self._storage(padded)
        yield self._launch(_sorting(tile_bits, tile_bits), padded, None, items)
        for stage in range(tile_bits + 1, stages + 1):
            descending_bit = stage if stage < stages else _ASCENDING
            top = stage
            while top > tile_bits:  # Pairs lie further apart than a tile is long.
                skip = top - tile_bits
                bottom = max(skip + ADJACENT_BITS, tile_bits)
                exchanges = [Exchange(bit - skip, descending_bit) for bit in reversed(range(bottom, top))]
                yield self._launch(exchanges, padded, items, items, skip)
                top = bottom
            exchanges = [Exchange(bit, descending_bit) for bit in reversed(range(tile_bits))]
            yield self._launch(exchanges, padded, items, items if stage < stages else None)

    def select(self, kept: int) -> Iterator[NetworkLaunch]:
        length, tile = self.rows.length, self.largest_tile
        source = None
        while length > tile:
            tiles = ceil_div(length, tile)
            target = self._storage(tiles * kept)
            yield self._launch(_selecting(kept, tile), tiles * tile, source, target, kept=kept)
            source, length = target, target.length
        span = power_above(length)
        yield self._launch(_selecting(kept, span), span, source, None, kept=kept)


def schedule(node: Node, gpu: Gpu) -> BitonicSort:
    """Of a sort or a top-k."""
    rows = rows_of(node)
    position_bits = rows.length.bit_length()
    by_keys = bool(rows.orders) and rows.key_bits + position_bits <= _MOST_ITEM_BITS
    bits = position_bits + (rows.key_bits if by_keys else 0)
    word_bits = 32 if bits <= 32 else 64
    network = _Network(rows, ceil_div(bits, word_bits), word_bits // 8, gpu)
    kept = power_above(rows.kept)
    # Selecting pays if each launch throws most of a tile away.
    selects = node.op is ops.TOPK and kept <= network.largest_tile // 4
    launches = tuple(network.select(kept) if selects else network.sort())
    return BitonicSort(
        workspaces=tuple(network.workspaces),
        rows=rows,
        by_keys=by_keys,
        position_bits=position_bits,
        word_bits=word_bits,
        words=network.words,
        launches=launches,
    )
