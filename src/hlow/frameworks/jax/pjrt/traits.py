"""What dispatch must know of a program, from the text of the StableHLO that JAX has sent."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

# JAX writes a `scan` so, and a `fori_loop` of fixed bounds. MLIR names each integer constant %c or %c_N.
_COUNTED_LOOP = re.compile(
    r"cond \{\n(?:.* = stablehlo\.constant .*\n)?"
    r"(?P<indent> *)%\w+ = stablehlo\.compare +LT, (?P<counter>%iterArg\w*), %c(?:_\d+)?,.*\n"
    r" *stablehlo\.return .*\n *\} do \{\n"
    # The body adds a constant to the counter. This only looks ahead, since other loops may be inside.
    r"(?=(?:(?P=indent).*\n)*?(?P=indent)%\w+ = stablehlo\.add (?P=counter), %c(?:_\d+)? )"
)
_CUSTOM_CALL = re.compile(r'stablehlo\.custom_call @"?([^"(]+)')
_SIGNATURE = re.compile(r"func\.func public @main\((.*)")
_SIGNATURE_PART = re.compile(
    r'mhlo\.layout_mode = "\{(?P<layout>[\d,]+)[^"]*"|mhlo\.memory_kind = "(?P<kind>\w+)"'
    r'|"(?:\\.|[^"\\])*"|(?P<array>tensor<|!stablehlo\.token)|(?P<arrow>\) -> )'
)


class Traits(NamedTuple):
    has_loop: bool
    has_open_loop: bool  # whose number of trips depends on data
    custom_calls: list[str]
    # By the numbers of the arrays that are not row-major, or not in the device's own memory.
    parameter_layouts: dict[int, tuple[int, ...]]
    result_layouts: dict[int, tuple[int, ...]]
    parameter_memories: dict[int, str]
    result_memories: dict[int, str]


def of(text: str) -> list[Any]:
    """In a form that JSON keeps, for `from_stored`."""
    layouts: tuple[list[Any], list[Any]] = [], []
    memories: tuple[list[Any], list[Any]] = [], []
    side, number = 0, -1
    signature = _SIGNATURE.search(text)
    for part in _SIGNATURE_PART.finditer(signature[1] if signature else ""):
        if part["array"]:
            number += 1
        elif part["arrow"]:
            side, number = 1, -1
        elif part["kind"] not in (None, "device"):
            memories[side].append([number, part["kind"]])
        elif part["layout"] and (axes := [*map(int, part["layout"].split(","))]) != sorted(axes)[::-1]:
            layouts[side].append([number, axes])
    loops = text.count("stablehlo.while")
    is_open = loops > 0 and loops > len(_COUNTED_LOOP.findall(text))
    return [loops > 0, is_open, sorted(set(_CUSTOM_CALL.findall(text))), *layouts, *memories]


def from_stored(stored: list[Any]) -> Traits:
    has_loop, has_open_loop, custom_calls, *pairs = stored
    parameter_layouts, result_layouts = ({n: tuple(axes) for n, axes in each} for each in pairs[:2])
    return Traits(
        has_loop,
        has_open_loop,
        custom_calls,
        parameter_layouts,
        result_layouts,
        dict(pairs[2]),
        dict(pairs[3]),
    )
