"""Top-k by a tournament: one scan finds the least key of each leaf of a row, and a wide tree ranks those.

Each round follows the least key down to its leaf, writes the elements that have it, and replays the way up.
That is O(n + k log n) whatever the data, and the results come out in order.
"""

from __future__ import annotations

from typing import NamedTuple

from hlow.codegen.indices import divide
from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import key_of, key_type
from hlow.hlo.shapes import ceil_div
from hlow.kernel.builder import Builder
from hlow.kernel.formats import decode, storage_type
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
from hlow.schedule.library.keys import KeyOrder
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


class _Form(NamedTuple):
    """All that decides the code. Rows of any length share it."""

    order: KeyOrder
    lanes: int
    leaf_size: int
    fanout: int
    depth: int
    first_leaf: int


class _Player:
    def __init__(self, b: Builder, form: _Form) -> None:
        self.order, self.lanes, self.leaf_size, self.fanout, self.depth, self.first_leaf = form
        self.row, self.length, self.tree = b.parameters[:3]
        self.b, self.type, self.element = b, key_type(form.order), storage_type(form.order.dtype)
        self.leaves = b.op("udiv", self.length + (self.leaf_size - 1), self.leaf_size)

    def _leaf_start(self, leaf: Value) -> Value:
        """The last leaf overlaps the one before, and may lose a round over an element that is not its own."""
        return self.b.op("smin", leaf * self.leaf_size, self.length - self.leaf_size)

    def _keys(self, first: Value, lanes: int) -> Value:
        stored = self.b.load(self.element.times(lanes), self.row, first)
        return key_of(self.b, self.order, decode(self.b, stored, self.order.dtype))

    def _children(self, slot: Value) -> Value:
        return self.b.load(self.type.times(self.fanout), self.tree, (slot + 1) * self.fanout)

    def scan(self, first: Value, stop: Value) -> None:
        b, tree = self.b, self.tree
        lanes = min(self.leaf_size, 2 * self.lanes)
        with b.loop(first, stop) as leaf:
            start, least = self._leaf_start(leaf), b.variable(_LAST, self.type.times(lanes))
            with b.loop(0, self.leaf_size, lanes) as at:
                least.set(b.op("umin", least.get(), self._keys(start + at, lanes)))
            b.store(_least(b, least.get()), tree, leaf + self.first_leaf)

    def _build(self) -> None:
        b, tree = self.b, self.tree
        parents = b.op("udiv", self.leaves + (self.first_leaf - 1), self.fanout)
        empty = b.constant(_LAST, self.type.times(self.fanout))
        b.store(empty, tree, self.first_leaf + self.leaves)
        with b.loop(0, self.first_leaf, self.fanout) as slot:
            b.store(empty, tree, slot)
        with b.loop(0, parents + 1) as step:
            slot = parents - 1 - step
            b.store(_least(b, self._children(slot)), tree, slot)

    def _search_leaf(self, leaf: Value, key: Value) -> tuple[Value, Value]:
        """A bit for each of the leaf's own elements that has the key, and the least key that is greater."""
        b = self.b
        lanes, start = min(self.leaf_size, self.lanes), self._leaf_start(leaf)
        found, gap = b.variable(0), b.variable(_LAST, self.type.times(lanes))
        with b.loop(0, self.leaf_size, lanes) as at:
            keys = self._keys(start + at, lanes)
            found.set(found.get() | (_equal_bits(b, keys, key) << at))
            gap.set(b.op("umin", gap.get(), keys + ~key))  # keys up to `key` wrap round to be the largest
        following = _least(b, gap.get()) - ~key
        own = found.get() >> (leaf * self.leaf_size - start)
        return own, b.select(b.compare("ugt", following, key), following, _LAST)

    def play(self, kept: Value, values: Value, positions: Value) -> None:
        b, tree = self.b, self.tree
        self._build()
        rank, swept = b.variable(0), b.variable(0)
        with b.forever():
            key, slot = b.load(self.type, tree, -1), b.variable(-1)
            with b.loop(0, self.depth):
                parent = slot.get()
                child = _lowest_set_bit(b, _equal_bits(b, self._children(parent), key))
                slot.set((parent + 1) * self.fanout + child)
            # The tree cannot tell the last key from an empty leaf, so seek that one in each leaf in turn.
            leaf = b.select(key.eq(_LAST), swept.get(), slot.get() - self.first_leaf)
            swept.set(swept.get() + b.cast("zext", key.eq(_LAST), I64))
            found, following = self._search_leaf(leaf, key)
            pending, first = b.variable(found), rank.get()
            rank.set(b.op("smin", first + b.op("ctpop", found), kept))
            with b.loop(first, rank.get()) as at:
                bits = pending.get()
                position = leaf * self.leaf_size + _lowest_set_bit(b, bits)
                b.store(b.load(self.element, self.row, position), values, at)
                b.store(b.resize(position, I32, False), positions, at)
                pending.set(bits & (bits - 1))
            b.leave_if(rank.get().eq(kept) | swept.get().eq(self.leaves))
            b.store(following, tree, slot.get())
            with b.loop(0, self.depth):
                parent = b.op("udiv", slot.get(), self.fanout) - 1
                b.store(_least(b, self._children(parent)), tree, parent)
                slot.set(parent)


def _top_k_function(unit: Unit, form: _Form) -> Function:
    """Scans a range of a row's leaves, and then plays if anything is to be kept."""
    b = Builder(unit, "tournament", [POINTER, I64, POINTER, I64, I64, I64, POINTER, POINTER])
    player, (first, stop, kept, values, positions) = _Player(b, form), b.parameters[3:]
    player.scan(first, stop)
    with b.if_(kept > 0):
        player.play(kept, values, positions)
    return b.function


def emit(kernel: CpuKernel, schedule: Tournament) -> None:
    rows, leaves = schedule.rows, schedule.leaves
    (order,) = rows.orders
    form = _Form(
        order, schedule.lanes, schedule.leaf_size, schedule.fanout, schedule.depth, schedule.first_leaf
    )

    def call(b: Task, row: Value, first: Value | int, stop: Value | int, kept: int) -> None:
        if schedule.workspaces:
            tree = b.offset(b.resource(*schedule.workspaces), row * schedule.tree_bytes)
        else:
            tree = b.scratch(0, schedule.tree_bytes)
        element = storage_type(order.dtype)
        where = (
            b.offset(b.operand(0), row * rows.length, element),
            rows.length,
            b.offset(tree, schedule.ROOT_BYTES),
        )
        results = [b.offset(b.result(n), row * rows.kept, type) for n, type in enumerate((element, I32))]
        b.call(b.shared_function(_top_k_function, form), *where, first, stop, kept, *results)

    if schedule.scan_tasks:
        b = Task(kernel, "topk_scan")
        with b.launch_each(schedule.scan_tasks) as piece:
            row, chunk = divide(piece, ceil_div(leaves, schedule.chunk_leaves))
            first = chunk * schedule.chunk_leaves
            call(b, row, first, b.op("smin", first + schedule.chunk_leaves, leaves), kept=0)
    b = Task(kernel, "topk")
    with b.launch_each(schedule.tasks) as row:
        call(b, row, 0, 0 if schedule.scan_tasks else leaves, rows.kept)
