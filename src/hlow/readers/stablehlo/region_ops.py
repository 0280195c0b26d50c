"""Handlers of the ops that have regions.

A scalar region that captures a value gets it as one more input of its op, equal everywhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.hlo import build, ops
from hlow.hlo.inference.arrays import ShapeError, one_or_tuple, require
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.readers.stablehlo.agreement import with_equal_room
from hlow.readers.stablehlo.array_ops import PLAIN, window
from hlow.readers.stablehlo.closures import Closure, parameters_of
from hlow.readers.stablehlo.open_sizes import SizedByData, is_bounded, may_be
from hlow.readers.stablehlo.shape_ops import indexing_dims
from hlow.readers.stablehlo.translate import OpSite, checked, handles
from hlow.readers.stablehlo.tree import Region


def _argument_types(region: Region, count: int) -> list[ArrayShape]:
    shapes = [a.shape for a in region.arguments if isinstance(a.shape, ArrayShape) and not a.shape.dims]
    require(len(shapes) == len(region.arguments) == count, f"its region must take {count} scalars")
    return shapes


def _everywhere(scalars: Sequence[Node], like: Node) -> list[Node]:
    return [build.broadcast(scalar, like.dims, ()) for scalar in scalars]


def _promoted(values: Sequence[Node], shapes: Sequence[ArrayShape]) -> list[Node]:
    """A region may compute in a wider type than its op's inputs have."""
    for x, shape in zip(values, shapes):
        same_kind = x.dtype.kind == shape.dtype.kind or (x.dtype.is_integer and shape.dtype.is_integer)
        if not same_kind or x.dtype.bits > shape.dtype.bits:
            raise ShapeError(f"its region takes {shape.dtype}, which is no widening of {x.dtype}")
    return [build.convert(x, shape.dtype) for x, shape in zip(values, shapes)]


def _combiner(site: OpSite, region: Region, count: int) -> tuple[Computation, list[ArrayShape], list[Node]]:
    """A region that merges two groups of `count` scalars; their types; and the captured scalars."""
    declared = _argument_types(region, 2 * count)
    closure = Closure(site, [region])
    captured = closure.scalars()
    extra = [scalar.shape for scalar in captured]
    parameters = parameters_of([*declared[:count], *extra, *declared[count:], *extra])
    left, right = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
    results, effects = closure.run(region, left[:count] + right[:count], closure.reassemble(left[count:]))
    if len(results) == 1 and results[0].is_tuple:  # as old MHLO wrote several results
        results = build.elements(results[0])
    root = build.one_or_tuple(results + left[count:])
    return Computation("combiner", parameters, root, effects), declared[:count], captured


def _with_extra_results(
    site: OpSite, op: Op, operands: list[Node], extra: list[Node], **attrs: Any
) -> Node | list[Node]:
    if not extra:
        return site.node(op, *operands, **attrs)
    shapes = [shape for shape in site.types if isinstance(shape, ArrayShape)]
    require(shapes, "its results must be tensors")
    shape = one_or_tuple(shapes + [ArrayShape(scalar.dtype, shapes[0].dims) for scalar in extra])
    return build.elements(site.shaped(op, shape, *operands, **attrs))[: len(shapes)]


def _applying(site: OpSite, op: Op, shape: ArrayShape) -> Computation:
    known = site.context.reducers
    if (op, shape) not in known:
        known[op, shape] = build.computation(op.name, [shape] * 2, lambda a, b: checked(op, shape, a, b))
    return known[op, shape]


def _reduction(site: OpSite, op: Op, **attrs: Any) -> Node | list[Node]:
    operands = site.arrays()
    count, odd = divmod(len(operands), 2)
    require(not odd, "it needs one initial value for each input")
    captured: list[Node] = []
    if "applies" in site.attrs:
        applied = PLAIN.get(site.attrs.string("applies"))
        if applied is None or applied.arity != 2 or count != 1:
            raise ShapeError("it can apply only a binary elementwise op, to one input")
        types = [ArrayShape(site.result.dtype)]
        reducer = _applying(site, applied, types[0])
    else:
        reducer, types, captured = _combiner(site, site.regions(1)[0], count)
    inputs = _promoted(operands[:count], types) + _everywhere(captured, operands[0])
    initial = _promoted(operands[count:], types) + captured
    return _with_extra_results(site, op, inputs + initial, captured, to_apply=reducer, **attrs)


@handles("reduce")
def _reduce(site: OpSite) -> Node | list[Node]:
    return _reduction(site, ops.REDUCE, dimensions=tuple(sorted(site.attrs.integers("dimensions"))))


@handles("reduce_window")
def _reduce_window(site: OpSite) -> Node | list[Node]:
    sizes = site.attrs.integers("window_dimensions")
    return _reduction(site, ops.REDUCE_WINDOW, window=window(sizes, site.attrs))


@handles("scatter")
def _scatter(site: OpSite) -> Node | list[Node]:
    operands = site.arrays()
    count, odd = divmod(len(operands), 2)
    require(count and odd, "it takes inputs, indices, and one update for each input")
    combiner, types, captured = _combiner(site, site.regions(1)[0], count)
    inputs = _promoted(operands[:count], types) + _everywhere(captured, operands[0])
    updates = _promoted(operands[count + 1 :], types) + _everywhere(captured, operands[-1])
    dims = indexing_dims(ops.SCATTER, site.attrs.record("scatter_dimension_numbers"))
    flags = {key: site.attrs.flag(key) for key in ("indices_are_sorted", "unique_indices")}
    operands = [*inputs, operands[count], *updates]
    return _with_extra_results(site, ops.SCATTER, operands, captured, dims=dims, to_apply=combiner, **flags)


def _scalar_function(
    site: OpSite, name: str, region: Region, count: int, copies: int = 1
) -> tuple[Computation, list[Node]]:
    """A region of `count` scalars, which takes `copies` of each captured scalar after those."""
    closure = Closure(site, [region])
    captured = closure.scalars()
    extra = [scalar.shape for scalar in captured for _ in range(copies)]
    parameters = parameters_of([*_argument_types(region, count), *extra])
    results, effects = closure.run(region, parameters[:count], closure.reassemble(parameters[count::copies]))
    return Computation(name, parameters, build.one_or_tuple(results), effects), captured


@handles("sort")
def _sort(site: OpSite) -> Node | list[Node]:
    inputs = site.arrays()
    comparator, captured = _scalar_function(site, "comparator", site.regions(1)[0], 2 * len(inputs), 2)
    axis = site.attrs.integer("dimension", default=-1)
    return _with_extra_results(
        site,
        ops.SORT,
        inputs + _everywhere(captured, inputs[0]),
        captured,
        dimension=axis + inputs[0].rank if axis < 0 else axis,
        is_stable=site.attrs.flag("is_stable"),
        to_apply=comparator,
    )


@handles("map")
def _map(site: OpSite) -> Node:
    inputs = site.arrays()
    function, captured = _scalar_function(site, "mapped", site.regions(1)[0], len(inputs))
    return site.node(ops.MAP, *inputs, *_everywhere(captured, inputs[0]), to_apply=function)


@handles("select_and_scatter")
def _select_and_scatter(site: OpSite) -> Node:
    x, source, initial = site.arrays(3)
    select_region, scatter_region = site.regions(2)
    scatter, types, captured = _combiner(site, scatter_region, 1)
    select, captured_too = _scalar_function(site, "select", select_region, 2)
    require(not captured + captured_too, "its regions may capture only constants")
    wide, source, initial = _promoted([x, source, initial], types * 3)
    if wide is not x:
        narrow = select
        select = build.computation(
            "select",
            types * 2,
            lambda *pair: build.make(ops.CALL, *(build.convert(p, x.dtype) for p in pair), to_apply=narrow),
        )
    dims = window(site.attrs.integers("window_dimensions", default=(1,) * x.rank), site.attrs)
    return site.node(
        ops.SELECT_AND_SCATTER, wide, source, initial, window=dims, select=select, scatter=scatter
    )


def _results_of(site: OpSite, node: Node) -> list[Node]:
    """The leading elements of a tuple, which runs for its effects even if there are none."""
    site.kept.append(node)
    return [build.element(node, index) for index in range(len(site.types))]


@handles("while")
def _while(site: OpSite) -> list[Node]:
    condition_region, body_region = site.regions(2)
    require(len(site.types) == len(site.operands), "it must have one result for each operand")
    if site.context.sizing:
        misfit = "its operands are {given}, but its type says {declared}"
        site.operands = list(site.context.as_declared(site.operands, site.types, misfit))
    closure = Closure(site, site.regions(2))
    state = build.tuple_(site.operands + closure.passed)
    unchanging = _unchanging_sizes(site, body_region)

    def next_state(carried: list[Node], rest: list[Node]) -> Node:
        return build.tuple_(_like_operands(site, carried) + rest)

    condition = closure.over_tuple("condition", condition_region, state, unchanging=unchanging)
    body = closure.over_tuple("body", body_region, state, next_state, unchanging)
    results = _results_of(site, checked(ops.WHILE, state.shape, state, condition=condition, body=body))
    return [site.operands[n] if n in unchanging else result for n, result in enumerate(results)]


def _unchanging_sizes(site: OpSite, body: Region) -> list[int]:
    """The operands that hold sizes, and that a loop only hands on."""
    if not site.context.sizing or not body.operations:
        return []
    rows = enumerate(zip(site.operands, body.arguments, body.operations[-1].operands))
    return [n for n, (x, taken, given) in rows if taken.name == given and site.context.values.known(x)]


def _like_operands(site: OpSite, carried: list[Node]) -> list[Node]:
    sizing = site.context.sizing
    if not sizing or len(carried) != len(site.operands):
        return carried
    for x, initial, declared in zip(carried, site.operands, site.types):
        if x.shape != initial.shape and is_bounded(declared) and not sizing.at_bounds:
            raise SizedByData
    return [sizing.with_shape(x, initial.shape) for x, initial in zip(carried, site.operands)]


def _taken(site: OpSite, regions: Sequence[Region]) -> Region | None:
    """The branch that is always taken. The others need not have shapes that make sense."""
    (selector,) = site.arrays(1)
    match site.context.sizing and site.context.values.certain(selector):
        case (int(index),) if not selector.dims:
            index = 1 - index if selector.dtype.kind == "pred" else index
            return regions[index if 0 <= index < len(regions) else -1]
    return None


def _with_one_shape(site: OpSite, branches: list[Computation]) -> list[Computation]:
    sizing, shapes = site.context.sizing, [branch.root.shape for branch in branches]
    if not sizing or len(set(shapes)) == 1 or not all(may_be(shape, site.shape) for shape in shapes):
        return branches
    if sizing.parameters.are_named:
        roots = [sizing.with_shape(branch.root, shapes[0]) for branch in branches]
    elif sizing.at_bounds:
        roots = with_equal_room([branch.root for branch in branches])
    else:
        raise SizedByData
    return [Computation(old.name, old.parameters, root, old.effects) for old, root in zip(branches, roots)]


def _branch_on(site: OpSite, regions: Sequence[Region]) -> Node | list[Node]:
    if taken := _taken(site, regions):
        return run_region(site, [], taken)
    operands, branches = [], []
    for region in regions:
        closure = Closure(site, [region])
        operands.append(build.tuple_(closure.passed))
        branches.append(closure.over_tuple("branch", region, operands[-1]))
    return site.node(
        ops.CONDITIONAL, *site.arrays(1), *operands, branches=tuple(_with_one_shape(site, branches))
    )


@handles("if")
def _if(site: OpSite) -> Node | list[Node]:
    require(site.arrays(1)[0].dtype.kind == "pred", "its condition must be of type i1")
    return _branch_on(site, site.regions(2))


@handles("case")
def _case(site: OpSite) -> Node | list[Node]:
    require(site.arrays(1)[0].dtype.is_integer, "its index must be an integer")
    return _branch_on(site, site.regions())


def combiner_of(site: OpSite) -> Computation:
    combiner, _, captured = _combiner(site, site.regions(1)[0], 1)
    require(not captured, "its region may capture only constants")
    return combiner


def run_region(site: OpSite, arguments: list[Node], region: Region | None = None) -> list[Node]:
    region = region or site.regions(1)[0]
    closure = Closure(site, [region])
    operands = arguments + closure.passed
    parameters, count = parameters_of([operand.shape for operand in operands]), len(arguments)
    for parameter, argument in zip(parameters, arguments if site.context.sizing else ()):
        site.context.values.share(parameter, argument)
    results, effects = closure.run(region, parameters[:count], parameters[count:])
    callee = Computation("region", parameters, build.one_or_tuple(results), effects)
    site.kept.append(checked(ops.CALL, callee.root.shape, *operands, to_apply=callee))
    return site.kept[-1:] if len(results) == 1 else build.elements(site.kept[-1])


@handles("fusion", "sdy.named_computation", "async_start")
def _inline_region(site: OpSite) -> list[Node]:
    return run_region(site, site.operands if site.regions(1)[0].arguments else [])
