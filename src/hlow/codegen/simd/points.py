"""Evaluates a nest's expressions at one point of its loops, a vector of lanes at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlow.codegen.indices import Environment, RunTime, run_time
from hlow.codegen.kernels import Task
from hlow.codegen.simd import strided
from hlow.codegen.simd.codes import Coded, Codes
from hlow.codegen.simd.spans import Span, Spans
from hlow.hlo import dtypes, ops
from hlow.kernel import elementwise, formats
from hlow.kernel.ir import I8, I16, I32, I64, Type, Value
from hlow.kernel.lookup import lookup
from hlow.nests.index import Atom, Index, Quotient, Scaled, SizeValue, of
from hlow.nests.ir import (
    Apply,
    Array,
    Choose,
    Clamped,
    Constant,
    Expr,
    Indices,
    Load,
    Packed,
    Store,
    Tests,
    WidenedPair,
    unevaluated,
)
from hlow.schedule.simd.axes import Axis, Loops
from hlow.schedule.simd.launches import Prefetch
from hlow.target.machine import LINE_BYTES


@dataclass
class Site:
    """What all points of a nest share."""

    b: Task
    loops: Loops
    spans: Spans
    pointers: dict[Array, Value]
    since: Value  # what the nest reads has not changed after this mark
    prefetches: Sequence[Prefetch] = ()

    def along(self, axes: Iterable[Axis]) -> list[Span]:
        return [self.spans[axis.variable] for axis in axes]

    def locate(self, array: Array, address: Index, spans: Iterable[Span], outer: Environment) -> Value:
        """The pointer at the first point of the spans."""
        corner: Environment = {span.variable: span.first for span in spans}
        return Point(self, Place({**outer, **corner})).locate(array, address)[0]

    def start_of(self, access: Load | Store, spans: Iterable[Span], outer: Environment) -> Value:
        return self.locate(access.array, self.loops.address_of(access), spans, outer)


class Place(NamedTuple):
    environment: Environment
    lanes: int = 1
    mask: Value | None = None

    def at(self, inner: Environment) -> Place:
        return self._replace(environment={**self.environment, **inner})


def _narrowest(bound: int) -> Type:
    return I32 if abs(bound) < 2**30 else I64


class Point:
    def __init__(self, site: Site, place: Place) -> None:
        self.site, self.b = site, site.b
        self.environment, self.lanes, self.mask = place
        self.known: dict[Expr, Value] = {}
        self._data: dict[Atom, Index] = {}
        self._tests: dict[Tests, Value | bool] = {}
        self._codes = Codes(self.b)

    # Indices

    def resolve(self, index: Index) -> Index:
        """An index over the axes, as one over run-time values."""
        return index.map_atoms(lambda atom: self.environment.get(atom) or self._clamped(atom))

    def _size(self, size: int) -> Value:
        return self.b.coerce(self.b.size(size), I64)

    def _clamped(self, atom: Atom) -> Index:
        if isinstance(atom, SizeValue):
            return of(atom)
        assert isinstance(atom, Clamped), atom
        if atom not in self._data:
            b, x = self.b, self.value(atom.value)
            type = I64 if x.type.bits == 64 else _narrowest(atom.high)
            is_signed = atom.value.dtype.kind == "signed"
            x = b.resize(x, type, is_signed)
            if self.environment or atom.low or not is_signed:
                x = b.clamp_index(x, atom.low, atom.high, is_signed)
            else:
                # A scalar loop's index is nearly always in range. A branch that is never taken is one
                # instruction, where clamping is five, and the load does not wait for it.
                index = b.variable(x)
                with b.if_(b.compare("ugt", x, atom.high), unlikely=True):
                    index.set(b.clamp_index(x, 0, atom.high, is_signed))
                x = index.get()
            self._data[atom] = run_time(x, atom.low, atom.high)
        return self._data[atom]

    def _parts(self, index: Index, type: Type) -> tuple[list[Value], int, Value | None]:
        """A resolved index, less its offset: scalar terms, outermost first, step per lane, and the rest."""
        b = self.b
        scalars, step, varying = [], 0, None
        for atom, factor in index.terms.items():
            if isinstance(atom, Quotient):
                lift = max(-atom.low, 0)  # Keeps the dividend positive.
                x = b.op("udiv", self.integer(atom.dividend + lift * atom.divisor), atom.divisor) - lift
            elif isinstance(atom, SizeValue):
                x = self._size(atom.size)
            elif isinstance(atom, Scaled):
                unscaled = self.integer(of(atom.atom))
                width = I64 if unscaled.type.lanes == 1 else type
                x = b.resize(unscaled, width, True) * b.resize(self._size(atom.size), width, True)
            else:
                assert isinstance(atom, RunTime)
                x, step = atom.value, step + factor * atom.is_ramp
            if x.type.lanes == 1:
                scalars.append(b.resize(x, I64, True) * factor)
            else:
                x = b.resize(x, type, True) * factor
                varying = x if varying is None else varying + x
        return sorted(scalars, key=lambda x: x.block.depth), step, varying

    def _lane_offsets(self, step: int, varying: Value | None, type: Type) -> Value | None:
        if not step or self.lanes == 1:
            return varying
        ramp = self.b.vector([lane * step for lane in range(self.lanes)], type)
        return ramp if varying is None else varying + ramp

    def _width(self, index: Index) -> Type:
        """A type that holds any sum of the terms, also in the lanes beyond a tail."""
        reach = sum(abs(factor) * (abs(x.low) + abs(x.high) + 64) for x, factor in index.terms.items())
        return _narrowest(abs(index.offset) + reach)

    def integer(self, index: Index) -> Value:
        """The value of a resolved index: an i64, or a vector if lanes differ."""
        type = self._width(index)
        scalars, step, varying = self._parts(index, type)
        if index.offset or not scalars:
            scalars.insert(0, self.b.constant(index.offset))
        total = sum(scalars[1:], scalars[0])
        offsets = self._lane_offsets(step, varying, type)
        return total if offsets is None else offsets + self.b.resize(total, type, True)

    def test(self, tests: Tests) -> Value | bool:
        if tests not in self._tests:
            resolved = [self.resolve(self.site.loops.test(test)) for test in tests]
            result: Value | bool = not any(index.high < 0 for index in resolved)
            for index in resolved if result else ():
                if index.low < 0:
                    holds = self.integer(index) >= 0
                    result = holds if result is True else holds & result
            self._tests[tests] = result
        return self._tests[tests]

    # Memory

    def locate(self, array: Array, address: Index, ahead: int = 0) -> tuple[Value, int | Value]:
        """Lane 0's pointer, and either the step between lanes or each lane's offset."""
        element = formats.storage_type(array.shape.dtype)
        pointer = self.b.offset(self.site.pointers[array.memory], self.b.size(ahead), element)
        index = self.resolve(address)
        type = self._width(index)
        scalars, step, varying = self._parts(index, type)
        for term in (*scalars, self.b.constant(index.offset)):
            pointer = self.b.offset(pointer, term, element)
        offsets = None if varying is None else self._lane_offsets(step, varying, type)
        return pointer, step * (self.lanes > 1) if offsets is None else offsets

    def _enabled(self, guard: Value | bool, is_uniform: bool) -> Value | None:
        if isinstance(guard, bool):
            return None if is_uniform else self.mask
        if is_uniform and guard.type.lanes == 1:
            return guard
        guard = guard if self.mask is None else guard & self.mask
        return self.b.any(guard) if is_uniform else guard

    def _reach(self, address: Index) -> int:
        """How many elements the lanes pick from, if data alone set them apart. They are then all readable."""
        count = 1
        for atom, factor in self.resolve(address).terms.items():
            if not isinstance(atom, RunTime) or atom.is_ramp:
                return 0
            if atom.value.type.lanes > 1:
                if factor < 0 or atom.low:
                    return 0
                count += factor * atom.high
        return count

    def load(self, array: Array, indices: Indices, tests: Tests = (), is_fresh: bool = False) -> Value:
        b, dtype, guard = self.b, array.shape.dtype, self.test(tests)
        element = formats.storage_type(dtype)
        if guard is False:
            return formats.decode(b, b.constant(0, element), dtype)
        address = self.site.loops.address(array, indices)
        pointer, lanes = self.locate(array, address)
        since = None if is_fresh or array.is_updated else self.site.since
        if isinstance(lanes, Value) and guard is True and since is not None:
            found = lookup(b, element.times(self.lanes), pointer, self._reach(address), lanes, since)
            if found is not None:
                return formats.decode(b, found, dtype)
        is_uniform = isinstance(lanes, int) and lanes == 0
        type = element.times(1 if is_uniform else self.lanes)
        if isinstance(guard, Value) and guard.type.lanes == 1 and isinstance(lanes, int) and lanes in (0, 1):
            pointer, guard = b.select(guard, pointer, b.table(bytes(type.nbytes))), True
        stored = strided.load(b, type, pointer, lanes, self._enabled(guard, is_uniform), since)
        return formats.decode(b, stored, dtype)

    def store(self, array: Array, indices: Indices, value: Value, tests: Tests = ()) -> None:
        guard = self.test(tests)
        if guard is not False:
            outer, self.b.origin = self.b.origin, array.origin or self.b.origin
            stored = self.b.splat(formats.encode(self.b, value, array.shape.dtype), self.lanes)
            pointer, lanes = self.locate(array, self.site.loops.address(array, indices))
            strided.store(self.b, stored, pointer, lanes, self._enabled(guard, self.lanes == 1))
            self.b.origin = outer

    def store_interleaved(self, array: Array, indices: Indices, values: Sequence[Value]) -> None:
        stored = [self.b.splat(formats.encode(self.b, x, array.shape.dtype), self.lanes) for x in values]
        pointer, _ = self.locate(array, self.site.loops.address(array, indices))
        strided.interleave(self.b, stored, pointer, self.mask)

    def prefetch(self) -> None:
        b, site = self.b, self.site
        for each in site.prefetches:
            pointer, step = self.locate(each.array, site.loops.bound(each.position), each.ahead)
            if isinstance(step, int) and step == 1:
                for offset in range(0, self.lanes * each.array.shape.dtype.itemsize, LINE_BYTES):
                    b.prefetch(b.offset(pointer, offset), cache_level=2)

    # Expressions

    def value(self, root: Expr) -> Value:
        values, outer = self.known, self.b.origin
        for expr in unevaluated(root, values, self._arguments):
            self.b.origin = expr.origin or outer
            values[expr] = self._compute(expr, [values[arg] for arg in self._arguments(expr)])
        self.b.origin = outer
        return values[root]

    def _arguments(self, expr: Expr) -> Sequence[Expr]:
        if isinstance(expr, Choose) and isinstance(holds := self.test(expr.tests), bool):
            return expr.args[:1] if holds else expr.args[1:]
        return expr.args

    def _pack(self, packed: Packed, parts: Sequence[Value]) -> Value:
        b, bits, word = self.b, packed.part.bits, formats.storage_type(packed.dtype)
        fields = []
        for number, (expr, x) in enumerate(zip(packed.args, parts)):
            if x.type.is_float:
                field = b.resize(formats.encode(b, x, packed.part), word, False)
            else:
                field = b.resize(x, word, expr.dtype.kind == "signed") & (1 << bits) - 1
            fields.append(field << number * bits)
        return functools.reduce(operator.or_, fields)

    def _looked_up(self, load: Load) -> Coded | None:
        """If a code alone sets the lanes apart: what each code would load."""
        address = self.site.loops.address_of(load)
        data = [atom.value for atom in address.terms if isinstance(atom, Clamped)]
        if len(data) != 1 or load.tests or not self._reach(address):
            return None
        if not (coded := self._codes.coded(self.value(data[0]), data[0].dtype)):
            return None
        every = Point(self.site, Place(self.environment, self._codes.lanes))
        every.known[data[0]] = coded.table
        return Coded(coded.places, every.load(load.array, load.indices))

    def _compute(self, expr: Expr, args: list[Value]) -> Value:
        b = self.b
        if isinstance(expr, Apply):
            plain = elementwise.apply(b, expr.op, expr.attrs, expr.args[-1].dtype, expr.dtype, args)
            return self._codes.applied(expr, args, plain)
        if isinstance(expr, Load):
            plain = self.load(expr.array, expr.indices, expr.tests)
            coded = self._looked_up(expr) if plain.type.lanes > 1 else None
            return self._codes.picked(coded, expr.dtype, plain) if coded else plain
        if isinstance(expr, Packed):
            return self._pack(expr, args)
        if isinstance(expr, WidenedPair):
            lanes = args[0].type.lanes
            halves = b.resize(b.reinterpret(args[0], I8.times(2 * lanes)), I16, expr.byte.kind == "signed")
            return b.reinterpret(halves, I32.times(lanes))
        if isinstance(expr, Constant):
            return formats.constant(b, expr.value, expr.dtype)
        if isinstance(expr, Choose):
            holds = self.test(expr.tests)
            if isinstance(holds, bool):
                return args[0]
            return elementwise.apply(b, ops.SELECT, {}, expr.dtype, expr.dtype, [holds, *args])
        position = self.integer(self.resolve(self.site.loops.bound(expr.indices[0])))
        return b.resize(position, I32 if expr.dtype is dtypes.S32 else I64, True)
