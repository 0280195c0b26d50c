"""LAPACK's potrf, getrf and trsm. A block works through a matrix in place, one column after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hlow.codegen.indices import divide, wide
from hlow.codegen.simt.kernels import GridKernel, GridTask
from hlow.hlo.shapes import ceil_div
from hlow.kernel.formats import storage_type
from hlow.kernel.ir import I32, Type, Value
from hlow.schedule.simt.library.calls import BlockFactorisation

Number = list[Value]  # the real part, and then the imaginary one if it has that


def _conjugate(x: Number) -> Number:
    return [x[0], *(-part for part in x[1:])]


def _minus_product(total: Number, x: Number, y: Number) -> Number:
    b = total[0].builder
    real = b.op("muladd", -x[0], y[0], total[0])
    if len(total) == 1:
        return [real]
    return [
        b.op("muladd", x[1], y[1], real),
        b.op("muladd", -x[1], y[0], b.op("muladd", -x[0], y[1], total[1])),
    ]


def _magnitude(x: Number) -> Value:
    """What LAPACK chooses pivots by."""
    sizes = [part.builder.op("fabs", part) for part in x]
    return sum(sizes[1:], sizes[0])


def _quotient(x: Number, y: Number) -> Number:
    if len(y) == 1:
        return [part / y[0] for part in x]
    size = _magnitude(y)
    real, imag = y[0] / size, y[1] / size
    norm = (real * real + imag * imag) * size
    return [(x[0] * real + x[1] * imag) / norm, (x[1] * real - x[0] * imag) / norm]


class _Matrix(NamedTuple):
    start: Value
    type: Type  # with a lane for each part
    steps: tuple[int, int]

    @property
    def transposed(self) -> _Matrix:
        return self._replace(steps=self.steps[::-1])

    def _index(self, row: Value, column: Value) -> Value:
        return (row * self.steps[0] + column * self.steps[1]) * self.type.lanes

    def get(self, row: Value, column: Value) -> Number:
        b = self.start.builder
        parts = b.load(self.type, self.start, self._index(row, column))
        return [b.extract(parts, lane) for lane in range(self.type.lanes)]

    def put(self, row: Value, column: Value, x: Number) -> None:
        b = self.start.builder
        parts = b.constant(0, self.type)
        for lane, part in enumerate(x):
            parts = b.insert(parts, part, lane)
        b.store(parts, self.start, self._index(row, column))


class _MatrixTask(GridTask):
    """Its threads form a rectangle that is `width` across."""

    def __init__(self, kernel: GridKernel, schedule: BlockFactorisation) -> None:
        super().__init__(kernel, schedule.routine, schedule)
        problem = schedule.problem
        self.facts, self.searchers = problem.facts, schedule.searchers
        self.width, self.height = schedule.width, schedule.threads // schedule.width
        self.down, self.across = divide(wide(self.thread_id), self.width)
        self.type = storage_type(problem.dtype.real).times(1 + problem.dtype.is_complex)

    def matrix(self, array: Value, item: Value, rows: int, columns: int) -> _Matrix:
        start = self.offset(array, item * (rows * columns * self.type.lanes), self.type)
        return _Matrix(start, self.type, (columns, 1))

    @contextmanager
    def each(self, start: Value | int, stop: int) -> Iterator[Value]:
        with self.loop(wide(self.thread_id) + start, stop, self.threads) as index:
            yield index

    @contextmanager
    def each_cell(self, start: Value, rows: int, columns: int) -> Iterator[tuple[Value, Value]]:
        """Those from row and column `start` on."""
        with (
            self.loop(self.down + start, rows, self.height) as i,
            self.loop(self.across + start, columns, self.width) as j,
        ):
            yield i, j

    @contextmanager
    def steps_with_info(self, count: int, result: int) -> Iterator[tuple[Value, Callable[[Value], None]]]:
        """Yields each step, and a function to say if it failed. The result numbers the first that did."""
        info = self.variable(0, I32)
        with self.loop(0, count) as step:
            number = self.resize(step + 1, I32, False)
            yield step, lambda failed: info.set(self.select(failed & info.get().eq(0), number, info.get()))
        with self.if_(self.thread_id.eq(0)):
            self.store(info.get(), self.result(result), self.block_id)


def _cholesky(b: _MatrixTask) -> None:
    order, lower = b.facts.n, b.facts.uplo == "L"
    a = b.matrix(b.result(), wide(b.block_id), order, order)
    factor = a if lower else a.transposed
    with b.steps_with_info(order, result=1) as (k, fail_if):
        pivot = a.get(k, k)[0]
        fail_if(~(pivot > 0))
        root = b.op("sqrt", pivot)
        with b.each(k + 1, order) as i:
            factor.put(i, k, _quotient(factor.get(i, k), [root]))
        b.barrier()
        with b.if_(b.thread_id.eq(0)):
            a.put(k, k, [root])
        with b.each_cell(k + 1, order, order) as cell:
            i, j = cell if lower else cell[::-1]
            with b.if_(j <= i):
                rest = _minus_product(factor.get(i, j), factor.get(i, k), _conjugate(factor.get(j, k)))
                factor.put(i, j, rest)
        b.barrier()


def _find_pivot(b: _MatrixTask, a: _Matrix, k: Value, rows: int) -> Value:
    """The first row from k on that is largest in column k, in every thread."""
    searchers = b.searchers
    sizes, places = b.shared(b.type.scalar, searchers), b.shared(I32, searchers)
    largest, chosen = b.variable(-1, b.type.scalar), b.variable(b.resize(k, I32, False))

    def consider(size: Value, place: Value) -> None:
        wins = (size > largest.get()) | size.eq(largest.get()) & (place < chosen.get())
        chosen.set(b.select(wins, place, chosen.get()))
        largest.set(b.select(wins, size, largest.get()))

    with b.if_(b.thread_id < searchers):
        with b.loop(k + wide(b.thread_id), rows, searchers) as i:
            consider(_magnitude(a.get(i, k)), b.resize(i, I32, False))
        b.store(largest.get(), sizes, b.thread_id)
        b.store(chosen.get(), places, b.thread_id)
    b.barrier()
    with b.loop(0, searchers) as n:
        consider(b.load(b.type.scalar, sizes, n), b.load(I32, places, n))
    return wide(chosen.get())


def _lu(b: _MatrixTask) -> None:
    rows, columns, steps = b.facts.m, b.facts.n, b.facts.k
    a = b.matrix(b.result(), wide(b.block_id), rows, columns)
    with b.steps_with_info(steps, result=2) as (k, fail_if):
        chosen = _find_pivot(b, a, k, rows)
        with b.if_(b.thread_id.eq(0)):
            b.store(b.resize(chosen + 1, I32, False), b.result(1), wide(b.block_id) * steps + k)
        with b.each(0, columns) as j:
            top, other = a.get(k, j), a.get(chosen, j)
            a.put(k, j, other)
            a.put(chosen, j, top)
        b.barrier()
        pivot = a.get(k, k)
        is_singular = _magnitude(pivot).eq(0)
        fail_if(is_singular)
        with b.if_(~is_singular), b.each(k + 1, rows) as i:
            a.put(i, k, _quotient(a.get(i, k), pivot))
        b.barrier()
        with b.each_cell(k + 1, rows, columns) as (i, j):
            a.put(i, j, _minus_product(a.get(i, j), a.get(i, k), a.get(k, j)))
        b.barrier()


def _triangular_solve(b: _MatrixTask) -> None:
    """Each block has a few right-hand sides. They are divided by the diagonal last, which saves barriers."""
    facts, order, left = b.facts, b.facts.k, b.facts.side == "L"
    sides = facts.n if left else facts.m
    groups = ceil_div(sides, b.width)
    item, group = divide(wide(b.block_id), groups)
    a, x = b.matrix(b.operand(0), item, order, order), b.matrix(b.result(), item, facts.m, facts.n)
    lower, x, side = facts.uplo == "L", x if left else x.transposed, group * b.width + b.across
    if (facts.trans_x != "N") == left:  # x a = b is aᵀ xᵀ = bᵀ.
        a, lower = a.transposed, not lower

    def row_of(step: Value) -> Value:
        return step if lower else order - 1 - step

    def coefficient(i: Value, j: Value) -> Number:
        return _conjugate(a.get(i, j)) if facts.trans_x == "C" else a.get(i, j)

    def solved(i: Value) -> Number:
        return x.get(i, side) if facts.diag == "U" else _quotient(x.get(i, side), coefficient(i, i))

    with b.loop(0, order) as step:
        with b.if_(side < sides):
            known = solved(row_of(step))
            with b.loop(step + b.down + 1, order, b.height) as later:
                i = row_of(later)
                x.put(i, side, _minus_product(x.get(i, side), coefficient(i, row_of(step)), known))
        b.barrier()
    with b.if_(side < sides), b.loop(b.down, order, b.height) as i:
        x.put(i, side, solved(i))


_ROUTINES = {"potrf": _cholesky, "getrf": _lu, "trsm": _triangular_solve}


def emit_factorisation(kernel: GridKernel, schedule: BlockFactorisation) -> None:
    b = _MatrixTask(kernel, schedule)
    _ROUTINES[schedule.routine](b)
    b.launch()
