"""Complex numbers as pairs of values, and the small DFTs that are the butterflies of an FFT."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlow.kernel.ir import Value


class ComplexValue(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: ComplexValue) -> ComplexValue:
        return ComplexValue(self.real + other.real, self.imag + other.imag)

    def minus(self, other: ComplexValue) -> ComplexValue:
        return ComplexValue(self.real - other.real, self.imag - other.imag)

    def times(self, other: ComplexValue) -> ComplexValue:
        b = self.real.builder
        return ComplexValue(
            b.op("muladd", self.real, other.real, -(self.imag * other.imag)),
            b.op("muladd", self.real, other.imag, self.imag * other.real),
        )

    def plus_scaled(self, other: ComplexValue, factor: float) -> ComplexValue:
        b = self.real.builder
        return ComplexValue(*(b.op("muladd", part, factor, own) for part, own in zip(other, self)))

    def minus_and_plus_i(self, other: ComplexValue) -> tuple[ComplexValue, ComplexValue]:
        """self - i other, and self + i other."""
        return (
            ComplexValue(self.real + other.imag, self.imag - other.real),
            ComplexValue(self.real - other.imag, self.imag + other.real),
        )


def _odd_transform(xs: Sequence[ComplexValue]) -> list[ComplexValue]:
    count, half = len(xs), len(xs) // 2
    sums = [xs[j].plus(xs[-j]) for j in range(1, half + 1)]
    differences = [xs[j].minus(xs[-j]) for j in range(1, half + 1)]
    ys = [xs[0]] * count
    for k in range(1, half + 1):
        ys[0] = ys[0].plus(sums[k - 1])
        angles = [2 * math.pi * math.remainder(j * k, count) / count for j in range(1, half + 1)]
        even, odd = xs[0], ComplexValue(*(part * math.sin(angles[0]) for part in differences[0]))
        for term, angle in zip(sums, angles):
            even = even.plus_scaled(term, math.cos(angle))
        for term, angle in zip(differences[1:], angles[1:]):
            odd = odd.plus_scaled(term, math.sin(angle))
        ys[k], ys[-k] = even.minus_and_plus_i(odd)
    return ys


def small_transform(xs: Sequence[ComplexValue]) -> list[ComplexValue]:
    """The DFT of 2, 4, 8 or an odd number of values."""
    if len(xs) % 2:
        return _odd_transform(xs)
    lows, highs = [], []
    for k, (even, odd) in enumerate(zip(small_transform(xs[::2]), small_transform(xs[1::2]))):
        eighths = 8 * k // len(xs)
        if eighths == 0:
            low, high = even.plus(odd), even.minus(odd)
        elif eighths == 2:
            low, high = even.minus_and_plus_i(odd)
        else:
            turned, sign = odd.minus_and_plus_i(odd)[eighths // 2], 2 - eighths
            low, high = (even.plus_scaled(turned, side * math.sqrt(0.5)) for side in (sign, -sign))
        lows.append(low)
        highs.append(high)
    return lows + highs
