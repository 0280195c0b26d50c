import numpy as np
from support.decisions import AVX2
from support.pass_checks import check, module_of, nodes_of, transformed

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Metadata, Module
from hlow.hlo.shapes import ArrayShape
from hlow.passes.cse import cse
from hlow.passes.inline import SIZE_LIMIT, inline_calls
from hlow.passes.pipeline import run_passes
from hlow.passes.simplify import simplify
from hlow.reference import evaluate

SCALAR = ArrayShape(dtypes.S32)
CALLEES = """
pair {
  x = f32[3] parameter(0)
  n = f32[3] negate(x)
  ROOT t = (f32[3], f32[3]) tuple(x, n)
}
noisy {
  x = f32[3] parameter(0)
  first = f32[3] custom-call(x), custom_call_target="log", custom_call_has_side_effect=true
  n = f32[3] negate(x)
  second = f32[3] custom-call(n), custom_call_target="log", custom_call_has_side_effect=true
  ROOT r = f32[3] abs(x)
}
max1 { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
max2 { p = f32[] parameter(0)  q = f32[] parameter(1)  ROOT s = f32[] maximum(p, q) }
"""


def call(callee, *operands):
    return build.make(ops.CALL, *operands, to_apply=callee)


def tree(depth, combine):
    level = build.computation("leaf", [SCALAR], lambda x: build.make(ops.MULTIPLY, x, x))
    for _ in range(depth):
        level = build.computation("level", [SCALAR], lambda x, callee=level: combine(callee, x))
    return Module("m", level)


def test_calls_and_fusions_are_inlined_and_equal_ones_merge():
    before = """
        x = f32[3] parameter(0)
        a = (f32[3], f32[3]) call(x), to_apply=pair
        b = (f32[3], f32[3]) fusion(x), kind=kLoop, calls=pair
        p = f32[3] get-tuple-element(a), index=1
        q = f32[3] get-tuple-element(b), index=1
        r = f32[3] multiply(p, q)
    """
    after = "x = f32[3] parameter(0)\nn = f32[3] negate(x)\nr = f32[3] multiply(n, n)"
    check([inline_calls], before, after, CALLEES)


def test_effects_are_neither_merged_nor_dropped_nor_reordered():
    text = """
        x = f32[3] parameter(0)
        unread = f32[3] call(x), to_apply=noisy
        equal = f32[3] call(x), to_apply=noisy
        r = f32[3] call(equal), to_apply=noisy
    """
    assert len(transformed([inline_calls, simplify], module_of(text, CALLEES)).entry.effects) == 6


def test_a_tree_of_equal_calls_stays_linear():
    result = inline_calls(tree(60, lambda f, x: build.make(ops.ADD, call(f, x), call(f, x))))
    assert len(result.entry.nodes) == 62
    assert evaluate(result.entry, [np.array(0, np.int32)]) == 0


def test_an_exponential_tree_keeps_some_calls():
    result = run_passes(tree(40, lambda f, x: call(f, call(f, x))), AVX2, verify=True)
    assert len(nodes_of(result)) < 2 * SIZE_LIMIT


def test_the_calls_that_stay_give_the_same_answer(monkeypatch):
    monkeypatch.setattr("hlow.passes.inline.SIZE_LIMIT", 100)
    module = tree(9, lambda f, x: call(f, build.make(ops.ADD, call(f, x), x)))
    assert nodes_of(transformed([inline_calls], module, trials=2), ops.CALL)


def test_a_copy_keeps_its_own_source_or_else_takes_that_of_the_call():
    callee = build.computation("f", [SCALAR], lambda x: build.make(ops.NEGATE, build.make(ops.NOT, x)))
    callee.root.metadata = Metadata(source_line=1)
    x = build.parameter(0, SCALAR)
    site = call(callee, x)
    site.metadata = Metadata(source_line=2)
    result = inline_calls(Module("m", Computation("main", [x], site)))
    assert [node.metadata.source_line for node in nodes_of(result)] == [2, 1]


def test_equal_nodes_and_computations_merge():
    shared = """
        x = f32[3] parameter(0)
        z = f32[] constant(0)
        a = f32[] reduce(x, z), dimensions={0}, to_apply=max1
    """
    before = """
        y = f32[] constant(0)
        b = f32[] reduce(x, y), dimensions={0}, to_apply=max2
        r = f32[] multiply(a, b)
    """
    check([cse], shared + before, shared + "\nr = f32[] multiply(a, a)", CALLEES)


def test_the_two_zeros_and_differently_typed_conversions_stay_apart():
    text = """
        x = s32[] parameter(0)
        a = f32[] constant(0)
        b = f32[] constant(-0)
        c = f32[] convert(x)
        d = f16[] convert(x)
        r = (f32[], f32[], f32[], f16[]) tuple(a, b, c, d)
    """
    check([cse], text)


def test_copies_of_a_function_share_what_they_repeat_but_not_dots_or_unknown_constants():
    callee = """
    scaled {
      x = f32[2,2] parameter(0)
      y = f32[2,2] parameter(1)
      two = f32[] constant(2)
      twos = f32[2,2] broadcast(two), dimensions={}
      unknown = f32[2,2] constant({...})
      square = f32[2,2] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
      ROOT r = f32[2,2] clamp(twos, square, unknown)
    }
    """
    entry = """
        x = f32[2,2] parameter(0)
        a = f32[2,2] call(x, x), to_apply=scaled
        b = f32[2,2] call(x, a), to_apply=scaled
        r = f32[2,2] add(a, b)
    """
    flat = inline_calls(module_of(entry, callee))
    counts = [len(flat.nodes_of([op])) for op in (ops.BROADCAST, ops.DOT, ops.CONSTANT)]
    assert counts == [1, 2, 3]
