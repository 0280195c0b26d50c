"""Rewrites kernel IR for a renderer that knows only scalars: i1, i8, i16, i32, i64, f32, f64 and pointers.

A vector becomes its lanes, and a wider integer its limbs. What is left has no splat, shuffle, extract,
insert, masked_load, masked_store, gather, scatter or prefetch. A function that gave several scalars stores
them through a last parameter.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hlow.errors import HlowError
from hlow.kernel.builder import FLOAT_OPS, INTEGER_OPS, NUMBER_OPS, Builder
from hlow.kernel.ir import I64, POINTER, VOID, Block, Function, If, Loop, Type, Unit, Value
from hlow.kernel.liveness import live_values
from hlow.kernel.render import limbs
from hlow.target.machine import Machine

Parts = list[Value]


def scalarise(
    functions: Sequence[Function],
    machine: Machine,
    vector_moves: bool = False,
    keep: Callable[[Function], bool] = lambda function: False,
) -> list[Function]:
    """These functions and all that they call, under the same names, with callees first.

    With `vector_moves`, a load of 2, 4, 8 or 16 lanes stays whole, followed by an extract for each lane.
    Such a store stays whole too, and takes its value from the op `pack`, whose arguments are the lanes.
    A function that `keep` picks stays as it is; it must take, give and pass on only scalars.
    """
    done: dict[Function, Function] = {}

    def visit(function: Function) -> None:
        if function not in done:
            for callee in function.callees:
                visit(callee)
            if keep(function):
                done[function] = replace(function, callees={done[x]: None for x in function.callees})
            else:
                done[function] = _Scalariser(function, Unit(machine), done, vector_moves).b.function

    for function in functions:
        visit(function)
    return list(done.values())


def _layout(type: Type) -> tuple[Type, int]:
    """The type of the parts, and their number. An integer of odd width is held with zeros above it."""
    if type.bits > 64:
        return I64, type.lanes * type.bits // 64
    if type.kind == "int" and type.bits > 1:
        return Type("int", max(8, 1 << (type.bits - 1).bit_length())), type.lanes
    return type.scalar, type.lanes


class _Scalariser:
    def __init__(self, old: Function, unit: Unit, done: dict[Function, Function], vector_moves: bool) -> None:
        self.done, self.vector_moves, self.live = done, vector_moves, live_values(old)
        result, count = _layout(old.result)
        types = [part for x in old.parameters for part, n in [_layout(x.type)] for _ in range(n)]
        self.b = b = Builder(unit, "", types + [POINTER] * (count > 1), VOID if count > 1 else result)
        b.function.name, b.function.inline = old.name, old.inline
        parameters = iter(b.parameters)
        self.known = {x: [next(parameters) for _ in range(_layout(x.type)[1])] for x in old.parameters}
        self.variables: dict[Value, Parts] = {}
        self.block(old.body)

    def parts(self, x: Value) -> Parts:
        b, (part, count) = self.b, _layout(x.type)
        if x in self.known:
            return self.known[x]
        if x.op == "local":
            part, count = _layout(x.detail[0])
            return self.known.setdefault(x, [b.local(part, count * x.detail[1])])
        if x.op == "table":
            return [b.table(x.detail)]
        if x.op == "address":
            return [b.address_of(self.done.get(x.detail, x.detail))]
        numbers = x.detail if x.op == "vector" else [x.detail] * x.type.lanes
        if part.kind == "int":
            shifts = range(0, x.type.bits, 64)
            numbers = [int(n) % (1 << x.type.bits) >> shift for n in numbers for shift in shifts]
        return [b.constant(number, part) for number in numbers]

    def lanes(self, x: Value) -> list[Parts]:
        parts = self.parts(x)
        step = len(parts) // x.type.lanes
        return [parts[n : n + step] for n in range(0, len(parts), step)]

    def one(self, x: Value) -> Value:
        (only,) = self.parts(x)
        return only

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, If):
                with self.b.if_(self.one(statement.condition), statement.unlikely):
                    self.block(statement.then)
                if statement.otherwise:
                    with self.b.else_():
                        self.block(statement.otherwise)
            elif statement in self.live:
                rule = _RULES.get(statement.op, _unchanged)
                self.known[statement] = rule(self, statement, *statement.args) or []

    def loop(self, loop: Loop) -> None:
        if loop.index is None or loop.start is None or loop.stop is None or loop.step is None:
            with self.b.forever():
                self.block(loop.body)
        else:
            with self.b.loop(*map(self.one, (loop.start, loop.stop, loop.step))) as index:
                self.known[loop.index] = [index]
                self.block(loop.body)

    def slots(self, slot: Value) -> Parts:
        if slot not in self.variables:
            part, count = _layout(slot.detail[0])
            self.variables[slot] = [self.b.local(part) for _ in range(count)]
        return self.variables[slot]

    def moves_whole(self, type: Type) -> bool:
        return self.vector_moves and type.lanes in (2, 4, 8, 16) and type.bits <= 64

    def read(self, type: Type, address: Value) -> Parts:
        b, (part, count) = self.b, _layout(type)
        if not self.moves_whole(type):
            return [b.load(part, address, n) for n in range(count)]
        whole = b.load(type, address)
        return [b.extract(whole, n) for n in range(count)]

    def write(self, parts: Parts, address: Value) -> None:
        for n, part in enumerate(parts):
            self.b.store(part, address, n)

    @contextmanager
    def masked(self, mask: Value) -> Iterator[None]:
        if mask.constant:
            yield
        else:
            with self.b.if_(mask):
                yield

    def read_lanes(self, type: Type, addresses: Parts, mask: Value) -> Parts:
        result, (part, count) = [], _layout(type.scalar)
        for address, enabled in zip(addresses, self.parts(mask)):
            held = [self.b.variable(0, part) for _ in range(count)]
            with self.masked(enabled):
                for variable, value in zip(held, self.read(type.scalar, address)):
                    variable.set(value)
            result += [variable.get() for variable in held]
        return result

    def write_lanes(self, x: Value, addresses: Parts, mask: Value) -> None:
        for lane, address, enabled in zip(self.lanes(x), addresses, self.parts(mask)):
            with self.masked(enabled):
                self.write(lane, address)

    def addresses(self, type: Type, pointer: Value, indices: Value | None = None) -> Parts:
        places: Sequence[Value | int] = range(type.lanes) if indices is None else self.parts(indices)
        return [self.offset(self.one(pointer), place, type.scalar) for place in places]

    def offset(self, pointer: Value, index: Value | int, element: Type) -> Value:
        part, count = _layout(element)
        if isinstance(index, Value):
            index = self.b.resize(index, I64, True)
        return self.b.offset(pointer, index * count, part)


def _unchanged(s: _Scalariser, v: Value, *args: Value) -> Parts:
    if any(_layout(x.type)[1] > 1 for x in (v, *args)):
        raise HlowError(f"the kernel op {v.op} ({v.detail}) on {v.type} has no scalar form")
    return [s.b.effect(v.op, v.type, *map(s.one, args), detail=v.detail)]


def _arithmetic(s: _Scalariser, v: Value, *args: Value) -> Parts:
    if v.type.bits <= 64 or v.op in ("and", "or", "xor"):
        return [s.b.op(v.op, *operands) for operands in zip(*map(s.parts, args))]
    if v.op in NUMBER_OPS:
        apply = {"add": limbs.add, "sub": limbs.subtract, "mul": limbs.multiply}[v.op]
        return [limb for x, y in zip(*map(s.lanes, args)) for limb in apply(s.b, x, y)]
    assert v.op in ("shl", "lshr", "ashr") and args[1].constant is not None, f"{v.op} on {v.type}"
    return [limb for x in s.lanes(args[0]) for limb in limbs.shift(s.b, v.op, x, args[1].constant)]


def _select(s: _Scalariser, v: Value, condition: Value, x: Value, y: Value) -> Parts:
    conditions, count = s.parts(condition), _layout(v.type)[1]
    pairs = enumerate(zip(s.parts(x), s.parts(y)))
    return [s.b.select(conditions[n * len(conditions) // count], *pair) for n, pair in pairs]


def _cast(s: _Scalariser, v: Value, x: Value) -> Parts:
    b, (part, count) = s.b, _layout(v.type.scalar)
    if v.detail == "bitcast":
        return _regrouped(b, s.parts(x), min(x.type.bits, 64), v.type)
    if v.detail not in ("zext", "sext", "trunc"):
        return [b.cast(v.detail, lane, part) for (lane,) in s.lanes(x)]
    result = []
    for lane in s.lanes(x):
        kept = [b.resize(limb, part, v.detail == "sext") for limb in lane[:count]]
        if len(kept) < count:
            kept += [b.op("ashr", kept[-1], 63) if v.detail == "sext" else b.constant(0)] * (
                count - len(kept)
            )
        result += kept
    return result


def _regrouped(b: Builder, parts: Parts, old: int, type: Type) -> Parts:
    """The same bits, cut into other parts."""
    part, new = _layout(type)[0], min(type.bits, 64)
    words = [b.reinterpret(x, x.type.as_int) for x in parts]
    if new <= old:
        words = [b.resize(x >> shift, part.as_int, False) for x in words for shift in range(0, old, new)]
    else:
        placed = [b.resize(x, part.as_int, False) << n * old % new for n, x in enumerate(words)]
        words = [
            functools.reduce(operator.or_, placed[n : n + new // old])
            for n in range(0, len(placed), new // old)
        ]
    return [b.reinterpret(word, part) for word in words]


def _shuffle(s: _Scalariser, v: Value, x: Value, y: Value) -> Parts:
    lanes = s.lanes(x) + s.lanes(y)
    return [part for lane in v.detail for part in lanes[lane]]


def _extract(s: _Scalariser, v: Value, x: Value, lane: Value) -> Parts:
    if lane.constant is not None:
        return s.lanes(x)[lane.constant]
    result, *others = s.lanes(x)
    for n, parts in enumerate(others, 1):
        result = [s.b.select(s.one(lane).eq(n), new, old) for new, old in zip(parts, result)]
    return result


def _insert(s: _Scalariser, v: Value, x: Value, y: Value, lane: Value) -> Parts:
    def chosen(n: int, new: Value, old: Value) -> Value:
        if lane.constant is None:
            return s.b.select(s.one(lane).eq(n), new, old)
        return new if lane.constant == n else old

    return [chosen(n, *pair) for n, parts in enumerate(s.lanes(x)) for pair in zip(s.parts(y), parts)]


def _store(s: _Scalariser, v: Value, address: Value, x: Value) -> None:
    whole = s.moves_whole(x.type)
    s.write([s.b.pure("pack", x.type, tuple(s.parts(x)))] if whole else s.parts(x), s.one(address))


def _call(s: _Scalariser, v: Value, *args: Value) -> Parts:
    values, (part, count) = [part for x in args for part in s.parts(x)], _layout(v.type)
    if count == 1:
        return [s.b.call(s.done[v.detail], *values)]
    s.b.call(s.done[v.detail], *values, results := s.b.local(part, count))
    return [s.b.load(part, results, n) for n in range(count)]


def _return(s: _Scalariser, v: Value, *result: Value) -> None:
    parts = [part for x in result for part in s.parts(x)]
    if len(parts) > 1:
        s.write(parts, s.b.parameters[-1])
    s.b.return_(*parts if len(parts) == 1 else ())


_RULES: dict[str, Callable[..., Parts | None]] = {
    **dict.fromkeys(FLOAT_OPS | INTEGER_OPS | NUMBER_OPS, _arithmetic),
    "compare": lambda s, v, x, y: [s.b.compare(v.detail, p, q) for (p,), (q,) in zip(s.lanes(x), s.lanes(y))],
    "select": _select,
    "cast": _cast,
    "splat": lambda s, v, x: s.parts(x) * v.type.lanes,
    "shuffle": _shuffle,
    "extract": _extract,
    "insert": _insert,
    "offset": lambda s, v, pointer, index: [s.offset(s.one(pointer), s.one(index), v.detail)],
    "load": lambda s, v, address, *since: s.read(v.type, s.one(address)),
    "store": _store,
    "get": lambda s, v, slot: [s.b.effect("get", x.detail[0], x) for x in s.slots(slot)],
    "set": lambda s, v, slot, x: [s.b.effect("set", VOID, *pair) for pair in zip(s.slots(slot), s.parts(x))],
    "masked_load": lambda s, v, p, mask, *since: s.read_lanes(v.type, s.addresses(v.type, p), mask),
    "masked_store": lambda s, v, p, x, mask: s.write_lanes(x, s.addresses(x.type, p), mask),
    "gather": lambda s, v, p, places, mask, *since: s.read_lanes(
        v.type, s.addresses(v.type, p, places), mask
    ),
    "scatter": lambda s, v, p, places, mask, x: s.write_lanes(x, s.addresses(x.type, p, places), mask),
    "prefetch": lambda s, v, pointer: None,
    "call": _call,
    "return": _return,
}
