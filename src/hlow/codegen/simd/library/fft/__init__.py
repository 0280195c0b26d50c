"""Fourier transforms."""

from __future__ import annotations

import functools

from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.simd.library.fft import sweep, vector_passes
from hlow.codegen.simd.library.fft.arrays import Arrays
from hlow.kernel.formats import storage_type
from hlow.schedule.library import fft_tables
from hlow.schedule.simd.library.fft import Fold, FourierTransform, Sweep, Weigh


def emit(kernel: CpuKernel, schedule: FourierTransform) -> None:
    arrays = Arrays(storage_type(kernel.node.dtype.real))
    bluestein = functools.cache(fft_tables.bluestein)
    for step in schedule.steps:
        match step:
            case Sweep():
                sweep.emit(Task(kernel, "fft"), arrays, step)
            case Fold():
                vector_passes.fold(Task(kernel, "fft_fold"), arrays, step, schedule.lanes)
            case Weigh():
                chirp, spectrum = bluestein(*step.bluestein_lengths, step.inverse)
                weights = chirp if step.table == "chirp" else spectrum
                vector_passes.weigh(Task(kernel, "fft_weigh"), arrays, step, schedule.lanes, weights)
