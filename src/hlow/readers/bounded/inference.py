"""Walks a module that is written at its bounds, and builds it again at real sizes.

A call is inlined, as a symbol cannot leave its computation. For that reason too, an array whose size differs
between the trips of a loop, or between branches, is *carried*: it travels at its bound, beside its size.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Computation, Module, Node, post_order
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves, subshape
from hlow.hlo.symbolic import replace_in_shape
from hlow.readers.bounded import markers, reshapes, windows  # noqa: F401  (The last two register rules.)
from hlow.readers.bounded.markers import UNBOUNDED
from hlow.readers.bounded.resizing import resized, resized_along
from hlow.readers.bounded.rules import at_real_sizes
from hlow.readers.bounded.scope import Place, Scope, Symbols, stem_of
from hlow.readers.bounded.values import Known


def with_sizes(module: Module, dynamic: Collection[tuple[int, int, int]]) -> Module:
    """The symbolic module. `dynamic` has (parameter, array of it, axis) for each `<=` of the entry."""
    inference = _Inference(module)
    symbols = inference.symbols
    shapes = [_argument_shape(symbols, node, dynamic) for node in module.entry.parameters]
    while True:
        # A walk may find that two arguments must have one size, and the next then needs no check of that.
        count = len(symbols.equal)
        entry = inference.entry([replace_in_shape(shape, symbols.resolved) for shape in shapes])
        if len(symbols.equal) == count:
            break
    aliases = tuple(
        alias
        for alias in module.aliases
        if _bytes(entry.root, alias.output_path)
        == _bytes(entry.parameters[alias.parameter], alias.parameter_path)
    )
    return replace(module, entry=entry, aliases=aliases)


def _bytes(node: Node, path: tuple[int, ...]) -> list[int]:
    return [leaf.nbytes for leaf in leaves(subshape(node.shape, path) or TupleShape(()))]


def _argument_shape(symbols: Symbols, parameter: Node, dynamic: Collection[tuple[int, int, int]]) -> Shape:
    number, arrays = parameter.attrs["number"], []
    for index, leaf in enumerate(leaves(parameter.shape)):
        name = (stem_of(parameter.name) or f"arg{number}") + f"_{index}" * parameter.is_tuple
        dims = tuple(
            symbols.fresh(f"{name}_dim{axis}", bound)
            if bound == UNBOUNDED or (number, index, axis) in dynamic
            else bound
            for axis, bound in enumerate(leaf.dims)
        )
        symbols.of_arguments.update(sizes.symbols_in(dims))
        arrays.append(replace(leaf, dims=dims))
    return _nested(iter(arrays), parameter.shape)


def _nested(arrays: Iterator[ArrayShape], like: Shape) -> Shape:
    if isinstance(like, ArrayShape):
        return next(arrays)
    return TupleShape(tuple(_nested(arrays, element) for element in like.elements))


def _is_unbounded(shape: Shape) -> bool:
    return any(UNBOUNDED in leaf.dims for leaf in leaves(shape))


class _Inference:
    def __init__(self, module: Module) -> None:
        self.module, self.symbols = module, Symbols()
        self.marked: set[Computation] = set()  # those that speak of sizes, or call one that does
        for computation in module.computations:
            if any(map(self._is_marked, computation.nodes)):
                self.marked.add(computation)
        # What changes from trip to trip. It is kept, or an inner loop would be tried anew for each outer try.
        self.carried: dict[Node, list[Place]] = {}
        self.changing: dict[Node, set[int]] = {}

    def _is_marked(self, node: Node) -> bool:
        return markers.is_marker(node) or _is_unbounded(node.shape) or not self.marked.isdisjoint(node.called)

    def entry(self, shapes: Sequence[Shape]) -> Computation:
        self.carried, self.changing = {}, {}
        self.symbols.forget_data_sizes()
        scope, old = Scope(self.symbols, always_runs=True), self.module.entry
        parameters = [
            Node(node.op, shape, (), node.attrs, node.name, node.metadata)
            for node, shape in zip(old.parameters, shapes)
        ]
        root = self.walk(scope, old, parameters)
        return Computation(old.name, parameters, root, scope.effects)

    def walk(self, scope: Scope, computation: Computation, arguments: Sequence[Node]) -> Node:
        """Adds a computation to a scope, and gives its root."""
        new = dict(zip(computation.parameters, arguments))
        for node in post_order([*computation.effects, computation.root], set(new)):
            scope.source = node
            operands = [new[operand] for operand in node.operands]
            with _naming(node, computation):
                result = self._translated(scope, node, operands)
                scope.source = node
                new[node] = scope.adopt(result)
        return new[computation.root]

    def _translated(self, scope: Scope, node: Node, operands: list[Node]) -> Node:
        is_static = not self._is_marked(node) and all(
            a.shape == b.shape for a, b in zip(operands, node.operands)
        )
        passes_sizes = node.called and any(
            scope.holds_a_size(x) for each in operands for x in build.arrays_of(each)
        )
        if node.op in (ops.CALL, ops.FUSION) and (passes_sizes or not is_static):
            return self.walk(scope, node.attrs["to_apply"], operands)
        if node.op is ops.WHILE and (passes_sizes or not is_static):
            return self._while(scope, node, operands[0])
        if node.op is ops.CONDITIONAL and (passes_sizes or not is_static):
            return self._conditional(scope, node, operands)
        if is_static and node.op is not ops.GET_TUPLE_ELEMENT:
            return node.with_operands(operands)
        require(self.marked.isdisjoint(node.called), "its computation cannot have sizes that vary")
        return at_real_sizes(scope, node, operands)

    def _enter(
        self, source: Node, shape: Shape, carried: Sequence[Place], known: dict[int, Known], like: Shape
    ) -> tuple[Scope, Node, list[Node]]:
        """The scope of a body or a branch, its parameter, and the arrays in that at their real sizes."""
        scope, parameter = Scope(self.symbols, always_runs=False), build.parameter(0, shape)
        scope.source = source
        return scope, parameter, _unpacked(scope, parameter, carried, known, like)

    def _while(self, outer: Scope, node: Node, initial: Node) -> Node:
        arrays = [outer.adopt(x) for x in build.arrays_of(initial)]
        carried, changing = self.carried.setdefault(node, []), self.changing.setdefault(node, set())
        body, condition = node.attrs["body"], node.attrs["condition"]
        while True:
            known = {
                n: outer.known[x] for n, x in enumerate(arrays) if x in outer.known and n not in changing
            }
            state = _packed(arrays, carried, node.shape)
            scope, parameter, before = self._enter(node, state.shape, carried, known, node.shape)
            root = self.walk(scope, body, [build.nested(iter(before), node.shape)])
            after = [scope.adopt(x) for x in build.arrays_of(root)]
            resized_places = [each for each in _differing([before, after]) if each not in carried]
            changed = {n for n, elements in known.items() if scope.known.get(after[n]) != elements}
            if not resized_places and not changed:
                break
            changing |= changed
            # A size that came from a wrong guess at a value says nothing.
            for number, axis in () if changed else resized_places:
                size = after[number].dims[axis]
                if _is_unfilled_list(arrays[number], after[number], axis) and not scope.has_set(size):
                    arrays[number] = outer.adopt(resized_along(arrays[number], axis, size))
                else:
                    carried.append((number, axis))
        scope.source = outer.source = node
        root = scope.adopt(_packed(after, carried, node.shape))
        body = Computation(body.name, [parameter], root, scope.effects)
        scope, parameter, before = self._enter(node, state.shape, carried, known, node.shape)
        root = self.walk(scope, condition, [build.nested(iter(before), node.shape)])
        condition = Computation(condition.name, [parameter], root, scope.effects)
        loop = outer.adopt(build.make(ops.WHILE, state, condition=condition, body=body))
        return build.nested(iter(_unpacked(outer, loop, carried, known, node.shape)), node.shape)

    def _conditional(self, outer: Scope, node: Node, operands: list[Node]) -> Node:
        walked, inputs = [], []
        for branch, operand in zip(node.attrs["branches"], operands[1:]):
            arrays = [outer.adopt(x) for x in build.arrays_of(operand)]
            known = {n: outer.known[x] for n, x in enumerate(arrays) if x in outer.known}
            inputs.append(build.tuple_(arrays))
            scope, parameter, arrays = self._enter(node, inputs[-1].shape, [], known, operand.shape)
            root = self.walk(scope, branch, [build.nested(iter(arrays), operand.shape)])
            walked.append((scope, parameter, build.arrays_of(root)))
        carried = _differing([arrays for *_, arrays in walked])
        carried += [
            (number, axis)
            for scope, _, arrays in walked[:1]
            for number, x in enumerate(arrays)
            for axis, size in enumerate(x.dims)
            if (number, axis) not in carried and scope.has_set(size)
        ]
        branches = tuple(
            Computation(
                old.name, [parameter], scope.adopt(_packed(arrays, carried, node.shape)), scope.effects
            )
            for old, (scope, parameter, arrays) in zip(node.attrs["branches"], walked)
        )
        chosen = outer.adopt(build.make(ops.CONDITIONAL, operands[0], *inputs, branches=branches))
        return build.nested(iter(_unpacked(outer, chosen, carried, {}, node.shape)), node.shape)


def _is_unfilled_list(initial: Node, updated: Node, axis: int) -> bool:
    """TensorFlow gives a list's elements the size 0 until the loop writes the first of them."""
    while updated.op is ops.SLICE:
        updated = updated.operands[0]
    return initial.dims[axis] == 0 and updated.op is ops.DYNAMIC_UPDATE_SLICE


def _differing(versions: Sequence[Sequence[Node]]) -> list[Place]:
    return [
        (number, axis)
        for number, arrays in enumerate(zip(*versions))
        for axis, found in enumerate(zip(*(x.dims for x in arrays)))
        if len(set(found)) > 1
    ]


def _packed(arrays: Sequence[Node], carried: Sequence[Place], written: Shape) -> Node:
    """One flat tuple: the arrays, with their carried dimensions at the bounds, and then those sizes."""
    dims, bounds = [list(x.dims) for x in arrays], leaves(written)
    for number, axis in carried:
        dims[number][axis] = bounds[number].dims[axis]
        require(dims[number][axis] != UNBOUNDED, "a size that changes here needs a bound")
    counts = [build.constant(arrays[number].dims[axis], dtypes.S32) for number, axis in carried]
    return build.tuple_([*map(resized, arrays, dims), *counts])


def _unpacked(
    scope: Scope, packed: Node, carried: Sequence[Place], known: dict[int, Known], written: Shape
) -> list[Node]:
    parts, count = [scope.adopt(x) for x in build.elements(packed)], len(leaves(written))
    for number, elements in known.items():
        scope.known[parts[number]] = elements
        parts[number] = scope.adopt(parts[number])
    for (number, axis), size in zip(carried, parts[count:]):
        parts[number] = scope.with_symbol(parts[number], axis, size)
    return parts[:count]


@contextmanager
def _naming(node: Node, computation: Computation) -> Iterator[None]:
    try:
        yield
    except (ShapeError, sizes.NeedsFixedSize) as error:
        raise HlowError(f"%{node.name or node.op.name} in {computation.name}: {error}") from None
