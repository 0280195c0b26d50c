"""A hash of all that a module holds, for the cache's key. Nothing is printed, and no weight is copied.

Two modules with one digest compile to the same thing. So it covers what `==` and HLO text pass over: layouts,
the bits of zeros and NaNs, the bounds of symbols, and the names and source lines that errors show.
Records are read field by field, and a value of an unknown type is refused, so nothing is left out in silence.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Computation, Module
from hlow.hlo.orders import Array
from hlow.hlo.sizes import Size
from hlow.hlo.weight_store import Store

_PIECE_BYTES = 1 << 23  # of a weight, hashed on its own: a few milliseconds, which repay a thread
_PLAIN = {int, bool, str, bytes, type(None)}  # whose `repr` tells all


class Digest(NamedTuple):
    value: bytes
    stores: list[Store]  # of the weights, in an order that `value` decides


class UnknownValue(Exception):
    """It might differ from another in a way that a digest would not show."""


def digest_of(value: object, threads: int = 1) -> Digest:
    """Of a module, or of any tuple of modules, arrays, weights and plain values."""
    speller = _Speller()
    whole = hashlib.sha256(speller.spell(value).encode())
    stores = list(speller.stores)
    whole.update(b"".join(_store_digests(stores, threads)))
    return Digest(whole.digest(), stores)


class _Speller:
    """Spells values so that no two that differ are spelled alike."""

    def __init__(self) -> None:
        self.stores: dict[Store, int] = {}
        self._computations: dict[Computation, int] = {}
        # Nodes share shapes, attributes and metadata. Each is held here, so that its `id` stays its own.
        self._shared: dict[int, tuple[object, str]] = {}

    def spell(self, x: Any) -> str:
        kind: Any = type(x)
        if kind in _PLAIN:
            return repr(x)
        if isinstance(x, (tuple, list)):
            members = map(repr if _PLAIN.issuperset(map(type, x)) else self.spell, x)
            return f"{kind.__name__}({','.join(members)})"
        if names := _field_names(kind):
            # A module's callees come first, so that no depth of calls can overflow the stack.
            definitions = "".join(map(self._definition, x.computations)) if kind is Module else ""
            return f"{definitions}{kind.__name__}({','.join([self.spell(getattr(x, n)) for n in names])})"
        if kind is DType:
            return f"<{x.name}>"
        if kind is dict:
            items = [f"{self.spell(key)}:{self.spell(value)}" for key, value in x.items()]
            return f"{{{','.join(items)}}}"
        if isinstance(x, np.ndarray | np.generic):
            return f"{kind.__name__}({_spelled_array(np.asarray(x))})"
        if kind is float:
            return f"float({struct.pack('<d', x).hex()})"
        if kind is Size:
            return f"Size({self.spell(x.ordered_terms)})"
        if kind is Store:
            return f"Store({self.stores.setdefault(x, len(self.stores))})"
        if kind is Computation and x in self._computations:
            return f"Computation({self._computations[x]})"
        if isinstance(x, Mapping):
            return self.spell(dict(x))
        raise UnknownValue(kind.__name__)

    def _once(self, x: object) -> str:
        if (known := self._shared.get(id(x))) is None:
            known = self._shared[id(x)] = x, self.spell(x)
        return known[1]

    def _definition(self, computation: Computation) -> str:
        numbers = {node: number for number, node in enumerate(computation.nodes)}
        once = self._once
        lines = [
            f"{node.op.name!r}{[numbers[x] for x in node.operands]}{once(node.shape)}"
            f"{once(node.attrs)}{node.name!r}{once(node.metadata)};"
            for node in computation.nodes
        ]
        ends = [numbers[x] for x in (*computation.parameters, computation.root)]
        number = self._computations.setdefault(computation, len(self._computations))
        return f"def {number}{computation.name!r}{ends}[{''.join(lines)}]"


@functools.cache
def _field_names(kind: type) -> list[str]:
    """Of a record. An element type is told by its name alone."""
    return [field.name for field in fields(kind)] if is_dataclass(kind) and kind is not DType else []


def _spelled_array(array: Array) -> str:
    """An axis that only repeats is read once. It is also what keeps a constant from becoming a weight."""
    if array.dtype.hasobject:
        raise UnknownValue("an array of objects")
    repeats = [size > 1 and not stride for size, stride in zip(array.shape, array.strides)]
    stored = (
        array[tuple(slice(1 if is_repeated else None) for is_repeated in repeats)] if any(repeats) else array
    )
    bits = _hashed(np.ascontiguousarray(stored).reshape(-1).view(np.uint8))
    return f"{array.dtype.type.__name__}{array.dtype.str}{array.shape}{repeats}{bits.hex()}"


def _hashed(data: Array) -> bytes:
    return hashlib.sha256(data.data).digest()


def _store_digests(stores: list[Store], threads: int) -> list[bytes]:
    """Each store is read once in its life, in the order in which it then lies."""
    orders = {store: store.order for store in stores if store.digest is None}
    pieces: dict[Store, list[Array]] = {}
    for store, order in orders.items():
        data = store.laid_out(order).view(np.uint8)
        pieces[store] = [data[start : start + _PIECE_BYTES] for start in range(0, data.size, _PIECE_BYTES)]
    hashes = iter(_all_hashed([piece for each in pieces.values() for piece in each], threads))
    for store, order in orders.items():
        described = repr((store.dtype, order, [next(hashes) for _ in pieces[store]]))
        store.digest = hashlib.sha256(described.encode()).digest()
    return [store.digest for store in stores if store.digest]


def _all_hashed(pieces: list[Array], threads: int) -> list[bytes]:
    threads = min(threads, sum(piece.size for piece in pieces) // _PIECE_BYTES)
    if threads > 1:
        from concurrent.futures import ThreadPoolExecutor

        # hashlib releases the GIL. No thread may be had at a process's limit, or while Python exits.
        with suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(_hashed, pieces))
    return list(map(_hashed, pieces))
