"""Ways in which people store weights. Each gives random stored arrays, and the function that decodes them.

A function takes `numpy` or `jax.numpy` first, and gives a matrix of [outputs, inputs].
"""

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16
FORMATS = {}


def stored_as(function):
    FORMATS[function.__name__] = function
    return function


def _codes(rng, dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(info.min, info.max, shape, endpoint=True).astype(dtype)


def _scales(rng, *shape, dtype=np.float16):
    return rng.uniform(0.01, 0.05, shape).astype(dtype)


def _wide(x):
    return x.astype(np.float32)


def _in_groups(values, scales):
    """Values of any shape, whose first axis is the outputs."""
    grouped = _wide(values.reshape(len(values), scales.shape[1], -1))
    return (grouped * _wide(scales)).reshape(len(values), -1)


@stored_as
def bf16(rng, n, k):
    return (rng.standard_normal((n, k)).astype(BF16),), lambda xp, w: _wide(w)


@stored_as
def f8_by_tensor(rng, n, k):
    codes = rng.standard_normal((n, k)).astype(ml_dtypes.float8_e4m3fn)
    return (codes, np.float32(0.03)), lambda xp, q, s: _wide(q) * s


@stored_as
def s8_by_channel(rng, n, k):
    return (_codes(rng, np.int8, n, k), _scales(rng, n, 1)), lambda xp, q, s: _wide(q) * _wide(s)


@stored_as
def u8_with_zero_points(rng, n, k):
    arrays = _codes(rng, np.uint8, n, k), _codes(rng, np.uint8, n, 1), _scales(rng, n, 1)
    return arrays, lambda xp, q, z, s: _wide(q.astype(np.int32) - z.astype(np.int32)) * _wide(s)


@stored_as
def s8_in_groups(rng, n, k):
    return (_codes(rng, np.int8, n, k), _scales(rng, n, k // 32, 1)), lambda xp, q, s: _in_groups(q, s)


@stored_as
def s4_in_groups(rng, n, k):
    arrays = _codes(rng, ml_dtypes.int4, n, k), _scales(rng, n, k // 64, 1)
    return arrays, lambda xp, q, s: _in_groups(q, s)


@stored_as
def nibbles_in_halves(rng, n, k):
    """As GGUF's Q4_0."""

    def decode(xp, q, s):
        return _in_groups(xp.concatenate([q & 15, q >> 4], -1).astype(np.int8) - 8, s)

    return (_codes(rng, np.uint8, n, k // 32, 16), _scales(rng, n, k // 32, 1)), decode


@stored_as
def nibbles_side_by_side_with_offsets(rng, n, k):
    def decode(xp, q, s, low):
        codes = xp.stack([q % 16, q // 16], -1).reshape(n, -1, 128)
        return (_wide(codes) * _wide(s) + _wide(low)).reshape(n, k)

    return (_codes(rng, np.uint8, n, k // 2), *(_scales(rng, n, k // 128, 1) for _ in "sl")), decode


@stored_as
def signed_nibbles_rounded_to_bf16(rng, n, k):
    def decode(xp, q, s):
        codes = xp.stack([q << 4 >> 4, q >> 4], -1).reshape(n, -1, 32)
        return _wide(codes.astype(BF16) * s).reshape(n, k)

    return (_codes(rng, np.int8, n, k // 2), _scales(rng, n, k // 32, 1, dtype=BF16)), decode


def _fields(xp, words, bits):
    shifts = xp.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    return words[..., None] >> shifts & (1 << bits) - 1


@stored_as
def nibbles_in_words(rng, n, k):
    arrays = _codes(rng, np.int32, n, k // 8), _scales(rng, n, k // 128, 1)
    return arrays, lambda xp, q, s: _in_groups(_fields(xp, q, 4) - 8, s)


@stored_as
def nibbles_in_words_of_small_groups(rng, n, k):
    arrays = _codes(rng, np.uint32, n, k // 8), _scales(rng, n, k // 32, 1)
    return arrays, lambda xp, q, s: _in_groups(_fields(xp, q, 4), s)


@stored_as
def two_bits(rng, n, k):
    arrays = _codes(rng, np.uint8, n, k // 4), _scales(rng, n, k // 64, 1)
    return arrays, lambda xp, q, s: _in_groups(_wide(_fields(xp, q, 2)) - 1.5, s)


@stored_as
def five_bits(rng, n, k):
    """The fifth bits lie in an array of their own."""

    def decode(xp, low, high, s):
        nibbles = xp.concatenate([low & 15, low >> 4], -1)
        fifths = xp.concatenate([high & 1, high >> 1 & 1], -1)
        return _in_groups((nibbles | fifths << 4).astype(np.int8) - 16, s)

    return (*(_codes(rng, np.uint8, n, k // 32, 16) for _ in "lh"), _scales(rng, n, k // 32, 1)), decode


@stored_as
def nibbles_through_a_table(rng, n, k):
    """As NF4."""
    table = np.sort(rng.standard_normal(16, np.float32))
    arrays = _codes(rng, np.uint8, n, k // 2), table, _scales(rng, n, k // 64, 1, dtype=np.float32)
    return arrays, lambda xp, q, table, s: _in_groups(table[xp.stack([q >> 4, q & 15], -1)], s)


@stored_as
def microscaled_floats(rng, n, k):
    codes = (2 * rng.standard_normal((n, k))).astype(ml_dtypes.float4_e2m1fn)
    scales = _scales(rng, n, k // 32, 1, dtype=ml_dtypes.float8_e8m0fnu)
    return (codes, scales), lambda xp, q, s: _in_groups(q, s)


@stored_as
def s8_inputs_first(rng, n, k):
    return (_codes(rng, np.int8, k, n), _scales(rng, n)), lambda xp, q, s: (_wide(q) * _wide(s)).T


@stored_as
def words_inputs_first(rng, n, k):
    """As GPTQ."""

    def decode(xp, q, z, s):
        codes = _fields(xp, q, 4).transpose(0, 2, 1).reshape(-1, 128, n)
        return (_wide(codes - z.astype(np.int32)) * _wide(s)).reshape(k, n).T

    zeros = rng.integers(0, 16, (k // 128, 1, n), np.uint8)
    return (_codes(rng, np.int32, k // 8, n), zeros, _scales(rng, k // 128, 1, n)), decode


@stored_as
def nibbles_across_outputs(rng, n, k):
    """As AWQ, and torch's packed int4: a byte holds the codes of two outputs."""

    def decode(xp, q, s):
        codes = xp.concatenate([q & 15, q >> 4], -1)[:, :n].reshape(-1, 64, n)
        return ((_wide(codes) - 8) * _wide(s)).reshape(k, n).T

    return (_codes(rng, np.uint8, k, -(-n // 2)), _scales(rng, k // 64, 1, n)), decode
