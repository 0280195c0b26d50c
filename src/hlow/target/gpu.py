"""Descriptions of GPUs and OpenCL devices.

These are typical figures for a chip. A back end that can ask the device puts in the real ones, with
`dataclasses.replace`.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlow.errors import HlowError
from hlow.target.machine import Machine

ALIGNMENT = 16  # bytes, of every buffer and every array in shared memory
NARROWEST_TILE = 8  # neighbouring elements; memory is fetched in pieces of 32 bytes
BLOCK_ELEMENTS = 8192  # one block gets through these in about the time of a launch


@dataclass(frozen=True, kw_only=True)
class Gpu(Machine):
    """`vector_bytes` is one thread's widest load, and `vector_registers` its most 32-bit registers."""

    kind: str  # of the target
    warp: int  # threads to a warp or wavefront
    multiprocessors: int
    shared_bytes: int  # that a block may declare
    max_threads: int = 1024  # in a block
    max_buffers: int = 256  # that one launch can be given
    has_shuffles: bool = True
    has_f64: bool = True
    has_tensor_cores: bool = False  # `Grid.mma` and `Grid.load_matrices`
    has_cooperative_launch: bool = True

    @property
    def has_fma(self) -> bool:
        return True


# Chip -> multiprocessors, and the first PTX version that has it and all that we use.
_NVIDIA = {
    "sm_70": (80, 70),
    "sm_75": (40, 70),
    "sm_80": (108, 70),
    "sm_86": (84, 71),
    "sm_87": (16, 74),
    "sm_89": (128, 78),
    "sm_90": (132, 78),
    "sm_100": (148, 86),
    "sm_120": (170, 87),
}
# Chip -> compute units, and the width of a wavefront.
_AMD = {"gfx90a": (104, 64), "gfx942": (304, 64), "gfx1100": (96, 32)}

CHIPS = {"cuda": tuple(_NVIDIA), "rocm": tuple(_AMD)}


def _check(kind: str, chip: str) -> None:
    if chip not in CHIPS[kind]:
        raise HlowError(f"unknown {kind} chip {chip!r}; known: {', '.join(CHIPS[kind])}")


def nvidia(chip: str) -> Gpu:
    _check("cuda", chip)
    multiprocessors, ptx = _NVIDIA[chip]
    return Gpu(
        "nvptx64-nvidia-cuda",
        chip,
        frozenset({f"ptx{ptx}"}),
        vector_bytes=16,
        vector_registers=255,
        kind="cuda",
        warp=32,
        multiprocessors=multiprocessors,
        shared_bytes=48 << 10,
        has_tensor_cores=int(chip.removeprefix("sm_")) >= 80,
    )


def amd(chip: str) -> Gpu:
    _check("rocm", chip)
    compute_units, wavefront = _AMD[chip]
    return Gpu(
        "amdgcn-amd-amdhsa",
        chip,
        frozenset({f"wavefrontsize{wavefront}"}),
        vector_bytes=16,
        vector_registers=256,
        kind="rocm",
        warp=wavefront,
        multiprocessors=compute_units,
        shared_bytes=64 << 10,
    )


def opencl() -> Gpu:
    """A modest OpenCL 1.2 device. Its `warp` only guides how neighbouring threads share out memory."""
    return Gpu(
        "opencl",
        "generic",
        frozenset(),
        vector_bytes=16,
        vector_registers=128,
        kind="opencl",
        warp=32,
        multiprocessors=16,
        shared_bytes=32 << 10,
        max_threads=256,
        max_buffers=60,  # a pointer and an offset for each fit in the 1024 bytes that every device takes
        has_shuffles=False,
        has_cooperative_launch=False,
    )
