"""Kernel IR for a grid: `blocks` blocks of `threads` threads, in one dimension, that all run one function.

Buffers. The function's parameters are pointers to global memory, one for each buffer that it uses:
`GridLaunch.buffers` says which. There are never more than `Gpu.max_buffers`. Each is aligned to `ALIGNMENT`
bytes, and two of them may be the same memory.

Pointers are only made by `offset` from a parameter, a shared array, a `local` or a `table`. They are never
selected, stored, cast or passed to a function, so `space` always knows what one points into.

Vectors have 2, 4, 8 or 16 lanes and at most 16 bytes. They are only loaded, stored, reinterpreted, kept in
variables, built (constant, splat, insert) and taken apart (extract): arithmetic is scalar. Every load and
store is aligned to its whole size. There is no masked_load, masked_store, gather, scatter, copy, prefetch,
atomic_load, call_pointer or address.

The ops beyond `builder.Builder`'s, with their arguments and detail:

    thread_id, block_id, block_count   i32
    shared            a pointer; detail: its offset in the block's `shared_bytes`, aligned to `ALIGNMENT`
    barrier           void
    grid_barrier      void
    warp_shuffle      i32 (value: i32, lane: i32)
    atomic            i32 (pointer, i32); detail: one of `ATOMICS`
    compare_exchange  i32 (pointer, expected: i32, new: i32); like atomic, it is kept if its result is unused
    load_matrices     i32x4 (pointer); detail: whether transposed
    mma               f32x4 (4 i32 of A, 2 i32 of B, 4 f32 of C); detail: "f16" or "bf16"
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from hlow.errors import HlowError
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F32, I32, I64, POINTER, VOID, Function, Type, Unit, Value
from hlow.target.gpu import ALIGNMENT, Gpu

ATOMICS = ("add", "and", "or", "xchg", "min", "max")  # min and max are signed

Space = Literal["global", "shared", "private", "constant"]
_SPACES: dict[str, Space] = {
    "parameter": "global",
    "shared": "shared",
    "local": "private",
    "table": "constant",
}


def space(pointer: Value) -> Space:
    while pointer.op == "offset":
        pointer = pointer.args[0]
    return _SPACES[pointer.op]


class GridLaunch(NamedTuple):
    """A cooperative launch works with any number of blocks up to `blocks`: run as many as fit at once."""

    function: Function
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool
    buffers: tuple[int, ...]  # for each parameter, its place among the operands, results and resources
    resident: int = 1  # registers should be rationed so that a multiprocessor holds this many blocks


class Grid(Builder):
    """Builds the function that each thread runs."""

    def __init__(self, unit: Unit, name: str, threads: int) -> None:
        super().__init__(unit, name, [])
        assert isinstance(unit.machine, Gpu) and 0 < threads <= unit.machine.max_threads
        self.gpu = unit.machine
        self.threads = threads
        self.shared_bytes = 0
        self.thread_id = self.pure("thread_id", I32, ())
        self.block_id = self.pure("block_id", I32, ())
        self.block_count = self.pure("block_count", I32, ())
        self._buffers: dict[int, Value] = {}
        self._cooperative = False

    def finish(self, blocks: int, resident: int = 1) -> GridLaunch:
        if len(self._buffers) > self.gpu.max_buffers:
            raise HlowError(
                f"kernel {self.function.name} needs {len(self._buffers)} buffers, "
                f"and a launch on {self.gpu.kind} takes {self.gpu.max_buffers}"
            )
        assert 0 < blocks < 1 << 31 and self.shared_bytes <= self.gpu.shared_bytes
        return GridLaunch(
            self.function,
            blocks,
            self.threads,
            self.shared_bytes,
            self._cooperative,
            tuple(self._buffers),
            resident,
        )

    # Memory

    def buffer(self, place: int) -> Value:
        """A pointer to global memory, which becomes a parameter on first use."""
        if place not in self._buffers:
            self._buffers[place] = Value(self, "parameter", POINTER, (), len(self._buffers), self._root)
            self.parameters.append(self._buffers[place])
        return self._buffers[place]

    def shared(self, type: Type, count: int) -> Value:
        """A new array for the block's threads, which starts out undefined."""
        pointer = self.pure("shared", POINTER, (), self.shared_bytes)
        self.shared_bytes += -(-max(type.nbytes * count, 1) // ALIGNMENT) * ALIGNMENT
        return pointer

    def load(
        self,
        type: Type,
        pointer: Value,
        index: Value | int = 0,
        mask: Value | None = None,
        since: Value | None = None,
    ) -> Value:
        """One truth masks the whole load."""
        if mask is None:
            return super().load(type, pointer, index, None, since)
        result = self.variable(0, type)
        with self.if_(mask):
            result.set(super().load(type, pointer, index))
        return result.get()

    def atomic(self, how: str, pointer: Value, x: Value) -> Value:
        """On global or shared memory, and relaxed: it orders nothing else. Returns the old value."""
        assert how in ATOMICS and x.type == I32
        return super().atomic(how, pointer, x)

    def compare_exchange(self, pointer: Value, expected: Value, new: Value) -> Value:
        """Stores `new` if memory holds `expected`, as `atomic` would. Returns the old value."""
        assert expected.type == new.type == I32
        return self.effect("compare_exchange", I32, pointer, expected, new)

    # Working together. Every thread of the warp, block or grid must reach the same one of these.

    def barrier(self) -> None:
        """Waits for the block, whose threads then see each other's writes to shared and global memory."""
        self.effect("barrier", VOID)

    def grid_barrier(self) -> None:
        """The same for the whole grid. It makes the launch cooperative."""
        assert self.gpu.has_cooperative_launch
        self._cooperative = True
        self.effect("grid_barrier", VOID)

    def warp_shuffle(self, x: Value, lane: Value) -> Value:
        """Any scalar `x`, as the thread at `lane` of this warp has it. The lane is below `gpu.warp`."""
        assert self.gpu.has_shuffles and self.threads % self.gpu.warp == 0 and lane.type == I32
        bits = self.reinterpret(x, x.type.as_int)
        word = self.effect("warp_shuffle", I32, self.resize(bits, I32, False), lane)
        moved = self.resize(word, bits.type, False)
        if bits.type == I64:
            high = self.effect("warp_shuffle", I32, self.resize(bits >> 32, I32, False), lane)
            moved |= self.resize(high, I64, False) << 32
        return self.reinterpret(moved, x.type)

    def load_matrices(self, row: Value, transposed: bool) -> list[Value]:
        """PTX's ldmatrix.sync.aligned.m8n8.x4[.trans].shared.b16: four 8x8 matrices of 16-bit elements.

        Lane l points to row l % 8 of matrix l // 8, which is 16 aligned bytes of shared memory. With
        g = l // 4 and t = l % 4, it gets from each matrix the elements (g, 2t) and (g, 2t + 1), the first
        in the low half of a word; or, if transposed, (2t, g) and (2t + 1, g).
        """
        assert self.gpu.has_tensor_cores and space(row) == "shared"
        words = self.effect("load_matrices", I32.times(4), row, detail=transposed)
        return [self.extract(words, n) for n in range(4)]

    def mma(self, element: str, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> list[Value]:
        """PTX's mma.sync.aligned.m16n8k16.row.col.f32.E.E.f32: A[16,16] @ B[16,8] + C[16,8], by a warp.

        With g = lane // 4 and t = lane % 4, and two elements to a word, the first in its low half:
            a[i] holds A[g + 8 * (i % 2), 2t + 8 * (i // 2)] and the next in that row;
            b[i] holds B[2t + 8 * i, g] and the next in that column;
            c[i], like the result's, is C[g + 8 * (i // 2), 2t + i % 2].
        """
        assert self.gpu.has_tensor_cores and element in ("f16", "bf16")
        assert [x.type for x in (*a, *b, *c)] == [I32] * 6 + [F32] * 4
        sums = self.effect("mma", F32.times(4), *a, *b, *c, detail=element)
        return [self.extract(sums, n) for n in range(4)]
