"""A JAX function compiled for one signature."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.gpu import arrays as gpu_arrays
from hlow.compiler import pipeline
from hlow.errors import HlowError
from hlow.frameworks import jax_internals

jax = jax_internals.checked_jax()
JaxArray, trace_settings = jax_internals.array_type(), jax_internals.trace_settings()

__all__ = ["TRACING", "JaxArray", "LeafType", "Program", "jax", "trace_settings"]

TRACING = ContextVar("hlow is tracing a function", default=False)

# Results of donating calls, by id. Only these are overwritten when donated: as under jax.jit,
# a caller's own NumPy array is never changed, and a jax Array's memory may be shared.
_reusable: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _refuse_tracers(values: Sequence[Any]) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise HlowError(
            "a function under hlow.jit cannot be traced by jax.grad, jax.vmap or jax.jit; "
            "put hlow.jit outermost, as in hlow.jit(jax.grad(f))"
        )


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


class LeafType(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool

    @staticmethod
    def of(value: Any) -> LeafType:
        _refuse_tracers([value])
        if isinstance(value, gpu_arrays.DeviceArray):
            return LeafType(value.shape, jax.dtypes.canonicalize_dtype(value.dtype), False)
        try:
            aval = jax.typeof(value)
            if isinstance(value, jax.ShapeDtypeStruct) or not isinstance(aval, jax.core.ShapedArray):
                raise HlowError(f"hlow.jit takes arrays, and a {type(value).__name__} is not one")
            dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise HlowError(
                f"hlow.jit cannot take this {type(value).__name__} as an array; if it is not one, "
                f"list its parameter in static_argnums or static_argnames. JAX says: {error}"
            ) from None
        return LeafType(aval.shape, dtype, aval.weak_type)


def _to_stored(dtype: Any) -> Callable[[Any], Any] | None:
    """How to get the array that StableHLO uses for a value that NumPy cannot convert."""
    if dtype == jax.dtypes.float0:
        return lambda value: np.zeros(value.shape, bool)
    return jax.ensure_compile_time_eval()(jax.random.key_data) if _is_key(dtype) else None


def _from_stored(dtype: Any) -> Callable[[Any], Any] | None:
    if dtype == jax.dtypes.float0:
        return lambda array: np.zeros(array.shape, dtype)
    if _is_key(dtype):
        return functools.partial(jax.random.wrap_key_data, impl=jax_internals.key_implementation(dtype))
    return None


class Program:
    """Takes the leaves of the arguments, and gives a pytree of results."""

    def __init__(
        self, function: Callable[..., Any], types: Sequence[LeafType], donated: Sequence[int], **options: Any
    ) -> None:
        specs = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types]
        token = TRACING.set(True)
        try:
            traced = jax.jit(function, keep_unused=True).trace(*specs)
        finally:
            TRACING.reset(token)
        _refuse_tracers(jax_internals.closed_over(traced))
        lowered = traced.lower(lowering_platforms=("cpu",))
        if traced.jaxpr.effects or jax_internals.calls_python(lowered):
            raise HlowError(
                f"hlow.jit cannot compile {function.__name__}: it has side effects or callbacks, "
                "such as jax.debug.print or pure_callback; use jax.jit with JAX_PLATFORMS=hlow"
            )
        self._donated = donated
        self._executable = pipeline.compile(lowered, donate=donated, **options)

        results, self._result_tree = jax.tree.flatten(traced.out_info)
        self._unwrappers = {n: f for n, leaf in enumerate(types) if (f := _to_stored(leaf.dtype))}
        self._wrappers = {n: f for n, leaf in enumerate(results) if (f := _from_stored(leaf.dtype))}
        self._dtypes = [None if n in self._unwrappers else leaf.dtype for n, leaf in enumerate(types)]

    def __call__(self, leaves: list[Any]) -> Any:
        for n, unwrap in self._unwrappers.items():
            leaves[n] = unwrap(leaves[n])
        try:
            arrays: list[Any] = [
                x if type(x) is gpu_arrays.DeviceArray and x.dtype == dtype else np.asarray(x, dtype)
                for x, dtype in zip(leaves, self._dtypes)
            ]
        except (OverflowError, RuntimeError) as error:  # a huge Python int; a deleted jax Array
            raise HlowError(f"hlow.jit cannot read an argument: {error}") from None
        for n in self._donated:
            if _reusable.pop(id(arrays[n]), None) is not None:
                continue
            if type(arrays[n]) is gpu_arrays.DeviceArray:
                arrays[n] = arrays[n].copy()
            else:
                arrays[n] = arrays[n].view()
                arrays[n].flags.writeable = False  # The executable will then work on a copy.

        results = self._executable(*arrays)
        results = list(results) if type(results) is tuple else [results]
        for n, wrap in self._wrappers.items():
            results[n] = wrap(results[n])
        if self._donated:
            _reusable.update({id(x): x for x in results if type(x) in (np.ndarray, gpu_arrays.DeviceArray)})
        return jax.tree_util.tree_unflatten(self._result_tree, results)
