"""Rewrites what `torch._check` does with `x.item()` as ops on tensors, since a library has no Python."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

_SAME_NAMES = "eq ne lt le gt ge add sub mul"
_ON_TENSORS = {
    **{getattr(operator, name): getattr(aten, name).Tensor for name in _SAME_NAMES.split()},
    operator.mod: aten.remainder.Tensor,
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    operator.neg: aten.neg.default,
    operator.abs: aten.abs.default,
    torch.sym_not: aten.logical_not.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
    torch.sym_ite: aten.where.self,
}


def _type_of(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def _is_only_checked(node: fx.Node) -> bool:
    return all(
        user.target is aten._assert_scalar.default or user.target in _ON_TENSORS and _is_only_checked(user)
        for user in node.users
    )


def check_numbers_as_tensors(graph: fx.Graph) -> None:
    """A number with any other use stays as it is."""
    tensors: dict[fx.Node, fx.Node] = {}

    def made(number: Any, op: Any, *arguments: Any) -> fx.Node:
        node = graph.call_function(op, arguments)
        node.meta["val"] = torch.empty((), dtype=_type_of(number), device="cpu")
        return node

    def as_tensor(x: Any) -> fx.Node:
        return tensors.get(x, x) if isinstance(x, fx.Node) else made(x, aten.scalar_tensor.default, x)

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target is aten._local_scalar_dense.default and _is_only_checked(node):
                tensors[node] = made(node.meta["val"], aten._to_copy.default, *node.args)
            elif tensors.keys().isdisjoint(node.all_input_nodes):
                continue
            elif node.target is aten._assert_scalar.default:
                node.target, node.args = aten._assert_async.msg, (tensors[node.args[0]], *node.args[1:])
            else:
                tensors[node] = made(node.meta["val"], _ON_TENSORS[node.target], *map(as_tensor, node.args))
    for node, tensor in reversed(tensors.items()):
        node.replace_all_uses_with(tensor)
        graph.erase_node(node)
