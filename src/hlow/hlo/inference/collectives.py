"""Shape inference for collectives. A group's size may depend on the module, so lowering checks it."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import dtypes
from hlow.hlo.inference.arrays import Arrays, check_axes, check_signature, require
from hlow.hlo.ir import Attrs
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves


def _one_for_each(results: Sequence[ArrayShape], given: Shape | None) -> Shape:
    require(results, "it needs an operand")
    return TupleShape(tuple(results)) if len(results) > 1 or isinstance(given, TupleShape) else results[0]


def _check_combiner(attrs: Attrs) -> None:
    scalar = attrs["to_apply"].root.shape
    require(isinstance(scalar, ArrayShape) and not scalar.dims, "its combiner must return a scalar")
    check_signature(attrs["to_apply"], [scalar, scalar])


def device_number(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    return ArrayShape(dtypes.U32)


def unchanged(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    return _one_for_each(operands, given)


def all_reduce(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    _check_combiner(attrs)
    return _one_for_each(operands, given)


def all_gather(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    """Only the size along its dimension comes from the declared shape."""
    axis, declared = attrs["dimension"], leaves(given) if given else ()
    require(len(declared) == len(operands), "it must declare a result for each operand")
    results = []
    for x, result in zip(operands, declared):
        check_axes([axis], min(x.rank, result.rank))
        results.append(ArrayShape(x.dtype, (*x.dims[:axis], result.dims[axis], *x.dims[axis + 1 :])))
    return _one_for_each(results, given)


def reduce_scatter(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    _check_combiner(attrs)
    return all_gather(operands, attrs, given)


def all_to_all(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    axes = attrs["dimensions"]
    require(len(axes) <= 1, "it splits at most one dimension")
    require(axes or len(set(operands)) <= 1, "without a dimension, its operands must have one shape")
    for x in operands:
        check_axes(axes, x.rank)
    return _one_for_each(operands, given)
