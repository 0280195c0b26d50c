"""Runs a dot or a convolution as a tiled matrix product.

While one step's panels are multiplied, the next step's are on their way through registers into shared memory.
The factors' producers are evaluated as they are loaded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlow.codegen.indices import Environment
from hlow.codegen.simt.accesses import below, counting, digits, holds, integer, under, write
from hlow.codegen.simt.kernels import NestsTask
from hlow.codegen.simt.matmul_cores import CORES, Core, DoubleBuffer
from hlow.codegen.simt.points import Points
from hlow.kernel import formats
from hlow.kernel.ir import BOOL, Value
from hlow.nests.index import ZERO, Atom, Index, unravel, volume
from hlow.nests.ir import Expr, Load, reachable
from hlow.nests.products import product_of
from hlow.schedule.simt.matmul import MatmulLaunch


class _Loader:
    """Brings one factor into its panel. The block's lines, which are rows or columns, start at `first`."""

    def __init__(
        self,
        b: NestsTask,
        stages: DoubleBuffer,
        factor: Expr,
        first: Index,
        size: tuple[int, int],
        point: Callable[[Index, Index], Environment],
    ) -> None:
        """`size` and `point` are of a line and a k."""
        self.b, self.stages, self.factor, self.first, self.point = b, stages, factor, first, point
        self.lines, self.depth = size
        self.panel = panel = stages.panel
        self.run, self.is_along_depth = panel.run, panel.is_loaded_along_depth
        threads = b.threads
        runs = panel.side * panel.depth // threads // self.run
        positions = [(b.thread + n * threads) * self.run for n in range(runs)]
        fast = panel.depth if self.is_along_depth else panel.side
        pairs = [(position // fast, position % fast) for position in positions]
        # The line and the k at which each of this thread's runs starts.
        self.places = pairs if self.is_along_depth else [pair[::-1] for pair in pairs]

    def _lanes(self, line: Index, k: Index) -> list[tuple[Index, Index]]:
        return [(line, k + n) if self.is_along_depth else (line + n, k) for n in range(self.run)]

    def _held_below(self, index: Index, extent: int, run: int) -> Index:
        """Beyond the operand's edge, its last run is loaded again."""
        if index.high < extent:
            return index
        b = self.b
        return below(b.op("smin", integer(b, index // run), extent // run - 1), extent // run) * run

    def fetch(self, step: Index) -> Points:
        """Starts the loads. Nothing is computed from them yet, so the thread does not wait."""
        line_run, depth_run = (1, self.run) if self.is_along_depth else (self.run, 1)
        environments = []
        for line, k in self.places:
            line = self._held_below(self.first + line, self.lines, line_run)
            k = self._held_below(step * self.panel.depth + k, self.depth, depth_run)
            environments += [self.point(*lane) for lane in self._lanes(line, k)]
        points = Points(self.b, environments)
        for expr in reachable([self.factor]):
            if isinstance(expr, Load):
                points.values(expr)
        return points

    def put(self, step: Index, fetched: Points, stage: Index) -> None:
        """Beyond the depth both operands must be zero, as either might hold an infinity."""
        b = self.b
        stored = iter([formats.encode(b, x, self.factor.dtype) for x in fetched.values(self.factor)])
        addresses, values = [], []
        for line, k in self.places:
            exists = holds(b, [self.depth - 1 - (step * self.panel.depth + k)])
            for lane, x in zip(self._lanes(line, k), stored):
                addresses.append(self.stages.address(stage, *lane))
                values.append(b.select(b.coerce(exists, BOOL), x, 0))
        write(b, self.stages.pointer, addresses, values)


def _multiply(b: NestsTask, core: Core, loaders: Sequence[_Loader], first: Index, steps: int) -> None:
    for loader, points in [(loader, loader.fetch(first)) for loader in loaders]:
        loader.put(first, points, ZERO)
    b.barrier()
    if steps == 1:
        return core.multiply(ZERO)
    with counting(b, steps) as step:
        number = integer(b, step)
        following, stage = below(b.op("smin", number + 1, steps - 1), steps), below(number & 1, 2)
        fetched = [loader.fetch(first + following) for loader in loaders]
        core.multiply(stage)
        for loader, points in zip(loaders, fetched):
            loader.put(first + following, points, 1 - stage)
        b.barrier()


def _finish(
    b: NestsTask, launch: MatmulLaunch, environments: Sequence[Environment], sums: list[Value]
) -> None:
    """Hands these sums to the epilogue, and stores them if something else reads them."""
    nest, *epilogue = launch.nests
    (reduction,), (array,) = nest.reductions, nest.reductions[0].arrays
    same = {ours: theirs for each in epilogue for ours, theirs in zip(each.variables, nest.kept)}
    points = Points(b, [{**at, **{ours: at[v] for ours, v in same.items()}} for at in environments])
    for each in epilogue:
        points.known |= {x: sums for x in each.expressions if isinstance(x, Load) and x.array is array}
        points.store_all(each.stores)
    if launch.stores_sums:
        points.store(array, reduction.indices, sums)


def emit_matmul(b: NestsTask, launch: MatmulLaunch) -> None:
    tile = launch.tile
    batches, rows, columns, depth = map(volume, launch.roles)
    sizes = launch.split_k, batches, math.ceil(rows / tile.rows), math.ceil(columns / tile.columns)
    chunk, batch, down, across = unravel(below(b.block_id, launch.blocks), sizes)
    first_row, first_column = down * tile.rows, across * tile.columns

    def point(row: Index, column: Index, k: Index) -> Environment:
        at: dict[Atom, Index] = {launch.chunk: chunk}
        for position, variables in zip((batch, row, column, k), launch.roles):
            at |= digits(position, variables)
        return at | {variable: whole.substitute(at) for variable, whole in launch.grouped.items()}

    core = CORES[launch.unit.instruction](b, launch)
    left, right = product_of(launch.nests[0]).args
    loaders = [
        _Loader(b, core.left, left, first_row, (rows, depth), lambda i, k: point(i, ZERO, k)),
        _Loader(b, core.right, right, first_column, (columns, depth), lambda j, k: point(ZERO, j, k)),
    ]
    _multiply(b, core, loaders, chunk * launch.steps, launch.steps)

    for own_row, own_column, sums in core.sums():
        row = first_row + own_row
        run = math.gcd(len(sums), columns)  # These are all within the matrix, or none.
        for n in range(0, len(sums), run):
            column = first_column + own_column + n
            with under(b, holds(b, [rows - 1 - row, columns - 1 - column])):
                points = [point(row, column + lane, ZERO) for lane in range(run)]
                _finish(b, launch, points, sums[n : n + run])
