"""Turns the stages of a fusion into loop nests. Stages that can share their loops do."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from hlow.hlo import ops
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Computation, Node
from hlow.hlo.iteration import CONTRACTIONS, Iteration, is_pointwise, iteration, loop_limits, pads_its_input
from hlow.hlo.shapes import ceil_div, leaves
from hlow.hlo.sizes import Size
from hlow.nests import index as ix
from hlow.nests.elements import Elements, merged_indices
from hlow.nests.index import ZERO, Var
from hlow.nests.ir import Array, Load, Nest, Nests, Store
from hlow.nests.statements import halo_of, overlapping_axes, reduction_of, update_stores
from hlow.passes.fusion.config import FusionConfig
from hlow.passes.fusion.cost_model import moves_minor_axis
from hlow.passes.fusion.in_place import targets_of
from hlow.passes.layout.matmuls import as_matmul, unit_of
from hlow.target.machine import Machine
from hlow.target.matrix_units import MULTIPLY_ADD, MatrixUnit

_LOOK_BACK = 3  # how many of the latest nests a stage tries to join


def _loops(node: Node, unit: MatrixUnit | None) -> Iteration:
    """The last one of a contraction runs over its unit's words."""
    loops = iteration(node)
    return loops._replace(sizes=_in_words(loops.sizes, unit))


def _in_words(sizes: Dims, unit: MatrixUnit | None) -> Dims:
    return (*sizes[:-1], ceil_div(sizes[-1], unit.parts)) if unit and unit.parts > 1 else sizes


def _ranges(node: Node, unit: MatrixUnit | None) -> list[tuple[int, int]]:
    """The size and the limit of each loop that has more than one step."""
    pairs = zip(_loops(node, unit).sizes, _in_words(loop_limits(node), unit))
    return [(size, limit if isinstance(limit, Size) else size) for size, limit in pairs if size != 1]


def _unit(node: Node, stages: Mapping[Node, Sequence[int]], machine: Machine) -> MatrixUnit | None:
    if node.op not in CONTRACTIONS:
        return None
    unit = unit_of(node, machine)
    # An axis that counts words cannot be shared with other stages, which count elements along it.
    shares_words = unit.parts > 1 and len(stages) > 1 and len(iteration(node).sizes) - 1 in stages[node]
    return MULTIPLY_ADD[unit.total] if shares_words else unit


def _arrays(name: str, node: Node) -> list[Array]:
    names = [f"{name}.{n}" for n in range(len(leaves(node.shape)))] if node.is_tuple else [name]
    return [Array(*each, node, is_updated=node.op is ops.SCATTER) for each in zip(names, leaves(node.shape))]


class _OpenNest:
    """A nest that later stages may still join."""

    def __init__(self, arrays: dict[Node, list[Array]], ranges: Sequence[tuple[int, int]]) -> None:
        self.nest = Nest([Var(size, f"i{n}", limit) for n, (size, limit) in enumerate(ranges)])
        self.elements = Elements(arrays)
        self.is_shared = True

    def add(
        self,
        node: Node,
        unit: MatrixUnit | None,
        shared_axes: Sequence[int],
        unwritten: set[Array],
        merge: Node | None,
    ) -> bool:
        """Adds the stage, unless its loops differ or it would load something that is not yet written.

        With a `merge` of its rows, a reduction writes that instead of its own array.
        """
        nest, is_first = self.nest, not (self.nest.stores or self.nest.reductions)
        loops = _loops(node, unit)
        axes = [axis for axis, size in enumerate(loops.sizes) if size != 1]
        if _ranges(node, unit) != [(variable.extent, variable.limit) for variable in nest.variables]:
            return False
        variables = dict(zip(axes, nest.variables))
        tiled = tuple(variables[axis] for axis in shared_axes)
        reduced = frozenset(variables[axis] for axis in loops.reduced if axis in variables)
        # A transpose goes in blocks only if it is alone in its nest.
        keeps_its_order = is_pointwise(node) and not moves_minor_axis(node)
        is_shared = keeps_its_order or node.op in (ops.REDUCE, ops.MERGE_ROWS)
        if not is_first and not (is_shared and self.is_shared and tiled == nest.tiled):
            return False
        if loops.reduced and nest.reductions and reduced != nest.reduced:
            return False

        at = tuple(ix.of(variables[axis]) if axis in variables else ZERO for axis in range(len(loops.sizes)))
        if is_pointwise(node):
            array = self.elements.arrays[node][0]
            store = Store(array, at, self.elements.compute(node, at), array.end_tests(at))
            part = Nest([], stores=[store])
        elif node.op is ops.MERGE_ROWS:
            array, place = self.elements.arrays[node][0], merged_indices(node, at)
            store = Store(array, place, self.elements.at(node.operands[0], at), array.end_tests(place))
            part = Nest([], stores=[store])
        elif loops.result is None:
            part = Nest([], stores=update_stores(self.elements, node, at))
        else:
            reduction = reduction_of(self.elements, node, loops, at, unit)
            if merge:
                place = merged_indices(merge, reduction.indices)
                reduction = replace(reduction, arrays=self.elements.arrays[merge], indices=place)
            part = Nest([], reductions=[reduction])
        if not is_first and any(array in unwritten for array, _ in part.reads()):
            return False

        if is_pointwise(node):
            self.elements.known[node, at] = part.stores[0].value
        innermost = overlapping_axes(node) if node.op is ops.SCATTER else ()
        is_matmul = as_matmul(node) is not None
        has_halo = is_matmul and pads_its_input(node) and node.operands[0] not in self.elements.arrays
        self.nest = Nest(
            [variables[axis] for axis in sorted(axes, key=lambda axis: axis in innermost)],
            nest.reduced | reduced,
            frozenset(variables[axis] for axis in loops.serial if axis in variables),
            (*nest.stores, *part.stores),
            (*nest.reductions, *part.reductions),
            tiled,
            is_matmul,
            halo_of(self.elements.arrays, node, at) if has_halo else None,
        )
        self.is_shared = is_shared
        return True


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
        unit, unwritten = _unit(node, stages, machine), set()
        for candidate in reversed(opened[-_LOOK_BACK:]):
            unwritten |= {array for array, _ in candidate.nest.writes()}
            if candidate.add(node, unit, shared_axes, unwritten, merges.get(node)):
                break
        else:
            opened.append(_OpenNest(arrays, _ranges(node, unit)))
            opened[-1].add(node, unit, shared_axes, set(), merges.get(node))

    roots = body.root.operands if body.root.op is ops.TUPLE else [body.root]
    results = [arrays[r.operands[0]][r.attrs["index"]] if r not in arrays else arrays[r][0] for r in roots]
    needed, nests = set(results), []
    for each in reversed(opened):
        nest = replace(each.nest, stores=[store for store in each.nest.stores if store.array in needed])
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
    reads = [nest.reads() for nest in found.nests]
    along = [[ix.of(variable) for variable in nest.tiled] for nest in found.nests]
    allowed: dict[int, list[int]] = {}
    for number, nest in enumerate(found.nests):
        for store in nest.stores:
            if store.array not in found.results:
                continue
            result = found.results.index(store.array)
            address = store.array.address(store.indices)
            cut = [store.indices.index(index) for index in along[number] if index in store.indices]
            spoiled = {array for later in reads[number + 1 :] for array, _ in later}
            spoiled |= {
                array for array, indices in reads[number] if array.address(indices) != address or nest.serial
            }
            # An earlier nest still has other tiles to run, so it must read only within its own.
            for earlier in range(number if is_cut else 0):
                spoiled |= {
                    array
                    for array, indices in reads[earlier]
                    if array.shape != store.array.shape or [indices[d] for d in cut] != along[earlier]
                }
            fits = [n for n, array in enumerate(found.operands) if array not in spoiled]
            allowed[result] = [
                n for n in fits if found.operands[n].shape.dtype.itemsize == store.array.shape.dtype.itemsize
            ]
    return allowed
