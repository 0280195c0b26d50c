"""What the host allows this process. A container or a service may have less than the machine has."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_OWN = Path("/proc/self")


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _cgroups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's control group and of its visible ancestors, whose limits all apply."""
    # Version 1 has a hierarchy for each controller. Version 2 has one, which lists no controllers.
    memberships = re.findall(r"^\d+:([^:\n]*):(.*)$", _read(process / "cgroup"), re.MULTILINE)
    groups = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _read(process / "mountinfo"), re.MULTILINE
    )
    for root, mount_point, kind, options in mounts:
        name = "" if kind == "cgroup2" else controller
        if name not in groups or name and name not in options.split(","):
            continue
        # A container is often shown only its own part of the hierarchy.
        if groups[name].is_relative_to(_unescaped(root)):
            group = groups[name].relative_to(_unescaped(root))
            yield from (Path(_unescaped(mount_point), each) for each in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Those in the files. "max" and -1 stand for no limit, and are left out."""
    return [int(word) for name in names for word in _read(folder / name).split() if word.isdecimal()]


@functools.cache
def cpu_quota(process: Path = _OWN) -> float:
    """In cores, rounded up. Infinite if there is none."""
    shares = (
        _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for folder in _cgroups(process, "cpu")
    )
    return min((math.ceil(share[0] / share[1]) for share in shares if len(share) == 2), default=math.inf)


@functools.cache
def memory_limit(process: Path = _OWN) -> float:
    """The bytes beyond which the kernel kills the process. Infinite if there is no limit."""
    folders = _cgroups(process, "memory")
    limits = (n for folder in folders for n in _numbers(folder, "memory.max", "memory.limit_in_bytes"))
    return min(limits, default=math.inf)


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
