"""Ops that make tensors from nothing."""

from __future__ import annotations

from typing import Any

from hlow.hlo import dtypes
from hlow.hlo.formulas.expression import Term, iota
from hlow.readers.aten.arrays import Operand, filled
from hlow.readers.aten.table import OpCall, rule


def _full(call: OpCall, value: Operand) -> Term:
    return filled(value, call.dims, call.dtype)


rule("full full_like fill.Scalar fill.Tensor")(lambda call, size, value, *_: _full(call, value))
rule("scalar_tensor")(lambda call, value, *_: _full(call, value))
rule("empty.memory_format empty_strided empty_permuted new_empty_strided")(lambda call, *_: _full(call, 0))


@rule("arange.start_step")
def _arange(call: OpCall, start: float, end: float, step: float, *_: Any) -> Term:
    dtype = dtypes.F64 if call.dtype.is_float else dtypes.S64
    return iota(call.dims, 0, dtype) * filled(step, call.dims, dtype) + filled(start, call.dims, dtype)


rule("prims::iota")(lambda call, length, start, step, *_: _arange(call, start, length, step))
