"""Whole-array ops that have no row in the op table, built from those that have."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DotDims
from hlow.hlo.combiners import running_total
from hlow.hlo.dtypes import DType
from hlow.hlo.formulas.expression import Term, iota, where
from hlow.hlo.inference.arrays import check_axes, require
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import Code, inlined
from hlow.hlo.shapes import ArrayShape, argsort


def _with_axis(dims: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*dims[:axis], size, *dims[axis:])


def _without_axis(dims: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return dims[:axis] + dims[axis + 1 :]


def _as_running_total(
    step: Computation, inputs: Sequence[Node], initial: Sequence[Node], axis: int, reverse: bool
) -> list[Node] | None:
    """A scan of one plain op as a reduce-window, whose sums are accurate at any length."""
    total, *others = build.elements(step.root)
    if others != [total] or not len(inputs) == len(initial) == 1 or total.op not in (ops.ADD, ops.MULTIPLY):
        return None
    if set(total.operands) != set(step.parameters) or step.effects:
        return None
    (x,), (start,), count = inputs, initial, inputs[0].dims[axis]
    neutral = build.constant(1 if total.op is ops.MULTIPLY else -0.0 if x.dtype.is_float else 0, x.dtype)
    running = running_total(build.combiner(total.op, x.dtype), x, neutral, axis, reverse)
    starts = build.broadcast(start, x.dims, _without_axis(tuple(range(x.rank)), axis))
    running = build.make(total.op, running, starts)
    last = 0 if reverse else count - 1
    return [running, build.reshape(build.slice_along(running, axis, last, last + 1), start.dims)]


def scan(
    step: Computation,
    inputs: Sequence[Node],
    initial: Sequence[Node],
    dimension: int,
    reverse: bool = False,
    invariants: Sequence[Node] = (),
    length: int | None = None,
    is_associative: bool = False,
) -> list[Node]:
    """A loop along one dimension of the inputs. Returns the stacked outputs, then the last carries.

    `step` maps (*slices of the inputs, *carries, *invariants) to (*slices of the outputs, *carries).
    """
    for x in inputs:
        check_axes([dimension], x.rank)
    lengths = {x.dims[dimension] for x in inputs} | ({length} if length is not None else set())
    require(len(lengths) == 1 and min(lengths) >= 0, "its inputs must have one length along the dimension")
    (count,) = lengths
    slices = [ArrayShape(x.dtype, _without_axis(x.dims, dimension)) for x in inputs]
    expected = [*slices, *(x.shape for x in (*initial, *invariants))]
    require([p.shape for p in step.parameters] == expected, "its body must take the slices and the carries")
    results = build.elements(step.root)
    outputs = len(results) - len(initial)
    carried = [x.shape for x in results[outputs:]] == [x.shape for x in initial]
    require(outputs >= 0 and carried, "its body must return the carries last")
    for x in results[:outputs]:
        require(not x.is_tuple and 0 <= dimension <= x.rank, f"{x.shape} cannot be stacked along {dimension}")
    stacks = [build.full(_with_axis(x.dims, dimension, count), 0, x.dtype) for x in results[:outputs]]
    if count == 0:
        return [*stacks, *initial]
    if is_associative and (totals := _as_running_total(step, inputs, initial, dimension, reverse)):
        return totals
    zero = Term(build.constant(0, dtypes.S32 if count < 2**31 else dtypes.S64))
    state = build.tuple_([zero.node, *stacks, *initial, *inputs, *invariants])

    def trip(state: Node) -> Code:
        counter, *rest = build.elements(state)
        filled, carries, fixed = rest[:outputs], rest[outputs : len(results)], rest[len(results) :]
        index = ((count - 1) - Term(counter)).node if reverse else counter

        def corner(x: Node) -> list[Node]:
            return [index if d == dimension else build.full_like(index, 0) for d in range(x.rank)]

        def read(x: Node, shape: ArrayShape) -> Node:
            sizes = _with_axis(shape.dims, dimension, 1)
            return build.reshape(build.make(ops.DYNAMIC_SLICE, x, *corner(x), sizes=sizes), shape.dims)

        def write(x: Node, part: Node) -> Node:
            update = build.reshape(part, _with_axis(part.dims, dimension, 1))
            return build.make(ops.DYNAMIC_UPDATE_SLICE, x, update, *corner(x))

        arguments = [*map(read, fixed, slices), *carries, *fixed[len(inputs) :]]
        value, effects = inlined(step, arguments)
        made = build.elements(value)
        following = [(Term(counter) + 1).node, *map(write, filled, made), *made[outputs:], *fixed]
        return Code(build.tuple_(following), effects)

    more = build.computation("more", [state.shape], lambda s: (Term(build.element(s, 0)) < count).node)
    carried_in = build.parameter(0, state.shape)
    body = Computation("scan", [carried_in], *trip(carried_in))
    loop = build.make(ops.WHILE, state, condition=more, body=body)
    return build.elements(loop)[1 : 1 + len(results)]


def sorted_by(keys: Node, x: Node, axis: int) -> list[Node]:
    """The keys in ascending order along an axis, and x in the same order. Equal keys keep theirs."""
    scalars = [ArrayShape(each.dtype) for each in (keys, keys, x, x)]
    less = build.computation("less", scalars, lambda a, b, *_: build.compare("LT", a, b))
    return build.elements(build.make(ops.SORT, keys, x, dimension=axis, to_apply=less, is_stable=True))


def _membership(sizes: Node, dims: tuple[int, ...], prefix: Sequence[int], group: int, ragged: int) -> Term:
    """Whether the index along `ragged` lies in the group that the index along `group` names."""
    sizes = build.convert(sizes, dtypes.S32 if sizes.dtype.bits <= 32 else dtypes.S64)
    add, zero = build.combiner(ops.ADD, sizes.dtype), build.constant(0, sizes.dtype)
    ends = running_total(add, sizes, zero, sizes.rank - 1)
    axes = [*prefix, group] if sizes.rank > 1 else [group]
    order = argsort(axes)
    low, high = (
        Term(build.broadcast(build.transpose(bound, order), dims, sorted(axes)))
        for bound in (build.make(ops.SUBTRACT, ends, sizes), ends)
    )
    index = iota(dims, ragged, sizes.dtype)
    return (low <= index) & (index < high)


def ragged_dot(
    lhs: Node,
    rhs: Node,
    sizes: Node,
    dims: DotDims,
    lhs_ragged: Sequence[int],
    rhs_group: Sequence[int],
    dtype: DType,
    as_asked: Callable[[Node], Node],
) -> Node:
    """A dot in which `sizes` splits the one ragged dimension of lhs into groups.

    Free:        [b,m,k], [g,b,k,n], [b,g] -> [b,m,n], each group of rows with its own rhs.
    Contracting: [b,m,k], [b,k,n], [b,g] -> [g,b,m,n], one sum for each group.
    Batch:       the plain dot.

    `as_asked` gives a dot the precision or the algorithm of this op.
    """
    require(len(lhs_ragged) == 1, "it must have one ragged dimension")
    check_axes(lhs_ragged, lhs.rank)
    (ragged,) = lhs_ragged
    whole = as_asked(build.dot(lhs, rhs, dims, dtype))
    free, rhs_free = dims.lhs_free(lhs.rank), dims.rhs_free(rhs.rank)
    require(len(rhs_group) == (ragged in free), "rhs has a group dimension only if the ragged one is free")
    if ragged in dims.lhs_batch:
        return whole
    order = dims.lhs_batch + (free if ragged in free else dims.lhs_contracting)
    place = order.index(ragged)
    leading = tuple(lhs.dims[d] for d in order[:place])
    fits = sizes.dtype.is_integer and sizes.rank and sizes.dims[-1] and sizes.dims[:-1] in ((), leading)
    require(fits, f"{sizes.shape} cannot be the sizes of its groups")
    count = sizes.dims[-1]
    if ragged in free:
        # Choosing among results, not zeroing operands, keeps one group's infinities out of the others.
        (group,) = rhs_group
        require(group in rhs_free and rhs.dims[group] == count, f"rhs must have {count} groups")
        axis = len(order) + rhs_free.index(group)
        chosen = where(_membership(sizes, whole.dims, range(place), axis, place), Term(whole), 0)
        return build.reduce(ops.ADD, chosen.node, 0, [axis])

    def by_group(x: Node, axes: tuple[int, ...]) -> Node:
        copies = Term(x).repeated(0, count)
        inside = _membership(sizes, copies.dims, [d + 1 for d in axes[:place]], 0, axes[place] + 1)
        return where(inside, copies, 0).node

    left, right, left_batch, right_batch = (tuple(d + 1 for d in axes) for axes in dims)
    grouped = DotDims(left, right, (0, *left_batch), (0, *right_batch))
    factors = by_group(lhs, order), by_group(rhs, dims.rhs_batch + dims.rhs_contracting)
    return as_asked(build.dot(*factors, grouped, dtype))
