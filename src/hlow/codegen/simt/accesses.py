"""Indices over run-time integers, and loads and stores that merge into vectors where they are aligned."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from hlow.codegen.indices import RunTime, run_time
from hlow.kernel.grid import Grid
from hlow.kernel.ir import BOOL, I32, I64, Type, Value
from hlow.nests import index as ix
from hlow.nests.index import Atom, Index, Quotient, Var
from hlow.target.gpu import ALIGNMENT

Guard = Value | bool


def below(value: Value, extent: int) -> Index:
    """An integer from zero up to `extent`, as an index."""
    return run_time(value, 0, extent - 1) if extent > 1 else ix.constant(0)


def assumed_below(index: Index, extent: int) -> Index:
    """For use only under a test that makes it so."""
    return index.within(0, extent - 1)


def digits(flat: Index, variables: Sequence[Var]) -> dict[Atom, Index]:
    """The point at a row-major position, which must be in range."""
    sizes = [variable.extent for variable in variables]
    return dict(zip(variables, ix.unravel(assumed_below(flat, math.prod(sizes)), sizes)))


@contextmanager
def counting(b: Grid, count: int) -> Iterator[Index]:
    with b.loop(0, count) as index:
        yield below(index, count)


def _type_for(index: Index) -> Type:
    """A GPU takes several instructions over 64-bit arithmetic."""
    largest = sum(abs(factor) * max(-atom.low, atom.high) for atom, factor in index.terms.items())
    return I32 if largest + abs(index.offset) < 2**31 else I64


def integer(b: Grid, index: Index) -> Value:
    type, terms = _type_for(index), []
    for atom, factor in index.terms.items():
        if isinstance(atom, Quotient):
            lift = max(-atom.low, 0)  # Keeps the dividend positive.
            dividend = integer(b, atom.dividend + lift * atom.divisor)
            if atom.divisor >= 2**31:
                dividend = b.resize(dividend, I64, True)
            x = b.op("udiv", dividend, atom.divisor) - lift
        else:
            assert isinstance(atom, RunTime), atom
            x = atom.value
        terms.append(b.resize(x, type, True) * factor)
    terms.sort(key=lambda x: x.block.depth)  # so that the sum of the outer ones leaves the loop
    return sum(terms[1:], terms[0]) + index.offset if terms else b.constant(index.offset, type)


def holds(b: Grid, tests: Iterable[Index]) -> Guard:
    """Whether none of the indices is negative."""
    undecided = [test for test in tests if test.low < 0]
    if any(test.high < 0 for test in undecided):
        return False
    guard: Guard = True
    for test in undecided:
        passes = integer(b, ix.simplest_test(test)) >= 0
        guard = passes if guard is True else passes & guard
    return guard


@contextmanager
def under(b: Grid, guard: Guard) -> Iterator[None]:
    if guard is True:
        yield
        return
    with b.if_(guard if isinstance(guard, Value) else b.constant(0, BOOL)):
        yield


def locate(b: Grid, pointer: Value, element: Type, address: Index) -> Value:
    """The constant part is added last, where it can become part of the instruction."""
    return b.offset(b.offset(pointer, integer(b, Index(address.terms)), element), address.offset, element)


def _vectors(
    element: Type, addresses: Sequence[Index], guards: Sequence[Guard]
) -> Iterator[tuple[Index, Guard, list[list[int]]]]:
    """Aligned runs of addresses under one guard: the first, the guard, and which accesses want each lane."""
    groups: dict[tuple[Index, Guard], dict[int, list[int]]] = {}
    for n, (address, guard) in enumerate(zip(addresses, guards)):
        groups.setdefault((Index(address.terms), guard), {}).setdefault(address.offset, []).append(n)
    for (base, guard), wanted in groups.items():
        for first in sorted(wanted):
            if first in wanted:
                lanes = math.gcd(ALIGNMENT // element.nbytes, first, *base.terms.values())
                while any(first + lane not in wanted for lane in range(lanes)):
                    lanes //= 2
                yield base + first, guard, [wanted.pop(first + lane) for lane in range(lanes)]


def read(
    b: Grid,
    pointer: Value,
    element: Type,
    addresses: Sequence[Index],
    guards: Sequence[Guard] | None = None,
    since: Value | None = None,
    readable: int = 0,
) -> list[Value]:
    """Where its guard fails, a value is arbitrary. The first `readable` elements may be read in its place."""
    values = [b.constant(0, element)] * len(addresses)
    for address, guard, lanes in _vectors(element, addresses, guards or [True] * len(addresses)):
        type = element.times(len(lanes))
        if guard is False:
            continue
        if guard is True:
            loaded = b.load(type, locate(b, pointer, element, address), since=since)
        elif readable >= len(lanes):
            loaded = b.load(type, pointer, b.select(guard, integer(b, address), 0), since=since)
        else:
            loaded = b.load(type, locate(b, pointer, element, address), mask=guard)
        for lane, accesses in enumerate(lanes):
            for n in accesses:
                values[n] = b.extract(loaded, lane)
    return values


def write(
    b: Grid,
    pointer: Value,
    addresses: Sequence[Index],
    values: Sequence[Value],
    guards: Sequence[Guard] | None = None,
) -> None:
    element = values[0].type
    for address, guard, lanes in _vectors(element, addresses, guards or [True] * len(addresses)):
        vector = b.constant(0, element.times(len(lanes)))
        for lane, accesses in enumerate(lanes):
            vector = b.insert(vector, values[accesses[-1]], lane)
        with under(b, guard):
            b.store(vector, locate(b, pointer, element, address))
