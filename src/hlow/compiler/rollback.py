"""Makes a function give its state back as it came if any of its checks fails.

A program runs to its end whatever its checks find, so the updates themselves must depend on them:

    scatter(cache, position, keys)    ->    scatter(cache, all_hold ? position : -1, keys)
    total + x                         ->    all_hold ? total + x : total
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from hlow.hlo import build, ops
from hlow.hlo.custom_calls import check, is_check
from hlow.hlo.dtypes import S32, S64
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Computation, Implicit, Module, Node, post_order
from hlow.passes.implicit import giving_status

_OUT_OF_BOUNDS = -1  # A scatter drops such an update.


def keeping_state_on_failure(module: Module, state_count: int) -> Module:
    """The state is its last parameters and results."""
    checks = list(filter(is_check, module.nodes))
    if not checks:
        return module
    if not set(checks) <= set(module.entry.effects):
        module = _with_checks_in_the_entry(module, checks)
    entry = module.entry
    verdicts = [node.operands[0] for node in entry.effects if is_check(node)]
    all_hold = functools.reduce(operator.and_, map(Term, verdicts)).node
    # A check may also read a size that the data sets, which is no operand of it.
    sizing = [node for node in entry.nodes if node.op is ops.SET_DIMENSION_SIZE]
    before_verdict = set(post_order([all_hold, *sizing]))

    results, gated = list(build.elements(entry.root)), set()
    for place in range(-state_count, 0):
        old, new = entry.parameters[place], results[place]
        updates = _updates_between(old, new)
        if updates is not None and before_verdict.isdisjoint(updates):
            gated.update(updates)
        else:
            results[place] = _either(all_hold, new, old)
    root = build.tuple_(results) if entry.root.is_tuple else results[0]
    return replace(module, entry=_with_gates(entry, root, gated, all_hold))


def _with_checks_in_the_entry(module: Module, checks: list[Node]) -> Module:
    """Loops and branches carry out the number of the first that failed."""
    complaints = tuple(dict.fromkeys(node.attrs["backend_config"] for node in checks))
    entry = giving_status(module, complaints).entry
    root, status = build.elements(entry.root)
    statuses = Implicit(complaints=complaints).statuses
    last = [check((~Term(status).equals(code)).node, complaint) for code, complaint in statuses.items()]
    return replace(module, entry=Computation(entry.name, entry.parameters, root, [*entry.effects, *last]))


def _updates_between(old: Node, new: Node) -> list[Node] | None:
    """The writes to parts of `old` that make `new`. None if it is made in any other way."""
    updates = []
    while new is not old:
        if new.op is ops.DYNAMIC_UPDATE_SLICE or _can_drop_its_updates(new):
            updates.append(new)
        elif new.op not in (ops.RESHAPE, ops.COPY):
            return None
        new = new.operands[0]
    return updates


def _can_drop_its_updates(node: Node) -> bool:
    if node.op is not ops.SCATTER or node.is_tuple:
        return False
    return bool(node.indexing_dims.index_map) and node.operands[1].dtype in (S32, S64)


def _with_gates(entry: Computation, root: Node, updates: set[Node], all_hold: Node) -> Computation:
    """Other readers of these updates get the gated ones too, which keeps the work in place."""
    copies: dict[Node, Node] = {}
    for node in post_order([*entry.effects, root]):
        operands = [copies[operand] for operand in node.operands]
        if node in updates:
            operands[1] = _gated_operand(node, operands, all_hold)
        copies[node] = node if tuple(operands) == node.operands else node.with_operands(operands)
    return Computation(entry.name, entry.parameters, copies[root], [copies[x] for x in entry.effects])


def _gated_operand(update: Node, operands: list[Node], all_hold: Node) -> Node:
    """A scatter's indices, or the values that a dynamic-update-slice writes."""
    whole, given, *starts = operands
    if update.op is ops.SCATTER:
        return _either(all_hold, given, build.full_like(given, _OUT_OF_BOUNDS))
    present = build.make(ops.DYNAMIC_SLICE, whole, *starts, sizes=given.dims)
    return _either(all_hold, given, present)


def _either(predicate: Node, if_true: Node, if_false: Node) -> Node:
    return build.make(ops.SELECT, build.broadcast(predicate, if_true.dims, ()), if_true, if_false)
