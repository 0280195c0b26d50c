"""All use of JAX's private API. Every JAX process loads this file, so it imports things late."""

from __future__ import annotations

import functools
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hlow.errors import HlowError

PLATFORM = "hlow"
OLDEST, NEWEST_TESTED = (0, 10, 2), (0, 12, 1)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _misfit(detail: str) -> HlowError:
    import jax

    return HlowError(
        f"hlow does not fit jax {jax.__version__} ({detail}); "
        f"install a version from {_dotted(OLDEST)} to {_dotted(NEWEST_TESTED)}"
    )


def checked_jax() -> Any:
    try:
        import jax
    except ImportError:
        raise HlowError("hlow.jit and jax.export artifacts need JAX: install hlow[jax]") from None
    if jax.__version_info__ < OLDEST:
        raise _misfit("it is too old")
    return jax


@contextmanager
def _private() -> Iterator[None]:
    """A newer jax is welcome for as long as it has what we use."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise _misfit(str(error)) from error


def versions() -> tuple[str, str]:
    import jax
    import jaxlib.version

    return jax.__version__, jaxlib.version.__version__


@functools.lru_cache(maxsize=0)
def _spare_memory() -> None:
    """Stands for hlow's spare memory among JAX's caches, with all the methods that JAX expects of one."""


def _release_spare_memory() -> None:
    # Unless that module has finished loading, nothing is spare.
    if release := getattr(sys.modules.get("hlow.runtime.recycling"), "release_all", None):
        release()


def join_caches() -> None:
    """Has `jax.clear_caches` free spare memory. With a jax that cannot, it still goes when idle."""
    with suppress(ImportError, AttributeError, TypeError):
        from jax._src.util import register_cache

        vars(_spare_memory)["cache_clear"] = _release_spare_memory
        register_cache(_spare_memory, "hlow's spare memory")


# For jax.ffi

_ffi_calls: list[
    tuple[Any, ...]
] = []  # as in jaxlib's queue of them: the name, the function, the API version
_ffi_types: list[tuple[str, Any]] = []


def watch_ffi() -> None:
    """jaxlib queues registrations until XLA's client starts. XLA cannot list all of them after that."""
    with suppress(ImportError, AttributeError):
        from jaxlib import _jax

        register_call, register_type = _jax.register_custom_call_target, _jax.register_custom_type

        def note_call(
            name: Any, fn: Any, platform: str, api_version: int = 0, *rest: Any, **more: Any
        ) -> None:
            register_call(name, fn, platform, api_version, *rest, **more)
            if platform.lower() in ("cpu", "host"):
                _ffi_calls.append((name, fn, api_version))

        def note_type(type_name: str, type_id: Any) -> None:
            register_type(type_name, type_id)
            _ffi_types.append((type_name, type_id))

        vars(_jax).update(register_custom_call_target=note_call, register_custom_type=note_type)


@_private()
def ffi_targets() -> dict[str, dict[int, Any]]:
    """For the CPU: by name and then by API version, a capsule or a dictionary of them."""
    from jaxlib import xla_client

    listed = xla_client.custom_call_targets("Host")  # Only this has those that C++ registers by itself.
    found = {name: {int(isinstance(function, dict)): function} for name, function in listed.items()}
    for name, function, api_version, *_ in (*_ffi_calls, *xla_client._custom_callback.get("Host", ())):
        found.setdefault(name.decode() if isinstance(name, bytes) else name, {})[api_version] = function
    return found


@_private()
def ffi_types() -> dict[str, Any]:
    from jaxlib import xla_client

    return dict([*_ffi_types, *xla_client._custom_type_id.get("Host", ())])


# For hlow.jit


@_private()
def array_type() -> type:
    from jax._src.array import ArrayImpl

    return ArrayImpl


@_private()
def trace_settings() -> Callable[[], Any]:
    """A function that gives all the settings that can change a trace."""
    from jax._src.config import trace_context

    return trace_context


@_private()
def tree_flattener() -> Callable[[Any], tuple[list[Any], Any]]:
    """`jax.tree.flatten`, without the Python functions around it."""
    from jax._src.tree_util import default_registry

    return default_registry.flatten


@_private()
def closed_over(traced: Any) -> list[Any]:
    return [*traced.jaxpr.consts, *traced._consts]


@_private()
def has_effects_but_of_ffi(traced: Any) -> bool:
    from jax._src.ffi import FfiEffect

    return any(not isinstance(effect, FfiEffect) for effect in traced.jaxpr.effects)


@_private()
def calls_python(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args.get("host_callbacks"))


@_private()
def key_implementation(dtype: Any) -> Any:
    return dtype._impl


# For the plug-in


def offer_platform(make_client: Callable[[], Any]) -> None:
    """With no platform named, JAX tries every client and passes quietly over those that refuse."""
    with suppress(ImportError, AttributeError, TypeError):  # A misfit must not trouble those who never ask.
        from jax._src.xla_bridge import register_backend_factory

        register_backend_factory(PLATFORM, make_client, priority=-100, fail_quietly=True)


def platform_is_requested() -> bool:
    import jax

    return PLATFORM in (jax.config.values["jax_platforms"] or "").split(",")


@_private()
def distributed_state() -> Any:
    from jax._src.distributed import global_state

    return global_state


@_private()
def cpu_device_count() -> int:
    """From JAX's option, or else from XLA's flag, as XLA itself reads it."""
    from jax._src.lib import xla_client
    from jax._src.xla_bridge import num_cpu_devices

    if num_cpu_devices.value >= 0:
        return num_cpu_devices.value
    flags = xla_client.CompileOptions().executable_build_options.debug_options
    return max(flags.xla_force_host_platform_device_count, 1)


@_private()
def assignment_in(options: bytes) -> tuple[int, int, bytes | None]:
    """The numbers of replicas and partitions in a CompileOptionsProto, and its DeviceAssignmentProto."""
    from jax._src.lib import xla_client

    parsed = xla_client.CompileOptions.ParseFromString(options)
    assignment = parsed.device_assignment
    return parsed.num_replicas, parsed.num_partitions, assignment and assignment.serialize()


def dump_flags_in(options: bytes) -> dict[str, str]:
    """Those among the `compiler_options` in a CompileOptionsProto."""
    if b"xla_dump" not in options:
        return {}
    with _private():
        from jax._src.lib import xla_client

        given = xla_client.CompileOptions.ParseFromString(options).env_option_overrides
    return {name: str(value) for name, value in given if name.startswith("xla_dump")}


@_private()
def serialised_assignment(ids: list[int], replicas: int) -> bytes:
    import numpy as np
    from jax._src.lib import xla_client

    return xla_client.DeviceAssignment.create(np.array(ids, np.int32).reshape(replicas, -1)).serialize()


def is_our_client(client: Any) -> bool:
    """Its platform may be "cpu", like that of XLA's."""
    return client is not None and "hlow for " in client.platform_version


@_private()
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


@_private()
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


_spare_contexts: list[tuple[Any, int]] = []
_BYTES_PER_CONTEXT = 1 << 22


def bytecode_to_text(code: bytes, with_locations: bool = False) -> str:
    """Only for bytecode that JAX has just made: MLIR may abort on any other."""
    with _private():
        from jax._src.interpreters.mlir import make_ir_context
        from jaxlib._jax import mlir

        decode = mlir.deserialize_portable_artifact
    # A context takes longer to make than a small module to decode, but it keeps every constant that it sees.
    try:
        context, used = _spare_contexts.pop()
    except IndexError:
        context, used = make_ir_context(), 0
    with context:
        module = decode(code, context)
        text = (
            module if isinstance(module, str) else module.operation.get_asm(enable_debug_info=with_locations)
        )
    if used + len(code) < _BYTES_PER_CONTEXT:
        _spare_contexts.append((context, used + len(code)))
    return text
