"""Long real transforms of odd length, as complex ones.

Only a complex line is folded into a matrix that fits the cache, and an odd number of reals makes no pairs.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Node

# From here on, few lines fit the second cache side by side. A large prime factor takes four times the room.
_LONG, _LONG_WITH_A_LARGE_FACTOR = 32768, 8192
_SMALL_FACTORS = 3 * 5 * 7 * 11 * 13


def _is_long(length: int) -> bool:
    has_large_factor = pow(_SMALL_FACTORS, length.bit_length(), length) != 0
    return length >= (_LONG_WITH_A_LARGE_FACTOR if has_large_factor else _LONG)


def odd_real_fft(node: Node) -> Node | None:
    (x,), kind, lengths = node.operands, node.attrs["kind"], node.attrs["lengths"]
    if "R" not in kind or len(lengths) != 1 or lengths[0] % 2 == 0 or not _is_long(lengths[0]):
        return None
    axis, half = x.rank - 1, lengths[0] // 2 + 1
    if kind == "RFFT":
        signal = build.make(ops.COMPLEX, x, build.full_like(x, 0))
        spectrum = build.make(ops.FFT, signal, kind="FFT", lengths=lengths)
        return build.make(ops.COMPLEX, *_parts(build.slice_along(spectrum, axis, 0, half)))
    real, imaginary = _parts(x)

    def mirrored(part: Node, beyond: Node) -> Node:
        upper = build.reverse(build.slice_along(beyond, axis, 1, half), [axis])
        return build.concatenate([part, upper], axis)

    conjugate = build.make(ops.NEGATE, imaginary)
    spectrum = build.make(ops.COMPLEX, mirrored(real, real), mirrored(imaginary, conjugate))
    return build.make(ops.REAL, build.make(ops.FFT, spectrum, kind="IFFT", lengths=lengths))


def _parts(spectrum: Node) -> tuple[Node, Node]:
    """The first frequency of a real signal has no imaginary part."""
    real, imaginary = build.make(ops.REAL, spectrum), build.make(ops.IMAG, spectrum)
    frequency = build.iota(real.dims, real.rank - 1, dtypes.S64)
    is_first = build.compare("EQ", frequency, build.full_like(frequency, 0))
    return real, build.select(is_first, build.full_like(real, 0), imaginary)
