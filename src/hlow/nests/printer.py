"""Nests as text: the loops, then each value once, in the order in which they can be computed."""

from __future__ import annotations

from collections.abc import Iterable

from hlow.hlo.combiners import plain_ops
from hlow.nests.index import Atom, Index, Var
from hlow.nests.ir import (
    Apply,
    Array,
    Choose,
    Clamped,
    Constant,
    Expr,
    Indices,
    Load,
    Nest,
    Nests,
    Packed,
    Product,
    Reduction,
    Tests,
    unevaluated,
)


def print_nests(found: Nests) -> str:
    written = [array for nest in found.nests for array, _ in nest.writes()]
    inner = [array for array in written if array not in found.results]
    lines = [
        f"{title}: {', '.join(f'{array} {array.shape}' for array in arrays)}"
        for title, arrays in (("operands", found.operands), ("results", found.results), ("inner", inner))
        if arrays
    ]
    lines += [f"{found.results[new]} starts as {found.operands[old]}" for new, old in found.updates.items()]
    return "\n".join([*lines, *(_Printer(nest).text for nest in found.nests)])


class _Printer:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.names: dict[Expr, str] = {}
        self.lines: list[str] = []
        for store in nest.stores:
            place = self._element(store.array, store.indices)
            self.lines.append(f"{place} = {self._name(store.value)}{self._guard(store.tests)}")
        for reduction in nest.reductions:
            self._reduction(reduction)
        head = f"for {', '.join(map(self._loop, nest.variables))}:" if nest.variables else "once:"
        self.text = "\n  ".join([head, *self.lines])

    def _loop(self, variable: Var) -> str:
        kinds = {"shared": self.nest.tiled, "reduced": self.nest.reduced, "serial": self.nest.serial}
        notes = [kind for kind, variables in kinds.items() if variable in variables]
        return f"{variable} < {variable.limit}" + (f" ({', '.join(notes)})" if notes else "")

    def _reduction(self, reduction: Reduction) -> None:
        places = ", ".join(self._element(array, reduction.indices) for array in reduction.arrays)
        how = "/".join(op.name for op in plain_ops(reduction.combiner) or ()) or "combine"
        kind = "running " if reduction.is_running else "" if reduction.can_reorder else "ordered "
        self.lines.append(
            f"{places} = {kind}{how} {self._all(reduction.values)} from {self._all(reduction.initial)}"
        )

    def _all(self, expressions: Iterable[Expr]) -> str:
        return ", ".join(map(self._name, expressions))

    def _name(self, root: Expr) -> str:
        """Defines what it needs first."""
        for expr in unevaluated(root, self.names):
            if isinstance(expr, Constant):
                self.names[expr] = str(expr.value)
            else:
                text = self._definition(expr)
                self.names[expr] = f"v{len(self.lines)}"
                self.lines.append(f"{self.names[expr]}: {expr.dtype} = {text}")
        return self.names[root]

    def _definition(self, expr: Expr) -> str:
        args = self._all(expr.args)
        if isinstance(expr, Load):
            return self._element(expr.array, expr.indices) + self._guard(expr.tests)
        if isinstance(expr, Apply):
            attrs = [item for item in expr.attrs.items() if item[0] in (*expr.op.required, *expr.op.defaults)]
            return f"{expr.op.name}({', '.join([args, *(f'{k}={v}' for k, v in attrs)])})"
        if isinstance(expr, Choose):
            return f"{self._name(expr.args[0])}{self._guard(expr.tests)} else {self._name(expr.args[1])}"
        if isinstance(expr, Product):
            return f"{expr.unit.instruction}({args})"
        return f"word({args})" if isinstance(expr, Packed) else self._index(expr.indices[0])

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Clamped):
            return f"clamp({atom.low}, {self._name(atom.value)}, {atom.high})"
        return str(atom)

    def _index(self, index: Index) -> str:
        return index.text(self._atom)

    def _element(self, array: Array, indices: Indices) -> str:
        return f"{array}[{', '.join(map(self._index, indices))}]"

    def _guard(self, tests: Tests) -> str:
        return " if " + " and ".join(f"{self._index(test)} >= 0" for test in tests) if tests else ""
