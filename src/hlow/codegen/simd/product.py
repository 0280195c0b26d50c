"""A dot or convolution within one tile: its two factors, and its axes sorted into roles.

Rows are the axes that the right factor ignores, the column is the result's minor axis, the depth is summed,
and the rest are further columns or a batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from hlow.codegen.simd.axes import Axis, blocks
from hlow.codegen.simd.factors import as_plain_load, main_load
from hlow.codegen.simd.points import Site
from hlow.kernel import formats
from hlow.nests.forms import forms_of
from hlow.nests.index import Index, Var
from hlow.nests.ir import Expr, Load, Nest, reachable


class Product:
    def __init__(self, site: Site, nest: Nest) -> None:
        self.site, self.b = site, site.b
        (self.reduction,) = nest.reductions
        self.left, self.right = (as_plain_load(site, x) for x in self.reduction.values[0].args)
        assert self.reduction.product
        self.unit = self.reduction.product.unit
        self.total = formats.storage_type(self.reduction.product.dtype)
        self.source = main_load(self.right)
        self.element = formats.storage_type(self.left.dtype)
        self.target = site.loops.address(self.reduction.arrays[0], self.reduction.indices)
        in_left, in_right = self._variables(self.left), self._variables(self.right)
        *others, self.column = (axis for axis in site.loops.axes if axis.role == "parallel")
        self.depths = [axis for axis in site.loops.axes if axis.role == "reduced"]
        self.rows = [axis for axis in others if axis.variable not in in_right]
        self.batch = [axis for axis in others if axis.variable in in_right & in_left]
        self.outer_columns = [axis for axis in others if axis.variable in in_right - in_left]
        self.all_rows = math.prod(axis.variable.extent for axis in self.rows)
        self.has_minor_column = (
            self.column.variable not in in_left and self.target.stride(self.column.variable) == 1
        )

    def _variables(self, expr: Expr) -> frozenset[Var]:
        return frozenset().union(
            *(self.site.loops.bound(form).variables for form in forms_of(reachable([expr])))
        )

    def _address(self, expr: Expr | None) -> Index | None:
        if not isinstance(expr, Load) or expr.tests:
            return None
        return self.site.loops.address(expr.array, expr.indices)

    @contextmanager
    def _depth_blocks(self, sizes: Sequence[int]) -> Iterator[list[Axis]]:
        with ExitStack() as stack:
            yield [stack.enter_context(blocks(self.b, axis, size)) for axis, size in zip(self.depths, sizes)]
