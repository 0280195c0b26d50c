"""Shares a graph between hlow and torch.

Each run of ops that hlow has becomes a segment. Views and arithmetic on sizes cost nothing, so each side
repeats those that it needs. Only whole tensors and numbers cross over, and results alias what they would in
torch.
"""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.symbol import SymT, symbol_is_type

from hlow.frameworks.torch.segment import Segment
from hlow.frameworks.torch.sources import symbol_sources
from hlow.readers.aten.symbols import dimensions, subgraph, symbols_in, with_inner_nodes
from hlow.readers.aten.translate import describe, is_arithmetic, is_number, is_selection, name_of, obstacle

# Writing an updated input back, and Python's numbers with the checks that torch adds to them, stay in torch.
_BOOKKEEPING = (
    "aten::copy_",
    "aten::_assert_scalar",
    "aten::_assert_tensor_metadata",
    "aten::sym_constrain_range",
    "aten::_local_scalar_dense",
)


def _python_arithmetic(graph: fx.Graph) -> set[fx.Node]:
    """That which needs no result of hlow's. It stays in Python, whose integers never overflow."""
    known = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        is_item = node.target is torch.ops.aten._local_scalar_dense.default
        if is_item or is_arithmetic(node) and known.issuperset(node.all_input_nodes):
            known.add(node)
    return set(filter(is_arithmetic, known))


def _selections(node: fx.Node) -> list[fx.Node]:
    return [each for user in node.users if is_selection(user) for each in (user, *_selections(user))]


def _overwritten(node: fx.Node) -> fx.Node | None:
    return node.args[0] if node.target is torch.ops.aten.copy_.default else None


def _from_data(nodes: Iterable[fx.Node]) -> set[Any]:
    """The symbols in these nodes' values that no argument's shape tells."""
    values = tree_leaves([node.meta.get("val") for node in nodes])
    numbers = (x.shape if isinstance(x, torch.Tensor) else [x] for x in values)
    return {
        symbol
        for symbol in symbols_in(itertools.chain(*numbers))
        if symbol_is_type(symbol, SymT.UNBACKED_INT)
    }


class _Partition:
    def __init__(self, graph: fx.Graph, options: Mapping[str, Any]) -> None:
        self.graph, self._options = fx.Graph(), options
        self._copies: dict[fx.Node, fx.Node] = {}
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._sizing = symbols_in(dimensions(graph.nodes))
        self._repeatable = set(filter(self._is_repeatable, graph.nodes))
        self._in_python = _python_arithmetic(graph)
        self._segments: dict[fx.Node, Segment] = {}
        self._sources = symbol_sources(node for node in graph.nodes if node not in self._repeatable)
        self.left: dict[str, str] = {}

        runs = self._runs(graph)
        self._repeatable.update(graph.find_nodes(op="get_attr", sort=False))
        tensor_constants = {node for node in self._repeatable if node.op == "get_attr" and not subgraph(node)}
        ours = self._repeatable - self._in_python - tensor_constants
        needs = [self._with_repeats(run, self._repeatable if n % 2 else ours) for n, run in enumerate(runs)]
        inputs = list(map(self._inputs, needs))
        for given, nodes in zip(inputs[::2], needs[::2]):
            given += self._telling_sizes(given, nodes)
        self._crossing = {x for given in inputs for x in given}
        for number, (run, nodes) in enumerate(zip(runs, needs)):
            if number % 2:
                self._copy(nodes)
            elif run:
                self._compile(run, nodes, inputs[number])

        self._find_updates()

    def _is_repeatable(self, node: fx.Node) -> bool:
        if node.op != "call_function":
            return False
        if is_selection(node):
            return self._is_repeatable(node.args[0])
        if is_number(node):
            return is_arithmetic(node)
        return getattr(node.target, "is_view", False) and self._reason_to_leave(node) is None

    def _runs(self, graph: fx.Graph) -> list[list[fx.Node]]:
        """They alternate between hlow's and torch's."""
        runs: list[list[fx.Node]] = [[]]
        for node in graph.nodes:
            if node in self._repeatable or node.op == "get_attr" or is_selection(node):
                continue
            selections = _selections(node)
            reason = self._reason_to_leave(node)
            if reason is None:
                runs[-1] += [node, *selections]
                continue
            runs += [[node, *selections], []]
            if reason:
                self.left.setdefault(name_of(node), f"{describe(node)} ({reason})")
        return runs

    def _reason_to_leave(self, node: fx.Node) -> str | None:
        """None for what hlow compiles, and empty for what is no work that it lacks."""
        if node.op != "call_function" or name_of(node).startswith(_BOOKKEEPING):
            return ""
        return obstacle(node) or ("its size depends on data" if self._sets_a_size(node) else None)

    def _sets_a_size(self, node: fx.Node) -> bool:
        """torch allocates only what the data needs, where hlow would work at the bound."""
        made = with_inner_nodes([node, *filter(subgraph, node.all_input_nodes)])
        return bool(self._sizing & _from_data(made) - _from_data(node.all_input_nodes))

    def _telling_sizes(self, inputs: list[fx.Node], nodes: list[fx.Node]) -> list[fx.Node]:
        """More inputs, for the symbols that no input has by itself."""
        values = tree_leaves([node.meta.get("val") for node in (*inputs, *nodes)])
        strides = (step for x in values if isinstance(x, torch.Tensor) for step in x.stride())
        missing = symbols_in([*dimensions([*inputs, *nodes]), *strides]) - symbol_sources(inputs).keys()
        return list(dict.fromkeys(x.node for symbol, x in self._sources.items() if symbol in missing))

    def _find_updates(self) -> None:
        """A segment may overwrite an input that nothing else reads, if the new value is only copied back.

        It must be the last step that can fail, so that a call which raises leaves its inputs as they were.
        """
        views = {self._copies.get(node) for node in self._repeatable}
        calls = [node for node in self.graph.nodes if node.op == "call_function" and node not in views]
        steps = [node for node in calls if not is_selection(node) and not _overwritten(node)]
        for write in self.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            old, new = write.args[:2]
            if old.op == "placeholder" and is_selection(new) and len(new.users) == 1:
                call, result = new.args
                if call in self._segments and call is steps[-1] and set(old.users) == {call, write}:
                    self._segments[call].updates[result] = call.args.index(old)

    def _with_repeats(self, run: Collection[fx.Node], repeatable: set[fx.Node]) -> list[fx.Node]:
        found, pending = set(run), list(run)
        while pending:
            more = repeatable.intersection(pending.pop().all_input_nodes) - found
            found |= more
            pending += more
        return sorted(found, key=self._places.__getitem__)

    @staticmethod
    def _inputs(nodes: list[fx.Node]) -> list[fx.Node]:
        inside = set(nodes)
        return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))

    def _copy(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node not in self._copies:
                self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _compile(self, run: list[fx.Node], nodes: list[fx.Node], inputs: list[fx.Node]) -> None:
        outputs = [node for node in run if node in self._crossing]
        if not outputs and not any(node.is_impure() for node in run):
            return
        # The planner hands out donated memory in order, so new values come first, in their inputs' order.
        places = {node: place for place, node in enumerate(inputs)}
        outputs.sort(key=lambda node: min(places.get(_overwritten(user), len(places)) for user in node.users))
        self._copy(self._with_repeats(self._in_python.intersection(inputs), self._in_python))
        self._copy(inputs)
        segment = Segment(inputs, nodes, outputs, self._options)
        call = self.graph.call_function(segment.run, tuple(map(self._copies.__getitem__, inputs)))
        self._segments[call] = segment
        for number, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, number))


def partition(module: fx.GraphModule, options: Mapping[str, Any]) -> fx.GraphModule:
    """A graph that does the same, by calls of compiled segments."""
    shared = _Partition(module.graph, options)
    if shared.left:
        warnings.warn(f"hlow leaves these ops to torch: {'; '.join(shared.left.values())}", stacklevel=1)
    return fx.GraphModule(module, shared.graph)
