"""rng-bit-generator, bit for bit as XLA gives it.

The generators are Threefry-2x32-20 and Philox-4x32-10 of Salmon et al., "Parallel Random Numbers: As Easy as
1, 2, 3" (2011). The state is a 64-bit key followed by a counter.
"""

from __future__ import annotations

import math

from hlow.errors import HlowError
from hlow.hlo import build, dtypes
from hlow.hlo.attributes import Dims
from hlow.hlo.dtypes import U64
from hlow.hlo.formulas.expression import Term, iota, linear_index, stack
from hlow.hlo.formulas.threefry import halves, hash_counters, threefry, whole
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves

_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _threefry_words(key: Term, counter: Term, dims: Dims, bits: int) -> tuple[Term, list[Term]]:
    def counters(dims: Dims) -> Term:
        return counter.filling(dims) + linear_index(dims, range(len(dims)), U64)

    if bits == 64:
        return hash_counters(key, counters(dims)), [counter + math.prod(dims)]
    # The two words of a block are neighbours along the first even axis, or else the longest.
    full = dims or (1,)
    axis = next((axis for axis, size in enumerate(full) if size % 2 == 0), full.index(max(full)))
    before, pairs, after = full[:axis], (full[axis] + 1) // 2, full[axis + 1 :]
    blocks = (*before, pairs, *after)
    words = stack(threefry(key, counters(blocks)), axis + 1).reshaped((*before, 2 * pairs, *after))
    return words.sliced(axis, 0, full[axis]).reshaped(dims), [counter + math.prod(blocks)]


def _philox(key: Term, words: tuple[Term, Term, Term, Term]) -> tuple[Term, Term, Term, Term]:
    a, b, c, d = words
    low, high = halves(key)
    for _ in range(10):
        a_low, a_high = halves(a.to(U64) * _PHILOX_MULTIPLIERS[0])
        c_low, c_high = halves(c.to(U64) * _PHILOX_MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ low.filling(a.dims), c_low, a_high ^ d ^ high.filling(a.dims), a_low
        low, high = low + _PHILOX_KEY_STEPS[0], high + _PHILOX_KEY_STEPS[1]
    return a, b, c, d


def advance(low: Term, high: Term, steps: Term) -> list[Term]:
    """A 128-bit scalar counter plus each of `steps`."""
    total = low.filling(steps.dims) + steps
    return [total, high.filling(steps.dims) + (total < steps).to(U64)]


def _philox_words(key: Term, low: Term, high: Term, dims: Dims, bits: int) -> tuple[Term, list[Term]]:
    size, per_block = math.prod(dims), 2 if bits == 64 else 4
    blocks = -(-size // per_block)
    lows, highs = advance(low, high, iota((blocks,), 0, U64))
    a, b, c, d = _philox(key, (*halves(lows), *halves(highs)))
    words = stack([whole(a, b), whole(c, d)] if bits == 64 else [a, b, c, d], 1)
    words = words.reshaped((blocks * per_block,)).sliced(0, 0, size).reshaped(dims)
    return words, advance(low, high, low.like(blocks))


def rng_bit_generator(node: Node) -> Node:
    (state,) = node.operands
    result = leaves(node.shape)[1]
    word_type = dtypes.BY_NAME.get(f"u{result.dtype.bits}")
    if word_type is None:
        raise HlowError(f"random bits cannot have type {result.dtype}")
    length = state.array.nbytes // 8
    packed = Term(state).reshaped((length, 2) if state.dtype.bits == 32 else (length,)).viewed_as(U64)
    key, *counter = (packed.at(0, index) for index in range(length))
    if node.attrs["algorithm"] == "three_fry":
        words, advanced = _threefry_words(key, counter[0], result.dims, word_type.bits)
    else:
        # A short state lends its key as the counter's upper half.
        high = counter[1] if length == 3 else key
        words, advanced = _philox_words(key, counter[0], high, result.dims, word_type.bits)
    following = stack([key, *advanced, *counter[len(advanced) :]][:length], 0)
    following = following.viewed_as(state.dtype).reshaped(state.dims)
    return build.tuple_([following.node, words.to(word_type).viewed_as(result.dtype).node])
