"""Turns what XLA allows into what the op table allows: other spellings, shorthands and one-device forms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.collectives import COLLECTIVES
from hlow.hlo.custom_calls import FULL_TO_SHARD, SHARD_TO_FULL
from hlow.hlo.formulas import block_scales, special, special_arrays
from hlow.hlo.inference.arrays import ShapeError, as_array, check_axes, require
from hlow.hlo.ir import Devices, Node, Op
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.readers import dot_algorithms
from hlow.readers.bounded import markers
from hlow.readers.shards import across_border

Bounded = frozenset[tuple[int, int]]  # (array, axis) for each of a shape's dimensions that is written `<=`


class Written(NamedTuple):
    """An instruction as the source has it. Nothing about it is checked yet."""

    opcode: str
    shape: Shape
    operands: list[Node]
    attrs: dict[str, Any]
    devices: Devices
    sharding: str  # of the whole array, at a border of a manual computation
    has_bounds: bool  # whether any dimension in the module is only a bound
    bounded: Bounded = frozenset()

    def node(self, op: Op, *operands: Node, **attrs: Any) -> Node:
        return Node(op, self.shape, operands, attrs)

    def arrays(self, count: int) -> list[Node]:
        fits = len(self.operands) == count and not any(
            operand.is_tuple or operand.dtype is dtypes.TOKEN for operand in self.operands
        )
        if not fits:
            raise ShapeError(f"{self.opcode} takes {count} array{'s' * (count != 1)}")
        return self.operands

    @property
    def array(self) -> ArrayShape:
        return as_array(self.shape)


Rule = Callable[[Written], Node | None]
_RULES: dict[str, Rule] = {}


def normalise(written: Written) -> Node | None:
    """The nodes that stand for an instruction, or None if it is a node as it is."""
    rule = _RULES.get(written.opcode)
    return rule(written) if rule else None


def is_supported(opcode: str) -> bool:
    return opcode in ops.BY_NAME or opcode in _RULES


def _rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(opcodes, rule))
        return rule

    return register


@_rule("constant")
def _tuple_constant(written: Written) -> Node | None:
    def constant(value: Any, shape: Shape) -> Node:
        if isinstance(shape, TupleShape):
            return build.tuple_(map(constant, value, shape.elements))
        return Node(ops.CONSTANT, shape, (), {"value": value})

    return constant(written.attrs["value"], written.shape) if isinstance(written.shape, TupleShape) else None


@_rule("clamp", "select")
def _scalar_operands(written: Written) -> Node | None:
    first, middle, last = written.arrays(3)
    if not middle.dims or (first.dims and last.dims):
        return None
    first = first if first.dims else build.broadcast(first, middle.dims, ())
    if written.opcode == "clamp" and not last.dims:
        last = build.broadcast(last, middle.dims, ())
    return written.node(ops.BY_NAME[written.opcode], first, middle, last)


@_rule("broadcast")
def _stretching_broadcast(written: Written) -> Node | None:
    (x,), dims, axes = written.arrays(1), written.array.dims, written.attrs["dimensions"]
    if 1 not in x.dims or len(axes) != x.rank:
        return None
    check_axes(axes, len(dims))
    kept = [(size, axis) for size, axis in zip(x.dims, axes) if size != 1 or dims[axis] == 1]
    if len(kept) == x.rank:
        return None
    squeezed = build.reshape(x, [size for size, _ in kept])
    return written.node(ops.BROADCAST, squeezed, dimensions=tuple(axis for _, axis in kept))


@_rule("dynamic-slice", "dynamic-update-slice")
def _vector_of_starts(written: Written) -> Node | None:
    """TensorFlow 1 passes the start indices as one vector."""
    count = 2 if written.opcode == "dynamic-slice" else 3
    if len(written.operands) != count:
        return None
    *arrays, starts = written.arrays(count)
    if starts.dims != (arrays[0].rank,):
        return None
    scalars = [build.reshape(build.slice_along(starts, 0, i, i + 1), ()) for i in range(arrays[0].rank)]
    return written.node(ops.BY_NAME[written.opcode], *arrays, *scalars, **written.attrs)


@_rule("get-dimension-size")
def _dimension_size(written: Written) -> Node:
    (x,) = written.arrays(1)
    check_axes([written.attrs["dimension"]], x.rank)
    size = x.dims[written.attrs["dimension"]]
    dtype = written.array.dtype
    require(dtype.is_integer and sizes.least(size) < 2**31, "the size must fit an s32")
    if written.has_bounds:
        return build.convert(markers.get_size(x, written.attrs["dimension"]), dtype)
    return build.convert(build.constant(size, dtypes.S32), dtype)


@_rule("dynamic-reshape")
def _dynamic_reshape(written: Written) -> Node:
    """XLA reads only the sizes of the dimensions that are written with a bound."""
    bounds = written.array.dims
    x, *counts = written.arrays(1 + len(bounds))
    for axis, bound in enumerate(bounds):
        require(bound != markers.UNBOUNDED, "a size that is set at run time needs a bound")
        if (0, axis) not in written.bounded:
            counts[axis] = build.constant(bound, dtypes.S64)
    return markers.dynamic_reshape(x, counts, bounds)


@_rule("reshape")
def _bounded_reshape(written: Written) -> Node | None:
    if not written.bounded:
        return None
    return markers.reshape(written.arrays(1)[0], written.array.dims, [axis for _, axis in written.bounded])


@_rule("exp2", "log2")
def _base_two(written: Written) -> Node:
    (x,) = written.arrays(1)
    require(x.dtype.real.is_float, f"{written.opcode} does not take elements of type {x.dtype}")
    return special.exp2(x) if written.opcode == "exp2" else special.log2(x)


@_rule("dot", "convolution")
def _with_algorithm(written: Written) -> Node | None:
    if "algorithm" not in written.attrs:
        return None
    return dot_algorithms.spelt_out(
        written.node(ops.BY_NAME[written.opcode], *written.operands, **written.attrs)
    )


@_rule("ragged-dot")
def _ragged_dot(written: Written) -> Node:
    (lhs, rhs, sizes), attrs = written.arrays(3), written.attrs
    dtype = written.array.dtype
    return special_arrays.ragged_dot(
        lhs,
        rhs,
        sizes,
        attrs["dims"],
        attrs["ragged"],
        attrs["group"],
        dtype,
        partial(dot_algorithms.as_asked, attrs),
    )


@_rule("scaled-dot")
def _scaled_dot(written: Written) -> Node:
    attrs = written.attrs
    dot = block_scales.scaled_dot(written.arrays(4), attrs["dims"], written.array.dtype)
    return dot_algorithms.as_asked(attrs, dot)


@_rule("scan")
def _scan(written: Written) -> Node:
    operands, attrs = written.arrays(len(written.operands)), written.attrs
    inputs = len(operands) - attrs["num_carries"]
    require(0 < inputs <= len(operands), "num_carries must leave at least one input")
    results = special_arrays.scan(
        attrs["to_apply"],
        operands[:inputs],
        operands[inputs:],
        attrs["dimension"],
        attrs["is_reverse"],
        is_associative=attrs["is_associative"],
    )
    return build.tuple_(results) if isinstance(written.shape, TupleShape) else build.one_or_tuple(results)


@_rule("replica-id", "partition-id")
def _device_number(written: Written) -> Node | None:
    require(
        written.shape == ArrayShape(dtypes.U32) and not written.operands, "it takes nothing and gives a u32"
    )
    return build.constant(0, dtypes.U32) if written.devices[written.opcode == "partition-id"] == 1 else None


@_rule("custom-call")
def _border_of_manual_computation(written: Written) -> Node | None:
    if (target := written.attrs["target"]) not in (FULL_TO_SHARD, SHARD_TO_FULL):
        return None
    (x,) = written.arrays(1)
    if x.shape == written.shape:
        return None
    return across_border(target, x, written.shape, written.sharding, written.devices)


@_rule("infeed", "outfeed", "send", "send-done", "recv", "recv-done")
def _transfer(written: Written) -> Node:
    """It stays even if nothing reads its token, so that a program never runs without it."""
    attrs = written.attrs | {"has_side_effect": True}
    return written.node(ops.BY_NAME[written.opcode], *written.operands, **attrs)


@_rule("domain")
def _unchanged(written: Written) -> Node:
    return written.node(ops.COPY, *written.operands)


@_rule(*COLLECTIVES)
def _collective(written: Written) -> Node | None:
    """On one device, each collective returns its operands. A permute that sends nothing gives zeros."""
    is_unpaired = written.opcode == "collective-permute" and not written.attrs["groups"]
    for same in (build.tuple_(written.operands), *written.operands[:1]):
        if written.devices.count == 1 and same.shape == written.shape:
            return written.node(ops.COPY, build.zeros(same.shape) if is_unpaired else same)
    return None


# An asynchronous op runs at its start, which becomes a tuple of (operands, result, context...).


def _parts(written: Written, shape: Shape) -> tuple[Shape, ...]:
    parts = shape.elements if isinstance(shape, TupleShape) else ()
    require(len(parts) >= 2, f"{written.opcode} needs a tuple of two elements or more, not {shape}")
    return parts


@_rule("copy-start")
def _copy_start(written: Written) -> Node:
    result, _, *context = _parts(written, written.shape)
    copy = Node(ops.COPY, result, tuple(written.operands), {})
    return written.node(ops.TUPLE, copy, *written.operands, *map(build.zeros, context))


@_rule("async-start")
def _async_start(written: Written) -> Node:
    _, result, *context = _parts(written, written.shape)
    call = Node(ops.CALL, result, tuple(written.operands), {"to_apply": written.attrs["to_apply"]})
    return written.node(ops.TUPLE, build.tuple_(written.operands), call, *map(build.zeros, context))


def _start(written: Written) -> Node:
    """`slice-start` is short for an `async-start` of a `slice`. The collectives differ in their shapes."""
    opcode = written.opcode.removesuffix("-start")
    is_bare = opcode == "all-reduce"  # Its start has just the result's shape.
    inputs, result, *context = (written.shape,) * 2 if is_bare else _parts(written, written.shape)
    inner = written._replace(opcode=opcode, shape=result)
    node = normalise(inner) or inner.node(ops.BY_NAME[opcode], *inner.operands, **inner.attrs)
    if is_bare:
        return node
    operands = build.tuple_(written.operands)
    if operands.shape != inputs and written.operands:
        operands = written.operands[0]
    return written.node(ops.TUPLE, operands, node, *map(build.zeros, context))


def _done(written: Written) -> Node:
    return written.node(ops.GET_TUPLE_ELEMENT, *written.operands, index=int(written.opcode != "copy-done"))


for _name in ops.BY_NAME.keys() - {"parameter", "constant", "send", "recv"} | {"async"}:
    _RULES.setdefault(f"{_name}-start", _start)
    _RULES[f"{_name}-update"] = _unchanged
    _RULES[f"{_name}-done"] = _unchanged if _name == "all-reduce" else _done
