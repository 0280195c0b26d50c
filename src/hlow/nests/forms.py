"""The index arithmetic in a nest, from which a schedule chooses how to cut its loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from hlow.nests.index import Index, Quotient, Scaled, SizeValue, Var
from hlow.nests.ir import Array, Expr, Indices, Load, Nest

Flatten = Callable[[Array, Indices], Index]


def index_forms(nest: Nest, flatten: Flatten = Array.address) -> list[Index]:
    """Every address and test of the nest."""
    forms = [flatten(array, indices) for array, indices in nest.writes()]
    forms += [test for store in nest.stores for test in store.tests]
    return list(dict.fromkeys(forms + forms_of(nest.expressions, flatten)))


def forms_of(expressions: Iterable[Expr], flatten: Flatten = Array.address) -> list[Index]:
    forms: list[Index] = []
    for expr in expressions:
        forms += [flatten(expr.array, expr.indices)] if isinstance(expr, Load) else expr.indices
        forms += expr.tests
    return forms


def quotients(forms: Sequence[Index]) -> list[Quotient]:
    atoms = (atom.atom if isinstance(atom, Scaled) else atom for form in forms for atom in form.terms)
    found = [atom for atom in atoms if isinstance(atom, Quotient)]
    return found and found + quotients([atom.dividend for atom in found])


def has_sizes(form: Index) -> bool:
    """Whether it takes a run-time size to work out."""
    forms = form, *(atom.dividend for atom in quotients([form]))
    return any(isinstance(atom, Scaled | SizeValue) for each in forms for atom in each.terms)


def split_factors(forms: Sequence[Index], variable: Var) -> list[int]:
    """The sizes of inner loops that would remove a division of this variable."""
    steps = [(atom.divisor, abs(atom.dividend.terms.get(variable, 0))) for atom in quotients(forms)]
    factors = {divisor // step for divisor, step in steps if step and divisor % step == 0}
    dividing = (factor for factor in factors if variable.extent % factor == 0 == variable.limit % factor)
    return sorted(factor for factor in dividing if 1 < factor < variable.extent)
