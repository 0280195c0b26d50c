"""The quantise and dequantise ops of PT2E and torchao, written with commoner ones.

Each rounds as eager does, step for step, since a last bit can decide a code. Every dequantisation ends in
`hlow::dequantise`, whose codes a product can find again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hlow.hlo import dtypes
from hlow.hlo.formulas.expression import Term
from hlow.readers.aten.arrays import expand, reshape, wide
from hlow.readers.aten.corrections import require
from hlow.readers.aten.dequantised import Dequantised
from hlow.readers.aten.scales import require_finite_if_given, require_of_floats, require_positive
from hlow.readers.aten.table import OpCall, rule

_BY_NAME: dict[str, Callable[..., Any]] = {}
_EPSILON = torch.finfo(torch.float32).eps
_LEAST_TOKEN_PEAK = 1e-5


def quantisation_decompositions() -> dict[Any, Callable[..., Any]]:
    """For those of the ops that exist. Their libraries define them when they are imported."""
    table = {}
    for name, function in _BY_NAME.items():
        library, op, form = name.split(".")
        if packet := getattr(getattr(torch.ops, library), op, None):
            table[getattr(packet, form)] = function
    return table


def _composes(names: str, library: str = "quantized_decomposed") -> Callable[[Callable[..., Any]], None]:
    full = [f"{library}.{name}" if "." in name else f"{library}.{name}.default" for name in names.split()]
    return lambda function: _BY_NAME.update(dict.fromkeys(full, function))


def _plainly_dequantised(codes: Tensor, scale: Tensor, zero: Tensor, dtype: torch.dtype) -> Tensor:
    working = torch.promote_types(scale.dtype, torch.float32)
    return ((codes.to(working) - zero.to(working)) * scale.to(working)).to(dtype)


_dequantise = torch.library.custom_op("hlow::dequantise", _plainly_dequantised, mutates_args=())
_dequantise.register_fake(_plainly_dequantised)


@rule("hlow::dequantise")
def _lower_dequantise(call: OpCall, codes: Term, scale: Term, zero: Term, _dtype: Any) -> Term:
    scale, zero = (reshape(x, [1] * (len(codes.dims) - len(x.dims)) + list(x.dims)) for x in (scale, zero))
    factor = expand(wide(scale), codes.dims)
    steps = codes.to(factor.dtype) - expand(zero.to(factor.dtype), codes.dims)
    result = (steps * factor).to(call.dtype)
    if codes.dtype in (dtypes.S8, dtypes.U8) and zero.dtype.is_integer:
        call.scope.dequantised[result.node] = Dequantised(codes, scale, zero.to(dtypes.S32))
    return result


def _bounds(dtype: torch.dtype) -> tuple[float, float]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def _check_zero(zero: Any, dtype: torch.dtype) -> None:
    low, high = _bounds(dtype)
    complaint = f"a zero point of {dtype} must lie between {low} and {high}"
    if isinstance(zero, int):
        torch._check(low <= zero <= high, lambda: f"{complaint}, not {zero}")
    elif zero is not None and zero.dtype is not dtype:
        exact = zero if zero.is_floating_point() else zero.long()
        require((exact >= low) & (exact <= high), complaint)


def _check_range(low: Any, high: Any, dtype: torch.dtype) -> None:
    least, most = _bounds(dtype)
    if isinstance(low, Tensor):
        require((low.long() >= least) & (high.long() <= most), f"the range of codes does not fit {dtype}")
    else:
        torch._check(least <= low <= high <= most, lambda: f"codes from {low} to {high} do not fit {dtype}")


def _shaped(dims: Sequence[int], unit: str, scale: Any, zero: Any) -> list[Any]:
    """A scale and a zero point for each `unit`, where they are tensors."""

    def shaped(name: str, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        count = math.prod(dims)
        torch._check(x.numel() == count, lambda: f"one {name} for each {unit} makes {count}, not {x.numel()}")
        return x.reshape(dims)

    return [shaped("scale", scale), shaped("zero point", zero)]


def _by_channel(x: Tensor, axis: int, scale: Tensor, zero: Tensor | None) -> list[Any]:
    torch._check(-x.ndim <= axis < x.ndim, lambda: f"a tensor of rank {x.ndim} has no axis {axis}")
    return _shaped([x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim)], "channel", scale, zero)


def _by_group(x: Tensor, size: int, scale: Tensor, zero: Tensor | None) -> list[Any]:
    """x as [rows, groups, size], then its scales and zero points."""
    torch._check(x.ndim == 2, lambda: f"only a matrix has groups, not a tensor of rank {x.ndim}")
    rows, length = x.shape
    size = min(size, length) if scale.shape[-1] == 1 else size
    torch._check(size > 1 and length % size == 0, lambda: f"rows of {length} have no groups of {size}")
    return [x.reshape(rows, -1, size), *_shaped([rows, length // size, 1], "group", scale, zero)]


def _dequantised(codes: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> Tensor:
    _check_zero(zero, codes.dtype)
    if not isinstance(scale, Tensor):
        scale = codes.new_full([], scale, dtype=torch.promote_types(dtype, torch.float32))
    if not isinstance(zero, Tensor):
        zero = codes.new_full([], zero or 0, dtype=torch.int32)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (codes, scale, zero))
    return (_plainly_dequantised if needs_gradient else _dequantise)(codes, scale, zero, dtype)


def _checked_dequantised(codes: Tensor, scale: Any, zero: Any, stated: Any, dtype: Any) -> Tensor:
    torch._check(codes.dtype is stated, lambda: f"the codes are {codes.dtype}, not {stated}")
    require_positive(scale)
    return _dequantised(codes, scale, zero, dtype or torch.float32)


def _codes(steps: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    require_positive(scale)
    _check_zero(zero, dtype)
    _check_range(low, high, dtype)
    return steps.clamp(low, high).to(dtype)


def _single(x: Tensor) -> Tensor:
    torch._check(x.is_floating_point() and x.itemsize <= 4, lambda: f"cannot quantise a tensor of {x.dtype}")
    return x.float()


@_composes("quantize_per_tensor quantize_per_tensor.tensor quantize_per_tensor.tensor2")
def _quantise(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    scale, zero = _shaped([], "tensor", scale, zero)
    if isinstance(low, Tensor):
        low, high = low.reshape([]), high.reshape([])
    # Eager takes the reciprocal as a Python float. A scale of 0 is refused below.
    inverse = scale.double().reciprocal().float() if isinstance(scale, Tensor) else 1 / (scale or 1)
    return _codes((_single(x) * inverse).round() + zero, scale, zero, low, high, dtype)


@_composes("dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_tensor.tensor2")
def _dequantise_whole(codes: Tensor, scale: Any, zero: Any, *rest: Any, out_dtype: Any = None) -> Tensor:
    _low, _high, stated = rest
    scale, zero = _shaped([], "tensor", scale, zero)
    if isinstance(scale, Tensor) and scale.dtype is torch.float64 and out_dtype is not torch.float64:
        scale = scale.float()
    return _checked_dequantised(codes, scale, zero, stated, out_dtype)


@_composes("quantize_per_channel")
def _quantise_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *target: Any) -> Tensor:
    scale, zero = _by_channel(x, axis, scale, zero)
    return _codes((_single(x) * scale.reciprocal()).round() + zero, scale, zero, *target)


@_composes("dequantize_per_channel")
def _dequantise_channels(
    codes: Tensor, scale: Tensor, zero: Tensor | None, axis: int, *rest: Any, out_dtype: Any = None
) -> Tensor:
    _low, _high, stated = rest
    scale, zero = _by_channel(codes, axis, scale, zero)
    return _checked_dequantised(codes, scale, zero, stated, out_dtype)


@_composes("quantize_per_token")
def _quantise_tokens(x: Tensor, scale: Tensor, zero: Tensor, *target: Any) -> Tensor:
    scale, zero = _shaped([*x.shape[:-1], 1], "token", scale, zero)
    return _codes((x * scale.reciprocal() + zero).round(), scale, zero, *target)


@_composes("dequantize_per_token")
def _dequantise_tokens(codes: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Tensor:
    scale, zero = _shaped([*codes.shape[:-1], 1], "token", scale, zero)
    return _checked_dequantised(codes, scale, zero, codes.dtype, rest[-1])


@_composes("quantize_per_channel_group")
def _quantise_groups(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype, size: int
) -> Tensor:
    require(~x.isnan(), "cannot quantise NaN")
    groups, scale, zero = _by_group(x, size, scale, zero)
    return _codes((groups * scale.reciprocal() + zero).round(), scale, zero, low, high, dtype).view(x.shape)


@_composes("dequantize_per_channel_group")
def _dequantise_groups(codes: Tensor, scale: Tensor, zero: Tensor | None, *rest: Any) -> Tensor:
    *_, size, dtype = rest
    groups, scale, zero = _by_group(codes, size, scale, zero)
    return _checked_dequantised(groups, scale, zero, codes.dtype, dtype).view(codes.shape)


def _extremes(x: Tensor, *axis: Any) -> tuple[Tensor, Tensor]:
    """Widened to take in zero, which must have a code."""
    return x.amin(*axis).clamp(max=0), x.amax(*axis).clamp(min=0)


def _extremes_of_all(x: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    torch._check(low <= 0 <= high and low < high, lambda: f"codes from {low} to {high} must include 0")
    least, most = _extremes(x)
    require(least <= most, "cannot choose a scale for a tensor that holds NaN")
    return least, most


@_composes("choose_qparams.tensor")
def _choose(x: Tensor, low: int, high: int, epsilon: float, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _extremes_of_all(x, low, high)
    scale = ((most - least) / float(high - low)).float().clamp(min=epsilon).view(1)
    zero = low - (least.float() / scale).round().int()
    return scale.double(), zero.clamp(low, high).long()


@_composes("choose_qparams_symmetric.tensor")
def _choose_symmetric(
    x: Tensor, low: int, high: int, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    least, most = _extremes_of_all(x, low, high)
    scale = (torch.maximum(-least, most) / ((high - low) / 2)).float().clamp(min=epsilon).view(1)
    return scale.double(), x.new_full([1], 128 if dtype is torch.uint8 else 0, dtype=torch.int64)


@_composes("choose_qparams_per_token")
def _choose_for_tokens(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The types are those that torch traces. Its eager op gives floats of the input's type."""
    torch._check(dtype is torch.int8, lambda: f"symmetric scales for tokens need int8, not {dtype}")
    peak = x.abs().amax(-1, keepdim=True)
    scale = (peak.float() if x.dtype is torch.float16 else peak).clamp(min=_LEAST_TOKEN_PEAK) / 127
    return scale.double(), torch.zeros_like(scale, dtype=torch.int64)


@_composes("choose_qparams_per_token_asymmetric")
def _choose_asymmetric_for_tokens(x: Tensor, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _extremes(x, -1, True)
    scale = ((most - least) / 255.0).clamp(min=_EPSILON)
    first, last = least / scale, most / scale
    zero = torch.where((first - 128) + (last + 127) > 0, -128 - first, 127 - last)
    return scale.double(), zero.clamp(-128, 127).round().long()


_composes("convert_element_type.no_fuse")(lambda x, dtype: x.to(dtype, copy=True))


def _fake_quantised(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The nearest value on the grid, and whether x was within it."""
    require_positive(scale)
    require((zero >= low) & (zero <= high), "fake_quantize: the zero point lies outside the range")
    steps = x.to(torch.promote_types(x.dtype, torch.float32)) * scale.float().reciprocal()
    steps = ((steps + zero).round() if zero.is_floating_point() else steps.round() + zero).float()
    clamped = torch.where(steps > low, steps.clamp(max=high), low)
    return ((clamped - zero) * scale.float()).to(x.dtype), steps == clamped


@_composes("fake_quantize_per_tensor_affine_cachemask", "aten")
def _fake_quantise(x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    numbers = x.new_full([], scale, dtype=torch.float32), x.new_full([], zero, dtype=torch.int32)
    return _fake_quantised(x, *numbers, low, high)


@_composes("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "aten")
def _fake_quantise_by_tensors(x: Tensor, scale: Tensor, zero: Tensor, is_on: Tensor, *codes: int) -> Any:
    is_off = is_on.reshape([]) == 0
    nearest, is_inside = _fake_quantised(x, *_shaped([], "tensor", scale, zero.int()), *codes)
    return torch.where(is_off, x, nearest), is_inside | is_off


@_composes("fake_quantize_per_channel_affine_cachemask", "aten")
def _fake_quantise_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *codes: int) -> Any:
    return _fake_quantised(x, *_by_channel(x, axis, scale, zero), *codes)


@_composes("dequantize_affine", "torchao")
def _dequantise_blocks(
    codes: Tensor,
    block: Sequence[int],
    scale: Tensor,
    zero: Tensor | None,
    input_dtype: torch.dtype,
    quant_min: Any = None,
    quant_max: Any = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    torch._check(len(block) == codes.ndim, lambda: f"blocks of {block} do not fit {list(codes.shape)}")
    split: list[int] = []
    counts: list[int] = []
    for size, length in zip(codes.shape, block):
        torch._check(size % length == 0, lambda: f"blocks of {block} do not divide {list(codes.shape)}")
        split += [size // length, length]
        counts += [size // length, 1]
    scale, zero = _shaped(counts, "block", scale, zero)
    require(~(scale <= 0), "a quantisation's scale must be positive")
    require_finite_if_given(scale)
    if zero is not None and zero.is_floating_point():  # torchao rounds the difference too.
        steps = codes.reshape(split).to(output_dtype) - zero.to(output_dtype)
        return (steps * scale).to(output_dtype).reshape(codes.shape)
    return _dequantised(codes.reshape(split), scale, zero, output_dtype).reshape(codes.shape)


@_composes("quantize_affine_float8_non_decomposed", "torchao")
def _quantise_floats(x: Tensor, scale: Tensor, float8_dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    return (x.float() / _for_each_element(scale, x)).clamp(*_bounds(float8_dtype)).to(float8_dtype)


@_composes("dequantize_affine_float8_non_decomposed", "torchao")
def _dequantise_floats(codes: Tensor, scale: Tensor, output_dtype: torch.dtype = torch.float32) -> Tensor:
    return (codes.float() * _for_each_element(scale, codes)).to(output_dtype)


def _for_each_element(scale: Tensor, x: Tensor) -> Tensor:
    """Scales of blocks of 8-bit floats, repeated as far as it takes for them to broadcast."""
    require_of_floats(scale)
    if scale.numel() == 1:
        return scale
    fits = scale.ndim == x.ndim and all(size % count == 0 for size, count in zip(x.shape, scale.shape))
    torch._check(fits, lambda: f"scales of {list(scale.shape)} do not divide {list(x.shape)}")
    for axis, (size, count) in enumerate(zip(x.shape, scale.shape)):
        if count not in (1, size):
            scale = scale.repeat_interleave(size // count, axis)
    return scale
