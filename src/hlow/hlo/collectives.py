"""Which devices take part in a collective, and XLA's ways to write that.

A device's rank is its replica's number times the number of partitions, plus its partition's number.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlow.hlo import ops
from hlow.hlo.attributes import Groups
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Attrs, Devices

# Given a channel, a group of these spans all partitions of its replicas; the others' groups list partitions.
_SPANNING = ("all-reduce", "all-gather", "reduce-scatter")
COLLECTIVES = tuple(op.name for op in ops.COLLECTIVES)
MAX_DEVICES = 1 << 20

_NUMBERS = r"(\d{1,9}(?:,\d{1,9})*)"
_IOTA = rf"\[{_NUMBERS}\](?:T\({_NUMBERS}\))?"
_IOTA_GROUPS = re.compile(rf"\[(\d{{1,9}}),(\d{{1,9}})\]<={_IOTA}")
_MESH_GROUPS = re.compile(rf"mesh\[([^]]*)\](?:,device_ids=\((?:{_IOTA}|{_NUMBERS})\))?\{{([^}}]*)\}}")
_GROUP = re.compile(r"\{((?:\d{1,9}\b,?)*+)\}")
_MESH_AXIS = re.compile(r"'([^']*)'=(\d{1,9})")
_AXIS_USE = re.compile(r"'([^']*)'(?::\((\d{1,9})\)(\d{1,9}))?")


class Mesh:
    """Device numbers laid out along named axes."""

    def __init__(self, axes: Sequence[tuple[str, int]], devices: Sequence[int] | None = None) -> None:
        self.axes, count = dict(axes), math.prod(size for _, size in axes)
        require(len(self.axes) == len(axes), "a mesh must name each axis once")
        require(0 < count <= MAX_DEVICES, f"a mesh must have from 1 to {MAX_DEVICES} devices")
        require(devices is None or sorted(devices) == list(range(count)), "a mesh must list each device once")
        self.size = count
        self._positions = np.arange(count) if devices is None else np.argsort(devices)

    def coordinates(self, axes: Sequence[tuple[str, int, int]]) -> tuple[np.ndarray, int]:
        """Each device's place along these axes, the first slowest, and how many places there are.

        An axis is (name, the size of what comes before the part of it that is meant, that part's size or 0).
        """
        place, count = np.zeros_like(self._positions), 1
        for name, before, size in axes:
            require(name in self.axes, f"the mesh has no axis {name!r}")
            size, sizes = size or self.axes[name], list(self.axes.values())
            is_part = before and self.axes[name] % (before * size) == 0
            require(is_part, f"that is no part of the axis {name!r}")
            stride = math.prod(sizes[list(self.axes).index(name) :]) // (before * size)
            place, count = place * size + self._positions // stride % size, count * size
        return place, count

    def groups(self, axes: Sequence[tuple[str, int, int]]) -> Groups:
        """The devices that differ only along these axes."""
        place, count = self.coordinates(axes)
        require(np.ptp(np.bincount(place, minlength=count)) == 0, "an axis of the mesh is used twice")
        rows = np.lexsort((self._positions, place)).reshape(count, -1)
        return as_groups(rows.T.tolist())


def as_groups(rows: Iterable[Iterable[int]]) -> Groups:
    return tuple(map(tuple, rows))


def show_groups(groups: Groups) -> str:
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"


def _numbers(text: str | None) -> list[int]:
    return [int(word) for word in re.findall(r"\d{1,9}", text or "")]


def _items(pattern: re.Pattern[str], text: str, example: str) -> list[Any]:
    """Those of a list with commas, which must hold nothing else."""
    if pattern.sub("", text).strip(","):
        raise ValueError(f"expected {example}")
    return pattern.findall(text)


def iota_order(dims: Sequence[int], order: Sequence[int] = ()) -> np.ndarray:
    """The numbers from zero in an array of these dimensions, transposed and flattened."""
    require(0 < math.prod(dims) <= MAX_DEVICES, f"there must be from 1 to {MAX_DEVICES} devices")
    grid = np.arange(math.prod(dims)).reshape(dims)
    return (grid.transpose(order) if order else grid).ravel()


def _iota(dims: str, order: str | None) -> np.ndarray:
    return iota_order(_numbers(dims), _numbers(order))


def device_order(text: str) -> list[int]:
    """The devices of a sharding: a plain list, or the short form `[2,2]T(1,0)`."""
    try:
        iota = re.fullmatch(_IOTA, text)
        return _iota(iota[1], iota[2]).tolist() if iota else _numbers(text)
    except ValueError:
        raise ShapeError(f"cannot read the devices {text[:100]}") from None


def read_groups(written: str) -> Groups:
    """A plain list, `[2,2]<=[4]`, or axes of a mesh. Raises ValueError on anything else."""
    text = "".join(written.split())
    if iota := _IOTA_GROUPS.fullmatch(text):
        return as_groups(_iota(iota[3], iota[4]).reshape(int(iota[1]), int(iota[2])).tolist())
    if mesh := _MESH_GROUPS.fullmatch(text):
        devices = _iota(mesh[2], mesh[3]).tolist() if mesh[2] else _numbers(mesh[4]) or None
        sizes = [(name, int(size)) for name, size in _items(_MESH_AXIS, mesh[1], "axes such as ['x'=2]")]
        uses = _items(_AXIS_USE, mesh[5], "axes such as {'x'}")
        return Mesh(sizes, devices).groups(
            [(name, int(before or 1), int(size or 0)) for name, before, size in uses]
        )
    inside = text[1:-1] if text.startswith("{") and text.endswith("}") else text
    return as_groups(filter(None, map(_numbers, _items(_GROUP, inside, "groups such as {{0,1},{2,3}}"))))


def devices_named(opcode: str, attrs: Attrs) -> Devices:
    """The fewest on which a collective can run, for a module that does not say how many it has."""
    count = 1 + max((n for group in attrs["groups"] for n in group), default=0)
    is_global = attrs.get("use_global_device_ids")
    names_partitions = attrs["channel_id"] > 0 and (is_global or opcode not in _SPANNING)
    return Devices(1, count) if names_partitions else Devices(count, 1)


def rank_groups(opcode: str, attrs: Attrs, devices: Devices) -> Groups:
    """The instruction's groups, or the pairs of a permute, as ranks."""
    groups, ranks = attrs["groups"], np.arange(devices.count).reshape(devices)
    # Each view is a set of devices that talk only to each other, with a row of ranks for each written number.
    if attrs.get("use_global_device_ids"):
        views = [ranks.reshape(-1, 1)]
    elif attrs["channel_id"] <= 0:
        views = [column[:, None] for column in ranks.T]
    elif opcode in _SPANNING:
        views = [ranks]
    else:
        views = [row[:, None] for row in ranks]
    count, listed = len(views[0]), [number for group in groups for number in group]
    for number in listed:
        require(0 <= number < count, f"{opcode} names device {number} of {count}")
    if opcode == "collective-permute":
        are_pairs = all(len(pair) == 2 for pair in groups)
        require(
            are_pairs and len({pair[1] for pair in groups}) == len(groups),
            "it needs pairs with distinct targets",
        )
    elif groups:
        require(len(set(listed)) == len(listed), f"{opcode} names a device twice")
        require(len(listed) == count or opcode == "collective-broadcast", f"{opcode} leaves out a device")
        may_differ = opcode in ("all-reduce", "collective-broadcast")
        require(may_differ or len(set(map(len, groups))) == 1, f"{opcode} needs groups of one size")
    else:
        groups = (tuple(range(count)),)
    return as_groups(view[list(group)].T.ravel().tolist() for view in views for group in groups if group)
