"""Launches a dot or a convolution as a tiled matrix product.

Rows, columns and depth are each any number of the nest's variables, so a convolution needs no copy of its
windows. While one step's tiles are multiplied, the next step's are on their way through registers into shared
memory. The operands' producers are evaluated as they are loaded, and a map of the result is the epilogue.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlow.codegen.simt.accesses import below, counting, holds, integer, under, write
from hlow.codegen.simt.layout import digits, heaviest_loads, runs_along, volume
from hlow.codegen.simt.matmul_cores import Core, PlainCore, TensorCore
from hlow.codegen.simt.points import Environment, Points
from hlow.codegen.simt.site import Fusion, Site
from hlow.codegen.simt.tiles import in_chunks
from hlow.hlo.dtypes import DType
from hlow.kernel import formats
from hlow.kernel.ir import BOOL, Value
from hlow.nests import index as ix
from hlow.nests.forms import forms_of, split_factors
from hlow.nests.index import Atom, Index, Var
from hlow.nests.ir import Expr, Load, Nest, reachable, variables_of, work
from hlow.target.gpu import ALIGNMENT, Gpu

_LATENCY_CYCLES = 400  # of one step, however little it does
_RESIDENT_BLOCKS = 4
_LAUNCH_CYCLES = 5000
_BYTES_A_CYCLE = 8  # that memory delivers to each multiprocessor
_MOST_SUM_BYTES = 256  # of one thread's registers
_MOST_LOADED = 32  # elements that one thread holds for the next step
_LEAST_CHUNK_STEPS = 4
_LEAN_EPILOGUE = 6  # the most work in an epilogue that leaves registers for a second block
_ZERO = ix.constant(0)


class _Roles:
    """Sorts a product's variables by the factors that depend on them."""

    def __init__(self, nest: Nest) -> None:
        left, right = nest.reductions[0].values[0].args
        in_left, in_right, forms = variables_of(left), variables_of(right), forms_of(reachable([left]))
        self.batch: list[Var] = []
        self.rows: list[Var] = []
        self.columns: list[Var] = []
        self.depth = [variable for variable in nest.variables if variable in nest.reduced]
        self._grouped: dict[Var, Index] = {}
        for variable in nest.variables:
            if variable in nest.reduced:
                continue
            if variable not in in_right:
                self.rows.append(variable)
            elif variable not in in_left:
                self.columns.append(variable)
            elif not any(self._split(variable, size, forms) for size in split_factors(forms, variable)):
                self.batch.append(variable)

    def _split(self, variable: Var, size: int, left_forms: Sequence[Index]) -> bool:
        """The features of a grouped convolution are a batch of groups, each with its own columns."""
        group, column = Var(variable.extent // size), Var(size)
        whole = ix.of(group) * size + ix.of(column)
        if any({variable, column} & form.substitute({variable: whole}).variables for form in left_forms):
            return False
        self.batch.append(group)
        self.columns.append(column)
        self._grouped[variable] = whole
        return True

    def point(
        self, batch: Index, row: Index = _ZERO, column: Index = _ZERO, k: Index = _ZERO
    ) -> dict[Atom, Index]:
        at = (
            digits(batch, self.batch)
            | digits(row, self.rows)
            | digits(column, self.columns)
            | digits(k, self.depth)
        )
        return at | {variable: whole.substitute(at) for variable, whole in self._grouped.items()}


class _Schedule(NamedTuple):
    core: Core
    chunks: int  # blocks that share the depth of one tile
    steps: int  # in each of them


def _fits(core: Core, gpu: Gpu) -> bool:
    sum_bytes = core.rows * core.columns * max(core.dtype.itemsize, 4) // core.threads
    return (
        sum_bytes <= min(_MOST_SUM_BYTES, 2 * gpu.vector_registers)  # half of a thread's registers
        and (core.rows + core.columns) * core.depth <= _MOST_LOADED * core.threads
        and core.threads <= gpu.max_threads
        and core.most_shared_bytes <= gpu.shared_bytes
    )


def _cycles(schedule: _Schedule, roles: _Roles, gpu: Gpu) -> float:
    """A rough model, which weighs reuse within a tile against keeping the device busy."""
    core, chunks, steps = schedule
    batch, rows, columns = map(volume, (roles.batch, roles.rows, roles.columns))
    tiles = batch * math.ceil(rows / core.rows) * math.ceil(columns / core.columns)
    turns = math.ceil(tiles * chunks / gpu.multiprocessors)
    products = core.rows * core.columns + core.LOAD_COST * (core.rows + core.columns)
    busy = products * core.depth / core.PRODUCTS_A_CYCLE
    step = max(turns * busy, math.ceil(turns / _RESIDENT_BLOCKS) * _LATENCY_CYCLES + busy)
    # Each chunk writes four bytes for each result, which a second launch reads.
    moving_shares = 8 * chunks * batch * rows * columns / (_BYTES_A_CYCLE * gpu.multiprocessors)
    return (steps + 1) * step + (_LAUNCH_CYCLES + moving_shares if chunks > 1 else 0)


def _schedule(roles: _Roles, kind: type[Core], dtype: DType, gpu: Gpu) -> _Schedule | None:
    depth, schedules = volume(roles.depth), []
    for height, width in itertools.product(kind.ROW_SPLITS, kind.COLUMN_SPLITS):
        core = kind(dtype, height, width)
        if _fits(core, gpu):
            most_chunks = max(depth // (_LEAST_CHUNK_STEPS * core.depth), 1)
            for chunks in (1 << n for n in range(most_chunks.bit_length())):
                schedules.append(_Schedule(core, chunks, math.ceil(depth / core.depth / chunks)))
    return min(schedules, key=lambda schedule: _cycles(schedule, roles, gpu), default=None)


class _Loader:
    """Brings one operand's tiles into its panel, with neighbouring threads along its contiguous side."""

    def __init__(
        self, site: Site, roles: _Roles, core: Core, factor: Expr, role: str, batch: Index, tile: Index
    ):
        self.site, self.roles, self.factor, self.role, self.batch = site, roles, factor, role, batch
        variables, side = (roles.rows, core.rows) if role == "row" else (roles.columns, core.columns)
        self.first, self.lines, self.depth = tile * side, volume(variables), volume(roles.depth)
        self.is_depth_minor = runs_along(heaviest_loads(reachable([factor])), roles.depth, variables)
        self.panel = core.panel(site, side, self.is_depth_minor)
        fast, extent = (core.depth, self.depth) if self.is_depth_minor else (side, self.lines)
        count = side * core.depth // core.threads
        self.run = math.gcd(ALIGNMENT // core.element.nbytes, count, extent)
        positions = [(site.thread + n * core.threads) * self.run for n in range(count // self.run)]
        pairs = [(position // fast, position % fast) for position in positions]
        # The line and the k at which each of this thread's runs starts.
        self.places = pairs if self.is_depth_minor else [pair[::-1] for pair in pairs]

    @property
    def is_lean(self) -> bool:
        """Whether it only copies whole vectors, from addresses that take no division or test."""
        load, panel = self.factor, self.panel
        if not isinstance(load, Load) or load.tests or self.lines % panel.side or self.depth % panel.depth:
            return False
        address = load.array.address(load.indices)
        least, *others = sorted(address.terms.values())
        is_plain = len(self.roles.depth) == 1 and all(isinstance(atom, Var) for atom in address.terms)
        return is_plain and least == 1 and math.gcd(self.run, address.offset, *others) == self.run

    def _lanes(self, line: Index, k: Index) -> list[tuple[Index, Index]]:
        return [(line, k + n) if self.is_depth_minor else (line + n, k) for n in range(self.run)]

    def _held_below(self, index: Index, extent: int, run: int) -> Index:
        """Beyond the operand's edge, its last run is loaded again."""
        if index.high < extent:
            return index
        b = self.site.b
        return below(b.op("smin", integer(b, index // run), extent // run - 1), extent // run) * run

    def fetch(self, step: Index) -> Points:
        """Starts the loads. Nothing is computed from them yet, so the thread does not wait."""
        line_run, depth_run = (1, self.run) if self.is_depth_minor else (self.run, 1)
        environments = []
        for line, k in self.places:
            line = self._held_below(self.first + line, self.lines, line_run)
            k = self._held_below(step * self.panel.depth + k, self.depth, depth_run)
            for x, y in self._lanes(line, k):
                environments.append(self.roles.point(self.batch, **{self.role: x, "k": y}))
        points = Points(self.site, environments)
        for expr in reachable([self.factor]):
            if isinstance(expr, Load):
                points.values(expr)
        return points

    def put(self, step: Index, fetched: Points, stage: Index) -> None:
        """Beyond the depth both operands must be zero, as either might hold an infinity."""
        b, panel = self.site.b, self.panel
        stored = iter([formats.encode(b, x, self.factor.dtype) for x in fetched.values(self.factor)])
        addresses, values = [], []
        for line, k in self.places:
            exists = holds(b, [self.depth - 1 - (step * panel.depth + k)])
            for lane, x in zip(self._lanes(line, k), stored):
                addresses.append(panel.address(stage, *lane))
                values.append(b.select(b.coerce(exists, BOOL), x, 0))
        write(b, panel.pointer, addresses, values)


def _multiply(site: Site, core: Core, loaders: Sequence[_Loader], first: Index, steps: int) -> None:
    b, (left, right) = site.b, loaders
    core.start(site)
    for loader, points in [(loader, loader.fetch(first)) for loader in loaders]:
        loader.put(first, points, _ZERO)
    b.barrier()
    if steps == 1:
        return core.multiply(site, left.panel, right.panel, _ZERO)
    with counting(b, steps) as step:
        number = integer(b, step)
        following, stage = below(b.op("smin", number + 1, steps - 1), steps), below(number & 1, 2)
        fetched = [loader.fetch(first + following) for loader in loaders]
        core.multiply(site, left.panel, right.panel, stage)
        for loader, points in zip(loaders, fetched):
            loader.put(first + following, points, 1 - stage)
        b.barrier()


class _Output:
    """Stores the sums, or hands them to the next nest if that is a map of them, element for element."""

    def __init__(self, fusion: Fusion, nest: Nest, later: Sequence[Nest]) -> None:
        (self.reduction,), (self.array,) = nest.reductions, nest.reductions[0].arrays
        kept = [variable for variable in nest.variables if variable not in nest.reduced]
        self.epilogue = later[0] if later and self._is_epilogue(later[0], kept) else Nest([])
        self.later = list(later[bool(self.epilogue.stores) :])
        self.same = dict(zip(self.epilogue.variables, kept))
        self.loads = [x for x in self.epilogue.expressions() if isinstance(x, Load) and x.array is self.array]
        is_read_later = any(array is self.array for each in self.later for array, _ in each.reads())
        self.is_stored = self.array in fusion.places or is_read_later or not self.epilogue.stores

    def _is_epilogue(self, nest: Nest, kept: Sequence[Var]) -> bool:
        if nest.reductions or nest.serial or [v.extent for v in nest.variables] != [v.extent for v in kept]:
            return False
        same: Environment = dict(zip(nest.variables, map(ix.of, kept)))
        reads = [indices for array, indices in nest.reads() if array is self.array]
        return all(tuple(i.substitute(same) for i in indices) == self.reduction.indices for indices in reads)

    def emit(self, site: Site, environments: Sequence[Environment], sums: list[Value]) -> None:
        points = Points(
            site, [{**at, **{ours: at[v] for ours, v in self.same.items()}} for at in environments]
        )
        points.known |= dict.fromkeys(self.loads, sums)
        points.store_all(self.epilogue.stores)
        if self.is_stored:
            points.store(self.array, self.reduction.indices, sums)


def _factors(nest: Nest, gpu: Gpu) -> tuple[type[Core], Sequence[Expr]]:
    assert (product := nest.reductions[0].product)
    return TensorCore if product.unit.instruction == "mma" else PlainCore, product.args


def launch_matmul(fusion: Fusion, nests: Sequence[Nest]) -> list[Nest] | None:
    """Launches the first nest, and gives what is left to launch; or None, if plain loops would do better."""
    (nest, *later), gpu = nests, fusion.gpu
    roles, (kind, factors) = _Roles(nest), _factors(nest, gpu)
    rows, columns = volume(roles.rows), volume(roles.columns)
    schedule = _schedule(roles, kind, factors[0].dtype, gpu) if min(rows, columns) > 1 else None
    if not schedule:
        return None
    core, chunks, finals = schedule.core, Var(schedule.chunks), []
    if chunks.extent > 1:
        nest, final = in_chunks(nest, chunks)
        finals, later = [final, *later], []
    output = _Output(fusion, nest, later)
    site = Site(fusion, [nest, output.epilogue], core.threads)
    grid = [
        chunks,
        Var(volume(roles.batch)),
        Var(math.ceil(rows / core.rows)),
        Var(math.ceil(columns / core.columns)),
    ]
    b = site.b
    chunk, batch, down, across = digits(below(b.block_id, volume(grid)), grid).values()
    sides = zip(factors, ("row", "column"), (down, across))
    loaders = [_Loader(site, roles, core, factor, role, batch, tile) for factor, role, tile in sides]
    _multiply(site, core, loaders, chunk * schedule.steps, schedule.steps)

    for row, column, sums in core.sums():
        row, run = down * core.rows + row, math.gcd(len(sums), columns)
        for n in range(0, len(sums), run):
            first = across * core.columns + column + n
            with under(b, holds(b, [rows - 1 - row, columns - 1 - first])):
                points = [roles.point(batch, row, first + lane) | {chunks: chunk} for lane in range(run)]
                output.emit(site, points, sums[n : n + run])
    # A second block works while the first waits at its barrier, but leaves few registers to spare.
    is_lean = work(output.epilogue.expressions()) <= _LEAN_EPILOGUE and all(x.is_lean for x in loaders)
    is_lean &= any(x.is_depth_minor == x.panel.is_depth_minor for x in loaders)
    b.launch(volume(grid), resident=2 if is_lean else 1)
    return finals + output.later
