"""The element type `!quant.uniform<...>`, in which the code q stands for (q - zero point) * scale."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.sizes import Size

QUANTISED_TYPE = re.compile(r"!quant\.\w+\s*<(?:[^<>]++|<[^<>]*+>)*+>")

_INTEGER = r"[-+]?[0-9]{1,20}"
_UNIFORM = re.compile(  # It is matched without white space.
    rf"!quant\.uniform<(?P<storage>\w+)(?:<(?P<low>{_INTEGER}):(?P<high>{_INTEGER})>)?:(?P<expressed>\w+)"
    rf"(?::(?P<axis>{_INTEGER})|:\{{(?P<blocks>[^{{}}]*)\}})?,(?P<entries>.*)>"
)
_STORAGE = re.compile(r"(i|si|u|ui)([0-9]{1,2})")
_BLOCK = re.compile(rf"({_INTEGER}):({_INTEGER})")
_DECIMAL = r"[-+]?(?:[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|inf|nan)"
_ENTRY = re.compile(rf"(0x[0-9A-Fa-f]{{1,16}}|{_DECIMAL})(?::({_INTEGER}))?")
_ENTRY_TEXT = re.compile(r"[^{},]+")
_WIDTHS = (2, 4, 8, 16, 32)


@dataclass(frozen=True, eq=False)
class Quantisation:
    """`scales` and `zero_points` have the tensor's rank, and an entry for each block of it.

    So a whole tensor, a slice along one axis and a sub-channel block differ only in the tables' shape.
    """

    storage: DType  # the narrowest that has `bits`
    bits: int
    low: int
    high: int
    expressed: DType
    scales: np.ndarray
    zero_points: np.ndarray

    @property
    def is_per_tensor(self) -> bool:
        return self.scales.size == 1

    def has_types_of(self, other: Quantisation) -> bool:
        mine, theirs = ((q.storage, q.bits, q.low, q.high, q.expressed) for q in (self, other))
        return mine == theirs

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quantisation) or not self.has_types_of(other):
            return False
        return (
            (self.is_per_tensor or self.scales.shape == other.scales.shape)
            and np.array_equal(self.scales.ravel(), other.scales.ravel())
            and np.array_equal(self.zero_points.ravel(), other.zero_points.ravel())
        )

    @property
    def survives_round_trip(self) -> bool:
        """Whether quantising gives every dequantised code back. Then codes also order as their values do."""
        limits, scales = ml_dtypes.finfo(self.expressed.numpy), self.scales.astype(np.float64)
        # Three roundings, of numbers under 2**bits, must together stay well below one half.
        is_precise = self.bits + 4 <= limits.nmant
        is_normal = (scales >= float(limits.smallest_normal)) & (scales <= float(limits.max) / 2**self.bits)
        return is_precise and bool(is_normal.all()) and (self.low, self.high) == self.storage.bounds


@dataclass(unsafe_hash=True, slots=True)
class QuantisedShape(ArrayShape):
    """A type as parsed, whose `dtype` is the storage's. No node has one."""

    quantisation: Quantisation = field(kw_only=True, compare=False)


def quantisation_of(shape: Shape) -> Quantisation | None:
    return shape.quantisation if isinstance(shape, QuantisedShape) else None


def as_stored(shape: Shape) -> Shape:
    if isinstance(shape, TupleShape):
        return TupleShape(tuple(map(as_stored, shape.elements)))
    return ArrayShape(shape.dtype, shape.dims)


def as_expressed(shape: Shape) -> Shape:
    return (
        ArrayShape(shape.quantisation.expressed, shape.dims) if isinstance(shape, QuantisedShape) else shape
    )


def read_quantised(
    spelling: str, dims: tuple[int, ...], element_types: Mapping[str, DType]
) -> QuantisedShape:
    found = _UNIFORM.fullmatch("".join(spelling.split()))
    if not found:
        raise ShapeError("a quantised type must look like !quant.uniform<i8:f32, SCALE:ZERO_POINT>")
    storage, bits, low, high = _storage(found)
    expressed = element_types.get(found["expressed"])
    if expressed is None or not expressed.is_float:
        raise ShapeError(f"a quantised type must express a float type, not {found['expressed']}")
    entries = _ENTRY_TEXT.findall(found["entries"])
    if found["blocks"] is not None:
        counts = nesting = _block_counts(found["blocks"], dims)
    elif found["axis"] is not None:
        axis = _checked_axis(found["axis"], dims)
        if isinstance(dims[axis], Size):  # The scales tell what a `?` must be.
            dims = (*dims[:axis], len(entries), *dims[axis + 1 :])
        counts, nesting = tuple(size if d == axis else 1 for d, size in enumerate(dims)), (dims[axis],)
    else:
        counts, nesting = (1,) * len(dims), ()
    _check_nesting(found["entries"], len(entries), nesting)
    scales, zero_points = (table.reshape(counts) for table in _tables(entries, expressed, low, high))
    quantisation = Quantisation(storage, bits, low, high, expressed, scales, zero_points)
    return QuantisedShape(storage, dims, quantisation=quantisation)


def _storage(found: re.Match[str]) -> tuple[DType, int, int, int]:
    name = _STORAGE.fullmatch(found["storage"])
    if not name or not _WIDTHS[0] <= int(name[2]) <= _WIDTHS[-1]:
        raise ShapeError(f"quantised storage must be an integer of 2 to 32 bits, not {found['storage']}")
    bits, is_signed = int(name[2]), "u" not in name[1]
    width = next(width for width in _WIDTHS if width >= bits)
    least = -(1 << bits - 1) if is_signed else 0
    greatest = least + (1 << bits) - 1
    low, high = int(found["low"] or least), int(found["high"] or greatest)
    require(
        least <= low < high <= greatest,
        f"the storage range {low}:{high} must rise, and lie within {least}:{greatest}",
    )
    return dtypes.signed(width) if is_signed else dtypes.unsigned(width), bits, low, high


def _checked_axis(word: str, dims: tuple[int, ...]) -> int:
    require(0 <= int(word) < len(dims), f"a tensor of rank {len(dims)} has no quantised dimension {word}")
    return int(word)


def _block_counts(listed: str, dims: tuple[int, ...]) -> tuple[int, ...]:
    """`{1:32}` cuts dimension 1 into blocks of 32. A dimension that is left out is one block."""
    counts: dict[int, int] = {}
    for pair in listed.split(",") if listed else ():
        if not (found := _BLOCK.fullmatch(pair)):
            raise ShapeError("quantised blocks must look like {DIMENSION:SIZE, ...}")
        axis, block = _checked_axis(found[1], dims), int(found[2])
        require(axis not in counts, f"quantised dimension {axis} is listed twice")
        require(not isinstance(dims[axis], Size), f"quantised dimension {axis} must have a fixed size")
        divides = block > 0 and dims[axis] % block == 0
        require(divides, f"blocks of {block} do not divide dimension {axis}, of size {dims[axis]}")
        counts[axis] = dims[axis] // block
    return tuple(counts.get(axis, 1) for axis in range(len(dims)))


def _check_nesting(text: str, count: int, nesting: tuple[int, ...]) -> None:
    wanted = int(np.prod(nesting, dtype=object))
    require(count == wanted, f"the quantised type has {count} scales, but needs {wanted}")
    require(count, "a quantised type needs at least one scale")
    skeleton = "s"
    for size in reversed(nesting):
        skeleton = "{" + ",".join([skeleton] * size) + "}"
    layout = f"in braces that nest as {list(nesting)}" if nesting else "without braces"
    require(_ENTRY_TEXT.sub("s", text) == skeleton, f"this quantised type must list its scales {layout}")


def _tables(entries: list[str], expressed: DType, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    def which(index: int) -> str:
        return f" (entry {index})" if len(entries) > 1 else ""

    written, zero_points = [], []
    for index, entry in enumerate(entries):
        if not (found := _ENTRY.fullmatch(entry)):
            raise ShapeError(f"'{entry[:40]}'{which(index)} must be a scale, or SCALE:INTEGER_ZERO_POINT")
        is_pattern = found[1].startswith("0x")
        written.append(np.uint64(int(found[1], 16)).view(np.float64) if is_pattern else float(found[1]))
        zero_points.append(int(found[2] or 0))
        if not low <= zero_points[-1] <= high:
            problem = f"lies outside the storage range {low}:{high}"
            raise ShapeError(f"zero point {zero_points[-1]}{which(index)} {problem}")
    with np.errstate(all="ignore"):
        scales = np.array(written, np.float64).astype(expressed.numpy)
        rounded = scales.astype(np.float64)
    # The written value is checked too, since a type with no infinity saturates.
    is_valid = (rounded > 0) & np.isfinite(rounded) & np.isfinite(written)
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        raise ShapeError(f"scale {written[index]}{which(index)} must be positive and finite in {expressed}")
    return scales, np.array(zero_points, np.int64)
