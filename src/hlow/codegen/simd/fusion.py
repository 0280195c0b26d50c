"""A fusion's kernel: a task runs every nest on one tile, and what passes between nests stays in scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from hlow.codegen.kernels import MEMO_BYTES, Kernel, Task, Workspace
from hlow.codegen.simd.axes import Axis, Loops, blocks
from hlow.codegen.simd.dot_products import DotProductEmitter
from hlow.codegen.simd.halo import with_halo_copied
from hlow.codegen.simd.loops import NestEmitter
from hlow.codegen.simd.matmul import MatmulEmitter, MatmulOrder, Memory
from hlow.codegen.simd.points import Site
from hlow.codegen.simd.tiling import Tiling, choose_tiling, nest_cycles
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, row_major_strides
from hlow.kernel import formats
from hlow.kernel.ir import I64, Unit, Value
from hlow.nests import index as ix
from hlow.nests.build import build_nests, overwritable
from hlow.nests.index import Var
from hlow.nests.ir import Array, Load, Nest, variables_of
from hlow.target.machine import NOMINAL_CORES

_FEWEST_CORES = 2
_REGISTER_BYTES = 64  # an array this small goes on the stack, from where LLVM can promote it

Locator = Callable[[Task], Value]


class _Scratch:
    """Hands out a task's scratch. What is released is reused for the next request that fits it."""

    def __init__(self, task: Task) -> None:
        self.task, self.used = task, 0
        self.released: list[tuple[int, int]] = []

    def take(self, nbytes: int, is_lasting: bool = False) -> tuple[int, int]:
        nbytes = -(-nbytes // 64) * 64
        fitting = [piece for piece in self.released if nbytes <= piece[0] <= 4 * nbytes and not is_lasting]
        if fitting:
            self.released.remove(min(fitting))
            return min(fitting)
        self.used += nbytes
        return nbytes, self.used - nbytes

    def pointer(self, piece: tuple[int, int]) -> Value:
        return self.task.scratch(piece[1], piece[0])


def _position(nest: Nest) -> ix.Index:
    return ix.combine(map(ix.of, nest.variables), row_major_strides(tuple(v.extent for v in nest.variables)))


def _in_scratch(nests: Sequence[Nest], locators: dict[Array, Locator]) -> set[Array]:
    return {array for nest in nests for array, _ in nest.writes() if array not in locators}


class _Launch:
    """With `like`, the orders of another tiling, its matmuls sum as they do there."""

    def __init__(
        self,
        task: Task,
        nests: Sequence[Nest],
        locators: dict[Array, Locator],
        tiling: Tiling,
        like: Sequence[Hashable] = (),
    ) -> None:
        self.b, self.nests, self.locators, self.tiling, self.like = task, nests, locators, tiling, like
        self.scratch = _Scratch(task)
        self.inner = _in_scratch(nests, locators)
        self.orders: list[Hashable] = []  # for each nest, all that decides its bits
        self._is_rehearsal = False
        self.busiest = max(range(len(nests)), key=lambda n: nest_cycles(nests[n], task.machine))
        self.memo_slots = 0
        self.final_sums: list[Nest] = []

    def rehearse(self) -> list[Hashable]:
        """Makes every decision, but emits no nest."""
        self._is_rehearsal = True
        self.emit()
        return self.orders

    def emit(self) -> None:
        b, tiling = self.b, self.tiling
        coordinates, rest = {}, b.number
        for axis in reversed(tiling.order):
            count = tiling.tasks(axis)
            coordinates[axis] = b.op("urem", rest, count) if count > 1 else b.constant(0)
            rest = b.op("udiv", rest, count)
        self.coordinates, parts = coordinates, []
        for axis, extent in enumerate(tiling.extents):
            span = tiling.sizes[axis] * (tiling.chunk_tiles if axis == tiling.summed else 1)
            whole = Axis.whole(Var(extent))
            parts.append(whole.part(b, coordinates[axis] * span, span) if span < extent else whole)
        if tiling.summed is None:
            self._tile(parts, None)
        else:
            chunk = parts[tiling.summed]
            with blocks(b, chunk, tiling.sizes[tiling.summed]) as parts[tiling.summed]:
                self._tile(parts, b.coerce(parts[tiling.summed].start, I64) > chunk.start)
        b.launch(math.prod(map(tiling.tasks, tiling.order)), tiling.cycles)

    def _tile(self, parts: Sequence[Axis], resume: Value | None) -> None:
        b, summed = self.b, self.tiling.summed
        reads = [[array for array, _ in nest.reads()] for nest in self.nests]
        last_use = {array: n for n, arrays in enumerate(reads) for array in arrays}
        pointers = {array: self.locators[array](b) for array in last_use if array in self.locators}
        pieces: dict[Array, tuple[int, int]] = {}
        for number, nest in enumerate(self.nests):
            b.origin = nest.origin
            for array, indices in nest.writes():
                if array in self.inner:
                    pointers[array] = self._allocate(array, indices, dict(zip(nest.tiled, parts)), pieces)
                else:
                    pointers[array] = self.locators[array](b)
            is_partial = summed is not None and nest.tiled[summed] in nest.reduced
            own = {**pointers, **self._partial_results(nest)} if is_partial else dict(pointers)
            brief: list[tuple[int, int]] = []
            memory = self._matmul_memory(nest, brief) if nest.is_matmul else None
            if memory and nest.halo:
                nest = with_halo_copied(b, nest, dict(zip(nest.tiled, parts)), own, memory.brief)
            loops = Loops(b, nest, dict(zip(nest.tiled, parts)))
            site = Site(b, loops, own, b.mark())
            self._plan_prefetches(site, number)
            like = self.like[number] if self.like else None
            self._emit_nest(site, nest, memory, resume if is_partial else None, like)
            self.scratch.released += brief + [
                pieces.pop(a) for a in list(pieces) if last_use.get(a, 0) <= number
            ]

    def _emit_nest(
        self, site: Site, nest: Nest, memory: Memory | None, resume: Value | None, like: Hashable
    ) -> None:
        like = like if isinstance(like, MatmulOrder) else None
        emitter: DotProductEmitter | MatmulEmitter | NestEmitter
        if memory and (dots := DotProductEmitter(site, nest)).pays:
            emitter, emit = dots, partial(dots.emit, resume)
        elif memory and (matmul := MatmulEmitter(site, nest, memory, like)).is_possible:
            emitter, emit = matmul, partial(matmul.emit, resume)
        else:
            emitter = NestEmitter(site, nest, site.loops.axes, resume)
            emit = partial(emitter.emit, {})
        if self._is_rehearsal:
            self.orders.append(emitter.order)
        else:
            emit()

    def _plan_prefetches(self, site: Site, number: int) -> None:
        """The busiest nest fetches what the others will need, or they would wait for memory by turns."""
        busiest, machine = self.nests[number], self.b.machine
        if self.tiling.count == 1 or any(nest.is_matmul for nest in self.nests) or number != self.busiest:
            return
        extents, sizes = [v.extent for v in busiest.variables], dict(zip(busiest.tiled, self.tiling.sizes))
        tile = math.prod(sizes.get(variable, variable.extent) for variable in busiest.variables)
        first_use: dict[Array, int] = {}
        for n, nest in enumerate(self.nests):
            for array, indices in (
                nest.reads() + nest.writes() if [v.extent for v in nest.variables] == extents else ()
            ):
                is_large = array in self.locators and array.shape.nbytes > 2 * machine.l2_bytes
                if is_large and array.address(indices) == _position(nest):
                    first_use.setdefault(array, n)
        site.position = _position(busiest)
        fastest = busiest.tiled[[axis for axis in self.tiling.order if self.tiling.tiles(axis) > 1][-1]]
        following = sizes[fastest] * site.position.terms[fastest]
        # Then the hardware cannot fetch ahead even for the busiest nest.
        is_strided = following != tile and len(self.nests) > 1
        site.upcoming = []
        for array, n in first_use.items():
            if n != number or is_strided:
                element = formats.storage_type(array.shape.dtype)
                start = self.b.offset(self.locators[array](self.b), following * (n <= number), element)
                site.upcoming.append((start, element))

    def _allocate(
        self,
        array: Array,
        indices: Sequence[ix.Index],
        parts: dict[Var, Axis],
        pieces: dict[Array, tuple[int, int]],
    ) -> Value:
        """Room for one tile of an array, and the pointer that its ordinary indices count from."""
        b, element = self.b, formats.storage_type(array.shape.dtype)
        along = [next((parts[v] for v in index.variables if v in parts), None) for index in indices]
        dims = tuple(part.size if part else size for part, size in zip(along, array.shape.dims))
        array.strides = row_major_strides(dims)
        if math.prod(dims) * element.nbytes <= _REGISTER_BYTES:
            pointer = b.local(element, math.prod(dims))
        else:
            pieces[array] = self.scratch.take(math.prod(dims) * element.nbytes)
            pointer = self.scratch.pointer(pieces[array])
        for part, stride in zip(along, array.strides):
            pointer = b.offset(pointer, part.start * -stride, element) if part else pointer
        return pointer

    def _partial_results(self, nest: Nest) -> dict[Array, Value]:
        """Where this chunk puts its share of each reduction. A later launch adds the shares up."""
        assert self.tiling.summed is not None
        chunks, pointers = self.tiling.tasks(self.tiling.summed), {}
        if chunks == 1:
            return {}
        chunk, kept = Var(chunks), [variable for variable in nest.variables if variable not in nest.reduced]
        final = Nest([chunk, *kept], frozenset({chunk}), tiled=tuple(kept))
        for reduction in nest.reductions:
            loads = []
            for array in reduction.arrays:
                shares = Array("t", ArrayShape(array.shape.dtype, (chunks, *array.shape.dims)))
                line = 64 // array.shape.dtype.itemsize  # Threads must not write to one cache line.
                step = -(-array.shape.size // line) * line
                shares.strides = (step, *array.strides)
                workspace = Workspace("work", chunks * step * array.shape.dtype.itemsize)
                self.locators[shares] = lambda task, workspace=workspace: task.resource(workspace)  # type: ignore[misc]
                element = formats.storage_type(array.shape.dtype)
                pointers[array] = self.b.offset(
                    self.b.resource(workspace), self.coordinates[self.tiling.summed] * step, element
                )
                loads.append(Load(shares, (ix.of(chunk), *reduction.indices)))
            final.reductions.append(replace(reduction, values=list(loads)))
        self.final_sums.append(final)
        return pointers

    def _matmul_memory(self, nest: Nest, brief: list[tuple[int, int]]) -> Memory:
        b, tiling = self.b, self.tiling
        in_right = variables_of(nest.reductions[0].values[0].args[1])
        minor = [variable for variable in nest.variables if variable not in nest.reduced][-1]
        in_right |= nest.reduced
        own = [axis for axis in tiling.order if nest.tiled[axis] in in_right or nest.tiled[axis] is minor]

        def take_brief(nbytes: int) -> Value:
            brief.append(self.scratch.take(nbytes))
            return self.scratch.pointer(brief[-1])

        def is_stale() -> Value:
            key = b.constant(0)
            for axis in own:
                key = key * tiling.tasks(axis) + self.coordinates[axis]
            previous = b.load(I64, b.memo, self.memo_slots)
            b.store(key + 1, b.memo, self.memo_slots)
            self.memo_slots += 1
            return previous.ne(key + 1)

        repeats = any(tiling.tiles(axis) > 1 for axis in tiling.order if axis not in own)
        can_keep = repeats and tiling.summed not in own and self.memo_slots < MEMO_BYTES // 8
        return Memory(
            take_brief,
            lambda n: self.scratch.pointer(self.scratch.take(n, is_lasting=True)),
            is_stale if can_keep else None,
        )


def _plan_launch(
    task: Task, node: Node, nests: Sequence[Nest], locators: dict[Array, Locator], variant: int = 0
) -> _Launch:
    """Tiles decide the order of sums, which must not depend on the number of cores.

    So the order is that of the tiles for a fixed number of cores. A machine with more gets finer tiles, if
    they keep that order. A sum cannot be cut finer, so where that is the main work the number is larger.
    """
    machine = task.machine
    tiling_for = partial(choose_tiling, nests, _in_scratch(nests, locators), machine, variant)
    if not any(nest.reductions for nest in nests):
        return _Launch(task, nests, locators, tiling_for(machine.cores, None))

    def rehearse(tiling: Tiling, like: Sequence[Hashable] = ()) -> list[Hashable]:
        spare = Task(Unit(machine), node.name, node, Kernel())
        return _Launch(spare, nests, locators, tiling, like).rehearse()

    main = [nest for nest in nests if nest.is_matmul] or nests
    fixed = NOMINAL_CORES if any(nest.reduced.intersection(nest.tiled) for nest in main) else _FEWEST_CORES
    coarse, cores = tiling_for(fixed, None), machine.cores
    orders: list[Hashable] = []
    while cores > fixed and (fine := tiling_for(cores, coarse)).sizes != coarse.sizes:
        orders = orders or rehearse(coarse)
        if rehearse(fine, orders) == orders:
            return _Launch(task, nests, locators, fine, orders)
        cores //= 4
    return _Launch(task, nests, locators, coarse)


def fusion_kernel(unit: Unit, node: Node) -> Kernel:
    found = build_nests(node, unit.machine)
    kernel = Kernel(updates=found.updates)
    locators: dict[Array, Locator] = {
        array: lambda task, n=n: task.operand(n)  # type: ignore[misc]
        for n, array in enumerate(found.operands + found.results)
    }
    main = _plan_launch(Task(unit, node.name, node, kernel), node, found.nests, locators, 0)
    kernel.may_overwrite = overwritable(found, main.tiling.count > 1)
    main.emit()
    for nest in main.final_sums:
        _plan_launch(Task(unit, f"{node.name}_total", node, kernel), node, [nest], locators).emit()
    return kernel
