"""cholesky and triangular-solve become the LAPACK custom calls that JAX emits for them."""

from __future__ import annotations

import math

from hlow.hlo import build, dtypes
from hlow.hlo.formulas.expression import Term, iota, where
from hlow.hlo.formulas.lapack_calls import column_major, lapack_call, working_type
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, TupleShape

_TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}


def cholesky(node: Node) -> Node:
    """Zero in the other triangle, and NaN throughout a matrix that is not positive definite."""
    a, lower = build.convert(node.operands[0], working_type(node)), node.attrs["lower"]
    if not node.array.size:
        return node.operands[0]
    shape = TupleShape((column_major(a), ArrayShape(dtypes.S32, a.dims[:-2])))
    factor, info = map(Term, build.elements(lapack_call("potrf", [a], shape, uplo="L" if lower else "U")))
    rows, columns = iota(a.dims, -2, dtypes.S32), iota(a.dims, -1, dtypes.S32)
    triangle = where(rows >= columns if lower else rows <= columns, factor, 0)
    failed = Term(build.broadcast(info.differs(0).node, a.dims, range(a.rank - 2)))
    return where(failed, math.nan, triangle).to(node.dtype).node


def triangular_solve(node: Node) -> Node:
    a, b = (build.convert(operand, working_type(node)) for operand in node.operands)
    if not node.array.size:
        return node.operands[1]
    solution = lapack_call(
        "trsm",
        [a, b],
        column_major(b),
        side="L" if node.attrs["left_side"] else "R",
        uplo="L" if node.attrs["lower"] else "U",
        trans_x=_TRANSPOSES[node.attrs["transpose_a"]],
        diag="U" if node.attrs["unit_diagonal"] else "N",
    )
    return build.convert(solution, node.dtype)
