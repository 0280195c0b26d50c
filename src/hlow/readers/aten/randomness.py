"""Random numbers. Each random op becomes a draw of one seed, and a pure function of that seed.

So a backward graph that recomputes a dropout mask needs only the seed to get the same mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, stack
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.readers.aten.arrays import Dims, literal
from hlow.readers.aten.table import OpCall, rule
from hlow.readers.aten.types import FROM_TORCH

aten = torch.ops.aten

# Multiples of 2^-digits in [0, 1).
torch.library.define("hlow::uniform", "(Tensor seed, SymInt[] size, int digits) -> Tensor")
_FLOAT32_DIGITS = 24
_SEEDS = 2**62


@torch.library.register_fake("hlow::uniform")
def _example(seed: Tensor, size: Sequence[int], digits: int) -> Tensor:
    return seed.new_empty(size, dtype=torch.float64 if digits > _FLOAT32_DIGITS else torch.float32)


@torch.library.impl("hlow::uniform", "cpu")
def _in_torch(seed: Tensor, size: Sequence[int], digits: int) -> Tensor:
    """For the bodies of `torch.cond` and the like, which torch runs itself."""
    whole = torch.randint(2**digits, list(size), generator=torch.Generator().manual_seed(int(seed)))
    return _example(seed, size, digits).copy_(whole) * 2.0**-digits


def _bits(seed: Term, dims: Dims, dtype: DType) -> Term:
    state = stack([seed.to(dtypes.U64), literal(0, dtypes.U64)], 0).node
    shape = TupleShape((state.shape, ArrayShape(dtype, dims)))
    state_and_bits = build.make(ops.RNG_BIT_GENERATOR, state, shape=shape, algorithm="three_fry")
    return Term(build.element(state_and_bits, 1))


@rule("hlow::uniform")
def _fractions(call: OpCall, seed: Term, size: Dims, digits: int) -> Term:
    width = call.dtype.bits
    whole = _bits(seed, call.dims, dtypes.unsigned(width)) >> width - digits
    return whole.to(dtypes.signed(width)).to(call.dtype) * 2.0**-digits


@rule("randint", unless=lambda high, size, *_: high != _SEEDS or size)
def _seed(call: OpCall, *_: Any) -> Term:
    """torch knows that `randint` is random, so it neither merges two draws nor folds one."""
    return call.fresh_seed() & _SEEDS - 1


def _uniform(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """In [0, 1), with as many digits as the type holds. A narrow type's come as float32."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return torch.ops.hlow.uniform(aten.randint(_SEEDS, [], device="cpu"), size, digits)


def _uniform_between(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    torch._check(low <= high, lambda: f"uniform_ needs from <= to, but has from={low} and to={high}")
    if (low, high) == (0, 1):
        return _uniform(x.shape, x.dtype)
    values = (_uniform(x.shape, x.dtype) * (high - low) + low).to(x.dtype)
    return torch.where(values == high, low, values)  # Rounding may reach the end that is left out.


def _normal(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    """The Box-Muller transform."""
    torch._check(std >= 0, lambda: f"normal_ needs std >= 0, but has std={std}")
    dtype = torch.promote_types(x.dtype, torch.float32)
    radius = (-2 * (1 - _uniform(x.shape, dtype)).log()).sqrt()
    return radius * (_uniform(x.shape, dtype) * math.tau).cos() * std + mean


def _bernoulli(x: Tensor, p: float | Tensor | None = None) -> Tensor:
    chance, complaint = x if p is None else p, "a probability must lie between 0 and 1"
    if isinstance(chance, Tensor):
        aten._assert_async.msg(((chance >= 0) & (chance <= 1)).all(), complaint)
    else:
        torch._check(0 <= chance <= 1, lambda: complaint)
    return _uniform(x.shape, torch.float32) < chance


def _filling(draw: Callable[..., Tensor]) -> Callable[..., Any]:
    """The op whose result is like its first argument, and holds what `draw` gives."""

    def decomposition(x: Tensor, *arguments: Any, generator: Any = None, **keywords: Any) -> Any:
        has_type = x.dtype in FROM_TORCH and (x.is_floating_point() or draw is _bernoulli)
        if generator is not None or x.device.type != "cpu" or not has_type:
            return NotImplemented
        return aten.copy(torch.empty_like(x), draw(x, *arguments, **keywords))

    return decomposition


def _making(empty: Callable[..., Tensor], draw: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: _filling(draw)(empty(*arguments, **keywords))


def _dropout(x: Tensor, chance: float, training: bool | None) -> Any:
    if x.device.type != "cpu" or x.dtype not in FROM_TORCH or not x.is_floating_point():
        return NotImplemented
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.copy(torch.empty_like(x, dtype=torch.bool), _bernoulli(x, 1 - chance))
    return x * kept * (1 / (1 - chance) if chance < 1 else 0), kept


SEEDED: dict[Any, Callable[..., Any]] = {
    aten.rand.default: _making(torch.empty, _uniform_between),
    aten.rand_like.default: _making(torch.empty_like, _uniform_between),
    aten.randn.default: _making(torch.empty, _normal),
    aten.randn_like.default: _making(torch.empty_like, _normal),
    aten.uniform.default: _filling(_uniform_between),
    aten.normal_functional.default: _filling(_normal),
    aten.bernoulli.default: _filling(_bernoulli),
    aten.bernoulli.p: _filling(_bernoulli),
    aten.bernoulli.Tensor: _filling(_bernoulli),
    aten.native_dropout.default: _dropout,
}
