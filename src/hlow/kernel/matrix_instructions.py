"""The instruction of each of a CPU's matrix units. A vector too short for one goes part by part."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.hlo import dtypes
from hlow.kernel import formats, scalar
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I16, I32, Type, Value
from hlow.target.matrix_units import MatrixUnit

# (builder, unit, a vector of the left's words, one of the right's, the sums) -> the new sums, or None
Instruction = Callable[[Builder, MatrixUnit, Value, Value, Value], Value | None]


def _split(b: Builder, part: Type, *vectors: Value) -> list[Value]:
    return [b.reinterpret(x, part.times(x.type.nbytes // part.nbytes)) for x in vectors]


def _left_is_unsigned(unit: MatrixUnit) -> bool:
    """As the instruction gets it."""
    return unit.left.startswith("u") != unit.flips_left


def _fits_avx(b: Builder, total: Value) -> bool:
    return 4 <= total.type.lanes <= (16 if b.machine.has("avx512f") else 8)


def _vpdpbusd(b: Builder, unit: MatrixUnit, x: Value, y: Value, total: Value) -> Value | None:
    if not _fits_avx(b, total):
        return None
    unsigned_first = _split(b, I8, x, y) if _left_is_unsigned(unit) else _split(b, I8, y, x)
    return b.intrinsic(
        f"llvm.x86.avx512.vpdpbusd.{32 * total.type.lanes}", total.type, total, *unsigned_first
    )


def _vdpbf16ps(b: Builder, unit: MatrixUnit, x: Value, y: Value, total: Value) -> Value | None:
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.type.lanes}"
    return b.intrinsic(name, total.type, total, x, y) if _fits_avx(b, total) else None


def _pairs(by_lanes: dict[int, tuple[str, str]]) -> Instruction:
    """Multiplies 16-bit pairs, and leaves adding to the total to us. Each width has its own feature."""

    def emit(b: Builder, unit: MatrixUnit, x: Value, y: Value, total: Value) -> Value | None:
        feature, name = by_lanes.get(total.type.lanes, ("", ""))
        return (
            total + b.intrinsic(name, total.type, *_split(b, I16, x, y)) if b.machine.has(feature) else None
        )

    return emit


def _vmpyhv(b: Builder, unit: MatrixUnit, x: Value, y: Value, total: Value) -> Value | None:
    if total.type.lanes != 32:
        return None
    both = b.intrinsic("llvm.hexagon.V6.vmpyhv.128B", I32.times(64), x, y)  # even products, then odd
    return total + (b.shuffle(both, both, range(32)) + b.shuffle(both, both, range(32, 64)))


def _neon(name: str, part: Type) -> Instruction:
    def emit(b: Builder, unit: MatrixUnit, x: Value, y: Value, total: Value) -> Value | None:
        if total.type.lanes != 4:
            return None
        return b.intrinsic(f"llvm.aarch64.neon.{name}", total.type, total, *_split(b, part, x, y))

    return emit


_BFLOAT = Type("bfloat", 16)

INSTRUCTIONS: dict[str, Instruction] = {
    "vpdpbusd": _vpdpbusd,
    "vdpbf16ps": _vdpbf16ps,
    "pmaddwd": _pairs(
        {
            4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
            8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
            16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
        }
    ),
    **{name: _neon(f"{name}.v4i32.v16i8", I8) for name in ("sdot", "udot", "smmla", "ummla", "usmmla")},
    "bfdot": _neon("bfdot.v4f32.v8bf16", _BFLOAT),
    "bfmmla": _neon("bfmmla", _BFLOAT),
    "dot_i16x8_s": _pairs({4: ("simd128", "llvm.wasm.dot")}),
    "vmpyhv": _vmpyhv,
}


def multiply_add(b: Builder, unit: MatrixUnit, x: Value, y: Value, total: Value) -> Value:
    """Adds to each lane of `total` the products of the parts in that lane's words."""
    if unit.parts == 1:
        return scalar.multiply_add(b, x, y, total)
    x, y = b.splat(x, total.type.lanes), b.splat(y, total.type.lanes)
    has_instruction = unit.rows == 1 and not unit.tile_side
    if has_instruction and (native := INSTRUCTIONS[unit.instruction](b, unit, x, y, total)) is not None:
        return native
    for number in range(unit.parts):
        left = _part(b, unit, x, number, _left_is_unsigned(unit))
        right = _part(b, unit, y, number, unit.right.startswith("u"))
        total = scalar.multiply_add(b, left, right, total)
    return total


def multiply_rows(
    b: Builder, unit: MatrixUnit, left: Sequence[Value], right: Value, sums: Sequence[Value]
) -> list[Value]:
    """A word of each of the unit's rows, times a vector of words. `in_rows` sorts the sums at the end."""
    if not _are_squares(sums):
        return [
            multiply_add(b, unit, b.splat(x, total.type.lanes), right, total) for x, total in zip(left, sums)
        ]
    both_rows = b.shuffle(left[0], left[1], [0, 1])
    squares = []
    for first, square in zip((0, 2), sums):
        new = INSTRUCTIONS[unit.instruction](
            b, unit, both_rows, b.shuffle(right, right, [first, first + 1]), square
        )
        assert new is not None
        squares.append(new)
    return squares


def in_rows(b: Builder, sums: Sequence[Value]) -> Sequence[Value]:
    if not _are_squares(sums):
        return sums
    return [b.shuffle(sums[0], sums[1], lanes) for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])]


def _are_squares(sums: Sequence[Value]) -> bool:
    """A unit of two rows holds their four columns as two squares of 2 x 2, each in a register."""
    return len(sums) == 2 and sums[0].type.lanes == 4


def _part(b: Builder, unit: MatrixUnit, words: Value, number: int, is_unsigned: bool) -> Value:
    """One part of each word, widened to the type of the sums."""
    bits = words.type.bits // unit.parts
    lowest = b.op("lshr", words, number * bits)
    if unit.is_float:
        return formats.decode(b, b.resize(lowest, I16, False), dtypes.BY_NAME[unit.left])
    return b.op("lshr" if is_unsigned else "ashr", b.resize(lowest, I32, False) << 32 - bits, 32 - bits)
