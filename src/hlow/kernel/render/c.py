"""Renders kernel IR as C11. A dialect, such as OpenCL C, overrides `CRenderer`'s hooks and adds rules.

The code must be compiled without contraction of a * b + c (`-ffp-contract=off`), and for a little-endian
machine with IEEE 754 arithmetic. Integers are held unsigned, so that none overflows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlow.errors import HlowError
from hlow.kernel.ir import F32, F64, VOID, Block, Function, If, Loop, Type, Value
from hlow.kernel.liveness import live_values
from hlow.kernel.render.scalarise import scalarise
from hlow.target.machine import Machine

_HEADER = """\
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef int64_t i64;
typedef float f32; typedef double f64;"""

_COUNT_ONES = """\
static inline u64 count_ones(u64 x) {
  x -= x >> 1 & 0x5555555555555555u;
  x = (x & 0x3333333333333333u) + (x >> 2 & 0x3333333333333333u);
  return ((x + (x >> 4)) & 0x0f0f0f0f0f0f0f0fu) * 0x0101010101010101u >> 56;
}"""
_BIT_LENGTH = """\
static inline u64 bit_length(u64 x) {
  for (int n = 1; n < 64; n *= 2) x |= x >> n;
  return count_ones(x);
}"""

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "fdiv": "/", "udiv": "/", "urem": "%"}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}
_FUNCTIONS = {name: name for name in ("fabs", "sqrt", "floor", "ceil", "copysign", "fma")}
_FUNCTIONS |= {"ftrunc": "trunc", "roundeven": "rint"}


class CRenderer:
    """`rules` maps an op to a function of (renderer, value, *arguments) that gives a C expression."""

    # Defines bool, u8 to u64, i8 to i64, f32 and f64, and math functions that take either float.
    header = _HEADER
    table_qualifier = "static const _Alignas(64)"
    # As for `scalarise`. The dialect then names vector types, and has rules for extract and pack.
    vector_moves = False

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.rules = dict(RULES)
        self.definitions: dict[str, None] = {}  # what goes between the header and the functions
        self.lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._tables: dict[bytes, str] = {}
        self._live: set[Value] = set()

    # Hooks

    def type_name(self, type: Type) -> str:
        if type.lanes > 1 or type.is_float and type not in (F32, F64):
            raise HlowError(f"C has no type for {type}")
        if type.kind == "int":
            return "bool" if type.bits == 1 else f"u{type.bits}"
        return {"float": f"f{type.bits}", "pointer": "u8 *", "void": "void"}[type.kind]

    def pointer_type(self, pointer: Value) -> str:
        """Points to bytes. The place for an address space."""
        return "u8 *"

    def load(self, type: Type, pointer: Value) -> str:
        name = self.type_name(type)
        self.define(
            f"static inline {name} load_{type}(u8 *p) {{ {name} x; memcpy(&x, p, sizeof x); return x; }}"
        )
        return f"load_{type}({self.name(pointer)})"

    def store(self, x: Value, pointer: Value) -> str:
        name = self.type_name(x.type)
        self.define(f"static inline void store_{x.type}(u8 *p, {name} x) {{ memcpy(p, &x, sizeof x); }}")
        return f"store_{x.type}({self.name(pointer)}, {self.name(x)})"

    def bitcast(self, text: str, old: Type, new: Type) -> str:
        source, result = self.type_name(old), self.type_name(new)
        body = f"union {{ {source} from; {result} to; }} both; both.from = x; return both.to;"
        self.define(f"static inline {result} as_{result}({source} x) {{ {body} }}")
        return f"as_{result}({text})"

    def opening(self, function: Function, exported: bool) -> list[str]:
        """The lines that start a function, through its brace. They declare its parameters, by `name`."""
        parameters = ", ".join(map(self.declared, function.parameters)) or "void"
        linkage = "" if exported else "static inline " if function.inline else "static "
        return [f"{linkage}{self.type_name(function.result)} {function.name}({parameters}) {{"]

    def local(self, name: str, type: Type, count: int) -> str:
        return f"{self.type_name(type)} {name}[{count}];"

    # For hooks and rules

    def define(self, text: str) -> None:
        self.definitions[text] = None

    def declared(self, x: Value) -> str:
        type = self.pointer_type(x) if x.type.kind == "pointer" else self.type_name(x.type)
        return f"{type} {self.name(x)}"

    def name(self, x: Value) -> str:
        if x.op == "constant":
            return self._number(x.detail, x.type)
        if x.op == "table":
            if x.detail not in self._tables:
                name = self._tables[x.detail] = f"table{len(self._tables)}"
                self.define(f"{self.table_qualifier} u8 {name}[] = {{{','.join(map(str, x.detail)) or 0}}};")
            return f"(({self.pointer_type(x)}){self._tables[x.detail]})"
        if x.op == "address":
            if not isinstance(x.detail, Function):
                self.define(f"extern void {x.detail}(void);")
            return f"((u8 *){getattr(x.detail, 'name', x.detail)})"
        return f"(({self.pointer_type(x)}){self.variable(x)})" if x.op == "local" else self.variable(x)

    def variable(self, x: Value) -> str:
        return self._names.setdefault(x, f"v{len(self._names)}")

    def signed(self, x: Value) -> str:
        return f"-(i32){self.name(x)}" if x.type.bits == 1 else f"(i{x.type.bits}){self.name(x)}"

    def unsigned(self, x: Value) -> str:
        """C would promote a narrow integer to a signed one."""
        return f"(u32){self.name(x)}" if x.type.kind == "int" and x.type.bits < 32 else self.name(x)

    def _number(self, number: int | float, type: Type) -> str:
        if type.kind == "pointer":
            return "((u8 *)0)"
        if type.kind == "int":
            return f"(({self.type_name(type)}){number % (1 << type.bits)}u)"
        with np.errstate(over="ignore"):
            held = np.array(number, f"f{type.nbytes}")
        if math.isfinite(held):
            return f"({float(held).hex()}{'f' * (type == F32)})"
        return self.bitcast(self._number(int(held.view(f"u{type.nbytes}")), type.as_int), type.as_int, type)

    def render(self, exported: Sequence[Function]) -> str:
        """A source file of these functions and all that they call."""
        names = {function.name for function in exported}
        for function in scalarise(exported, self.machine, self.vector_moves):
            self._names, self._live = {}, live_values(function)
            self.lines += ["", *self.opening(function, function.name in names)]
            self.lines += ["  " + self.local(self.variable(slot), *slot.detail) for slot in function.locals]
            self._block(function.body, "  ")
            self.lines.append("}")
        return "\n".join([self.header, *self.definitions, *self.lines, ""])

    def _block(self, block: Block, indent: str) -> None:
        for statement in block.statements:
            if isinstance(statement, Loop):
                self._nested(self._loop_head(statement), statement.body, indent)
            elif isinstance(statement, If):
                self._nested(f"if ({self.name(statement.condition)})", statement.then, indent)
                if statement.otherwise:
                    self._nested("else", statement.otherwise, indent)
            elif statement in self._live:
                if statement.op not in self.rules:
                    raise HlowError(f"the kernel op {statement.op} ({statement.detail}) has no form in C")
                text = self.rules[statement.op](self, statement, *statement.args)
                assignment = "" if statement.type == VOID else f"{self.declared(statement)} = "
                self.lines.append(f"{indent}{assignment}{text};")

    def _nested(self, head: str, block: Block, indent: str) -> None:
        self.lines.append(f"{indent}{head} {{")
        self._block(block, indent + "  ")
        self.lines.append(indent + "}")

    def _loop_head(self, loop: Loop) -> str:
        if loop.index is None or loop.start is None or loop.stop is None or loop.step is None:
            return "for (;;)"
        first = f"{self.declared(loop.index)} = {self.name(loop.start)}"
        more = f"{self.signed(loop.index)} < {self.signed(loop.stop)}"
        return f"for ({first}; {more}; {self.name(loop.index)} += {self.name(loop.step)})"


def _operator(r: CRenderer, v: Value, x: Value, y: Value) -> str:
    text = f"{r.unsigned(x)} {_OPERATORS[v.op]} {r.unsigned(y)}"
    return f"({text}) & 1" if v.type.bits == 1 else text


def _shift(r: CRenderer, v: Value, x: Value, amount: Value) -> str:
    shifted = r.signed(x) if v.op == "ashr" else r.unsigned(x)
    return f"{shifted} {'<<' if v.op == 'shl' else '>>'} ({r.name(amount)} & {v.type.bits - 1})"


def _extreme(r: CRenderer, v: Value, x: Value, y: Value) -> str:
    read = r.signed if v.op[0] == "s" else r.name
    return f"{read(x)} {'<' if v.op.endswith('min') else '>'} {read(y)} ? {r.name(x)} : {r.name(y)}"


def _function(r: CRenderer, v: Value, *args: Value) -> str:
    return f"{_FUNCTIONS[v.op]}({', '.join(map(r.name, args))})"


def _muladd(r: CRenderer, v: Value, *args: Value) -> str:
    return ("fma({}, {}, {})" if r.machine.has_fma else "{} * {} + {}").format(*map(r.name, args))


def _count(r: CRenderer, v: Value, x: Value) -> str:
    r.define(_COUNT_ONES)
    if v.op == "ctpop":
        return f"count_ones({r.name(x)})"
    r.define(_BIT_LENGTH)
    return f"{v.type.bits} - bit_length({r.name(x)})"


def _compare(r: CRenderer, v: Value, x: Value, y: Value) -> str:
    relation = v.detail.removeprefix("u")
    if x.type.is_float and relation != v.detail:
        return f"!({r.name(x)} {_OPPOSITES[relation]} {r.name(y)})"
    read = r.signed if x.type.kind == "int" and v.detail in _OPPOSITES else r.name
    return f"{read(x)} {_RELATIONS[relation]} {read(y)}"


def _cast(r: CRenderer, v: Value, x: Value) -> str:
    if v.detail == "bitcast":
        return r.bitcast(r.name(x), x.type, v.type)
    if v.detail == "trunc" and v.type.bits == 1:
        return f"{r.name(x)} & 1"
    through = {"fptosi": f"(i{max(v.type.bits, 32)})", "ptrtoint": "(uintptr_t)", "inttoptr": "(uintptr_t)"}
    source = r.signed(x) if v.detail in ("sext", "sitofp") else r.name(x)
    return f"({r.type_name(v.type)}){through.get(v.detail, '')}{source}"


def _call_pointer(r: CRenderer, v: Value, pointer: Value, *args: Value) -> str:
    type = f"{r.type_name(v.type)} (*)({', '.join(r.type_name(x.type) for x in args) or 'void'})"
    return f"(({type}){r.name(pointer)})({', '.join(map(r.name, args))})"


def _atomic(r: CRenderer, v: Value, pointer: Value, *x: Value) -> str:
    r.define("#include <stdatomic.h>")
    how = "load" if v.op == "atomic_load" else "exchange" if v.detail == "xchg" else f"fetch_{v.detail}"
    return (
        f"atomic_{how}({', '.join([f'(_Atomic {r.type_name(v.type)} *){r.name(pointer)}', *map(r.name, x)])})"
    )


def _offset(r: CRenderer, v: Value, pointer: Value, index: Value) -> str:
    size = "sizeof(u8 *)" if v.detail.kind == "pointer" else v.detail.nbytes
    return f"{r.name(pointer)} + {r.signed(index)}" + (f" * (i64){size}" if size != 1 else "")


RULES: dict[str, Callable[..., str]] = {
    **dict.fromkeys(_OPERATORS, _operator),
    **dict.fromkeys(("shl", "lshr", "ashr"), _shift),
    **dict.fromkeys(("smin", "smax", "umin", "umax", "fmin", "fmax"), _extreme),
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(("ctpop", "ctlz"), _count),
    **dict.fromkeys(("atomic", "atomic_load"), _atomic),
    "sdiv": lambda r, v, x, y: f"{r.signed(x)} / {r.signed(y)}",
    "srem": lambda r, v, x, y: f"{r.signed(x)} % {r.signed(y)}",
    "fneg": lambda r, v, x: f"-{r.name(x)}",
    "muladd": _muladd,
    "compare": _compare,
    "select": lambda r, v, *args: "{} ? {} : {}".format(*map(r.name, args)),
    "cast": _cast,
    "offset": _offset,
    "load": lambda r, v, pointer: r.load(v.type, pointer),
    "store": lambda r, v, pointer, x: r.store(x, pointer),
    "get": lambda r, v, slot: f"{r.variable(slot)}[0]",
    "set": lambda r, v, slot, x: f"{r.variable(slot)}[0] = {r.name(x)}",
    "copy": lambda r, v, *args: "memmove({}, {}, {})".format(*map(r.name, args)),
    "leave": lambda r, v, condition: f"if ({r.name(condition)}) break",
    "return": lambda r, v, *result: " ".join(["return", *map(r.name, result)]),
    "call": lambda r, v, *args: f"{v.detail.name}({', '.join(map(r.name, args))})",
    "call_pointer": _call_pointer,
}


def render(exported: Sequence[Function], machine: Machine) -> str:
    return CRenderer(machine).render(exported)
