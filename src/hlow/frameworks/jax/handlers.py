"""Finds the handlers that have been registered with `jax.ffi` for the CPU."""

from __future__ import annotations

import ctypes
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from hlow.errors import HlowError
from hlow.frameworks.jax import internals
from hlow.runtime.externals import capsule_address
from hlow.runtime.ffi.abi import Stage
from hlow.runtime.ffi.handlers import Handler

_dladdr = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(("dladdr", ctypes.CDLL(None)))


@functools.cache
def _is_jaxlibs(address: int) -> bool:
    import jaxlib

    information = (ctypes.c_char_p * 4)()  # A Dl_info starts with the library's path.
    if not _dladdr(address, information) or not information[0]:
        return False
    path = Path(information[0].decode(errors="surrogateescape")).absolute()
    return any(path.is_relative_to(Path(folder).absolute()) for folder in jaxlib.__path__)


def _address(name: str, capsule: Any) -> int:
    try:
        return 0 if capsule is None else capsule_address(capsule)
    except ValueError:
        raise HlowError(f"{name!r} was registered with a {type(capsule).__name__}, not a PyCapsule") from None


def _handler(name: str, functions: dict[int, Any]) -> Handler:
    typed = functions.get(1)
    bundle = typed if isinstance(typed, dict) else {"execute": typed}
    stages = tuple(_address(name, bundle.get(stage.name.lower())) for stage in Stage)
    untyped = _address(name, functions.get(0))
    if any(map(_is_jaxlibs, filter(None, (*stages, untyped)))):
        if name.endswith("python_cpu_callback"):
            raise HlowError(internals.CALLBACKS_NEED_THE_PLUGIN)
        raise HlowError(f"{name!r} is a routine of jaxlib, which hlow never calls, and hlow has none like it")
    types = {
        _address(type_name, each["type_id"]): _address(type_name, each.get("type_info"))
        for type_name, each in internals.ffi_types().items()
    }
    return Handler(stages, untyped, types)


def names() -> list[str]:
    with suppress(HlowError):  # A jax that does not fit must not trouble programs that do not use it.
        return list(internals.ffi_targets())
    return []


def find(name: str) -> Handler | None:
    """It raises an `HlowError` for one that is registered and cannot be called."""
    functions = internals.ffi_targets().get(name)
    return _handler(name, functions) if functions else None
