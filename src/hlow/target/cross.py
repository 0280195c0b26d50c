"""Descriptions of the processors that hlow compiles for from any host."""

from __future__ import annotations

from hlow.target.machine import Machine


def _features(names: str) -> frozenset[str]:
    return frozenset(names.split())


# What a target's name may add, as in aarch64+dotprod. They are LLVM's names too.
OPTIONAL_FEATURES = {"aarch64": ("dotprod", "i8mm", "bf16")}

MACHINES = {
    "aarch64": Machine("aarch64-unknown-linux-gnu", "generic", _features("neon fp-armv8"), 16, 32),
    # The V extension promises 128 bits to a register. The code is right on longer ones too.
    "riscv64": Machine("riscv64-unknown-linux-gnu", "generic-rv64", _features("m a f d c v"), 16, 32),
    # This HVX has only integers. Other vectors live in pairs of general registers.
    "hexagon": Machine(
        "hexagon-unknown-linux-musl",
        "hexagonv66",
        _features("hvxv66 hvx-length128b"),
        vector_bytes=8,
        vector_registers=16,
        cores=2,
        integer_vector_bytes=128,
    ),
    "wasm32": Machine("wasm32-unknown-unknown", "generic", _features("simd128"), 16, 16, cores=2),
}
