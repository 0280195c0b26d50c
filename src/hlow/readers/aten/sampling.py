"""`grid_sample` in two and three dimensions, and its gradients, as decompositions.

Padding is zero pixels. torch's decomposition has zero weights, which hide a NaN point and spread a NaN pixel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2
_SHARPNESS = -0.75  # of the cubic filter


class _Tap(NamedTuple):
    """One pixel that each point reads, along one axis."""

    place: Tensor
    weight: Tensor | float
    slope: Tensor | float  # of the weight, against the point's coordinate in the grid


def _padded(places: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor | float]:
    """The places brought inside the image, and how fast they then move."""
    if padding == _ZEROS:
        return places, 1
    direction: Tensor | float = 1
    if padding == _REFLECTION:
        edge, span = (0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        beyond = (places - edge).abs() % (2 * span)
        direction = torch.where((places < edge) == (beyond > span), 1, -1)
        places = torch.minimum(beyond, 2 * span - beyond) + edge
    is_inside = (places > 0) & (places < size - 1)
    return torch.where(places > 0, places.clamp(max=size - 1), 0), is_inside * direction


def _cubic(distance: Tensor, is_near: bool) -> tuple[Tensor, Tensor]:
    """The filter and its derivative."""
    x, a = distance, _SHARPNESS
    if is_near:
        return ((a + 2) * x - (a + 3)) * x * x + 1, (3 * (a + 2) * x - 2 * (a + 3)) * x
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a, (3 * a * x - 10 * a) * x + 8 * a


def _taps(points: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    scale = (size - 1) / 2 if align_corners else size / 2
    places = (points + 1) * scale if align_corners else (points + 1) * scale - 0.5
    if mode == _BICUBIC:
        first, taps = places.floor(), []
        for step in range(-1, 3):
            side = 1 if step <= 0 else -1
            weight, slope = _cubic((places - first - step) * side, is_near=step in (0, 1))
            taps.append(
                _Tap(_padded(first + step, size, padding, align_corners)[0], weight, slope * side * scale)
            )
        return taps
    places, speed = _padded(places, size, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(places.round(), 1, 0)]
    first, slope = places.floor(), speed * torch.full_like(places, scale)
    return [_Tap(first, 1 - (places - first), -slope), _Tap(first + 1, places - first, slope)]


def _corners(x: Tensor, grid: Tensor, *options: Any) -> Iterator[tuple[Sequence[_Tap], list[Tensor], Tensor]]:
    """For each pixel that a point reads: its taps, its indices in x, and whether it is there at all."""
    (images, channels), sizes = x.shape[:2], x.shape[2:]
    torch._check(x.dtype == grid.dtype, lambda: f"grid_sample: the input is {x.dtype}, the grid {grid.dtype}")
    torch._check(grid.shape[0] == images, lambda: "grid_sample: the input and the grid differ in batch size")
    torch._check(grid.shape[-1] == len(sizes), lambda: f"grid_sample: a point needs {len(sizes)} coordinates")
    for size in sizes:
        torch._check(size > 0, lambda: "grid_sample: the input is empty")
    image = torch.arange(images, device=x.device).view(-1, 1, *[1] * len(sizes))
    channel = torch.arange(channels, device=x.device).view(-1, *[1] * len(sizes))
    points = reversed(_wide(grid)[:, None].unbind(-1))
    for taps in itertools.product(*(_taps(each, size, *options) for each, size in zip(points, sizes))):
        within = [(tap.place >= 0) & (tap.place < size) for tap, size in zip(taps, sizes)]
        places = [torch.where(is_inside, tap.place, 0).long() for tap, is_inside in zip(taps, within)]
        yield taps, [image, channel, *places], math.prod(within[1:], start=within[0])


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _pixels(x: Tensor, indices: list[Tensor], is_inside: Tensor) -> Tensor:
    return torch.where(is_inside, _wide(aten._unsafe_index(x, indices)), 0)


def _sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    terms = [
        _pixels(x, indices, is_inside) * math.prod(tap.weight for tap in taps)
        for taps, indices, is_inside in _corners(x, grid, *options)
    ]
    return sum(terms[1:], terms[0]).to(x.dtype)


def _gradients(gradient: Tensor, x: Tensor, grid: Tensor, *options: Any) -> tuple[Tensor | None, Tensor]:
    *options_before, (needs_input, _) = options
    gradient = _wide(gradient)
    of_input, of_points = gradient.new_zeros(x.shape), [gradient.new_zeros(grid.shape[:-1])] * (x.ndim - 2)
    for taps, indices, is_inside in _corners(x, grid, *options_before):
        share = torch.where(is_inside, gradient * math.prod(tap.weight for tap in taps), 0)
        of_input = aten.index_put(of_input, indices, share, True)
        if options[0] == _NEAREST:
            continue
        pull = (_pixels(x, indices, is_inside) * gradient).sum(1, keepdim=True)
        for axis in range(len(taps)):
            slope = math.prod(tap.slope if other == axis else tap.weight for other, tap in enumerate(taps))
            of_points[axis] = of_points[axis] + (pull * slope).squeeze(1)
    return of_input.to(x.dtype) if needs_input else None, torch.stack(of_points[::-1], -1).to(grid.dtype)


SAMPLING: dict[Any, Callable[..., Any]] = {
    aten.grid_sampler_2d.default: _sample,
    aten.grid_sampler_3d.default: _sample,
    aten.grid_sampler_2d_backward.default: _gradients,
    aten.grid_sampler_3d_backward.default: _gradients,
}
