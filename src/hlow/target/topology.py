"""Asks the system how the host's cores are arranged. What it will not say takes the plainest answer."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# Arm's chips often have three kinds of core. The middle kind is near the best, and counts as fast.
_SLOW_CAPACITY = 0.7


class Topology(NamedTuple):
    """`Machine` explains the fields."""

    cores: int
    smt_siblings: int = 0
    slow_cores: int = 0
    numa_nodes: int = 1
    shared_caches: int = 1
    shared_cache_bytes: int = 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _listed(path: Path) -> set[int]:
    """Linux writes a set as "0-3,8"."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return {n for first, last in runs for n in range(int(first), int(last or first) + 1)}


def _leaders(root: Path, cpus: set[int], sharers: str) -> set[int]:
    """The first CPU of each group, where each CPU's file `sharers` lists its group."""
    leaders, seen = set(), set[int]()
    for cpu in sorted(cpus):
        if cpu not in seen:
            leaders.add(cpu)
            seen |= _listed(root / f"cpu{cpu}" / sharers)
    return leaders


def _slow(devices: Path, cpus: set[int]) -> set[int]:
    """Intel's hybrid chips list each kind of core under its performance counters. Others give capacities."""
    if fast := _listed(devices / "cpu_core/cpus") & cpus:
        return cpus - fast
    capacities = {}
    for cpu in cpus:
        if not (capacity := _read(devices / f"system/cpu/cpu{cpu}/cpu_capacity")).isdecimal():
            return set()
        capacities[cpu] = int(capacity)
    least = _SLOW_CAPACITY * max(capacities.values())
    return {cpu for cpu, capacity in capacities.items() if capacity < least}


def _cache_size(cache: Path) -> int:
    size = re.fullmatch(r"(\d+)K", _read(cache / "size"))
    return int(size[1]) << 10 if size else 0


def cache_bytes(level: int, default: int) -> int:
    """Of the first core's cache for data at this level."""
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        is_wanted = _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction"
        if is_wanted and (nbytes := _cache_size(cache)):
            return nbytes
    return default


def _shared_caches(root: Path, cpus: set[int], cores: set[int], fast: int) -> tuple[int, int]:
    """How many last-level caches there are, and the bytes of a fast core's, if it is not that core's own."""
    caches = sorted((root / f"cpu{fast}/cache").glob("index*"), key=lambda cache: _read(cache / "level"))
    if not caches or len(_listed(caches[-1] / "shared_cpu_list") & cores) < 2:
        return 1, 0
    count = len(_leaders(root, cpus, f"cache/{caches[-1].name}/shared_cpu_list"))
    return count, _cache_size(caches[-1])


def from_sysfs(devices: Path = Path("/sys/devices")) -> Topology | None:
    root = devices / "system/cpu"
    if not (cpus := _listed(root / "online")):
        return None
    cores, slow = _leaders(root, cpus, "topology/thread_siblings_list"), _slow(devices, cpus)
    # A node may be only memory.
    nodes = sum(bool(_listed(path) & cpus) for path in (devices / "system/node").glob("node*/cpulist"))
    caches = _shared_caches(root, cpus, cores, min(cpus - slow))
    return Topology(len(cpus), len(cpus - cores), len(slow & cores), max(nodes, 1), *caches)


def _sysctl(name: str) -> int:
    """Zero if there is no such name. An answer of 32 bits fills the low half, as Macs are little-endian."""
    answer, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ask = ctypes.CDLL(None).sysctlbyname
    failed = ask(name.encode(), ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if failed else answer.value


def from_sysctl(ask: Callable[[str], int] = _sysctl) -> Topology | None:
    """macOS lists the kinds of core from the fastest. On Apple's chips, a cluster shares its second cache."""
    if not (cpus := ask("hw.logicalcpu")):
        return None
    cores = ask("hw.physicalcpu") or cpus
    kinds = [f"hw.perflevel{n}" for n in range(ask("hw.nperflevels"))]
    slow = ask(f"{kinds[-1]}.physicalcpu") if len(kinds) > 1 else 0
    if nbytes := ask("hw.l3cachesize"):
        caches = ask("hw.packages")
    else:
        nbytes = ask("hw.perflevel0.l2cachesize")
        caches = sum(-(-ask(f"{kind}.logicalcpu") // (ask(f"{kind}.cpusperl2") or cpus)) for kind in kinds)
    return Topology(cpus, cpus - cores, slow, 1, max(caches, 1), nbytes)


def of_host() -> Topology:
    found = from_sysctl() if sys.platform == "darwin" else from_sysfs()
    return found or Topology(os.cpu_count() or 1)
