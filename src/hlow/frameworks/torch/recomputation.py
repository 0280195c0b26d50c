"""Cuts a joint graph into forward and backward, so that what is recomputed is right and saves memory.

torch chooses what to save. Beyond that, no random op may run twice, and a recomputation must wait behind a
barrier for the gradient that needs it: or else all of them could run first, and be held at once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import (
    get_default_op_list,
    min_cut_rematerialization_partition,
    must_recompute,
)
from torch.utils.checkpoint import CheckpointPolicy

from hlow.frameworks.torch.swollen import swollen_values
from hlow.readers.aten.translate import BARRIER, is_number, is_selection


@contextmanager
def _attention_as_repeatable() -> Iterator[None]:
    """It is tagged as random for its dropout, which on the CPU it never has."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    tags = attention._tags
    attention._tags = [tag for tag in tags if tag != torch.Tag.nondeterministic_seeded]
    try:
        yield
    finally:
        attention._tags = tags


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _results(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if is_selection(user)] or [node]


def _ends_a_checkpoint(node: fx.Node) -> bool:
    return must_recompute(node) and any(
        must_recompute(user) and user.meta.get("ac_graph_id", -1) > node.meta.get("ac_graph_id", math.inf)
        for user in node.users
    )


def _save_draws(forward: fx.Graph, backward: fx.Graph, output_count: int) -> None:
    """A memory budget overrides the request to save a random op's results."""
    drawn = {node.name: node for node in forward.nodes}
    for node in [node for node in backward.nodes if _is_random(node) and node.name in drawn]:
        for result in _results(node):
            # Saved tensors follow the forward graph's own results, and the backward graph's numbers.
            saved = drawn[node.name]
            if result is not node:
                with forward.inserting_after(saved):
                    saved = forward.node_copy(result, lambda source: drawn[source.name])
            outputs = list(forward.output_node().args[0])
            outputs.insert(output_count, saved)
            forward.output_node().args = (tuple(outputs),)
            with backward.inserting_before(next(x for x in backward.nodes if not is_number(x))):
                received = backward.placeholder(f"saved_{result.name}")
            received.meta["val"] = result.meta["val"]
            result.replace_all_uses_with(received)
            backward.erase_node(result)
        if not node._erased:
            backward.erase_node(node)
    backward.eliminate_dead_code()


def _place_barriers(forward: fx.Graph, backward: fx.Graph, in_strips: set[str]) -> None:
    """torch has put each recomputation just before the first step of the gradient that needs it."""
    in_forward, is_cheap = {node.name for node in forward.nodes}, get_default_op_list().is_recomputable
    in_forward -= in_strips  # A barrier would make these whole.
    gradients = {node for node in backward.find_nodes(op="placeholder") if "tangents" in node.name}
    run: dict[fx.Node, None] = {}
    for node in backward.nodes:
        if node.op != "call_function" or is_number(node):
            continue
        awaited = [x for x in node.all_input_nodes if x in gradients]
        if not awaited:
            run[node] = None
            continue
        # Unasked, torch repeats only cheap ops, which are meant to fuse with their readers.
        if any(x.name in in_forward and (must_recompute(x) or not is_cheap(x)) for x in run):
            inputs = [x for each in run for x in each.all_input_nodes if x not in run]
            for each in run:
                each.meta[BARRIER] = tuple(x.name for x in (*awaited, *inputs))
        gradients.add(node)
        run = {}


@_attention_as_repeatable()
def forward_and_backward(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    for node in joint.graph.nodes:
        # torch saves what one checkpoint hands to the next, unless it is one of an op's several results.
        if _is_random(node) or any(is_selection(user) and _ends_a_checkpoint(user) for user in node.users):
            for each in node, *_results(node):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    in_strips = [node for node in swollen_values(joint.graph) if "recompute" not in node.meta]
    for node in in_strips:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    _save_draws(forward.graph, backward.graph, num_fwd_outputs)
    _place_barriers(forward.graph, backward.graph, {node.name for node in in_strips})
    forward.recompile()
    backward.recompile()
    return forward, backward
