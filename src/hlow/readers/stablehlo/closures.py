"""Regions may use values from around them, but computations are closed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.hlo import build, ops
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import copy_nodes
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.readers.stablehlo.translate import OpSite, Scope
from hlow.readers.stablehlo.tree import Region

_MAX_CLONED_NODES = 32
_MAX_CAPTURED_ELEMENTS = 256
_FREE_OPS = (ops.CONSTANT, ops.SIZE, ops.IOTA, ops.BROADCAST, ops.RESHAPE)


def parameters_of(shapes: Sequence[Shape]) -> list[Node]:
    return [build.parameter(number, shape) for number, shape in enumerate(shapes)]


def _is_cheap_constant(root: Node) -> bool:
    """Whether a value comes from constants alone, and costs next to nothing to compute again."""
    pending = [root]
    for _ in range(_MAX_CLONED_NODES):
        node = pending.pop()
        if node.op not in _FREE_OPS and (ops.ELEMENTWISE not in node.op.traits or node.dims):
            return False
        pending += node.operands
        if not pending:
            return True
    return False


class Closure:
    """What some regions of one operation capture. Cheap constants are cloned in; the rest is `passed`."""

    def __init__(self, site: OpSite, regions: Sequence[Region]) -> None:
        self._context = site.context
        self._outer = {name: site.block.lookup(name) for region in regions for name in region.captures}
        if site.context.sizing:
            self._outer = {name: site.context.values.plainest(node) for name, node in self._outer.items()}
        self.passed = [node for node in dict.fromkeys(self._outer.values()) if not _is_cheap_constant(node)]

    def run(
        self, region: Region, arguments: Sequence[Node], passed: Sequence[Node]
    ) -> tuple[list[Node], list[Node]]:
        """A region's results and effects, given the nodes that stand for `self.passed` inside."""
        inner = dict(zip(self.passed, passed))
        if self._context.sizing:
            for outer, node in inner.items():
                self._context.values.share(node, outer)
        copy_nodes([self._outer[name] for name in region.captures], inner)
        block = Scope(self._context, {name: inner[self._outer[name]] for name in region.captures})
        return block.run(region, arguments), block.effects

    def over_tuple(
        self,
        name: str,
        region: Region,
        state: Node,
        finish: Callable[[list[Node], list[Node]], Node] = lambda results, _: build.one_or_tuple(results),
        unchanging: Sequence[int] = (),
    ) -> Computation:
        """A computation of one tuple like `state`: the region's arguments, then the passed values."""
        assert isinstance(state.shape, TupleShape)
        parameter = build.parameter(0, state.shape)
        elements = build.elements(parameter)
        count = len(elements) - len(self.passed)
        for index in unchanging:
            self._context.values.share(elements[index], state.operands[index])
        results, effects = self.run(region, elements[:count], elements[count:])
        return Computation(name, [parameter], finish(results, elements[count:]), effects)

    def scalars(self) -> list[Node]:
        """The passed values one element at a time, which is all that can travel beside an op's elements."""
        require(not any(node.is_tuple for node in self.passed), "its region cannot capture a tuple")
        require(
            sum(node.array.size for node in self.passed) <= _MAX_CAPTURED_ELEMENTS,
            f"its region may capture at most {_MAX_CAPTURED_ELEMENTS} elements from outside",
        )
        flat = [build.reshape(node, [node.array.size]) if node.dims else node for node in self.passed]
        return [
            build.reshape(build.slice_along(x, 0, index, index + 1), ()) if x.dims else x
            for x in flat
            for index in range(x.array.size)
        ]

    def reassemble(self, scalars: Sequence[Node]) -> list[Node]:
        """The inverse of `scalars`."""
        supply = iter(scalars)

        def gather(shape: ArrayShape) -> Node:
            if not shape.dims:
                return next(supply)
            parts = [build.reshape(next(supply), [1]) for _ in range(shape.size)]
            if not parts:
                return build.full(shape.dims, 0, shape.dtype)
            return build.reshape(build.concatenate(parts, 0), shape.dims)

        return [gather(node.array) for node in self.passed]
