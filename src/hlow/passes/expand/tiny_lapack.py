"""LAPACK calls on tiny real matrices become straight elementwise code, which fuses with its neighbours.

Each step works on whole rows or columns, across the batch, and leaves a smaller matrix for the next.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import S32
from hlow.hlo.formulas.expression import Term, apply, concatenate, iota, stack, where
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.readers.stablehlo.call_attributes import decode_config

MAX_ORDER = 4

_TARGET = re.compile(r"lapack_([sd])(potrf|getrf|trsm)_ffi")
_TYPES = {"s": dtypes.F32, "d": dtypes.F64}
_ROWS, _COLUMNS = -2, -1


def _letter(node: Node, option: str, letters: str) -> str | None:
    code = decode_config(node).get(option)
    return next((letter for letter in letters if ord(letter) == code), None)


def _transposed(x: Term) -> Term:
    rank = len(x.dims)
    return Term(build.transpose(x.node, (*range(rank - 2), rank - 1, rank - 2)))


def _across(scalars: Term, row: Term) -> Term:
    """One value for each matrix of the batch, repeated to the dimensions of a row or a matrix."""
    return Term(build.broadcast(scalars.node, row.dims, range(len(scalars.dims))))


def _outer(column: Term, row: Term) -> Term:
    return column.repeated(_COLUMNS, row.dims[-1]) * row.repeated(_ROWS, column.dims[-1])


def _rest(x: Term, axis: int) -> Term:
    return x.sliced(axis, 1, x.dims[axis])


def _info(failures: list[Term]) -> Node:
    """The number, from 1, of the first step that failed, or 0."""
    info = Term(build.full(failures[0].dims, 0, S32))
    for step, failed in reversed(list(enumerate(failures, 1))):
        info = where(failed, step, info)
    return info.node


def _potrf(node: Node) -> Node | None:
    uplo, a = _letter(node, "uplo", "LU"), Term(node.operands[0])
    if not uplo or a.dims[-1] != a.dims[-2]:
        return None
    orient: Callable[[Term], Term] = _transposed if uplo == "U" else lambda x: x
    a = remaining = orient(a)
    columns, failures = [], []
    for step in range(a.dims[-1]):
        column = remaining.at(_COLUMNS, 0)
        pivot, below = column.at(-1, 0), _rest(column, -1)
        failures.append(~(pivot > 0))
        root = apply(ops.SQRT, pivot)
        below = below / _across(root, below)
        untouched = a.at(_COLUMNS, step).sliced(-1, 0, step)
        columns.append(concatenate([untouched, root.repeated(-1, 1), below], -1))
        remaining = _rest(_rest(remaining, _ROWS), _COLUMNS) - _outer(below, below)
    return build.tuple_([orient(stack(columns, _COLUMNS)).node, _info(failures)])


def _find_pivot(rows: Term, column: int) -> tuple[Term, Term]:
    """The first row that is largest in this column, and its index."""
    best = rows.at(_ROWS, 0)
    index = Term(build.full(rows.dims[:-2], 0, S32))
    for position in range(1, rows.dims[_ROWS]):
        row = rows.at(_ROWS, position)
        larger = abs(row.at(-1, column)) > abs(best.at(-1, column))
        best, index = where(_across(larger, row), row, best), where(larger, position, index)
    return best, index


def _getrf(node: Node) -> Node:
    remaining = Term(node.operands[0])
    finished, pivots, failures = [], [], []
    for step in range(min(remaining.dims[-2:])):
        top, index = _find_pivot(remaining, step)
        pivot = top.at(-1, step)
        finished.append(top.repeated(_ROWS, 1))
        pivots.append(index + (step + 1))
        failures.append(pivot.equals(0))

        below = _rest(remaining, _ROWS)
        vacated = iota(below.dims, _ROWS, S32).equals(_across(index - 1, below))
        below = where(vacated, remaining.at(_ROWS, 0).repeated(_ROWS, below.dims[_ROWS]), below)
        column = below.at(_COLUMNS, step)
        multipliers = column / _across(where(failures[-1], 1, pivot), column)
        width = below.dims[_COLUMNS]
        right = below.sliced(_COLUMNS, step + 1, width) - _outer(multipliers, top.sliced(-1, step + 1, width))
        left = below.sliced(_COLUMNS, 0, step)
        remaining = concatenate([left, multipliers.repeated(_COLUMNS, 1), right], _COLUMNS)
    factors = concatenate([*finished, remaining], _ROWS)
    return build.tuple_([factors.node, stack(pivots, -1).node, _info(failures)])


def _substitute(a: Term, b: Term, lower: bool, unit_diagonal: bool) -> Term:
    """The x for which a x = b."""
    order = a.dims[-1]
    solved: list[Term] = []
    for step in range(order) if lower else reversed(range(order)):
        column, row = a.at(_COLUMNS, step), b.at(_ROWS, 0 if lower else step)
        solved.append(row if unit_diagonal else row / _across(column.at(-1, step), row))
        if lower:
            b = _rest(b, _ROWS) - _outer(column.sliced(-1, step + 1, order), solved[-1])
        else:
            b = b.sliced(_ROWS, 0, step) - _outer(column.sliced(-1, 0, step), solved[-1])
    return stack(solved if lower else solved[::-1], _ROWS)


def _trsm(node: Node) -> Node | None:
    a, b = map(Term, node.operands)
    side, uplo = _letter(node, "side", "LR"), _letter(node, "uplo", "LU")
    transpose, diagonal = _letter(node, "trans_x", "NTC"), _letter(node, "diag", "NU")
    if not (side and uplo and transpose and diagonal):
        return None
    lower, right = uplo == "L", side == "R"
    # x a = b is aᵀ xᵀ = bᵀ.
    if (transpose != "N") != right:
        a, lower = _transposed(a), not lower
    b = _transposed(b) if right else b
    if a.dims != (*b.dims[:-1], b.dims[_ROWS]):
        return None
    x = _substitute(a, b, lower, diagonal == "U")
    return (_transposed(x) if right else x).node


_ROUTINES: dict[str, tuple[int, Callable[[Node], Node | None]]] = {
    "potrf": (1, _potrf),
    "getrf": (1, _getrf),
    "trsm": (2, _trsm),
}


def expand_tiny_lapack(node: Node) -> Node | None:
    """Leaves alone any call that is not well formed: the library kernels say what is wrong with it."""
    match = _TARGET.fullmatch(node.attrs["target"])
    if not match or node.has_effect:
        return None
    arity, routine = _ROUTINES[match[2]]
    matrices = [x for x in node.operands if isinstance(x.shape, ArrayShape) and x.dtype is _TYPES[match[1]]]
    if not len(node.operands) == len(matrices) == arity:
        return None
    if any(x.rank < 2 or not x.array.size for x in matrices) or max(matrices[0].dims[-2:]) > MAX_ORDER:
        return None
    result = routine(node)
    return result if result and result.shape == node.shape else None
