"""Steps on batches of matrices, which the rules of `torch.linalg` share."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, iota, where
from hlow.hlo.formulas.lapack_calls import column_major, lapack_call
from hlow.hlo.lapack import LETTERS
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.readers.aten.arrays import Dims, along, contract, expand, filled, move_axis
from hlow.readers.aten.complex_numbers import conjugate


def transposed(a: Term) -> Term:
    return move_axis(a, -2, -1)


def adjoint(a: Term) -> Term:
    return conjugate(transposed(a))


def product(a: Term, b: Term) -> Term:
    """A step of an algorithm that relies on every bit, so relaxed numerics must leave it alone."""
    return Term(contract(a, b, -1, -2, len(a.dims) - 2).node.with_attrs(precision=("highest", "highest")))


def batched(a: Term, batch: Dims) -> Term:
    return expand(a, (*batch, *a.dims[-2:]))


def for_each_matrix(values: Term, dims: Dims) -> Term:
    """One value for each matrix of the batch, repeated along the axes that follow."""
    return along(values, dims, range(len(values.dims)))


def _rows_and_columns(dims: Dims) -> tuple[Term, Term]:
    return iota(dims, -2, dtypes.S32), iota(dims, -1, dtypes.S32)


def eye(dims: Dims, dtype: DType) -> Term:
    return Term.equals(*_rows_and_columns(dims)).to(dtype)


def triangle(a: Term, upper: bool) -> Term:
    rows, columns = _rows_and_columns(a.dims)
    return where(rows <= columns if upper else rows >= columns, a, 0)


def with_unit_diagonal(a: Term) -> Term:
    return where(eye(a.dims, dtypes.PRED), 1, a)


def diagonal(square: Term) -> Term:
    *batch, order, _ = square.dims
    flat = square.reshaped([*batch, order * order])
    return Term(build.slice_along(flat.node, len(batch), 0, order * order, order + 1))


def substituted(
    a: Term, b: Term, upper: bool, left: bool = True, unit: bool = False, form: str = "NO_TRANSPOSE"
) -> Term:
    """Solves a triangular system. `b` has the whole batch."""
    check_type(a)
    operands = batched(a, b.dims[:-2]).node, b.node
    return Term(
        build.make(
            ops.TRIANGULAR_SOLVE,
            *operands,
            left_side=left,
            lower=not upper,
            unit_diagonal=unit,
            transpose_a=form,
        )
    )


def check_type(a: Term) -> None:
    if a.dtype not in LETTERS:
        raise HlowError(f"it needs matrices of float32, float64, complex64 or complex128, not {a.dtype}")


def lapack(
    routine: str,
    operands: Sequence[Term],
    results: Sequence[tuple[DType, Dims]],
    overwrites: int | None = 0,
    **options: str | bool,
) -> list[Term]:
    """`results` describe one item of the batch. Those of an empty problem are zeros and identities."""
    check_type(operands[0])
    batch = operands[0].dims[:-2]
    shapes = [ArrayShape(dtype, (*batch, *dims)) for dtype, dims in results]
    are_matrices = [len(dims) == 2 for _, dims in results]
    if 0 in operands[0].dims:
        return [
            eye(x.dims, x.dtype) if m else filled(0, x.dims, x.dtype) for x, m in zip(shapes, are_matrices)
        ]
    shapes = [column_major(x) if is_matrix else x for x, is_matrix in zip(shapes, are_matrices)]
    shape = TupleShape(tuple(shapes)) if len(shapes) > 1 else shapes[0]
    called = lapack_call(routine, [x.node for x in operands], shape, overwrites, **options)
    return list(map(Term, build.elements(called)))


def like(a: Term) -> tuple[DType, Dims]:
    """The result of a routine that takes the place of this operand."""
    return a.dtype, a.dims[-2:]


INFO: tuple[DType, Dims] = (dtypes.S32, ())
