"""Descriptions of CPUs: the host, and the x86 generations that it can stand in for."""

from __future__ import annotations

import functools

import llvmlite.binding as llvm

from hlow.errors import HlowError
from hlow.target import amx_state, topology
from hlow.target.machine import MOST_CORES, Machine

_V1 = frozenset({"sse", "sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AVX512_EXTRAS = "vnni", "bf16", "vbmi", "vbmi2", "ifma", "bitalg", "vpopcntdq"
_V4_WITH_UNITS = _V4 | {"gfni", *(f"avx512{name}" for name in _AVX512_EXTRAS)}
X86_CHIPS = {
    "x86-64": _V1,
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": _V4,
    "haswell": _V3,
    "skylake-avx512": _V4,
    "znver4": _V4_WITH_UNITS | {"sse4a"},
    "sapphirerapids": _V4_WITH_UNITS | {"avxvnni", "avx512fp16", "amx-tile", "amx-int8", "amx-bf16"},
}


@functools.cache
def _cores() -> topology.Topology:
    """The machine's and not the process's, so that affinity makes no new entry in the cache."""
    found = topology.of_host()
    cores = min(max(found.cores, 2), MOST_CORES)
    # Of more hardware threads than a pool can use, those left out are the siblings.
    siblings = max(found.smt_siblings - max(found.cores - cores, 0), 0)
    return found._replace(cores=cores, smt_siblings=siblings)


def _describe(chip: str, features: frozenset[str], l1: int, l2: int) -> Machine:
    triple = llvm.get_process_triple()
    if features >= _V4:
        width, registers = 64, 32
    elif triple.startswith("x86"):
        width, registers = 32 if "avx2" in features else 16, 16
    else:
        width, registers = 16, 32
    return Machine(triple, chip, features, width, registers, l1, l2, **_cores()._asdict())


@functools.cache
def host() -> Machine:
    """Programs are compiled, fetched and loaded for this, so it has AMX only if the process may use that."""
    try:
        features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:  # LLVM cannot list them on every system.
        features = frozenset()
    if "amx-tile" in features and not amx_state.request():
        features = frozenset(name for name in features if not name.startswith("amx"))
    l1, l2 = topology.cache_bytes(1, 32 << 10), min(topology.cache_bytes(2, 512 << 10), 2 << 20)
    return _describe(llvm.get_host_cpu_name(), features, l1, l2)


@functools.cache
def named(chip: str) -> Machine:
    """A generation of chips, if the host can run its code."""
    known = X86_CHIPS if host().triple.startswith("x86") else {}
    if chip not in known:
        raise HlowError(f"unknown CPU {chip!r}; known here: {', '.join(known) or 'only the host'}")
    if missing := known[chip] - host().features:
        raise HlowError(f"this machine cannot run code for {chip}: it lacks {', '.join(sorted(missing))}")
    # Caches decide the order of sums, so these are the usual ones of that generation, and not the host's.
    if "amx-tile" in known[chip]:
        return _describe(chip, known[chip], 48 << 10, 2 << 20)
    return _describe(chip, known[chip], 32 << 10, 1 << 20 if known[chip] >= _V4 else 512 << 10)
