"""What the plug-in changes in JAX itself once it is asked for, where PJRT has no way to say it."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from hlow.frameworks.jax.internals import PLATFORM, array_type, is_our_client, private


@private()
def start_platform(api: Any, renumber: Callable[..., Any]) -> Any:
    """Gives JAX's client for a PJRT_Api, and has JAX lower programs for it as it does for the CPU."""
    from jax._src import xla_bridge
    from jax._src.lib import xla_client

    if not xla_client.pjrt_plugin_loaded(PLATFORM):
        _lower_as_for_cpu()
        _redirect_callbacks(renumber)
        _export_through_numpy()
        xla_client.load_pjrt_plugin_with_c_api(PLATFORM, api)
        xla_client.initialize_pjrt_plugin(PLATFORM)
    # Given the coordinator's client, jaxlib would watch the job on a thread, which complains at every exit.
    client = xla_client.make_c_api_client(PLATFORM, {}, None)
    # Callbacks and many libraries ask for the CPU by name. If the user lists it too, XLA's replaces this.
    xla_bridge._backends.setdefault("cpu", client)
    return client


def _lower_as_for_cpu() -> None:
    from jax._src.interpreters import mlir

    rules: Any = mlir._platform_specific_lowerings
    rules[PLATFORM] = ChainMap(rules[PLATFORM], rules["cpu"])  # Modules that load later add rules too.
    mlir._platforms_with_donation.append(PLATFORM)


class _SeenAsCpu:
    """A module's context. A copy with another platform would refuse to give its client."""

    platforms = ("cpu",)

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _redirect_callbacks(renumber: Callable[..., Any]) -> None:
    """JAX's own rules make the calls. Only in programs for hlow, a function's index becomes its number."""
    from jax._src import buffer_callback, callback, ffi
    from jax.interpreters import mlir

    build_rule = ffi.build_ffi_lowering_function

    @functools.wraps(build_rule)
    def build_numbering_rule(call_target_name: str, **options: Any) -> Any:
        rule = build_rule(call_target_name, **options)

        def numbering(ctx: Any, /, *operands: Any, **attributes: Any) -> Any:
            if is_our_client(ctx.module_context.backend):
                attributes = renumber(call_target_name, attributes, ctx.module_context.host_callbacks)
            return rule(ctx, *operands, **attributes)

        return numbering

    def as_for_cpu(rule: Callable[..., Any]) -> Callable[..., Any]:
        """These rules refuse a platform that they do not know."""

        @functools.wraps(rule)
        def lower(ctx: Any, *operands: Any, **options: Any) -> Any:
            if tuple(ctx.module_context.platforms) == (PLATFORM,):
                ctx = ctx.replace(module_context=_SeenAsCpu(ctx.module_context))
            return rule(ctx, *operands, **options)

        return lower

    vars(ffi)["build_ffi_lowering_function"] = build_numbering_rule
    emit = as_for_cpu(callback.emit_python_callback)
    for module in (callback, mlir):
        vars(module)["emit_python_callback"] = emit
    buffer_rule = as_for_cpu(buffer_callback._buffer_callback_lowering)
    mlir.register_lowering(buffer_callback.buffer_callback_p, buffer_rule)


def _export_through_numpy() -> None:
    """jaxlib knows no DLPack device for "hlow", and its own tensors cannot outlive a plug-in's array."""
    import numpy as np

    from hlow.backends.gpu import dlpack

    def redirect(name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(array_type(), name)

        @functools.wraps(original)
        def method(array: Any, **options: Any) -> Any:
            device, *others = array.sharding.device_set
            if is_our_client(device.client) and not others:
                return replacement(np.asarray(array), **options)
            return original(array, **options)

        setattr(array_type(), name, method)

    redirect("__dlpack__", dlpack.export_numpy)
    redirect("__dlpack_device__", np.ndarray.__dlpack_device__)


@private()
def join_tools(api: Any, costs_of: Callable[[str], dict[str, float]]) -> None:
    """Connects the profiler, `Lowered.cost_analysis`, which PJRT has no slot for, and JAX's disk cache."""
    from jax._src import compilation_cache, compiler
    from jax._src.interpreters import pxla
    from jax._src.lib import _profiler

    _profiler.register_plugin_profiler(api)
    analyse, is_used = pxla.MeshComputation.cost_analysis, compilation_cache.is_cache_used
    look_up, open_cache = compiler.compile_or_get_cached, compilation_cache._get_cache
    is_enabled = compilation_cache.is_persistent_cache_enabled
    place = look_up.__code__.co_varnames.index("host_callbacks")

    @functools.wraps(analyse)
    def cost_analysis(lowered: Any) -> dict[str, float]:
        is_ours = is_our_client(lowered.compile_args["backend"])
        return costs_of(str(lowered.stablehlo())) if is_ours else analyse(lowered)

    @functools.wraps(is_used)
    def is_cache_used(backend: Any) -> bool:
        """JAX goes by the platform's name, and would work out a key for each compile even with no cache."""
        if backend.platform == PLATFORM:
            return is_enabled() and open_cache(backend) is not None
        return is_used(backend) and (not is_our_client(backend) or open_cache(backend) is not None)

    @functools.wraps(look_up)
    def compile_or_get_cached(*arguments: Any, **named: Any) -> Any:
        _lookups[key := object()] = arguments[place] if place < len(arguments) else named["host_callbacks"]
        try:
            return look_up(*arguments, **named)
        finally:
            del _lookups[key]

    pxla.MeshComputation.cost_analysis = cost_analysis  # type: ignore[assignment, method-assign]
    vars(compilation_cache)["is_cache_used"] = is_cache_used
    vars(compiler)["compile_or_get_cached"] = compile_or_get_cached


_lookups: dict[object, Any] = {}


def callbacks_looked_up() -> list[Any]:
    """Those of the programs that JAX is compiling or finding in its cache now. PJRT passes none on."""
    return [function for functions in list(_lookups.values()) for function in functions]
