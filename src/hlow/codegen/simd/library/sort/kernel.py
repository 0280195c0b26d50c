"""Chooses the algorithm for a sort. All of them are stable, and order positions before moving any element."""

from __future__ import annotations

from hlow.codegen.kernels import Kernel
from hlow.codegen.library.rows import RowAccess
from hlow.codegen.simd.library.sort.merge import merge_kernel
from hlow.codegen.simd.library.sort.network import network_cycles, network_kernel
from hlow.codegen.simd.library.sort.radix import radix_cycles, radix_kernel
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit
from hlow.schedule.library.rows import rows_to_sort


def key_sort_cycles(unit: Unit, rows: RowAccess) -> float:
    """Infinite for rows that are too long to sort by keys."""
    return min(network_cycles(unit.machine, rows), radix_cycles(rows))


def key_sort_kernel(unit: Unit, rows: RowAccess) -> Kernel:
    if network_cycles(unit.machine, rows) < radix_cycles(rows):
        return network_kernel(unit, rows)
    return radix_kernel(unit, rows)


def sort_kernel(unit: Unit, node: Node) -> Kernel:
    rows = RowAccess.of(node, rows_to_sort(node))
    if rows.orders and key_sort_cycles(unit, rows) < float("inf"):
        return key_sort_kernel(unit, rows)
    return merge_kernel(unit, rows)
