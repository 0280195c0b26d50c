"""Runs the custom calls that JAX makes of `pure_callback`, `io_callback`, `debug.*` and `buffer_callback`.

JAX names a function by its place in the executable's list, which reaches a plug-in only on the platforms that
jaxlib knows. So each function gets a number in this process, and the call has that in place of its index.
A cached program holds only numbers, and calls whichever functions have them here.
"""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from hlow.backends.gpu import dlpack
from hlow.codegen.call_site import CallSite
from hlow.errors import HlowError
from hlow.frameworks.jax import internals
from hlow.hlo.shapes import ArrayShape
from hlow.reference.values import Array
from hlow.runtime import user_calls
from hlow.runtime.binding import Binding

_NUMBER = "hlow_callback"
_MENTION = re.compile(rf"{_NUMBER} = (\d+)")

_numbers = itertools.count()
# JAX's lowered program keeps each alive, and then its executable does.
_functions: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()
_is_for_jax = ContextVar("the plug-in is loading a program", default=False)


@contextmanager
def allowed() -> Iterator[None]:
    """Only the plug-in knows whose numbers a program has. A .hlow file's would name other functions."""
    token = _is_for_jax.set(True)
    try:
        yield
    finally:
        _is_for_jax.reset(token)


def renumbered(target: str, attributes: dict[str, Any], listed: list[Callable[..., Any]]) -> dict[str, Any]:
    """The attributes to give a custom call that JAX is lowering."""
    if target not in _TARGETS:
        return attributes
    _functions[number := next(_numbers)] = listed[attributes["index"]]
    return {_NUMBER: number}


def numbers_in(program: str) -> list[int]:
    return list(map(int, _MENTION.findall(program)))


def numbered(numbers: list[int]) -> list[object]:
    return list(map(_functions.get, numbers))


@functools.lru_cache(maxsize=1024)
def _number_at(site: CallSite) -> int:
    if not isinstance(number := site.attributes().get(_NUMBER), int):
        raise HlowError(f"{site.describe()} is a Python callback that JAX lowered for XLA, and not for hlow")
    return number


class _Callback(user_calls.PythonTarget):
    def address(self) -> int:
        if not _is_for_jax.get():
            raise HlowError(internals.CALLBACKS_NEED_THE_PLUGIN)
        return super().address()

    def bind(self, site: CallSite, threads: int) -> Binding:
        _number_at(site)
        return super().bind(site, threads)

    def function_at(self, site: CallSite) -> Callable[..., Any]:
        if (function := _functions.get(_number_at(site))) is None:
            raise HlowError("this program calls a Python function of another process, or one that is gone")
        return function


class _ValueCallback(_Callback):
    """JAX's function checks its results, and gives them as a tuple."""

    def fill(self, site: CallSite, operands: list[Array], results: list[Array]) -> None:
        function = self.function_at(site)

        def call(*arrays: Array) -> Any:
            values = [np.asarray(value) for value in function(*arrays)]
            return values[0] if isinstance(site.result, ArrayShape) else values

        user_calls.fill_by_value(site, call, operands, results)


class _Buffer:
    """Stands for `buffer_callback.Buffer`. As with XLA, its memory is the program's, for this call only."""

    def __init__(self, array: Array, writeable: bool) -> None:
        array.flags.writeable = self.writeable = writeable
        self._array, self.shape, self.ndim, self.dtype = array, array.shape, array.ndim, array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export_numpy(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class _ExecutionContext:
    @property
    def stage(self) -> Any:
        from jax.experimental.buffer_callback import ExecutionStage

        return ExecutionStage.EXECUTE

    @property
    def stream(self) -> int:
        raise jax.errors.JaxRuntimeError("XLA FFI GPU context is not available: the buffers are on the host")


class _BufferCallback(_Callback):
    def fill(self, site: CallSite, operands: list[Array], results: list[Array]) -> None:
        for result, operand in site.aliases:
            operands[operand] = results[result].view()
        buffers = [_Buffer(x, writeable=False) for x in operands] + [
            _Buffer(x, writeable=True) for x in results
        ]
        user_calls.called(site, self.function_at(site), _ExecutionContext(), *buffers)


_TARGETS = {
    "xla_ffi_python_cpu_callback": _ValueCallback(),
    "xla_ffi_partitioned_python_cpu_callback": _ValueCallback(),
    "xla_buffer_python_cpu_callback": _BufferCallback(),
}
for _name, _target in _TARGETS.items():
    user_calls.register_target(_name, _target)
