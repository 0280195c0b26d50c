"""torch's symbolic integers as HLO's sizes. Only their formulas and ranges are read, never their hints."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions

from hlow.hlo import sizes
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.aten.types import FROM_TORCH

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
# A float with so few binary places, times any size, is exact in float64.
_FINEST_FRACTION = 1024


def subgraph(node: Any) -> fx.GraphModule | None:
    """The branch or the loop's body that a node names."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    found = functools.reduce(getattr, node.target.split("."), node.graph.owning_module)
    return found if isinstance(found, fx.GraphModule) else None


def with_inner_nodes(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    for node in nodes:
        yield node
        if inner := subgraph(node):
            yield from with_inner_nodes(inner.graph.nodes)


def symbols_in(values: Iterable[Any]) -> set[sympy.Symbol]:
    return {symbol for x in values if isinstance(x, SYMBOLIC) for symbol in x.node.expr.free_symbols}


def dimensions(nodes: Iterable[fx.Node]) -> list[torch.SymInt]:
    """The symbolic ones, of all the tensors that these nodes and their subgraphs make."""
    values = tree_leaves([node.meta.get("val") for node in with_inner_nodes(nodes)])
    dims = (size for x in values if isinstance(x, torch.Tensor) for size in x.shape)
    return [size for size in dims if isinstance(size, torch.SymInt)]


def memory_order(dims: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The axes from major to minor, or None if the elements may have gaps or overlap."""
    if 0 in dims:
        return tuple(range(len(dims)))
    by_stride = {strides[axis]: axis for axis, size in enumerate(dims) if size != 1}
    minor_first, step = [], 1
    for _ in range(len(dims) - list(dims).count(1)):
        if step not in by_stride:
            return None
        minor_first.append(by_stride.pop(step))
        step *= dims[minor_first[-1]]
    return tuple(axis if size == 1 else minor_first.pop() for axis, size in enumerate(dims))


class Symbols:
    """The symbols that size the tensors of some nodes. Any other symbol is only a value.

    `given` replaces symbols by numbers or by other symbols. Whoever calls the module answers for that, for
    torch's guards, and for what is in `assumed`.
    """

    def __init__(self, nodes: Iterable[fx.Node], given: Mapping[sympy.Symbol, Any] | None = None) -> None:
        dims = dimensions(nodes)
        self._environment: Any = dims[0].node.shape_env if dims else None
        self._given = {symbol: sympy.sympify(x) for symbol, x in (given or {}).items() if x is not symbol}
        self.assumed: list[int] = []  # sizes that must not be negative
        self.sizing = symbols_in(dims)
        self.meanings: dict[sizes.Symbol, sympy.Expr] = {}  # what each of HLO's symbols is in torch's
        self._known: dict[sympy.Expr, int] = {}
        self._strides: dict[sympy.Expr, sympy.Expr] = {}

    def size(self, value: Any) -> int:
        return self.formula(value.node.expr) if isinstance(value, torch.SymInt) else value

    def size_or_none(self, value: Any) -> int | None:
        """None for a number that is no formula of sizes."""
        try:
            return self.size(value) if isinstance(value, torch.SymInt | int) else None
        except NeedsFixedSize:
            return None

    def shape(self, tensor: torch.Tensor) -> ArrayShape:
        return ArrayShape(FROM_TORCH[tensor.dtype], tuple(map(self.size, tensor.shape)))

    def strides(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(self._stride(x.node.expr) if isinstance(x, torch.SymInt) else x for x in tensor.stride())

    def _stride(self, formula: sympy.Expr) -> int:
        """torch multiplies by max(1, size), which differs from the size only where strides mean nothing."""
        if formula not in self._strides:
            floors = [each for each in formula.atoms(functions.Max) if 1 in each.args]
            plain = {each: functions.Max(*(x for x in each.args if x != 1)) for each in floors}
            self._strides[formula] = formula.xreplace(plain)
        return self.formula(self._strides[formula])

    def order(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        dims = self.shape(tensor).dims
        try:
            return memory_order(dims, self.strides(tensor))
        except NeedsFixedSize:  # A stride is a symbol of its own.
            return None

    def depends_on_data(self, symbol: sympy.Symbol) -> bool:
        return bool(self._environment.is_unbacked_symint(symbol))

    def assume(self, size: int) -> bool:
        """Sees to it that the size is never negative, or else gives False: the module must then check."""
        if sizes.least(size) < 0:
            self.assumed.append(size)
        return True

    def narrowed(self, module: Module) -> Module:
        """The module, for only the sizes that `assume` has left."""
        return module

    def guards(self) -> Iterable[Any]:
        """What the module must check about its arguments."""
        return ()

    def leave_to_caller(self, dims: Iterable[torch.SymInt]) -> None:
        """Gives a symbol of its own to each part of these sizes that HLO cannot spell, as `int(1.1 * n)`."""
        for formula in dict.fromkeys(size.node.expr for size in dims):
            whole = formula.xreplace(self._given)
            for part in sympy.postorder_traversal(whole):
                if not part.is_integer or not part.free_symbols:
                    continue
                try:
                    self.formula(part)
                except NeedsFixedSize:
                    low, high = self._range(part)
                    if low >= 0 or part == whole:
                        self._known[part] = self._meaning(
                            sizes.symbol(f"t{len(self.meanings)}", low, high), part
                        )

    def _meaning(self, size: int, formula: sympy.Expr) -> int:
        if symbol := sizes.as_symbol(size):
            self.meanings[symbol] = formula
        return size

    def _declare(self, symbol: sympy.Symbol) -> int:
        low, high = self._range(symbol)
        if low < 0:
            raise NeedsFixedSize(f"a size depends on the integer {symbol}, which may be negative")
        return sizes.symbol(symbol.name, 0 if self.depends_on_data(symbol) else low, high)

    def _range(self, formula: sympy.Expr) -> tuple[int, int]:
        known = self._environment.bound_sympy(formula)
        return int(max(known.lower, -1)), int(min(known.upper, sizes.MAX_SIZE))

    def formula(self, formula: sympy.Expr) -> int:
        if formula not in self._known:
            replaced = formula.xreplace(self._given)
            self._known[formula] = self._converted(formula) if replaced == formula else self.formula(replaced)
        return self._known[formula]

    def _converted(self, formula: sympy.Expr) -> int:
        parts = map(self.formula, formula.args)
        match formula:
            case sympy.Integer():
                return int(formula)
            case sympy.Symbol() if formula in self.sizing:
                return self._meaning(self._declare(formula), formula)
            case sympy.Add():
                return sum(parts)
            case sympy.Mul():
                return math.prod(parts)
            case sympy.Pow() | functions.PowByNatural() if formula.args[1].is_Integer and formula.args[1] > 0:
                return math.prod([next(parts)] * int(formula.args[1]))
            case functions.FloorDiv():
                return next(parts) // next(parts)
            case functions.Mod() | functions.PythonMod() | sympy.Mod():
                return next(parts) % next(parts)
            case functions.Max() | sympy.Max():
                return functools.reduce(sizes.maximum, parts)
            case functions.Min() | sympy.Min():
                return functools.reduce(sizes.minimum, parts)
            case functions.Identity() | functions.ToFloat():
                return next(parts)
            case functions.FloorToInt() | sympy.floor():
                dividend, divisor = self._quotient(*formula.args)
                return dividend // divisor
            case functions.CeilToInt() | sympy.ceiling():
                dividend, divisor = self._quotient(*formula.args)
                return (dividend + divisor - 1) // divisor
            case functions.TruncToInt():
                dividend, divisor = self._quotient(*formula.args)
                return sizes.maximum(dividend, 0) // divisor - sizes.maximum(-dividend, 0) // divisor
        raise NeedsFixedSize(f"hlow cannot follow the size {formula} at run time")

    def _quotient(self, formula: sympy.Expr) -> tuple[int, int]:
        """A float that is rounded at most once, in a last division. The divisor is not negative."""
        if not isinstance(formula, functions.IntTrueDiv | functions.FloatTrueDiv):
            return self._exact(formula)
        (a, b), (c, d) = map(self._exact, formula.args)
        return (a * d, b * c) if c >= 0 else (-a * d, -b * c)

    def _exact(self, formula: sympy.Expr) -> tuple[int, int]:
        if formula.is_Number:
            fraction = Fraction(float(formula))
            if fraction.denominator > _FINEST_FRACTION:
                raise NeedsFixedSize(f"a size depends on how a product with {float(formula)} rounds")
            return fraction.numerator, fraction.denominator
        if not formula.is_Add and not formula.is_Mul:
            return self.formula(formula), 1
        (a, b), *others = map(self._exact, formula.args)
        for c, d in others:
            a, b = a * d + c * b if formula.is_Add else a * c, b * d
        return a, b
