"""What a matmul costs beyond its arithmetic when it is cut into tiles of a given size."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from hlow.codegen.simd.factors import main_load
from hlow.codegen.simd.matmul import BLOCK_DEPTH, STREAMED_ROWS, room_to_keep
from hlow.nests.index import Var
from hlow.nests.ir import Array, Expr, Load, Nest, Packed, variables_of
from hlow.target.machine import Machine

# Cycles for each vector of a factor that a tile takes in.
_STREAMED, _FETCHED, _PACKED, _TRANSPOSED = 0.4, 1.2, 3.5, 7.0
_CALL_CYCLES = 60
# To start on another row of a factor that comes from memory. A few rows are too little work to hide it.
_PAGE_CYCLES, _STREAMED_PAGE_CYCLES = 40, 300


def _runs_along(factor: Expr, variables: Collection[Var]) -> bool:
    terms = load.array.address(load.indices).terms if (load := main_load(factor)) else {}
    steps = (1, len(factor.args)) if isinstance(factor, Packed) else (1,)
    return any(terms.get(variable) in steps for variable in variables)


class MatmulCost:
    def __init__(self, nest: Nest, scratch: Collection[Array], machine: Machine) -> None:
        self.nest, self.machine = nest, machine
        left, right = nest.reductions[0].values[0].args
        in_left, in_right = variables_of(left), variables_of(right)
        *others, self.minor = (variable for variable in nest.variables if variable not in nest.reduced)
        self.rows = [variable for variable in others if variable not in in_right]
        self.columns = [v for v in others if v in in_right and v not in in_left] + [self.minor]
        self.batch = [v for v in others if v in in_right and v in in_left]
        self.itemsize, self.depth = left.dtype.itemsize, math.prod(v.extent for v in nest.reduced)
        assert nest.reductions[0].product
        unit = nest.reductions[0].product.unit
        self.lanes = unit.lanes(machine)
        self.width = unit.panel_width(machine, math.prod(v.extent for v in self.rows), self.minor.extent)
        self.block_depth = min(self.depth, BLOCK_DEPTH)
        is_near = isinstance(left, Load) and left.array in scratch
        self.left_cost = 0 if is_near else _FETCHED if _runs_along(left, nest.reduced) else _TRANSPOSED
        self.right_cost = _PACKED if _runs_along(right, [self.minor]) else _TRANSPOSED
        is_large = self.depth * self.minor.extent * self.itemsize > 2 * machine.l2_bytes
        self.is_right_far = is_large and self.right_cost == _PACKED

    def cycles(self, sizes: Mapping[Var, int]) -> float:
        """For the whole matmul. Variables that `sizes` leaves out are not cut."""

        def volume(variables: Sequence[Var]) -> int:
            return math.prod([sizes.get(variable, variable.extent) for variable in variables])

        machine, rows, columns = self.machine, volume(self.rows), volume(self.columns)
        all_rows = math.prod(variable.extent for variable in self.rows)
        reuse, kept_bytes, right_cost = rows, volume(self.batch) * columns * self.depth * self.itemsize, 0.0
        if rows < all_rows and kept_bytes <= room_to_keep(self.nest, machine):
            tiles = math.prod(v.extent for v in self.batch + self.columns) / volume(self.batch) / columns
            reuse = max(int(all_rows / max(machine.cores / tiles, 1)), rows)
            right_cost = (_STREAMED if kept_bytes < machine.l2_bytes / 2 else _FETCHED) * (
                1 / rows + 1 / reuse
            )
        # These are cycles for each vector multiply-add.
        full, rest = divmod(all_rows, rows)
        padded = [
            (full * -(-rows // height) - (-rest // height)) * height * slow for height, slow in _HEIGHTS
        ]
        cost = 0.5 * min(padded) / all_rows
        cost += self.right_cost / reuse + right_cost + self.left_cost / columns
        if self.is_right_far:
            page_cycles = _STREAMED_PAGE_CYCLES if all_rows <= STREAMED_ROWS else _PAGE_CYCLES
            cost += page_cycles / (reuse * min(sizes.get(self.minor, self.minor.extent) / self.lanes, 128))
        cost += _CALL_CYCLES / (rows * self.block_depth * self.width / self.lanes)
        if rows * self.block_depth * self.itemsize > 0.6 * machine.l2_bytes:
            cost += _STREAMED / self.width
        return cost * math.prod(variable.extent for variable in self.nest.variables) / self.lanes


_HEIGHTS = (6, 1), (5, 1.03), (4, 1.08)
