"""JAX's private API, for `hlow.jit` and the plug-in. Every JAX process loads this, so it imports late."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hlow.errors import HlowError

PLATFORM = "hlow"
OLDEST, NEWEST_TESTED = (0, 10, 2), (0, 12, 2)
CALLBACKS_NEED_THE_PLUGIN = (
    "this program has a Python callback, so run it with jax.jit and JAX_PLATFORMS=hlow"
)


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
def private() -> Iterator[None]:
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

# As in jaxlib's queue of them: the name, the function and the API version.
_ffi_calls: list[tuple[Any, ...]] = []
_ffi_types: list[tuple[str, Any]] = []


def watch_ffi() -> None:
    """jaxlib queues registrations until XLA's client starts. XLA cannot list all of them after that."""
    with suppress(ImportError, AttributeError):
        from jaxlib import _jax

        for name, note in ("register_custom_call_target", _note_call), ("register_custom_type", _note_type):
            setattr(_jax, name, functools.partial(_register_and_note, getattr(_jax, name), note))


def _register_and_note(register: Any, note: Any, /, *arguments: Any, **named: Any) -> Any:
    """XLA's programs come this way too, so a signature that hlow does not know must not fail."""
    result = register(*arguments, **named)
    with suppress(TypeError, AttributeError):
        note(*arguments, **named)
    return result


def _note_call(fn_name: Any, fn: Any, platform: str, api_version: int = 0, *_: Any, **__: Any) -> None:
    if platform.lower() in ("cpu", "host"):
        _ffi_calls.append((fn_name, fn, api_version))


def _note_type(type_name: str, type_id: Any, *_: Any, **__: Any) -> None:
    _ffi_types.append((type_name, type_id))


@private()
def ffi_targets() -> dict[str, dict[int, Any]]:
    """For the CPU: by name and then by API version, a capsule or a dictionary of them."""
    from jaxlib import xla_client

    listed = xla_client.custom_call_targets("Host")  # Only this has those that C++ registers by itself.
    found = {name: {int(isinstance(function, dict)): function} for name, function in listed.items()}
    for name, function, api_version, *_ in (*_ffi_calls, *xla_client._custom_callback.get("Host", ())):
        found.setdefault(name.decode() if isinstance(name, bytes) else name, {})[api_version] = function
    return found


@private()
def ffi_types() -> dict[str, Any]:
    from jaxlib import xla_client

    return dict([*_ffi_types, *xla_client._custom_type_id.get("Host", ())])


# For hlow.jit


@private()
def array_type() -> type:
    from jax._src.array import ArrayImpl

    return ArrayImpl


@private()
def trace_settings() -> Callable[[], Any]:
    """A function that gives all the settings that can change a trace."""
    from jax._src.config import trace_context

    return trace_context


@private()
def tree_flattener() -> Callable[[Any], tuple[list[Any], Any]]:
    """`jax.tree.flatten`, without the Python functions around it."""
    from jax._src.tree_util import default_registry

    return default_registry.flatten


@private()
def closed_over(traced: Any) -> list[Any]:
    return [*traced.jaxpr.consts, *traced._consts]


@private()
def has_effects_but_of_ffi(traced: Any) -> bool:
    from jax._src.ffi import FfiEffect

    return any(not isinstance(effect, FfiEffect) for effect in traced.jaxpr.effects)


@private()
def calls_python(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args.get("host_callbacks"))


@private()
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


@private()
def distributed_state() -> Any:
    from jax._src.distributed import global_state

    return global_state


@private()
def cpu_device_count() -> int:
    """From JAX's option, or else from XLA's flag, as XLA itself reads it."""
    from jax._src.lib import xla_client
    from jax._src.xla_bridge import num_cpu_devices

    if num_cpu_devices.value >= 0:
        return num_cpu_devices.value
    flags = xla_client.CompileOptions().executable_build_options.debug_options
    return max(flags.xla_force_host_platform_device_count, 1)


@private()
def assignment_in(options: bytes) -> tuple[int, int, bytes | None]:
    """The numbers of replicas and partitions in a CompileOptionsProto, and its DeviceAssignmentProto."""
    from jax._src.lib import xla_client

    parsed = xla_client.CompileOptions.ParseFromString(options)
    assignment = parsed.device_assignment
    return parsed.num_replicas, parsed.num_partitions, assignment and assignment.serialize()


@private()
def serialised_assignment(ids: list[int], replicas: int) -> bytes:
    import numpy as np
    from jax._src.lib import xla_client

    return xla_client.DeviceAssignment.create(np.array(ids, np.int32).reshape(replicas, -1)).serialize()


def is_our_client(client: Any) -> bool:
    """Its platform may be "cpu", like that of XLA's."""
    return client is not None and "hlow for " in client.platform_version


_spare_contexts: list[tuple[Any, int]] = []
_BYTES_PER_CONTEXT = 1 << 22


def bytecode_to_text(code: bytes, with_locations: bool = False) -> str:
    """Only for bytecode that JAX has just made: MLIR may abort on any other."""
    with private():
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
