"""Top-k by a tournament: one scan finds the least key of each leaf of a row, and a wide tree ranks those.

Each round follows the least key down to its leaf, writes the elements that have it, and replays the way up.
That is O(n + k log n) whatever the data, and the results come out in order.
"""

from __future__ import annotations

from hlow.codegen.indices import divide
from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import RowAccess, key_of, key_type
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Value
from hlow.schedule.simd.library.sort import Tournament

# The key of a subtree with nothing left in it. Elements may have it too.
_LAST = -1


def _least(b: Builder, keys: Value) -> Value:
    half = keys.type.lanes // 2
    while half:
        lanes = max(half, min(keys.type.lanes, 128 // keys.type.bits))  # no narrower than a register
        low = keys if lanes == keys.type.lanes else b.shuffle(keys, keys, range(lanes))
        keys = b.op("umin", low, b.shuffle(keys, keys, [lane ^ half for lane in range(lanes)]))
        half //= 2
    return b.extract(keys, 0)


def _lowest_set_bit(b: Builder, bits: Value) -> Value:
    return b.op("ctpop", ~bits & (bits - 1))


def _equal_bits(b: Builder, keys: Value, key: Value) -> Value:
    return b.resize(b.mask_bits(keys.eq(key)), I64, False)


class _Player:
    def __init__(self, rows: RowAccess, schedule: Tournament) -> None:
        self.rows, self.lanes = rows, schedule.lanes
        self.type = key_type(rows.orders[0])
        self.leaves, self.leaf_size = schedule.leaves, schedule.leaf_size
        self.fanout, self.depth, self.first_leaf = schedule.fanout, schedule.depth, schedule.first_leaf

    def _leaf_start(self, b: Task, leaf: Value) -> Value:
        """The last leaf overlaps the one before, and may lose a round over an element that is not its own."""
        return b.op("smin", leaf * self.leaf_size, self.rows.length - self.leaf_size)

    def _keys(self, b: Task, row: Value, first: Value, lanes: int) -> Value:
        return key_of(b, self.rows.orders[0], *self.rows.along(b, row, first, lanes))

    def _children(self, b: Task, tree: Value, slot: Value) -> Value:
        return b.load(self.type.times(self.fanout), tree, (slot + 1) * self.fanout)

    def scan(self, b: Task, row: Value, tree: Value, first: Value | int, stop: Value | int) -> None:
        lanes = min(self.leaf_size, 2 * self.lanes)
        with b.loop(first, stop) as leaf:
            start, least = self._leaf_start(b, leaf), b.variable(_LAST, self.type.times(lanes))
            with b.loop(0, self.leaf_size, lanes) as at:
                least.set(b.op("umin", least.get(), self._keys(b, row, start + at, lanes)))
            b.store(_least(b, least.get()), tree, leaf + self.first_leaf)

    def _build(self, b: Task, tree: Value) -> None:
        parents = (self.first_leaf + self.leaves - 1) // self.fanout
        empty = b.constant(_LAST, self.type.times(self.fanout))
        b.store(empty, tree, self.first_leaf + self.leaves)
        with b.loop(0, self.first_leaf, self.fanout) as slot:
            b.store(empty, tree, slot)
        with b.loop(0, parents + 1) as step:
            slot = parents - 1 - step
            b.store(_least(b, self._children(b, tree, slot)), tree, slot)

    def _search_leaf(self, b: Task, row: Value, leaf: Value, key: Value) -> tuple[Value, Value]:
        """A bit for each of the leaf's own elements that has the key, and the least key that is greater."""
        lanes, start = min(self.leaf_size, self.lanes), self._leaf_start(b, leaf)
        found, gap = b.variable(0), b.variable(_LAST, self.type.times(lanes))
        with b.loop(0, self.leaf_size, lanes) as at:
            keys = self._keys(b, row, start + at, lanes)
            found.set(found.get() | (_equal_bits(b, keys, key) << at))
            gap.set(b.op("umin", gap.get(), keys + ~key))  # keys up to `key` wrap round to be the largest
        following = _least(b, gap.get()) - ~key
        own = found.get() >> (leaf * self.leaf_size - start)
        return own, b.select(b.compare("ugt", following, key), following, _LAST)

    def play(self, b: Task, row: Value, tree: Value) -> None:
        self._build(b, tree)
        rank, swept = b.variable(0), b.variable(0)
        with b.forever():
            key, slot = b.load(self.type, tree, -1), b.variable(-1)
            with b.loop(0, self.depth):
                parent = slot.get()
                child = _lowest_set_bit(b, _equal_bits(b, self._children(b, tree, parent), key))
                slot.set((parent + 1) * self.fanout + child)
            # The tree cannot tell the last key from an empty leaf, so seek that one in each leaf in turn.
            leaf = b.select(key.eq(_LAST), swept.get(), slot.get() - self.first_leaf)
            swept.set(swept.get() + b.cast("zext", key.eq(_LAST), I64))
            found, following = self._search_leaf(b, row, leaf, key)
            pending, first = b.variable(found), rank.get()
            rank.set(b.op("smin", first + b.op("ctpop", found), self.rows.kept))
            with b.loop(first, rank.get()) as at:
                bits = pending.get()
                self.rows.write(b, row, at, leaf * self.leaf_size + _lowest_set_bit(b, bits))
                pending.set(bits & (bits - 1))
            b.leave_if(rank.get().eq(self.rows.kept) | swept.get().eq(self.leaves))
            b.store(following, tree, slot.get())
            with b.loop(0, self.depth):
                parent = b.op("udiv", slot.get(), self.fanout) - 1
                b.store(_least(b, self._children(b, tree, parent)), tree, parent)
                slot.set(parent)


def emit(kernel: CpuKernel, rows: RowAccess, schedule: Tournament) -> None:
    player = _Player(rows, schedule)
    if schedule.scan_tasks is None:
        b = Task(kernel, "topk")
        tree = b.offset(b.scratch(0, schedule.tree_bytes), schedule.ROOT_BYTES)
        with b.launch_each(schedule.tasks) as row:
            player.scan(b, row, tree, 0, schedule.leaves)
            player.play(b, row, tree)
        return

    def tree_of(b: Task, row: Value) -> Value:
        return b.offset(b.resource(*schedule.workspaces), row * schedule.tree_bytes + schedule.ROOT_BYTES)

    b = Task(kernel, "topk_scan")
    with b.launch_each(schedule.scan_tasks) as piece:
        row, chunk = divide(piece, ceil_div(schedule.leaves, schedule.chunk_leaves))
        stop = b.op("smin", (chunk + 1) * schedule.chunk_leaves, schedule.leaves)
        player.scan(b, row, tree_of(b, row), chunk * schedule.chunk_leaves, stop)
    b = Task(kernel, "topk_play")
    with b.launch_each(schedule.tasks) as row:
        player.play(b, row, tree_of(b, row))
