"""Emits one owner's part of a scatter: vectors list the picks that it owns, and those are then applied."""

from __future__ import annotations

from typing import NamedTuple

from hlow.codegen.indices import Environment
from hlow.codegen.simd.loops import emit_loops
from hlow.codegen.simd.points import Place, Point, Site
from hlow.codegen.simd.spans import Span, blocks
from hlow.codegen.simd.walker import Walker
from hlow.kernel.ir import I32, I64, Value
from hlow.schedule.simd.divisions import OwnedScatter
from hlow.target.machine import LINE_BYTES

# 2^32 over the golden ratio. Its multiples spread any run of keys evenly over all 32-bit numbers.
_FIBONACCI = 0x9E3779B9 - (1 << 32)
_HASH_BITS = 30  # the top ones
# Picks are listed this many at a time, needed or not, as a branch for each would often be guessed wrong.
_LISTED = 4


class _Hashes(NamedTuple):
    first: Value
    length: Value


def emit_owned_scatter(site: Site, schedule: OwnedScatter, number: Value, threads: Value) -> None:
    """`number` is the task's, among those of its tile. If fewer are owners, those lie evenly among them."""
    b, ratio = site.b, schedule.owners_for_a_thread
    wanted = b.op("udiv", threads * ratio.numerator + (ratio.denominator - 1), ratio.denominator)
    owners = b.op("smin", wanted, schedule.owners)
    owner, following = (b.op("udiv", n * owners, schedule.owners) for n in (number, number + 1))
    with b.if_(following > owner):
        low, high = (b.resize(b.op("udiv", n << _HASH_BITS, owners), I32, False) for n in (owner, following))
        _apply_own_picks(site, schedule, _Hashes(low, high - low))


def _apply_own_picks(site: Site, schedule: OwnedScatter, owned: _Hashes) -> None:
    b, picks = site.b, site.spans[schedule.picks.variable]
    listed = b.local(I32, schedule.picks.size + _LISTED)
    for outer in Walker(b).scalar(site.along(schedule.outer), {}):
        with blocks(b, picks, schedule.picks.size) as block:
            count = _list_own_picks(site, schedule, owned, block, outer, listed)

            def pick(number: Value, block: Span = block, outer: Environment = outer) -> Environment:
                position = b.resize(b.load(I32, listed, number), I64, False) + block.start
                return {**outer, block.variable: block.at(position)}

            ahead = schedule.ahead if schedule.prefetches else 0
            with b.loop(0, count + ahead) as number:
                with b.if_(number < count):
                    for load, nbytes in schedule.prefetches:
                        row = site.start_of(load, site.along(schedule.row), pick(number))
                        for offset in (*range(0, nbytes - 1, LINE_BYTES), nbytes - 1):  # It may be unaligned.
                            b.prefetch(b.offset(row, offset))
                with b.if_(number >= ahead):
                    emit_loops(site, schedule.row_loops, pick(number - ahead))


def _list_own_picks(
    site: Site, schedule: OwnedScatter, owned: _Hashes, block: Span, outer: Environment, listed: Value
) -> Value:
    """As distances from the block's start. Gives their number."""
    b, count = site.b, site.b.variable(0)
    for place in Walker(b).vector(block, outer, schedule.lanes):
        point = Point(site, place)
        key = b.resize(point.integer(point.resolve(schedule.key)), I32, True)
        hashed = b.op("lshr", b.op("lshr", key, schedule.shift) * _FIBONACCI, 32 - _HASH_BITS)
        is_own = b.compare("ult", hashed - owned.first, owned.length)
        for condition in point.test(schedule.tests), place.mask:
            is_own = is_own & condition if isinstance(condition, Value) else is_own
        bits = b.variable(b.resize(b.mask_bits(b.splat(is_own, place.lanes)), I64, False))
        first = Point(site, Place(place.environment)).integer(place.environment[block.variable]) - block.start
        end = b.variable(count.get())
        count.set(count.get() + b.op("ctpop", bits.get()))
        with b.forever():
            for n in range(_LISTED):
                left = bits.get()
                lowest_lane = b.op("ctpop", ~left & (left - 1))
                b.store(b.resize(first + lowest_lane, I32, False), listed, end.get() + n)
                bits.set(left & (left - 1))
            b.leave_if(bits.get().eq(0))
            end.set(end.get() + _LISTED)
    return count.get()
