"""Making complex tensors and taking them apart. A lazily conjugated or negated view is just its value."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.hlo import ops
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, apply, stack, where
from hlow.readers.aten.arrays import cast, expand, filled
from hlow.readers.aten.table import OpCall, rule


def parts(z: Term) -> tuple[Term, Term]:
    return apply(ops.REAL, z), apply(ops.IMAG, z)


def by_parts(function: Callable[[Term], Term], z: Term) -> Term:
    """Scaling by a real number this way keeps an infinite part from making the other one NaN."""
    return apply(ops.COMPLEX, *map(function, parts(z))) if z.dtype.is_complex else function(z)


def conjugate(z: Term) -> Term:
    return Term(special.conjugate(z.node))


rule("_conj _conj_physical conj_physical _conj_copy")(lambda call, z: conjugate(cast(z, call.dtype)))
rule("_neg_view _neg_view_copy")(lambda call, x: -x)
rule("view_as_real view_as_real_copy")(lambda call, z: stack(parts(z), -1))
rule("view_as_complex view_as_complex_copy")(lambda call, x: apply(ops.COMPLEX, x.at(-1, 0), x.at(-1, 1)))
rule("complex")(lambda call, re, im: apply(ops.COMPLEX, expand(re, call.dims), expand(im, call.dims)))


@rule("polar")
def _polar(call: OpCall, radius: Term, angle: Term) -> Term:
    re, im = (
        expand(radius, call.dims) * expand(apply(op, angle), call.dims) for op in (ops.COSINE, ops.SINE)
    )
    return apply(ops.COMPLEX, re, im)


@rule("angle")
def _angle(call: OpCall, z: Term) -> Term:
    if z.dtype.is_complex:
        return apply(ops.ATAN2, *reversed(parts(z)))
    x = filled(z, call.dims, call.wide)
    return where(x < 0, math.pi, where(x.differs(x), x, 0))
