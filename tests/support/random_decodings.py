"""Random ways to store a matrix as codes, and random products with it. Any order of their sums is exact."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _random(rng, dtype, shape):
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(info.min, info.max, shape, endpoint=True).astype(dtype)


def _codes(rng, lead, count):
    """The stored array, and what makes it [*lead, count] small numbers."""
    fields = [
        (bits, per) for bits, per in ((4, 2), (2, 4), (1, 8), (4, 4), (4, 8), (3, 5)) if count % per == 0
    ]
    if not fields or rng.random() < 0.3:
        dtype = _pick(rng, np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2)
        return _random(rng, dtype, (*lead, count)), lambda xp, q: q.astype(np.int32) % 16
    bits, per = _pick(rng, *fields)
    dtype = np.dtype(f"{_pick(rng, 'i', 'u')}{math.ceil(bits * per / 8)}")
    run = _pick(rng, *(n for n in (1, 1, 8, 16, 24, 32, count // per) if count // per % n == 0))
    shifts, spelling = np.arange(per, dtype=dtype)[:: _pick(rng, 1, -1)] * dtype.type(bits), rng.integers(3)

    def unpack(xp, q):
        lead, runs = q.shape[:-1], q.reshape(*q.shape[:-1], count // per // run, run)
        if spelling == 0:
            return (runs[..., None, :] >> shifts[:, None] & (1 << bits) - 1).reshape(*lead, count)
        parts = [runs >> int(shift) & (1 << bits) - 1 for shift in shifts]
        return (xp.stack(parts, -2) if spelling == 1 else xp.concatenate(parts, -1)).reshape(*lead, count)

    return _random(rng, dtype, (*lead, count // per)), unpack


class Stored(NamedTuple):
    arrays: tuple
    decode: object  # takes `numpy` or `jax.numpy`, then the arrays


def random_matrix(rng, lead, height, width, dtype):
    """Its codes are packed along its rows, and its groups run along either axis."""
    codes, unpack = _codes(rng, (*lead, height), width)
    is_float, kind, down = np.dtype(dtype).kind != "i", rng.integers(4), rng.random() < 0.3
    length = height if down else width
    group = _pick(rng, length, *(n for n in (3, 8, 16, 20, 24, 32, 48, 64, 96, 128) if length % n == 0))
    grouped = (height // group, group, width) if down else (height, width // group, group)
    per_group = (*lead, *(1 if axis == 2 - down else size for axis, size in enumerate(grouped)))
    scales = rng.choice([1, 2, -1], per_group).astype(
        _pick(rng, np.float16, BF16, dtype) if is_float else dtype
    )
    extra = rng.integers(-7, 8, _pick(rng, 16, 16, 20) if kind == 0 else per_group).astype(dtype)

    def decode(xp, codes, scales, extra):
        values = unpack(xp, codes).reshape(*codes.shape[:-2], *grouped)
        values = extra[values] if kind == 0 else values.astype(dtype)
        values = (values - extra if kind == 1 else values) * scales.astype(dtype)
        return (values + extra if kind == 2 else values).reshape(*codes.shape[:-2], height, width)

    if kind == 0 and lead:
        return Stored((codes, scales), lambda xp, *arrays: decode(xp, *arrays, xp.asarray(extra)))
    return Stored((codes, scales, extra), decode)


class Product(NamedTuple):
    function: object  # takes `numpy` or `jax.numpy`, then the activations, then the stored arrays
    x: np.ndarray  # Its first axis may have any size.
    stored: tuple


def random_product(rng):
    dtype, total = _pick(
        rng, *[(np.float32,) * 2] * 5, (BF16, np.float32), (BF16, np.float32), (np.float64,) * 2,
        (np.int8, np.int32), (np.int32,) * 2, (np.float16, np.float32),
    )  # fmt: skip
    use = _pick(rng, "plain", "plain", "plain", "left", "heads", "experts", "twins", "part", "both", "padded")
    width = int(_pick(rng, 8, 16, 20, 24, 32, 32, 48, 64, 96, 128, 128, 1) * rng.integers(1, 24))
    width *= _pick(rng, 1, 1, 1, 1, 9)
    height = max(int(rng.integers(20_000, 200_000)) // width, 1)
    height = -(-height // (grain := _pick(rng, 1, 1, 8, 32))) * grain
    lead = (int(rng.integers(2, 4)),) if use in ("heads", "experts", "twins") else ()
    stored, decode = random_matrix(rng, lead, height, width, dtype)
    is_turned, rows = rng.random() < 0.35, _pick(rng, 1, 1, 1, 2, 3, 4, 5, 6, 7, 13, 37)
    depth, cut = height if is_turned else width, int(rng.integers(0, 9))
    ending, picks = rng.integers(4), rng.integers(0, 2, 2)

    def function(xp, x, *stored):
        def product(spec, *factors):
            return xp.einsum(spec, *(each.astype(total) for each in factors))

        if use == "experts":
            chosen = (x[0, :2] > 0).astype(np.int32) + picks * (lead[0] - 2)
            stored = [xp.asarray(each)[chosen] for each in stored]
        w, own = decode(xp, *stored), "kn" if is_turned else "nk"
        if use == "part":
            w, x = (w[cut % depth :] if is_turned else w[:, cut % depth :]), x[:, cut % depth :]
        if use == "padded":
            w = xp.pad(w, [(0, 0), (cut, 3)] if is_turned else [(cut, 3), (0, 0)])
        if use == "twins":
            first, second = (decode(xp, *(each[n] for each in stored)) for n in range(2))
            return xp.maximum(product(f"mk,{own}->mn", x, first), product(f"mk,{own}->mn", x, second))
        if use == "both":
            return product(f"mn,{own}->mk", product(f"mk,{own}->mn", x, w) % 2, w)
        if use == "left":
            y = product(f"{own},mk->nm", w, x)
        elif use == "heads":
            y = product(f"emk,e{own}->emn", xp.stack([x, -x, x + 1][: lead[0]]), w)
        elif use == "experts":
            y = product(f"mk,e{own}->{'men' if cut % 2 else 'mn'}", x, w)
        else:
            y = product(f"mk,{own}->mn", x, w)
        return y.max(-1) if ending == 0 else xp.maximum(y, 0) if ending == 1 else y

    return Product(function, rng.integers(-3, 4, (rows, depth)).astype(dtype), stored)
