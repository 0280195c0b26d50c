"""Share out a scatter of many updates into a small array: each core gets a run of them and a copy to fill."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.attributes import IndexingDims, Padding
from hlow.hlo.combiners import plain_ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Module, Node, Op
from hlow.hlo.rewrite import rewrite_ops
from hlow.hlo.shapes import ceil_div
from hlow.hlo.sizes import greatest
from hlow.passes.fold import splat_value
from hlow.target.machine import NOMINAL_CORES, Machine

_LEAST_UPDATES = 1 << 15
# For each element of each copy. Single elements are updated without vectors, so fewer of them repay a copy.
_ROW_UPDATES, _ELEMENT_UPDATES = 4, 1
_LEAST_RUN = 16
_SPARE_COPY = 4  # times as many updates
_GENEROUS_BOUND = 16  # times the real number of updates, where that varies


def _identity(op: Op, x: Node) -> float | None:
    if not (x.dtype.is_integer or x.dtype.is_float and not x.dtype.is_narrow_float):
        return None
    if op is ops.ADD:
        return -0.0 if x.dtype.is_float else 0
    low, high = x.dtype.bounds
    return {ops.MAXIMUM: low, ops.MINIMUM: high}.get(op)


def _in_runs(x: Node, count: int, fill: float) -> Node:
    edges = [Padding(0, -x.dims[0] % count), *[Padding()] * (x.rank - 1)]
    padded = build.pad(x, build.constant(fill, x.dtype), edges)
    return build.split_axis(padded, 0, count)


def _varying_count(starts: Node) -> int | None:
    """The `Size` from which padding has dropped the updates, if there is one."""
    if starts.op is not ops.MASK or len(starts.operands) == 1 or starts.attrs["dimension"] != 0:
        return None
    fill = splat_value(starts.operands[2])
    return starts.attrs["size"] if fill is not None and fill < 0 else None


def _real_ones_in_runs(starts: Node, updates: Node, count: int) -> tuple[Node, Node]:
    """Equal runs of the real updates, whose loops stop at their end. What fills up the last is dropped."""
    _, real, dropped = starts.operands
    run = ceil_div(starts.attrs["size"], count)

    def split(x: Node, fill: Node) -> Node:
        edges = [Padding(0, count * greatest(run) - x.dims[0]), *[Padding()] * (x.rank - 1)]
        return build.make(ops.SPLIT_ROWS, build.pad(x, fill, edges), dimension=0, sizes=(count, run))

    length = (Term(real) + (count - 1)) / count
    runs = build.make(ops.MASK, split(starts, dropped), length.node, dropped, dimension=1, size=run)
    return runs, split(updates, build.constant(0, updates.dtype))


def _privatised(node: Node, machine: Machine) -> Node | None:
    (target, starts, updates), dims = node.operands, node.indexing_dims
    needed = _ROW_UPDATES if any(updates.dims[d] > 1 for d in dims.window) else _ELEMENT_UPDATES
    repaid = updates.array.size // (needed * target.array.size)
    if varies := _varying_count(starts) is not None:
        repaid //= _GENEROUS_BOUND
    count = min(machine.cores, repaid)
    if target.dtype.is_float:
        # The copies decide the order of the sums, so their number is the same on every machine. Those
        # that two cores have no use for must cost them little.
        count = max(min(2, repaid), min(2 * NOMINAL_CORES, repaid // _SPARE_COPY))
    leads = updates.rank and 0 not in dims.window and dims.index_vector_dim > 0 and not dims.operand_batch
    found = plain_ops(node.attrs["to_apply"])
    if count < 2 or not leads or updates.dims[0] < _LEAST_RUN * count or not found:
        return None
    (op,) = found
    if (identity := _identity(op, target)) is None:
        return None
    window, collapsed, index_map = (
        tuple(d + 1 for d in each) for each in (dims.window, dims.collapsed, dims.index_map)
    )
    batched = IndexingDims(window, collapsed, index_map, dims.index_vector_dim + 1, (0,), (0,))
    if varies:
        runs = _real_ones_in_runs(starts, updates, count)
    else:
        runs = _in_runs(starts, count, 0), _in_runs(updates, count, identity)
    blank = build.full((count, *target.dims), identity, target.dtype)
    copies = build.make(ops.SCATTER, blank, *runs, dims=batched, to_apply=node.attrs["to_apply"])
    return build.make(op, target, build.reduce(op, copies, identity, [0]))


def privatise_scatters(module: Module, machine: Machine) -> Module:
    def rule(node: Node) -> Node | None:
        is_long = not node.is_tuple and node.operands[2].array.size >= _LEAST_UPDATES
        if not is_long:
            return None
        # Runs along any other padded axis would be mostly padding.
        is_plain = not module.varying or _varying_count(node.operands[1]) is not None
        return _privatised(node, machine) if is_plain else None

    return rewrite_ops(module, [ops.SCATTER], rule)
