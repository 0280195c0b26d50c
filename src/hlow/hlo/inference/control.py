"""Shape inference for tuples, tokens, calls and control flow."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import dtypes
from hlow.hlo.inference.arrays import Arrays, ShapeError, as_array, check_signature, require
from hlow.hlo.inference.windows import common_dims
from hlow.hlo.ir import Attrs
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, subshape

_TOKEN = ArrayShape(dtypes.TOKEN)
_PRED = ArrayShape(dtypes.PRED)


def token(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    return _TOKEN


def tuple_(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    return TupleShape(tuple(operands))


def get_tuple_element(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    (source,) = operands
    if not isinstance(source, TupleShape) or not 0 <= attrs["index"] < len(source.elements):
        raise ShapeError(f"{source} has no element {attrs['index']}")
    return source.elements[attrs["index"]]


def add_dependency(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    require(operands[1] == _TOKEN, "the second operand must be a token")
    return operands[0]


def call(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    return check_signature(attrs["to_apply"], operands)


def map_(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    dims = common_dims(operands)
    result = as_array(check_signature(attrs["to_apply"], [ArrayShape(x.dtype) for x in operands]))
    require(not result.dims, "the mapped computation must return a scalar")
    return ArrayShape(result.dtype, dims)


def while_(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    check_signature(attrs["condition"], operands, _PRED)
    check_signature(attrs["body"], operands, operands[0])
    return operands[0]


def conditional(operands: Sequence[Shape], attrs: Attrs, given: Shape | None) -> Shape:
    branches = attrs["branches"]
    require(
        branches and len(operands) == 1 + len(branches), "it needs a selector, and an operand for each branch"
    )
    if operands[0] != ArrayShape(dtypes.S32) and not (operands[0] == _PRED and len(branches) == 2):
        raise ShapeError(f"the selector must be s32[], or pred[] for two branches, not {operands[0]}")
    for branch, operand in zip(branches, operands[1:]):
        check_signature(branch, [operand], branches[0].root.shape)
    return branches[0].root.shape


def custom_call(operands: Sequence[Shape], attrs: Attrs, given: Shape) -> Shape:
    layouts = attrs["operand_layouts"]
    require(
        layouts is None or len(layouts) == len(operands), "it needs a layout for each operand, or for none"
    )
    for operand, layout in zip(operands, layouts or ()):
        if isinstance(operand, ArrayShape) and sorted(layout) != list(range(operand.rank)):
            raise ShapeError(f"the layout {list(layout)} is not an order of the dimensions of {operand}")
    aliases = attrs["output_aliases"]
    for output_path, number, path in aliases:
        result = subshape(given, output_path)
        if result is None or result != subshape(TupleShape(tuple(operands)), (number, *path)):
            raise ShapeError(f"result {list(output_path)} cannot alias operand {number} {list(path)}")
    require(len({alias.output_path for alias in aliases}) == len(aliases), "a result is in two aliases")
    return given
