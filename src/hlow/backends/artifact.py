"""What a back end makes, and how records become that. `container.py` has its file."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from hlow.hlo import dtypes, sizes

Array = np.ndarray[Any, Any]


class Artifact(NamedTuple):
    """A compiled program as plain data."""

    header: dict[str, Any]  # what JSON can hold
    blobs: Sequence[Array]  # of bytes: see `as_blob`


def as_blob(data: bytes | Array) -> Array:
    if isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def place_of(array: Array) -> tuple[int, int]:
    """Equal for two dense arrays over the same memory, for as long as they live."""
    return array.ctypes.data, array.nbytes


def pack(record: object) -> Artifact:
    """Takes dataclasses and named tuples. Each array becomes a blob, and each container [kind, *members]."""
    blobs: dict[Hashable, tuple[int, Array]] = {}  # by place or identity, so that shared data is stored once
    header = {"record": _encoded(record, blobs)}
    return Artifact(header, [blob for _, blob in blobs.values()])


def _encoded(x: Any, blobs: dict[Hashable, tuple[int, Array]]) -> Any:
    if x is None or isinstance(x, (str, int, float)):
        return x
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, (bytes, np.ndarray)):
        key = place_of(x) if isinstance(x, np.ndarray) and x.flags.c_contiguous else id(x)
        number, _ = blobs.setdefault(key, (len(blobs), as_blob(x)))
        return ["bytes" if isinstance(x, bytes) else "blob", number]
    if isinstance(x, Artifact):  # Its header is a back end's own, and nothing looks inside a JSON object.
        return ["artifact", {"header": x.header}, _encoded(list(x.blobs), blobs)]
    if isinstance(x, dtypes.DType):
        return ["dtype", x.name]
    if isinstance(x, sizes.Size):
        return ["size", _encoded(dict(x.terms), blobs)]
    if is_dataclass(x):
        members = [getattr(x, field.name) for field in fields(x)]
    else:
        assert isinstance(x, (list, tuple, dict)), f"cannot store a {type(x).__name__}"
        members = list(x.items() if isinstance(x, dict) else x)
    return [type(x).__name__, *(_encoded(member, blobs) for member in members)]


def unpack(artifact: Artifact, classes: Iterable[type]) -> Any:
    """The inverse, given the records' classes. Arrays come back as bytes, which is all that kernels see."""
    makers: dict[str, Callable[..., object]] = {
        "blob": lambda number: artifact.blobs[number],
        "bytes": lambda number: artifact.blobs[number].tobytes(),
        "artifact": lambda wrapped, blobs: Artifact(wrapped["header"], blobs),
        "dtype": lambda name: dtypes.BY_NAME[name],
        "size": sizes.polynomial,
        "list": lambda *members: list(members),
        "tuple": lambda *members: members,
        "dict": lambda *items: dict(items),
    }
    return _decoded(artifact.header["record"], makers | {each.__name__: each for each in classes})


def _decoded(container: list[Any], makers: dict[str, Callable[..., object]]) -> Any:
    kind, *members = container
    return makers[kind](*[_decoded(x, makers) if isinstance(x, list) else x for x in members])
