"""A convolution of a dilated input, as in the gradient of a strided one, without multiplying the holes.

Outputs that lie a dilation apart meet the same few taps, so each such phase is a small, dense convolution.
"""

from __future__ import annotations

import itertools
import math

from hlow.hlo import build
from hlow.hlo.attributes import Padding, WindowDim
from hlow.hlo.ir import Node
from hlow.hlo.iteration import iteration

_LEAST_PRODUCTS = 1 << 22  # a smaller one does not repay compiling several
_MOST_PHASES = 16


def _phase(node: Node, padded: Node, margins: list[int], counts: list[int], phase: tuple[int, ...]) -> Node:
    image, kernel, windows = padded, node.operands[1], []
    for axis, (along, residue) in enumerate(zip(node.attrs["window"], phase)):
        step = along.base_dilation
        first_tap = (along.low - residue) % step
        if first_tap >= along.size:
            return build.full((node.dims[0], *counts, node.dims[-1]), 0, node.dtype)
        kernel = build.slice_along(kernel, axis, first_tap, along.size, step)
        start = margins[axis] + (residue + first_tap - along.low) // step
        image = build.slice_along(image, axis + 1, start, start + counts[axis] + kernel.dims[axis] - 1)
        windows.append(WindowDim(kernel.dims[axis]))
    return build.contraction_like(node, image, kernel, window=tuple(windows))


def in_phases(node: Node) -> Node | None:
    """For a convolution that is channels-last."""
    windows = node.attrs["window"]
    phases = math.prod(along.base_dilation for along in windows)
    is_plain = all(
        along.stride == along.dilation == 1 and min(along.low, along.high) >= 0 for along in windows
    )
    if not is_plain or phases == 1 or math.prod(iteration(node).sizes) < _LEAST_PRODUCTS:
        return None
    has_equal_phases = all(along.size % along.base_dilation == 0 for along in windows)
    # Otherwise some phases of the border are computed in vain.
    is_aligned = all((along.low + 1) % along.base_dilation == 0 for along in windows)
    if has_equal_phases and node.attrs["feature_group_count"] == 1 and (is_aligned or phases > _MOST_PHASES):
        return _phases_as_features(node)
    return _phase_by_phase(node) if phases <= _MOST_PHASES else None


def _phases_as_features(node: Node) -> Node:
    """One convolution for all phases, whose features are then spread out in space."""
    (image, kernel), windows = node.operands, node.attrs["window"]
    steps, spatial = [along.base_dilation for along in windows], range(len(windows))
    taps = [along.size // along.base_dilation for along in windows]
    *_, inputs, outputs = kernel.dims
    # Tap t serves the phase step - 1 - t % step.
    kernel = build.reshape(kernel, (*itertools.chain(*zip(taps, steps)), inputs, outputs))
    kernel = build.reverse(kernel, [2 * axis + 1 for axis in spatial])
    kernel = build.transpose(kernel, [*range(0, kernel.rank, 2), *range(1, kernel.rank, 2)])
    kernel = build.reshape(kernel, (*taps, inputs, math.prod(steps) * outputs))

    edges, starts = [], []
    for along, count, size, extent in zip(windows, taps, image.dims[1:], node.dims[1:]):
        step = along.base_dilation
        first, start = divmod(step - 1 - along.low, step)
        edges.append(Padding(-first, first + (start + extent - 1) // step + count - size))
        starts.append(start)
    image = build.pad(image, build.constant(0, image.dtype), [Padding(), *edges, Padding()])
    dense = build.contraction_like(node, image, kernel, window=tuple(map(WindowDim, taps)))

    batch, *counts, _ = dense.dims
    woven = [d for axis in spatial for d in (1 + axis, 1 + len(steps) + axis)]
    whole = build.transpose(
        build.reshape(dense, (batch, *counts, *steps, outputs)), [0, *woven, len(woven) + 1]
    )
    whole = build.reshape(whole, (batch, *map(int.__mul__, counts, steps), outputs))
    corner = [0, *starts, 0]
    return build.slice_(whole, corner, list(map(int.__add__, corner, node.dims)))


def _phase_by_phase(node: Node) -> Node:
    image, windows = node.operands[0], node.attrs["window"]
    steps = [along.base_dilation for along in windows]
    counts = [-(-size // step) for size, step in zip(node.dims[1:], steps)]
    margins = [along.low // along.base_dilation for along in windows]
    ends = [
        (count * w.base_dilation + w.size - 2 - w.low) // w.base_dilation + 1
        for count, w in zip(counts, windows)
    ]
    edges = [Padding(low, max(end - size, 0)) for low, end, size in zip(margins, ends, image.dims[1:])]
    padded = build.pad(image, build.constant(0, image.dtype), [Padding(), *edges, Padding()])
    spread = (node.dims[0], *(size for count in counts for size in (count, 1)), node.dims[-1])
    phases = itertools.product(*map(range, steps))
    parts = [build.reshape(_phase(node, padded, margins, counts, phase), spread) for phase in phases]
    for axis, step in reversed(list(enumerate(steps))):
        parts = [build.concatenate(parts[n : n + step], 2 * axis + 2) for n in range(0, len(parts), step)]
    whole = build.reshape(parts[0], (node.dims[0], *map(int.__mul__, counts, steps), node.dims[-1]))
    return build.slice_(whole, [0] * node.rank, node.dims)
