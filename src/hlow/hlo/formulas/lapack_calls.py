"""Builds the LAPACK custom calls of `hlo.lapack`, and reads their pivots."""

from __future__ import annotations

from hlow.errors import HlowError
from hlow.hlo import build, ops
from hlow.hlo.dtypes import S32, DType
from hlow.hlo.formulas.expression import Term, iota, where, widened
from hlow.hlo.formulas.special_arrays import scan
from hlow.hlo.ir import Alias, Node
from hlow.hlo.lapack import LETTERS, ROUTINES, full_name
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape

_BY_NAME = {routine.name: routine for routine in ROUTINES}


def working_type(node: Node) -> DType:
    if widened(node.dtype) not in LETTERS:
        raise HlowError(f"it needs floating-point or complex matrices, not {node.dtype}")
    return widened(node.dtype)


def column_major(x: Node | ArrayShape) -> ArrayShape:
    return ArrayShape(x.dtype, x.dims, (x.rank - 2, x.rank - 1, *reversed(range(x.rank - 2))))


def _layout(x: Node, is_matrix: bool) -> tuple[int, ...]:
    return (column_major(x) if is_matrix else ArrayShape(x.dtype, x.dims)).minor_to_major


def _spelt(option: str | bool) -> str:
    return str(option).lower() if isinstance(option, bool) else f"{ord(option)} : ui8"


def lapack_call(
    routine: str, operands: list[Node], shape: Shape, overwrites: int | None = -1, **options: str | bool
) -> Node:
    """Its first result takes the place of the operand that it `overwrites`. Options are letters or flags."""
    config = ", ".join(f"{name} = {_spelt(option)}" for name, option in sorted(options.items()))
    first = (0,) if isinstance(shape, TupleShape) else ()
    return build.make(
        ops.CUSTOM_CALL,
        *operands,
        shape=shape,
        target=f"lapack_{full_name(_BY_NAME[routine], operands[0].dtype)}_ffi",
        backend_config="{" + config + "}",
        api_version="API_VERSION_TYPED_FFI",
        operand_layouts=tuple(_layout(x, is_matrix=x.rank == operands[0].rank) for x in operands),
        output_aliases=() if overwrites is None else (Alias(first, overwrites % len(operands)),),
    )


def row_origins(pivots: Node, height: int, inverse: bool = False) -> Node:
    """Where each row came from, or if `inverse` where it went. The pivots count from 0.

    Undoing the swaps, last first, moves numbers and needs no scatter.
    """
    batch = pivots.dims[:-1]
    rows = iota((*batch, height), -1, S32).node

    def undo_swap(step: Node, pivot: Node, numbers: Node) -> Node:
        one, other, x = Term(step).repeated(-1, height), Term(pivot).repeated(-1, height), Term(numbers)
        return where(x.equals(one), other, where(x.equals(other), one, x)).node

    steps, one_row = iota(pivots.dims, -1, S32).node, ArrayShape(S32, batch)
    body = build.computation("undo_swap", [one_row, one_row, rows.shape], undo_swap)
    (permutation,) = scan(body, [steps, pivots], [rows], len(batch), reverse=not inverse)
    return permutation
