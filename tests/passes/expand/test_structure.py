import numpy as np
import pytest
from support.expansion import expanded, ops_in

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.passes.expand import check_core, expand
from hlow.passes.pipeline import run_passes
from hlow.readers import parse
from hlow.reference import evaluate
from hlow.target.machine import Machine

X = np.float32([3, -1, 4, -2])

BRANCHING = """
keep { ROOT pair = (f32[], f32[]) parameter(0) }
flip {
  pair = (f32[], f32[]) parameter(0)
  a = f32[] get-tuple-element(pair), index=0
  b = f32[] get-tuple-element(pair), index=1
  row = f32[1] reshape(b)
  minus = f32[1] negate(row)
  c = f32[] reshape(minus)
  ROOT flipped = (f32[], f32[]) tuple(a, c)
}
function {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  zero = f32[] constant(0)
  negative = pred[] compare(b, zero), direction=LT
  pair = (f32[], f32[]) tuple(a, b)
  chosen = (f32[], f32[]) conditional(negative, pair, pair), true_computation=flip, false_computation=keep
  c = f32[] get-tuple-element(chosen), index=0
  d = f32[] get-tuple-element(chosen), index=1
  ROOT sum = f32[] add(c, d)
}
"""

LOOPING = """
small {
  x = f32[] parameter(0)
  limit = f32[] constant(10)
  size = f32[] abs(x)
  ROOT more = pred[] compare(size, limit), direction=LT
}
twice {
  x = f32[] parameter(0)
  ROOT y = f32[] add(x, x)
}
function {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT grown = f32[] while(b), condition=small, body=twice
}
"""

MAP = "ROOT y = f32[4] map(x, x), dimensions={0}, to_apply=function"
REDUCE = "zero = f32[] constant(0)\n ROOT y = f32[] reduce(x, zero), dimensions={0}, to_apply=function"


def program(entry, callees=""):
    return parse(f"HloModule test\n{callees}\nENTRY main {{\n x = f32[4] parameter(0)\n {entry}\n}}")


def run(module):
    return evaluate(expanded(module).entry, [X])


def test_a_core_module_comes_back_as_it_is():
    module = program("ROOT y = f32[4] add(x, x)")
    assert expand(module) is module


def test_check_core_names_the_offender():
    with pytest.raises(AssertionError, match="y = f32.4. map"):
        check_core(program(MAP, BRANCHING))


@pytest.mark.parametrize(("entry", "want"), [(MAP, [6, 0, 8, 0]), (REDUCE, 10)])
def test_conditionals_in_scalar_computations_become_selects(entry, want):
    module = program(entry, BRANCHING)
    assert run(module).tolist() == want
    assert ops.CONDITIONAL not in ops_in(expand(module))


def test_a_map_that_loops_runs_element_by_element():
    assert run(program(MAP, LOOPING)).tolist() == [12, -16, 16, -16]


def test_a_combiner_that_loops_is_refused():
    with pytest.raises(HlowError, match="reduce y: .*function holds `grown = f32.. while`"):
        expand(program(REDUCE, LOOPING))


def test_calls_share_one_copy_of_their_callee():
    callee = "f {\n a = f32[4] parameter(0)\n b = f32[4] parameter(1)\n ROOT c = f32[4] multiply(a, b)\n}"
    module = program("y = f32[4] call(x, x), to_apply=f\n ROOT z = f32[4] call(y, x), to_apply=f", callee)
    np.testing.assert_array_equal(run(module), X**3)
    assert len(expand(module).computations) == 2


def test_annotations_vanish_and_top_k_is_an_op():
    module = program("""y = f32[4] custom-call(x), custom_call_target="Sharding"
        z = f32[4] copy(y)
        ROOT top = (f32[2], s32[2]) custom-call(z), custom_call_target="TopK" """)
    assert [x.tolist() for x in run(module)] == [[4, 3], [2, 0]]
    assert ops_in(expand(module)) == {ops.PARAMETER, ops.TOPK}


def test_approximate_top_k_is_exact():
    import jax

    module = parse(jax.jit(lambda x: jax.lax.approx_min_k(x, 2)).lower(X).as_text())
    assert [x.tolist() for x in run(module)] == [[-2, -1], [3, 1]]
    assert ops.CUSTOM_CALL not in ops_in(expand(module))


def test_a_custom_call_of_the_wrong_shape_is_refused():
    with pytest.raises(HlowError, match="Sharding y: it gives f32.4., not f32.2."):
        expand(program('ROOT y = f32[2] custom-call(x), custom_call_target="Sharding"'))


def doubling_calls(depth, shape):
    """`function` stands for 2**depth additions."""
    parameters = f"a = {shape} parameter(0)\n b = {shape} parameter(1)\n"
    text = f"f0 {{\n {parameters} ROOT c = {shape} add(a, b)\n}}\n"
    for level in range(1, depth + 1):
        name, callee = "function" if level == depth else f"f{level}", f"to_apply=f{level - 1}"
        calls = f"c = {shape} call(a, b), {callee}\n ROOT d = {shape} call(c, b), {callee}"
        text += f"{name} {{\n {parameters} {calls}\n}}\n"
    return text


def test_a_combiner_too_big_to_flatten_is_refused():
    with pytest.raises(HlowError, match="reduce y: .*more than 50000 instructions"):
        expand(program(REDUCE, doubling_calls(40, "f32[]")))


def test_later_passes_keep_big_calls_shared():
    module = program("ROOT y = f32[4] call(x, x), to_apply=function", doubling_calls(24, "f32[4]"))
    result = run_passes(module, Machine("x86_64", "generic", frozenset(), 16, 16))
    check_core(result)
    assert sum(len(computation.nodes) for computation in result.computations) < 50_000
