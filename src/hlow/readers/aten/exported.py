"""Reads a `torch.export.ExportedProgram`. The buffers that it updates in place are its state."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from hlow.errors import HlowError
from hlow.hlo.ir import Alias, Module
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.aten.decompositions import decompositions, overriding_torch
from hlow.readers.aten.exported_sizes import exported_symbols
from hlow.readers.aten.strided import STANDS_ALONE
from hlow.readers.aten.translate import Translation, describe, obstacle
from hlow.readers.aten.types import FROM_TORCH, to_array
from hlow.readers.state import StateArray

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class Read(NamedTuple):
    text: str  # HLO
    weights: tuple[Any, ...]  # its leading parameters, still in torch's memory
    state: tuple[StateArray, ...]


def read_exported(program: Any) -> Read:
    return read_together([program])[0]


def read_together(programs: Sequence[Any]) -> list[Read]:
    """What any of them updates is state in all. One tensor is one array, whatever each program calls it."""
    functions = list(map(_Function, programs))
    updated: dict[Hashable, str] = {}  # under its first name
    for function in functions:
        for target in function.updates:
            updated.setdefault(_identity(function.tensors[target]), target)
    _check_apart(functions, updated)
    return [function.read(_state_names(function, updated)) for function in functions]


def _check_apart(functions: Sequence[_Function], updated: Mapping[Hashable, str]) -> None:
    """Each array of the state has its own memory, so an update would not show in another view of it."""
    tensors = {_identity(x): (target, x) for function in functions for target, x in function.tensors.items()}
    for identity, name in updated.items():
        for other, (target, tensor) in tensors.items():
            if other != identity and _share_memory(tensors[identity][1], tensor):
                raise _refusal(f"{name} is updated, and {target} is another view of its memory")


def _state_names(function: _Function, updated: Mapping[Hashable, str]) -> dict[str, str]:
    """Its own name for each tensor that is state -> the state's."""
    wanted, names = set(updated.values()), {}
    holders: dict[str, str] = {}
    for target, tensor in function.tensors.items():
        if (name := updated.get(_identity(tensor), target)) in wanted:
            names[target] = name
            holder = holders.setdefault(name, target)
            if _identity(function.tensors[holder]) != _identity(tensor):
                raise HlowError(
                    f"functions share state by name, and one has two tensors, {holder} and {target}, that "
                    f"would both be the state {name!r}: rename a buffer"
                )
    return names


def _refusal(reason: str) -> HlowError:
    return HlowError(f"cannot compile this exported program: {reason}")


def _with_buffers_for_constants(program: Any) -> Any:
    """A buffer that is reached through another object, as in transformers' caches, may be lifted again as a
    constant. torch cannot decompose an update of that, so the buffer takes its place.
    """
    stored, specs = {**program.state_dict, **program.constants}, program.graph_signature.input_specs
    buffers = {_identity(stored[x.target]): x.arg.name for x in specs if x.kind == InputKind.BUFFER}
    constants = {
        x.arg.name: _identity(stored[x.target]) for x in specs if x.kind == InputKind.CONSTANT_TENSOR
    }
    twins = {name: buffers[identity] for name, identity in constants.items() if identity in buffers}
    if not twins:
        return program
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    placeholders = dict(zip((x.arg.name for x in specs), program.graph.find_nodes(op="placeholder")))
    for constant, buffer in twins.items():
        placeholders[constant].replace_all_uses_with(placeholders[buffer])
        program.graph.erase_node(placeholders[constant])
    program.graph_module.recompile()
    kept = [x for x in specs if x.arg.name not in twins]
    program._graph_signature = replace(program.graph_signature, input_specs=kept)
    return program


def _decomposed(program: Any) -> Any:
    """This also turns each update in place into a result."""
    try:
        with overriding_torch():
            return program.run_decompositions(decompositions(torch.export.default_decompositions()))
    except (AssertionError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:600]
        raise _refusal(f"torch cannot decompose it: {cause}") from error


def _identity(tensor: torch.Tensor) -> Hashable:
    """A conjugate or a negation may be a mere flag on the same memory."""
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False

    def raw(tensor: torch.Tensor) -> Any:
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()]
        return np.ndarray(tensor.shape, f"V{width}", storage, tensor.storage_offset() * width, strides)

    return bool(first.numel() and second.numel()) and np.shares_memory(raw(first), raw(second))


class _Function:
    def __init__(self, original: Any) -> None:
        program = _decomposed(_with_buffers_for_constants(original))
        self._graph, signature = program.graph, program.graph_signature
        self._sizes = exported_symbols(original, program)
        self._inputs = list(zip(self._graph.find_nodes(op="placeholder"), signature.input_specs))
        self._outputs = list(zip(self._graph.output_node().args[0], signature.output_specs))
        self._examples = {node: node.meta.get("val") for node in self._graph.nodes}
        self.updates = {spec.target: node for node, spec in self._outputs if spec.kind in _UPDATES}
        stored = {**program.state_dict, **program.constants}
        self.tensors = {}  # the weights and buffers that it reads or writes
        for node, spec in self._inputs:
            is_stored = spec.kind not in (InputKind.USER_INPUT, InputKind.TOKEN)
            if self._is_tensor(node) and (node.users or not is_stored or spec.target in self.updates):
                if self._examples[node].dtype not in FROM_TORCH:
                    raise _refusal(f"{spec.target or node.name} is {self._examples[node].dtype}")
                if is_stored:
                    self.tensors[spec.target] = stored[spec.target]

    def _is_tensor(self, node: Any) -> bool:
        return isinstance(self._examples.get(node), torch.Tensor)

    def _is_array(self, node: Any) -> bool:
        """Other values are settled by the export."""
        return isinstance(self._examples.get(node), torch.Tensor | torch.SymInt)

    def read(self, state_names: Mapping[str, str]) -> Read:
        weights: dict[Hashable, fx.Node] = {}
        state: dict[Hashable, fx.Node] = {}
        targets = {node: spec.target for node, spec in self._inputs if spec.target in self.tensors}
        twins = {}  # A tied tensor has a placeholder for each of its names.
        for node, target in targets.items():
            if target in state_names:
                twins[node] = state.setdefault(state_names[target], node)
            else:
                twins[node] = weights.setdefault(_identity(self.tensors[target]), node)
            if twins[node] is not node:
                node.replace_all_uses_with(twins[node])
        arguments = [x for x, spec in self._inputs if spec.kind == InputKind.USER_INPUT and self._is_array(x)]
        new_state = state | {state_names[target]: node for target, node in self.updates.items()}
        results, updated = self._results()
        if not results and not self.updates:
            raise _refusal("it returns no tensor")
        parameters = [*weights.values(), *arguments, *state.values()]
        outputs = [*results, *new_state.values()]
        module = self._translated(parameters, [twins.get(node, node) for node in outputs])
        numbers = {node.name: number for number, node in enumerate(parameters)}
        aliases = (Alias((n,) if len(outputs) > 1 else (), numbers[name]) for n, name in updated.items())
        return Read(
            str(replace(module, aliases=tuple(aliases))),
            tuple(to_array(self.tensors[targets[node]]) for node in weights.values()),
            tuple(StateArray.of(str(name), to_array(self.tensors[targets[x]])) for name, x in state.items()),
        )

    def _results(self) -> tuple[list[fx.Node], dict[int, str]]:
        """What it returns, then the new values of the inputs that it updates; and which inputs those are."""
        hidden = (*_UPDATES, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN)
        results = [node for node, spec in self._outputs if spec.kind not in hidden and self._is_array(node)]
        updated = {}
        for node, spec in self._outputs:
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                updated[len(results)] = spec.target
                results.append(node)
        return results, updated

    def _translated(self, parameters: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Module:
        translation = Translation(self._examples, self._sizes, implicit_seed=True)
        for node in parameters:
            node.meta[STANDS_ALONE] = True
            translation.receive(node)
        for node in self._graph.nodes:
            if node.op == "call_function":
                if reason := obstacle(node):
                    raise _refusal(f"{describe(node)}: {reason}")
                try:
                    translation.add(node)
                except NeedsFixedSize as error:
                    raise _refusal(f"{error}; export it with that size fixed") from None
        return translation.module([translation.array(node) for node in outputs])
