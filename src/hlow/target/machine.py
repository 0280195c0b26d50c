"""What the compiler knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass, fields

# Where the way that work is cut up decides the order of a sum, it is cut up for this many cores on every
# machine. Each gets several tasks, so many more cores than this stay busy.
NOMINAL_CORES = 8

MOST_CORES = 256  # that work is cut up for, and that a pool has threads for

# Waking another thread does not pay for less work than this, in rough cycles.
PARALLEL_CYCLES = 12_000

LINE_BYTES = 64  # of a cache


@dataclass(frozen=True)
class Machine:
    triple: str
    chip: str
    features: frozenset[str]  # LLVM's names, for those that are present
    vector_bytes: int
    vector_registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    cores: int = 8  # what work is cut up for, where that changes no result; each hardware thread counts
    integer_vector_bytes: int = 0  # of a wider unit that has only integers of up to 32 bits
    # How the cores are arranged. Like their number, this may decide no result.
    smt_siblings: int = 0  # those of `cores` that are not a physical core's first hardware thread
    slow_cores: int = 0  # the efficiency cores of a chip that has several kinds
    numa_nodes: int = 1
    shared_caches: int = 1  # of the last level, each for some of the cores
    shared_cache_bytes: int = 0  # of one of those; zero if there is none, or it is unknown

    def description(self) -> str:
        """The same text for equal machines, in any process."""
        values = (getattr(self, field.name) for field in fields(self))
        return repr([sorted(x) if isinstance(x, frozenset) else x for x in values])

    def arrangement(self) -> str:
        """Its cores, in words."""
        physical = self.cores - self.smt_siblings
        parts = [f"{physical} core{'s' * (physical > 1)}"]
        if self.slow_cores:
            parts[0] += f" ({physical - self.slow_cores} fast, {self.slow_cores} slow)"
        if self.smt_siblings:
            parts.append(f"{self.cores} hardware threads")
        if self.shared_cache_bytes:
            several = f"{self.shared_caches} x " * (self.shared_caches > 1)
            parts.append(f"{several}{self.shared_cache_bytes / 2**20:g} MiB of shared cache")
        if self.numa_nodes > 1:
            parts.append(f"{self.numa_nodes} NUMA nodes")
        return ", ".join(parts)

    def lanes(self, itemsize: int, is_integer: bool = False) -> int:
        if is_integer and itemsize <= 4 and self.integer_vector_bytes:
            return self.integer_vector_bytes // itemsize
        return max(self.vector_bytes // itemsize, 1)

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def has_cheap_masks(self) -> bool:
        return self.has("avx512f")

    @property
    def has_free_masked_loads(self) -> bool:
        """On Intel's cores one takes a turn on a port that also multiplies."""
        return self.has_cheap_masks and "znver" in self.chip

    @property
    def has_slow_subnormals(self) -> bool:
        """AMD's cores multiply them at full speed."""
        return "znver" not in self.chip

    @property
    def has_wide_second_cache(self) -> bool:
        """It gives a line on every cycle, so even a low register tile never waits for its panel."""
        return self.chip == "znver5"

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.triple.startswith(("x86", "wasm", "hexagon", "portable"))


def allows_unaligned(machine: Machine) -> bool:
    """Whether an ordinary load or store works at any address."""
    return machine.triple.startswith(("x86", "aarch64", "arm64"))
