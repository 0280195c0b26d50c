"""The numbers behind an FFT, worked out in float64 at compile time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Array = np.ndarray[Any, Any]

# Lengths with a larger prime factor go through Bluestein's convolution.
_ODD_RADICES = (3, 5, 7, 11, 13)
# Fresh memory costs more than arithmetic, so long tables are made in blocks whose temporaries are reused.
_BLOCK = 4096


def roots(powers: Array, length: int, inverse: bool = False) -> Array:
    """exp(-2 pi i powers / length), or the conjugate. Whole quarter turns are exact."""
    flat, turned = powers.ravel(), np.empty(powers.size, np.complex128)
    for start in range(0, powers.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        quarters, rest = np.divmod(4 * flat[block] + length // 2, length)
        quarter_turns = np.array([1, -1j, -1, 1j])[quarters & 3]
        turned[block] = np.exp((rest - length // 2) * (-0.5j * np.pi / length)) * quarter_turns
    return (np.conjugate(turned, out=turned) if inverse else turned).reshape(powers.shape)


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


def bluestein(
    length: int, padded: int, inverse: bool = False, dtype: DTypeLike = np.complex128
) -> tuple[Array, Array]:
    """(chirp, spectrum): with unscaled transforms, DFT(x) = chirp * IDFT(DFT(chirp * x) * spectrum)."""
    middle = length // 2 + 1
    response = np.zeros(padded // 2 + 1, np.complex128)  # the first half of it
    response[:middle] = roots(np.arange(middle, dtype=np.int64) ** 2 % (2 * length), 2 * length, not inverse)
    # (length - k)² and k² differ by an odd multiple of the length if that is odd, and else by an even one.
    np.multiply(response[length - middle : 0 : -1], (-1) ** length, out=response[middle:length])
    chirp, spectrum = np.conjugate(response[:length], out=np.empty(length, dtype)), np.empty(padded, dtype)
    _transform_symmetric(response, spectrum, 1 / padded)
    return chirp, spectrum


def _transform_symmetric(half: Array, spectrum: Array, scale: float) -> None:
    """Fills in the scaled DFT of a signal with x[-n] = x[n], whose first half it spoils.

    The spectrum is symmetric too. So a split-radix step needs only one of its two quarter-length transforms,
    and its half-length one is symmetric again.
    """
    length = len(spectrum)
    if length % 4 or length <= _BLOCK:
        spectrum[:] = np.fft.fft(np.concatenate([half, half[(length - 1) // 2 : 0 : -1]])) * scale
        return
    quarter = length // 4
    low, high = half[: quarter + 1], half[: quarter - 1 : -1]
    odd = np.empty(quarter, np.complex128)
    fine = roots(np.arange(min(_BLOCK, quarter)), length)
    for start, coarse in zip(range(0, quarter, _BLOCK), roots(np.arange(0, quarter, _BLOCK), length)):
        n = slice(start, min(start + _BLOCK, quarter))
        folded = low[n] - high[n] + 1j * (low[::-1][n] - high[::-1][n])
        odd[n] = folded * (fine[: len(folded)] * coarse)
    np.multiply(np.fft.fft(odd, out=odd), scale, out=spectrum[1::4])
    spectrum[3::4] = spectrum[-3::-4]
    low[:-1] += high[:-1]
    low[-1] *= 2
    _transform_symmetric(low, spectrum[::2], scale)


def fold_twiddles(half: int, count: int, inverse: bool) -> Array:
    """The factors that join the spectra of the even and the odd ones of 2 * half reals."""
    return roots(2 * np.arange(count) + half, 4 * half, inverse)
