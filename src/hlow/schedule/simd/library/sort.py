"""Chooses the algorithm for a sort or a top-k. All are stable, and order positions before moving elements."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.schedule.base import Schedule, SelfContained, Tasks, Workspace
from hlow.schedule.library.rows import Rows, rows_of
from hlow.target.machine import Machine

_MERGE_CYCLES = 25  # to place one element at one level
_PASS_CYCLES = 5  # for each element, in one pass of a radix sort
_SCAN_CYCLES = 0.25  # for each element of a tournament
_ROUND_CYCLES = 130  # for each that it keeps
_FAR_ROUND_CYCLES = 600  # if other cores scanned the row, so that each round waits for its leaf

# A network's table of exchanges grows as n log² n.
_LONGEST_NETWORK = 1024
# Few machines have a minimum of 64-bit integers. With this bit set, a smaller number is a normal f64.
NORMAL_BIT = 61

# A radix sort fills its items a vector at a time, and each has 32 bits for a position.
_WIDEST_FILL, _LONGEST_RADIX_ROW = 16, 2**32 - 1
# The counts of up to 2**11 digits stay in L1.
_DIGIT_BITS = range(6, 12)

# A radix sort's chunk should fill a cache line for each digit, or threads write to the same lines.
_SHORTEST_RADIX_CHUNK = 16_384
_RADIX_CHUNKS_PER_CORE, _LEAST_RADIX_CHUNKS = 4, 16  # of a row that is long enough
COUNTS_PER_LINE = 16
_LINE_CYCLES = 20  # to take a line from another core's cache, with several in flight
_CHUNK_LEAVES = 1024
# Up to this many, a tournament is the safer choice: keys that share their first digit slow a radix select.
_FEW_CORES = 4
# Chunks decide what an inconsistent comparator gives, so a merge sort has the same for any number of cores.
_FEW_MERGED_ROWS, _MOST_MERGE_CHUNKS, _SHORTEST_MERGE_CHUNK = 64, 256, 2048

# A tournament finds a key among a leaf's elements or a node's children as a bit of one word.
_MASK_BITS = 64


@dataclass(frozen=True)
class MergeSort(SelfContained):
    rows: Rows
    tasks: Tasks  # a piece is a row
    # Few long rows are sorted in chunks of 2**chunk_bits, and then merged a chunk at a time. If threads share
    # each row, a piece is a chunk, and each level of those merges is a launch.
    chunk_bits: int | None = None
    level_tasks: Tasks | None = None

    @property
    def position_bytes(self) -> int:
        return 4 if self.rows.length < 2**31 else 8


@dataclass(frozen=True)
class SortingNetwork(Schedule):
    rows: Rows
    tasks: Tasks  # a piece has a row for each lane
    lanes: int
    position_bits: int
    words: int  # in an item, which is the keys and then the position
    word_bits: int  # that are used: 31 of 32, or those below NORMAL_BIT of 64


@dataclass(frozen=True)
class RadixSort(SelfContained):
    rows: Rows
    tasks: Tasks  # a piece is a row
    lanes: int
    digit_bits: int
    # If threads share each row, a piece is a chunk, and a pass has launches to count, sum and distribute.
    chunks: int = 1
    sum_tasks: Tasks | None = None  # a piece is a cache line of each chunk's counts
    write_tasks: Tasks | None = None
    selects: bool = False  # whether a first pass drops what its leading digit puts beyond the kept elements


@dataclass(frozen=True)
class Tournament(SelfContained):
    """The tree is an array: the root is slot -1, and the children of slot s start at (s + 1) * fanout."""

    rows: Rows
    tasks: Tasks  # a piece is a row
    lanes: int
    leaves: int
    leaf_size: int
    fanout: int
    depth: int
    # If threads share the scan of a row, that is a launch of its own, and a piece is this many leaves.
    scan_tasks: Tasks | None = None
    chunk_leaves: int = 0

    ROOT_BYTES = 64  # before slot 0, so that children are aligned

    @property
    def first_leaf(self) -> int:
        return sum(self.fanout**level for level in range(1, self.depth))

    @property
    def tree_bytes(self) -> int:
        slots = self.first_leaf + self.leaves + self.fanout
        return self.ROOT_BYTES + ceil_div(slots * self.rows.orders[0].key_bytes, 64) * 64


def schedule(node: Node, machine: Machine) -> Schedule:
    rows = rows_of(node)
    chosen = _algorithm(node, rows, machine)
    if rows.live == rows.count:
        return chosen
    pieces = ceil_div(rows.live, chosen.lanes if isinstance(chosen, SortingNetwork) else 1)
    return replace(chosen, tasks=replace(chosen.tasks, live_pieces=pieces))


def _algorithm(
    node: Node, rows: Rows, machine: Machine
) -> MergeSort | SortingNetwork | RadixSort | Tournament:
    candidates: list[Tournament | RadixSort | SortingNetwork] = []  # of equals, the first wins
    if node.op is ops.TOPK:
        candidates.append(_tournament(rows, machine))
    if rows.orders and _WIDEST_FILL <= rows.length <= _LONGEST_RADIX_ROW:
        candidates.append(_radix_sort(rows, machine))
    if rows.orders and rows.length <= _LONGEST_NETWORK:
        candidates.append(_network(rows, machine))
    if not candidates:
        return _merge_sort(rows, machine.cores)

    # The order of keys is the same however it is found, so the rest may follow the number of cores.
    best = min(candidates, key=lambda candidate: candidate.tasks.cycles)
    has_few_rows = rows.count < 2 * max(machine.cores, 2) and rows.live == rows.count
    if not has_few_rows or isinstance(best, SortingNetwork):
        return best
    if isinstance(best, RadixSort):
        return _chunked_radix_sort(best, machine.cores)
    radix_sorts = [each for each in candidates if isinstance(each, RadixSort)]
    if radix_sorts and machine.cores > _FEW_CORES:
        # A row's rounds are serial. A radix select does more work, but all of it divides.
        select = _radix_select(radix_sorts[0], machine.cores)
        passes = 1 if select.selects else ceil_div(rows.key_bits, select.digit_bits)
        threads = min(machine.cores, select.tasks.count)
        if select.chunks > 1 and passes * select.tasks.cycles / threads < rows.kept * _FAR_ROUND_CYCLES:
            return select
    return _chunked_tournament(best)


def _merge_sort(rows: Rows, cores: int) -> MergeSort:
    whole = MergeSort(rows, Tasks.sharing(rows.count, _MERGE_CYCLES * rows.length * rows.length.bit_length()))
    least_chunk = max(ceil_div(rows.count * rows.length, _MOST_MERGE_CHUNKS), _SHORTEST_MERGE_CHUNK)
    chunk_bits = (least_chunk - 1).bit_length()
    if rows.count >= _FEW_MERGED_ROWS or rows.live != rows.count or rows.length < 2 << chunk_bits:
        return whole
    pieces, elements = rows.count * ceil_div(rows.length, 1 << chunk_bits), rows.count * rows.length
    positions = Workspace("positions", 2 * elements * whole.position_bytes)
    if rows.count == cores or rows.count >= 2 * cores:  # A row then stays in one core's cache.
        return replace(whole, chunk_bits=chunk_bits, workspaces=(positions,))
    tasks, level_tasks = (Tasks(pieces, _MERGE_CYCLES * elements * levels) for levels in (chunk_bits, 1))
    return MergeSort(rows, tasks, chunk_bits, level_tasks, workspaces=(positions,))


def _network(rows: Rows, machine: Machine) -> SortingNetwork:
    lanes = min(machine.lanes(4), 1 << (rows.count - 1).bit_length())
    position_bits = max((rows.length - 1).bit_length(), 1)
    item_bits = rows.key_bits + position_bits
    word_bytes, word_bits = (4, 31) if item_bits <= 31 else (8, NORMAL_BIT)
    words = ceil_div(item_bits, word_bits)

    exchanges = rows.length * position_bits * (position_bits - 0.5) / 4
    item_registers = ceil_div(word_bytes * lanes, machine.vector_bytes) * words
    moving_cycles = 4 * rows.length * lanes  # in and out, an element at a time
    tasks = Tasks.sharing(ceil_div(rows.count, lanes), exchanges * (1 + 2 * item_registers) + moving_cycles)
    return SortingNetwork(rows, tasks, lanes, position_bits, words, word_bits)


def radix_word_bits(rows: Rows) -> list[int]:
    """A radix sort takes the keys 32 bits at a time."""
    return [min(rows.key_bits - done, 32) for done in range(0, rows.key_bits, 32)]


def _radix_sort(rows: Rows, machine: Machine) -> RadixSort:
    def row_cycles(digit_bits: int) -> int:
        passes = sum(ceil_div(bits, digit_bits) for bits in radix_word_bits(rows))
        buckets = 1 << digit_bits
        moving_cycles = 3 * rows.length
        return passes * (rows.length * _PASS_CYCLES + buckets) + moving_cycles

    digit_bits = min(_DIGIT_BITS, key=row_cycles)
    lanes = min(machine.lanes(4), _WIDEST_FILL)
    return RadixSort(rows, Tasks.sharing(rows.count, row_cycles(digit_bits)), lanes, digit_bits)


def _chunked_radix_sort(whole: RadixSort, cores: int) -> RadixSort:
    rows = whole.rows
    wanted = max(ceil_div(_RADIX_CHUNKS_PER_CORE * cores, rows.count), _LEAST_RADIX_CHUNKS)
    chunks = min(rows.length // _SHORTEST_RADIX_CHUNK, wanted)
    if rows.count * chunks > cores:  # A last round of tasks that leaves cores idle would cost a whole one.
        chunks = rows.count * chunks // cores * cores // rows.count
    if chunks <= 1:
        return whole
    pieces, buckets = rows.count * chunks, 1 << whole.digit_bits
    items = Workspace("items", 8 * rows.count * rows.length)
    counts = Workspace("counts", 4 * rows.count * (chunks + 1) * buckets)  # of each chunk, and their sums
    return replace(
        whole,
        tasks=Tasks(pieces, rows.count * rows.length * _PASS_CYCLES),
        chunks=chunks,
        sum_tasks=Tasks.sharing(rows.count * buckets // COUNTS_PER_LINE, chunks * _LINE_CYCLES),
        write_tasks=Tasks(pieces, rows.count * rows.kept * _PASS_CYCLES),
        workspaces=(items, Workspace("spare items", items.nbytes), counts),
    )


def _radix_select(whole: RadixSort, cores: int) -> RadixSort:
    chunked = _chunked_radix_sort(whole, cores)
    # Longer keys are fetched again for each word, which needs chunks of a known length.
    if not whole.digit_bits < whole.rows.key_bits <= 32:
        return chunked
    lengths = Workspace("selected lengths", 8 * whole.rows.count)
    return replace(chunked, selects=True, workspaces=(*chunked.workspaces, lengths))


def _tournament(rows: Rows, machine: Machine) -> Tournament:
    lanes = machine.lanes(rows.orders[0].key_bytes)
    leaf_size = min(_MASK_BITS, 1 << (rows.length.bit_length() - 1))
    leaves = ceil_div(rows.length, leaf_size)

    def depth(fanout: int) -> int:
        return max(ceil_div((leaves - 1).bit_length(), fanout.bit_length() - 1), 1)

    # The narrowest nodes that give the least depth.
    fanouts = [min(max(lanes * vectors, 2), _MASK_BITS) for vectors in (1, 2, 4)]
    fanout = min(fanouts, key=depth)
    row_cycles = rows.length * _SCAN_CYCLES + rows.kept * _ROUND_CYCLES
    return Tournament(
        rows, Tasks.sharing(rows.count, row_cycles), lanes, leaves, leaf_size, fanout, depth(fanout)
    )


def _chunked_tournament(whole: Tournament) -> Tournament:
    rows = whole.rows
    chunks = ceil_div(whole.leaves, _CHUNK_LEAVES)
    if chunks == 1:
        return whole
    tasks = Tasks.sharing(rows.count, rows.kept * _ROUND_CYCLES)
    scan_tasks = Tasks.sharing(rows.count * chunks, rows.length * _SCAN_CYCLES / chunks)
    trees = Workspace("trees", rows.count * whole.tree_bytes)
    return replace(whole, tasks=tasks, scan_tasks=scan_tasks, chunk_leaves=_CHUNK_LEAVES, workspaces=(trees,))
