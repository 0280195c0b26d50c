"""Brings swollen arrays into the loops that read them, where they can then be made in strips.

The gradient of a scan over layers stacks each layer's attention weights in one loop, for another to read:

    forward:  weights[n] = f(q, k)                   forward:  qs[n], ks[n] = q, k
    backward: ... weights[m] ...              ->     backward: ... f(qs[m], ks[m]) ...

A mask that all layers share is made before both loops, and moves into them in the same way.
"""

from __future__ import annotations

from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import is_pointwise
from hlow.hlo.rewrite import copy_nodes, rewrite_computations
from hlow.passes.loops.closures import closed
from hlow.passes.loops.dce import dce_throughout
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.simplify import simplify
from hlow.passes.simplify.arithmetic import number
from hlow.passes.strips.families import Families, swells
from hlow.passes.strips.limits import Limits
from hlow.passes.strips.masks import cone, mask_sources


class _Recipe(NamedTuple):
    """How to make any row of a stack. The values are those of the computation that holds the loop."""

    row: Node
    stacked: dict[Node, Node]  # what the row is made from -> the stack of that
    fixed: dict[Node, Node]  # or, if it is the same on every trip, its value


def recompute_in_loops(module: Module, limits: Limits) -> Module:
    if ops.WHILE not in module.ops:
        return module
    result = rewrite_computations(module, lambda computation: _recompute(computation, limits))
    if result is module:
        return module
    # A stack dies in the loop that fills it only once the loop that read it is trimmed.
    return simplify(dce_throughout(result))  # Rows that were remade one by one share their matmul again.


def _is_candidate(node: Node, limits: Limits) -> bool:
    if node.has_effect or node.operands[0].op is not ops.TUPLE:
        return False
    is_flat = not any(x.is_tuple for x in node.operands[0].operands)
    return is_flat and any(swells(each, limits) for each in node.attrs["body"].nodes_of([ops.DOT]))


def _recompute(computation: Computation, limits: Limits) -> Computation:
    loops = {node for node in computation.nodes_of([ops.WHILE]) if _is_candidate(node, limits)}
    if not loops:
        return computation
    new: dict[Node, Node] = {}
    recipes: dict[Node, _Recipe] = {}
    for old in computation.nodes:
        operands = tuple(new[x] for x in old.operands)
        if old.op is ops.GET_TUPLE_ELEMENT and old.operands[0] in loops:
            new[old] = build.element(operands[0], old.attrs["index"])
            continue
        new[old] = node = old if operands == old.operands else old.with_operands(operands)
        if old in loops:
            new[old] = (
                _rewritten(OpenLoop(node), _passed_on(computation, old, loops), recipes, limits) or node
            )
    if all(new[loop].op is ops.WHILE for loop in loops):
        return computation
    effects = [new[node] for node in computation.effects]
    return Computation(computation.name, computation.parameters, new[computation.root], effects)


def _passed_on(computation: Computation, loop: Node, loops: set[Node]) -> list[int]:
    """The loop's results that only other such loops read."""

    def starts_loops(node: Node) -> bool:
        return node.op is ops.TUPLE and node is not computation.root and loops >= {*computation.users[node]}

    elements = [x for x in computation.users[loop] if x.op is ops.GET_TUPLE_ELEMENT]
    return [x.attrs["index"] for x in elements if all(map(starts_loops, computation.users[x]))]


def _rewritten(
    loop: OpenLoop, passed_on: list[int], recipes: dict[Node, _Recipe], limits: Limits
) -> Node | None:
    """The tuple of the loop's results. Adds a recipe for each of them that need not be stacked."""
    remade = _masks(loop, limits) | _rows(loop, recipes)
    copies = {variable: variable for variable in loop.initial} | remade
    copy_nodes([loop.test.value, *loop.updates.values()], copies)
    for variable in loop.variables:
        if not loop.is_invariant(variable):
            loop.updates[variable] = copies[loop.updates[variable]]

    stacks: dict[Node, Node] = {}
    offered = _stack_sources(loop, [loop.variables[n] for n in passed_on], stacks, limits)
    if not remade and not offered:
        return None
    variables, body, test = list(loop.initial), loop.node.attrs["body"], loop.node.attrs["condition"]
    result = build.make(
        ops.WHILE,
        build.tuple_(loop.initial.values()),
        condition=closed(test.name, variables, copies[loop.test.value]),
        body=closed(body.name, variables, build.tuple_(loop.updates[x] for x in variables)),
    )
    finals = dict(zip(variables, build.elements(build.labelled(result, loop.node.name, loop.node.metadata))))
    for variable, (row, sources) in offered.items():
        stacked = {x: finals[stacks[x]] for x in sources if x in stacks}
        recipes[finals[variable]] = _Recipe(
            row, stacked, {x: loop.initial[x] for x in sources if x not in stacks}
        )
    return build.tuple_(finals[variable] for variable in loop.variables)


def _masks(loop: OpenLoop, limits: Limits) -> dict[Node, Node]:
    """For each invariant that is large but cheaply made from little, the same made within the loop."""
    remade = {}
    for variable in filter(loop.is_invariant, loop.variables):
        value = loop.initial[variable]
        if (sources := mask_sources(value, limits)) is not None:
            copies = {x: loop.add_invariant(x) for x in sources}
            copy_nodes([value], copies)
            remade[variable] = copies[value]
    return remade


def _rows(loop: OpenLoop, recipes: dict[Node, _Recipe]) -> dict[Node, Node]:
    """For each read of a row that has a recipe, that row made anew."""
    remade = {}
    passed: dict[Node, Node] = {}
    for read in loop.body_nodes():
        if read.op is not ops.DYNAMIC_SLICE or (stack := read.operands[0]) not in loop.initial:
            continue
        recipe = recipes.get(loop.initial[stack])
        if not recipe or not loop.is_invariant(stack) or read.dims != recipe.row.dims:
            continue
        for value in (*recipe.fixed.values(), *recipe.stacked.values()):
            passed[value] = passed.get(value) or loop.add_invariant(value)
        copies = {x: passed[value] for x, value in recipe.fixed.items()}
        for x, value in recipe.stacked.items():
            copies[x] = build.row_at(passed[value], read.operands[1])
        copy_nodes([recipe.row], copies)
        remade[read] = copies[recipe.row]
    return remade


def _is_stack(loop: OpenLoop, variable: Node) -> bool:
    """Whether trip n writes its row n, for every row."""
    update = loop.updates[variable]
    if update.op is not ops.DYNAMIC_UPDATE_SLICE or update.operands[0] is not variable or not variable.rank:
        return False
    row, place = update.operands[1:3]
    counts_trips = place in loop.initial and number(loop.initial[place]) == 0 and loop.step(place) == 1
    return counts_trips and row.dims == (1, *variable.dims[1:]) and loop.trip_count() == variable.dims[0]


def _stack_sources(
    loop: OpenLoop, variables: list[Node], stacks: dict[Node, Node], limits: Limits
) -> dict[Node, tuple[Node, list[Node]]]:
    """The row of each stack of swollen rows, and its sources. Those that vary are added to `stacks`."""
    families = Families(Computation("trip", list(loop.initial), build.tuple_(loop.updates.values())), limits)
    swollen = {node for node, member in families.members.items() if member.is_swollen}
    small = max((families.members[x].source for x in swollen if x.op is ops.DOT), default=0)

    def is_recomputed(x: Node) -> bool:
        return x in swollen or x in families.counted or (is_pointwise(x) and x.array.size > small)

    found: dict[Node, tuple[Node, list[Node]]] = {}
    for variable in variables:
        if not _is_stack(loop, variable) or loop.updates[variable].operands[1] not in swollen:
            continue
        _, row, place, *_ = loop.updates[variable].operands
        inside, sources = cone(row, is_recomputed)
        varying = [x for x in sources if x not in loop.initial or not loop.is_invariant(x)]
        saves_memory = 2 * sum(x.array.nbytes for x in varying) <= row.array.nbytes
        if not saves_memory or not families.comparisons.isdisjoint(inside):
            continue
        found[variable] = row, sources
        for x in varying:
            if x not in stacks:
                stack = stacks[x] = loop.add_invariant(build.full((variable.dims[0], *x.dims), 0, x.dtype))
                loop.updates[stack] = build.with_row(stack, place, x)
    return found
