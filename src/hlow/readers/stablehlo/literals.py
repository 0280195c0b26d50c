"""The values of `dense<...>` and `dense_resource<...>` attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hlow.hlo.dtypes import DType
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.shapes import ArrayShape

_SEPARATORS = str.maketrans("[](),", "     ")
_NOT_BRACKETS = re.compile(r"[^][]+")
_RESOURCE_HEADER_BYTES = 4  # the blob's alignment
_ELIDED = ("__elided__", "...")


class Dense(NamedTuple):
    """A literal as written. It is decoded on demand, because resources come at the end of the file."""

    shape: ArrayShape
    body: str
    resources: Mapping[str, str] | None = None  # where given, `body` is a key to it

    def decode(self) -> np.ndarray | None:
        """The value, a scalar if one element stands for all, or None if the text leaves it out."""
        shape, body = self.shape, self.body.strip()
        if self.resources is not None:
            blob = self.resources.get(body.strip('"'))
            return None if blob is None else _from_bytes(_unhex(blob)[_RESOURCE_HEADER_BYTES:], shape)
        if body in _ELIDED:
            return None
        if body.startswith('"'):
            return _from_bytes(_unhex(body), shape)
        values = _from_words(body.translate(_SEPARATORS).split(), shape.dtype)
        if values.size == 1 and not body.startswith("["):
            return values.reshape(())
        if values.size != shape.size:
            raise ShapeError(f"the literal has {values.size} elements, but its type is {shape}")
        if shape.size and not _nests_like(body, shape.dims):
            raise ShapeError(f"the literal's brackets do not fit {shape}")
        return values.reshape(shape.dims)


def _nests_like(body: str, dims: tuple[int, ...]) -> bool:
    brackets = ""
    for size in reversed(dims):
        brackets = f"[{brackets * size}]"
    return _NOT_BRACKETS.sub("", body) == brackets


def _unhex(quoted: str) -> np.ndarray:
    require(quoted.startswith('"0x') and quoted.endswith('"'), 'a string literal must look like "0x..."')
    try:
        return np.frombuffer(bytes.fromhex(quoted[3:-1]), np.uint8)
    except ValueError:
        raise ShapeError("the literal is not valid hexadecimal") from None


def _from_bytes(data: np.ndarray, shape: ArrayShape) -> np.ndarray:
    dtype = shape.dtype
    if dtype.kind == "pred":
        # MLIR has stored booleans both eight to a byte and one to a byte.
        if data.size != shape.size and data.size == (shape.size + 7) // 8:
            data = np.unpackbits(data, count=shape.size, bitorder="little")
        data = np.minimum(data, 1)
    elif dtype.bits < 8:
        data = data & ((1 << dtype.bits) - 1)
    require(data.size in (shape.nbytes, dtype.itemsize), f"{data.size} bytes do not make a {shape}")
    values = np.require(data.view(dtype.numpy), requirements="A")
    return values.reshape(shape.dims if data.size == shape.nbytes else ())


def _from_words(words: list[str], dtype: DType) -> np.ndarray:
    if dtype.is_complex:
        require(len(words) % 2 == 0, "a complex element needs two parts")
        return _from_words(words, dtype.real).view(dtype.numpy)
    try:
        return _floats(words, dtype) if dtype.is_float else _integers(words, dtype)
    except ValueError:
        raise ShapeError(f"the literal holds something that is not a valid {dtype}") from None


def _integers(words: list[str], dtype: DType) -> np.ndarray:
    """The integers, or the bit patterns of floats."""
    if dtype.kind == "pred":
        words = [{"true": "1", "false": "0"}.get(word, word) for word in words]
    numbers = [int(word, 16 if "x" in word else 10) for word in words]
    # MLIR's integers have no sign of their own: 255 is a way to write the i8 -1.
    lowest, mask = 0 if dtype.kind == "unsigned" else -(1 << dtype.bits - 1), (1 << dtype.bits) - 1
    if numbers and not lowest <= min(numbers) <= max(numbers) <= mask:
        raise ShapeError(f"the literal holds a number out of range for {dtype}")
    return np.array([number & mask for number in numbers], f"u{dtype.itemsize}").view(dtype.numpy)


def _floats(words: list[str], dtype: DType) -> np.ndarray:
    patterns = [index for index, word in enumerate(words) if word.startswith("0x")]
    if len(patterns) == len(words):
        return _integers(words, dtype)
    decimals = [0.0 if word.startswith("0x") else float(word) for word in words]
    with np.errstate(all="ignore"):
        values = np.array(decimals, np.float64).astype(dtype.numpy)
    if patterns:
        values[patterns] = _integers([words[index] for index in patterns], dtype)
    return values
