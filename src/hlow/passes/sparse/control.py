"""Brings sparse arrays out of branches and loops, as the few values and indices that they are made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import Code, copy_code, inlined
from hlow.hlo.shapes import ArrayShape
from hlow.passes.sparse.terms import Sum, Term, arrays_of, with_arrays

Terms = dict[int, Term]  # for some of the elements of a result


def out_of_branches(node: Node, sparse: Mapping[int, Sequence[Term | None]]) -> tuple[Node, Terms]:
    """The conditional with further results. `sparse` has each branch's term, or None for zeros.

    A result is the sum of all branches' terms, as those that do not run give zeros.
    """
    terms = {n: Sum(tuple(filter(None, each))) for n, each in sparse.items()}
    branches = []
    for number, branch in enumerate(node.attrs["branches"]):
        extras = [
            array if owner == number else build.zeros(array.shape)
            for each in sparse.values()
            for owner, term in enumerate(each)
            for array in (arrays_of(term) if term else ())
        ]
        root = build.tuple_([*build.elements(branch.root), *extras])
        branches.append(Computation(branch.name, branch.parameters, root, branch.effects))
    wider = build.make(ops.CONDITIONAL, *node.operands, branches=tuple(branches))
    wider = build.labelled(wider, node.name, node.metadata)
    arrays = iter(build.elements(wider)[len(build.elements(node)) :])
    alone = {n: term.terms[0] if len(term.terms) == 1 else term for n, term in terms.items()}
    return wider, {n: with_arrays(term, arrays) for n, term in alone.items()}


def out_of_loop(node: Node, sparse: Mapping[int, Sum], trips: int) -> tuple[Node, Terms]:
    """The loop with a further variable for each array of these sums, which keeps its value in every trip."""
    body, condition = node.attrs["body"], node.attrs["condition"]
    logged = [array for term in sparse.values() for array in arrays_of(term)]
    count = len(build.elements(node))
    stacks = [build.zeros(ArrayShape(x.dtype, (trips, *x.dims))) for x in logged]
    start = build.tuple_([*build.elements(node.operands[0]), build.constant(0, dtypes.S32), *stacks])

    state = build.parameter(0, start.shape)
    variables = build.elements(state)
    trip, stacks = variables[count], variables[count + 1 :]
    code = Code(build.tuple_([body.root, *logged]), body.effects)
    code = copy_code(code, {body.parameters[0]: build.tuple_(variables[:count])})
    root, *rows = code.value.operands
    stacks = [build.with_row(x, trip, row) for x, row in zip(stacks, rows)]
    root = build.tuple_([*build.elements(root), build.make(ops.ADD, trip, build.full_like(trip, 1)), *stacks])

    tested = build.parameter(0, start.shape)
    test = inlined(condition, [build.tuple_(build.elements(tested)[:count])])
    wider = build.make(
        ops.WHILE,
        start,
        condition=Computation(condition.name, [tested], *test),
        body=Computation(body.name, [state], root, code.effects),
    )
    wider = build.labelled(wider, node.name, node.metadata)
    arrays = iter(build.elements(wider)[count + 1 :])
    return wider, {n: with_arrays(term._replace(trips=trips), arrays) for n, term in sparse.items()}


def until_settled(loop: Node, start: Node, places: Sequence[int]) -> Node:
    """The state after the loop's first trips, which go on while these variables hold a -0.

    Adding a sparse array turns every -0 outside it into +0, so there is seldom more than one such trip.
    """

    def holds_negative_zero(x: Node) -> Node:
        bits = build.bitcast_convert(x, dtypes.signed(x.dtype.bits))
        is_negative_zero = build.compare("EQ", bits, build.full_like(bits, bits.dtype.bounds[0]))
        return build.reduce(ops.OR, is_negative_zero, False, range(x.rank))

    def goes_on(state: Node) -> Node:
        unsettled, *others = (holds_negative_zero(build.element(state, n)) for n in places)
        for other in others:
            unsettled = build.make(ops.OR, unsettled, other)
        return build.make(ops.AND, inlined(loop.attrs["condition"], [state]).value, unsettled)

    condition = build.computation("is_unsettled", [loop.shape], goes_on)
    return loop.with_operands([start]).with_attrs(condition=condition)
