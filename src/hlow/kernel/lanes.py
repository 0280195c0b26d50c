"""What is known of a vector's lanes at compile time."""

from __future__ import annotations

from hlow.kernel.ir import Type, Value

Lanes = list[int | None]  # None for a lane that is known only at run time


def wrapped(number: int, type: Type) -> int:
    """As integer constants are kept: signed, except that a boolean is 0 or 1."""
    half = 1 << type.bits - 1
    return number & 1 if type.bits == 1 else (number + half) % (2 * half) - half


def literal_lanes(x: Value) -> list[int] | None:
    """The lanes of an integer constant."""
    if x.type.kind != "int" or x.op not in ("constant", "vector"):
        return None
    return [x.detail] * x.type.lanes if x.op == "constant" else [wrapped(int(n), x.type) for n in x.detail]


def mask_lanes(mask: Value) -> Lanes:
    if literal := literal_lanes(mask):
        return [*literal]
    if mask.op == "and":
        return [0 if 0 in pair else None for pair in zip(*map(mask_lanes, mask.args))]
    if mask.op == "shuffle":
        sources = [lane for source in mask.args for lane in mask_lanes(source)]
        return [None if place < 0 else sources[place] for place in mask.detail]
    return [None] * mask.type.lanes


def leading_lanes(lanes: Lanes) -> int:
    """How many lanes a mask keeps, if they are known and come first."""
    count = lanes.count(1)
    return count if lanes == [1] * count + [0] * (len(lanes) - count) else 0
