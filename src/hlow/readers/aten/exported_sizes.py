"""The sizes of an exported program: their names, the values that it admits, and its guards.

torch traces as if no size were 0 or 1, and yet lets a program be called with them. So does hlow, wherever
what torch worked out still holds. It gives `x[:2]` two rows, so with that slice x must have at least two.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx

from hlow.errors import HlowError
from hlow.hlo import sizes, symbolic
from hlow.hlo.ir import Module
from hlow.readers.aten.guards import evaluate, is_about_size_one
from hlow.readers.aten.symbols import Symbols

_ASSUMED_LOW = 2
_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")  # which an executable's dense arguments do not have
_SOURCE = re.compile(r"L((?:\[[^]]*\]|\.(?!size\()\w+)+)(?:\.size\(\)\[(\d+)\])?")


def _inputs(program: Any) -> dict[str, fx.Node]:
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = (spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT")
    return {spec.arg.name: nodes[spec.arg.name] for spec in specs if spec.arg.name in nodes}


def exported_symbols(original: Any, decomposed: Any) -> Symbols:
    """It takes the program as the user exported it too, since decomposing it adds guards."""
    added = [guard for guard in decomposed._guards_code if not is_about_size_one(guard)]
    guards = dict.fromkeys([*original._guards_code, *added])
    return _ExportedSymbols(decomposed, [guard for guard in guards if not _LAYOUT.search(guard)])


class _ExportedSymbols(Symbols):
    def __init__(self, program: Any, guards: list[str]) -> None:
        super().__init__(program.graph.nodes)
        self._inputs, self._guards = _inputs(program), guards
        self._constraints = program.range_constraints
        values = [node.meta.get("val") for node in self._inputs.values()]
        numbers = [x for x in values if isinstance(x, torch.SymInt)]
        self._environment = self._environment or next((x.node.shape_env for x in numbers), None)
        self._names: dict[sympy.Symbol, str] = {}
        self._named_by_user: set[sympy.Symbol] = set()
        self._lows: dict[sizes.Symbol, int] = {}  # of the symbols that admit more than torch assumed
        if self._environment is not None:
            self._find_names()

    def _find_names(self) -> None:
        """As in `Dim("batch")`, or else after the first input that has the size."""
        for source, text in self._environment.source_name_to_debug_name.items():
            node, axis = self._place(source)
            word = re.search(r"[^\W\d]\w*", text)  # The text may be a formula, such as `2*batch + 1`.
            if node and word:
                self._name(node.meta["val"] if axis is None else node.meta["val"].shape[axis], word[0])
        self._named_by_user = set(self._names)
        for name, node in self._inputs.items():
            value = node.meta.get("val")
            self._name(value, name)
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                self._name(size, f"{name}_dim{axis}")

    def _name(self, size: Any, name: str) -> None:
        if isinstance(size, torch.SymInt) and len(symbols := size.node.expr.free_symbols) == 1:
            name = str(sizes.symbol(name))
            while name in self._names.values():
                name += "_"
            self._names.setdefault(next(iter(symbols)), name)

    def _place(self, source: str) -> tuple[fx.Node | None, int | None]:
        """The input and the axis that torch calls `L['batch']['ids'].size()[1]`, say."""
        found = _SOURCE.fullmatch(source)
        if not found:
            return None, None
        keys, axis = re.findall(r"\w+", found[1]), int(found[2]) if found[2] else None
        if keys[0] == "flat_args":
            return list(self._inputs.values())[int(keys[1])], axis
        # An input is named by its path, less the name of a `**kwargs`.
        by_name = {name.lower(): node for name, node in self._inputs.items()}
        names = ("_".join(path).lower() for path in (keys, keys[1:]))
        return next((by_name[name] for name in names if name in by_name), None), axis

    def _declare(self, symbol: sympy.Symbol) -> int:
        low, high = self._range(symbol)
        if self.depends_on_data(symbol):
            return super()._declare(symbol)
        is_declared = symbol in self._named_by_user and symbol in self._constraints
        if low <= _ASSUMED_LOW:
            low = int(self._constraints[symbol].lower) if is_declared else 0
        size = sizes.symbol(self._names.get(symbol, symbol.name), low, high)
        if (ours := sizes.as_symbol(size)) and ours.low < _ASSUMED_LOW:
            self._lows[ours] = ours.low
        return size

    def assume(self, size: int) -> bool:
        if sizes.least(size) >= 0:
            return True
        open_ = [x for x in sizes.symbols_in([size]) if x in self._lows]
        choices = itertools.product(*(range(self._lows[x], min(_ASSUMED_LOW, x.high) + 1) for x in open_))
        for choice in sorted(choices, key=sum):
            lows = dict(zip(open_, choice))
            if sizes.least(sizes.substitute(size, _raised(lows))) >= 0:
                self._lows |= lows
                return True
        return False

    def narrowed(self, module: Module) -> Module:
        lows = {symbol: low for symbol, low in self._lows.items() if low > symbol.low}
        return symbolic.substituted(module, _raised(lows)) if lows else module

    def guards(self) -> Iterator[tuple[str, Callable[[Callable[[fx.Node], Any]], Any]]]:
        for guard in self._guards:
            yield _SOURCE.sub(self._shown, guard), partial(self._holds, guard)

    def _shown(self, source: re.Match[str]) -> str:
        node, axis = self._place(source[0])
        return source[0] if node is None else node.name + ("" if axis is None else f".shape[{axis}]")

    def _holds(self, guard: str, value_of: Callable[[fx.Node], Any]) -> Any:
        def given(source: str) -> Any:
            node, axis = self._place(source)
            if node is not None:
                return value_of(node) if axis is None else value_of(node).dims[axis]
            for symbol, sources in self._environment.var_to_sources.items():
                if any(each.name == source for each in sources):
                    return self.formula(self._environment.replace(symbol))
            raise HlowError(f"cannot check the exported program's guard {guard}: {source} is no input's size")

        return evaluate(ast.parse(guard, mode="eval").body, given)


def _raised(lows: dict[sizes.Symbol, int]) -> dict[sizes.Symbol, int]:
    return {symbol: sizes.symbol(symbol.name, low, symbol.high) for symbol, low in lows.items()}
