"""Turns the stages of a fusion into loop nests. Stages that can share their loops do."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import replace

from hlow.hlo import ops
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Computation, Node
from hlow.hlo.iteration import CONTRACTIONS, is_pointwise, iteration, loop_limits, pads_its_input
from hlow.hlo.shapes import ArrayShape, ceil_div, leaves
from hlow.hlo.sizes import Size
from hlow.nests import index as ix
from hlow.nests.elements import Elements, merged_indices
from hlow.nests.index import ZERO, Index, Var
from hlow.nests.ir import Array, Expr, Indices, Load, Nest, Nests, Reduction, Store
from hlow.nests.statements import halo_of, overlapping_axes, reduction_of, update_stores
from hlow.passes.fusion.config import FusionConfig
from hlow.passes.fusion.cost_model import moves_minor_axis
from hlow.passes.fusion.in_place import targets_of
from hlow.passes.layout.matmuls import as_matmul, unit_of
from hlow.target.machine import Machine
from hlow.target.matrix_units import MULTIPLY_ADD, MatrixUnit

_LOOK_BACK = 3  # how many of the latest nests a stage tries to join


def _in_words(sizes: Dims, unit: MatrixUnit | None) -> Dims:
    return (*sizes[:-1], ceil_div(sizes[-1], unit.parts)) if unit and unit.parts > 1 else sizes


class _StageLoops:
    """The last loop of a contraction runs over its unit's words."""

    def __init__(self, node: Node, unit: MatrixUnit | None, shared_axes: Sequence[int]) -> None:
        self.node, self.unit, self.shared_axes = node, unit, shared_axes
        loops = iteration(node)
        self.loops = loops._replace(sizes=_in_words(loops.sizes, unit)) if unit else loops
        sizes, limits = self.loops.sizes, _in_words(node.attrs.get("loop_limits") or loops.sizes, unit)
        # The loops that have more than one step, and the size and the limit of each.
        self.axes = [axis for axis, size in enumerate(sizes) if size != 1]
        self.ranges = [(sizes[a], limits[a] if isinstance(limits[a], Size) else sizes[a]) for a in self.axes]
        self.is_pointwise = is_pointwise(node)
        # A transpose goes in blocks only if it is alone in its nest.
        keeps_its_order = self.is_pointwise and not moves_minor_axis(node)
        self.can_share = keeps_its_order or node.op in (ops.REDUCE, ops.MERGE_ROWS)


def _unit(node: Node, stages: Mapping[Node, Sequence[int]], machine: Machine) -> MatrixUnit | None:
    if node.op not in CONTRACTIONS:
        return None
    unit = unit_of(node, machine)
    # An axis that counts words cannot be shared with other stages, which count elements along it.
    shares_words = unit.parts > 1 and len(stages) > 1 and len(iteration(node).sizes) - 1 in stages[node]
    return MULTIPLY_ADD[unit.total] if shares_words else unit


def _arrays(name: str, node: Node) -> list[Array]:
    is_updated = node.op is ops.SCATTER
    if not node.is_tuple:
        return [Array(name, node.array, node, is_updated=is_updated)]
    return [Array(f"{name}.{n}", x, node, is_updated=is_updated) for n, x in enumerate(leaves(node.shape))]


class _OpenNest:
    """A nest that later stages may still join."""

    def __init__(self, arrays: dict[Node, list[Array]], first: _StageLoops, merge: Node | None) -> None:
        self._first, self._elements = first, Elements(arrays)
        self._variables = [Var(size, f"i{n}", limit) for n, (size, limit) in enumerate(first.ranges)]
        self._tiled = self._along(first, first.shared_axes)
        self._reduced = frozenset(self._along(first, first.loops.reduced))
        self._stores: list[Store] = []
        self._reductions: list[Reduction] = []
        self._checked: set[Expr] = set()  # They load only what earlier nests wrote.
        self.written: set[Array] = set()
        self._take(first, self._statements(first, merge))

    def _along(self, stage: _StageLoops, axes: Sequence[int]) -> tuple[Var, ...]:
        return tuple([self._variables[stage.axes.index(axis)] for axis in axes if axis in stage.axes])

    def _point(self, stage: _StageLoops) -> Indices:
        point = [ZERO] * len(stage.loops.sizes)
        for axis, variable in zip(stage.axes, self._variables):
            point[axis] = ix.of(variable)
        return tuple(point)

    def _statements(self, stage: _StageLoops, merge: Node | None) -> Nest:
        """With a `merge` of its rows, a reduction writes that instead of its own array."""
        node, elements, at = stage.node, self._elements, self._point(stage)
        array = elements.arrays[node][0]
        if stage.is_pointwise:
            return Nest([], stores=[Store(array, at, elements.compute(node, at), array.end_tests(at))])
        if node.op is ops.MERGE_ROWS:
            place = merged_indices(node, at)
            return Nest(
                [], stores=[Store(array, place, elements.at(node.operands[0], at), array.end_tests(place))]
            )
        if stage.loops.result is None:
            return Nest([], stores=update_stores(elements, node, at))
        reduction = reduction_of(elements, node, stage.loops, at, stage.unit)
        if merge:
            place = merged_indices(merge, reduction.indices)
            reduction = replace(reduction, arrays=elements.arrays[merge], indices=place)
        return Nest([], reductions=[reduction])

    def _take(self, stage: _StageLoops, part: Nest) -> None:
        if stage.is_pointwise:
            self._elements.remember(stage.node, part.stores[0].indices, part.stores[0].value)
        self._stores += part.stores
        self._reductions += part.reductions
        self.written.update([array for array, _ in part.writes()])

    def add(self, stage: _StageLoops, merge: Node | None, later: Sequence[_OpenNest]) -> bool:
        """Adds the stage, unless its loops differ or it would load something that is not yet written."""
        if not (stage.can_share and self._first.can_share and stage.ranges == self._first.ranges):
            return False
        reduced = frozenset(self._along(stage, stage.loops.reduced))
        reduces_otherwise = stage.loops.reduced and self._reductions and reduced != self._reduced
        if reduces_otherwise or self._along(stage, stage.shared_axes) != self._tiled:
            return False
        part = self._statements(stage, merge)
        fresh = part.expressions_beyond(self._checked)
        loaded = {expr.array for expr in fresh if isinstance(expr, Load)}
        if not all(loaded.isdisjoint(each.written) for each in (self, *later)):
            return False
        self._checked.update(fresh)
        self._reduced |= reduced
        self._take(stage, part)
        return True

    def closed(self, needed: Container[Array]) -> Nest:
        """Without the stores that are not needed. A stage that could not share its loops is the only one."""
        first, node, arrays = self._first, self._first.node, self._elements.arrays
        innermost = overlapping_axes(node) if node.op is ops.SCATTER else ()
        is_matmul = as_matmul(node) is not None
        has_halo = is_matmul and pads_its_input(node) and node.operands[0] not in arrays
        return Nest(
            list(self._along(first, sorted(first.axes, key=lambda axis: axis in innermost))),
            self._reduced,
            frozenset(self._along(first, first.loops.serial)),
            [store for store in self._stores if store.array in needed],
            tuple(self._reductions),
            self._tiled,
            is_matmul,
            halo_of(arrays, node, self._point(first)) if has_halo else None,
        )


def _needs_no_loops(merge: Node, body: Computation, stages: Container[Node]) -> bool:
    """Whether it merges the rows of a reduction, which could as well write them where they belong."""
    if merge.op is not ops.MERGE_ROWS or (x := merge.operands[0]) not in stages or is_pointwise(x):
        return False
    axes = iteration(x).result
    if axes is None or body.users[x] != [merge] or body.root is x:
        return False
    limits = tuple(loop_limits(x)[axis] for axis in axes)
    # A register tile writes whole vectors, which would reach into the next row.
    overshoots = as_matmul(x) and isinstance([limit for limit in limits if limit != 1][-1], Size)
    return limits == loop_limits(merge) and not overshoots


def build_nests(fusion: Node, machine: Machine) -> Nests:
    """The machine only lends its matrix units."""
    body, stages = fusion.attrs["to_apply"], FusionConfig.of(fusion).stages
    arrays = {node: _arrays(f"arg{n}", node) for n, node in enumerate(body.parameters)}
    arrays |= {node: _arrays(f"{node.op.name.replace('-', '_')}{n}", node) for n, node in enumerate(stages)}
    opened: list[_OpenNest] = []
    merges = {node.operands[0]: node for node in stages if _needs_no_loops(node, body, stages)}
    for node, shared_axes in stages.items():
        if node in merges.values():
            continue
        stage, merge = _StageLoops(node, _unit(node, stages, machine), shared_axes), merges.get(node)
        for number in reversed(range(len(opened))[-_LOOK_BACK:]):
            if opened[number].add(stage, merge, opened[number + 1 :]):
                break
        else:
            opened.append(_OpenNest(arrays, stage, merge))

    roots = body.root.operands if body.root.op is ops.TUPLE else [body.root]
    results = [arrays[r.operands[0]][r.attrs["index"]] if r not in arrays else arrays[r][0] for r in roots]
    needed, nests = set(results), []
    for each in reversed(opened):
        nest = each.closed(needed)
        needed.update(array for array, _ in nest.reads())
        if nest.stores or nest.reductions:
            nests.append(nest)
    updates = {
        results.index(array): operand.attrs["number"]
        for node in stages
        for array, operand in zip(arrays[node], targets_of(node))
    }
    return Nests(nests[::-1], [arrays[parameter][0] for parameter in body.parameters], results, updates)


def adding_shares(
    nest: Nest, shares: Mapping[Array, Array], tiled: Sequence[Var], chunks: int | None = None
) -> Nest:
    """Split-K: the nest that makes each of this one's totals out of its shares, one for each chunk.

    `chunks` is how many there really are, if that is a `Size`.
    """
    (most,) = {array.shape.dims[0] for array in shares.values()}
    chunk = Var(most, "chunk", chunks)
    reductions = [
        replace(each, values=[Load(shares[total], (ix.of(chunk), *each.indices)) for total in each.arrays])
        for each in nest.reductions
    ]
    return Nest([chunk, *nest.kept], frozenset({chunk}), reductions=reductions, tiled=tuple(tiled))


def reusable_operands(found: Nests, is_cut: bool) -> dict[int, list[int]]:
    """For each result, the operands that no nest can read once the result has been written on top of them."""
    operands = {array: n for n, array in enumerate(found.operands)}
    results = {array: n for n, array in reversed(list(enumerate(found.results)))}
    reads = [[read for read in nest.reads() if read[0] in operands] for nest in found.nests]
    last_reader = {array: number for number, each in enumerate(reads) for array, _ in each}
    along = [[ix.of(variable) for variable in nest.tiled] for nest in found.nests]

    def fitting(number: int, shape: ArrayShape, address: Index, indices: Indices) -> list[int]:
        itemsize, is_serial = shape.dtype.itemsize, bool(found.nests[number].serial)
        spare = {
            x for x in operands if x.shape.dtype.itemsize == itemsize and last_reader.get(x, 0) <= number
        }
        spare -= {
            x for x, place in reads[number] if x in spare and (is_serial or x.address(place) != address)
        }
        # An earlier nest still has other tiles to run, so it must read only within its own.
        cut = [indices.index(index) for index in along[number] if index in indices]
        for earlier in range(number if is_cut and spare else 0):
            spare -= {
                x
                for x, place in reads[earlier]
                if x.shape != shape or [place[d] for d in cut] != along[earlier]
            }
        return sorted([operands[x] for x in spare])

    allowed: dict[int, list[int]] = {}
    alike: dict[Hashable, list[int]] = {}
    for number, nest in enumerate(found.nests):
        for array, indices, _, _ in nest.stores:
            if array in results:
                if (key := (number, array.shape, indices)) not in alike:
                    alike[key] = fitting(number, array.shape, array.address(indices), indices)
                allowed[results[array]] = alike[key]
    return allowed
