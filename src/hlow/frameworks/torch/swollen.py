"""Finds the values of a joint graph that are huge beside what they are made from, as attention's weights are.

Saved for the backward graph, they would be stored whole. Recomputed there, they can be made in strips.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import fx
from torch._functorch.partitioners import _size_of, get_default_op_list

from hlow.passes.disjoint_sets import DisjointSets
from hlow.passes.strips.limits import FOR_CORES
from hlow.readers.aten import randomness  # noqa: F401  (defines hlow::uniform)

aten = torch.ops.aten

_MATMULS = {aten.mm, aten.bmm}
_SHRINKING = {*_MATMULS, aten.sum, aten.mean, aten.amax, aten._scaled_dot_product_flash_attention_for_cpu}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_ALSO_CHEAP = {aten._softmax, aten._safe_softmax, aten.tril, aten.triu, aten.copy}
_ALSO_CHEAP |= {aten.empty, aten.empty_like, aten.empty_permuted, torch.ops.hlow.uniform}  # as dropout has


class _Origin(NamedTuple):
    source: int  # elements of the largest array that it swells from
    has_matmul: bool


def _op(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    return _size_of(node) // value.element_size() if isinstance(value, torch.Tensor) else 0


def _is_cheap(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    is_listed = _op(node) in _ALSO_CHEAP or get_default_op_list().is_recomputable(node)
    return is_listed or node.target.is_view or torch.Tag.pointwise in node.target.tags


def _origin(node: fx.Node, origins: dict[fx.Node, _Origin]) -> _Origin | None:
    if _elements(node) < FOR_CORES.huge:
        return None
    if _op(node) in _MATMULS:
        origin = _Origin(max(map(_elements, node.all_input_nodes)), has_matmul=True)
    elif _is_cheap(node):
        inputs = [origins.get(x) or _Origin(_elements(x), has_matmul=False) for x in node.all_input_nodes]
        # Joined with a bias or a mask that is in memory, a matmul is still not worth saving.
        origin = max([x for x in inputs if x.has_matmul] or inputs, default=_Origin(1, has_matmul=False))
    else:
        return None
    return origin if _elements(node) >= FOR_CORES.swelling * origin.source else None


def swollen_values(graph: fx.Graph) -> list[fx.Node]:
    """Those of the forward pass, unless they or others joined to them are needed whole."""
    origins: dict[fx.Node, _Origin] = {}
    families: DisjointSets[fx.Node] = DisjointSets()
    backward = {node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name}
    for node in graph.nodes:
        if not backward.isdisjoint(node.all_input_nodes) and node.op != "output":
            backward.add(node)
        elif origin := _origin(node, origins):
            origins[node] = origin
            for x in node.all_input_nodes:
                if x in origins and origins[x].has_matmul:
                    families.join(node, x)

    def takes_strips(user: fx.Node, node: fx.Node) -> bool:
        # A recomputed matmul may round otherwise, and so no longer equal its saved maximum.
        if _op(user) in _COMPARISONS and origins[node].has_matmul:
            return False
        return user in origins or user in backward or _op(user) in _SHRINKING

    whole = {families.find(x) for x in origins if not all(takes_strips(user, x) for user in x.users)}
    return [node for node in origins if families.find(node) not in whole]
