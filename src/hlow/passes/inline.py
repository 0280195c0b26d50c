"""Replace calls and fusions by their bodies, as far as the program's size allows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Metadata, Module, Node
from hlow.hlo.rewrite import images, relinked

# Inlining may take a module to this many nodes, and may always add a quarter as many.
SIZE_LIMIT = 40_000
# Tried in turn: the size above which a computation with several callers stays a call.
_THRESHOLDS = (math.inf, 4096, 512, 64, 8, 0)
_CALLS = (ops.CALL, ops.FUSION)


def inline_calls(module: Module) -> Module:
    """Equal calls merge, effects keep their order, and a fusion that stays becomes a call."""
    if module.ops.isdisjoint(_CALLS):
        return module
    calling = [op for op in module.ops if op.callee_names]
    callers = {computation: computation.nodes_of(calling) for computation in module.computations}
    inlined, standalone = _choose(module, callers)
    done: dict[Computation, Computation] = {}
    for computation in module.computations:
        if computation in standalone:
            flattener = _Flattener(inlined, done)
            done[computation] = flattener.flatten(computation) if callers[computation] else computation
    return replace(module, entry=done[module.entry])


def _choose(
    module: Module, callers: dict[Computation, list[Node]]
) -> tuple[set[Computation], set[Computation]]:
    """The computations whose calls are inlined, and those that the result still holds."""
    calls = {c: _distinct_callees(nodes) for c, nodes in callers.items()}
    regions = {r for nodes in callers.values() for n in nodes if n.op not in _CALLS for r in n.called}
    sites = Counter(callee for callees in calls.values() for callee in callees)
    limit = max(SIZE_LIMIT, sum(len(c.nodes) for c in callers) + SIZE_LIMIT // 4)
    for threshold in _THRESHOLDS:
        sizes: dict[Computation, int] = {}
        inlined: set[Computation] = set()
        for computation, callees in calls.items():
            size = len(computation.nodes) + sum(sizes[callee] for callee in callees if callee in inlined)
            sizes[computation] = min(size, limit + 1)
            if size <= threshold or (sites[computation] == 1 and computation not in regions):
                inlined.add(computation)
        standalone = {module.entry, *regions, *(callee for callee in sites if callee not in inlined)}
        if sum(sizes[computation] for computation in standalone) <= limit:
            break
    return inlined, standalone


def _distinct_callees(nodes: list[Node]) -> list[Computation]:
    """The callee of each call, counting equal calls once."""
    calls = (node for node in nodes if node.op in _CALLS)
    distinct = {n if n.has_effect else (n.attrs["to_apply"], n.operands): n.attrs["to_apply"] for n in calls}
    return list(distinct.values())


def _within(call: Metadata, own: Metadata | None) -> Metadata:
    """JAX names an op from the start of its own function, so the call has the rest of its name scope."""
    outermost = call.op_name.partition("/")[0]
    if own and own.op_name and outermost.startswith("jit(") and not own.op_name.startswith(outermost):
        return own._replace(op_name=f"{call.op_name}/{own.op_name}")
    return own or call


class _Flattener:
    """Copies from the top down, so that a node is copied once however deeply it is nested."""

    def __init__(self, inlined: set[Computation], done: dict[Computation, Computation]) -> None:
        self._inlined, self._done = inlined, done
        self._results: dict[tuple[Computation, tuple[Node, ...]], Node] = {}
        self._made: dict[Hashable, Node] = {}
        self._effects: list[Node] = []

    def flatten(self, computation: Computation) -> Computation:
        root = self._copy(computation, computation.parameters, None)
        return Computation(computation.name, computation.parameters, root, self._effects)

    def _copy(self, body: Computation, arguments: tuple[Node, ...], of_call: Metadata | None) -> Node:
        """It recurses only on calls, whose depth the verifier bounds."""
        copies = dict(zip(body.parameters, arguments))
        for node in body.nodes[len(arguments) :]:
            op, metadata = node.op, _within(of_call, node.metadata) if of_call else node.metadata
            operands = images(node.operands, copies)
            if op in _CALLS and (callee := node.attrs["to_apply"]) in self._inlined:
                if callee.effects or (callee, operands) not in self._results:
                    self._results[callee, operands] = self._copy(callee, operands, metadata)
                copies[node] = self._results[callee, operands]
            elif op is ops.GET_TUPLE_ELEMENT and operands[0].op is ops.TUPLE:
                copies[node] = operands[0].operands[node.attrs["index"]]
            elif body.effects and node.has_effect:
                copies[node] = self._new(node, operands, metadata)
                self._effects.append(copies[node])
            else:
                # Copies of one function repeat much, which every pass before `simplify` would carry along.
                is_elided = op is ops.CONSTANT and node.attrs["value"] is None
                is_apart = is_elided or op is ops.DOT  # Each dot may yet absorb a transpose of its own.
                key = object() if is_apart else (op, id(node.attrs), id(node.shape), operands)
                if (copy := self._made.get(key)) is None:
                    copy = self._made[key] = self._new(node, operands, metadata)
                copies[node] = copy
        return copies[body.root]

    def _new(self, node: Node, operands: tuple[Node, ...], metadata: Metadata | None) -> Node:
        op, attrs = node.op, relinked(node, self._done).attrs if node.op.callee_names else node.attrs
        if op is ops.FUSION:
            op, attrs = ops.CALL, {"to_apply": attrs["to_apply"]}
        return Node(op, node.shape, operands, attrs, node.name, metadata)
