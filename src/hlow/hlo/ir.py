"""Nodes, computations and modules. Nothing changes once built: a pass returns new ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np

from hlow.hlo.attributes import ConvDims, Dims, DotDims, Groups, IndexingDims, Padding, WindowDim
from hlow.hlo.dtypes import DType
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.weights import Weight

T = TypeVar("T")


class Limits(TypedDict, total=False):
    """What an op of a padded module may be told, just before fusion, of how much of it is real."""

    has_varying_edges: bool  # of a convolution, from padding on: its image ends before its bounds
    live_elements: int  # Its memory ends after so many.
    live_rows: int  # of a sort or a top-k
    loop_limits: Dims  # where each of its loops may stop
    needed_dims: tuple[Dims, ...]  # of a loop, a branch or an update: what to copy of each result


class Attrs(Limits, total=False):
    """Every attribute of every op. A node has those that its op lists."""

    algorithm: str
    api_version: str
    attributes: tuple[tuple[str, str], ...]
    backend_config: str
    batch_group_count: int
    body: Computation
    branches: tuple[Computation, ...]
    called_computations: tuple[Computation, ...]
    channel_id: int
    condition: Computation
    delta: int
    dimension: int
    dimensions: Dims
    dims: DotDims | ConvDims | IndexingDims  # `Node` has a property for each
    direction: str
    distribution: str
    epsilon: float
    exponent_bits: int
    feature_group_count: int
    feature_index: int
    groups: Groups  # as the instruction numbers devices; for a permute, pairs of a source and a target
    has_side_effect: bool
    index: int
    indices_are_sorted: bool
    is_stable: bool
    k: int
    kind: str
    largest: bool
    left_side: bool
    lengths: Dims
    limits: Dims
    lower: bool
    mantissa_bits: int
    number: int
    operand_layouts: tuple[Dims, ...] | None
    output_aliases: tuple[Alias, ...]
    padding: tuple[Padding, ...]
    precision: tuple[str, str]
    scatter: Computation
    select: Computation
    size: int
    sizes: Dims
    starts: Dims
    strides: Dims
    target: str
    to_apply: Computation
    total_order: bool
    transpose_a: str
    unique_indices: bool
    unit_diagonal: bool
    use_global_device_ids: bool
    value: np.ndarray[Any, Any] | Weight | None  # None where a dump left it out
    window: tuple[WindowDim, ...]


_CALLING = {"body", "branches", "called_computations", "condition", "scatter", "select", "to_apply"}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One row of the op table."""

    name: str
    arity: int | None
    # (operand shapes, attributes, the declared shape if there is one) -> result shape
    infer: Callable[[Any, Attrs, Any], Shape]
    required: tuple[str, ...] = ()
    defaults: Attrs = field(default_factory=Attrs)
    traits: frozenset[str] = frozenset()
    # The kinds of element type that an elementwise op takes; empty means all.
    kinds: tuple[str, ...] = ()
    attribute_names: tuple[str, ...] = field(init=False)
    callee_names: tuple[str, ...] = field(init=False)  # the attributes that hold computations

    def __post_init__(self) -> None:
        names = (*self.required, *self.defaults)
        object.__setattr__(self, "attribute_names", names)
        object.__setattr__(self, "callee_names", tuple(name for name in names if name in _CALLING))

    def __repr__(self) -> str:
        return self.name


class Metadata(NamedTuple):
    """Where a node came from in the user's program."""

    op_name: str = ""
    op_type: str = ""
    source_file: str = ""
    source_line: int = 0


class Node:
    """An instruction. Its name is only a hint: the printer makes names unique.

    Only an array has `array`, `dtype`, `dims` and `rank`. They are stored, since every pass reads them.
    """

    __slots__ = (
        *("op", "shape", "operands", "attrs", "name", "metadata"),
        *("is_tuple", "array", "dtype", "dims", "rank"),
    )

    def __init__(
        self,
        op: Op,
        shape: Shape,
        operands: tuple[Node, ...],
        attrs: Mapping[str, Any],
        name: str = "",
        metadata: Metadata | None = None,
    ) -> None:
        self.op = op
        self.shape = shape
        self.operands = operands
        self.attrs: Attrs = attrs  # type: ignore[assignment]  # Readers find their names in text.
        self.name = name
        self.metadata = metadata
        if isinstance(shape, ArrayShape):
            self.is_tuple = False
            self.array: ArrayShape = shape
            self.dtype: DType = shape.dtype
            self.dims: tuple[int, ...] = shape.dims
            self.rank = len(shape.dims)
        else:
            self.is_tuple = True

    def __repr__(self) -> str:
        return f"{self.name or '_'} = {self.shape} {self.op.name}"

    @property
    def dot_dims(self) -> DotDims:
        return cast(DotDims, self.attrs["dims"])

    @property
    def conv_dims(self) -> ConvDims:
        return cast(ConvDims, self.attrs["dims"])

    @property
    def indexing_dims(self) -> IndexingDims:
        return cast(IndexingDims, self.attrs["dims"])

    @property
    def value(self) -> np.ndarray[Any, Any]:
        """Of a constant that has one."""
        assert self.attrs["value"] is not None, self
        return np.asarray(self.attrs["value"])

    @property
    def called(self) -> tuple[Computation, ...]:
        found: tuple[Computation, ...] = ()
        for name in self.op.callee_names:
            value = self.attrs.get(name)
            if isinstance(value, Computation):
                found += (value,)
            elif isinstance(value, tuple):
                found += value
        return found

    @property
    def has_effect(self) -> bool:
        """Whether the node must run, once and in order, even if nothing reads it."""
        if not self.op.callee_names:
            return "effect" in self.op.traits
        for callee in self.called:
            if callee.effects:
                return True
        return bool(self.attrs.get("has_side_effect"))

    def with_operands(self, operands: Sequence[Node]) -> Node:
        return Node(self.op, self.shape, tuple(operands), self.attrs, self.name, self.metadata)

    def with_attrs(self, **changes: Unpack[Attrs]) -> Node:
        return Node(self.op, self.shape, self.operands, {**self.attrs, **changes}, self.name, self.metadata)


def post_order(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Node]:
    """Every node that the roots reach, operands first. Skips the nodes in `seen`, and adds to it."""
    seen = set() if seen is None else seen
    order: list[Node] = []
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        node, pending = root, iter(root.operands)
        stack = []
        while True:
            for operand in pending:
                if operand not in seen:
                    seen.add(operand)
                    if not operand.operands:
                        order.append(operand)
                        continue
                    stack.append((node, pending))
                    node, pending = operand, iter(operand.operands)
                    break
            else:
                order.append(node)
                if not stack:
                    break
                node, pending = stack.pop()
    return order


class Computation:
    """A closed function. It holds its parameters, then `keep`, then the root, and all that they reach.

    Nodes with effects run in the order in which they stand in `nodes`, so pass them in `keep` in order.
    """

    def __init__(self, name: str, parameters: Sequence[Node], root: Node, keep: Iterable[Node] = ()) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.root = root
        self.nodes = post_order([*parameters, *keep, root])
        # Most passes are about a few ops, and leave a computation alone if it has none of them.
        self.ops = {node.op for node in self.nodes}
        active = self.nodes_of({op for op in self.ops if op.callee_names or "effect" in op.traits})
        self.callees = [callee for node in active for callee in node.called]
        self.effects = tuple([node for node in active if node.has_effect])
        # What passes have worked out about it, under keys of their own. Nothing can make that stale.
        self.facts: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"<computation {self.name}>"

    def nodes_of(self, ops: Collection[Op]) -> list[Node]:
        present = self.ops.intersection(ops)
        return [node for node in self.nodes if node.op in present] if present else []

    def fact(self, work_out: Callable[[Computation], T]) -> T:
        """`work_out(self)`, which is called only once."""
        if work_out not in self.facts:
            self.facts[work_out] = work_out(self)
        found: T = self.facts[work_out]
        return found

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """Each node's distinct users, in order."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                known = users[operand]
                if not known or known[-1] is not node:
                    known.append(node)
        return users


class Alias(NamedTuple):
    """A result that may take over a parameter's memory. Paths index into nested tuples."""

    output_path: tuple[int, ...]
    parameter: int
    parameter_path: tuple[int, ...] = ()


class Devices(NamedTuple):
    """How many devices a module is written for."""

    replicas: int = 1
    partitions: int = 1

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.replicas * self.partitions


class Implicit(NamedTuple):
    """The parameter and the result that compiling adds to a program, which its caller never sees."""

    takes_seed: bool = False  # The last parameter is a u64[], from which all random numbers come.
    complaints: tuple[str, ...] = ()  # With any, the last result is an s32[]: 0, or one of `statuses`.

    @property
    def statuses(self) -> dict[int, str]:
        """They are negative, as in C the others belong to custom calls and drivers."""
        return {-1 - n: complaint for n, complaint in enumerate(self.complaints)}


class Varying(NamedTuple):
    """What a padded module knows of its real sizes, if its loops are to stop at them."""

    sizes: int  # the number of the parameter that has the symbols' values
    # By number, the arrays whose memory ends with their real rows, and how many those are.
    parameter_rows: Mapping[int, int]
    result_rows: Mapping[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    name: str
    entry: Computation
    aliases: tuple[Alias, ...] = ()
    # The parameters that the caller may give up without naming a result for them.
    donors: tuple[int, ...] = ()
    devices: Devices = Devices()
    implicit: Implicit = Implicit()  # set only for a library, whose own code must hide them
    varying: Varying | None = None
    printer: ClassVar[Callable[[Module], str]]  # It builds on this file, so the package supplies it.

    def __repr__(self) -> str:
        return f"<hlow module {self.name}>"

    def __str__(self) -> str:
        return Module.printer(self)

    @property
    def nodes(self) -> list[Node]:
        return [node for computation in self.computations for node in computation.nodes]

    @cached_property
    def ops(self) -> set[Op]:
        return set().union(*[computation.ops for computation in self.computations])

    def nodes_of(self, ops: Collection[Op]) -> list[Node]:
        if self.ops.isdisjoint(ops):
            return []
        return [node for computation in self.computations for node in computation.nodes_of(ops)]

    @cached_property
    def computations(self) -> list[Computation]:
        """Every computation, callees first and the entry last."""
        order: dict[Computation, None] = {}
        entered: set[Computation] = set()
        stack = [self.entry]
        while stack:
            computation = stack[-1]
            if computation in entered:
                order[stack.pop()] = None
                continue
            entered.add(computation)
            if computation.callees:
                stack += [callee for callee in reversed(computation.callees) if callee not in entered]
        return list(order)
