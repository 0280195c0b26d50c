"""The form that back ends are promised: every contraction has one type, and there is no `pack`."""

from __future__ import annotations

from collections.abc import Callable, Collection

from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import CONTRACTIONS
from hlow.hlo.rewrite import Rule, rewrite_computations, rewrite_nodes
from hlow.passes.fusion.config import FusionConfig
from hlow.passes.widening import Widener, absorb_conversions, is_mixed

# Gets a node of a fusion's body, and the stages before it. It changes only what the node itself reads.
_FusedRule = Callable[[Node, Collection[Node]], Node | None]

_CHANGED = (ops.FUSION, ops.PACK, *CONTRACTIONS)


def to_plain(module: Module) -> Module:
    widen = Widener()
    return _rewrite(module, lambda node: _held(node) if node.op is ops.PACK else widen(node), _widen_in_body)


def from_plain(module: Module) -> Module:
    """Gives contractions their narrow operands again. What was a `pack` stays stored, behind its barrier."""
    return _rewrite(module, absorb_conversions, _narrow_in_body)


def plain_kernel(node: Node) -> Node:
    """A node that has a kernel, as `to_plain` would leave it."""
    return (_in_body(node, _widen_in_body) if node.op is ops.FUSION else None) or node


def _held(pack: Node) -> Node:
    arranged = build.transpose(pack.operands[0], pack.attrs["dimensions"])
    return arranged if arranged.op is ops.CONSTANT else build.make(ops.OPT_BARRIER, arranged)


def _widen_in_body(node: Node, stages: Collection[Node]) -> Node | None:
    if not is_mixed(node):
        return None
    return node.with_operands([build.convert(x, node.dtype) for x in node.operands])


def _narrow_in_body(node: Node, stages: Collection[Node]) -> Node | None:
    if not (narrowed := absorb_conversions(node)):
        return None
    pairs = zip(node.operands, narrowed.operands)
    operands = tuple(new if old.op is ops.CONVERT and old not in stages else old for old, new in pairs)
    return None if operands == node.operands else node.with_operands(operands)


def _rewrite(module: Module, rule: Rule, fused_rule: _FusedRule) -> Module:
    bodies = {node.attrs["to_apply"] for node in module.nodes_of([ops.FUSION])}

    def anywhere(node: Node) -> Node | None:
        return _in_body(node, fused_rule) if node.op is ops.FUSION else rule(node)

    return rewrite_computations(module, lambda c: c if c in bodies else rewrite_nodes(c, anywhere, _CHANGED))


def _in_body(fusion: Node, rule: _FusedRule) -> Node | None:
    body = fusion.attrs["to_apply"]
    has_stages = '"stages"' in fusion.attrs["backend_config"]  # A back end may make fusions of its own.
    if not has_stages or body.ops.isdisjoint(CONTRACTIONS):
        return None
    config = FusionConfig.of(fusion)
    new: dict[Node, Node] = {}
    stages: set[Node] = set()
    for node in body.nodes:
        operands = tuple(new[x] for x in node.operands)
        copy = node if operands == node.operands else node.with_operands(operands)
        new[node] = rule(copy, stages) or copy
        if node in config.stages:
            stages.add(new[node])
    if all(old is copy for old, copy in new.items()):
        return None
    config = config._replace(stages={new[node]: axes for node, axes in config.stages.items()})
    body = Computation(body.name, [new[x] for x in body.parameters], new[body.root], config.stages)
    return fusion.with_attrs(to_apply=body, backend_config=config.text(body))
