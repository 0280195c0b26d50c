"""Reads a `torch.export.ExportedProgram`."""

from __future__ import annotations

from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves

from hlow.errors import HlowError
from hlow.readers.aten.decompositions import decompositions, overriding_torch
from hlow.readers.aten.numbers import check_numbers_as_tensors
from hlow.readers.aten.translate import Translation, describe, is_selection, metadata_of, name_of, obstacle
from hlow.readers.aten.types import FROM_TORCH, to_array


def _refusal(reason: str) -> HlowError:
    return HlowError(f"cannot compile this exported program: {reason}")


def read_exported(program: Any) -> tuple[str, tuple[Any, ...]]:
    """HLO text, and the weights that are its leading parameters."""
    values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    if any(isinstance(x, torch.Tensor) and has_free_symbols(x) for x in values):
        raise _refusal("some sizes are dynamic or depend on data; export it with fixed shapes")
    with overriding_torch():
        program = program.run_decompositions(decompositions(torch.export.default_decompositions()))
    graph, signature = program.graph, program.graph_signature
    for output in signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT:
            raise _refusal(
                f"it updates {output.target or 'its state'} in place; is the model in eval() mode?"
            )

    check_numbers_as_tensors(graph)
    examples = {node: node.meta.get("val") for node in graph.nodes}
    translation, weights = Translation(examples), []
    state = {**program.state_dict, **program.constants}
    inputs = zip(graph.find_nodes(op="placeholder"), signature.input_specs)
    for node, spec in sorted(inputs, key=lambda pair: pair[1].kind == InputKind.USER_INPUT):
        is_weight = spec.kind != InputKind.USER_INPUT
        if isinstance(examples[node], torch.SymInt):
            raise _refusal(f"the number {node.name} is dynamic; pass it as a tensor")
        if not isinstance(examples[node], torch.Tensor) or is_weight and not node.users:
            continue
        if examples[node].dtype not in FROM_TORCH:
            raise _refusal(f"{spec.target or node.name} is {examples[node].dtype}")
        if is_weight:
            weights.append(to_array(state[spec.target]).copy())  # `save` may read them much later
        translation.receive(node)

    for node in graph.nodes:
        # Types and sizes are fixed, so tracing has settled what is asserted about them.
        if node.op != "call_function" or name_of(node) == "aten::_assert_tensor_metadata":
            continue
        if not is_selection(node) and (reason := obstacle(node)):
            raise _refusal(f"{describe(node)}: {reason}")
        translation.add(node)
        if translation.takes_seed:
            _, _, file, line = metadata_of(node)
            place = f" at {file}:{line}" if file else ""
            raise _refusal(f"it draws random numbers{place}; is the model in eval() mode?")

    outputs = [x for x in graph.output_node().args[0] if isinstance(examples.get(x), torch.Tensor)]
    if not outputs:
        raise _refusal("it returns no tensor")
    return str(translation.module([translation.value(x) for x in outputs])), tuple(weights)
