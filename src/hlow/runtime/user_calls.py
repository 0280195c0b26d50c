"""The custom calls that users register, in the form that each target needs."""

from __future__ import annotations

import ctypes
import functools
import importlib
import inspect
import sys
from _ctypes import CFuncPtr
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from hlow.codegen.call_site import CallHeader, CallSite
from hlow.codegen.stopwatch import RunRecord
from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.custom_calls import BUILT_IN_TARGETS
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, Shape, leaves
from hlow.reference.values import Array, Value, flatten, nested
from hlow.runtime import callbacks, threads
from hlow.runtime.binding import Binding, Target

_Signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


# A framework's module -> the module of hlow that finds the targets registered there, with `find` and `names`.
_FRAMEWORKS = {"jaxlib.xla_client": "hlow.frameworks.jax.handlers"}


class _CFunction:
    def __init__(self, address: int) -> None:
        self._address = address

    def address(self) -> int:
        return self._address

    def bind(self, site: CallSite, threads: int) -> Binding:
        return Binding(site)


class PythonTarget:
    """A function of the call site and the program's own arrays, which fills the results' in place."""

    def fill(self, site: CallSite, operands: list[Array], results: list[Array]) -> None:
        raise NotImplementedError

    def address(self) -> int:
        return callbacks.address_of(self._enter)

    def bind(self, site: CallSite, threads: int) -> Binding:
        return Binding(site)

    def _enter(self, operand_list: int, result_list: int) -> None:
        site = Binding.of(operand_list).site
        self.fill(
            site, _arrays_at(operand_list, site.operand_arrays), _arrays_at(result_list, site.result_arrays)
        )


def called(site: CallSite, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        raise HlowError(f"{site.describe()} raised {type(error).__name__}: {error}") from error


def fill_by_value(
    site: CallSite, function: Callable[..., Any], operands: list[Array], results: list[Array]
) -> None:
    """The function gets copies, since it may keep them after the program has reused the memory."""
    copies = (_read_only(array.copy()) for array in operands)
    returned = called(site, function, *(nested(copies, shape) for shape in site.operands))
    for result, value in zip(results, _checked(site, returned, site.result)):
        result[...] = value


class _PythonFunction(PythonTarget):
    """Passes a call's attributes as keywords."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._keywords = functools.lru_cache(maxsize=1024)(self._keywords_at)

    def fill(self, site: CallSite, operands: list[Array], results: list[Array]) -> None:
        fill_by_value(site, functools.partial(self._function, **self._keywords(site)), operands, results)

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


_CURRENT: dict[str, Target] = {}
# A program that is already loaded still calls the function that its target had then.
_EVER_REGISTERED: list[object] = []
_EVER_LINKED: set[str] = set()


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
        _CURRENT[name] = _CFunction(address)
    elif callable(function):
        _CURRENT[name] = _PythonFunction(function)
    else:
        raise HlowError(f"the custom call {name!r} needs a function or an address, not {function!r}")
    _EVER_REGISTERED.append(function)


def register_target(name: str, target: Target) -> None:
    _CURRENT[name] = target


def _finders() -> list[ModuleType]:
    return [importlib.import_module(own) for theirs, own in _FRAMEWORKS.items() if theirs in sys.modules]


def _find(name: str) -> Target | None:
    return _CURRENT.get(name) or next(filter(None, (each.find(name) for each in _finders())), None)


def _usable_targets() -> dict[str, Target]:
    usable = dict(_CURRENT)
    for name in {name for each in _finders() for name in each.names()} - BUILT_IN_TARGETS:
        with suppress(HlowError):
            if target := _find(name):
                usable[name] = target
    return usable


def registered_targets() -> frozenset[str]:
    return frozenset(_usable_targets())


def is_registered_here(name: str) -> bool:
    """Such a function is promised its caller's thread."""
    return name in _CURRENT


def is_linked_handler(name: str) -> bool:
    """Whether a program that has been loaded calls a framework's target of this name."""
    return name in _EVER_LINKED and name not in _CURRENT


def require(names: Iterable[str]) -> list[Target]:
    found = {name: _find(name) for name in names}
    if unknown := [name for name, target in found.items() if target is None]:
        raise HlowError(
            f"unknown custom calls: {', '.join(map(repr, unknown))}; "
            "see hlow.register_custom_call, or jax.ffi.register_ffi_target for the platform 'cpu'"
        )
    return [target for target in found.values() if target]


def pointer_value(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# For compiled code


class Links:
    """The targets and call sites of one loaded program, which must keep this."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._targets: dict[str, Target] = {}
        self._bindings: dict[CallSite, Binding] = {}

    def target(self, name: str) -> Target:
        if name not in self._targets:
            (self._targets[name],) = require([name])
            _EVER_LINKED.add(name)
        return self._targets[name]

    def binding(self, site: CallSite) -> Binding:
        if site not in self._bindings:
            self._bindings[site] = self.target(site.target).bind(site, self._threads)
        return self._bindings[site]


def report_failure(operand_list: int, status: int) -> None:
    """Compiled code calls this for a function's nonzero status, which is the low half of its word."""
    failure = CallHeader.at(operand_list - CallHeader.SIZE).failure
    raise Binding.of(operand_list).error(ctypes.c_int(status).value, failure)


def _arrays_at(pointers: int, shapes: list[ArrayShape]) -> list[Array]:
    arrays = []
    for address, shape in zip((ctypes.c_size_t * len(shapes)).from_address(pointers), shapes):
        memory = (ctypes.c_char * shape.nbytes).from_address(address)
        arrays.append(np.ndarray(shape.dims, shape.dtype.numpy, memoryview(memory) if shape.nbytes else None))
    return arrays


# For the reference evaluator


def python_functions() -> Mapping[str, Callable[..., Value]]:
    """Every registered target, as a function from the node and its operands to the result."""
    bindings: dict[Node, Binding] = {}

    def evaluate(target: Target, node: Node, *operands: Value) -> Value:
        if node not in bindings:
            bindings[node] = target.bind(CallSite.of(node), threads.thread_count(None))
        return _evaluate(target, bindings[node], operands)

    return {name: functools.partial(evaluate, target) for name, target in _usable_targets().items()}


def _evaluate(target: Target, binding: Binding, operands: tuple[Value, ...]) -> Value:
    site, arrays = binding.site, [np.array(array, order="C") for array in flatten(operands)]
    results = [np.zeros(shape.dims, shape.dtype.numpy) for shape in site.result_arrays]
    for result, operand in site.aliases:
        results[result] = arrays[operand]
    if isinstance(target, PythonTarget):
        target.fill(site, arrays, results)
    else:
        inputs = arrays + [np.frombuffer(data, np.uint8).copy() for data in site.attributes_for_c()]
        run = RunRecord.ctype()()
        header = CallHeader.words(site=binding.record, run=ctypes.addressof(run))
        slots = np.array([*header, *(array.ctypes.data for array in inputs + results)], np.int64)
        operand_list = slots.ctypes.data + CallHeader.SIZE
        if status := _Signature(target.address())(operand_list, operand_list + 8 * len(inputs)):
            report_failure(operand_list, status)
    return nested(map(_read_only, results), site.result)


# For both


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
            raise HlowError(f"{site.describe()} returned {value.dtype}{list(value.shape)} for {shape}")
    elif isinstance(value, tuple | list):
        if len(value) == len(shape.elements):
            return [array for part in zip(value, shape.elements) for array in _checked(site, *part)]
        raise HlowError(f"{site.describe()} returned {len(value)} values for {shape}")
    raise HlowError(f"{site.describe()} returned a {type(value).__name__} for {shape}")
