"""Turns the nodes of an ATen graph into one HLO computation."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from hlow.errors import HlowError
from hlow.hlo import build, custom_calls, dtypes, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Computation, Metadata, Module, Node, post_order
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.readers.aten.arrays import filled, permute, reduce, reshape
from hlow.readers.aten.table import RULES, OpCall, rule
from hlow.readers.aten.types import FROM_TORCH, shape_of

_FRAME = re.compile(r'File "([^\n]+)", line (\d+)')
# In a node's `meta`: the names of values that must all be ready before the node reads any of them.
BARRIER = "hlow_barrier"


def name_of(node: fx.Node) -> str:
    """Such as `aten::add.Tensor`."""
    if isinstance(node.target, torch._ops.OperatorBase):
        return node.target.name()
    return getattr(node.target, "__name__", str(node.target))


def is_selection(node: fx.Node) -> bool:
    """Whether the node picks one of another's several results."""
    return node.target is operator.getitem


def metadata_of(node: fx.Node) -> Metadata:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    file, line = (own or frames or [("", 0)])[-1]
    return Metadata(node.name, name_of(node), file, int(line))


def describe(node: fx.Node) -> str:
    _, name, file, line = metadata_of(node)
    return f"{name} at {file}:{line}" if file else name


def _arguments(node: fx.Node) -> list[Any]:
    """All that the schema lists, in its order."""
    omitted = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in omitted)]


def obstacle(node: fx.Node) -> str | None:
    """Why this call of an op cannot become HLO."""
    found = RULES.get(name_of(node))
    if found is None:
        return "hlow lacks this op"
    for value in tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
        if isinstance(value, torch.Tensor):
            if value.device.type != "cpu":
                return f"a tensor is on {value.device}"
            if value.dtype not in FROM_TORCH or value.layout != torch.strided:
                return f"a tensor is {value.layout if value.dtype in FROM_TORCH else value.dtype}"
    return "hlow lacks this form of the op" if found.unless and found.unless(*_arguments(node)) else None


@rule("_assert_async _assert_async.msg")
def _assert(call: OpCall, holds: Term, complaint: str = "") -> None:
    call.require(holds.to(dtypes.PRED), complaint or "an assertion failed")


class Translation:
    """`examples` gives each node's value: a number, or tensors that have the right sizes and strides."""

    def __init__(self, examples: Mapping[fx.Node, Any]) -> None:
        self._examples = examples
        self._values: dict[fx.Node, Any] = {}
        self._parameters: list[Node] = []
        self._labelled: set[Node] = set()
        self._seed: Node | None = None
        self._draws = 0
        self._named = {node.name: node for node in examples}
        self._barriers: set[tuple[str, ...]] = set()
        self.checks: list[Node] = []

    @property
    def takes_seed(self) -> bool:
        """Whether the last parameter is a u64 that seeds the random numbers."""
        return self._seed is not None

    def _parameter(self, shape: ArrayShape, name: str) -> Node:
        self._parameters.append(build.parameter(len(self._parameters), shape, name))
        self._labelled.add(self._parameters[-1])
        return self._parameters[-1]

    def receive(self, node: fx.Node, order: Sequence[int] | None = None) -> None:
        """Make a tensor the next parameter, with its axes in this order."""
        shape = shape_of(self._examples[node])
        order = order or range(len(shape.dims))
        dims = tuple(shape.dims[axis] for axis in order)
        stored = self._parameter(ArrayShape(shape.dtype, dims), node.name)
        self._values[node] = permute(Term(stored), argsort(order))

    def value(self, node: fx.Node) -> Any:
        return self._values[node] if node in self._values else self._examples[node]

    def add(self, node: fx.Node) -> None:
        if is_selection(node):
            self._values[node] = self.value(node.args[0])[node.args[1]]
            return
        if (names := node.meta.get(BARRIER)) and names not in self._barriers:
            self._barriers.add(names)
            self._hold_back([self._named[name] for name in dict.fromkeys(names) if name in self._named])
        example = self._examples[node]
        several = isinstance(example, list | tuple)
        examples = example if several else [example]
        results: list[Term | None] = []
        for value, each in zip(self._lowered(node, examples, several), examples):
            if each is None:
                results.append(None)
            elif value is None or not each.numel():
                results.append(filled(0, tuple(each.shape), FROM_TORCH[each.dtype]))
            else:
                results.append(reshape(value.to(FROM_TORCH[each.dtype]), each.shape))
        metadata = metadata_of(node)
        for made in post_order([each.node for each in results if each], self._labelled):
            made.metadata = metadata
        self._values[node] = results if several else results[0]

    def _hold_back(self, nodes: Sequence[fx.Node]) -> None:
        nodes = [node for node in nodes if isinstance(self._values.get(node), Term)]
        if len(nodes) > 1:
            barrier = build.make(ops.OPT_BARRIER, build.tuple_(self._values[node].node for node in nodes))
            self._values.update(zip(nodes, map(Term, build.elements(barrier))))

    def _lowered(self, node: fx.Node, examples: Sequence[Any], several: bool) -> Sequence[Term | None]:
        tensors = [each for each in examples if each is not None]
        if tensors and not any(each.numel() for each in tensors):
            return [None] * len(examples)

        def require(holds: Term, complaint: str) -> None:
            if math.prod(holds.dims):
                everywhere = reduce(ops.AND, holds, range(len(holds.dims)))
                self.checks.append(custom_calls.check(everywhere.node, f"{describe(node)}: {complaint}"))

        arguments = _arguments(node)
        source = self._examples[arguments[0]] if isinstance(arguments[0], fx.Node) else None
        call = OpCall(source, next(iter(tensors), None), require, self._fresh_seed)
        try:
            result = RULES[name_of(node)].lower(call, *fx.map_arg(arguments, self.value))
        except HlowError as error:
            raise HlowError(f"{describe(node)}: {error}") from None
        return result if several else [result]

    def _fresh_seed(self) -> Term:
        self._seed = self._seed or self._parameter(ArrayShape(dtypes.U64), "seed")
        self._draws += 1
        return Term(self._seed) + self._draws

    def module(self, results: Sequence[Term], checked: bool = True) -> Module:
        root = build.one_or_tuple([each.node for each in results])
        return Module("torch", Computation("main", self._parameters, root, self.checks if checked else ()))
