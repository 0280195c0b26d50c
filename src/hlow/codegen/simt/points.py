"""Evaluates a nest's expressions at several points of its loops together, in one thread."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.codegen.indices import Environment, run_time
from hlow.codegen.simt.accesses import Guard, holds, integer, read, write
from hlow.codegen.simt.kernels import NestsTask
from hlow.hlo import ops
from hlow.kernel import elementwise, formats
from hlow.kernel.ir import I32, I64, Value
from hlow.nests.index import Atom, Index
from hlow.nests.ir import (
    Apply,
    Array,
    Choose,
    Clamped,
    Constant,
    Expr,
    Indices,
    Load,
    Store,
    Tests,
    unevaluated,
)


class Points:
    """Every variable must be within its range at every point. Results have one entry for each point."""

    def __init__(self, b: NestsTask, environments: Sequence[Environment]) -> None:
        self.b, self.environments = b, environments
        self.known: dict[Expr, list[Value]] = {}
        self._data: dict[tuple[Value, int, int], Index] = {}
        self._guards: dict[Tests, list[Guard]] = {}

    def resolve(self, index: Index) -> list[Index]:
        """An index over the nest's variables, as one over run-time values."""
        return [self._resolve_at(index, point) for point in range(len(self.environments))]

    def _resolve_at(self, index: Index, point: int) -> Index:
        known = self.environments[point]
        return index.map_atoms(lambda atom: known.get(atom) or self._clamped(atom, point))

    def _clamped(self, atom: Atom, point: int) -> Index:
        assert isinstance(atom, Clamped), atom
        b, x = self.b, self.values(atom.value)[point]
        key = x, atom.low, atom.high
        if key not in self._data:
            is_signed = atom.value.dtype.kind == "signed"
            x = b.resize(x, I64 if x.type.bits == 64 or atom.high >> 31 else I32, is_signed)
            x = b.clamp_index(x, atom.low, atom.high, is_signed)
            self._data[key] = run_time(x, atom.low, atom.high)
        return self._data[key]

    def guards(self, tests: Tests) -> list[Guard]:
        if tests not in self._guards:
            resolved = [self.resolve(test) for test in tests]
            points = range(len(self.environments))
            self._guards[tests] = [holds(self.b, [test[n] for test in resolved]) for n in points]
        return self._guards[tests]

    def addresses(self, array: Array, indices: Indices) -> list[Index]:
        return self.resolve(self.b.address(array, indices))

    def load(self, array: Array, indices: Indices, tests: Tests = ()) -> list[Value]:
        b, dtype = self.b, array.shape.dtype
        stored = read(
            self.b,
            b.pointer(array),
            formats.storage_type(dtype),
            self.addresses(array, indices),
            self.guards(tests),
            since=None if array.is_updated else b.since,
            readable=0 if array in b.written else array.shape.size,
        )
        return [formats.decode(self.b, x, dtype) for x in stored]

    def store(self, array: Array, indices: Indices, values: Sequence[Value], tests: Tests = ()) -> None:
        outer, self.b.origin = self.b.origin, array.origin or self.b.origin
        stored = [formats.encode(self.b, x, array.shape.dtype) for x in values]
        write(self.b, self.b.pointer(array), self.addresses(array, indices), stored, self.guards(tests))
        self.b.origin = outer

    def store_all(self, stores: Sequence[Store]) -> None:
        """All loads come before all stores, as results may overwrite operands."""
        for store, values in [(store, self.values(store.value)) for store in stores]:
            self.store(store.array, store.indices, values, store.tests)

    def values(self, root: Expr) -> list[Value]:
        outer = self.b.origin
        for expr in unevaluated(root, self.known, self._arguments):
            self.b.origin = expr.origin or outer
            self.known[expr] = self._compute(expr)
        self.b.origin = outer
        return self.known[root]

    def _arguments(self, expr: Expr) -> Sequence[Expr]:
        """A choice that no point can take is not evaluated."""
        if not isinstance(expr, Choose):
            return expr.args
        guards = self.guards(expr.tests)
        return [arg for arg, never in zip(expr.args, (False, True)) if any(g is not never for g in guards)]

    def _compute(self, expr: Expr) -> list[Value]:
        b, known = self.b, self.known
        if isinstance(expr, Apply):
            source, operands = expr.args[-1].dtype, list(zip(*(known[arg] for arg in expr.args)))
            results = {
                args: elementwise.apply(b, expr.op, expr.attrs, source, expr.dtype, args)
                for args in dict.fromkeys(operands)
            }
            return [results[args] for args in operands]
        if isinstance(expr, Load):
            return self.load(expr.array, expr.indices, expr.tests)
        if isinstance(expr, Constant):
            return [formats.constant(b, expr.value, expr.dtype)] * len(self.environments)
        if isinstance(expr, Choose):
            return [self._choice(expr, guard, n) for n, guard in enumerate(self.guards(expr.tests))]
        type = formats.compute_type(expr.dtype)
        return [b.resize(integer(b, index), type, True) for index in self.resolve(expr.indices[0])]

    def _choice(self, expr: Choose, guard: Guard, point: int) -> Value:
        if isinstance(guard, bool):
            return self.known[expr.args[not guard]][point]
        choices = [self.known[arg][point] for arg in expr.args]
        return elementwise.apply(self.b, ops.SELECT, {}, expr.dtype, expr.dtype, [guard, *choices])
