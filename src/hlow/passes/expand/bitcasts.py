"""Reinterpreting bytes: `bitcast` through layouts, and `bitcast-convert` between widths (low bits first)."""

from __future__ import annotations

import functools
import operator

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, layouts, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, iota, stack
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.passes.expand.complex_numbers import join, split


def resolve_layouts(node: Node) -> Node | None:
    """Rewrites a bitcast. It must run before any rule that replaces the operand, and with it its layout."""
    if node.op is not ops.BITCAST:
        return None
    (x,) = node.operands
    memory = _as_stored(x)
    if x.dtype.bits < node.dtype.bits:
        pieces = node.dtype.bits // x.dtype.bits
        memory = build.reshape(memory, (memory.array.size // pieces, pieces))
    logical = _from_stored(build.bitcast_convert(memory, node.dtype), node.array)
    # The copy carries the layout on to a bitcast of this one.
    return Node(ops.COPY, node.shape, (logical,), {})


def _as_stored(x: Node) -> Node:
    memory = build.transpose(x, x.array.minor_to_major[::-1])
    for tiling in layouts.tilings(x.array):
        padding = [Padding(0, padded - size, 0) for size, padded in zip(tiling.joined, tiling.padded)]
        memory = build.pad(build.reshape(memory, tiling.joined), build.constant(0, x.dtype), padding)
        memory = build.transpose(build.reshape(memory, tiling.split), tiling.permutation)
    return memory


def _from_stored(memory: Node, shape: ArrayShape) -> Node:
    for tiling in reversed(layouts.tilings(shape)):
        memory = build.transpose(build.reshape(memory, tiling.stored), argsort(tiling.permutation))
        memory = build.slice_(build.reshape(memory, tiling.padded), [0] * len(tiling.joined), tiling.joined)
    memory = build.reshape(memory, layouts.major_to_minor_dims(shape))
    return build.transpose(memory, argsort(shape.minor_to_major[::-1]))


def _word_type(dtype: DType) -> DType:
    if dtype is not dtypes.PRED and f"u{dtype.real.bits}" not in dtypes.BY_NAME:
        raise HlowError(f"{dtype} cannot be reinterpreted at another width")
    return dtypes.U8 if dtype is dtypes.PRED else dtypes.unsigned(dtype.real.bits)


def _to_words(x: Node) -> Term:
    """Unsigned integers with the bits of x; a complex number gives two."""
    word = _word_type(x.dtype)
    if x.dtype is dtypes.PRED:
        return Term(x).to(word)
    return (stack(split(x), -1) if x.dtype.is_complex else Term(x)).viewed_as(word)


def _from_words(words: Term, shape: ArrayShape) -> Node:
    if shape.dtype is dtypes.PRED:
        return words.differs(0).reshaped(shape.dims).node
    values = words.viewed_as(shape.dtype.real)
    if not shape.dtype.is_complex:
        return values.reshaped(shape.dims).node
    pairs = values.reshaped((*shape.dims, 2))
    return join(pairs.at(-1, 0), pairs.at(-1, 1))


def bitcast_convert(node: Node) -> Node | None:
    (x,) = node.operands
    source, target = x.dtype.real.bits, node.dtype.real.bits
    if source == target and not (x.dtype.is_complex or node.dtype.is_complex):
        return None
    words, word = _to_words(x), _word_type(node.dtype)
    if source > target:
        copies = words.repeated(-1, source // target)
        shifts = iota(copies.dims, -1, copies.dtype) * target
        words = ((copies >> shifts) & (2**target - 1)).to(word)
    elif source < target:
        count = target // source
        groups = words.reshaped((*node.dims, *[2] * node.dtype.is_complex, count))
        pieces = [groups.at(-1, index).to(word) << index * source for index in range(count)]
        words = functools.reduce(operator.or_, pieces)
    return _from_words(words, node.array)
