"""Top-k on the sorting network, in O(n log² k).

Runs of k items are sorted up and down in turn. The lesser of each pair across two such runs are the best k
of both, and need only one merge, so each round halves what is left of a tile.
"""

from __future__ import annotations

from hlow.codegen.library.rows import RowAccess
from hlow.codegen.simt.kernels import GridKernel
from hlow.codegen.simt.library.blocks import next_power_of_two
from hlow.codegen.simt.library.sort import ASCENDING, Network, Step, Stored, Sweep, sorting_steps
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div
from hlow.kernel.ir import Unit
from hlow.schedule.library.rows import rows_of_top_k


def _selecting_steps(kept: int, span: int) -> list[Step]:
    """Leaves the best `kept` of each `span` items at its start, in order."""
    bits, rounds = kept.bit_length() - 1, (span // kept).bit_length() - 1
    steps = list(sorting_steps(bits, bits if rounds else ASCENDING))
    for gap in range(1, rounds + 1):
        steps.append(Step(bits, ASCENDING, gap - 1))
        steps += [Step(bit, bits + gap if gap < rounds else ASCENDING, gap) for bit in reversed(range(bits))]
    return steps


def topk_kernel(unit: Unit, node: Node) -> GridKernel:
    network = Network(unit, RowAccess.of(node, rows_of_top_k(node)))
    kept, length, tile = next_power_of_two(network.rows.kept), network.rows.length, network.largest_tile
    if kept > tile // 4:
        return network.sort()
    source: Stored | None = None
    while length > tile:
        tiles = ceil_div(length, tile)
        target = network.workspace(tiles * kept)
        network.sweep(Sweep(_selecting_steps(kept, tile), tiles * tile, source, target, kept=kept))
        source, length = target, target.length
    span = next_power_of_two(length)
    network.sweep(Sweep(_selecting_steps(kept, span), span, source, None, kept=kept))
    return network.kernel
