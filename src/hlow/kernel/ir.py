"""Kernel IR: functions of structured loops over scalars and explicit vectors.

Values are assigned once; what changes across iterations lives in a Variable. Integers have no sign: the
operation says how to read them. `builder.Builder` makes all of these.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from hlow.target.machine import Machine

if TYPE_CHECKING:
    from hlow.hlo.ir import Node


class Type(NamedTuple):
    kind: str  # int, float, pointer or void; or bfloat, which only intrinsics take
    bits: int
    lanes: int = 1

    def __repr__(self) -> str:
        return f"{self.kind[0]}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")

    def times(self, lanes: int) -> Type:
        """The same element type with this many lanes."""
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self.times(1)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def as_int(self) -> Type:
        return Type("int", self.bits, self.lanes)

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8


BOOL, I8, I16, I32, I64, I128 = (Type("int", bits) for bits in (1, 8, 16, 32, 64, 128))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
POINTER = Type("pointer", 64)
VOID = Type("void", 0)


class Block:
    """A list of statements. Nothing is hoisted out of `floor`, the nearest block that may not run."""

    __slots__ = ("statements", "depth", "floor", "is_open", "lines")

    def __init__(self, parent: Block | None, conditional: bool) -> None:
        self.statements: list[Value | Loop | If] = []
        self.depth: int = parent.depth + 1 if parent else 0
        self.floor: Block = self if conditional or parent is None else parent.floor
        self.is_open = True
        # Only if `printer.Listing.mark` asks: the line of each statement, and of the block itself.
        self.lines: dict[object, int] | None = None


class Value:
    """An instruction and its result. Operators take Python numbers, and splat a scalar to match a vector.

    `/` is float division; `>>` is a logical shift; `<` and its kin are signed, or false on NaN.
    """

    __slots__ = ("builder", "op", "type", "args", "detail", "block", "text", "origin")

    def __init__(self, builder: Any, op: str, type: Type, args: tuple[Value, ...], detail: Any, block: Block):
        self.builder = builder  # the `Builder` that made it, which operators add to
        self.op = op
        self.type = type
        self.args = args
        self.detail = detail
        self.block = block
        self.text = ""  # what the renderer calls it
        self.origin = builder.origin

    @property
    def constant(self) -> Any:
        """The number in every lane, or None if that is not known."""
        return self.detail if self.op == "constant" else None

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth at compile time")

    def __add__(self, other: Operand) -> Value:
        return self.builder.op("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.op("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.op("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.op("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.op("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.op("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.op("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.op("fdiv", other, self)

    def __neg__(self) -> Value:
        return self.builder.op("fneg", self) if self.type.is_float else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self.builder.op("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.op("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.op("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.op("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.op("lshr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.compare("gt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.compare("ge", self, other)

    def eq(self, other: Operand) -> Value:
        return self.builder.compare("eq", self, other)

    def ne(self, other: Operand) -> Value:
        """True on NaN."""
        return self.builder.compare("ne", self, other)


Operand = Value | int | float


@dataclass(eq=False)
class Loop:
    """Counts `index` from `start` while it is below `stop`; with no index, repeats until a `leave`."""

    body: Block
    index: Value | None = None
    start: Value | None = None
    stop: Value | None = None
    step: Value | None = None


@dataclass(eq=False)
class If:
    condition: Value
    then: Block
    otherwise: Block | None = None
    unlikely: bool = False


@dataclass(eq=False)
class Function:
    name: str
    result: Type
    body: Block
    parameters: list[Value] = field(default_factory=list)
    locals: list[Value] = field(default_factory=list)
    callees: dict[Function, None] = field(default_factory=dict)
    inline: bool = False
    origin: Node | None = None  # the instruction whose kernel it is part of


def with_callees(functions: Iterable[Function]) -> list[Function]:
    """These functions, then all that they call, each once."""
    found = dict.fromkeys(functions)
    pending = list(found)
    for function in pending:
        pending += [callee for callee in function.callees if callee not in found]
        found.update(function.callees)
    return pending


class Unit:
    """The functions that are compiled together, for one machine."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._count = 0
        self._shared: dict[Hashable, Function] = {}

    def unique_name(self, hint: str) -> str:
        self._count += 1
        return f"{''.join(c if c.isascii() and c.isalnum() else '_' for c in hint[:40])}_{self._count}"

    def shared(self, key: Hashable, build: Callable[[], Function]) -> Function:
        """The function for `key`, built on first use, so that kernels share it."""
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]
