"""Sorts the loops of a sum of products into a batch of [rows, depth] @ [depth, columns]."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from hlow.nests.index import Var
from hlow.nests.ir import Nest, Product, variables_of


def product_of(nest: Nest) -> Product:
    """The term of a dot or a convolution."""
    (reduction,) = nest.reductions
    assert reduction.product
    return reduction.product


class Roles(NamedTuple):
    """Each keeps the order of the loops."""

    batch: list[Var]  # Both factors move along these,
    rows: list[Var]  # the right one does not,
    columns: list[Var]  # only the right one does,
    depth: list[Var]  # and these are summed.

    @staticmethod
    def of(nest: Nest) -> Roles:
        return Roles.sort(nest.variables, nest.reduced, *map(variables_of, product_of(nest).args))

    @staticmethod
    def sort(
        variables: Sequence[Var], reduced: Collection[Var], left: Collection[Var], right: Collection[Var]
    ) -> Roles:
        roles = Roles([], [], [], [])
        for variable in variables:
            if variable in reduced:
                roles.depth.append(variable)
            elif variable not in right:
                roles.rows.append(variable)
            else:
                (roles.batch if variable in left else roles.columns).append(variable)
        return roles

    def with_column(self, minor: Var) -> Roles:
        """With this variable as the last of the columns, whatever it was."""
        batch, rows, columns, depth = ([v for v in role if v is not minor] for role in self)
        return Roles(batch, rows, [*columns, minor], depth)
