"""How a nest's loops run through memory, which decides what neighbouring threads should do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from hlow.hlo.dtypes import DType
from hlow.nests import index as ix
from hlow.nests.index import Var, volume
from hlow.nests.ir import Clamped, Expr, Load, Nest, work
from hlow.schedule.simt.launch import THREADS, power_below
from hlow.target.gpu import Gpu

EXCHANGE_SHARE = 4  # a team's exchanges may take one part in this many of shared memory
_SHORT_REDUCTION = 16  # one thread does better than a team
_VECTOR_WORK = 400  # instructions for all the lanes of a vector
_MOST_LANES = 8


def step(load: Load, variable: Var) -> float:
    """How many elements the variable's first step moves the load; infinite if none, or if the data decide."""
    address = load.array.address(load.indices)
    if any(isinstance(atom, Clamped) and variable in atom.variables for atom in address.terms):
        return math.inf
    first = address.map_atoms(lambda atom: ix.constant(0))
    second = address.map_atoms(lambda atom: ix.constant(1 if atom is variable else 0))
    return abs(second.offset - first.offset) or math.inf


def heaviest_loads(expressions: Iterable[Expr]) -> list[Load]:
    """Those that bring in at least half as many elements as any, the largest first."""
    sizes = {
        load: min(volume(load.array.address(load.indices).variables), load.array.shape.size)
        for load in expressions
        if isinstance(load, Load)
    }
    most = max(sizes.values(), default=0)
    return sorted((load for load in sizes if 2 * sizes[load] >= most), key=lambda load: -sizes[load])


def runs_along(loads: Sequence[Load], these: Iterable[Var], others: Iterable[Var]) -> bool:
    """Whether the first load moves least along one of these variables."""
    ours, theirs = (
        min((step(load, v) for load in loads[:1] for v in variables), default=math.inf)
        for variables in (these, others)
    )
    return ours < theirs


def _overlapping(nest: Nest) -> frozenset[Var]:
    """The variables of a scatter's window along which two updates can overlap in part."""
    moved = [
        i for store in nest.stores for i in store.indices if any(isinstance(a, Clamped) for a in i.terms)
    ]
    return frozenset(a for index in moved for a in index.terms if isinstance(a, Var) and nest.serial)


def register_bytes(dtype: DType) -> int:
    """In registers, a narrow float is an f32."""
    return 4 if dtype.is_narrow_float else dtype.itemsize


class NestTraits:
    """Points that differ in a `parallel` variable are independent; `ordered` ones feed the same results."""

    def __init__(self, nest: Nest, gpu: Gpu) -> None:
        self.nest = nest
        ordered = nest.reduced | nest.serial | _overlapping(nest)
        self.ordered = [variable for variable in nest.variables if variable in ordered]
        self.parallel = [variable for variable in nest.variables if variable not in ordered]
        self.length = volume(self.ordered)
        expressions = nest.expressions
        self.work = work(expressions) + 1
        loads = heaviest_loads(expressions)

        # For each thread, as it exchanges the totals of one reduction.
        self.exchanged_bytes = max(
            (sum(register_bytes(x.dtype) for x in each.values) for each in nest.reductions), default=0
        )
        widest_block = 2 * THREADS
        has_room = 0 < self.exchanged_bytes * widest_block <= gpu.shared_bytes / EXCHANGE_SHARE
        commutes = all(reduction.can_reorder for reduction in nest.reductions)
        can_share = self.length > _SHORT_REDUCTION and has_room and commutes
        # Whether a team of threads may share the ordered points. It is of neighbours if that coalesces loads.
        self.is_team_adjacent = can_share and (not self.parallel or runs_along(loads, ordered, self.parallel))
        self.has_team = self.is_team_adjacent or can_share and not nest.is_running

        arrays = [load.array for load in loads] + [store.array for store in nest.stores]
        self.itemsize = max((array.shape.dtype.itemsize for array in arrays), default=4)
        self.lanes = power_below(min(gpu.vector_bytes / self.itemsize, _VECTOR_WORK / self.work, _MOST_LANES))
