"""Fourier transforms."""

from __future__ import annotations

from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.simd.library.fft import sweep, vector_passes
from hlow.codegen.simd.library.fft.arrays import Arrays
from hlow.kernel.formats import storage_type
from hlow.schedule.simd.library.fft import Fold, FourierTransform, Rearrange, Sweep, Weigh


def emit(kernel: CpuKernel, schedule: FourierTransform) -> None:
    arrays = Arrays(storage_type(kernel.node.dtype.real))
    for step in schedule.steps:
        match step:
            case Sweep():
                sweep.emit(Task(kernel, "fft"), arrays, step)
            case Fold():
                vector_passes.fold(Task(kernel, "fft_fold"), arrays, step, schedule.lanes)
            case Weigh():
                vector_passes.weigh(Task(kernel, "fft_weigh"), arrays, step, schedule.lanes)
            case Rearrange():
                vector_passes.rearrange(Task(kernel, "fft_rearrange"), arrays, step)
