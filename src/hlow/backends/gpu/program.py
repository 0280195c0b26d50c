"""The host's side of a compiled program, as plain data: launches, copies and control flow over places."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

from hlow.backends.artifact import Array
from hlow.backends.gpu.device import Entry
from hlow.plan import control
from hlow.plan.control import Repeat, Switch, WhileLoop
from hlow.plan.thunks import Call

ARENA = 0


@dataclass
class MemoryRange:
    base: int  # The bases are the arena, then the arguments, the results and the constants.
    offset: int
    nbytes: int


@dataclass
class DeviceLaunch:
    entry: int
    places: list[MemoryRange]


@dataclass
class DeviceCopy:
    places: list[MemoryRange]  # the target and the source


@dataclass(eq=False)
class Stretch:
    """Launches and copies with no decision between them, which the host issues together."""

    work: list[DeviceLaunch | DeviceCopy]

    @functools.cached_property
    def bases(self) -> list[int]:
        return sorted({place.base for step in self.work for place in step.places})


_Control: TypeAlias = "Repeat[GpuStep] | WhileLoop[GpuStep, MemoryRange] | Switch[GpuStep, MemoryRange]"
GpuStep: TypeAlias = "DeviceLaunch | DeviceCopy | Stretch | Call | _Control"


def is_straight(step: GpuStep) -> TypeGuard[DeviceLaunch | DeviceCopy]:
    return isinstance(step, (DeviceLaunch, DeviceCopy))


def in_stretches(steps: list[GpuStep]) -> list[GpuStep]:
    grouped: list[GpuStep] = []
    for straight, run in itertools.groupby(steps, is_straight):
        if straight:
            grouped.append(Stretch(list(filter(is_straight, run))))
        else:
            grouped += [control.with_bodies(step, in_stretches) for step in run]
    return grouped


@dataclass(eq=False)
class GpuProgram:
    """Its launches are kernels of `binary`, which was made for `chip`."""

    chip: str
    entries: list[Entry]
    steps: list[GpuStep]
    routines: list[list[GpuStep]]
    arena_bytes: int
    constants: list[Array]
    donations: dict[int, int]  # result -> the argument whose memory it takes
    binary: bytes

    def listing(self, argument_count: int, result_count: int) -> str:
        counts = {"argument": argument_count, "result": result_count, "constant": len(self.constants)}
        names = ["arena", *(f"{kind}{n}" for kind, count in counts.items() for n in range(count))]

        def describe(x: GpuStep | MemoryRange) -> str:
            match x:
                case MemoryRange():
                    return f"arena+{x.offset}" if x.base == ARENA else names[x.base]
                case DeviceLaunch():
                    name, blocks, threads, cooperative = self.entries[x.entry]
                    verb = "cooperative launch" if cooperative else "launch"
                    return f"{verb} {name}<<<{blocks}, {threads}>>>({', '.join(map(describe, x.places))})"
                case DeviceCopy([target, source]):
                    return f"copy {target.nbytes} bytes from {describe(source)} to {describe(target)}"
            return str(x)

        return "\n".join(control.lines(self.steps, describe, self.routines))


STORED_CLASSES = GpuProgram, Entry, MemoryRange, DeviceLaunch, DeviceCopy, Call, Repeat, WhileLoop, Switch
