"""Brings what a caller passes into the form that compiled code reads, or says what is wrong with it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from hlow.backends.donation import overwritable
from hlow.backends.gpu import dlpack
from hlow.backends.interface import Runner, Signature
from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size

Array = np.ndarray[Any, Any]

MASKED_MESSAGE = "a program cannot see the mask of a masked array; pass its `filled(value)`"

# A Python number has a kind, but no width of its own.
_KINDS_OF_NUMBERS: dict[type, tuple[str, ...]] = {
    bool: ("pred",),
    int: ("signed", "unsigned", "float", "complex"),
    float: ("float", "complex"),
    complex: ("complex",),
}


def flatten(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from flatten(value) if isinstance(value, tuple) else [value]


def is_masked(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_masked, value))
    return type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray)


def _is_size_argument(shape: ArrayShape) -> bool:
    """An integer that sets a size is a parameter of shape pred[n,0], since sizes are read off shapes."""
    return shape.dtype is dtypes.PRED and shape.dims[1:] == (0,) and isinstance(shape.dims[0], Size)


def _may_fit(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """The sizes that vary are for the runner to judge."""
    return len(given) == len(wanted) and all(a == b or isinstance(b, Size) for a, b in zip(given, wanted))


def _as_array(value: Any, shape: ArrayShape) -> Array:
    if shape.dtype is dtypes.TOKEN:
        return np.zeros((), shape.dtype.numpy)
    if _is_size_argument(shape) and np.ndim(value) == 0:
        return np.empty((operator.index(value), 0), np.bool_)
    if shape.dtype.kind in _KINDS_OF_NUMBERS.get(type(value), ()):
        array = np.asarray(value, shape.dtype.numpy)
        if shape.dtype.is_integer and int(array) != value:  # The types narrower than a byte wrap round.
            raise OverflowError(f"{value} is out of its range")
        return array
    if is_masked(value):
        raise ValueError(MASKED_MESSAGE)
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):
        try:
            return np.asarray(value)
        except TypeError:  # as from torch, for a type that NumPy lacks
            if value.__dlpack_device__()[0] != dlpack.CPU:
                raise
    return dlpack.to_numpy(value)


def prepared(value: Any, signature: Signature, number: int, runner: Runner | None = None) -> Any:
    return fitted(value, signature.parameters[number], lambda: signature.describe(number), runner)


def fitted(value: Any, shape: ArrayShape, name: Callable[[], str], runner: Runner | None = None) -> Any:
    try:
        is_foreign = not isinstance(value, np.ndarray)
        if runner and is_foreign and (adopted := runner.adopt(value, shape)) is not None:
            return adopted
        array = _as_array(value, shape)
    except (TypeError, ValueError, RuntimeError, OverflowError, BufferError) as error:
        raise HlowError(f"{name()} is {shape}, and cannot take this value: {error}") from None
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if array.shape != shape.dims and not _may_fit(array.shape, shape.dims) or dtype != shape.dtype.numpy:
        known = next((each for each in dtypes.BY_NAME.values() if each.numpy == dtype), None)
        given = ArrayShape(known, array.shape) if known else f"a {type(value).__name__} of {dtype}"
        raise HlowError(f"{name()} is {shape}, but the argument is {given}")
    is_readable = array.flags.aligned or runner and runner.reads_unaligned
    if not (array.flags.c_contiguous and is_readable and array.dtype.isnative):
        array = array.astype(dtype, order="C")
    return array if array.dtype is shape.dtype.numpy else array.view(shape.dtype.numpy)


def _is_writable(argument: Any) -> bool:
    return isinstance(argument, np.ndarray) and argument.flags.behaved


def prepare(
    values: Sequence[Any], signature: Signature, donated: Collection[int] = (), runner: Runner | None = None
) -> tuple[Any, ...]:
    """Arguments as `Runner.run` takes them. Donated arrays are writeable, aligned and overlap no other."""
    flat, count = list(flatten(values)), len(signature.parameters)
    if len(flat) != count:
        missing = f": {signature.describe(len(flat))} is missing" if len(flat) < count else ""
        raise HlowError(
            f"{signature.name} takes {count} argument{'s' * (count != 1)}, not {len(flat)}{missing}"
        )
    arrays = [prepared(value, signature, number, runner) for number, value in enumerate(flat)]
    if donated:
        on_host = {n: x for n, x in enumerate(arrays) if isinstance(x, np.ndarray)}
        extents = ((x.ctypes.data, x.nbytes, n) for n, x in on_host.items())
        reused = overwritable(arrays, donated, _is_writable, extents)
        for number in donated:
            if number in on_host and number not in reused:  # The runner sees to those on its device.
                arrays[number] = arrays[number].copy()
    return tuple(arrays)
