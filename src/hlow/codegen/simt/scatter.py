"""Runs a scatter with a thread for each element of its updates."""

from __future__ import annotations

from hlow.codegen.indices import Environment
from hlow.codegen.simt.accesses import below, digits, holds, integer, locate, under
from hlow.codegen.simt.kernels import NestsTask
from hlow.codegen.simt.points import Points
from hlow.kernel.ir import I32, I64, Value
from hlow.nests.ir import Load, Nest
from hlow.schedule.simt.fusion import ScatterLaunch


def emit_scatter(b: NestsTask, launch: ScatterLaunch) -> None:
    (nest,) = launch.nests
    position = below(b.block_id, launch.blocks) * b.threads + b.thread
    with under(b, holds(b, [nest.size - 1 - position])):
        point = Points(b, [digits(position, nest.variables)])
        with under(b, point.guards(nest.stores[0].tests)[0]):
            if launch.atomic:
                _apply_atomically(point, nest, launch.atomic)
            else:
                _apply_run(point, nest)


def _apply_atomically(point: Points, nest: Nest, how: str) -> None:
    (store,) = nest.stores
    (update,) = (x for x in store.value.args if not (isinstance(x, Load) and x.array is store.array))
    (address,) = point.addresses(store.array, store.indices)
    target = locate(point.b, point.b.pointer(store.array), I32, address)
    point.b.atomic(how, target, point.values(update)[0])


def _apply_run(point: Points, nest: Nest) -> None:
    """The updates are sorted, with any out of bounds last. The first for each place applies them all."""
    b, (pick,), stores = point.b, nest.serial, nest.stores
    own: Environment = point.environments[0]

    def at(number: Value) -> Points:
        return Points(b, [{**own, pick: below(number, pick.extent)}])

    def place(there: Points) -> Value:
        return b.resize(integer(b, there.addresses(stores[0].array, stores[0].indices)[0]), I64, True)

    first, target = b.resize(integer(b, own[pick]), I32, True), place(point)
    with b.if_(first.eq(0) | place(at(b.op("smax", first - 1, 0))).ne(target)):
        totals = {store.array: b.variable(point.load(store.array, store.indices)[0]) for store in stores}
        number = b.variable(first)
        with b.forever():
            here, following = at(number.get()), number.get() + 1
            for expr in nest.expressions:
                if isinstance(expr, Load) and expr.array in totals:
                    here.known[expr] = [totals[expr.array].get()]
            for store in stores:
                totals[store.array].set(here.values(store.value)[0])
            number.set(following)
            b.leave_if(following >= pick.extent)
            there = at(following)
            b.leave_if(place(there).ne(target))
            if isinstance(is_inside := there.guards(stores[0].tests)[0], Value):
                b.leave_if(~is_inside)
        for store in stores:
            point.store(store.array, store.indices, [totals[store.array].get()])
