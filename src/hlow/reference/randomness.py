"""Random numbers. The counter-based generators (Salmon et al., 2011) give XLA's bits."""

from __future__ import annotations

import math

import numpy as np

from hlow.hlo import dtypes
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.reference.values import Array, convert, from_bits, reinterpret, widen

_WORD = 0xFFFFFFFF


def rng(generator: np.random.Generator, node: Node, a: Array, b: Array) -> Array:
    a, b = widen(a), widen(b)
    if node.attrs["distribution"] == "normal":
        return convert(a + b * generator.standard_normal(node.dims), node.dtype)
    if not node.dtype.is_float:
        width = (int(b) - int(a)) % 2**node.dtype.bits  # It wraps, so [0, -1) is nearly all of the type.
        offsets = generator.integers(0, max(width, 1), node.dims, np.uint64)
        return convert(np.asarray(offsets + a.astype(np.uint64)), node.dtype)
    drawn = convert(a + (b - a) * generator.random(node.dims), node.dtype)
    return np.where(widen(drawn) < b, drawn, convert(a, node.dtype))  # rounding may reach the open end


def rng_bit_generator(node: Node, state: Array) -> tuple[Array, Array]:
    """The state is a 64-bit key and then the counter. The default algorithm is Philox, as on XLA's CPU."""
    state_shape, output = leaves(node.shape)
    words = reinterpret(state, dtypes.U64).copy()
    generate = _three_fry_bits if node.attrs["algorithm"] == "three_fry" else _philox_bits
    bits = generate(words, output.dims, output.dtype.bits == 64)
    return reinterpret(words, state_shape.dtype).reshape(state.shape), from_bits(bits, output.dtype)


def _halves(x: Array) -> list[Array]:
    return [(x & _WORD).astype(np.uint32), (x >> 32).astype(np.uint32)]


def _three_fry(key: Array, counters: Array) -> Array:
    """Two 32-bit words for each counter, along a new last dimension."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low, high = _halves(counters)
    low, high = low + keys[0], high + keys[1]
    for block in range(1, 6):
        for distance in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            low = low + high
            high = low ^ (high << distance | high >> (32 - distance))
        low, high = low + keys[block % 3], high + keys[(block + 1) % 3] + block
    return np.stack([low, high], axis=-1)


def _three_fry_bits(state: Array, dims: tuple[int, ...], wide: bool) -> Array:
    """Advances the state. Narrow results pair up along the first even dimension, or else the longest."""

    def draw(count: int) -> Array:
        counters = state[1] + np.arange(count, dtype=np.uint64)
        state[1:2] += count
        return _three_fry(state[0], counters)

    if wide:
        return draw(math.prod(dims)).view(np.uint64).reshape(dims)
    sizes = list(dims or (1,))
    axis = next((d for d, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    before, pairs, after = math.prod(sizes[:axis]), -(-sizes[axis] // 2), math.prod(sizes[axis + 1 :])
    words = draw(before * pairs * after).reshape(before, pairs, after, 2).swapaxes(2, 3)
    return words.reshape(before, 2 * pairs, after)[:, : sizes[axis]].reshape(dims)


def _philox(key: Array, counter: list[Array]) -> Array:
    """Four 32-bit words for each 128-bit counter, along a new last dimension."""
    first, second = _halves(key)
    for _ in range(10):
        low0, high0 = _halves(counter[0].astype(np.uint64) * 0xD2511F53)
        low1, high1 = _halves(counter[2].astype(np.uint64) * 0xCD9E8D57)
        counter = [high1 ^ counter[1] ^ first, low1, high0 ^ counter[3] ^ second, low0]
        first, second = first + np.uint32(0x9E3779B9), second + np.uint32(0xBB67AE85)
    return np.stack(counter, axis=-1)


def _philox_bits(state: Array, dims: tuple[int, ...], wide: bool) -> Array:
    """Advances the state. In a state of two words, the key doubles as the counter's high word."""
    size = math.prod(dims)
    blocks = -(-size // (2 if wide else 4))
    low = state[1] + np.arange(blocks + 1, dtype=np.uint64)
    high = state[2 if len(state) > 2 else 0] + (low < state[1]).astype(np.uint64)
    words = _philox(state[0], _halves(low[:-1]) + _halves(high[:-1]))
    state[1], state[2:3] = low[-1], high[-1]
    return (words.view(np.uint64) if wide else words).reshape(-1)[:size].reshape(dims)
