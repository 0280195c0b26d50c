"""Moves lines between an array and a panel, where each line takes one lane.

Each mover is f(panel, places, array, line_stride, step, lines, reals, scale), all counted in reals. Real j of
a line is at j // 2 * step + j % 2 in the array, and in the vector at places[j] in the panel. The way out
multiplies by `scale`. The way in gives spare lanes harmless numbers.
"""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Type, Unit, Value


def _transpose(b: Builder, rows: list[Value]) -> list[Value]:
    """Transposes within 16-byte chunks and then the chunks, as vector instruction sets prefer."""
    lanes = len(rows)
    chunk = min(128 // rows[0].type.bits, lanes)
    half = chunk // 2
    # Within each chunk: 0, 0, 1, 1, ... A zip takes these from two vectors in turn, as x86's unpack does.
    firsts = [n - n % chunk + (n % chunk) // 2 for n in range(lanes)]
    zips = [[first + side + (n % 2) * lanes for n, first in enumerate(firsts)] for side in (0, half)]
    for _ in range(chunk.bit_length() - 1):
        rows = [b.shuffle(rows[first], rows[first + half], zips[row % 2]) for row, first in enumerate(firsts)]
    while chunk < lanes:  # Swaps the blocks off the diagonal, of twice the size each time.
        low = [lane - chunk + lanes if lane & chunk else lane for lane in range(lanes)]
        high = [lane + chunk for lane in low]
        rows = [
            b.shuffle(rows[row & ~chunk], rows[row | chunk], high if row & chunk else low)
            for row in range(lanes)
        ]
        chunk *= 2
    return rows


class _Mover(Builder):
    def __init__(self, unit: Unit, vector: Type, name: str) -> None:
        super().__init__(unit, name, [POINTER, POINTER, POINTER, I64, I64, I64, I64, vector.scalar])
        self.panel, self.places, self.array, self.line_stride, self.step = self.parameters[:5]
        self.lines, self.reals, self.scale = self.parameters[5:]
        self.vector_type = vector

    def place(self, first: Value, later: int = 0) -> Value:
        place = self.load(I32, self.offset(self.places, first, I32), later)
        return self.offset(self.panel, place, self.vector_type)


def move_along(unit: Unit, vector: Type, inwards: bool) -> Function:
    """For lines that are contiguous, and at least as long as a vector."""
    b, lanes = _Mover(unit, vector, "fft_move_along"), vector.lanes
    lines = [b.offset(b.array, b.op("smin", b.lines - 1, n) * b.line_stride, vector) for n in range(1, lanes)]
    lines.insert(0, b.array)
    with b.loop(0, b.reals, lanes) as step:
        j = b.op("smin", step, b.reals - lanes)
        if inwards:
            for n, x in enumerate(_transpose(b, [b.load(vector, line, j) for line in lines])):
                b.store(x, b.place(j, n))
        else:
            columns = [b.load(vector, b.place(j, n)) * b.scale for n in range(lanes)]
            # Spare lanes go first, for the last line to overwrite.
            for line, x in reversed(list(zip(lines, _transpose(b, columns)))):
                b.store(x, line, j)
    return b.function


def move_across(unit: Unit, vector: Type, inwards: bool) -> Function:
    """For a full panel of complex lines that lie side by side."""
    b, lanes = _Mover(unit, vector, "fft_move_across"), vector.lanes
    with b.loop(0, b.reals >> 1) as k:
        place, pairs = b.place(k * 2), b.offset(b.array, k * b.step, vector)
        if inwards:
            low, high = b.load(vector, pairs), b.load(vector, pairs, lanes)
            for part in (0, 1):
                b.store(b.shuffle(low, high, range(part, 2 * lanes, 2)), place, part * lanes)
        else:
            real, imag = (b.load(vector, place, part * lanes) * b.scale for part in (0, 1))
            for first in (0, lanes):
                picks = [n // 2 + n % 2 * lanes for n in range(first, first + lanes)]
                b.store(b.shuffle(real, imag, picks), pairs, first)
    return b.function


def move_scattered(unit: Unit, vector: Type, inwards: bool) -> Function:
    """For any lines, a real at a time."""
    b, real = _Mover(unit, vector, "fft_move_scattered"), vector.scalar
    with b.loop(0, b.reals) as j:
        place, column = b.place(j), b.offset(b.array, (j >> 1) * b.step + (j & 1), real)
        if inwards:
            b.store(b.constant(0, vector), place)
        with b.loop(0, b.lines) as line:
            if inwards:
                b.store(b.load(real, column, line * b.line_stride), place, line)
            else:
                b.store(b.load(real, place, line) * b.scale, column, line * b.line_stride)
    return b.function
