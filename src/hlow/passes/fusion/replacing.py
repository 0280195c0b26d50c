"""Rewrites nodes that were chosen beforehand, by a look at the whole computation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hlow.hlo import build
from hlow.hlo.ir import Computation, Node, post_order
from hlow.hlo.rewrite import moved, successor


def replace_nodes(
    computation: Computation,
    inputs: Mapping[Node, Sequence[Node]],
    make: Callable[[Node, list[Node]], Node | None],
) -> Computation:
    """Each key of `inputs` becomes make(key, its inputs as they have become), unless that is None."""
    if not inputs:
        return computation
    new: dict[Node, Node] = {}
    known: set[Node] = set()
    for old in computation.nodes:
        if old in inputs and (better := make(old, [new[x] for x in inputs[old]])):
            labelled: dict[Node, Node] = {}
            for number, fresh in enumerate(post_order([better], known)):
                node = successor(fresh, old, labelled, takes_name=fresh is better)
                if old.name and not node.name:  # Fusion's reasons quote names before any report gives some.
                    node = build.labelled(node, f"{old.name}_{node.op.name}{number}", node.metadata)
                labelled[fresh] = node
            known.update(labelled.values())
            new[old] = labelled.get(better, better)
        else:
            new[old] = moved(old, new)
            known.add(new[old])
    effects = [new[node] for node in computation.effects]
    return Computation(computation.name, computation.parameters, new[computation.root], effects)
