"""The numbers behind an FFT, worked out in float64 at compile time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

# Lengths with a larger prime factor go through Bluestein's convolution.
_ODD_RADICES = (3, 5, 7, 11, 13)


def roots(powers: Array, length: int, inverse: bool = False) -> Array:
    """exp(-2 pi i powers / length), or the conjugate. Whole quarter turns are exact."""
    quarters, rest = np.divmod(4 * powers + length // 2, length)
    quarter_turns = np.array([1, -1j, -1, 1j])[quarters % 4]
    turned = np.exp((rest - length // 2) * (-0.5j * np.pi / length)) * quarter_turns
    return turned.conj() if inverse else turned


def radices(length: int, registers: int) -> list[int]:
    """The passes for the small prime factors. Radix 8 with twiddles needs more than 16 registers."""
    twos = (length & -length).bit_length() - 1
    if registers > 16:
        fours = min(-twos % 3, twos // 2)  # as few as leave a power of 8
        found = [4] * fours + [8] * ((twos - 2 * fours) // 3)
    else:
        found = [4] * (twos // 2 - twos % 2) + [8] * (twos % 2)
    if twos == 1:
        found = [2]
    length >>= twos
    for radix in _ODD_RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found


def is_smooth(length: int) -> bool:
    return math.prod(radices(length, 0)) == length


def output_order(passes: Sequence[int]) -> Array:
    """For each frequency, the slot in which these passes leave it."""
    order = np.zeros(1, np.int64)
    for radix in passes:
        order = (order * radix + np.arange(radix)[:, None]).ravel()
    return order


def four_step_height(length: int) -> int:
    """Of the squarest matrix with this many elements."""
    return next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)


def convolution_length(length: int, multiple: int = 1) -> int:
    """A quick length for Bluestein's convolution, divisible by the power of two `multiple`."""
    too_short = 2 * length - 2
    return min(odd * max(1 << (too_short // odd).bit_length(), multiple) for odd in (1, 3, 5, 9, 15, 25))


def bluestein(length: int, padded: int, inverse: bool = False) -> tuple[Array, Array]:
    """(chirp, spectrum): with unscaled transforms, DFT(x) = chirp * IDFT(DFT(chirp * x) * spectrum)."""
    half = roots(np.arange(length // 2 + 1, dtype=np.int64) ** 2 % (2 * length), 2 * length, inverse)
    # (length - k)² and k² differ by an odd multiple of the length if that is odd, and else by an even one.
    mirrored = half[(length - 1) // 2 : 0 : -1]
    chirp = np.concatenate([half, -mirrored if length % 2 else mirrored])
    # Fresh memory costs more than the arithmetic, so the rest is done in place.
    response = np.zeros(padded, np.complex128)
    np.conjugate(chirp, out=response[:length])
    np.conjugate(chirp[:0:-1], out=response[padded - length + 1 :])
    return chirp, np.fft.fft(response, norm="forward", out=response)


def fold_twiddles(half: int, count: int, inverse: bool) -> Array:
    """The factors that join the spectra of the even and the odd ones of 2 * half reals."""
    return roots(2 * np.arange(count) + half, 4 * half, inverse)
