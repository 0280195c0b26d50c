"""Sorts and top-k."""

from __future__ import annotations

from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.library.rows import RowAccess
from hlow.codegen.simd.library.sort import merge, network, radix, tournament
from hlow.schedule.simd.library.sort import MergeSort, RadixSort, SortingNetwork, Tournament


def emit(kernel: CpuKernel, schedule: MergeSort | SortingNetwork | RadixSort | Tournament) -> None:
    rows = RowAccess(node=kernel.node, **vars(schedule.rows))
    match schedule:
        case MergeSort(chunk_bits=None):
            merge.emit(Task(kernel, "sort_merge"), rows, schedule)
        case MergeSort():
            merge.emit_chunked(kernel, rows, schedule)
        case SortingNetwork():
            network.emit(Task(kernel, "sort_network"), rows, schedule)
        case RadixSort(chunks=1):
            radix.emit(Task(kernel, "sort_radix"), rows, schedule)
        case RadixSort():
            radix.emit_chunked(kernel, rows, schedule)
        case Tournament():
            tournament.emit(kernel, schedule)
        case _:
            raise AssertionError(f"no emitter for {schedule}")
