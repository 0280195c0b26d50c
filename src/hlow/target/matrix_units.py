"""The instructions that multiply matrices, each a row of one table. Packing, tiling and emitting all read it.

A new unit is a row of `MATRIX_UNITS`, and its instruction in `kernel/matrix_instructions.py`, or in
`kernel/amx.py` if its registers are tiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hlow.target.gpu import Gpu
from hlow.target.machine import Machine

MAX_ROWS = 8  # of a register tile; each row's address takes a general register
_FEW_PANELS = 16
# Each height is another microkernel to compile. These saved less on Zen 5 than their rows suggest.
_RARE_HEIGHTS, _RARE_HEIGHT_COST = (2, 3, 7), 1.06
_CHAINS = 8  # independent sums that keep two pipes with a latency of four cycles busy


@dataclass(frozen=True)
class MatrixUnit:
    """Types go by HLO's names. Narrower factors are widened to `left` and `right` as they are loaded."""

    instruction: str
    left: str
    right: str
    total: str
    is_on: Callable[[Machine], bool] = field(default=lambda machine: True, compare=False)
    # This many steps of the sum lie side by side in one word of each factor, the first lowest.
    parts: int = 1
    rows: int = 1  # of the left factor, that one instruction takes
    # The instruction wants a left factor of the other signedness. Flipping each byte's top bit gives one that
    # is off by 128, which the kernel takes out of the sums again.
    flips_left: bool = False
    per_cycle: float = 2  # instructions, on one core or multiprocessor; or, for tiles, vectors' worth
    # Of a unit whose registers are tiles: the most rows that one holds, and the most words in a row.
    tile_side: int = 0
    # Of an instruction that a GPU's warp runs together: its columns, and the steps of the sum that it takes.
    warp_columns: int = 0
    warp_depth: int = 0

    def __str__(self) -> str:
        return f"{self.instruction}({self.left}, {self.right}) -> {self.total}"

    @property
    def is_float(self) -> bool:
        return self.total.startswith("f")

    @property
    def top_bits(self) -> int:
        """The word that `flips_left` flips with, and so what zeros become."""
        return int.from_bytes(b"\x80" * self.parts, "little", signed=True)

    def lanes(self, machine: Machine, columns: int | None = None) -> int:
        """How many sums a vector holds. A few columns take a short one."""
        full = machine.lanes(int(self.total[1:]) // 8, is_integer=not self.is_float)
        return full if columns is None else min(full, 1 << (columns - 1).bit_length())

    def panel_width(self, machine: Machine, rows: int, columns: int) -> int:
        """The columns of a register tile, and so of a panel of the right factor, for a product this large."""
        if self.tile_side:
            return 2 * self.tile_side
        lanes = self.lanes(machine, columns)
        needed = math.ceil(columns / lanes)
        # Three vectors where the usual number would leave a last panel that is mostly empty.
        if machine.vector_registers >= 32:
            # Or a few panels that are odd in number, one of which two cores would both have to pack.
            evens_out = needed < _FEW_PANELS * 4 and needed % 8 == 4 and needed % 6 == 0
            vectors = 3 if needed in (5, 6, 9) or evens_out else 4
        elif rows <= 2:  # Their few sums leave registers to spare.
            vectors = 4
        else:
            vectors = 3 if needed in (3, 5) else 2
        return lanes * min(needed, vectors)

    def tile_rows(self, machine: Machine, vectors: int, row_counts: Sequence[int]) -> int:
        """The height of a register tile this wide that wastes least on these numbers of rows."""
        for_factors = 1 + vectors * self.rows  # A word of the left, and a row of the right's words.
        most = min(MAX_ROWS, (machine.vector_registers - for_factors) // vectors)

        def cost(rows: int) -> float:
            loading = 0.2 * (rows + vectors) + 0.3 * vectors  # Most of it hides behind the arithmetic.
            loading *= 0.5 if machine.has_wide_second_cache else 1
            tiles = sum(math.ceil(count / rows) for count in row_counts)
            rarity = _RARE_HEIGHT_COST if rows in _RARE_HEIGHTS else 1
            return (max(rows * vectors, _CHAINS) + loading) * tiles * rarity

        return min(range(most - most % self.rows, 0, -self.rows), key=cost)


def _with(*features: str) -> Callable[[Machine], bool]:
    """On machines that have any of these."""
    return lambda machine: not machine.features.isdisjoint(features)


def _has_quick_bf16_pairs(machine: Machine) -> bool:
    """Intel's cores have the instruction too, but it is slower there than two multiply-adds."""
    return machine.has("avx512bf16") and machine.chip.startswith("znver")


def _has_tensor_cores(machine: Machine) -> bool:
    return isinstance(machine, Gpu) and machine.has_tensor_cores


# One instruction does the work of 16 x 16 on vectors, and a core starts one every 16 cycles.
_AMX: dict[str, Any] = {"tile_side": 16, "per_cycle": 16}
_VNNI = _with("avx512vnni", "avxvnni")
_M16N8K16: dict[str, Any] = {"rows": 16, "warp_columns": 8, "warp_depth": 16, "per_cycle": 0.5}

# The first row that a machine has, and whose types hold the factors, is used.
MATRIX_UNITS = [
    # x86
    MatrixUnit("tdpbssd", "s8", "s8", "s32", _with("amx-int8"), parts=4, **_AMX),
    MatrixUnit("tdpbsud", "s8", "u8", "s32", _with("amx-int8"), parts=4, **_AMX),
    MatrixUnit("tdpbusd", "u8", "s8", "s32", _with("amx-int8"), parts=4, **_AMX),
    MatrixUnit("tdpbuud", "u8", "u8", "s32", _with("amx-int8"), parts=4, **_AMX),
    MatrixUnit("tdpbf16ps", "bf16", "bf16", "f32", _with("amx-bf16"), parts=2, **_AMX),
    MatrixUnit("tdpfp16ps", "f16", "f16", "f32", _with("amx-fp16"), parts=2, **_AMX),
    MatrixUnit("vpdpbusd", "u8", "s8", "s32", _VNNI, parts=4),
    MatrixUnit("vpdpbusd", "s8", "u8", "s32", _VNNI, parts=4),
    MatrixUnit("vpdpbusd", "s8", "s8", "s32", _VNNI, parts=4, flips_left=True),
    MatrixUnit("vpdpbusd", "u8", "u8", "s32", _VNNI, parts=4, flips_left=True),
    MatrixUnit("vdpbf16ps", "bf16", "bf16", "f32", _has_quick_bf16_pairs, parts=2),
    MatrixUnit("pmaddwd", "s16", "s16", "s32", _with("sse2"), parts=2),
    # Arm
    MatrixUnit("smmla", "s8", "s8", "s32", _with("i8mm"), parts=8, rows=2),
    MatrixUnit("ummla", "u8", "u8", "s32", _with("i8mm"), parts=8, rows=2),
    MatrixUnit("usmmla", "u8", "s8", "s32", _with("i8mm"), parts=8, rows=2),
    MatrixUnit("ummla", "s8", "u8", "s32", _with("i8mm"), parts=8, rows=2, flips_left=True),
    MatrixUnit("sdot", "s8", "s8", "s32", _with("dotprod"), parts=4),
    MatrixUnit("udot", "u8", "u8", "s32", _with("dotprod"), parts=4),
    MatrixUnit("sdot", "u8", "s8", "s32", _with("dotprod"), parts=4, flips_left=True),
    MatrixUnit("udot", "s8", "u8", "s32", _with("dotprod"), parts=4, flips_left=True),
    MatrixUnit("bfmmla", "bf16", "bf16", "f32", _with("bf16"), parts=4, rows=2),
    MatrixUnit("bfdot", "bf16", "bf16", "f32", _with("bf16"), parts=2),
    # WebAssembly and Hexagon
    MatrixUnit("dot_i16x8_s", "s16", "s16", "s32", _with("simd128"), parts=2),
    MatrixUnit("vmpyhv", "s16", "s16", "s32", _with("hvx-length128b"), parts=2),
    # NVIDIA
    MatrixUnit("mma", "bf16", "bf16", "f32", _has_tensor_cores, **_M16N8K16),
    MatrixUnit("mma", "f16", "f16", "f32", _has_tensor_cores, **_M16N8K16),
]

# What every machine has, by the type of the sum.
MULTIPLY_ADD = {
    name: MatrixUnit("multiply-add", name, name, name) for name in ("f32", "f64", "s32", "u32", "s64", "u64")
}

MOST_KEPT_WHOLE_BYTES = 4 << 20  # of a packed factor, in a fusion whose tiles cannot cut its columns

# Vectors along the depth must add up their lanes, at the cost of this many more steps of the sum.
_ADDING_STEPS = 64
_FEW_ROWS, _DEPTH_FOR_A_ROW = 32, 5
MOST_JAMMED_ROWS = 6  # whose sums vector loops hold together, a few vectors of each


def has_few_rows(rows: int, depth: int) -> bool:
    """Whether vectors along the depth beat transposing the right factor into panels."""
    return rows <= min(_FEW_ROWS, depth // _DEPTH_FOR_A_ROW)


def has_few_columns(columns: int, depth: int, lanes: int) -> bool:
    """Whether vectors along the depth beat vectors that these columns would leave partly empty."""
    return columns * (depth + _ADDING_STEPS) < 0.8 * lanes * depth


def most_kept_bytes(machine: Machine) -> int:
    """How much of a packed factor a thread may keep for its next tile."""
    return max(machine.l2_bytes, 1 << 20)
