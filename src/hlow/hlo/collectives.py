"""Collectives keep their attributes as XLA's text. This reads them, and works out which devices take part.

A device's rank is its replica's number times the number of partitions, plus its partition's number.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Devices

# Given a channel, a group of these spans all partitions of its replicas; the others' groups list partitions.
_SPANNING = ("all-reduce", "all-gather", "reduce-scatter")
GROUPED = (*_SPANNING, "all-to-all", "collective-broadcast")
COLLECTIVES = (*GROUPED, "collective-permute")
DEVICE_NUMBERS = ("replica-id", "partition-id")
MAX_DEVICES = 1 << 20

Groups = list[list[int]]

_NUMBERS = r"(\d{1,9}(?:,\d{1,9})*)"
_IOTA = rf"\[{_NUMBERS}\](?:T\({_NUMBERS}\))?"
_IOTA_GROUPS = re.compile(rf"\[(\d{{1,9}}),\d+\]<={_IOTA}")
_MESH_GROUPS = re.compile(rf"mesh\[([^]]*)\](?:,device_ids=\((?:{_IOTA}|{_NUMBERS})\))?\{{([^}}]*)\}}")
_MESH_AXIS = re.compile(r"'([^']*)'=(\d{1,9})")
_AXIS_USE = re.compile(r"'([^']*)'(?::\((\d{1,9})\)(\d{1,9}))?")


class Mesh:
    """Device numbers laid out along named axes."""

    def __init__(self, axes: Mapping[str, int], devices: Sequence[int] | None = None) -> None:
        self.axes, count = dict(axes), math.prod(axes.values())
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
        return rows.T.tolist()


def show_groups(groups: Groups) -> str:
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"


def _numbers(text: str | None) -> list[int]:
    return [int(word) for word in re.findall(r"\d{1,9}", text or "")]


def _iota(dims: str, order: str | None) -> np.ndarray:
    require(math.prod(_numbers(dims)) <= MAX_DEVICES, f"there may be at most {MAX_DEVICES} devices")
    grid = np.arange(math.prod(_numbers(dims))).reshape(_numbers(dims))
    return (grid.transpose(_numbers(order)) if order else grid).ravel()


def device_order(text: str) -> list[int]:
    """The devices of a sharding: a plain list, or the short form `[2,2]T(1,0)`."""
    try:
        iota = re.fullmatch(_IOTA, text)
        return _iota(iota[1], iota[2]).tolist() if iota else _numbers(text)
    except ValueError:
        raise ShapeError(f"cannot read the devices {text[:100]}") from None


def written_groups(attributes: Sequence[tuple[str, str]]) -> Groups:
    """The replica groups, or the pairs of a permute, as the instruction numbers them."""
    stated = dict(attributes)
    text = "".join(stated.get("source_target_pairs", stated.get("replica_groups", "{}")).split())
    try:
        if iota := _IOTA_GROUPS.fullmatch(text):
            return _iota(iota[2], iota[3]).reshape(int(iota[1]), -1).tolist()
        if mesh := _MESH_GROUPS.fullmatch(text):
            devices = _iota(mesh[2], mesh[3]).tolist() if mesh[2] else _numbers(mesh[4]) or None
            axes = [
                (name, int(before or 1), int(size or 0)) for name, before, size in _AXIS_USE.findall(mesh[5])
            ]
            return Mesh({name: int(size) for name, size in _MESH_AXIS.findall(mesh[1])}, devices).groups(axes)
        if re.fullmatch(r"\{[\d,{}]*\}", text):
            return [_numbers(group) for group in re.findall(r"\{[\d,]+\}", text)]
    except ValueError:
        pass
    raise ShapeError(f"cannot read the groups {text[:100]}")


def has_channel(attributes: Sequence[tuple[str, str]]) -> bool:
    """Whether the collective crosses partitions, and not only replicas."""
    text = dict(attributes).get("channel_id", "0")
    require(re.fullmatch(r"-?[0-9]{1,19}", text), f"cannot read channel_id={text[:100]}")
    return int(text) > 0


def devices_named(opcode: str, attributes: Sequence[tuple[str, str]]) -> Devices:
    """The fewest on which a collective can run, for a module that does not say how many it has."""
    count = 1 + max((n for group in written_groups(attributes) for n in group), default=0)
    is_global = dict(attributes).get("use_global_device_ids") == "true"
    names_partitions = has_channel(attributes) and (is_global or opcode not in _SPANNING)
    return Devices(1, count) if names_partitions else Devices(count, 1)


def rank_groups(opcode: str, attributes: Sequence[tuple[str, str]], devices: Devices) -> Groups:
    """The same, as ranks."""
    stated, groups = dict(attributes), written_groups(attributes)
    ranks = np.arange(devices.count).reshape(devices)
    # Each view is a set of devices that talk only to each other, with a row of ranks for each written number.
    if stated.get("use_global_device_ids") == "true":
        views = [ranks.reshape(-1, 1)]
    elif not has_channel(attributes):
        views = [column[:, None] for column in ranks.T]
    elif opcode in _SPANNING:
        views = [ranks]
    else:
        views = [row[:, None] for row in ranks]
    count, listed = len(views[0]), [number for group in groups for number in group]
    require(max(listed, default=0) < count, f"{opcode} names device {max(listed, default=0)} of {count}")
    if opcode in GROUPED:
        groups, listed = (groups, listed) if groups else ([list(range(count))], list(range(count)))
        is_whole = len(listed) == count and len(set(map(len, groups))) == 1
        require(len(set(listed)) == len(listed), f"{opcode} names a device twice")
        require(is_whole or opcode == "collective-broadcast", f"{opcode} needs equal groups of all devices")
    else:
        is_one_to_one = all(len({*side}) == len(groups) for side in zip(*groups))
        require(is_one_to_one and all(len(pair) == 2 for pair in groups), f"{opcode} needs distinct pairs")
    return [view[group].T.ravel().tolist() for view in views for group in groups]
