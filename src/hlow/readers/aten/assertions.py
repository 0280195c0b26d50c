"""Assertions about tensors. Each becomes a check that fails the call."""

from __future__ import annotations

from hlow.hlo import dtypes
from hlow.hlo.formulas.expression import Term
from hlow.readers.aten.table import OpCall, rule


@rule("_assert_async _assert_async.msg")
def _assert(call: OpCall, holds: Term, complaint: str = "") -> None:
    call.require(holds.to(dtypes.PRED), complaint or "an assertion failed")
