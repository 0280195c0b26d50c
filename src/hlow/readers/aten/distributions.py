"""Each of torch's random ops, as a decomposition into the draws of `randomness`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hlow.readers.aten.corrections import require
from hlow.readers.aten.randomness import is_seed, new_seed
from hlow.readers.aten.types import FROM_TORCH

aten = torch.ops.aten

Draw = Callable[..., Any]
_LARGEST = 2**63 - 1


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _uniform(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """In [0, 1), with as many digits as the type holds. A narrow type's come as float32."""
    return torch.ops.hlow.uniform(new_seed(), size, _digits(dtype))


def _by_parts(draw: Draw, x: Tensor, *arguments: Any) -> Tensor:
    return torch.view_as_complex(draw(x.new_empty([*x.shape, 2], dtype=x.dtype.to_real()), *arguments))


def _uniform_between(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    torch._check(low <= high, lambda: f"uniform_ needs from <= to, but has from={low} and to={high}")
    if x.is_complex():
        return _by_parts(_uniform_between, x, low, high)
    if (low, high) == (0, 1):
        return _uniform(x.shape, x.dtype)
    values = (_uniform(x.shape, x.dtype) * (high - low) + low).to(x.dtype)
    return torch.where(values == high, low, values)  # Rounding may reach the end that is left out.


def _normal(x: Tensor, mean: float | Tensor = 0, std: float | Tensor = 1) -> Tensor:
    """The Box-Muller transform."""
    if isinstance(std, Tensor):
        require(std >= 0, "normal needs std >= 0")
    else:
        torch._check(std >= 0, lambda: f"normal_ needs std >= 0, but has std={std}")
    if x.is_complex():
        return _by_parts(_normal, x, mean, std * math.sqrt(0.5))
    dtype = torch.promote_types(x.dtype, torch.float32)
    radius = (-2 * (1 - _uniform(x.shape, dtype)).log()).sqrt()
    return radius * (_uniform(x.shape, dtype) * math.tau).cos() * std + mean


def _normal_around(mean: float | Tensor, std: float | Tensor = 1, **keywords: Any) -> Any:
    like = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))[0]
    return _filling(_normal, _is_float)(like, mean, std, **keywords)


def _sized_normal(
    mean: float, std: float, size: Sequence[int], generator: Any = None, **keywords: Any
) -> Any:
    return _filling(_normal, _is_inexact)(torch.empty(size, **keywords), mean, std, generator=generator)


def _log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    torch._check(std > 0, lambda: f"log_normal_ needs std > 0, but has std={std}")
    return _normal(x, mean, std).exp()


def _exponential(x: Tensor, rate: float = 1) -> Tensor:
    """From 53 digits, as in eager. With 24 it would be 0 too often for those who take its logarithm."""
    torch._check(rate > 0, lambda: f"exponential_ needs lambda > 0, but has lambda={rate}")
    return -(-_uniform(x.shape, torch.float64)).log1p() / rate


def _geometric(x: Tensor, p: float) -> Tensor:
    torch._check(0 < p < 1, lambda: f"geometric_ needs 0 < p < 1, but has p={p}")
    return _exponential(x, -math.log1p(-p)).floor() + 1


def _cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    torch._check(sigma > 0, lambda: f"cauchy_ needs sigma > 0, but has sigma={sigma}")
    return ((_uniform(x.shape, torch.float64) - 0.5) * math.pi).tan() * sigma + median


def _bernoulli(x: Tensor, p: float | Tensor | None = None) -> Tensor:
    chance, complaint = x if p is None else p, "a probability must lie between 0 and 1"
    if isinstance(chance, Tensor):
        require((chance >= 0) & (chance <= 1), complaint)
    else:
        torch._check(0 <= chance <= 1, lambda: complaint)
    return _uniform(x.shape, torch.float32) < chance


def _whole_range(dtype: torch.dtype) -> tuple[int, int]:
    """The first and the last of the run of integers that the type holds."""
    if dtype.is_floating_point:
        return -(2 ** _digits(dtype)), 2 ** _digits(dtype)
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _integers(x: Tensor, *ends: Any) -> Any:
    """The ends are (), (high) or (low, high). Without `high` the range is as long as the type allows."""
    first, last = _whole_range(x.dtype)
    low, high = (0, *ends)[-2:] if ends else (0, last + 1)
    torch._check(low < high, lambda: f"random integers need from < to, but have from={low} and to={high}")
    is_outside = statically_known_true(low < first) or statically_known_true(high - 1 > last)
    if is_outside and x.dtype.is_floating_point:
        return NotImplemented  # Eager moves the ends to numbers that the type has.
    torch._check(not is_outside, lambda: f"{x.dtype} cannot hold all integers from {low} to {high - 1}")
    if isinstance(high - low, int) and high - low > _LARGEST:
        return _wide_integers(x.shape, low, high)
    return torch.ops.hlow.bits(new_seed(), x.shape) % (high - low) + low


def _wide_integers(size: Sequence[int], low: int, high: int) -> Tensor:
    """The same for a range that is no int64 itself. It takes at most one subtraction, and sums wrap."""
    bits, half = torch.ops.hlow.bits(new_seed(), size), _LARGEST + 1
    within, beyond = (shift % (2 * half) - half for shift in (low, 2 * low - high))
    return bits + torch.where(bits > high - low - half - 1, beyond, within)


def _random_integers(*arguments: Any, **keywords: Any) -> Any:
    *ends, size = arguments
    if is_seed(*ends, size):
        return NotImplemented
    empty = torch.empty(size, **keywords | {"dtype": keywords.get("dtype") or torch.int64})
    return _filling(_integers, _is_real)(empty, *ends)


def _permutation(count: int, **keywords: Any) -> Any:
    def draw(x: Tensor) -> Tensor:
        is_outside = statically_known_true(count - 1 > _whole_range(x.dtype)[1])
        torch._check(not is_outside, lambda: f"{x.dtype} cannot hold all integers below {count}")
        return torch.ops.hlow.bits(new_seed(), x.shape).argsort()

    return _filling(draw, _is_real)(
        torch.empty([count], **keywords | {"dtype": keywords.get("dtype") or torch.int64})
    )


def _multinomial(x: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    if not _is_ours(x, generator, _is_float):
        return NotImplemented
    torch._check(x.ndim in (1, 2), lambda: f"multinomial takes one or two dimensions, not {x.ndim}")
    torch._check(count > 0, lambda: "multinomial cannot draw fewer than one sample")
    if not replacement:
        torch._check(count <= x.shape[-1], lambda: "multinomial cannot draw that many without replacement")
    require((x >= 0) & (x < math.inf), "multinomial: a probability is negative, infinite or NaN")
    require((x > 0).any(-1), "multinomial: the probabilities sum to 0")
    if not replacement and not statically_known_true(count == 1):
        return (x / _exponential(x)).topk(count).indices  # the order in which independent clocks ring
    totals = x.double().cumsum(-1)
    points = _uniform([*x.shape[:-1], count], torch.float64) * totals[..., -1:]
    return torch.searchsorted(totals, points, right=True)


def _gamma(x: Tensor) -> Tensor:
    return torch.ops.hlow.gamma(new_seed(), x.double()).clamp(min=torch.finfo(x.dtype).tiny)


def _dirichlet(x: Tensor) -> Tensor:
    shares, limits = _gamma(x.double()), torch.finfo(x.dtype)
    return (shares / shares.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


def _poisson(x: Tensor) -> Tensor:
    require(x >= 0, "poisson: a rate is negative or NaN")
    return torch.ops.hlow.poisson(new_seed(), x.double())


def _dropout(x: Tensor, chance: float, training: bool | None) -> Any:
    if not _is_ours(x, None, _is_float):
        return NotImplemented
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.copy(torch.empty_like(x, dtype=torch.bool), _bernoulli(x, 1 - chance))
    return x * kept * (1 / (1 - chance) if chance < 1 else 0), kept


def _leaky(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    """`F.rrelu`, and the slopes that it used."""
    if not _is_ours(x, generator, _is_float):
        return NotImplemented
    if not training:
        return aten.leaky_relu(x, (low + high) / 2), noise.clone()
    slopes = torch.where(x <= 0, _uniform_between(x, low, high), 1).to(x.dtype)
    return x * slopes, slopes


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_real(dtype: torch.dtype) -> bool:
    return not dtype.is_complex


def _is_ours(x: Tensor, generator: Any, takes: Callable[[torch.dtype], bool]) -> bool:
    return generator is None and x.device.type == "cpu" and x.dtype in FROM_TORCH and takes(x.dtype)


def _filling(draw: Draw, takes: Callable[[torch.dtype], bool]) -> Draw:
    """The op whose result is like its first argument, and holds what `draw` gives."""

    def decomposition(x: Tensor, *arguments: Any, generator: Any = None, **keywords: Any) -> Any:
        values = draw(x, *arguments, **keywords) if _is_ours(x, generator, takes) else NotImplemented
        return values if values is NotImplemented else aten.copy(torch.empty_like(x), values)

    return decomposition


def _of_parameters(draw: Draw, x: Tensor, generator: Any = None) -> Any:
    return _filling(draw, _is_float)(x, generator=generator)


def _making(empty: Draw, draw: Draw, takes: Callable[[torch.dtype], bool] = _is_inexact) -> Draw:
    return lambda first, *others, **keywords: _filling(draw, takes)(empty(first, **keywords), *others)


SEEDED: dict[Any, Draw] = {
    aten.rand.default: _making(torch.empty, _uniform_between),
    aten.rand_like.default: _making(torch.empty_like, _uniform_between),
    aten.uniform.default: _filling(_uniform_between, _is_inexact),
    aten.randn.default: _making(torch.empty, _normal),
    aten.randn_like.default: _making(torch.empty_like, _normal),
    aten.normal_functional.default: _filling(_normal, _is_inexact),
    aten.normal.float_float: _sized_normal,
    **dict.fromkeys(
        (aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor), _normal_around
    ),
    aten.log_normal.default: _filling(_log_normal, _is_float),
    aten.exponential.default: _filling(_exponential, _is_float),
    aten.geometric.default: _filling(_geometric, _is_real),
    aten.cauchy.default: _filling(_cauchy, _is_float),
    **dict.fromkeys(
        (aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor), _filling(_bernoulli, _is_real)
    ),
    **dict.fromkeys((aten.randint.default, aten.randint.low), _random_integers),
    aten.randint_like.default: _making(torch.empty_like, _integers, _is_real),
    aten.randint_like.low_dtype: _making(torch.empty_like, _integers, _is_real),
    **dict.fromkeys((aten.random.default, aten.random.to), _filling(_integers, _is_real)),
    aten.randperm.default: _permutation,
    aten.multinomial.default: _multinomial,
    aten._standard_gamma.default: partial(_of_parameters, _gamma),
    aten._sample_dirichlet.default: partial(_of_parameters, _dirichlet),
    aten.poisson.default: partial(_of_parameters, _poisson),
    aten.native_dropout.default: _dropout,
    aten.rrelu_with_noise_functional.default: _leaky,
}
