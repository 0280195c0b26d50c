"""Matches a custom call to its routine's row. LAPACK trusts the sizes it is given, so all are checked."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.hlo.lapack import LETTERS, ONLY_COMPLEX, ONLY_REAL, TARGETS, Facts, Option, Routine
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.readers.stablehlo.call_attributes import decode_config

_ARRAY = re.compile(r"(\w+):?(\w*)\[([\w,]*)\]")
_LARGEST_INT = 2**31 - 1
# Result -> the option that is N when LAPACK leaves it unwritten.
_WRITTEN_UNLESS = {"u": "mode", "vt": "mode", "vs": "mode", "left": "compute_left", "right": "compute_right"}


class _Mismatch(Exception):
    """Why a call does not fit its row."""


class _Pattern(NamedTuple):
    name: str
    dtype: DType
    sizes: list[str]


@dataclass(frozen=True)
class Problem:
    routine: Routine
    dtype: DType
    batch: int
    facts: Facts
    arrays: dict[str, ArrayShape]  # for one item of the batch
    operands: dict[str, int]  # name -> position
    results: dict[str, int]

    def applies(self, word: str) -> bool:
        return _applies(word, self.dtype)

    def is_transposed(self, name: str) -> bool:
        """Whether LAPACK takes the array in another order than ours."""
        dims = self.arrays[name].dims
        return len(dims) == 2 and min(dims) > 1 and not self.routine.row_major

    def is_packed(self, name: str) -> bool:
        """Real geev packs complex vectors into a real matrix."""
        return self.arrays[name].dtype.is_complex and not self.dtype.is_complex

    def is_delivered(self, name: str) -> bool:
        """Whether the result holds something afterwards."""
        if name in _WRITTEN_UNLESS:
            return getattr(self.facts, _WRITTEN_UNLESS[name]) != "N"
        return name != "a" or not self.routine.destroys_a


def read_problem(node: Node) -> Problem:
    try:
        return _read(node, *TARGETS[node.attrs["target"]])
    except _Mismatch as mismatch:
        raise HlowError(f"{node!r} to {node.attrs['target']}: {mismatch}") from None


def _read(node: Node, routine: Routine, dtype: DType | None) -> Problem:
    given = [leaf for operand in node.operands for leaf in leaves(operand.shape)]
    dtype = dtype or (given[0].dtype if given else dtypes.F32)
    if dtype not in LETTERS:
        raise _Mismatch(f"LAPACK has no routines for {dtype}")
    operands, results, work = (
        _patterns(text, dtype) for text in (routine.operands, routine.results, routine.work)
    )
    if len(given) != len(operands) or len(leaves(node.shape)) != len(results):
        raise _Mismatch(f"it must have {len(operands)} operands and {len(results)} results")
    batch = given[0].dims[: max(given[0].rank - len(operands[0].sizes), 0)]
    _check_layouts(node, len(batch))

    sizes: dict[str, int] = {}
    arrays = _match("operand", operands, given, batch, sizes)
    sizes.setdefault("m", sizes["n"])
    sizes.setdefault("k", min(sizes["m"], sizes["n"]))
    config = decode_config(node)
    options = {name: _option(name, config.get(name), kind, dtype) for name, kind in routine.options.items()}
    facts = Facts(**sizes, **options, is_complex=dtype.is_complex)
    requirement, holds = routine.rule
    if not holds(facts):
        raise _Mismatch(requirement)

    sizes |= {
        name: size for name, size in routine.sizes(facts).items() if size >= 0 and _applies(name, dtype)
    }
    arrays |= _match("result", results, leaves(node.shape), batch, sizes)
    arrays |= {name: ArrayShape(type, tuple(sizes[size] for size in dims)) for name, type, dims in work}
    if max(sizes.values()) > _LARGEST_INT:
        raise _Mismatch("it is too large for LAPACK's 32-bit sizes")
    vars(facts).update(sizes)
    return Problem(routine, dtype, math.prod(batch), facts, arrays, _positions(operands), _positions(results))


def _applies(word: str, dtype: DType) -> bool:
    return word not in (ONLY_REAL if dtype.is_complex else ONLY_COMPLEX)


def _patterns(text: str, dtype: DType) -> list[_Pattern]:
    types = {"": dtype, "int": dtypes.S32, "real": dtype.real, "complex": dtypes.complex_of(dtype.real)}
    return [
        _Pattern(name, types[type], sizes.split(",") if sizes else [])
        for name, type, sizes in _ARRAY.findall(text)
        if _applies(name, dtype)
    ]


def _positions(patterns: list[_Pattern]) -> dict[str, int]:
    return {pattern.name: position for position, pattern in enumerate(patterns)}


def _match(
    role: str,
    patterns: list[_Pattern],
    shapes: list[ArrayShape],
    batch: tuple[int, ...],
    sizes: dict[str, int],
) -> dict[str, ArrayShape]:
    """Checks the shapes against `sizes`, and adds the sizes that are met here first."""
    arrays = {}
    for position, (pattern, shape) in enumerate(zip(patterns, shapes)):
        for name, size in zip(pattern.sizes, shape.dims[len(batch) :]):
            sizes.setdefault(name, size)
        wanted = (*batch, *(sizes.get(name, name) for name in pattern.sizes))
        if (shape.dtype, shape.dims) != (pattern.dtype, wanted):
            dims = ",".join(map(str, wanted))
            raise _Mismatch(f"{role} {position} must be {pattern.dtype}[{dims}], not {shape}")
        arrays[pattern.name] = ArrayShape(shape.dtype, shape.dims[len(batch) :])
    return arrays


def _check_layouts(node: Node, batch_rank: int) -> None:
    """Under any other layout XLA would hand LAPACK a different matrix from the one that the operand means."""
    for position, layout in enumerate(node.attrs["operand_layouts"] or ()):
        if len(layout or ()) == batch_rank + 2 and tuple(layout[:2]) != (batch_rank, batch_rank + 1):
            raise _Mismatch(f"operand {position} must have a column-major layout")


def _option(name: str, value: Any, kind: Option, dtype: DType) -> str | int:
    if not isinstance(value, int):
        raise _Mismatch(f"it needs the integer or boolean attribute {name}")
    if isinstance(kind, tuple):
        letter = kind[bool(value)]
        return letter if letter != "adjoint" else "C" if dtype.is_complex else "T"
    if isinstance(kind, str):
        if value not in map(ord, kind):
            raise _Mismatch(f"the attribute {name} must be the code of a letter in {kind!r}, not {value}")
        return chr(value)
    return value
