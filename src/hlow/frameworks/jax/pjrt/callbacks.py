"""`pure_callback`, `io_callback` and `debug.print`, as one custom call that takes the function's number.

A cached program holds only numbers, so it calls whichever functions have them in this process.
"""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlow.errors import HlowError
from hlow.runtime import user_calls

_TARGET = "hlow_jax_callback"
_MENTION = re.compile(rf'"{_TARGET} (\d+)"')

_numbers = itertools.count()
# Kept alive by the lowered program, and then by the compiled one.
_functions: weakref.WeakValueDictionary[int, _Callback] = weakref.WeakValueDictionary()


class _Callback:
    def __init__(self, function: Callable[..., Any], results: Sequence[Any], has_token: bool) -> None:
        self._function, self._results, self._has_token = function, results, has_token

    def __call__(self, operands: Sequence[Any]) -> Any:
        values = self._function(*operands[self._has_token :])
        if len(values) != len(self._results):
            raise RuntimeError(f"the callback returned {len(values)} arrays, not {len(self._results)}")
        arrays = [None] * self._has_token + [self._checked(n, value) for n, value in enumerate(values)]
        return arrays[0] if len(arrays) == 1 else arrays

    def _checked(self, number: int, value: Any) -> Any:
        array, wanted = np.asarray(value), self._results[number]
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        for what, given, declared in (
            ("shape", array.shape, wanted.shape),
            ("dtype", array.dtype, wanted.dtype),
        ):
            if given != declared:
                raise RuntimeError(f"result {number} of the callback has the {what} {given}, not {declared}")
        return array


def _call(number: Any, *operands: Any) -> Any:
    if (callback := _functions.get(int(number))) is None:
        raise HlowError("this program calls a Python function of another process, or one that is gone")
    return callback(operands)


user_calls.register_custom_call(_TARGET, _call)


def numbers_in(program: str) -> list[int]:
    return list(map(int, _MENTION.findall(program)))


def numbered(numbers: Sequence[int]) -> list[object]:
    return list(map(_functions.get, numbers))


def emit(
    function: Callable[..., Any],
    token: Any,
    operands: Sequence[Any],
    results: Sequence[Any],
    has_side_effect: bool,
) -> tuple[Sequence[Any], Any, object]:
    """Adds a call to the module that JAX is lowering. Gives its results, its token and what to keep alive."""
    tokens, number = [] if token is None else [token], next(_numbers)
    callback = _functions[number] = _Callback(function, results, bool(tokens))
    types = [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in results]
    call = stablehlo.CustomCallOp(
        [x.type for x in tokens] + types,
        [mlir.ir_constant(np.uint32(number)), *tokens, *operands],
        call_target_name=ir.StringAttr.get(_TARGET),
        has_side_effect=ir.BoolAttr.get(has_side_effect),
        backend_config=ir.StringAttr.get(f"{_TARGET} {number}"),
    )
    values = list(call.results)
    return values[len(tokens) :], values[0] if tokens else None, callback
