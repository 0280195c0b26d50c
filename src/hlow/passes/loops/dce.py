"""Drop what nobody reads: loop variables, results and operands of branches, and arrays that a sort carries.

A computation holds only the nodes that its root and its effects reach, so no dead node needs a pass.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import Code, inlined
from hlow.hlo.shapes import TupleShape
from hlow.passes.loops.control import code_of, elements_read, is_shared_call, rewrite_control
from hlow.passes.loops.loop_form import OpenLoop

_MOST_ROUNDS = 16  # Each is a sweep of the module, so a long chain would take quadratic time.


def dce_throughout(module: Module) -> Module:
    """Each round frees one more level of a nest, or one more loop in a chain of them."""
    for _ in range(_MOST_ROUNDS):
        if (trimmed := dce(module)) is module:
            break
        module = trimmed
    return module


def dce(module: Module) -> Module:
    return rewrite_control(module, _RULES, lambda node, read: _RULES[node.op](node, read))


def _trim_loop(node: Node, read: set[int] | None) -> Code | None:
    return OpenLoop(node).close(read)


def _trim_conditional(node: Node, read: set[int] | None) -> Code | None:
    if is_shared_call(node):
        return None
    kept = None if read is None or len(read) == len(build.elements(node)) else sorted(read)
    pairs = [_trim_branch(branch, x, kept) for branch, x in zip(node.attrs["branches"], node.operands[1:])]
    branches, operands = zip(*pairs)
    if branches == node.attrs["branches"]:
        return None
    trimmed = build.make(ops.CONDITIONAL, node.operands[0], *operands, branches=branches)
    trimmed = build.labelled(trimmed, node.name, node.metadata)
    if kept is None:
        return code_of(trimmed)
    return Code(_spread(node, kept, build.elements(trimmed)), code_of(trimmed).effects)


def _trim_branch(branch: Computation, operand: Node, results: list[int] | None) -> tuple[Computation, Node]:
    if results is not None:
        root = build.tuple_(build.element(branch.root, index) for index in results)
        branch = Computation(branch.name, branch.parameters, root, branch.effects)
    read = elements_read(branch, branch.parameters[0])
    if read is None or len(read) == len(build.elements(operand)):
        return branch, operand
    kept = sorted(read)
    trimmed = build.tuple_(build.element(operand, index) for index in kept)
    parameter = build.parameter(0, trimmed.shape)
    root, effects = inlined(branch, [_spread(operand, kept, build.elements(parameter))])
    return Computation(branch.name, [parameter], root, effects), trimmed


def _trim_sort(node: Node, read: set[int] | None) -> Code | None:
    comparator: Computation = node.attrs["to_apply"]
    if read is None or comparator.effects:
        return None
    compared = {
        p.attrs["number"] // 2 for p in comparator.parameters if comparator.users[p] or p is comparator.root
    }
    kept = sorted(read | compared)
    if len(kept) == len(node.operands):
        return None
    old = [comparator.parameters[2 * index + side] for index in kept for side in (0, 1)]
    new = {p: build.parameter(number, p.shape, p.name) for number, p in enumerate(old)}
    root = inlined(comparator, [new.get(p, p) for p in comparator.parameters]).value
    attrs = node.attrs | {"to_apply": Computation(comparator.name, list(new.values()), root)}
    trimmed = build.make(ops.SORT, *(node.operands[index] for index in kept), **attrs)
    trimmed = build.labelled(trimmed, node.name, node.metadata)
    return Code(_spread(node, kept, build.elements(trimmed)))


def _spread(whole: Node, places: Sequence[int], values: Sequence[Node]) -> Node:
    """A tuple shaped as `whole` with the values in these places, and placeholders in the others."""
    assert isinstance(whole.shape, TupleShape)
    given = dict(zip(places, values))
    return build.tuple_(
        given.get(i) or build.parameter(i, shape) for i, shape in enumerate(whole.shape.elements)
    )


_RULES = {ops.WHILE: _trim_loop, ops.CONDITIONAL: _trim_conditional, ops.SORT: _trim_sort}
