"""Looks up each lane in a short table that is held in registers. A gather would load every lane by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, Type, Value
from hlow.target.machine import Machine

# Each permute and its blend take about a cycle, and a gather more than one for each lane.
_PERMUTES_FOR_A_LANE = 1 / 2


class _Permute(NamedTuple):
    needs: str
    bits: int
    lanes: int
    tables: int  # registers that it picks from, by the low bits of each index
    intrinsic: str


_PERMUTES = (
    _Permute("avx512f", 32, 16, 2, "llvm.x86.avx512.vpermi2var.d.512"),
    _Permute("avx512f", 64, 8, 2, "llvm.x86.avx512.vpermi2var.q.512"),
    _Permute("avx2", 32, 8, 1, "llvm.x86.avx2.permd"),
)


# Of one register of 32-bit entries.
_SINGLE_PERMUTES = {16: "llvm.x86.avx512.permvar.si.512", 8: "llvm.x86.avx2.permd"}


def table_lanes(machine: Machine) -> int:
    """The entries of a table for `permuted`, or 0 if the machine has no such instruction."""
    return 16 if machine.has("avx512f") else 8 if machine.has("avx2") else 0


def permuted(b: Builder, table: Value, indices: Value) -> Value:
    """The entries that the low bits of the indices pick."""
    words = I32.times(table.type.lanes)
    name, entries = _SINGLE_PERMUTES[words.lanes], b.reinterpret(table, words)
    found = _by_registers(b, indices, words.lanes, lambda at: b.intrinsic(name, words, entries, at))
    return b.reinterpret(found, table.type.times(indices.type.lanes))


def _by_registers(b: Builder, indices: Value, width: int, pick: Callable[[Value], Value]) -> Value:
    """Applies what takes just `width` lanes to any power of two of them."""
    if indices.type.lanes == width:
        return pick(indices)
    lanes, parts = min(width, indices.type.lanes), []
    for first in range(0, indices.type.lanes, lanes):
        found = pick(b.shuffle(indices, indices, [first + n % lanes for n in range(width)]))
        parts.append(found if lanes == width else b.shuffle(found, found, range(lanes)))
    while len(parts) > 1:
        parts = [b.shuffle(x, y, range(2 * x.type.lanes)) for x, y in zip(parts[::2], parts[1::2])]
    return parts[0]


def lookup(b: Builder, type: Type, pointer: Value, count: int, indices: Value, since: Value) -> Value | None:
    """The elements at the indices, which are below `count`, unless that is 0. None if a gather is quicker."""
    permute = next((x for x in _PERMUTES if x.bits == type.bits and b.machine.has(x.needs)), None)
    if not permute or not count:
        return None
    width, lanes = permute.lanes, min(permute.lanes, type.lanes)
    if count / (width * permute.tables) > _PERMUTES_FOR_A_LANE * lanes:
        return None
    words = type.as_int.scalar.times(width)

    def register(start: int) -> Value:
        start = min(start, (count - 1) // width * width)
        mask = b.first_lanes(count - start, width) if count - start < width else None
        return b.load(words, pointer, start, mask, since)

    def pick(at: Value) -> Value:
        return _picked(b, permute, register, count, b.resize(at, words.scalar, False))

    return b.reinterpret(_by_registers(b, indices, width, pick), type)


def _picked(b: Builder, permute: _Permute, register: Callable[[int], Value], count: int, at: Value) -> Value:
    """Every stretch of the table gives an answer, and each lane keeps that of the stretch that it is in."""
    result = None
    for start in range(0, count, permute.lanes * permute.tables):
        first, *second = [register(start + n * permute.lanes) for n in range(permute.tables)]
        found = b.intrinsic(permute.intrinsic, at.type, first, at, *second)
        result = found if result is None else b.select(at >= start, found, result)
    assert result is not None
    return result
