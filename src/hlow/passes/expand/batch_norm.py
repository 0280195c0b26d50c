"""Batch normalisation, as sums and elementwise ops. Narrow floats are computed in f32."""

from __future__ import annotations

import math

from hlow.hlo import build, ops
from hlow.hlo.formulas.expression import Term, apply, widened
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves


class _Batch:
    """Moves between a node's full arrays and its vectors of one value for each feature."""

    def __init__(self, node: Node) -> None:
        x = node.operands[0]
        self._node = node
        self._feature = node.attrs["feature_index"]
        self._others = [axis for axis in range(x.rank) if axis != self._feature]
        self.count = math.prod(x.dims[axis] for axis in self._others)
        self.operands = [Term(operand).to(widened(x.dtype)) for operand in node.operands]

    def spread(self, features: Term) -> Term:
        return Term(build.broadcast(features.node, self.operands[0].dims, (self._feature,)))

    def sum(self, x: Term) -> Term:
        return Term(build.reduce(ops.ADD, x.node, 0, self._others))

    def inverse_deviation(self, variance: Term) -> Term:
        return 1 / apply(ops.SQRT, variance + self._node.attrs["epsilon"])

    def results(self, *values: Term) -> Node:
        shapes = leaves(self._node.shape)
        return build.one_or_tuple([value.to(shape.dtype).node for value, shape in zip(values, shapes)])


def inference(node: Node) -> Node:
    batch = _Batch(node)
    x, scale, offset, mean, variance = batch.operands
    gain = scale * batch.inverse_deviation(variance)
    return batch.results((x - batch.spread(mean)) * batch.spread(gain) + batch.spread(offset))


def training(node: Node) -> Node:
    batch = _Batch(node)
    x, scale, offset = batch.operands
    mean = batch.sum(x) / batch.count
    centred = x - batch.spread(mean)
    variance = batch.sum(centred * centred) / batch.count
    gain = scale * batch.inverse_deviation(variance)
    return batch.results(centred * batch.spread(gain) + batch.spread(offset), mean, variance)


def grad(node: Node) -> Node:
    batch = _Batch(node)
    x, scale, mean, variance, gradient = batch.operands
    inverse = batch.inverse_deviation(variance)
    centred = x - batch.spread(mean)
    offset_gradient, scale_gradient = batch.sum(gradient), batch.sum(gradient * centred) * inverse
    through_mean = batch.spread(offset_gradient / batch.count)
    through_variance = centred * batch.spread(scale_gradient * inverse / batch.count)
    x_gradient = (gradient - through_mean - through_variance) * batch.spread(scale * inverse)
    return batch.results(x_gradient, scale_gradient, offset_gradient)
