"""MLIR operations as parsed, before they mean anything."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hlow.hlo.shapes import Shape
from hlow.readers.stablehlo.attributes import Attributes


@dataclass(eq=False, slots=True)
class Form:
    """All of an operation but its values. Lines that differ only in their values share one."""

    spelling: str
    name: str  # without the dialect, for StableHLO and MHLO
    attrs: Attributes = field(default_factory=Attributes)
    operand_types: list[Shape] | None = None  # the short forms leave them out
    result_types: list[Shape] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    is_repeated: bool = False


class Operation(NamedTuple):
    form: Form
    results: list[str]
    operands: list[str]
    location: str
    position: int


class Argument(NamedTuple):
    name: str
    shape: Shape
    attrs: Attributes
    location: str


@dataclass(eq=False)
class Region:
    """One block."""

    arguments: list[Argument]
    operations: list[Operation]

    @cached_property
    def captures(self) -> list[str]:
        """The values from outside that it uses, in order of first use."""
        defined = {argument.name for argument in self.arguments}
        used: list[str] = []
        for operation in self.operations:
            if not defined.issuperset(operation.operands):
                used += [name for name in operation.operands if name not in defined]
            for region in operation.form.regions:
                used += [name for name in region.captures if name not in defined]
            defined.update(operation.results)
        return list(dict.fromkeys(used))
