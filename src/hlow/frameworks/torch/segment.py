"""A run of ops that hlow compiles, once for each set of sizes that it meets."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hlow.compiler.entry import compile
from hlow.compiler.executable import program_of
from hlow.hlo import ops
from hlow.hlo.ir import Node, post_order
from hlow.readers.aten.arrays import permute
from hlow.readers.aten.translate import Translation
from hlow.readers.aten.types import Array, memory_order, to_array, to_tensor

KEPT_VERSIONS = 32


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


class _Layout(NamedTuple):
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    order: tuple[int, ...] | None  # in which HLO holds the axes, unless the tensor has gaps or overlaps

    @staticmethod
    def of(example: torch.Tensor) -> _Layout:
        dims, strides = tuple(example.shape), example.stride()
        return _Layout(dims, strides, memory_order(dims, strides))

    def tensor(self, array: Array) -> torch.Tensor:
        tensor = to_tensor(array)
        if self.order is None:
            spread = torch.empty_strided(self.dims, self.strides, dtype=tensor.dtype)
            # Along a stride of 0 all elements are equal, and torch refuses to write one place twice.
            once = tuple(slice(None if stride else 1) for stride in self.strides)
            spread[once] = tensor[once]
            return spread
        if tensor.stride() != self.strides or tensor.shape != self.dims:
            tensor.as_strided_(self.dims, self.strides)
        return tensor


def _work(nodes: Sequence[Node]) -> float:
    """Roughly, the elements that it takes to compute these nodes."""
    needed = [node for node in post_order(nodes) if node.operands and not node.is_tuple]
    if any(node.op in (ops.DOT, ops.CONVOLUTION) for node in needed):
        return math.inf
    read = (x for node in needed if node.op in (ops.REDUCE, ops.REDUCE_WINDOW) for x in node.operands)
    return sum(node.array.size for node in (*needed, *read))


class _Version:
    """A segment at fixed sizes."""

    def __init__(self, segment: Segment, examples: Mapping[fx.Node, Any]) -> None:
        translation = Translation(examples)
        self._arguments: list[tuple[int, tuple[int, ...] | None]] = []
        for place, node in enumerate(segment.inputs):
            if not is_number(node):
                order = _Layout.of(examples[node]).order
                translation.receive(node, order)
                self._arguments.append((place, order if order and list(order) != sorted(order) else None))
        for node in segment.nodes:
            if not is_number(node):
                translation.add(node)
        self._layouts = [_Layout.of(examples[node]) for node in segment.outputs]
        results = [
            permute(translation.value(node), layout.order or range(len(layout.dims)))
            for node, layout in zip(segment.outputs, self._layouts)
        ]
        self._takes_seed = translation.takes_seed
        self._updates = {
            result: place
            for result, place in segment.updates.items()
            if self._layouts[result] == _Layout.of(examples[segment.inputs[place]])
        }
        # A check that fails must find the inputs as they were. So either the checks run first, on their own,
        # or the new values go elsewhere and torch copies them back: whichever is less work.
        self._checks = None
        if self._updates and translation.checks:
            if _work(translation.checks) < sum(results[result].node.array.size for result in self._updates):
                self._checks = program_of(compile(str(translation.module([])), **segment.options))
            else:
                self._updates = {}
        donated = [n for n, (place, _) in enumerate(self._arguments) if place in self._updates.values()]
        module = translation.module(results, checked=self._checks is None)
        self._program = program_of(compile(str(module), donate=donated, **segment.options))

    def run(self, values: Sequence[Any]) -> list[torch.Tensor]:
        arrays = [
            to_array((values[place].permute(order) if order else values[place]).contiguous())
            for place, order in self._arguments
        ]
        if self._takes_seed:
            arrays.append(torch.empty((), dtype=torch.int64, device="cpu").random_().numpy().view(np.uint64))
        if self._checks:
            self._checks.run_unshared(tuple(arrays))
        # An updated input may overlap another, so the rule of donation must look at each call.
        run = self._program.run_checked if self._updates else self._program.run_unshared
        results = list(map(np.asarray, run(tuple(arrays))))
        tensors = [layout.tensor(array) for layout, array in zip(self._layouts, results)]
        if self._updates:
            self._settle(tensors, values)
        return tensors

    def _settle(self, results: list[torch.Tensor], values: Sequence[Any]) -> None:
        """A result that took its own input's memory becomes that input. One that took another's moves out."""
        owners = {values[place].data_ptr(): result for result, place in self._updates.items()}
        for number, tensor in enumerate(results):
            if tensor.numel() and (owner := owners.get(tensor.data_ptr())) is not None:
                results[number] = values[self._updates[number]] if owner == number else tensor.clone()


class Segment:
    def __init__(
        self, inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[fx.Node], options: Mapping[str, Any]
    ) -> None:
        self.inputs, self.nodes, self.outputs, self.options = inputs, nodes, outputs, options
        self._varying = [
            place
            for place, node in enumerate(inputs)
            if is_number(node) or has_free_symbols(node.meta["val"])
        ]
        self.updates: dict[int, int] = {}  # result -> the input that it may overwrite
        self._version = functools.lru_cache(KEPT_VERSIONS, typed=True)(self._compile)

    def run(self, *values: Any) -> list[torch.Tensor]:
        varying = map(values.__getitem__, self._varying)
        key = [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in varying]
        return self._version(*key).run(values)

    def _compile(self, *key: Any) -> _Version:
        if not key:
            return _Version(self, {node: node.meta.get("val") for node in (*self.inputs, *self.nodes)})
        examples, given = {}, dict(zip(self._varying, key))
        with FakeTensorMode(), enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
            for place, node in enumerate(self.inputs):
                traced = node.meta["val"]
                if is_number(node):
                    examples[node] = given[place]
                else:
                    dims, strides = given.get(place) or (traced.shape, traced.stride())
                    examples[node] = torch.empty_strided(dims, strides, dtype=traced.dtype, device="cpu")
            for node in self.nodes:
                arguments, keywords = fx.map_arg((node.args, node.kwargs), examples.__getitem__)
                examples[node] = node.target(*arguments, **keywords)
        return _Version(self, examples)
