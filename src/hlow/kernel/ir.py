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


def _operator(op: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.builder.op(op, other, self) if swapped else self.builder.op(op, self, other)

    return method


def _comparison(relation: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: self.builder.compare(relation, self, other)


class Value:
    """An instruction and its result. Operators take Python numbers, and splat a scalar to match a vector.

    `/` is float division; `>>` is a logical shift; `<` and its kin are signed, or false on NaN.
    `ne` is true on NaN.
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

    def __neg__(self) -> Value:
        return self.builder.op("fneg", self) if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swapped=True)
    __mul__ = __rmul__ = _operator("mul")
    __truediv__ = _operator("fdiv")
    __rtruediv__ = _operator("fdiv", swapped=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    eq = _comparison("eq")
    ne = _comparison("ne")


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
    is_external: bool = False  # Another object file has its body.
    origin: Node | None = None  # the instruction whose kernel it is part of

    def named(self, symbol: str) -> Function:
        """Itself, under the exact name by which other code finds it."""
        self.name = symbol
        return self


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
        self.uses_amx = False  # which a process must ask its system for
        self.builders: list[Any] = []  # the `Builder` of each function
        self._count = 0
        self._shared: dict[Hashable, Function] = {}

    def discard(self) -> None:
        """Frees its functions' bodies. Their cycles would cost the garbage collector far more to find."""
        while self.builders:
            self.builders.pop().discard()

    def unique_name(self, hint: str) -> str:
        self._count += 1
        return f"{''.join(c if c.isascii() and c.isalnum() else '_' for c in hint[:40])}_{self._count}"

    def shared(self, key: Hashable, build: Callable[[], Function]) -> Function:
        """The function for `key`, built on first use, so that kernels share it.

        Later programs may share it too, so the key and the machine must decide it wholly.
        """
        if key not in self._shared:
            self._shared[key] = build()
        return self._shared[key]
