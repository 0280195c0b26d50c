"""Keeps complex arrays as two real ones while they are only moved about, even through loops and branches.

Arithmetic is already on the parts. Side by side in memory, they would be shuffled apart at every load and
together at every store. Arrays that are made by moving one another are a *family*, and share one form.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hlow.hlo import build, ops
from hlow.hlo.combiners import keeps_the_update, overwriting, plain_ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import VIEWS
from hlow.hlo.rewrite import moved, relinked
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.passes.disjoint_sets import DisjointSets

_MOVING = VIEWS | {ops.PAD, ops.CONCATENATE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER, ops.SELECT}
_PASSING = (ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.WHILE, ops.CONDITIONAL, ops.OPT_BARRIER)
_PARTS = (ops.REAL, ops.IMAG)

Path = tuple[int, ...]
Leaf = tuple[Node, Path]


def _complex_paths(shape: Shape) -> Iterator[Path]:
    if isinstance(shape, TupleShape):
        yield from (
            (n, *path) for n, element in enumerate(shape.elements) for path in _complex_paths(element)
        )
    elif shape.dtype.is_complex:
        yield ()


def _touches_complex(node: Node) -> bool:
    """A tuple may."""
    return any(x.is_tuple or x.dtype.is_complex for x in (node, *node.operands))


def _moves(node: Node) -> bool:
    """Whether it treats each part alone, and both alike."""
    if node.op is not ops.SCATTER or node.is_tuple:
        return node.op in _MOVING
    return keeps_the_update(node.attrs["to_apply"]) or plain_ops(node.attrs["to_apply"]) == [ops.ADD]


def _on_one_part(node: Node, part: ArrayShape, operands: tuple[Node, ...]) -> Node:
    attrs = dict(node.attrs)
    if node.op is ops.SCATTER:
        is_sum = not keeps_the_update(node.attrs["to_apply"])
        attrs["to_apply"] = build.combiner(ops.ADD, part.dtype) if is_sum else overwriting(part.dtype)
    return Node(node.op, part, operands, attrs, node.name, node.metadata)


class _Families:
    def __init__(self, module: Module) -> None:
        self._sets: DisjointSets[Leaf] = DisjointSets()
        # What needs its parts side by side: once in a run, or perhaps many times.
        once: list[Node] = [*module.entry.parameters, module.entry.root]
        often: list[Node] = []
        controls = []
        for computation in module.computations:
            for node in computation.nodes:
                if not node.op.callee_names and not _touches_complex(node):
                    continue
                if _moves(node) or node.op in _PASSING:
                    self._link(node)
                    controls += [node] * (node.op is ops.WHILE)
                elif node.op not in (ops.PARAMETER, ops.CONSTANT, ops.COMPLEX, *_PARTS):
                    (once if computation is module.entry else often).extend([node, *node.operands])
                if node.op not in (ops.WHILE, ops.CONDITIONAL):
                    often += [x for callee in node.called for x in (*callee.parameters, callee.root)]
        self._whole = self._of(often) | (self._of(once) - self._of(controls))

    def is_split(self, node: Node, path: Path = ()) -> bool:
        return self._sets.find((node, path)) not in self._whole

    def _of(self, nodes: list[Node]) -> set[Leaf]:
        return {self._sets.find((node, path)) for node in nodes for path in _complex_paths(node.shape)}

    def _join(self, part: Node, whole: Node, prefix: Path = ()) -> None:
        for path in _complex_paths(part.shape):
            self._sets.join((part, path), (whole, prefix + path))

    def _link(self, node: Node) -> None:
        if node.op is ops.GET_TUPLE_ELEMENT:
            self._join(node, node.operands[0], (node.attrs["index"],))
        elif node.op is ops.CONDITIONAL:
            for branch, operand in zip(node.called, node.operands[1:]):
                self._join(branch.parameters[0], operand)
                self._join(branch.root, node)
        else:
            for n, operand in enumerate(node.operands):
                if operand.op is not ops.CONSTANT:  # It can be had in both forms.
                    self._join(operand, node, (n,) if node.op is ops.TUPLE else ())
        if node.op is ops.WHILE:
            for state in (*(callee.parameters[0] for callee in node.called), node.attrs["body"].root):
                self._join(state, node)


class _Splitter:
    """A split array becomes a tuple of its parts, which later passes flatten."""

    def __init__(self, families: _Families, entry: Computation) -> None:
        self.families, self.entry = families, entry
        self.done: dict[Computation, Computation] = {}

    def _shape(self, node: Node, shape: Shape, path: Path = ()) -> Shape:
        if isinstance(shape, TupleShape):
            return TupleShape(tuple(self._shape(node, x, (*path, n)) for n, x in enumerate(shape.elements)))
        is_split = shape.dtype.is_complex and self.families.is_split(node, path)
        return TupleShape((ArrayShape(shape.dtype.real, shape.dims),) * 2) if is_split else shape

    def rewrite(self, computation: Computation) -> Computation:
        new: dict[Node, Node] = {}
        parameters, effects = [], []
        for old in computation.nodes:
            if old.op is not ops.PARAMETER and not old.op.callee_names and not _touches_complex(old):
                new[old] = moved(old, new)
                effects += [new[old]] * old.has_effect
                continue
            shape = self._shape(old, old.shape)
            if old.op is ops.PARAMETER:
                node = (
                    old
                    if computation is self.entry
                    else build.parameter(old.attrs["number"], shape, old.name)
                )
                parameters.append(node)
            else:
                node = self._node(old, [new[x] for x in old.operands], shape)
                node = relinked(node, self.done) if node.op is old.op else node
            effects += [node] * old.has_effect
            new[old] = node if old.op is ops.CONSTANT else _in_shape(node, shape)
        root = computation.root
        wanted = root.shape if computation is self.entry else self._shape(root, root.shape)
        return Computation(computation.name, parameters, _in_shape(new[root], wanted), effects)

    def _node(self, old: Node, operands: list[Node], shape: Shape) -> Node:
        if old.op is ops.TUPLE and isinstance(shape, TupleShape):
            return build.tuple_(map(_in_shape, operands, shape.elements))
        if old.op is ops.GET_TUPLE_ELEMENT:
            return build.element(operands[0], old.attrs["index"])
        if old.op in _PASSING:
            if old.op is ops.CONDITIONAL:
                given = [self.done[branch].parameters[0].shape for branch in old.called]
                operands[1:] = map(_in_shape, operands[1:], given)
            else:
                operands = [_in_shape(operands[0], shape)]
            return Node(old.op, shape, tuple(operands), old.attrs, old.name, old.metadata)
        if old.op in _PARTS and operands[0].is_tuple:
            return build.element(operands[0], _PARTS.index(old.op))
        if _moves(old) and isinstance(shape, TupleShape):
            sides = zip(
                *(_parts(x) if was.dtype.is_complex else [x, x] for x, was in zip(operands, old.operands))
            )
            return build.tuple_(_on_one_part(old, leaves(shape)[0], side) for side in sides)
        return old.with_operands([_in_shape(x, was.shape) for x, was in zip(operands, old.operands)])


def _parts(x: Node) -> list[Node]:
    if x.is_tuple:
        return build.elements(x)
    if x.op is ops.CONSTANT and x.attrs["value"] is not None:
        return [build.constant(part.copy(), x.dtype.real) for part in (x.value.real, x.value.imag)]
    return list(x.operands) if x.op is ops.COMPLEX else [build.make(op, x) for op in _PARTS]


def _in_shape(x: Node, shape: Shape) -> Node:
    """Splits and joins complex arrays, as the shape asks."""
    if x.shape is shape or x.shape == shape:
        return x
    if isinstance(shape, ArrayShape):
        return build.make(ops.COMPLEX, *build.elements(x))
    return build.tuple_(map(_in_shape, _parts(x), shape.elements))


def split_complex_arrays(module: Module) -> Module:
    arrays = [x for x in module.nodes if not x.is_tuple and x.dtype.kind == "complex"]
    if not (moves := [x for x in arrays if _moves(x) or x.op is ops.GET_TUPLE_ELEMENT]):
        return module
    families = _Families(module)
    if not any(map(families.is_split, moves)):
        return module
    splitter = _Splitter(families, module.entry)
    for computation in module.computations:
        splitter.done[computation] = splitter.rewrite(computation)
    return replace(module, entry=splitter.done[module.entry])
