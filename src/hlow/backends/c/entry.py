"""What the `run` functions of all targets share: their parameters, and the choice of a variant."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlow.backends.c.header import array_parameters, shape_constants
from hlow.backends.c.names import distinct_macros
from hlow.backends.c.shipment import ShippedFunction
from hlow.backends.c.state import StateBlock
from hlow.backends.c.statuses import Status
from hlow.hlo.sizes import Symbol
from hlow.kernel.builder import Builder
from hlow.kernel.ir import POINTER, Type, Value


class Call(NamedTuple):
    """The parameters that come from the function, before the workspace."""

    state: list[Value]  # the address of each array that the function takes
    given_sizes: dict[Symbol, Value]
    inputs: list[Value]
    outputs: list[Value]
    found_sizes: dict[Symbol, Value]  # pointers


def parameter_types(function: ShippedFunction, block: StateBlock, size_t: Type) -> list[Type]:
    signature = function.signature
    pointer_count = len(signature.parameters) + len(signature.results) + len(function.found_sizes)
    return [POINTER] * bool(block.arrays) + [size_t] * len(function.given_sizes) + [POINTER] * pointer_count


def checked_call(
    b: Builder, function: ShippedFunction, block: StateBlock, parameters: Sequence[Value]
) -> Call:
    """Of parameters with those types. The function returns if a size is outside its bounds."""
    rest = iter(parameters)
    state = []
    if block.arrays:
        start = next(rest)
        state = [b.offset(start, block.offsets[name]) for name in function.state]
    given = dict(zip(function.given_sizes, rest))
    inputs = list(itertools.islice(rest, len(function.signature.parameters)))
    outputs = list(itertools.islice(rest, len(function.signature.results)))
    for symbol, size in given.items():
        is_outside = b.compare("ugt", size - symbol.low, symbol.high - symbol.low)
        b.return_if(is_outside, Status.BAD_SIZE.value, unlikely=True)
    return Call(state, given, inputs, outputs, dict(zip(function.found_sizes, rest)))


def run_a_variant(b: Builder, function: ShippedFunction, call: Call, run: Callable[[int], Value]) -> None:
    """Ends the function. `run` emits the variant of that number, and gives its status."""
    *special, _ = function.variants
    for number, variant in enumerate(special):
        matches = (call.given_sizes[symbol].eq(value) for symbol, value in variant.only_for.items())
        with b.if_(functools.reduce(operator.and_, matches)):
            b.return_(_as_listed(b, function, number, run(number)))
    b.return_(_as_listed(b, function, len(special), run(len(special))))


def _as_listed(b: Builder, function: ShippedFunction, number: int, status: Value) -> Value:
    """Each variant numbers its own checks, and the header those of the whole function."""
    listed = {complaint: code for code, complaint in function.implicit.statuses.items()}
    result = status
    for code, complaint in function.variants[number].module.implicit.statuses.items():
        if listed[complaint] != code:
            result = b.select(status.eq(code), listed[complaint], result)
    return result


def definitions(prefix: str, function: ShippedFunction) -> list[str]:
    """The header's constants for its sizes and its arrays."""
    symbols, lines = (*function.given_sizes, *function.found_sizes), []
    for symbol, macro in zip(symbols, distinct_macros([symbol.name for symbol in symbols], "sizes")):
        lines += [
            f"/* The bounds of the size {symbol.name}, both included. */",
            f"#define {prefix.upper()}_SIZE_{macro}_MIN {symbol.low}",
            f"#define {prefix.upper()}_SIZE_{macro}_MAX {symbol.high}",
            "",
        ]
    return [*lines, *shape_constants(prefix, function.signature)]


def prototype_lines(function: ShippedFunction, block: StateBlock) -> list[str]:
    return [
        *["    void *state,"] * bool(block.arrays),
        *(f"    size_t {_size_name(symbol)}," for symbol in function.given_sizes),
        *array_parameters(function.signature),
        *(f"    size_t *{_size_name(symbol)}," for symbol in function.found_sizes),
    ]


def _size_name(symbol: Symbol) -> str:
    """`size_t` is taken. `size_T` is not, as sizes differ by more than their case."""
    return "size_T" if symbol.name == "t" else f"size_{symbol.name}"
