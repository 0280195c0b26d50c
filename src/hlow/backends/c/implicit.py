"""A library's own random state, and the statuses of its checks."""

from __future__ import annotations

import zlib

from hlow.backends.c.header import comment
from hlow.backends.c.names import comment_text
from hlow.backends.interface import SEED_STEP
from hlow.hlo.ir import Implicit
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Function, Unit, Value

_STATE = "hlow.seed"


def seed_definition(name: str) -> dict[str, str]:
    """It starts from the name, so that two models in one program do not draw the same numbers."""
    return {_STATE: f"@{_STATE} = internal global i64 {zlib.crc32(name.encode())}, align 8"}


def seed_function(unit: Unit, name: str) -> Function:
    b = Builder(unit, "seed", [I64])
    b.atomic("xchg", b.address_of(_STATE), b.parameters[0])
    return b.function.named(f"{name}_seed")


def next_seed(b: Builder) -> Value:
    """A pointer to a seed that no other call gets."""
    slot = b.local(I64)
    b.store(b.atomic("add", b.address_of(_STATE), b.constant(SEED_STEP)), slot)
    return slot


def check_statuses(name: str, implicit: Implicit) -> list[str]:
    """The header's lines after a run function."""
    if not implicit.complaints:
        return []
    lines = ["", "/*", f" * If a check fails, the outputs mean nothing, and {name}_run returns:"]
    for status, complaint in implicit.statuses.items():
        pieces = (complaint[start : start + 80] for start in range(0, len(complaint), 80))
        lines.append(f" *   {status}  {''.join(map(comment_text, pieces))}")
    return [*lines, " */"]


def seed_declaration(name: str) -> list[str]:
    about = (
        "Each run draws fresh random numbers. This sets where they start, as `hlow.seed` does in Python. "
        "Without it, every process gets the same sequence of runs."
    )
    return ["", *comment(about), f"void {name}_seed(uint64_t seed);"]
