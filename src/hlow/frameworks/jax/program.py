"""A JAX function compiled for one signature."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.cpu.loader import LoadedImage
from hlow.backends.gpu import arrays as gpu_arrays
from hlow.compiler import arguments, entry
from hlow.compiler.executable import program_of
from hlow.errors import HlowError
from hlow.frameworks.jax import donation, internals, interrupts
from hlow.frameworks.jax.views import FEWEST_ARRAYS, SteadyViews

jax = internals.checked_jax()
JaxArray: Any = internals.array_type()
flatten, trace_settings = internals.tree_flattener(), internals.trace_settings()
_debug_nans, _debug_infs = jax.debug_nans, jax.debug_infs
internals.join_caches()

__all__ = ["TRACING", "JaxArray", "LeafType", "CompiledFunction", "Route", "flatten", "jax", "trace_settings"]

TRACING = ContextVar("hlow is tracing a function", default=False)


def _refuse_tracers(values: Sequence[Any]) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise HlowError(
            "a function under hlow.jit cannot be traced by jax.grad, jax.vmap or jax.jit; "
            "put hlow.jit outermost, as in hlow.jit(jax.grad(f))"
        )


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


class LeafType(NamedTuple):
    shape: tuple[Any, ...]  # ints, but for the axes that vary
    dtype: Any
    weak_type: bool

    @staticmethod
    def of(value: Any) -> LeafType:
        _refuse_tracers([value])
        donation.refuse_deleted(value)
        if arguments.is_masked(value):
            raise HlowError(f"hlow.jit cannot take this argument: {arguments.MASKED_MESSAGE}")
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
        return functools.partial(jax.random.wrap_key_data, impl=internals.key_implementation(dtype))
    return None


def _tree_maker(tree: Any, dtypes: Sequence[Any]) -> Callable[[Iterable[Any]], Any]:
    """How to get the function's result from the executable's."""
    wrappers = {n: f for n, dtype in enumerate(dtypes) if (f := _from_stored(dtype))}
    if not wrappers:
        return tree.unflatten
    return lambda arrays: tree.unflatten(
        [wrappers[n](x) if n in wrappers else x for n, x in enumerate(arrays)]
    )


def _as_jax_array(leaf: Any) -> Any:
    return jax.device_put(np.asarray(leaf) if type(leaf) is gpu_arrays.DeviceArray else leaf)


def _forbidden_value(results: Sequence[Any]) -> str | None:
    """The kind of value that JAX is set to look for, if a result holds one."""
    arrays = [np.asarray(x) for x in results if jax.dtypes.issubdtype(x.dtype, np.inexact)]
    for kind, setting, test in ("nan", _debug_nans, np.isnan), ("inf", _debug_infs, np.isinf):
        if setting.value and any(test(array).any() for array in arrays):
            return kind
    return None


class NeedsFixedShapes(Exception):
    """JAX cannot make one program for all sizes. Its error is the cause of this one."""


class _UnreadableArgument(HlowError):
    def __str__(self) -> str:
        return f"hlow.jit cannot read an argument: {super().__str__()}"


def _lowered(function: Callable[..., Any], specs: Sequence[Any]) -> tuple[Any, Any]:
    traced = jax.jit(function, keep_unused=True).trace(*specs)
    _refuse_tracers(internals.closed_over(traced))
    lowered = traced.lower(lowering_platforms=("cpu",))
    if internals.has_effects_but_of_ffi(traced) or internals.calls_python(lowered):
        raise HlowError(
            f"hlow.jit cannot compile {function.__name__}: it has side effects or callbacks, "
            "such as jax.debug.print or pure_callback; use jax.jit with JAX_PLATFORMS=hlow"
        )
    return traced, lowered


def _exported(function: Callable[..., Any], specs: Sequence[Any]) -> tuple[Any, Any]:
    """Only an export says how the variables follow from the shapes. It reuses the trace."""
    jitted, any_call = jax.jit(function, keep_unused=True), jax.export.DisabledSafetyCheck.custom_call("ALL")
    try:
        traced = jitted.trace(*specs)
        _refuse_tracers(internals.closed_over(traced))
        if internals.has_effects_but_of_ffi(traced):
            raise HlowError("it has side effects")
        return traced, jax.export.export(jitted, platforms=["cpu"], disabled_checks=[any_call])(*specs)
    except Exception as error:  # Code that needs a number fails in any way at all.
        raise NeedsFixedShapes from error


class Route(NamedTuple):
    """How leaves of given classes and types reach a program. The lists have numbers of leaves."""

    program: CompiledFunction
    unready: list[int]  # those that need converting
    reusable: list[int]  # the donated ones that a call might overwrite
    views: SteadyViews | None


class CompiledFunction:
    """Takes the leaves of the arguments, and gives a pytree of results."""

    def __init__(
        self, function: Callable[..., Any], types: Sequence[LeafType], donated: Sequence[int], **options: Any
    ) -> None:
        specs = [jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types]
        token = TRACING.set(True)
        try:
            is_static = all(isinstance(size, int) for spec in specs for size in spec.shape)
            traced, lowered = (_lowered if is_static else _exported)(function, specs)
        finally:
            TRACING.reset(token)
        self._function = function
        self._program = program_of(entry.compile(lowered, donate=donated, **options))
        self._donated = list(self._program.donated)
        runner = self._program.runner
        self._image = runner if isinstance(runner, LoadedImage) else None

        results, result_tree = jax.tree.flatten(traced.out_info)
        self._unwrappers = {n: f for n, leaf in enumerate(types) if (f := _to_stored(leaf.dtype))}
        self._tree_of = _tree_maker(result_tree, [leaf.dtype for leaf in results])
        self._dtypes = [None if n in self._unwrappers else leaf.dtype for n, leaf in enumerate(types)]
        self._views = functools.cache(SteadyViews)  # The routes of different sizes share them.

    def route(self, leaves: list[Any]) -> Route:
        def is_ready(leaf: Any, dtype: Any) -> bool:
            if dtype is None or type(leaf) not in (np.ndarray, JaxArray):
                return False
            if type(leaf) is JaxArray:  # The buffer protocol knows only the types that NumPy comes with.
                return bool(self._image) and leaf.dtype == dtype and dtype.isbuiltin == 1
            return leaf.dtype == dtype

        copied = {n for n in self._donated if type(leaves[n]) is JaxArray}  # as NumPy arrays
        unready = [
            n for n, pair in enumerate(zip(leaves, self._dtypes)) if n in copied or not is_ready(*pair)
        ]
        viewable = [
            n
            for n, (leaf, dtype) in enumerate(zip(leaves, self._dtypes))
            if type(leaf) is JaxArray and dtype is not None and leaf.dtype == dtype and n not in copied
        ]
        views = self._views(tuple(viewable), tuple(unready)) if len(viewable) >= FEWEST_ARRAYS else None
        return Route(self, unready, [n for n in self._donated if donation.may_be_reused(leaves[n])], views)

    def run(self, leaves: list[Any], route: Route, trees: Sequence[Any]) -> Any:
        if _debug_nans.value or _debug_infs.value:
            return self._run_debugging(leaves)
        if self._donated:
            reused = route.reusable and donation.reused(
                leaves, route.reusable, trees, sys._getframe(1).f_back
            )
            arrays = self._arrays(leaves, route.unready, reused, route.views)
            if reused:
                return interrupts.held_back(self._run_donating, (arrays, [leaves[n] for n in reused]))
            # It overwrites only copies, so an interrupt would lose nothing.
            return self._run_donating((arrays, []))
        if route.unready or route.views:
            leaves = self._arrays(leaves, route.unready, views=route.views)
        return self._tree_of(self._results(leaves))

    def _results(self, arrays: list[Any]) -> Sequence[Any]:
        if self._image is None:
            return self._program.run_unshared(tuple(arrays))
        if (results := self._image.run_unchecked(tuple(arrays), JaxArray)) is not None:
            return results
        try:  # Some jax Array may not lend its memory.
            on_host = tuple(np.asarray(x) if type(x) is JaxArray else x for x in arrays)
        except RuntimeError as error:
            raise _UnreadableArgument(error) from None
        return self._program.run_checked(on_host)

    def _arrays(
        self,
        leaves: list[Any],
        unready: Sequence[int],
        reused: Collection[int] = (),
        views: SteadyViews | None = None,
    ) -> list[Any]:
        """The executable's arguments. Those that are donated but not reused are copies."""
        arrays, unready = views.swapped(leaves) if views else (leaves.copy(), unready)
        for n, unwrap in self._unwrappers.items():
            arrays[n] = unwrap(arrays[n])
        try:
            for n in unready:
                x, dtype = arrays[n], self._dtypes[n]
                if type(x) is not gpu_arrays.DeviceArray or x.dtype != dtype:
                    arrays[n] = np.asarray(x, dtype)
        except (OverflowError, RuntimeError) as error:  # a huge Python int; a deleted jax Array
            raise _UnreadableArgument(error) from None
        for n in self._donated:
            is_in_place = n in reused and arrays[n] is leaves[n]
            arrays[n] = donation.memory_of(arrays[n]) if is_in_place else donation.copy_of(arrays[n])
        return arrays

    def _run_donating(self, call: tuple[list[Any], list[Any]]) -> Any:
        arrays, overwritten = call
        try:
            results = self._results(arrays)
        except _UnreadableArgument:
            overwritten = []  # Nothing has run.
            raise
        finally:
            for array in overwritten:
                donation.delete(array)
        return self._tree_of(map(donation.reusable, results))

    def _run_debugging(self, leaves: list[Any]) -> Any:
        """As `jax.jit` does, runs the function again one operation at a time, to name the culprit."""
        results = self._program.run_unshared(tuple(self._arrays(leaves, range(len(leaves)))))
        if (kind := _forbidden_value(results)) is None:
            return self._tree_of(results)
        self._function(*map(_as_jax_array, leaves))
        raise FloatingPointError(
            f"invalid value ({kind}) encountered in hlow.jit({self._function.__name__}), "
            "though no one operation makes it when JAX runs them in turn"
        )
