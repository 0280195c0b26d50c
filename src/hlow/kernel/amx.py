"""Intel's AMX: eight tile registers, each of up to 16 rows of 64 bytes, which instructions name by number."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I16, VOID, Value
from hlow.target.matrix_units import MatrixUnit

WORD_BYTES = 4

# Places in the 64 bytes that `ldtilecfg` reads. The first byte names the palette, and the rest must be zero.
_CONFIGURATION, _PALETTE, _ROW_BYTES_AT, _ROWS_AT = I8.times(64), 1, 16, 48


def configure(b: Builder, shapes: Sequence[tuple[Value, Value]]) -> None:
    """Gives each tile its rows, and its words in a row. That clears them all, and takes about 200 cycles."""
    b.unit.uses_amx = True
    memory = b.local(_CONFIGURATION)
    b.store(b.vector([_PALETTE] + [0] * (_CONFIGURATION.lanes - 1), I8), memory)
    for tile, (rows, words) in enumerate(shapes):
        b.store(b.resize(words * WORD_BYTES, I16, False), b.offset(memory, _ROW_BYTES_AT), tile)
        b.store(b.resize(rows, I8, False), b.offset(memory, _ROWS_AT), tile)
    b.call_intrinsic("llvm.x86.ldtilecfg", VOID, memory)


def release(b: Builder) -> None:
    """Until then, the system saves 8 KiB at each switch of threads, and the core cannot sleep deeply."""
    b.call_intrinsic("llvm.x86.tilerelease", VOID)


def zero(b: Builder, tile: int) -> None:
    b.call_intrinsic("llvm.x86.tilezero", VOID, b.constant(tile, I8))


def load(b: Builder, tile: int, start: Value, row_step: Value, streams: bool = False) -> None:
    """The step is in words. What `streams` is the first to leave the first cache."""
    name = "llvm.x86.tileloaddt164" if streams else "llvm.x86.tileloadd64"
    b.call_intrinsic(name, VOID, b.constant(tile, I8), start, row_step * WORD_BYTES)


def store(b: Builder, tile: int, start: Value, row_step: Value) -> None:
    b.call_intrinsic("llvm.x86.tilestored64", VOID, b.constant(tile, I8), start, row_step * WORD_BYTES)


def multiply_add(b: Builder, unit: MatrixUnit, sums: int, left: int, right: int) -> None:
    b.call_intrinsic(f"llvm.x86.{unit.instruction}", VOID, *(b.constant(x, I8) for x in (sums, left, right)))
