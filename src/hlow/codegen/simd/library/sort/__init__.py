"""Sorts and top-k."""

from __future__ import annotations

from hlow.codegen.library.rows import RowAccess
from hlow.codegen.simd.library.sort import merge, network, radix, tournament
from hlow.codegen.simd.library.tasks import NewTask
from hlow.hlo.ir import Node
from hlow.schedule.base import Schedule
from hlow.schedule.simd.library.sort import MergeSort, RadixSort, SortingNetwork, Tournament


def emit(new_task: NewTask, node: Node, schedule: Schedule) -> None:
    match schedule:
        case MergeSort(rows):
            merge.emit(new_task("sort_merge"), RowAccess.of(node, rows), schedule)
        case SortingNetwork(rows):
            network.emit(new_task("sort_network"), RowAccess.of(node, rows), schedule)
        case RadixSort(rows, chunks=1):
            radix.emit(new_task("sort_radix"), RowAccess.of(node, rows), schedule)
        case RadixSort(rows):
            radix.emit_chunked(new_task, RowAccess.of(node, rows), schedule)
        case Tournament(rows):
            tournament.emit(new_task, RowAccess.of(node, rows), schedule)
        case _:
            raise AssertionError(f"no emitter for {schedule}")
