"""The custom calls that users register, in the form that each target needs."""

from __future__ import annotations

import ctypes
import functools
import inspect
from _ctypes import CFuncPtr
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hlow.codegen.call_site import CallSite
from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.custom_calls import BUILT_IN_TARGETS, aliased_results
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, Shape, leaves
from hlow.reference.values import Array, Value, flatten, nested
from hlow.runtime import callbacks

_Addresses = ctypes.POINTER(ctypes.c_void_p)
_Signature = ctypes.CFUNCTYPE(ctypes.c_int, _Addresses, _Addresses)


class _PythonFunction:
    """Passes a call's attributes as keywords."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._keywords = functools.lru_cache(maxsize=1024)(self._keywords_at)

    def call(self, site: CallSite, arrays: list[Array]) -> list[Array]:
        """From the operands' arrays, which become read-only, to the result's."""
        pending = map(_read_only, arrays)
        operands = [nested(pending, shape) for shape in site.operands]
        try:
            result = self._function(*operands, **self._keywords(site))
        except Exception as error:
            raise HlowError(f"{_describe(site)} raised {type(error).__name__}: {error}") from error
        return _checked(site, result, site.result)

    def enter(self, operand_list: int, result_list: int) -> None:
        """Compiled code calls this."""
        operands, results = ctypes.cast(operand_list, _Addresses), ctypes.cast(result_list, _Addresses)
        site = _site_at(operands[-1])
        shapes = [leaf for shape in site.operands for leaf in leaves(shape)]
        # The function gets copies, since it may keep them after the program has reused the memory.
        arrays = [_array_at(operands[n], shape).copy() for n, shape in enumerate(shapes)]
        for n, (shape, value) in enumerate(zip(leaves(site.result), self.call(site, arrays))):
            _array_at(results[n], shape)[...] = value

    def _keywords_at(self, site: CallSite) -> dict[str, Any]:
        """A function that takes nothing but its operands has no use for any, so it gets none."""
        attributes = site.attributes()
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except ValueError:  # A built-in function may not say.
            return attributes if site.is_typed else {}
        others = [
            each
            for position, each in enumerate(parameters)
            if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
            or (each.kind is each.POSITIONAL_OR_KEYWORD and position >= len(site.operands))
        ]
        if not site.is_typed:
            others = [each for each in others if each.name in attributes or each.kind is each.VAR_KEYWORD]
        return attributes if others else {}


_Entry = _PythonFunction | CFuncPtr
_CURRENT: dict[str, _Entry] = {}
# A program that is already loaded still calls the function that its target had then.
_EVER_REGISTERED: list[object] = []


def register_custom_call(name: str, function: Callable[..., Any] | int) -> None:
    """Makes `function` the target `name` of custom calls, in the programs that are compiled from now on.

    A Python function takes one read-only NumPy array for each operand, and the call's attributes as keywords.
    It returns an array, or a tuple of them, of the call's own shape and type. A ctypes function or an integer
    address is called as `int f(const void *const *operands, void *const *results)` on row-major arrays, with
    the attributes after the operands. An exception or a nonzero status stops the program with an `HlowError`.
    """
    if not isinstance(name, str) or not name:
        raise HlowError(f"the name of a custom call must be a non-empty string, not {name!r}")
    if name in BUILT_IN_TARGETS:
        raise HlowError(f"the custom call {name!r} is built in and cannot be replaced")
    if isinstance(function, int | CFuncPtr) and not isinstance(function, bool):
        address = function if isinstance(function, int) else pointer_value(function)
        if not 0 < address < 1 << 8 * ctypes.sizeof(ctypes.c_void_p):
            raise HlowError(f"the custom call {name!r} cannot have the address {address}")
        _CURRENT[name] = _Signature(address)
    elif callable(function):
        _CURRENT[name] = _PythonFunction(function)
    else:
        raise HlowError(f"the custom call {name!r} needs a function or an address, not {function!r}")
    _EVER_REGISTERED.append(function)


def registered_targets() -> frozenset[str]:
    return frozenset(_CURRENT)


def pointer_value(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# For compiled code


def address_of(target: str) -> int:
    if target not in _CURRENT:
        raise HlowError(f"the custom call {target!r} is unknown: see hlow.register_custom_call")
    entry = _CURRENT[target]
    return callbacks.address_of(entry.enter) if isinstance(entry, _PythonFunction) else pointer_value(entry)


def report_failure(site: int, status: int) -> None:
    """Compiled code calls this for a C function's nonzero status, which is the low half of its word."""
    raise _status_error(_site_at(site), ctypes.c_int(status).value)


_decode_site = functools.lru_cache(maxsize=1024)(CallSite.decode)


def _site_at(address: int) -> CallSite:
    return _decode_site(ctypes.string_at(address))


def _array_at(address: int | None, shape: ArrayShape) -> Array:
    memory = (ctypes.c_char * shape.nbytes).from_address(address or 0)
    return np.ndarray(shape.dims, shape.dtype.numpy, memoryview(memory) if shape.nbytes else None)


# For the reference evaluator


def python_functions() -> Mapping[str, Callable[..., Value]]:
    """Every registered target, as a function from the node and its operands to the result."""
    return {name: functools.partial(_evaluate, entry) for name, entry in _CURRENT.items()}


def _evaluate(entry: _Entry, node: Node, *operands: Value) -> Value:
    site = CallSite.of(node)
    arrays = [np.array(array, order="C") for array in flatten(operands)]
    if isinstance(entry, _PythonFunction):
        results = [np.array(result) for result in entry.call(site, arrays)]
    else:
        results = [np.zeros(shape.dims, shape.dtype.numpy) for shape in leaves(site.result)]
        for result, operand in aliased_results(node).items():
            results[result] = arrays[operand]
        attributes = [np.frombuffer(data, np.uint8).copy() for data in site.attributes_for_c()]
        if status := entry(_addresses(arrays + attributes), _addresses(results)):
            raise _status_error(site, status)
    return nested(map(_read_only, results), site.result)


def _addresses(arrays: list[Array]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


# For both


def _describe(site: CallSite) -> str:
    return f"the custom call {site.target!r}" + (f" at {site.instruction}" if site.instruction else "")


def _status_error(site: CallSite, status: int) -> HlowError:
    return HlowError(f"{_describe(site)} failed with status {status}")


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def _checked(site: CallSite, value: Any, shape: Shape) -> list[Array]:
    """The arrays of a result. None stands for any part that holds no data."""
    if value is None and all(leaf.dtype is dtypes.TOKEN for leaf in leaves(shape)):
        return [np.zeros((), bool) for _ in leaves(shape)]
    if isinstance(shape, ArrayShape):
        if isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value):
            if (value.dtype, value.shape) == (shape.dtype.numpy, shape.dims):
                return [np.asarray(value)]
            raise HlowError(f"{_describe(site)} returned {value.dtype}{list(value.shape)} for {shape}")
    elif isinstance(value, tuple | list):
        if len(value) == len(shape.elements):
            return [array for part in zip(value, shape.elements) for array in _checked(site, *part)]
        raise HlowError(f"{_describe(site)} returned {len(value)} values for {shape}")
    raise HlowError(f"{_describe(site)} returned a {type(value).__name__} for {shape}")
