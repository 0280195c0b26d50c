"""Gamma and Poisson numbers in float64, which are drawn again and again until every element accepts one."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from hlow.hlo import dtypes, ops
from hlow.hlo.formulas import special
from hlow.hlo.formulas.expression import Term, apply, where
from hlow.hlo.formulas.threefry import hash_counters
from hlow.readers.aten.arrays import filled, literal
from hlow.readers.aten.loops import repeat_while
from hlow.readers.aten.randomness import generator_of, hashed_places
from hlow.readers.aten.table import OpCall, rule

_DRAWS_A_TRIAL = 3
_LARGE_RATE = 10  # from which Hörmann's method holds


def _log(x: Term) -> Term:
    return apply(ops.LOG, x)


def _uniform(seed: Term, number: Term, like: Term) -> Term:
    """Strictly between 0 and 1."""
    bits = hashed_places(hash_counters(seed.to(dtypes.U64), number), like.dims)
    return ((bits >> 12).to(dtypes.S64).to(dtypes.F64) + 0.5) * 2.0**-52


def _accepted(trial: Callable[..., tuple[Term, Term]], seed: Term, parameter: Term) -> Term:
    """`trial` maps the parameter and uniform numbers to a value, and whether to reject it. It accepts NaN."""

    def again(values: Term, is_wanted: Term, drawn: Term, seed: Term, parameter: Term) -> list[Term]:
        fresh, is_rejected = trial(
            parameter, *(_uniform(seed, drawn + n, parameter) for n in range(_DRAWS_A_TRIAL))
        )
        return [where(is_wanted, fresh, values), is_wanted & is_rejected, drawn + _DRAWS_A_TRIAL]

    start = [parameter, filled(True, parameter.dims, dtypes.PRED), literal(1, dtypes.U64), seed, parameter]
    return repeat_while(lambda values, is_wanted, *_: is_wanted, again, start)[0]


def _gamma_trial(shape: Term, radius: Term, turns: Term, test: Term) -> tuple[Term, Term]:
    """Marsaglia and Tsang, "A simple method for generating gamma variables" (2000), for a shape from 1 up."""
    normal = apply(ops.SQRT, -2 * _log(radius)) * apply(ops.COSINE, turns * math.tau)
    middle = shape - 1 / 3
    root = 1 + normal * apply(ops.RSQRT, 9 * middle)
    cube = root * root * root
    return middle * cube, (root <= 0) | (_log(test) > normal * normal / 2 + middle * (1 - cube + _log(cube)))


@rule("hlow::gamma")
def _gamma(call: OpCall, seed: Term, shape: Term) -> Term:
    is_small = shape < 1
    shrinking = apply(ops.POWER, _uniform(seed, literal(0, dtypes.U64), shape), 1 / shape)
    return _accepted(_gamma_trial, seed, where(is_small, shape + 1, shape)) * where(is_small, shrinking, 1)


def _poisson_trial(rate: Term, first: Term, test: Term, _: Term) -> tuple[Term, Term]:
    """Hörmann, "The transformed rejection method for generating Poisson random variables" (1993)."""
    b = 0.931 + 2.53 * apply(ops.SQRT, rate)
    a = 0.02483 * b - 0.059
    margin = 0.5 - abs(first - 0.5)
    count = apply(ops.FLOOR, (2 * a / margin + b) * (first - 0.5) + rate + 0.43)
    is_squeezed = (margin >= 0.07) & (test <= 0.9277 - 3.6224 / (b - 2))
    height = test * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
    is_above = _log(height) > count * _log(rate) - rate - Term(special.lgamma((count + 1).node))
    return count, ~is_squeezed & ((count < 0) | (margin < 0.013) & (test > margin) | is_above)


def _poisson_by_inversion(rate: Term, point: Term) -> Term:
    def is_short(count: Term, chance: Term, left: Term, *_: Term) -> Term:
        return (left > chance) & (chance > 0)

    def step(count: Term, chance: Term, left: Term, rate: Term) -> list[Term]:
        following = count + 1, chance * rate / (count + 1), left - chance
        return [where(is_short(count, chance, left), *pair) for pair in zip(following, (count, chance, left))]

    start = [rate.like(0), apply(ops.EXPONENTIAL, -rate), point, rate]
    return repeat_while(is_short, step, start)[0]


@rule("hlow::poisson")
def _poisson(call: OpCall, seed: Term, rate: Term) -> Term:
    is_large = rate >= _LARGE_RATE
    small = _poisson_by_inversion(where(is_large, 0, rate), _uniform(seed, literal(0, dtypes.U64), rate))
    return where(is_large, _accepted(_poisson_trial, seed, where(is_large, rate, math.nan)), small)


def _define(name: str, draw: Callable[..., torch.Tensor]) -> None:
    torch.library.define(name, "(Tensor seed, Tensor parameter) -> Tensor")
    torch.library.register_fake(name, lambda seed, parameter: parameter.new_empty(parameter.shape))
    torch.library.impl(name, "cpu", lambda seed, parameter: draw(parameter.contiguous(), generator_of(seed)))


_define("hlow::gamma", torch._standard_gamma)
_define("hlow::poisson", torch.poisson)
