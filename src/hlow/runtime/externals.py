"""Finds the functions that kernels call by address. Each stays valid for as long as the program's links."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import threading
from pathlib import Path
from types import ModuleType

from hlow.codegen import communicator
from hlow.codegen.call_site import CallSite
from hlow.codegen.kernels import External
from hlow.errors import HlowError
from hlow.runtime import callbacks, communicators, user_calls

_LOCK = threading.Lock()

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object) -> int:
    """It raises a ValueError for any other object."""
    address: int = _capsule_pointer(capsule, _capsule_name(capsule))
    return address


def resolve(external: External, links: user_calls.Links) -> int:
    match external.provider:
        case "lapack":
            return _lapack_routine(external.name)
        case "lapack-threads":
            return _thread_count_function(external.name)
        case communicator.PROVIDER:
            return communicators.COMMUNICATOR.key
        case "user":
            return links.target(external.name).address()
        case "user-site":
            return links.binding(CallSite.decode(external.name)).record
        case "user-failure":
            return callbacks.address_of(user_calls.report_failure)
    raise HlowError(f"nothing provides the external function {external.provider}:{external.name}")


@functools.cache
def _lapack_routine(name: str) -> int:
    for library in ("cython_lapack", "cython_blas"):
        if (capsule := _scipy_library(library).__pyx_capi__.get(name)) is not None:
            signature = _capsule_name(capsule)
            if not re.search(rb"[( ]int \*", signature):
                raise HlowError(f"hlow needs a SciPy whose LAPACK takes 32-bit sizes; its {name} does not")
            return _capsule_pointer(capsule, signature)
    raise HlowError(f"this SciPy has no LAPACK or BLAS routine {name}")


@functools.cache
def _thread_count_function(verb: str) -> int:
    """OpenBLAS's int get(void) or void set(int). Other libraries manage their threads alone."""
    library = ctypes.CDLL(_scipy_library("cython_lapack").__file__)
    for prefix in ("scipy_openblas", "openblas"):
        if function := getattr(library, f"{prefix}_{verb}_num_threads", None):
            return user_calls.pointer_value(function)
    # Any native function that returns one will do for both, since a count of one is never set.
    return user_calls.pointer_value(ctypes.pythonapi.Py_IsInitialized)


@functools.cache
def _scipy_library(name: str) -> ModuleType:
    with _LOCK:
        try:
            return _load_alone(f"scipy.linalg.{name}") or importlib.import_module(f"scipy.linalg.{name}")
        except ImportError as error:
            raise HlowError(f"this program calls LAPACK, which needs SciPy: {error}") from error


def _load_alone(name: str) -> ModuleType | None:
    """Loads an extension of scipy.linalg without that package, which takes ten times as long to import."""
    import scipy

    spec = importlib.machinery.PathFinder.find_spec(name, [str(Path(scipy.__path__[0], "linalg"))])
    if "scipy.linalg" in sys.modules or spec is None or spec.loader is None:
        return None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError:
        return None
    finally:
        # The extension lists itself here, which would keep a later import from binding it to its package.
        if "scipy.linalg" not in sys.modules:
            sys.modules.pop(name, None)
    return module
