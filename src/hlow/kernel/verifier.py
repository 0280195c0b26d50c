"""Checks kernel IR.

- A value is used only after its definition, within its block and its function.
- Arithmetic has operands of its result's type, of the right kind; a condition is a truth.
- Memory is reached through pointers, under masks with as many lanes as the data.
- Loop bounds are i64 with a positive step, and `leave` stands inside a loop.
- Calls and returns match the function's types, and callees are listed.
"""

from __future__ import annotations

from collections.abc import Iterable

from hlow.errors import HlowError
from hlow.kernel.builder import FLOAT_OPS, INTEGER_OPS, NUMBER_OPS
from hlow.kernel.ir import BOOL, I64, POINTER, VOID, Block, Function, If, Loop, Value, with_callees

_ALWAYS_VISIBLE = {"constant", "vector", "table", "address", "mark"}
_THROUGH_A_POINTER = {
    *("offset", "load", "store", "get", "set", "copy", "prefetch"),
    *("atomic", "atomic_load", "call_pointer"),
}
_MASK_PLACES = {"masked_load": 1, "masked_store": 2, "gather": 2, "scatter": 2}


def verify(functions: Iterable[Function]) -> None:
    for function in with_callees(functions):
        _Verifier(function).block(function.body, in_loop=False)


class _Verifier:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.visible = {*function.parameters, *function.locals}

    def require(self, holds: object, what: str, problem: str) -> None:
        if not holds:
            raise HlowError(f"invalid kernel IR in {self.function.name}: {what} {problem}")

    def use(self, what: str, *values: Value) -> None:
        for x in values:
            is_visible = x.op in _ALWAYS_VISIBLE or x in self.visible
            self.require(is_visible, what, f"uses a {x.op} that is not defined there")

    def block(self, block: Block, in_loop: bool, index: Value | None = None) -> None:
        defined = [] if index is None else [index]
        self.visible.update(defined)
        for statement in block.statements:
            if isinstance(statement, Loop):
                bounds = [x for x in (statement.start, statement.stop, statement.step) if x is not None]
                self.use("a loop", *bounds)
                self.require(all(x.type == I64 for x in bounds), "a loop", "needs i64 bounds")
                step = bounds[2].constant if bounds else None
                self.require(step is None or step > 0, "a loop", "needs a positive step")
                self.block(statement.body, True, statement.index)
            elif isinstance(statement, If):
                self.use("an if", statement.condition)
                self.require(statement.condition.type == BOOL, "an if", "needs one truth")
                for branch in filter(None, (statement.then, statement.otherwise)):
                    self.block(branch, in_loop)
            else:
                self.use(statement.op, *statement.args)
                self.require(in_loop or statement.op != "leave", "leave", "stands outside any loop")
                types = ", ".join(repr(x.type) for x in statement.args)
                self.require(
                    self.is_typed(statement), statement.op, f"cannot give {statement.type} from {types}"
                )
                self.visible.add(statement)
                defined.append(statement)
        self.visible.difference_update(defined)

    def is_typed(self, x: Value) -> bool:
        op, types = x.op, [arg.type for arg in x.args]
        if op in NUMBER_OPS or op in FLOAT_OPS or op in INTEGER_OPS:
            return set(types) == {x.type} and op not in (INTEGER_OPS if x.type.is_float else FLOAT_OPS)
        if op == "compare":
            return types[0] == types[1] and x.type == BOOL.times(types[0].lanes)
        if op == "select":
            return types[0] in (BOOL, BOOL.times(x.type.lanes)) and types[1] == types[2] == x.type
        if op == "cast":
            if x.detail == "bitcast":
                return x.type.lanes * x.type.bits == types[0].lanes * types[0].bits
            return x.type.lanes == types[0].lanes
        if op == "shuffle":
            return types[0] == types[1] and max(x.detail) < 2 * types[0].lanes
        if op == "call":
            return x.detail in self.function.callees and types == [p.type for p in x.detail.parameters]
        if op == "return":
            return (types or [VOID]) == [self.function.result]
        if op in _MASK_PLACES:
            lanes = types[1].lanes if x.type is VOID else x.type.lanes
            return types[0] == POINTER and types[_MASK_PLACES[op]] == BOOL.times(lanes)
        return op not in _THROUGH_A_POINTER or types[0] == POINTER
