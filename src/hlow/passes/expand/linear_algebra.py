"""cholesky and triangular-solve become the LAPACK custom calls that JAX emits for them."""

from __future__ import annotations

import math

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, iota, where, widened
from hlow.hlo.ir import Alias, Node
from hlow.hlo.lapack import LETTERS
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape

_TRANSPOSES = {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}


def working_type(node: Node) -> DType:
    if widened(node.dtype) not in LETTERS:
        raise HlowError(f"it needs floating-point or complex matrices, not {node.dtype}")
    return widened(node.dtype)


def column_major(x: Node) -> ArrayShape:
    return ArrayShape(x.dtype, x.dims, (x.rank - 2, x.rank - 1, *reversed(range(x.rank - 2))))


def _layout(x: Node, is_matrix: bool) -> tuple[int, ...]:
    return (column_major(x) if is_matrix else ArrayShape(x.dtype, x.dims)).minor_to_major


def lapack_call(
    routine: str, operands: list[Node], shape: Shape, overwrites: int = -1, **options: str
) -> Node:
    """Its first result takes the place of the operand that it `overwrites`. Options are LAPACK's letters."""
    config = ", ".join(f"{name} = {ord(letter)} : ui8" for name, letter in sorted(options.items()))
    return build.make(
        ops.CUSTOM_CALL,
        *operands,
        shape=shape,
        target=f"lapack_{LETTERS[operands[0].dtype]}{routine}_ffi",
        backend_config="{" + config + "}",
        api_version="API_VERSION_TYPED_FFI",
        operand_layouts=tuple(_layout(x, is_matrix=x.rank == operands[0].rank) for x in operands),
        output_aliases=(Alias((0,) if isinstance(shape, TupleShape) else (), overwrites % len(operands)),),
    )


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
