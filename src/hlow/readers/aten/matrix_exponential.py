"""The exponential of a matrix, by scaling, a Taylor polynomial and squaring."""

from __future__ import annotations

import math

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, apply, where
from hlow.readers.aten.arrays import reduce, wide
from hlow.readers.aten.complex_numbers import by_parts
from hlow.readers.aten.loops import repeat_while
from hlow.readers.aten.matrices import eye, for_each_matrix, product
from hlow.readers.aten.table import OpCall, rule

_TERMS, _BLOCK = 20, 4
# By the type's bits, a 1-norm at which the first term left out, norm^20 / 20!, is below the rounding error.
_LARGEST_NORM = {32: 3.0, 64: 1.25}


def _taylor(a: Term) -> Term:
    """Paterson and Stockmeyer's scheme: Horner's rule in a^4 takes seven products."""
    powers = [eye(a.dims, a.dtype), a]
    while len(powers) <= _BLOCK:
        powers.append(product(powers[-1], a))

    def block(first: int) -> Term:
        terms = [powers[n] * (1 / math.factorial(first + n)) for n in reversed(range(_BLOCK))]
        return sum(terms[1:], terms[0])

    total = block(_TERMS - _BLOCK)
    for first in reversed(range(0, _TERMS - _BLOCK, _BLOCK)):
        total = product(total, powers[_BLOCK]) + block(first)
    return total


@rule("linalg_matrix_exp")
def _exponential(call: OpCall, a: Term) -> Term:
    a, rank = wide(a), len(a.dims)
    if a.dims[-1] == 1:
        return apply(ops.EXPONENTIAL, a)
    norm = reduce(ops.MAXIMUM, reduce(ops.ADD, abs(a), [rank - 2]), [rank - 2])
    is_finite = norm < math.inf
    excess = Term(special.log2((norm / _LARGEST_NORM[norm.dtype.bits]).node))
    halvings = where(is_finite & (excess > 0), apply(ops.CEIL, excess), 0)
    scale = for_each_matrix(where(is_finite, Term(special.exp2((-halvings).node)), math.nan), a.dims)

    def square(x: Term, left: Term) -> list[Term]:
        return [where(for_each_matrix(left > 0, x.dims), product(x, x), x), left - 1]

    start = _taylor(by_parts(lambda part: part * scale, a))
    return repeat_while(lambda x, left: left > 0, square, [start, halvings.to(dtypes.S32)])[0]
