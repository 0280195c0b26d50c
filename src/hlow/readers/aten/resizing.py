"""`F.interpolate` as gathers that pick the pixels which eager's kernels pick, quirks included."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import (
    _upsample_get_cubic_coefficients,
    upsample_bicubic2d_default,
    upsample_compute_output_size,
)
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

Scales = Sequence[float | None]
Taps = tuple[list[Tensor], list[Tensor]]  # the pixels that each output reads, and their weights
# Eager takes its channels-last kernel for images of this many channels, or up to this height plus width.
_FEWEST_CHANNELS, _SMALL_IMAGE = 4, 128


def _step(before: int, after: int, scale: float | None) -> float:
    return 1 / scale if scale else before / after


def _take(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return aten._unsafe_index(x, [*[None] * axis, places])


def _takes_channels_last_kernel(x: Tensor, sizes: Sequence[int]) -> bool:
    if len(sizes) == 1:
        return False
    channels_last = torch.channels_last if len(sizes) == 2 else torch.channels_last_3d
    if x.shape[1] >= _FEWEST_CHANNELS and x.is_contiguous(memory_format=channels_last):
        return True
    return len(sizes) == 2 and bool(sum(sizes) <= _SMALL_IMAGE)


def _nearest(x: Tensor, sizes: Sequence[int], scales: Scales, offset: float) -> Tensor:
    places = []
    for axis, (before, after, scale) in enumerate(zip(x.shape[2:], sizes, scales)):
        # That kernel works in float32, and ignores the scale where a size stays or doubles.
        may_be_ignored = scale not in (None, 1, 2) and not offset and (after == before or after == 2 * before)
        if may_be_ignored and _takes_channels_last_kernel(x, sizes):
            scale = None
        in_float64 = x.dtype is torch.float64 and not _takes_channels_last_kernel(x, sizes)
        outputs = torch.arange(after, dtype=torch.float64 if in_float64 else torch.float32, device=x.device)
        step = _step(before, after, scale)
        inputs = (outputs + offset) * step
        if offset and not in_float64 and not _takes_channels_last_kernel(x, sizes):
            # The other kernel subtracts the half in a fused multiply-add, and then adds it again.
            exact = (outputs + offset).double() * torch.full((), step, dtype=torch.float32, device=x.device)
            inputs = (exact - offset).float() + offset
        inputs = inputs.float().long().clamp(max=before - 1)
        places.append(inputs.view(-1, *[1] * (len(sizes) - 1 - axis)))
    return aten._unsafe_index(x, [None, None, *places])


def _merged(places: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """A tap beyond the edge gives its weight to its neighbour."""
    merged = list(weights)
    for tap in reversed(range(1, len(places))):
        moved = torch.where(places[tap] == places[tap - 1], merged[tap], 0)
        merged[tap], merged[tap - 1] = merged[tap] - moved, merged[tap - 1] + moved
    return merged


def _blend(x: Tensor, axis: int, places: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """A weighted sum, which an infinite pixel does not turn into NaN."""
    if not x.is_floating_point():
        # Bytes are blended in fixed point, with as many digits as leave the largest weight an int16.
        weights = _merged(places, weights)
        has_a_whole_weight = torch.stack(weights).max() * 2**15 + 0.5 >= 2**15
        digits = torch.where(has_a_whole_weight, 14, 15).int()
        weights = [(each * (1 << digits) + each.sign() / 2).int() for each in weights]
    trailing = [1] * (x.ndim - 1 - axis)
    terms = [_take(x, axis, place) * weight.view(-1, *trailing) for place, weight in zip(places, weights)]
    total = sum(terms[1:], terms[0])
    return total if x.is_floating_point() else (total + (1 << digits - 1) >> digits).clamp(0, 255).to(x.dtype)


def _linear_taps(inputs: Tensor, size: int) -> Taps:
    inputs = inputs.clamp(min=0)
    first = inputs.long().clamp(max=size - 1)
    return [first, (first + 1).clamp(max=size - 1)], [1 - (inputs - first), inputs - first]


def _cubic_taps(inputs: Tensor, size: int) -> Taps:
    first = inputs.floor()
    places = [(first.long() + step).clamp(0, size - 1) for step in range(-1, 3)]
    return places, list(_upsample_get_cubic_coefficients(inputs - first))


def _interpolate(
    x: Tensor, sizes: Sequence[int], scales: Scales, align_corners: bool, taps: Callable[[Tensor, int], Taps]
) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
    for axis in reversed(range(2, x.ndim)):
        before, after = x.shape[axis], sizes[axis - 2]
        # Eager then ignores the scale. Without one the taps give the same, so sizes that vary need no guard.
        if after == before if scales[axis - 2] else statically_known_true(after == before):
            continue
        outputs = torch.arange(
            after, dtype=y.dtype if y.is_floating_point() else torch.float64, device=x.device
        )
        if align_corners:
            inputs = outputs * ((before - 1) / torch.sym_max(after - 1, 1))
        else:
            inputs = (outputs + 0.5) * _step(before, after, scales[axis - 2]) - 0.5
        y = _blend(y, axis, *taps(inputs, before))
    return y.to(x.dtype)


def _resized(resize: Callable[..., Tensor], x: Tensor, sizes: Sequence[int], scales: Scales) -> Tensor:
    for size in (*x.shape[1:], *sizes):
        torch._check(size > 0, lambda: f"cannot resize a tensor of {tuple(x.shape)} to {tuple(sizes)}")
    scales = [*scales, *[None] * (len(sizes) - len(scales))]
    return resize(x, sizes, scales).clone(memory_format=suggest_memory_format(x))


def _nearest_op(offset: float, x: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    return _resized(partial(_nearest, offset=offset), x, sizes, scales)


def _linear_op(x: Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> Tensor:
    return _resized(partial(_interpolate, align_corners=align_corners, taps=_linear_taps), x, sizes, scales)


def _cubic_op(x: Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> Tensor:
    if x.is_floating_point():
        return upsample_bicubic2d_default(x, sizes, align_corners, *scales)
    return _resized(partial(_interpolate, align_corners=align_corners, taps=_cubic_taps), x, sizes, scales)


def _by_size_or_scales(op: Callable[..., Tensor], x: Tensor, sizes: Any, *options: Any) -> Tensor:
    *options_before, scales = options
    return op(x, upsample_compute_output_size(x.shape, sizes, scales), *options_before, *scales or ())


RESIZING: dict[Any, Callable[..., Any]] = {
    aten.upsample_bicubic2d.default: _cubic_op,
    aten.upsample_bicubic2d.vec: partial(_by_size_or_scales, _cubic_op),
}
for _rank, _linear_name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _ops: dict[str, Callable[..., Tensor]] = {
        "upsample_nearest": partial(_nearest_op, 0),
        "_upsample_nearest_exact": partial(_nearest_op, 0.5),
        f"upsample_{_linear_name}": _linear_op,
    }
    for _name, _op in _ops.items():
        _forms = getattr(aten, f"{_name}{_rank}d")
        RESIZING |= {_forms.default: _op, _forms.vec: partial(_by_size_or_scales, _op)}
