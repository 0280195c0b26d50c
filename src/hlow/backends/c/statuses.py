"""What a library's functions return when they refuse a call. Those of checks count down from -1."""

from __future__ import annotations

from enum import IntEnum


class Status(IntEnum):
    BAD_SIZE = -1_000_001
    NO_WEIGHTS = -1_000_002
    WRONG_WEIGHTS = -1_000_003
    NO_AMX = -1_000_004


MEANINGS = {
    Status.BAD_SIZE: "A size is outside its bounds. Nothing was read or written.",
    Status.NO_WEIGHTS: "The file of weights could not be opened, or has not been.",
    Status.WRONG_WEIGHTS: "The file of weights is not the one that was written with this library.",
    Status.NO_AMX: "The library uses AMX, which the chip lacks or Linux refused. Nothing was written.",
}


def definition(name: str, status: Status) -> list[str]:
    return [f"/* {MEANINGS[status]} */", f"#define {name.upper()}_{status.name} ({status.value})"]
