"""Assertions about tensors. Each becomes a check that fails the call."""

from __future__ import annotations

from hlow.hlo import dtypes
from hlow.hlo.formulas.expression import Expr
from hlow.readers.aten.table import Call, rule


@rule("_assert_async _assert_async.msg")
def _assert(call: Call, holds: Expr, complaint: str = "") -> None:
    call.require(holds.to(dtypes.PRED), complaint or "an assertion failed")
