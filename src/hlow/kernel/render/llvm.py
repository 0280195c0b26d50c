"""Renders kernel IR as LLVM IR text, which is many times quicker than building it as objects."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hlow.kernel.ir import BOOL, POINTER, VOID, Block, Function, If, Loop, Type, Value, with_callees
from hlow.kernel.liveness import live_values
from hlow.target.machine import Machine, allows_unaligned

LINE_MARK = "; kernel line "
UNLIKELY_WEIGHTS = '!0 = !{!"branch_weights", i32 1, i32 2000}'

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
_INSTRUCTIONS = {"fdiv", "sdiv", "udiv", "srem", "urem", "and", "or", "xor", "shl", "lshr", "ashr"}
_FLOAT_INTRINSICS = ("fabs", "sqrt", "floor", "ceil", "roundeven", "copysign", "fma")
_INTRINSICS = {name: name for name in (*_FLOAT_INTRINSICS, "ctpop", "smin", "smax", "umin", "umax")}
_INTRINSICS |= {"ftrunc": "trunc", "muladd": "fmuladd"}


@functools.cache
def type_text(type: Type) -> str:
    if type.lanes > 1:
        return f"<{type.lanes} x {type_text(type.scalar)}>"
    if type.kind == "float":
        return _FLOAT_NAMES[type.bits]
    return {"int": f"i{type.bits}", "bfloat": "bfloat", "pointer": "ptr", "void": "void"}[type.kind]


@functools.cache
def _suffix(type: Type) -> str:
    return (f"v{type.lanes}" if type.lanes > 1 else "") + f"{type.kind[0]}{type.bits}"


def _number(number: int | float, type: Type) -> str:
    if type.kind == "pointer":
        return "null"
    if type.kind == "int":
        return str(number)
    if type.bits < 64:
        with np.errstate(over="ignore"):
            number = float(np.float32(number) if type.bits == 32 else np.float16(number))
    return "0x" + struct.pack(">d", number).hex().upper()


def _is_below(start: Value, stop: Value) -> bool:
    """Then a loop needs no test before its first trip. LLVM's time goes by blocks as well as by lines."""
    if stop.op == "add" and stop.args[0] is start:
        return (stop.args[1].constant or 0) > 0
    return start.op == stop.op == "constant" and start.detail < stop.detail


class LlvmRenderer:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.rules = RULES
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.tables: dict[bytes, str] = {}
        self.table_stem = "table"
        self.count = 0
        self.label = ""
        self.exits: list[str] = []
        self.live: set[Value] = set()

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def name(self, x: Value) -> str:
        if not x.text or x.op in ("table", "address"):
            x.text = self.literal(x)
        return x.text

    def literal(self, x: Value) -> str:
        element = type_text(x.type.scalar)
        if x.op == "constant":
            number = _number(x.detail, x.type)
            return number if x.type.lanes == 1 else f"splat ({element} {number})"
        if x.op == "vector":
            return "<" + ", ".join(f"{element} {_number(number, x.type)}" for number in x.detail) + ">"
        if x.op == "table":
            return self.table(x.detail)
        assert x.op == "address", x.op
        if isinstance(x.detail, Function):
            return f"@{x.detail.name}"
        self.declarations[x.detail] = f"declare void @{x.detail}()"
        return f"@{x.detail}"

    def table(self, data: bytes) -> str:
        return self.tables.setdefault(data, f"@{self.table_stem}{len(self.tables)}")

    def typed(self, x: Value) -> str:
        return f"{type_text(x.type)} {self.name(x)}"

    def temporary(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def start(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def external_call(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        if name not in self.declarations:
            self.declarations[name] = f"declare {result} @{name}({', '.join(t for t, _ in arguments)})"
        return f"call {result} @{name}({', '.join(map(' '.join, arguments))})"

    def intrinsic(self, name: str, result: Type, *arguments: tuple[str, str]) -> str:
        return self.external_call(name, type_text(result), *arguments)

    def pair(self, x: Value) -> tuple[str, str]:
        return type_text(x.type), self.name(x)

    def enter(self, function: Function) -> None:
        self.live = live_values(function)
        for value in (*function.parameters, *function.locals):
            value.text = "%" + self.fresh()

    def table_definitions(self, qualifier: str = "") -> list[str]:
        definitions = []
        for data, name in self.tables.items():
            escaped = "\\" + data.hex("\\")
            definitions.append(
                f'{name} = private {qualifier}constant [{len(data)} x i8] c"{escaped}", align 64'
            )
        return definitions

    def function(self, function: Function, exported: bool) -> None:
        self.enter(function)
        parameters = ", ".join(self.typed(parameter) for parameter in function.parameters)
        linkage, inlining = "" if exported else "internal ", " alwaysinline" if function.inline else ""
        self.lines.append(
            f"define {linkage}{type_text(function.result)} @{function.name}({parameters}){inlining} #0 {{"
        )
        self.body(function)

    def declare(self, function: Function) -> None:
        types = ", ".join(type_text(parameter.type) for parameter in function.parameters)
        self.declarations[function.name] = f"declare {type_text(function.result)} @{function.name}({types})"

    def body(self, function: Function) -> None:
        self.start("entry")
        for slot in function.locals:
            self.allocate(slot, *slot.detail)
        self.block(function.body)
        self.lines += ["ret void" if function.result is VOID else "unreachable", "}"]

    def allocate(self, slot: Value, type: Type, count: int) -> None:
        # Raw bytes may hold wider elements, so they need the most that `_align` promises.
        alignment = ", align 4" if type.nbytes < 4 and not allows_unaligned(self.machine) else ""
        self.lines.append(f"{slot.text} = alloca [{count} x {type_text(type)}]{alignment}")
        if count > 1:
            # LLVM 22's SROA merges an array's vector stores in the wrong place unless it has another use.
            blank = self.pair(slot), ("i8", "undef"), ("i64", str(count * type.nbytes)), ("i1", "false")
            self.lines.append(self.intrinsic("llvm.memset.p0.i64", VOID, *blank))

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if block.lines and statement in block.lines:
                self.lines.append(f"{LINE_MARK}{block.lines[statement]}")
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, If):
                self.branch(statement)
            elif statement in self.live:
                instruction = self.rules[statement.op](self, statement, *statement.args)
                if statement.type is not VOID:
                    statement.text = self.temporary(instruction)
                else:
                    self.lines.append(instruction)
        if block.lines:
            self.lines.append(f"{LINE_MARK}{block.lines[block]}")

    def loop(self, loop: Loop) -> None:
        head, latch, end = self.fresh(), self.fresh(), self.fresh()
        self.exits.append(end)
        if loop.index is None or loop.start is None or loop.stop is None or loop.step is None:
            self.lines.append(f"br label %{head}")
            self.start(head)
            self.block(loop.body)
            self.lines.append(f"br label %{head}")
        else:
            start, stop, before = self.name(loop.start), self.name(loop.stop), self.label
            if _is_below(loop.start, loop.stop):
                self.lines.append(f"br label %{head}")
            else:
                self.lines.append(
                    f"br i1 {self.temporary(f'icmp slt i64 {start}, {stop}')}, label %{head}, label %{end}"
                )
            self.start(head)
            loop.index.text = self.temporary(f"phi i64 [{start}, %{before}], [%{latch}.next, %{latch}]")
            self.block(loop.body)
            self.lines.append(f"br label %{latch}")
            self.start(latch)
            self.lines.append(f"%{latch}.next = add nsw i64 {loop.index.text}, {self.name(loop.step)}")
            more = self.temporary(f"icmp slt i64 %{latch}.next, {stop}")
            self.lines.append(f"br i1 {more}, label %{head}, label %{end}")
        self.start(self.exits.pop())

    def branch(self, branch: If) -> None:
        then, otherwise, end = self.fresh(), self.fresh(), self.fresh()
        weights = ", !prof !0" if branch.unlikely else ""
        skip = otherwise if branch.otherwise else end
        self.lines.append(f"br i1 {self.name(branch.condition)}, label %{then}, label %{skip}{weights}")
        for label, block in ((then, branch.then), (otherwise, branch.otherwise)):
            if block:
                self.start(label)
                self.block(block)
                self.lines.append(f"br label %{end}")
        self.start(end)


def _binary(r: LlvmRenderer, v: Value, x: Value, y: Value) -> str:
    prefix = "f" if v.type.kind == "float" and v.op != "fdiv" else ""
    return f"{prefix}{v.op} {r.typed(x)}, {r.name(y)}"


def _multiply(r: LlvmRenderer, v: Value, x: Value, y: Value) -> str:
    """For Hexagon, LLVM 22 aborts where it folds a shift into a product with a small negative constant."""
    is_small_negative = v.type.kind == "int" and y.op == "constant" and -256 < y.constant < 0
    if not (is_small_negative and v.type.lanes == 1 and r.machine.triple.startswith("hexagon")):
        return _binary(r, v, x, y)
    return f"sub {type_text(v.type)} 0, {r.temporary(f'mul {r.typed(x)}, {-y.constant}')}"


def _divide(r: LlvmRenderer, v: Value, x: Value, y: Value) -> str:
    """LLVM 22 takes 0 / 0 for zero in a lane where it sees both, and drops a select that hides the NaN."""
    has_fence = r.machine.triple.startswith(("x86", "aarch64", "arm64"))
    if v.type.lanes == 1 or y.op == "constant" or not has_fence:
        return _binary(r, v, x, y)
    hidden = r.temporary(r.intrinsic(f"llvm.arithmetic.fence.{_suffix(v.type)}", v.type, r.pair(y)))
    return f"fdiv {r.typed(x)}, {hidden}"


def _overloaded(r: LlvmRenderer, v: Value, *args: Value) -> str:
    return r.intrinsic(f"llvm.{_INTRINSICS[v.op]}.{_suffix(v.type)}", v.type, *map(r.pair, args))


def _extreme(r: LlvmRenderer, v: Value, x: Value, y: Value) -> str:
    wins = r.temporary(f"fcmp {'olt' if v.op == 'fmin' else 'ogt'} {r.typed(x)}, {r.name(y)}")
    return _select(r, f"{type_text(BOOL.times(v.type.lanes))} {wins}", x, y)


def _select(r: LlvmRenderer, condition: str, x: Value, y: Value) -> str:
    if not (x.type.is_float and r.machine.triple.startswith("hexagon")):
        return f"select {condition}, {r.typed(x)}, {r.typed(y)}"
    # There LLVM would make a choice of floats into sfmax, which drops NaN.
    bits = type_text(x.type.as_int)
    choices = ", ".join(f"{bits} {r.temporary(f'bitcast {r.typed(v)} to {bits}')}" for v in (x, y))
    return f"bitcast {bits} {r.temporary(f'select {condition}, {choices}')} to {type_text(x.type)}"


def _compare(r: LlvmRenderer, v: Value, x: Value, y: Value) -> str:
    relation = v.detail
    if x.type.kind == "float":
        relation = "une" if relation == "ne" else relation if relation[0] == "u" else "o" + relation
        return f"fcmp {relation} {r.typed(x)}, {r.name(y)}"
    return f"icmp {'s' if relation[0] in 'lg' else ''}{relation} {r.typed(x)}, {r.name(y)}"


def _cast(r: LlvmRenderer, v: Value, x: Value) -> str:
    instruction = f"{v.detail} {r.typed(x)} to {type_text(v.type)}"
    if v.detail in ("fptosi", "fptoui"):
        return f"freeze {type_text(v.type)} {r.temporary(instruction)}"
    return instruction


def _splat(r: LlvmRenderer, v: Value, x: Value) -> str:
    type = type_text(v.type)
    one = r.temporary(f"insertelement {type} poison, {r.typed(x)}, i64 0")
    return f"shufflevector {type} {one}, {type} poison, <{v.type.lanes} x i32> zeroinitializer"


def _shuffle(r: LlvmRenderer, v: Value, x: Value, y: Value) -> str:
    lanes = ", ".join(f"i32 {lane if lane >= 0 else 'poison'}" for lane in v.detail)
    return f"shufflevector {r.typed(x)}, {r.typed(y)}, <{v.type.lanes} x i32> <{lanes}>"


def _align(r: LlvmRenderer, type: Type) -> str:
    return f"align {1 if allows_unaligned(r.machine) else min(max(type.bits // 8, 1), 4)}"


def _masked_load(r: LlvmRenderer, v: Value, address: Value, mask: Value, *since: Value) -> str:
    if v.type.lanes == 1:
        zeros = r.table(bytes(16))
        safe = r.temporary(f"select {r.typed(mask)}, {r.typed(address)}, ptr {zeros}")
        return f"load {type_text(v.type)}, ptr {safe}, {_align(r, v.type)}"
    fill = type_text(v.type), "zeroinitializer"
    return r.intrinsic(f"llvm.masked.load.{_suffix(v.type)}.p0", v.type, r.pair(address), r.pair(mask), fill)


def _masked_store(r: LlvmRenderer, v: Value, address: Value, x: Value, mask: Value) -> str:
    return r.intrinsic(
        f"llvm.masked.store.{_suffix(x.type)}.p0", VOID, r.pair(x), r.pair(address), r.pair(mask)
    )


def _addresses(r: LlvmRenderer, type: Type, pointer: Value, indices: Value) -> tuple[str, str]:
    instruction = f"getelementptr {type_text(type.scalar)}, {r.typed(pointer)}, {r.typed(indices)}"
    return type_text(POINTER.times(type.lanes)), r.temporary(instruction)


def _gather(r: LlvmRenderer, v: Value, pointer: Value, indices: Value, mask: Value, *since: Value) -> str:
    name = f"llvm.masked.gather.{_suffix(v.type)}.v{v.type.lanes}p0"
    fill = type_text(v.type), "zeroinitializer"
    return r.intrinsic(name, v.type, _addresses(r, v.type, pointer, indices), r.pair(mask), fill)


def _scatter(r: LlvmRenderer, v: Value, pointer: Value, indices: Value, mask: Value, x: Value) -> str:
    name = f"llvm.masked.scatter.{_suffix(x.type)}.v{x.type.lanes}p0"
    return r.intrinsic(name, VOID, r.pair(x), _addresses(r, x.type, pointer, indices), r.pair(mask))


def _compare_exchange(r: LlvmRenderer, v: Value, *operands: Value) -> str:
    both = r.temporary(f"cmpxchg {', '.join(map(r.typed, operands))} seq_cst seq_cst")
    return f"extractvalue {{{type_text(v.type)}, i1}} {both}, 0"


def _leave(r: LlvmRenderer, v: Value, condition: Value) -> str:
    r.label = r.fresh()
    return f"br {r.typed(condition)}, label %{r.exits[-1]}, label %{r.label}\n{r.label}:"


def _return(r: LlvmRenderer, v: Value, *result: Value) -> str:
    r.label = r.fresh()
    return f"ret {r.typed(result[0]) if result else 'void'}\n{r.label}:"


def _prefetch(r: LlvmRenderer, v: Value, pointer: Value) -> str:
    options = ("i32", "0"), ("i32", str(4 - v.detail)), ("i32", "1")
    return r.intrinsic("llvm.prefetch.p0", VOID, r.pair(pointer), *options)


def _named_intrinsic(r: LlvmRenderer, v: Value, *args: Value) -> str:
    return r.intrinsic(v.detail, v.type, *map(r.pair, args))


def _call(r: LlvmRenderer, v: Value, callee: str, args: Sequence[Value]) -> str:
    return f"call {type_text(v.type)} {callee}({', '.join(map(r.typed, args))})"


RULES: dict[str, Callable[..., str]] = {
    **dict.fromkeys((*_INSTRUCTIONS, "add", "sub"), _binary),
    **dict.fromkeys(_INTRINSICS, _overloaded),
    "mul": _multiply,
    "fdiv": _divide,
    "fmin": _extreme,
    "fmax": _extreme,
    "fneg": lambda r, v, x: f"fneg {r.typed(x)}",
    "ctlz": lambda r, v, x: r.intrinsic(f"llvm.ctlz.{_suffix(v.type)}", v.type, r.pair(x), ("i1", "false")),
    "compare": _compare,
    "select": lambda r, v, c, x, y: _select(r, r.typed(c), x, y),
    "cast": _cast,
    "intrinsic": _named_intrinsic,
    "call_intrinsic": _named_intrinsic,
    "splat": _splat,
    "shuffle": _shuffle,
    "extract": lambda r, v, x, lane: f"extractelement {r.typed(x)}, {r.typed(lane)}",
    "insert": lambda r, v, x, y, lane: f"insertelement {r.typed(x)}, {r.typed(y)}, {r.typed(lane)}",
    "offset": lambda r, v, p, index: f"getelementptr {type_text(v.detail)}, {r.typed(p)}, {r.typed(index)}",
    "load": lambda r, v, p, *since: f"load {type_text(v.type)}, {r.typed(p)}, {_align(r, v.type)}",
    "store": lambda r, v, p, x: f"store {r.typed(x)}, {r.typed(p)}, {_align(r, x.type)}",
    "get": lambda r, v, slot: f"load {type_text(v.type)}, {r.typed(slot)}",
    "set": lambda r, v, slot, x: f"store {r.typed(x)}, {r.typed(slot)}",
    "masked_load": _masked_load,
    "masked_store": _masked_store,
    "gather": _gather,
    "scatter": _scatter,
    "copy": lambda r, v, *args: r.intrinsic(
        "llvm.memcpy.p0.p0.i64", VOID, *map(r.pair, args), ("i1", "false")
    ),
    "prefetch": _prefetch,
    "atomic": lambda r, v, p, x: f"atomicrmw {v.detail} {r.typed(p)}, {r.typed(x)} seq_cst",
    "atomic_load": lambda r, v, p: (
        f"load atomic {type_text(v.type)}, {r.typed(p)} seq_cst, align {v.type.nbytes}"
    ),
    "compare_exchange": _compare_exchange,
    "leave": _leave,
    "return": _return,
    "call": lambda r, v, *args: _call(r, v, f"@{v.detail.name}", args),
    "call_pointer": lambda r, v, pointer, *args: _call(r, v, r.name(pointer), args),
}


class Definitions(NamedTuple):
    """A part of a module."""

    text: str
    declarations: dict[str, str]  # of what it needs from outside, by name


def define(exported: Sequence[Function], machine: Machine, table_stem: str = "table") -> Definitions:
    """These functions and all that they call."""
    renderer = LlvmRenderer(machine)
    renderer.table_stem = table_stem
    public = set(exported)
    for function in with_callees(exported):
        if function.is_external:
            renderer.declare(function)
        else:
            renderer.function(function, function in public)
    return Definitions("\n".join([*renderer.table_definitions(), *renderer.lines]), renderer.declarations)


def module(parts: Sequence[Definitions], machine: Machine) -> str:
    declarations = {name: line for part in parts for name, line in part.declarations.items()}
    width = machine.vector_bytes * 8
    trailer = [
        f'attributes #0 = {{ nounwind "no-builtins" "prefer-vector-width"="{width}" }}',
        UNLIKELY_WEIGHTS,
    ]
    header = f'target triple = "{machine.triple}"'
    return "\n".join([header, *(part.text for part in parts), *declarations.values(), *trailer])


def render(exported: Sequence[Function], machine: Machine, definitions: dict[str, str] | None = None) -> str:
    """A module of these functions and all that they call. `definitions` has LLVM text for outside names."""
    text, declarations = define(exported, machine)
    return module([Definitions(text, declarations | (definitions or {}))], machine)
