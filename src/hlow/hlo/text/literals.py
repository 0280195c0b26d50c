"""Constants as HLO text, exact in both directions, signed zeros and NaN payloads included."""

from __future__ import annotations

import math
import re
from typing import Any

import ml_dtypes
import numpy as np

from hlow.errors import HlowError
from hlow.hlo.dtypes import DType
from hlow.hlo.shapes import ArrayShape

ELIDED = "{...}"
_MOST_EMPTY_ROWS = 1 << 20

# Only these have more than one NaN of each sign.
_WITH_PAYLOAD = ("f8e3m4", "f8e4m3", "f8e5m2", "bf16", "f16", "f32", "f64")
_NAN = re.compile(r"(-?)nan\(0x([0-9a-fA-F]{1,16})\)")
_ELEMENT = re.compile(r"-?nan\(\w*\)|[^\s{}(),]+")
_BOOLEANS = {"true": 1, "false": 0, "1": 1, "0": 0}


def show_literal(value: np.ndarray | None, shape: ArrayShape) -> str:
    if value is None:
        return ELIDED
    flat = np.ascontiguousarray(value).reshape(-1)
    if shape.dtype.is_complex:
        parts = _show_floats(flat.view(shape.dtype.real.numpy), shape.dtype.real)
        words = [f"({real}, {imag})" for real, imag in zip(parts[::2], parts[1::2])]
    elif shape.dtype.is_float:
        words = _show_floats(flat, shape.dtype)
    elif shape.dtype.is_integer:
        words = list(map(str, flat.tolist()))
    else:
        words = ["true" if item else "false" for item in flat.tolist()]
    return _nest(words, shape.dims)


def _nest(words: list[str], dims: tuple[int, ...]) -> str:
    if 0 in dims:
        dims = dims[: dims.index(0)]
        if math.prod(dims) > _MOST_EMPTY_ROWS:
            return ELIDED
        words = ["{}"] * math.prod(dims)
    for size in reversed(dims):
        words = ["{" + ", ".join(words[start : start + size]) + "}" for start in range(0, len(words), size)]
    return words[0]


def _show_floats(flat: np.ndarray, dtype: DType) -> list[str]:
    with np.errstate(invalid="ignore"):
        wide = flat.astype(np.float64)
        if dtype.bits == 32:
            # The fewest digits that name the f32, unless reading them through an f64 would round twice.
            short = flat.astype(str).astype(np.float64)
            in_range = abs(short) <= float(np.finfo(np.float32).max)
            wide = np.where(in_range & (short.astype(np.float32) == flat), short, wide)
    # XLA reads "-0" as the integer 0.
    words = [word if word == "-0.0" else word.removesuffix(".0") for word in map(repr, wide.tolist())]
    for index in np.flatnonzero(np.isnan(wide)):
        words[index] = _show_nan(int(flat.view(f"u{dtype.itemsize}")[index]), dtype)
    return words


def _show_nan(bits: int, dtype: DType) -> str:
    if dtype.name.endswith(("fnuz", "fnu")):
        return "nan"
    word = "-nan" if bits >> (dtype.bits - 1) else "nan"
    mantissa = ml_dtypes.finfo(dtype.numpy).nmant
    payload = bits & ((1 << mantissa) - 1)
    plain = dtype.name not in _WITH_PAYLOAD or payload == 1 << (mantissa - 1)
    return word if plain else f"{word}({payload:#x})"


def read_literal(text: str, shape: ArrayShape) -> np.ndarray | None:
    """The array that `text` spells, or None if its values were left out."""
    if "..." in text:
        return None if shape.size else np.zeros(shape.dims, shape.dtype.numpy)
    dtype = shape.dtype
    words = _ELEMENT.findall(text)
    expected = shape.size * (2 if dtype.is_complex else 1)
    if len(words) != expected:
        raise HlowError(f"a constant of {shape} needs {expected} numbers, not {len(words)}")
    if shape.dims and expected:
        _check_braces(text, shape)
    try:
        if dtype.is_float or dtype.is_complex:
            flat = _read_floats(words, dtype.real, "nan(" in text).view(dtype.numpy)
        else:
            flat = _read_integers(words, dtype)
    except (ValueError, KeyError, OverflowError) as error:
        raise HlowError(f"a constant holds something that is not a {dtype}: {str(error)[:80]}") from None
    return flat.reshape(shape.dims)


def _check_braces(text: str, shape: ArrayShape) -> None:
    """Each brace must stand where it would if we printed the array."""
    element = "(0,0)" if shape.dtype.is_complex else "0"
    skeleton = "".join(_ELEMENT.sub("0", text).split())
    for size in reversed(shape.dims):
        element = "{" + ",".join([element] * size) + "}"
    if skeleton.replace(",", "") != element.replace(",", ""):
        raise HlowError(f"the braces of a constant do not match its shape, {shape}")


def _read_integers(words: list[str], dtype: DType) -> np.ndarray:
    if not dtype.is_integer:
        return np.array([_BOOLEANS[word] for word in words], np.bool_)
    numbers = list(map(int, words))
    low, high = dtype.bounds
    # XLA's lexer has only signed 64-bit integers, so old dumps spell a large u64 as a negative number.
    if dtype.name == "u64":
        numbers = [number + 2**64 if -(2**63) <= number < 0 else number for number in numbers]
    for number in (min(numbers, default=0), max(numbers, default=0)):
        if not low <= number <= high:
            raise ValueError(f"{number} is out of range")
    return np.array(numbers, dtype.numpy)


def _read_floats(words: list[str], dtype: DType, has_payloads: bool) -> np.ndarray:
    payloads: dict[int, Any] = {}
    if has_payloads:
        payloads = {index: match for index, word in enumerate(words) if (match := _NAN.fullmatch(word))}
        words = ["nan" if index in payloads else word for index, word in enumerate(words)]
    wide = np.array(list(map(float, words)))
    with np.errstate(all="ignore"):
        flat = wide.astype(dtype.numpy)
        overflowed = np.flatnonzero(np.isfinite(wide) & ~np.isfinite(flat))
    if overflowed.size:
        raise ValueError(f"{words[overflowed[0]]} is out of range")
    for index, match in payloads.items():
        mantissa, payload = ml_dtypes.finfo(dtype.numpy).nmant, int(match[2], 16)
        if dtype.name not in _WITH_PAYLOAD or not 0 < payload < 1 << mantissa:
            raise ValueError(match[0])
        exponent = (1 << (dtype.bits - 1)) - (1 << mantissa)
        flat.view(f"u{dtype.itemsize}")[index] = bool(match[1]) << (dtype.bits - 1) | exponent | payload
    return flat
