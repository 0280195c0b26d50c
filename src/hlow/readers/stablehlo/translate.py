"""Turns a block of operations into nodes, through one handler for each op."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from hlow.errors import HlowError
from hlow.hlo import build
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Computation, Devices, Node, Op, post_order
from hlow.hlo.rewrite import images
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.sizes import NeedsFixedSize
from hlow.hlo.verifier import check_node, infer_shape
from hlow.readers.stablehlo.agreement import Sizing
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.examples import Example, example_of
from hlow.readers.stablehlo.locations import Locations
from hlow.readers.stablehlo.open_sizes import may_be
from hlow.readers.stablehlo.shape_values import ShapeValues
from hlow.readers.stablehlo.syntax import Parser
from hlow.readers.stablehlo.tree import Form, Operation, Region


def checked(op: Op, shape: Shape, *operands: Node, **attrs: Any) -> Node:
    node = Node(op, shape, operands, {**op.defaults, **attrs})
    check_node(node)
    return node


def listed(shapes: Sequence[Shape]) -> str:
    return str(TupleShape(tuple(shapes)))


class OpSite:
    """One operation, as its handler sees it."""

    def __init__(self, block: Scope, operation: Operation, operands: list[Node]) -> None:
        form = operation.form
        self.block, self.operation = block, operation
        self.context = block.context
        self.name = form.name
        self.attrs: Attributes = form.attrs
        self.types = form.result_types
        self.operands = operands
        self.kept: list[Node] = []  # nodes that may have effects, though no result reaches them
        self._regions = form.regions

    @property
    def opcode(self) -> str:
        """Its name as HLO would spell it."""
        return self.name.replace("_", "-")

    @property
    def shape(self) -> Shape:
        """The one result's shape, or a tuple for any other number of results."""
        return self.types[0] if len(self.types) == 1 else TupleShape(tuple(self.types))

    @property
    def result(self) -> ArrayShape:
        shape = self.shape
        if not isinstance(shape, ArrayShape):
            raise ShapeError("it must have one result, a tensor")
        return shape

    def arrays(self, count: int | None = None) -> list[Node]:
        """The operands, which must be this many tensors, or else at least one."""
        given = len(self.operands)
        if given != count and (count is not None or not given):
            raise ShapeError(f"it takes {'one or more' if count is None else count} operands, not {given}")
        for operand in self.operands:
            if operand.is_tuple or operand.dtype.kind == "token":
                raise ShapeError("its operands must be tensors")
        return self.operands

    def regions(self, count: int | None = None) -> list[Region]:
        given = len(self._regions)
        if given != count and (count is not None or not given):
            raise ShapeError(f"it cannot have {given} regions")
        return self._regions

    def node(self, op: Op, *operands: Node, **attrs: Any) -> Node:
        """A verified node of the declared type."""
        if self.context.sizing:
            return self.shaped(op, self.shape, *operands, **attrs)
        return checked(op, self.shape, *operands, **attrs)

    def shaped(self, op: Op, shape: Shape, *operands: Node, **attrs: Any) -> Node:
        """A verified node of this type, but for the sizes that it leaves open."""
        if sizing := self.context.sizing:
            complete: Any = {**op.defaults, **attrs}
            try:
                shape = infer_shape(op, operands, complete, shape)
            except ShapeError:
                operands = sizing.agreed(op, operands, complete)
                shape = infer_shape(op, operands, complete, shape)
        return checked(op, shape, *operands, **attrs)

    def known(self, node: Node) -> tuple[int, ...] | None:
        """The elements of a small integer array, if constants and sizes decide them."""
        require(node.dtype.is_integer, f"sizes must be integers, not {node.dtype}")
        return self.context.values.known(node)

    def sizes_in(self, node: Node) -> tuple[int, ...]:
        if (found := self.known(node)) is None:
            self.context.values.require_followed(node)
            raise ShapeError("its size operands must come from constants and sizes, not from data")
        return found


# A handler gives the results, or one node: the result itself, or a tuple where there is not exactly one.
Handler = Callable[[OpSite], Node | list[Node]]
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


class ModuleScope:
    """What all the blocks of a module share."""

    def __init__(self, parser: Parser) -> None:
        self.error = parser.error
        self.devices = Devices()
        self.has_open_sizes = parser.has_open_sizes
        self.meshes: dict[str, str] = {}  # as written
        self.locations = Locations(parser.locations)
        self.definitions: dict[str, Operation] = {}  # of functions
        # By name, and with open sizes also by what is known of the arguments.
        self.functions: dict[Hashable, Computation] = {}
        self.values = ShapeValues()
        self.sizing: Sizing | None = None  # None if every type is static
        self.examples: dict[Form, Example | None] = {}
        self.reducers: dict[tuple[Op, Shape], Computation] = {}  # that only apply one op

    def allows(self, given: Sequence[Shape], declared: Sequence[Shape]) -> bool:
        return bool(self.sizing) and may_be(TupleShape(tuple(given)), TupleShape(tuple(declared)))

    def as_declared(self, nodes: Sequence[Node], declared: Sequence[Shape], misfit: str) -> Sequence[Node]:
        """The same values, with the sizes that their types state. `misfit` words the error."""
        given = [node.shape for node in nodes]
        if not self.sizing and given == declared:
            return nodes
        if not self.sizing or not self.allows(given, declared):
            raise ShapeError(misfit.format(given=listed(given), declared=listed(declared)))
        return list(map(self.sizing.as_declared, nodes, declared))

    def blame(self, operation: Operation, problem: HlowError) -> HlowError:
        return self.error(f"{operation.form.spelling}: {problem}", operation.position)


class Scope:
    """The values in scope, and the effects so far, of one computation in the making."""

    def __init__(self, context: ModuleScope, values: dict[str, Node]) -> None:
        self.context = context
        self.values = values
        self.effects: list[Node] = []
        self.shardings: dict[str, str] = {}  # of the values that annotations gave, in XLA's text
        self._placed = set(values.values())
        self._fillers: dict[Hashable, Node] = {}

    def lookup(self, name: str) -> Node:
        node = self.values.get(name)
        if node is None:
            raise ShapeError(f"{name} is used before it is defined")
        return node

    def run(self, region: Region, arguments: Sequence[Node]) -> list[Node]:
        """Translate a region on these arguments. Returns what it returns."""
        declared, misfit = (
            [a.shape for a in region.arguments],
            "its region takes {declared}, but is given {given}",
        )
        arguments = self.context.as_declared(arguments, declared, misfit)
        operations = region.operations
        require(operations and operations[-1].form.name == "return", "its body must end with a return")
        self.values.update(zip([argument.name for argument in region.arguments], arguments))
        self._placed.update(arguments)
        operation = operations[-1]
        try:
            for operation in operations[:-1]:
                if not self._repeat(operation):
                    self._translate(operation)
            operation = operations[-1]
            return self._operands(operation)
        except (ShapeError, NeedsFixedSize) as problem:
            raise self.context.blame(operation, problem) from None

    def _operands(self, operation: Operation) -> list[Node]:
        operands = list(map(self.lookup, operation.operands))
        declared = operation.form.operand_types
        if declared is not None:
            given = [node.shape for node in operands]
            if given != declared and not self.context.allows(given, declared):
                raise ShapeError(f"its operands are {listed(given)}, but its type says {listed(declared)}")
        return operands

    def _repeat(self, operation: Operation) -> bool:
        """Copy the nodes that the same form gave on operands of the same shapes: they need no checks."""
        form, results, names, location, _ = operation
        example = self.context.examples.get(form)
        if example is None:
            return False
        values = self.values
        try:
            operands = images(names, values)
        except KeyError:
            return False
        for operand, shape in zip(operands, example.shapes):
            if operand.shape is not shape and operand.shape != shape:
                return False
        metadata = self.context.locations.metadata(location) if location else None
        if example.is_plain and results and results[0] not in values:
            model = example.steps[0].model
            values[results[0]] = node = Node(model.op, model.shape, operands, model.attrs, "", metadata)
            self._placed.add(node)
            return True
        nodes = list(operands)
        for model, places, is_filler in example.steps:
            read = tuple(map(nodes.__getitem__, places))
            if not is_filler or (copy := self._fillers.get((model, read, location))) is None:
                copy = Node(model.op, model.shape, read, model.attrs, "", metadata)
                self._placed.add(copy)
                if is_filler:
                    self._fillers[model, read, location] = copy
            nodes.append(copy)
        for name, place in zip(results, example.results):
            self._define(name, nodes[place])
        return True

    def _define(self, name: str, node: Node) -> None:
        if name in self.values:
            raise ShapeError(f"{name} is defined twice")
        self.values[name] = node

    def _translate(self, operation: Operation) -> None:
        form, operands, context = operation.form, self._operands(operation), self.context
        require(form.name in HANDLERS, "it cannot stand here")
        site = OpSite(self, operation, operands)
        made = HANDLERS[form.name](site)
        if isinstance(made, Node):
            results = [made] if len(form.result_types) == 1 else build.elements(made)
            site.kept.append(made)
        else:
            results = made
        misfit = "it gives {given}, but its type says {declared}"
        results = list(context.as_declared(results, form.result_types, misfit))
        metadata = context.locations.metadata(operation.location) if operation.location else None
        fresh, effects = post_order(site.kept + results, self._placed), []
        for node in fresh:
            node.metadata = node.metadata or metadata
            if node.has_effect:
                effects.append(node)
        self.effects += effects
        for name, node in zip(operation.results, results):
            self._define(name, node)
        if form.is_repeated and not effects:
            context.examples[form] = example_of(form, operands, fresh, results, bool(context.sizing))
