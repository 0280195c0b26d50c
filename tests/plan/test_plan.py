import numpy as np
import pytest

import hlow
from hlow.backends.cpu.build import lower
from hlow.hlo import build, dtypes, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Module
from hlow.hlo.rewrite import inlined
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.passes.pipeline import run_passes
from hlow.plan.thunks import Buffer, Call, Conditional, Copy, Plan, While, walk
from hlow.plan.verifier import verify_plan
from hlow.target import cpu

SCAN = """HloModule m
test {
  s = (s32[], f32[100,64]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  ROOT more = pred[] compare(i, s32[] constant(100)), direction=LT
}
body {
  s = (s32[], f32[100,64]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  rows = f32[100,64] get-tuple-element(s), index=1
  zero = s32[] constant(0)
  row = f32[1,64] dynamic-slice(rows, i, zero), dynamic_slice_sizes={1,64}
  new = f32[100,64] dynamic-update-slice(rows, f32[1,64] tanh(row), i, zero)
  ROOT next = (s32[], f32[100,64]) tuple(s32[] add(i, s32[] constant(1)), new)
}
ENTRY main {
  x = f32[100,64] parameter(0)
  start = (s32[], f32[100,64]) tuple(s32[] constant(0), x)
  end = (s32[], f32[100,64]) while(start), condition=test, body=body
  ROOT y = f32[100,64] get-tuple-element(end), index=1
}"""


def plan_of(text, donated=()):
    return lower(run_passes(hlow.parse(text), cpu.host()), cpu.host(), donated).plan


def large_copies(thunks):
    return [thunk for thunk in walk(thunks) if isinstance(thunk, Copy) and thunk.target.nbytes > 1000]


def test_a_loop_updates_its_state_in_place():
    plan = plan_of(SCAN)
    (loop,) = (thunk for thunk in plan.thunks if isinstance(thunk, While))
    assert not large_copies([loop]) and len(large_copies(plan.thunks)) == 1
    assert plan.arena_bytes < 1000
    assert "while:" in str(plan)


def test_a_donated_argument_is_not_even_copied_once():
    plan = plan_of(SCAN, donated=[0])
    assert not large_copies(plan.thunks) and plan.results[0].kind == "argument"


def test_a_chain_reuses_its_memory():
    steps = "\n".join(
        f"x{n + 1} = f32[512,512] dot(x0, x{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
        for n in range(9)
    )
    assert plan_of(f"x0 = f32[512,512] parameter(0)\n{steps}").arena_bytes <= 2 * 512 * 512 * 4


def test_the_verifier_sees_live_buffers_overlap():
    source, first, second = Buffer(64, "argument"), Buffer(64), Buffer(64, number=32)
    result = Buffer(64, "result")
    with pytest.raises(AssertionError, match="holds no value"):
        verify_plan(Plan([Copy(source, first), Copy(source, second), Copy(first, result)], [result]))


def test_the_verifier_follows_trips_branches_and_routines():
    source, kept, rival = Buffer(64, "argument"), Buffer(64), Buffer(64, number=32)
    result = Buffer(64, "result")
    make, use, spoil = Copy(source, kept), Copy(kept, result), Copy(source, rival)

    def loop(*body, predicate=source):
        return While(condition=[], predicate=predicate, body=list(body), node=None, state=[])

    def choice(*branches):
        return Conditional(selector=source, branches=list(branches), node=None)

    def verify(*thunks):
        verify_plan(Plan(list(thunks), [], routines=[[spoil], [use]]))

    verify(make, loop(use), Call(1))
    verify(loop(make, use, spoil))
    verify(choice([make], [spoil, make]), use)
    for faulty in (
        [make, loop(use, spoil)],
        [make, loop(loop(Call(1)), Call(0))],
        [make, loop(spoil, predicate=kept)],
        [loop(make), use],
        [choice([make], []), use],
        [make, choice([], [spoil]), use],
        [make, Call(0), use],
    ):
        with pytest.raises(AssertionError, match="holds no value"):
            verify(*faulty)


def nest_of_shared_computations(depth, kind):
    """Each level names the one below twice. A run takes one path down, and adds the step to x at its end."""
    state = TupleShape(
        (ArrayShape(dtypes.S32), ArrayShape(dtypes.S32, (2000,)), ArrayShape(dtypes.S32, (2000,)))
    )

    def leaf(state):
        turns, x, step = build.elements(state)
        return build.tuple_([(Term(turns) - 1).node, (Term(x) + Term(step)).node, step])

    def twice(state):
        if kind == "while":
            first = build.make(ops.WHILE, state, condition=goes_on, body=level)
            return build.make(ops.WHILE, first, condition=goes_on, body=level)
        is_odd = (Term(build.element(state, 0)) & 1).equals(1).node
        return build.make(ops.CONDITIONAL, is_odd, state, state, branches=(level, level))

    goes_on = build.computation("goes_on", [state], lambda state: (Term(build.element(state, 0)) > 0).node)
    level = build.computation("leaf", [state], leaf)
    for _ in range(depth):
        level = build.computation("level", [state], twice)

    def main(*arrays):
        return inlined(level, [build.tuple_(arrays)]).value

    return Module("m", build.computation("main", state.elements, main))


@pytest.mark.parametrize(
    ("kind", "turns", "added"), [("while", 3, 3), ("conditional", 3, 1), ("conditional", 2, 1)]
)
def test_a_nest_of_shared_computations_does_not_explode(kind, turns, added, monkeypatch):
    monkeypatch.setattr("hlow.plan.planner._REPEATED_STEPS", 20)
    module = nest_of_shared_computations(20, kind)
    x, step = np.arange(4000, dtype=np.int32).reshape(2, -1)
    left, total, same = hlow.compile(module)(np.int32(turns), x, step)
    assert left == turns - added
    np.testing.assert_array_equal([total, same], [x + added * step, step])
    verify_plan(plan_of(str(module)))
