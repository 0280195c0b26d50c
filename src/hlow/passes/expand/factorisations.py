"""XLA's portable factorisations, which JAX emits for a TPU and TensorFlow everywhere, become LAPACK's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.errors import HlowError
from hlow.hlo import build, ops
from hlow.hlo.custom_calls import EIGH, HOUSEHOLDER_PRODUCT, LU, QR, eigh_options
from hlow.hlo.dtypes import S32
from hlow.hlo.formulas.expression import Term, iota, where
from hlow.hlo.formulas.lapack_calls import column_major, lapack_call, row_origins, working_type
from hlow.hlo.formulas.special_arrays import sorted_by
from hlow.hlo.ir import Node
from hlow.hlo.rewrite import Rule
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape


def _operands(node: Node, count: int) -> list[Node]:
    """In a type that LAPACK has."""
    if len(node.operands) != count or any(x.is_tuple for x in node.operands) or node.operands[0].rank < 2:
        raise HlowError("it takes matrices" + " and their reflectors' scales" * (count > 1))
    return [build.convert(x, working_type(x)) for x in node.operands]


def _results(routine: str, a: Node, *others: Shape, **options: str) -> list[Node]:
    """Of a routine whose first result takes the place of its one operand."""
    shape = TupleShape((column_major(a), *others))
    return build.elements(lapack_call(routine, [a], shape, overwrites=0, **options))


def _one_for_each_step(a: Node) -> tuple[int, ...]:
    return (*a.dims[:-2], min(a.dims[-2:]))


def _qr(node: Node) -> Node:
    (a,) = _operands(node, 1)
    results = _results("geqrf", a, ArrayShape(a.dtype, _one_for_each_step(a)))
    return build.tuple_(build.convert(x, node.operands[0].dtype) for x in results)


def _householder_product(node: Node) -> Node:
    a, scales = _operands(node, 2)
    q = lapack_call("orgqr", [a, scales], column_major(a), overwrites=0)
    return build.convert(q, node.operands[0].dtype)


def _lu(node: Node) -> Node:
    (a,) = _operands(node, 1)
    shapes = ArrayShape(S32, _one_for_each_step(a)), ArrayShape(S32, a.dims[:-2])
    factors, from_one, _ = _results("getrf", a, *shapes)
    pivots = (Term(from_one) - 1).node
    permutation = row_origins(pivots, a.dims[-2])
    return build.tuple_([build.convert(factors, node.operands[0].dtype), pivots, permutation])


def _eigh(node: Node) -> Node:
    (a,), (is_lower, is_sorted) = _operands(node, 1), eigh_options(node)
    shapes = ArrayShape(a.dtype.real, a.dims[:-1]), ArrayShape(S32, a.dims[:-2])
    *results, info = _results("syevd", a, *shapes, mode="V", uplo="L" if is_lower else "U")
    if not is_sorted:
        results = _with_padding_in_place(results)
    failed, given = Term(info).differs(0).node, node.operands[0].dtype
    return build.tuple_(
        where(Term(build.broadcast(failed, x.dims, range(a.rank - 2))), math.nan, Term(x)).to(dtype).node
        for x, dtype in zip(results, (given, given.real))
    )


def _with_padding_in_place(vectors_and_values: Sequence[Node]) -> list[Node]:
    """JAX pads small blocks with zeros, and counts on XLA's Jacobi method to leave the padding's pairs last.

    LAPACK sorts them in among the others. Ordering the vectors by their last nonzero row undoes that.
    """
    vectors, values = map(Term, vectors_and_values)
    rank = len(vectors.dims)
    used_rows = where(vectors.differs(0), iota(vectors.dims, -2, S32), 0)
    keys = Term(build.reduce(ops.MAXIMUM, used_rows.node, 0, [rank - 2]))
    pairs = (keys.repeated(-2, vectors.dims[-2]), vectors), (keys, values)
    return [sorted_by(key.node, x.node, len(x.dims) - 1)[1] for key, x in pairs]


BY_TARGET: dict[str, Rule] = {QR: _qr, HOUSEHOLDER_PRODUCT: _householder_product, LU: _lu, EIGH: _eigh}
