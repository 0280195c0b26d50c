"""Threefry-2x32-20 of Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011)."""

from __future__ import annotations

from hlow.hlo.dtypes import U32, U64
from hlow.hlo.formulas.expression import Term

_PARITY = 0x1BD11BDA
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def halves(x: Term) -> tuple[Term, Term]:
    return x.to(U32), (x >> 32).to(U32)


def whole(low: Term, high: Term) -> Term:
    return low.to(U64) | (high.to(U64) << 32)


def threefry(key: Term, counters: Term) -> tuple[Term, Term]:
    low, high = halves(key)
    keys, dims = (low, high, low ^ high ^ _PARITY), counters.dims
    a, b = halves(counters)
    a, b = a + low.filling(dims), b + high.filling(dims)
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = ((b << distance) | (b >> 32 - distance)) ^ a
        a, b = a + keys[block % 3].filling(dims), b + (keys[(block + 1) % 3] + block).filling(dims)
    return a, b


def hash_counters(key: Term, counters: Term) -> Term:
    """64 random bits for each u64 counter, under a scalar u64 key."""
    return whole(*threefry(key, counters))
