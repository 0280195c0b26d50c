"""Decides which donated arrays `hlow.jit` may overwrite, and deletes those, so that no use sees the change.

Only results of calls with donation qualify: as under `jax.jit`, a caller's own array is never changed.
A NumPy array is deleted in place, which every variable and container that holds it then shows. A view, a
tensor or a jax Array would keep its own pointer, so an array with any such holder is copied instead.
"""

from __future__ import annotations

import ctypes
import gc
import inspect
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from hlow.backends.gpu.arrays import DELETED_MESSAGE, DeviceArray
from hlow.errors import HlowError

REUSED_BYTES = 1 << 15  # A smaller array is copied as fast as it is checked and deleted.

# How far to look for an array's holders. It is enough for `self.cache = decode(self.cache)`.
_CALLERS, _CONTAINER_DEPTH, _CONTAINER_SIZE = 4, 2, 64
# Before Python 3.13, reading a function's variables copies them. From 3.14 they may be borrowed references.
_REFERENCES_A_VARIABLE = 2 if sys.version_info < (3, 13) else 1 if sys.version_info < (3, 14) else 0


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
    elif type(result) is np.ndarray and result.nbytes >= REUSED_BYTES and result.flags.carray:
        memory = _Memory.from_address(result.ctypes.data)
        memory.owner = result
        return np.ndarray(result.shape, result.dtype, memory)
    return result


def overwritable(leaves: list[Any], donated: Sequence[int], caller: FrameType | None) -> set[int]:
    """The donated leaves that nothing can see once deleted. Of hlow's own, only `leaves` may hold them."""
    return {n for n in donated if _may_overwrite(leaves, n, caller)}


def _may_overwrite(leaves: list[Any], n: int, caller: FrameType | None) -> bool:
    if type(leaves[n]) is DeviceArray:
        return leaves[n].is_reusable and not leaves[n].owner.is_lent
    if type(leaves[n]) is not np.ndarray or type(leaves[n].base) is not _Memory:
        return False
    if not leaves[n].flags.writeable:
        return False
    # One holder is that from which the caller took the array. Any more must be known to be harmless.
    return _holders(leaves, n) <= 1 or _holders_among(caller, id(leaves[n])) == _holders(leaves, n)


def _holders(leaves: list[Any], n: int) -> int:
    return sys.getrefcount(leaves[n]) - 2  # `leaves`, and the argument


def _holders_among(frame: FrameType | None, array_id: int) -> int:
    """The references to an array from the nearest callers' variables, and from small containers in them."""
    count, values = 0, []
    namespaces: dict[int, Any] = {}  # Frames may share one.
    for _ in range(_CALLERS):
        if frame is None:
            break
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = list(frame.f_locals.values())
            count += _REFERENCES_A_VARIABLE * list(map(id, variables)).count(array_id)
            values += variables
        namespaces[id(frame.f_globals)] = frame.f_globals
        frame = frame.f_back
    seen = set(namespaces)
    members = [value for namespace in namespaces.values() for value in list(namespace.values())]
    for _ in range(_CONTAINER_DEPTH + 1):
        count += list(map(id, members)).count(array_id)
        containers = {id(x): x for x in values + members if id(x) not in seen and _is_container(x)}
        seen |= containers.keys()
        values, members = [], gc.get_referents(*containers.values())
    return count


def _is_container(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, tuple | list | dict):
        return len(value) <= _CONTAINER_SIZE
    return kind.__dictoffset__ != 0 and kind.__module__ != "builtins" and not issubclass(kind, type)


def memory_of(array: Any) -> Any:
    """What the executable gets for an overwritable array. Results made from it outlive the deletion."""
    return array if type(array) is DeviceArray else np.ndarray(array.shape, array.dtype, array.base.owner)


def delete(array: Any) -> None:
    if type(array) is DeviceArray:
        array.delete()
    else:
        array.__setstate__(_DELETED_STATE)


def refuse_deleted(value: Any) -> None:
    if type(value) is np.ndarray and value.dtype == object and _Deleted in map(type, value.flat):
        raise HlowError(DELETED_MESSAGE)
