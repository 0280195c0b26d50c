"""Writes a call's attributes and the descriptions of its arrays in the form that handlers read."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.codegen.call_site import CallSite
from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.shapes import ArrayShape, ceil_div, row_major_strides
from hlow.hlo.sub_byte import is_sub_byte
from hlow.hlo.text.notation import to_bytes
from hlow.kernel.structs import Struct
from hlow.runtime.ffi import abi
from hlow.runtime.ffi.abi import AttributeKind
from hlow.runtime.ffi.records import Passage


class Memory:
    """Owns all that it gives the addresses of."""

    def __init__(self) -> None:
        self._blocks: list[Any] = []

    def data(self, content: bytes) -> int:
        """With a zero byte after it."""
        self._blocks.append(block := (ctypes.c_int64 * (len(content) // 8 + 1))())
        ctypes.memmove(block, content, len(content))
        return ctypes.addressof(block)

    def words(self, words: Iterable[int]) -> int:
        return self.data(np.array(list(words), np.int64).tobytes())

    def enums(self, numbers: Sequence[int]) -> int:
        return self.data(np.array(numbers, np.int32).tobytes())

    def record(self, kind: type[Struct], **fields: Any) -> int:
        return self.words(words(kind, **fields))


def words(kind: type[Struct], **fields: Any) -> list[int]:
    """As `Struct.words`, but it fills in a record's own size, and takes a list for a record inside it."""
    size: dict[str, Any] = {"struct_size": kind.SIZE} if "struct_size" in kind.FIELDS else {}
    given: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    return kind.words(**size | given)


def _type_number(dtype: DType) -> int:
    if dtype.name not in abi.DATA_TYPES:
        raise HlowError(f"XLA's FFI has no type {dtype}")
    return abi.DATA_TYPES[dtype.name]


def _string(memory: Memory, text: str) -> int:
    content = to_bytes(text)
    return memory.record(abi.ByteSpan, ptr=memory.data(content), len=len(content))


def _attribute(memory: Memory, name: str, value: Any) -> tuple[AttributeKind, int]:
    if isinstance(value, dict):
        return AttributeKind.DICTIONARY, memory.words(dictionary(memory, value))
    if isinstance(value, str):
        return AttributeKind.STRING, _string(memory, value)
    if not isinstance(value, int | float | np.generic | np.ndarray):
        raise HlowError(f"XLA's FFI has no form for the attribute {name!r}; make it a NumPy array")
    array = np.asarray(value)
    dtype, data = _type_number(dtypes.from_numpy(array.dtype)), memory.data(array.tobytes())
    if isinstance(value, np.ndarray):
        return AttributeKind.ARRAY, memory.record(abi.Array, dtype=dtype, size=array.size, data=data)
    return AttributeKind.SCALAR, memory.record(abi.Scalar, dtype=dtype, value=data)


def dictionary(memory: Memory, attributes: Mapping[str, Any]) -> list[int]:
    """An `abi.Attrs`."""
    names = sorted(attributes, key=to_bytes)
    values = [_attribute(memory, name, attributes[name]) for name in names]
    return words(
        abi.Attrs,
        size=len(names),
        types=memory.enums([kind for kind, _ in values]),
        names=memory.words([_string(memory, name) for name in names]),
        attrs=memory.words(address for _, address in values),
    )


def buffer_list(memory: Memory, addresses: Sequence[int]) -> list[int]:
    """An `abi.Args`."""
    types = memory.enums([abi.BUFFER] * len(addresses))
    return words(abi.Args, size=len(addresses), types=types, args=memory.words(addresses))


def _passage(
    memory: Memory, shape: ArrayShape, layout: Sequence[int], holder: int, is_read: bool
) -> list[int]:
    strides, is_packed = row_major_strides(shape.dims), is_sub_byte(shape.dtype)
    order = [axis for axis in layout if shape.dims[axis] != 1]  # The others may lie anywhere.
    (length, stride), *row_axes = [(shape.dims[axis], strides[axis]) for axis in order] or [(1, 1)]
    bits = shape.dtype.bits if is_packed else 8 * shape.dtype.itemsize
    return words(
        Passage,
        struct_size=abi.Buffer.SIZE,
        dtype=_type_number(shape.dtype),
        rank=shape.rank,
        dims=memory.words(shape.dims),
        holder=holder,
        is_read=is_read,
        is_rearranged=is_packed or order != sorted(order, reverse=True),
        nbytes=0 if shape.dtype is dtypes.TOKEN else ceil_div(shape.size * bits, 8),
        bits=bits,
        rows=math.prod(size for size, _ in row_axes),
        length=length,
        stride=stride,
        row_axes=memory.words(word for axis in row_axes for word in axis),
        row_rank=len(row_axes),
    )


def passages(memory: Memory, site: CallSite) -> int:
    """A `Passage` for each array. An aliased operand is given its result's memory, which holds its value."""
    shapes, first_result = site.operand_arrays + site.result_arrays, len(site.operand_arrays)
    holders = {operand: first_result + result for result, operand in site.aliases}
    for operand, result in holders.items():
        if site.layouts[operand] != site.layouts[result]:
            raise HlowError(f"operand {operand} and the result that aliases it have different layouts")
    read = {*range(first_result), *(first_result + result for result, _ in site.aliases)}
    records = [
        _passage(memory, shape, layout, holders.get(n, n), n in read)
        for n, (shape, layout) in enumerate(zip(shapes, site.layouts))
    ]
    return memory.words(word for record in records for word in record)
