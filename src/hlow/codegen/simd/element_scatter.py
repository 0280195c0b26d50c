"""A scatter of single elements: vectors work out a batch of places and values, and scalars apply them."""

from __future__ import annotations

import math

from hlow.codegen.indices import Environment
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.walker import Walker
from hlow.kernel import formats
from hlow.kernel.ir import I64, Value
from hlow.nests.ir import Constant, Expr, Load, Store, reachable
from hlow.schedule.simd.indexed import ElementScatter

# An update is only a few instructions, so testing and counting each one would take a fifth of the time.
_UNROLLED = 4


def emit_element_scatter(site: Site, schedule: ElementScatter, environment: Environment) -> None:
    walker, picks = Walker(site.b, schedule.walk), site.spans[schedule.picks.variable]
    for outer in walker.scalar(site.along(schedule.outer), environment, picks.size):
        for place in walker.vector(picks, outer, schedule.lanes, schedule.registers):
            _batch(site, schedule.store, place)


def _inputs(store: Store) -> tuple[list[Expr], list[Expr]]:
    """The loads of the old value, and the largest expressions that the combiner takes besides."""

    def is_old(expr: Expr) -> bool:
        return isinstance(expr, Load) and expr.array is store.array

    parts, olds, others = [store.value], [], []
    for expr in parts:
        if is_old(expr):
            olds.append(expr)
        elif any(map(is_old, reachable([expr]))):
            parts += [arg for arg in dict.fromkeys(expr.args) if arg not in parts]
        elif not isinstance(expr, Constant):
            others.append(expr)
    return olds, others


def _batch(site: Site, store: Store, place: Place) -> None:
    b, point, dtype = site.b, Point(site, place), store.array.shape.dtype
    element, (olds, others) = formats.storage_type(dtype), _inputs(store)

    def spilled(x: Value) -> Value:
        room = b.local(x.type.scalar, place.lanes)
        b.store(b.splat(x, place.lanes), room)
        return room

    fits = point.test(store.tests)
    if fits is False:
        return
    base, offsets = point.locate(store.array, site.loops.address_of(store))
    if isinstance(offsets, int):  # The indices turned out to be the same for the whole batch.
        offsets = b.vector([lane * offsets for lane in range(place.lanes)], I64)
    skipped = -(1 << offsets.type.bits - 1)
    for condition in (fits, place.mask):
        offsets = b.select(condition, offsets, skipped) if isinstance(condition, Value) else offsets
    places = spilled(offsets)
    values = {expr: spilled(formats.encode(b, point.value(expr), expr.dtype)) for expr in others}

    def apply(lane: Value) -> None:
        target = b.offset(base, b.load(offsets.type.scalar, places, lane), element)
        scalar = Point(site, Place({}))
        sources = {x: b.offset(room, lane, formats.storage_type(x.dtype)) for x, room in values.items()}
        for expr, source in (sources | dict.fromkeys(olds, target)).items():
            stored = b.load(formats.storage_type(expr.dtype), source)
            scalar.known[expr] = formats.decode(b, stored, expr.dtype)
        b.store(formats.encode(b, scalar.value(store.value), dtype), target)

    unrolled = math.gcd(place.lanes, _UNROLLED)
    skips_some = b.any(offsets.eq(skipped))
    with (
        b.if_(skips_some),
        b.loop(0, place.lanes) as lane,
        b.if_(b.load(offsets.type.scalar, places, lane).ne(skipped)),
    ):
        apply(lane)
    with b.else_(), b.loop(0, place.lanes, unrolled) as lane:
        for n in range(unrolled):
            apply(lane + n)
