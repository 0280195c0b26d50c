"""Ops that make tensors from nothing, or from random bits."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes

from hlow.hlo import dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.expression import Expr, apply, iota, where
from hlow.readers.aten.arrays import Operand, filled, wide
from hlow.readers.aten.table import Call, rule


def _full(call: Call, value: Operand) -> Expr:
    return filled(value, call.dims, call.dtype)


rule("full full_like fill.Scalar fill.Tensor")(lambda call, size, value, *_: _full(call, value))
rule("scalar_tensor")(lambda call, value, *_: _full(call, value))
rule("empty.memory_format empty_strided empty_permuted new_empty_strided")(lambda call, *_: _full(call, 0))


@rule("arange.start_step")
def _arange(call: Call, start: float, end: float, step: float, *_: Any) -> Expr:
    dtype = dtypes.F64 if call.dtype.is_float else dtypes.S64
    return iota(call.dims, 0, dtype) * step + start


rule("prims::iota")(lambda call, length, start, step, *_: _arange(call, start, length, step))


def _uniform(call: Call, dtype: DType) -> Expr:
    """In [0, 1), with as many digits as the type holds."""
    bits, digits = max(dtype.bits, 32), ml_dtypes.finfo(dtype.numpy).nmant + 1
    whole = call.random_bits(call.dims, dtypes.unsigned(bits)) >> bits - digits
    return whole.to(dtypes.signed(bits)).to(dtypes.F64 if bits == 64 else dtypes.F32) * 2.0**-digits


rule("rand rand_like")(lambda call, *_: _uniform(call, call.dtype))


@rule("randn randn_like")
def _normal(call: Call, *_: Any) -> Expr:
    """The Box-Muller transform."""
    radius = apply(ops.SQRT, -2 * apply(ops.LOG, 1 - _uniform(call, call.wide)))
    return radius * apply(ops.COSINE, _uniform(call, call.wide) * math.tau)


def _has_generator(*arguments: Any) -> bool:
    return arguments[-1] is not None


@rule("uniform", unless=_has_generator)
def _uniform_between(call: Call, x: Expr, low: float, high: float, *_: Any) -> Expr:
    return _uniform(call, call.dtype) * (high - low) + low


@rule("normal_functional", unless=_has_generator)
def _scaled_normal(call: Call, x: Expr, mean: float, deviation: float, *_: Any) -> Expr:
    return _normal(call) * deviation + mean


@rule("bernoulli.p", unless=_has_generator)
def _bernoulli(call: Call, x: Expr, chance: float, *_: Any) -> Expr:
    return _uniform(call, dtypes.F32) < chance


@rule("native_dropout")
def _dropout(call: Call, x: Expr, chance: float, training: bool | None) -> tuple[Expr, Expr]:
    if training is False:
        return x, filled(True, x.dims, dtypes.PRED)
    kept = _bernoulli(call, x, 1 - chance)
    return wide(x) * where(kept, wide(x).like(1 / (1 - chance) if chance < 1 else 0), 0), kept
