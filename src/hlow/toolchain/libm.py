"""The exact functions that LLVM takes from libm where a machine lacks them. A library holds its own."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from hlow.kernel.builder import Builder
from hlow.kernel.conversions import round_to_odd
from hlow.kernel.ir import F32, F64, Function, Type, Unit, Value
from hlow.kernel.math.floats import layout_of, two_sum
from hlow.toolchain import soft_float


def define(
    unit: Unit, name: str, parameters: Sequence[Type], result: Type, body: Callable[..., Value]
) -> Function:
    """A function under the exact name that LLVM's own calls use."""
    b = Builder(unit, name, parameters, result)
    b.return_(body(b, *b.parameters))
    return b.function.named(name)


def _roundeven(b: Builder, x: Value) -> Value:
    size, whole = b.op("fabs", x), 2.0 ** layout_of(x).mantissa_bits
    return b.op("copysign", b.select(size < whole, (size + whole) - whole, size), x)


def _floor(b: Builder, x: Value) -> Value:
    nearest = _roundeven(b, x)
    return b.select(nearest > x, nearest - 1, nearest)


def _fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    if x.type == F64:
        return soft_float.fma(b, x, y, z)
    x, y, z = (b.cast("fpext", operand, F64) for operand in (x, y, z))
    total, error = two_sum(x * y, z)
    is_inexact = (b.op("fabs", error) > 0) & (b.op("fabs", total) < math.inf)
    return b.cast(
        "fptrunc", round_to_odd(b, total, is_inexact, is_inexact & ((total < 0) ^ (error < 0))), F32
    )


_ROUNDING: dict[str, Callable[..., Value]] = {
    "roundeven": _roundeven,
    "floor": _floor,
    "ceil": lambda b, x: -_floor(b, -x),
    "trunc": lambda b, x: b.op("copysign", _floor(b, b.op("fabs", x)), x),
}


def lacking(unit: Unit, text: str) -> list[Function]:
    """Those that this LLVM module will call."""
    machine = unit.machine
    can_round = machine.has("sse4.1") or not machine.triple.startswith(("x86", "hexagon"))
    bodies = ({} if can_round else _ROUNDING) | ({} if machine.has_fma else {"fma": _fma})
    used = re.findall(r"^declare [^@]*@llvm\.(\w+)\.(?:v\d+)?f(32|64)\(", text, re.MULTILINE)
    if machine.triple.startswith("hexagon") and ("sqrt", "64") in used:
        bodies["sqrt"], used = soft_float.square_root, [pair for pair in used if pair != ("sqrt", "32")]
    return [
        define(unit, name + "f" * (real == F32), [real] * (3 if name == "fma" else 1), real, bodies[name])
        for name, real in dict.fromkeys((name, Type("float", int(bits))) for name, bits in used)
        if name in bodies
    ]
