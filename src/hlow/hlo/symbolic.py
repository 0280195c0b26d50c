"""Modules whose sizes are symbols. Each symbol is read off the arguments' shapes, or is set by the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from hlow.errors import HlowError
from hlow.hlo import build, ops, sizes
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import relinked, rewrite_module
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.hlo.sizes import Size, Symbol

_SIZE_OPS = ops.SET_DIMENSION_SIZE, ops.SIZE


class Interface(NamedTuple):
    """How to call a padded module. Tuples are flattened."""

    # With their bounds. If there are any, a last parameter s32[] has their values.
    symbols: tuple[Symbol, ...]
    parameters: tuple[ArrayShape, ...]  # symbolic, as are the results
    results: tuple[ArrayShape, ...]
    # Those that the data set. If there are any, a last result s32[] has their values. A result whose shape
    # has one needs room for its bound.
    result_symbols: tuple[Symbol, ...]
    follows_sizes: bool  # If not, every array needs room for its bound.


def is_symbolic(module: Module) -> bool:
    """Any size comes from a parameter's shape, or from `set-dimension-size`."""
    return bool(argument_symbols(module)) or not module.ops.isdisjoint(_SIZE_OPS)


def symbols_of(shapes: Sequence[Shape]) -> list[Symbol]:
    dims = (size for shape in shapes for leaf in leaves(shape) for size in leaf.dims)
    return sizes.symbols_in(size for size in dims if isinstance(size, Size))


def argument_symbols(module: Module) -> list[Symbol]:
    """In the order of their first use, which is also that of a C function's arguments."""
    return symbols_of([node.shape for node in module.entry.parameters])


def replace_in_shape(shape: Shape, new: Callable[[int], Any]) -> Shape:
    if isinstance(shape, TupleShape):
        return TupleShape(tuple(replace_in_shape(element, new) for element in shape.elements))
    dims = sizes.replace_in(shape.dims, new)
    return shape if dims is shape.dims else replace(shape, dims=dims)


def replace_in_attrs(attrs: Mapping[str, Any], new: Callable[[int], Any]) -> dict[str, Any]:
    return {name: sizes.replace_in(value, new) for name, value in attrs.items()}


def replace_sizes(module: Module, new: Callable[[int], Any]) -> Module:
    done: dict[Computation, Computation] = {}
    new = cache(new)
    for computation in module.computations:
        copies: dict[Node, Node] = {}
        for node in computation.nodes:
            shape, attrs = replace_in_shape(node.shape, new), replace_in_attrs(node.attrs, new)
            operands = tuple(copies[operand] for operand in node.operands)
            copies[node] = relinked(Node(node.op, shape, operands, attrs, node.name, node.metadata), done)
            if node.op is ops.SIZE and isinstance(attrs["size"], int):
                copies[node] = build.constant(attrs["size"], node.dtype)
        parameters = [copies[x] for x in computation.parameters]
        effects = [copies[x] for x in computation.effects]
        done[computation] = Computation(computation.name, parameters, copies[computation.root], effects)
    return replace(module, entry=done[module.entry])


def substituted(module: Module, values: Mapping[Symbol, int]) -> Module:
    """With numbers for all the symbols, this is an ordinary static module. The values may be sizes too."""
    result = replace_sizes(module, lambda size: sizes.substitute(size, values))
    return rewrite_module(result, _of_nothing) if 0 in values.values() else result


def _of_nothing(node: Node) -> Node | None:
    """A size of 0 leaves windows of no elements, and gathers from nothing, which no static op allows."""
    if node.op not in (ops.REDUCE_WINDOW, ops.GATHER, ops.DYNAMIC_SLICE):
        return None
    picks_from_nothing = node.op is not ops.REDUCE_WINDOW and 0 in node.operands[0].dims
    return build.zeros(node.shape) if picks_from_nothing or leaves(node.shape)[0].size == 0 else None


def solve(
    parameters: Sequence[ArrayShape], given: Sequence[Sequence[int]], name: Callable[[int], str]
) -> dict[Symbol, int]:
    """The symbols' values, from the arguments' dimensions. `name` describes a parameter, for an error."""
    pending = []
    for number, (shape, dims) in enumerate(zip(parameters, given)):
        if len(dims) != shape.rank:
            raise HlowError(f"{name(number)} is {shape}, but the argument's shape is {list(dims)}")
        pending += [(number, wanted, found) for wanted, found in zip(shape.dims, dims)]
    values: dict[Symbol, int] = {}
    while pending:
        later = [each for each in pending if not _settle(*each[1:], values, partial(name, each[0]))]
        if len(later) == len(pending):
            raise HlowError(f"{name(later[0][0])}: no argument's shape tells the sizes in {later[0][1]}")
        pending = later
    for number, (shape, dims) in enumerate(zip(parameters, given)):
        if tuple(sizes.substitute(size, values) for size in shape.dims) != tuple(dims):
            known = " and ".join(f"{x.name} = {values[x]}" for x in symbols_of([shape]))
            wanted = f"{shape} with {known}" if known else shape
            raise HlowError(f"{name(number)} is {wanted}, but the argument's shape is {list(dims)}")
    return values


def _settle(wanted: int, found: int, values: dict[Symbol, int], name: Callable[[], str]) -> bool:
    """Finds the value of a dimension's one open symbol, if it has one and is linear in it."""
    rest = sizes.substitute(wanted, values)
    if not isinstance(rest, Size):
        return True
    offset = rest.terms.get((), 0)
    (monomial, factor), *others = sizes.terms_of(rest - offset).items()
    if others or len(monomial) > 1 or not isinstance(symbol := monomial[0], Symbol):
        return False
    value = values[symbol] = (found - offset) // factor
    if not symbol.low <= value <= symbol.high:
        limit = f"at least {symbol.low}" if value < symbol.low else f"at most {symbol.high}"
        raise HlowError(f"{name()} makes the size {symbol.name} {value}, but it must be {limit}")
    return True
