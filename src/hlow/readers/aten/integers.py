"""Common divisors and multiples, and the indices of a triangle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hlow.hlo.formulas.expression import Term, where
from hlow.readers.aten.arrays import literal
from hlow.readers.aten.loops import repeat_while
from hlow.readers.aten.pointwise import promoted
from hlow.readers.aten.table import OpCall, rule


@rule("gcd")
def _common_divisor(call: OpCall, *pair: Term) -> Term:
    def step(a: Term, b: Term) -> list[Term]:
        return [where(a.equals(0), a, b % a), where(a.equals(0), b, a)]

    return repeat_while(lambda a, b: a.differs(0), step, list(map(abs, promoted(call, *pair))))[1]


@rule("lcm")
def _common_multiple(call: OpCall, *pair: Term) -> Term:
    (a, b), divisor = promoted(call, *pair), _common_divisor(call, *pair)
    return where(divisor.equals(0), 0, abs(a / divisor * b))


def _triangle(
    indices: Callable[..., Any], call: OpCall, rows: int, columns: int, offset: int, *_: Any
) -> Term:
    return literal(indices(int(rows), int(offset), int(columns)), call.dtype)


rule("tril_indices")(partial(_triangle, np.tril_indices))
rule("triu_indices")(partial(_triangle, np.triu_indices))
