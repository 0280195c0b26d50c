"""Shapes, literals and attribute values, from messages and into them."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.hlo import attributes, dtypes
from hlow.hlo.attributes import ConvDims, Padding, WindowDim
from hlow.hlo.ir import Alias
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.text import notation
from hlow.hlo.text.syntax import Spelling
from hlow.hlo.verifier import check_shape
from hlow.readers.assembly import ELEMENT_TYPES
from hlow.readers.bounded import markers
from hlow.readers.normalise import Bounded
from hlow.readers.proto import groups, schema

_DTYPES = {number: ELEMENT_TYPES[name] for name, (number, _) in schema.ELEMENT_TYPES.items()}
_DTYPES[schema.OPAQUE] = ELEMENT_TYPES["opaque"]

# Where 0 is "unset" and stands for the same as 1, the higher number is written.
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "is_associative": {0: False, 1: True, 2: False},  # unspecified, true and false
    "fft_type": dict(enumerate(attributes.FFT_KINDS)),
    "distribution": dict(enumerate(attributes.DISTRIBUTIONS, 1)),
    "algorithm": dict(enumerate(attributes.ALGORITHMS)),
    "transpose_a": {0: attributes.TRANSPOSES[0]} | dict(enumerate(attributes.TRANSPOSES, 1)),
    "api_version": dict(enumerate(attributes.API_VERSIONS)),
}
_ROWS: dict[notation.Notation, Any] = {
    notation.PADDING: Padding,
    notation.WINDOW: WindowDim,
    notation.ALIASES: Alias,
}


def read_shape(message: Any) -> Shape:
    if message.element_type == schema.BUFFER and len(message.tuple_shapes) == 1:
        return read_shape(message.tuple_shapes[0])
    if message.element_type == schema.TUPLE:
        return TupleShape(tuple(map(read_shape, message.tuple_shapes)))
    if message.element_type not in _DTYPES:
        raise HlowError(f"element type number {message.element_type} is not supported")
    dims, layout = tuple(message.dimensions), tuple(message.layout.minor_to_major)
    if schema.UNBOUNDED in dims:
        dims = tuple(markers.UNBOUNDED if size == schema.UNBOUNDED else size for size in dims)
    tiles = tuple(tuple(tile.dimensions) for tile in message.layout.tiles)
    shape = ArrayShape(_DTYPES[message.element_type], dims, layout or None, tiles)
    check_shape(shape)
    if layout and sorted(layout) != list(range(len(dims))):
        raise HlowError(f"the layout {list(layout)} is not an order of the dimensions of {shape}")
    return shape


def read_bounded(message: Any) -> Bounded | None:
    """None for a static shape."""
    if not (
        message.tuple_shapes or any(message.is_dynamic_dimension) or schema.UNBOUNDED in message.dimensions
    ):
        return None

    def arrays(shape: Any) -> list[Any]:
        is_nested = shape.element_type in (schema.TUPLE, schema.BUFFER)
        return [array for part in shape.tuple_shapes for array in arrays(part)] if is_nested else [shape]

    varying = [
        (number, axis, size)
        for number, array in enumerate(arrays(message))
        for axis, size in enumerate(array.dimensions)
        if size == schema.UNBOUNDED or any(array.is_dynamic_dimension[axis : axis + 1])
    ]
    return frozenset((n, axis) for n, axis, size in varying if size != schema.UNBOUNDED) if varying else None


def write_shape(message: Any, shape: Shape) -> None:
    if isinstance(shape, TupleShape):
        message.element_type = schema.TUPLE
        for element in shape.elements:
            write_shape(message.tuple_shapes.add(), element)
        return
    message.element_type = schema.ELEMENT_TYPES[shape.dtype.name][0]
    message.dimensions.extend(shape.dims)
    if shape.dtype is not dtypes.TOKEN:
        message.layout.SetInParent()
        message.layout.minor_to_major.extend(shape.minor_to_major)
        for tile in shape.tiles:
            message.layout.tiles.add().dimensions.extend(tile)


def read_literal(message: Any, expected: Shape) -> Any:
    """An array, None where it was left out, or a tuple of values. Elements follow the literal's layout."""
    shape = read_shape(message.shape)
    if shape != expected:
        raise HlowError(f"a constant of {expected} holds a value of {shape}")
    if isinstance(shape, TupleShape):
        if len(message.tuple_literals) != len(shape.elements):
            raise HlowError(f"a constant of {shape} holds {len(message.tuple_literals)} values")
        return tuple(map(read_literal, message.tuple_literals, shape.elements))
    dtype = shape.dtype
    if dtype is dtypes.TOKEN:
        return np.zeros((), dtype.numpy)
    data = getattr(message, f"{dtype.name}s")
    if dtype.name in schema.VARINTS:
        data = np.fromiter(data, dtype.numpy, len(data)).tobytes()
    if shape.size and not data:
        return None
    if len(data) != shape.nbytes:
        raise HlowError(f"a constant of {shape} holds {len(data)} bytes, not {shape.nbytes}")
    raw: np.ndarray = np.frombuffer(data, np.uint8)
    if dtype.bits < 8:
        raw = raw != 0 if dtype is dtypes.PRED else raw & ((1 << dtype.bits) - 1)
    major_first = shape.minor_to_major[::-1]
    stored = raw.view(dtype.numpy).reshape([shape.dims[axis] for axis in major_first])
    return stored.transpose(np.argsort(major_first)).copy()


def write_literal(message: Any, value: np.ndarray, shape: ArrayShape) -> None:
    write_shape(message.shape, shape)
    stored = value.transpose(shape.minor_to_major[::-1])
    if shape.dtype.name in schema.VARINTS:
        getattr(message, f"{shape.dtype.name}s").extend(stored.ravel().tolist())
    else:
        setattr(message, f"{shape.dtype.name}s", stored.tobytes())


def read_row(message: Any) -> list[Any]:
    """A message's fields, in the order of the schema."""
    values = [getattr(message, field.name) for field in message.DESCRIPTOR.fields]
    return [value if isinstance(value, int) else tuple(value) for value in values]


def write_row(message: Any, values: Iterable[Any]) -> None:
    for field, value in zip(message.DESCRIPTOR.fields, values):
        _assign(message, field.name, value)


def _assign(message: Any, name: str, value: Any) -> None:
    if isinstance(value, tuple | list):
        getattr(message, name).extend(value)
    else:
        setattr(message, name, value)


def read_field(instruction: Any, field: Spelling) -> Any:
    """An attribute's value, with ids in place of computations."""
    try:
        value, spelling = attrgetter(field.proto)(instruction), field.notation
    except AttributeError:
        raise HlowError(f"{instruction.opcode} is an op of hlow's own, which no proto can hold") from None
    if field.key in _ENUMERATIONS:
        if value not in _ENUMERATIONS[field.key]:
            raise HlowError(f"{field.key} has the unknown value {value}")
        return _ENUMERATIONS[field.key][value]
    if spelling in _ROWS:
        return tuple(_ROWS[spelling](*read_row(row)) for row in value)
    if spelling is notation.GROUPS:
        return groups.read_groups(instruction, field.key)
    if spelling is notation.SLICE:
        return tuple(zip(*map(read_row, value))) or ((), (), ())
    if spelling is notation.PRECISION:
        return attributes.precision_of(map(dict(enumerate(attributes.PRECISIONS)).get, value))
    if spelling is notation.LABELS:
        return ConvDims(*read_row(value))
    if spelling in (notation.INTS, notation.CALLEES):
        return tuple(value)
    if field.proto == "dimensions":
        if len(value) != 1:
            raise HlowError(f"{instruction.opcode} needs one dimension, not {list(value)}")
        return value[0]
    if isinstance(value, bytes):
        return notation.from_bytes(value)
    if isinstance(value, str) and spelling is not notation.STRING:
        try:
            return spelling.read(value) if value else field.absent
        except ValueError as error:
            raise HlowError(f"cannot read {field.key}={value[:100]}: {error}") from None
    return (value or 1) if field.key.endswith("group_count") else value  # 0 is unset


def write_field(instruction: Any, field: Spelling, value: Any) -> None:
    *path, name = field.proto.split(".")
    message, spelling = instruction, field.notation
    for step in path:
        message = getattr(message, step)
        message.SetInParent()
    target = getattr(message, name)
    if field.key in _ENUMERATIONS:
        setattr(message, name, max(n for n, word in _ENUMERATIONS[field.key].items() if word == value))
    elif spelling in _ROWS or spelling is notation.SLICE:
        for row in zip(*value) if spelling is notation.SLICE else value:
            write_row(target.add(), row)
    elif spelling is notation.GROUPS:
        groups.write_groups(instruction, field.key, value)
    elif spelling is notation.PRECISION:
        target.extend(map(attributes.PRECISIONS.index, value))
    elif spelling is notation.LABELS:
        write_row(target, value)
    elif isinstance(target, bytes):
        setattr(message, name, notation.to_bytes(value))
    elif isinstance(target, str):
        if value != field.absent:
            setattr(message, name, valid_text(value) if spelling is notation.STRING else spelling.show(value))
    elif isinstance(target, int | float) or isinstance(value, tuple | list):
        _assign(message, name, value)
    else:
        target.append(value)


def valid_text(text: str) -> str:
    """A proto's strings must be UTF-8."""
    return text.encode(errors="replace").decode()
