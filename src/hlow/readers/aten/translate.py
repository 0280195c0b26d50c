"""Turns the nodes of an ATen graph into one HLO computation."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from hlow.errors import HlowError
from hlow.hlo import build, custom_calls, dtypes, ops, sizes
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Computation, Metadata, Module, Node, post_order
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.aten.arrays import Number, cast, filled, fitted, is_run_time, literal, permute, reduce
from hlow.readers.aten.dequantised import Dequantised
from hlow.readers.aten.numbers import as_array, calculate, type_of
from hlow.readers.aten.precision import Precision
from hlow.readers.aten.symbols import SYMBOLIC, Symbols, subgraph
from hlow.readers.aten.table import RULES, OpCall
from hlow.readers.aten.types import FROM_TORCH, to_array

_FRAME = re.compile(r'File "([^\n]+)", line (\d+)')
# In a node's `meta`: the names of values that must all be ready before the node reads any of them.
BARRIER = "hlow_barrier"
_NUMBER = SYMBOLIC | int | float
_MEASURES = ("aten::sym_size", "aten::sym_numel", "aten::sym_stride", "aten::sym_storage_offset")


def name_of(node: fx.Node) -> str:
    """Such as `aten::add.Tensor`."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return f"higher_order::{node.target.name()}"
    if isinstance(node.target, torch._ops.OperatorBase):
        return node.target.name()
    return getattr(node.target, "__name__", str(node.target))


def is_selection(node: fx.Node) -> bool:
    """Whether the node picks one of another's several results."""
    return node.target is operator.getitem


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), _NUMBER)


def is_arithmetic(node: fx.Node) -> bool:
    """Whether the node makes a number from sizes and other numbers."""
    if node.op != "call_function" or not is_number(node) or is_selection(node):
        return False
    return not isinstance(node.target, torch._ops.OperatorBase) or name_of(node).startswith(_MEASURES)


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
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return list(node.args)
    omitted = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in omitted)]


def obstacle(node: fx.Node) -> str | None:
    """Why this call of an op cannot become HLO."""
    if is_arithmetic(node) or is_selection(node):
        return None
    found = RULES.get(name_of(node))
    if found is None:
        return "hlow lacks this op"
    for value in tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
        if isinstance(value, torch.Tensor):
            if value.device.type != "cpu":
                return f"a tensor is on {value.device}"
            if value.dtype not in FROM_TORCH or value.layout != torch.strided:
                return f"a tensor is {value.layout if value.dtype in FROM_TORCH else value.dtype}"
    for graph in filter(None, map(subgraph, node.all_input_nodes)):
        for inner in graph.graph.nodes:
            if inner.op == "call_function" and (reason := obstacle(inner)):
                return f"it holds {describe(inner)}: {reason}"
    return "hlow lacks this form of the op" if found.unless and found.unless(*_arguments(node)) else None


class Translation:
    """`examples` gives each node's value as torch traced it: a number, or tensors with sizes and strides.

    With `implicit_seed`, random ops draw from the executable's own state, and no parameter is a seed.
    """

    def __init__(
        self, examples: Mapping[fx.Node, Any], symbols: Symbols | None = None, implicit_seed: bool = False
    ) -> None:
        self._examples = examples
        self._symbols = symbols or Symbols(examples)
        self._implicit_seed = implicit_seed
        self._values: dict[fx.Node, Any] = {}
        self._parameters: list[Node] = []
        self._labelled: set[Node] = set()
        self._seed: Node | None = None
        self._draws = 0
        self._named = {node.name: node for node in examples}
        self._barriers: set[tuple[str, ...]] = set()
        self._set: set[sizes.Symbol] = set()  # by a parameter's shape, or by the data so far
        self._assumed: set[int] = set()
        self._place = ""  # of the op that is being lowered
        self.checks: list[Node] = []
        self.precision = Precision.current()
        self.dequantised: dict[Node, Dequantised] = {}

    @property
    def takes_seed(self) -> bool:
        """Whether the last parameter is a u64 that seeds the random numbers."""
        return self._seed is not None

    def parameter(self, shape: ArrayShape, name: str) -> Node:
        self._parameters.append(build.parameter(len(self._parameters), shape, name))
        self._labelled.add(self._parameters[-1])
        self._set.update(sizes.symbols_in(shape.dims))
        return self._parameters[-1]

    def receive(self, node: fx.Node, order: Sequence[int] | None = None) -> None:
        """Makes a tensor the next parameter, with its axes in this order.

        A number becomes a scalar, or pred[n,0] if it is a size.
        """
        example = self._examples[node]
        if isinstance(example, torch.Tensor):
            shape = self._symbols.shape(example)
            order = order or range(len(shape.dims))
            dims = tuple(shape.dims[axis] for axis in order)
            stored = self.parameter(ArrayShape(shape.dtype, dims), node.name)
            self._values[node] = permute(Term(stored), argsort(order))
        elif (size := self._symbols.size_or_none(example)) is not None:
            self.parameter(ArrayShape(dtypes.PRED, (size, 0)), node.name)
        else:
            self._values[node] = Number(Term(self.parameter(ArrayShape(type_of(example)), node.name)))

    def value(self, node: fx.Node) -> Any:
        if node in self._values:
            return self._values[node]
        if node.op == "get_attr":
            return subgraph(node) or self._constant(node)
        return self._symbols.size(self._examples[node])

    def _constant(self, node: fx.Node) -> Term:
        return Term(build.constant(to_array(operator.attrgetter(node.target)(node.graph.owning_module))))

    def array(self, node: fx.Node) -> Term:
        return as_array(self.value(node))

    def add(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            return
        if is_selection(node):
            self._values[node] = self.value(node.args[0])[node.args[1]]
            return
        if (names := node.meta.get(BARRIER)) and names not in self._barriers:
            self._barriers.add(names)
            self._hold_back([self._named[name] for name in dict.fromkeys(names) if name in self._named])
        self._place = describe(node)
        try:
            self._values[node] = self._calculated(node) if is_arithmetic(node) else self._lowered(node)
        except HlowError as error:
            kind = NeedsFixedSize if isinstance(error, NeedsFixedSize) else HlowError
            raise kind(f"{self._place}: {error}") from None

    def _hold_back(self, nodes: Sequence[fx.Node]) -> None:
        nodes = [node for node in nodes if isinstance(self._values.get(node), Term)]
        if len(nodes) > 1:
            barrier = build.make(ops.OPT_BARRIER, build.tuple_(self._values[node].node for node in nodes))
            self._values.update(zip(nodes, map(Term, build.elements(barrier))))

    def _calculated(self, node: fx.Node) -> Any:
        if name_of(node).startswith(_MEASURES):
            return self._symbols.size(self._examples[node])
        if (size := self._symbols.size_or_none(self._examples[node])) is not None:
            # torch simplified the formula, for sizes of 2 and more.
            if choose := {torch.sym_max: sizes.maximum, torch.sym_min: sizes.minimum}.get(node.target):
                operands = fx.map_arg(node.args, self.value)
                if not any(isinstance(x, Number) for x in operands):
                    OpCall(None, (), self).assume_equal(choose(*operands), size)
            return size
        return calculate(node.target, *fx.map_arg(node.args, self.value), require=self.require)

    def _lowered(self, node: fx.Node) -> Any:
        example = self._examples[node]
        several = isinstance(example, list | tuple)
        examples = example if several else [example]
        shapes = [self._shape(each) for each in examples]
        values: Sequence[Any] = [None] * len(examples)
        made = [shape.dims for shape in shapes if shape]
        if not made or any(0 not in dims or any(map(self.is_unset, dims)) for dims in made):
            arguments = _arguments(node)
            source = self._examples.get(arguments[0]) if isinstance(arguments[0], fx.Node) else None
            call = OpCall(source, shapes, self)
            result = RULES[name_of(node)].lower(call, *fx.map_arg(arguments, self.value))
            values = result if several else [result]
        results = [self._result(*each) for each in zip(values, shapes, examples)]
        metadata = metadata_of(node)
        for new in post_order([each.node for each in results if isinstance(each, Term)], self._labelled):
            new.metadata = metadata
            if new.op is ops.SLICE:
                self._assume_inside(new)
        return results if several else results[0]

    def _assume_inside(self, part: Node) -> None:
        for start, limit, size in zip(part.attrs["starts"], part.attrs["limits"], part.operands[0].dims):
            for gap in start, limit - start, size - limit:
                self.assume(gap)

    def _shape(self, example: Any) -> ArrayShape | None:
        if isinstance(example, torch.Tensor):
            return self._symbols.shape(example)
        return ArrayShape(type_of(example)) if isinstance(example, _NUMBER) else None

    def _result(self, value: Term | None, shape: ArrayShape | None, example: Any) -> Any:
        if shape is None:
            return None
        if not isinstance(example, torch.Tensor):
            assert value
            return self._number(value.to(shape.dtype), example)
        for size in shape.dims:
            self.assume(size)
        if unset := [size for size in shape.dims if self.is_unset(size)]:
            raise HlowError(f"hlow cannot follow its size {unset[0]}, which depends on data")
        if value is None or 0 in shape.dims:
            return filled(0, shape.dims, shape.dtype)
        return fitted(cast(value, shape.dtype), shape.dims)

    def _number(self, value: Term, example: Any) -> Any:
        """A number that comes from the data. If it sizes a tensor, that size is set here."""
        size = self._symbols.size_or_none(example) if isinstance(example, torch.SymInt) else None
        if size is None:
            if isinstance(example, torch.SymInt) and example.node.expr.free_symbols & self._symbols.sizing:
                raise HlowError(
                    "this number sets a size, so give it limits with torch._check(0 <= n <= limit)"
                )
            return Number(value)
        if not self.is_unset(size):
            self.require(value.equals(size), f"the number must be {size}")
            return size
        bound = sizes.greatest(size)
        if bound >= sizes.MAX_SIZE:
            raise HlowError("this number sets a size, so give it a limit with torch._check(n <= limit)")
        self.require((value >= 0) & (value <= bound), f"the number must lie between 0 and {bound}")
        self.cut(filled(False, [bound], dtypes.PRED), 0, value, size)
        return size

    # What rules may ask for

    def require(self, holds: Term, complaint: str) -> None:
        if 0 not in holds.dims:
            everywhere = reduce(ops.AND, holds, range(len(holds.dims)))
            self.checks.append(custom_calls.check(everywhere.node, f"{self._place}: {complaint}"))

    def assume(self, size: int) -> None:
        """torch takes this not to be negative."""
        if isinstance(size, sizes.Size) and size not in self._assumed:
            self._assumed.add(size)
            if not self._symbols.assume(size):
                self.require(literal(size, dtypes.S64) >= 0, f"it was traced for sizes with {size} >= 0")

    def keep(self, node: Node) -> None:
        """A loop or a branch that holds checks runs even if nothing reads it."""
        if node.has_effect:
            self.checks.append(node)

    def fresh_seed(self) -> Term:
        if self._implicit_seed:
            ends = (build.constant(end, dtypes.U64) for end in (0, 2**62))
            return Term(build.make(ops.RNG, *ends, shape=ArrayShape(dtypes.U64), distribution="uniform"))
        self._seed = self._seed or self.parameter(ArrayShape(dtypes.U64), "seed")
        self._draws += 1
        return Term(self._seed) + self._draws

    def strides(self, example: torch.Tensor) -> tuple[int, ...]:
        return self._symbols.strides(example)

    def is_unset(self, size: int) -> bool:
        return isinstance(size, sizes.Size) and not self._set.issuperset(sizes.symbols_in([size]))

    def cut(self, x: Term, axis: int, count: Term, size: int) -> Term:
        """The first `count` along an axis. torch calls that `size`, which may be new or known already."""
        if not self.is_unset(size):
            self.require(count.equals(size), f"the size that the data gives must be {size}")
            return x.sliced(axis, 0, size)
        if (symbol := sizes.as_symbol(size)) is None:
            raise HlowError(f"hlow cannot follow its size {size}, which depends on data")
        self._set.add(symbol)
        shape = ArrayShape(x.dtype, (*x.dims[:axis], size, *x.dims[axis + 1 :]))
        operands = x.node, count.to(dtypes.S32).node
        self.checks.append(build.make(ops.SET_DIMENSION_SIZE, *operands, shape=shape, dimension=axis))
        return Term(self.checks[-1])

    def inner(
        self, graph: fx.GraphModule, values: Sequence[Any], seed: Term | None
    ) -> tuple[list[Any], list[Node]]:
        """A branch or a loop's body, applied to these values: its results, and its checks."""
        nodes = graph.graph.nodes
        inner = Translation({node: node.meta.get("val") for node in nodes}, self._symbols)
        inner._seed, inner._set = seed.node if seed else None, set(self._set)
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), values, strict=True):
            example = node.meta.get("val")
            if isinstance(example, torch.Tensor):
                value = fitted(value, self._symbols.shape(example).dims)
            elif isinstance(value, Number):
                value = inner._number(value.term, example)
            inner._values[node] = value
        for node in nodes:
            if node.op == "call_function":
                inner.add(node)
        results = tree_leaves(graph.graph.output_node().args[0])
        return [inner.value(x) if isinstance(x, fx.Node) else x for x in results], inner.checks

    def module(self, results: Sequence[Term], checked: bool = True) -> Module:
        guards = []
        for text, holds in self._symbols.guards():
            value = holds(self.value)
            if is_run_time(value) or not value:
                complaint = f"the program was exported for sizes with {text}"
                guards.append(custom_calls.check(literal(value, dtypes.PRED).node, complaint))
        root = build.one_or_tuple([each.node for each in results])
        entry = Computation("main", self._parameters, root, [*guards, *self.checks] if checked else ())
        return self._symbols.narrowed(Module("torch", entry))
