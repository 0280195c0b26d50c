"""Convolutions. A transposed one is the gradient of a plain one, so three maps serve both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.attributes import ConvDims, Padding, WindowDim
from hlow.hlo.dtypes import F64, S32
from hlow.hlo.formulas.expression import Term, widened
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import greatest, least
from hlow.readers.aten.arrays import (
    Dims,
    along,
    each_axis,
    expand,
    filled,
    fixed_padding,
    move_axis,
    other_axes,
    reduce,
    reshape,
    respelt,
    wide,
)
from hlow.readers.aten.dequantised import Dequantised, as_dequantised, scaled
from hlow.readers.aten.table import OpCall, rule


def _convolve(
    x: Term, kernel: Term, windows: Sequence[WindowDim], dims: Dims, batch: int, **groups: int
) -> Term:
    """Pads the high ends to give `dims`. `batch` is 0, or 1 to swap the roles of the first two axes."""
    fitted = []
    for window, size, wanted in zip(windows, x.dims[2:], dims[2:]):
        span = (window.size - 1) * window.dilation + 1
        high = (wanted - 1) * window.stride + span - window.padding.apply(size)
        high = fixed_padding(high, window.stride)
        fitted.append(
            window if -window.stride < least(high) <= greatest(high) <= 0 else window._replace(high=high)
        )
    if count := groups.get("feature_group_count"):  # torch's guards, not the formulas, say that they divide.
        kernel = respelt(kernel, (kernel.dims[0] // count * count, *kernel.dims[1:]))
        x = respelt(x, (x.dims[0], kernel.dims[1] * count, *x.dims[2:]))
    spatial, feature = tuple(range(2, len(dims))), 1 - batch
    numbers = ConvDims(batch, feature, spatial, feature, batch, spatial, batch, feature, spatial)
    shape = ArrayShape(widened(x.dtype))
    attrs: dict[str, Any] = {"window": tuple(fitted), "dims": numbers, **groups}
    result = Term(build.make(ops.CONVOLUTION, x.node, kernel.node, shape=shape, **attrs))
    return Term(build.slice_(result.node, [0] * len(dims), dims))


class _Geometry(NamedTuple):
    axes: list[tuple[int, int, int]]  # stride, padding and dilation
    groups: int

    @staticmethod
    def of(x: Term, stride: Dims, padding: Dims, dilation: Dims, groups: int) -> _Geometry:
        columns = [each_axis(values, len(x.dims) - 2) for values in (stride, padding, dilation)]
        return _Geometry(list(zip(columns[0], columns[1], columns[2])), groups)

    def forward(self, x: Term, kernel: Term, dims: Dims) -> Term:
        windows = [WindowDim(k, s, p, dilation=d) for k, (s, p, d) in zip(kernel.dims[2:], self.axes)]
        return _convolve(x, kernel, windows, dims, 0, feature_group_count=self.groups)

    def in_integers(self, x: Dequantised, kernel: Dequantised, dims: Dims) -> Term:
        """`forward`, for an image with one zero point. That is the code of its padding too."""
        edges = [Padding(), Padding(), *(Padding(amount, amount) for _, amount, _ in self.axes)]
        zero = reshape(x.zero, [])
        image = Term(build.pad(x.codes.node, zero.to(x.codes.dtype).node, edges)).to(S32)
        unpadded = self._replace(axes=[(stride, 0, dilation) for stride, _, dilation in self.axes])
        weights = kernel.codes.to(S32)
        features, *window = weights.dims

        of_features = reduce(ops.ADD, weights, range(1, len(dims)))
        of_windows = unpadded.forward(
            image - zero.filling(image.dims),
            filled(1, [self.groups, *window], S32),
            (dims[0], self.groups, *dims[2:]),
        )
        of_windows = reshape(of_windows.repeated(2, features // self.groups), dims)
        sums = unpadded.forward(image, weights, dims) - along(
            of_features * zero.filling([features]), dims, [1]
        )
        sums -= of_windows * expand(move_axis(kernel.zero, 0, 1), dims)
        return scaled(sums, x.scale, move_axis(kernel.scale, 0, 1))

    def backward(self, y: Term, kernel: Term, dims: Dims) -> Term:
        outputs, inputs, *sizes = kernel.dims
        if self.groups == 1:
            kernel = move_axis(kernel, 1, 0)
        else:
            grouped = move_axis(reshape(kernel, [self.groups, outputs // self.groups, inputs, *sizes]), 2, 1)
            kernel = reshape(grouped, [self.groups * inputs, outputs // self.groups, *sizes])
        kernel = Term(build.reverse(kernel.node, range(2, len(dims))))
        windows = [
            WindowDim(k, low=d * (k - 1) - p, base_dilation=s, dilation=d)
            for k, (s, p, d) in zip(sizes, self.axes)
        ]
        return _convolve(y, kernel, windows, dims, 0, feature_group_count=self.groups)

    def kernel_gradient(self, x: Term, y: Term, dims: Dims) -> Term:
        windows = [WindowDim(n, d, p, dilation=s) for n, (s, p, d) in zip(y.dims[2:], self.axes)]
        return _convolve(x, y, windows, dims, 1, batch_group_count=self.groups)


def _integer_factors(call: OpCall, x: Term, kernel: Term) -> tuple[Dequantised, Dequantised] | None:
    image, weights = (as_dequantised(each, call.scope.dequantised) for each in (x, kernel))
    if not image or not weights or x.dtype is F64 or not weights.can_sum_along(range(1, len(x.dims))):
        return None
    is_uniform = set(image.zero.dims) == set(image.scale.dims[1:]) == {1}
    return (image, weights) if is_uniform else None


@rule("convolution")
def _convolution(call: OpCall, x: Term, kernel: Term, bias: Term | None, *options: Any) -> Term:
    stride, padding, dilation, transposed, _output_padding, groups = options
    geometry = _Geometry.of(x, stride, padding, dilation, groups)
    if not transposed and (factors := _integer_factors(call, x, kernel)):
        result = geometry.in_integers(*factors, call.dims)
    else:
        x, kernel = map(call.scope.precision.of_convolution, (x, kernel))
        result = (geometry.backward if transposed else geometry.forward)(x, kernel, call.dims)
    return result + along(bias.to(result.dtype), call.dims, [1]) if bias else result


@rule("convolution_backward")
def _gradients(call: OpCall, gradient: Term, x: Term, kernel: Term, *options: Any) -> list[Term]:
    _bias_sizes, stride, padding, dilation, transposed, _output_padding, groups, _wanted = options
    geometry = _Geometry.of(x, stride, padding, dilation, groups)
    of_bias = reduce(ops.ADD, wide(gradient), other_axes(gradient, [1]))
    gradient, x, kernel = map(call.scope.precision.of_convolution, (gradient, x, kernel))
    source, image = (gradient, x) if transposed else (x, gradient)
    return [
        (geometry.forward if transposed else geometry.backward)(gradient, kernel, x.dims),
        geometry.kernel_gradient(source, image, kernel.dims),
        of_bias,
    ]
