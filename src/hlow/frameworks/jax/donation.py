"""Decides which donated arrays `hlow.jit` may overwrite, and deletes those, so that no use sees the change.

Only results of calls with donation qualify: as under `jax.jit`, a caller's own array is never changed.
A NumPy array is deleted in place, which every variable and container that holds it then shows. A view, a
tensor or a jax Array would keep its own pointer, so an array with any such holder is copied instead.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from hlow.backends.donation import Extent, overwritable
from hlow.backends.gpu.arrays import DELETED_MESSAGE, DeviceArray
from hlow.backends.gpu.memory import Allocation
from hlow.errors import HlowError
from hlow.frameworks.jax.holders import plainly_held
from hlow.hlo.dtypes import from_numpy
from hlow.hlo.shapes import ArrayShape
from hlow.runtime.memory import large_array

REUSED_BYTES = 1 << 15  # A smaller array is copied as fast as it is checked and deleted.


class _Memory(ctypes.c_char * (1 << 62)):  # type: ignore[misc]
    """The base of a reusable result. It is no ndarray, so NumPy makes views refer to the result itself."""

    owner: np.ndarray[Any, Any]


class _Deleted:
    """The one element that a deleted array has."""

    def __repr__(self) -> str:
        return "<deleted: it was donated>"

    def _refuse(self, *arguments: object) -> NoReturn:
        raise HlowError(DELETED_MESSAGE)


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert bool int float complex str format getattr reduce_ex"
for _name in (*_OTHERS.split(), *(side + name for name in _BINARY.split() for side in ("", "r"))):
    setattr(_Deleted, f"__{_name}__", _Deleted._refuse)
_DELETED_STATE = (1, (), np.dtype(object), False, [_Deleted()])  # as `pickle` has it


def reusable(result: Any) -> Any:
    """A result in the form that a later call may overwrite."""
    if type(result) is DeviceArray:
        result.is_reusable = True
    elif type(result) is np.ndarray and result.nbytes >= REUSED_BYTES:
        if type(twin := result.base) is np.ndarray and type(twin.base) is _Memory:  # from `memory_of`
            is_same = twin.shape == result.shape and twin.dtype is result.dtype
            return twin if is_same else np.ndarray(result.shape, result.dtype, twin.base)
        if not result.flags.carray:
            return result
        memory = _Memory.from_address(result.ctypes.data)
        memory.owner = result
        return np.ndarray(result.shape, result.dtype, memory)
    return result


def may_be_reused(leaf: Any) -> bool:
    """Judging only by its class and size."""
    return type(leaf) is DeviceArray or type(leaf) is np.ndarray and leaf.nbytes >= REUSED_BYTES


def reused(
    leaves: list[Any], donated: Sequence[int], trees: Sequence[Any], caller: FrameType | None
) -> set[int]:
    """The donated leaves that nothing can see once deleted. The leaves came in the `trees`."""

    def unviewed(numbers: list[int]) -> set[int]:
        on_host = [n for n in numbers if type(leaves[n]) is np.ndarray]
        on_device = {n for n in numbers if type(leaves[n]) is DeviceArray and not leaves[n].owner.is_lent}
        return on_device | plainly_held(leaves, on_host, trees, caller) if on_host else on_device

    return overwritable(leaves, donated, _is_own_result, _identities(leaves, donated), unviewed)


def _is_own_result(array: Any) -> bool:
    if type(array) is np.ndarray:
        return type(array.base) is _Memory and array.flags.writeable
    return type(array) is DeviceArray and array.is_reusable and isinstance(array.owner, Allocation)


def _identities(leaves: list[Any], donated: Sequence[int]) -> Iterator[Extent]:
    """A result without views overlaps only itself, so its identity serves for its address."""
    wanted = {id(leaves[n]) for n in donated}
    if sum(map(wanted.__contains__, map(id, leaves))) == len(wanted):  # as nearly always
        return
    yield from [(identity, 1, n) for n, identity in enumerate(map(id, leaves)) if identity in wanted]


def memory_of(array: Any) -> Any:
    """What the executable gets for an overwritable array. Results made from it outlive the deletion."""
    return array if type(array) is DeviceArray else np.ndarray(array.shape, array.dtype, array.base)


def copy_of(array: Any) -> Any:
    """Of one that may not be overwritten. Later calls will work in it, so it starts on a cache line."""
    if type(array) is DeviceArray or array.nbytes < REUSED_BYTES:
        return array.copy()
    copy = large_array(ArrayShape(from_numpy(array.dtype), array.shape))
    copy[...] = array
    return copy


def delete(array: Any) -> None:
    if type(array) is DeviceArray:
        array.delete()
    else:
        array.__setstate__(_DELETED_STATE)


def refuse_deleted(value: Any) -> None:
    if type(value) is np.ndarray and value.dtype == object and _Deleted in map(type, value.flat):
        raise HlowError(DELETED_MESSAGE)
