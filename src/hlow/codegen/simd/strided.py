"""Vector loads and stores at any spacing. Short steps use whole vectors and shuffles; others gather."""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import BOOL, I32, I64, Type, Value
from hlow.schedule.simd.vectors import SHORT_STEP, longest_loaded_step


def _offsets(b: Builder, spacing: int | Value, lanes: int) -> Value:
    if isinstance(spacing, Value):
        return spacing
    return b.vector([lane * spacing for lane in range(lanes)], I32 if abs(spacing) * lanes < 2**31 else I64)


def _pieces(step: int, lanes: int) -> list[tuple[int, list[int]]]:
    """Whole vectors that just cover the lanes: each one's offset, and the lane at each of its places."""
    low, high = sorted((0, step * (lanes - 1)))
    starts = [min(start, high + 1 - lanes) for start in range(low, high + 1, lanes)]
    return [
        (start, [at // step if at % step == 0 else -1 for at in range(start, start + lanes)])
        for start in starts
    ]


def _spread_mask(b: Builder, mask: Value | None, owners: list[int]) -> Value:
    lanes = len(owners)
    full = b.coerce(1 if mask is None else mask, BOOL.times(lanes))
    return b.shuffle(full, b.constant(0, full.type), [lanes if owner < 0 else owner for owner in owners])


def load(
    b: Builder, type: Type, pointer: Value, spacing: int | Value, mask: Value | None, since: Value | None
) -> Value:
    lanes = type.lanes
    if lanes == 1 or isinstance(spacing, int) and spacing == 1:
        return b.load(type, pointer, 0, mask, since)
    if isinstance(spacing, Value) or abs(spacing) > longest_loaded_step(b.machine, type.scalar.nbytes, lanes):
        return b.gather(type, pointer, _offsets(b, spacing, lanes), mask, since)
    result, places = None, [-1] * lanes
    pieces = _pieces(spacing, lanes)
    for number, (start, owners) in enumerate(pieces):
        piece = b.load(type, pointer, start, None if mask is None else _spread_mask(b, mask, owners), since)
        for place, owner in enumerate(owners):
            if owner >= 0:
                places[owner] = place + lanes * (number > 0)
        if result is None and len(pieces) > 1:
            result = piece
        else:
            result = b.shuffle(piece if result is None else result, piece, places)
            places = [lane if place >= 0 else -1 for lane, place in enumerate(places)]
    assert result is not None
    return result


def store(b: Builder, x: Value, pointer: Value, spacing: int | Value, mask: Value | None) -> None:
    lanes = x.type.lanes
    if lanes == 1 or isinstance(spacing, int) and spacing == 1:
        b.store(x, pointer, 0, mask)
    elif isinstance(spacing, Value) or not 0 < abs(spacing) <= min(SHORT_STEP, lanes // 2):
        b.scatter(x, pointer, _offsets(b, spacing, lanes), mask)
    else:
        for start, owners in _pieces(spacing, lanes):
            b.store(b.shuffle(x, x, owners), pointer, start, _spread_mask(b, mask, owners))


def interleave(b: Builder, parts: list[Value], pointer: Value, mask: Value | None) -> None:
    """Stores lane 0 of each of two to four parts, then lane 1, and so on."""
    count, lanes = len(parts), parts[0].type.lanes
    low, high = (b.shuffle(pair[0], pair[-1], range(2 * lanes)) for pair in (parts[:2], parts[2:] or parts))
    woven = b.shuffle(low, high, [part * lanes + lane for lane in range(lanes) for part in range(count)])
    if mask is not None:
        mask = b.shuffle(mask, mask, [lane for lane in range(lanes) for _ in range(count)])
    b.store(woven, pointer, 0, mask)
