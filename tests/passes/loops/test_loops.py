import itertools
import operator

import numpy as np
import pytest
from support.pass_checks import check, module_of, nodes_of, transformed

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Module
from hlow.hlo.shapes import ArrayShape
from hlow.passes.loops.dce import dce
from hlow.passes.loops.hoist import hoist_invariants
from hlow.passes.loops.loop_form import OpenLoop
from hlow.passes.loops.simplify import simplify_loops
from hlow.passes.simplify import simplify

VECTOR = ArrayShape(dtypes.F32, (300,))
PASSES = [simplify, simplify_loops, dce, hoist_invariants, simplify]


def add(x, y):
    return build.make(ops.ADD, x, y)


def exp(x):
    return build.make(ops.EXPONENTIAL, x)


def log(x):
    return build.make(ops.CUSTOM_CALL, x, shape=x.shape, target="log", has_side_effect=True)


def loop(state, test, step):
    start = build.tuple_(state)
    condition = build.computation("test", [start.shape], lambda s: test(*build.elements(s)))
    body = build.computation("step", [start.shape], lambda s: build.tuple_(step(*build.elements(s))))
    return build.make(ops.WHILE, start, condition=condition, body=body)


def repeat(trips, state, step):
    """The state after `step(i, *state)` for each i below `trips`, which may be a node."""
    bound = build.constant(trips, dtypes.S32) if isinstance(trips, int) else trips
    result = loop(
        [build.constant(0, dtypes.S32), bound, *state],
        lambda i, n, *_: build.compare("LT", i, n),
        lambda i, n, *rest: [add(i, build.full_like(i, 1)), n, *step(i, *rest)],
    )
    return build.elements(result)[2:]


def optimised(body, *shapes):
    return transformed(PASSES, Module("m", build.computation("main", shapes, body)), trials=4)


def the_loop(module):
    (node,) = nodes_of(module, ops.WHILE)
    return node


def body_ops(module):
    return {node.op for node in the_loop(module).attrs["body"].nodes}


@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "NE"])
@pytest.mark.parametrize("mirrored", [False, True])
def test_trip_counts_match_counting(direction, mirrored):
    holds = getattr(operator, direction.lower())
    for start, limit, step in itertools.product([-128, -3, 0, 120], [-128, -3, 7, 127], [-5, -1, 0, 1, 3]):

        def test(i, limit=limit):
            pair = i, build.full_like(i, limit)
            return build.compare(direction, *pair[:: -1 if mirrored else 1])

        node = loop(
            [build.constant(start, dtypes.S8)], test, lambda i, by=step: [add(i, build.full_like(i, by))]
        )
        values = [start + trips * step for trips in range(300) if -128 <= start + trips * step <= 127]
        stops = [n for n, i in enumerate(values) if not (holds(limit, i) if mirrored else holds(i, limit))]
        assert OpenLoop(node).trip_count() == (stops[0] if stops else None), (start, limit, step)


def test_a_bound_that_changes_gives_no_trip_count():
    start = [build.constant(0, dtypes.S32), build.constant(9, dtypes.S32)]
    node = loop(
        start,
        lambda i, n: build.compare("LT", i, n),
        lambda i, n: [add(i, build.full_like(i, 1)), add(n, build.full_like(n, -1))],
    )
    assert OpenLoop(node).trip_count() is None


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_short_elementwise_loops_are_unrolled(trips):
    result = optimised(lambda x: repeat(trips, [x], lambda i, x: [exp(x)])[0], VECTOR)
    assert [node.op for node in nodes_of(result)] == [ops.EXPONENTIAL] * trips


def test_rotating_constants_fold_once_unrolled():
    def step(i, x, now, later):
        amount = build.reshape(build.slice_(now, [1], [2]), ())
        return [add(x, build.broadcast(amount, x.dims, ())), later, now]

    tables = [build.constant(values, dtypes.F32) for values in ([1, 2], [3, 4])]
    result = optimised(lambda x: repeat(3, [x, *tables], step)[0], VECTOR)
    assert {node.op for node in nodes_of(result)} == {ops.CONSTANT, ops.BROADCAST, ops.ADD}


def test_loops_over_large_arrays_that_would_not_fuse_stay():
    result = optimised(lambda x: repeat(3, [x], lambda i, x: [exp(build.reverse(x, [0]))])[0], VECTOR)
    assert OpenLoop(the_loop(result)).trip_count() == 3


def test_state_is_flattened_and_loses_constants_twins_and_dead_variables():
    def step(i, nested, same, twin, ones, dead, counter):
        x, inner = build.elements(nested)
        scale = build.broadcast(build.convert(counter, dtypes.F32), x.dims, ())
        x = add(build.make(ops.MULTIPLY, add(add(x, same), twin), ones), scale)
        return [build.tuple_([x, inner]), same, twin, ones, exp(dead), add(counter, build.full_like(i, 1))]

    def main(x, y):
        state = [
            build.tuple_([x, build.tuple_([y])]),
            y,
            y,
            build.full_like(x, 1),
            x,
            build.constant(0, dtypes.S32),
        ]
        nested, same, *_ = repeat(20, state, step)
        return build.tuple_([build.element(nested, 0), same])

    result = optimised(main, VECTOR, VECTOR)
    assert str(the_loop(result).shape) == "(s32[], f32[300], f32[300])"
    assert result.entry.root.operands[1] is result.entry.parameters[1]
    assert not body_ops(result) & {ops.EXPONENTIAL, ops.MULTIPLY}


def test_a_state_that_is_one_array_becomes_a_tuple():
    def main(x):
        test = build.computation("test", [x.shape], lambda x: build.compare("GT", x, build.full_like(x, 1)))
        step = build.computation(
            "step", [x.shape], lambda x: build.make(ops.DIVIDE, x, build.full_like(x, 3))
        )
        return build.make(ops.WHILE, x, condition=test, body=step)

    assert str(the_loop(optimised(main, ArrayShape(dtypes.S32))).shape) == "(s32[])"


def test_a_counter_is_known_not_to_be_negative():
    def step(i, total):
        negative, last = (build.compare(d, i, build.full_like(i, n)) for d, n in (("LT", 0), ("GE", 19)))
        return [add(total, build.select(negative, total, build.select(last, total, i)))]

    result = optimised(lambda x: repeat(20, [x], step)[0], ArrayShape(dtypes.S32))
    assert len(nodes_of(result, ops.SELECT)) == 1


def test_invariants_leave_every_loop_of_a_nest():
    def outer(i, x, w):
        return repeat(17, [x, w], lambda j, x, w: [add(x, exp(w)), w])

    result = optimised(lambda x, w: repeat(17, [x, w], outer)[0], VECTOR, VECTOR)
    assert (
        nodes_of(result, ops.EXPONENTIAL) == [n for n in result.entry.nodes if n.op is ops.EXPONENTIAL] != []
    )


def test_transposes_are_hoisted_and_inflating_broadcasts_are_not():
    def step(i, x, w, v):
        outer = add(*(build.broadcast(exp(v), x.dims, [axis]) for axis in (0, 1)))
        return [add(add(x, outer), build.transpose(w, (1, 0))), w, v]

    matrix = ArrayShape(dtypes.F32, (150, 150))
    result = optimised(
        lambda *state: repeat(17, state, step)[0], matrix, matrix, ArrayShape(dtypes.F32, (150,))
    )
    assert not body_ops(result) & {ops.TRANSPOSE, ops.EXPONENTIAL}
    assert ops.BROADCAST in body_ops(result)


def test_an_endless_inner_loop_is_not_hoisted_from_one_that_may_not_run():
    def endless(i, x, w):
        inner = loop([w], lambda w: build.compare("EQ", w, w), lambda w: [add(w, w)])
        return [add(x, build.element(inner, 0)), w]

    scalar = ArrayShape(dtypes.S32)
    entry = build.computation("main", [scalar] * 3, lambda n, x, w: repeat(n, [x, w], endless)[0])
    result = hoist_invariants(Module("m", entry))
    assert sum(node.op is ops.WHILE for node in result.entry.nodes) == 1


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_effects_run_once_a_trip_even_if_invariant_and_unread(trips):
    x = build.parameter(0, VECTOR)
    before = log(exp(x))
    dead, _ = repeat(trips, [x, x], lambda i, dead, w: [add(log(w), log(dead)), w])
    after = log(add(x, x))
    module = Module("m", Computation("main", [x], x, [before, dead, after]))
    assert len(nodes_of(transformed(PASSES, module), ops.CUSTOM_CALL)) == (4 if trips else 2)


def test_empty_variables_leave_the_state():
    empty = ArrayShape(dtypes.F32, (0,))
    result = optimised(
        lambda x, e: build.tuple_(repeat(17, [x, e], lambda i, *xs: map(exp, xs))), VECTOR, empty
    )
    assert str(the_loop(result).shape) == "(s32[], f32[300])"


BRANCHES = """
neg { x = f32[3] parameter(0)  ROOT r = f32[3] negate(x) }
abs { x = f32[3] parameter(0)  ROOT r = f32[3] abs(x) }
both {
  t = (f32[3], f32[3]) parameter(0)
  x = f32[3] get-tuple-element(t), index=0
  y = f32[3] get-tuple-element(t), index=1
  e = f32[3] exponential(x)
  ROOT r = (f32[3], f32[3]) tuple(e, y)
}
same { ROOT t = (f32[3], f32[3]) parameter(0) }
by_key {
  a = f32[] parameter(0)  b = f32[] parameter(1)  c = s32[] parameter(2)  d = s32[] parameter(3)
  e = s32[] parameter(4)  f = s32[] parameter(5)
  ROOT r = pred[] compare(c, d), direction=LT
}
"""


@pytest.mark.parametrize(
    ("selector", "op"),
    [
        ("pred[] constant(true)", "negate"),
        ("pred[] constant(false)", "abs"),
        ("s32[] constant(0)", "negate"),
        ("s32[] constant(-1)", "abs"),
        ("s32[] constant(7)", "abs"),
    ],
)
def test_a_known_branch_is_inlined(selector, op):
    named = (
        "true_computation=neg, false_computation=abs"
        if "pred" in selector
        else "branch_computations={neg, abs}"
    )
    before = f"x = f32[3] parameter(0)\ns = {selector}\nr = f32[3] conditional(s, x, x), {named}"
    check([simplify_loops], before, f"x = f32[3] parameter(0)\nr = f32[3] {op}(x)", BRANCHES)


def test_branches_lose_unread_results_and_operands():
    text = """
        x = f32[3] parameter(0)
        s = s32[] parameter(1)
        n = f32[3] sine(x)
        t = (f32[3], f32[3]) tuple(n, x)
        c = (f32[3], f32[3]) conditional(s, t, t), branch_computations={both, same}
        r = f32[3] get-tuple-element(c), index=1
    """
    result = transformed([dce], module_of(text, BRANCHES))
    assert {node.op for node in nodes_of(result)} == {ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.CONDITIONAL}


@pytest.mark.parametrize(("index", "kept"), [(1, 1), (2, 2)])
def test_a_sort_carries_only_what_is_compared_or_read(index, kept):
    text = f"""
        x = f32[9] parameter(0)
        k = s32[9] parameter(1)
        v = s32[9] parameter(2)
        s = (f32[9], s32[9], s32[9]) sort(x, k, v), dimensions={{0}}, is_stable=true, to_apply=by_key
        r = s32[9] get-tuple-element(s), index={index}
    """
    (sort,) = nodes_of(transformed([dce], module_of(text, BRANCHES)), ops.SORT)
    assert len(sort.operands) == kept


def test_a_nest_of_shared_branches_does_not_explode():
    scalar = ArrayShape(dtypes.F32)
    level = build.computation("leaf", [scalar], exp)
    for _ in range(30):

        def twice(x, branch=level):
            for _ in range(2):
                x = build.make(ops.CONDITIONAL, build.constant(np.True_), x, x, branches=(branch, branch))
            return x

        level = build.computation("level", [scalar], twice)
    assert len(nodes_of(simplify_loops(Module("m", level)))) < 50_000
