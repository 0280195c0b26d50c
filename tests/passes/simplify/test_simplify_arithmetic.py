"""Scalar identities and constant folding."""

import itertools

import numpy as np
import pytest
from support.pass_checks import anonymous_text, check, nodes_of, transformed

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Module
from hlow.hlo.shapes import ArrayShape
from hlow.passes.fold import fold_rearrangements
from hlow.passes.simplify import simplify

INF = float("inf")


def program(dtype, expression):
    """`expression` is "x", "y", a number or (op name, *expressions), over arrays of 64 elements."""

    def body(x, y):
        def make(term):
            if isinstance(term, tuple):
                return build.make(ops.BY_NAME[term[0]], *map(make, term[1:]))
            return {"x": x, "y": y}.get(term) or build.full_like(x, term)

        return make(expression)

    return Module("m", build.computation("main", [ArrayShape(dtypes.BY_NAME[dtype], (64,))] * 2, body))


@pytest.mark.parametrize(
    ("dtype", "before", "after"),
    [
        ("f32", ("add", -0.0, "x"), "x"),
        ("f32", ("subtract", "x", 0.0), "x"),
        ("f32", ("add", ("add", "x", 0.0), 0.0), ("add", "x", 0.0)),
        ("f32", ("add", ("negate", "y"), "x"), ("subtract", "x", "y")),
        ("f32", ("subtract", "x", ("negate", "y")), ("add", "x", "y")),
        ("bf16", ("multiply", 1, "x"), "x"),
        ("f64", ("divide", "x", 1), "x"),
        ("f32", ("divide", "x", -8), ("multiply", "x", -0.125)),
        ("f32", ("maximum", -INF, "x"), "x"),
        ("f32", ("minimum", "x", "x"), "x"),
        ("f32", ("negate", ("negate", "x")), "x"),
        ("f32", ("add", "x", ("multiply", 3, 0.5)), ("add", "x", 1.5)),
        ("f32", ("real", ("complex", "x", "y")), "x"),
        ("f32", ("imag", ("complex", "x", "y")), "y"),
        ("s32", ("add", "x", 0), "x"),
        ("s32", ("multiply", "x", 0), 0),
        ("s32", ("subtract", "x", "x"), 0),
        ("s8", ("add", ("add", "x", 100), 100), ("add", "x", -56)),
        ("s32", ("and", "x", -1), "x"),
        ("u8", ("or", "x", 255), 255),
        ("u8", ("shift-left", "x", 0), "x"),
        ("u8", ("shift-right-logical", "x", 8), 0),
        ("u8", ("minimum", "x", 255), "x"),
        ("pred", ("and", True, "x"), "x"),
        ("pred", ("select", "x", True, False), "x"),
        ("pred", ("select", False, "x", "y"), "y"),
        ("pred", ("select", ("not", "x"), "y", True), ("select", "x", True, "y")),
    ],
    ids=str,
)
def test_identity(dtype, before, after):
    assert anonymous_text(transformed([simplify], program(dtype, before))) == anonymous_text(
        program(dtype, after)
    )


@pytest.mark.parametrize(
    ("dtype", "expression"),
    [
        ("f32", ("add", "x", 0.0)),
        ("f32", ("subtract", "x", -0.0)),
        ("f32", ("subtract", 0.0, "x")),
        ("f32", ("multiply", "x", 0.0)),
        ("f32", ("subtract", "x", "x")),
        ("f32", ("divide", "x", "x")),
        ("f32", ("divide", "x", 3)),
        ("f16", ("divide", "x", 2.0**-20)),
        ("f32", ("add", ("add", "x", 1), 2)),
        ("f32", ("log", ("power", "x", "y"))),
        ("c64", ("multiply", "x", 1)),
        ("s32", ("divide", "x", 4)),
        ("s8", ("shift-right-logical", "x", 7)),
    ],
    ids=str,
)
def test_identities_of_real_numbers_are_not_used(dtype, expression):
    module = program(dtype, expression)
    assert anonymous_text(simplify(module)) == anonymous_text(module)


@pytest.mark.parametrize(
    "dtype", ["pred", "s4", "s8", "u8", "u64", "f8e4m3fnuz", "f8e8m0fnu", "bf16", "f32", "c64"]
)
def test_no_binary_op_with_a_special_operand_changes_its_value(dtype):
    kind = dtypes.BY_NAME[dtype].kind
    numbers = {"pred": [0, 1], "unsigned": [0, 1, 2, 255], "signed": [0, 1, -1, 2, -8]}
    specials = numbers.get(kind, [0.0, -0.0, 1, -1, 2, 0.25, INF, -INF, float("nan")])
    for op in ops.BY_NAME.values():
        if op.arity != 2 or ops.ELEMENTWISE not in op.traits or op in (ops.COMPARE, ops.COMPLEX):
            continue
        if op.kinds and kind not in op.kinds:
            continue
        terms = [(op.name, *pair) for c in ["x", *specials] for pair in (("x", c), (c, "x"))]
        transformed([simplify], program(dtype, ("tuple", *terms)), trials=4)


def test_conversions_there_and_back_go_only_if_they_lose_nothing():
    types = [
        dtypes.BY_NAME[name] for name in ("pred", "s8", "u8", "s32", "u32", "f8e5m2", "bf16", "f16", "f32")
    ]
    removed = set()
    for narrow, wide in itertools.permutations(types, 2):
        x = build.parameter(0, ArrayShape(narrow, (32,)))
        root = build.convert(build.convert(x, wide), narrow)
        module = Module("m", Computation("main", [x], root))
        if not nodes_of(transformed([simplify], module, trials=6)):
            removed.add((narrow.name, wide.name))
    assert {("bf16", "f32"), ("s8", "u32"), ("pred", "s8")} <= removed
    assert not {("f32", "bf16"), ("bf16", "f16"), ("s32", "f32"), ("s32", "s8")} & removed


@pytest.mark.parametrize("direction", ["EQ", "NE", "LT", "LE", "GT", "GE"])
@pytest.mark.parametrize("bound", [-1, 0, 50, 99, 100])
def test_comparisons_are_decided_by_ranges(direction, bound):
    def body():
        counts = build.iota([100], 0, dtypes.S32)
        return build.compare(direction, counts, build.full_like(counts, bound))

    result = transformed([simplify], Module("m", build.computation("main", [], body)), trials=1)
    answers = getattr(np.arange(100), f"__{direction.lower()}__")(bound)
    assert bool(nodes_of(result, ops.COMPARE)) == (len(set(answers)) == 2)


def test_a_range_that_wraps_around_decides_nothing():
    check(
        [simplify],
        """
        i = s8[100] iota(), iota_dimension=0
        c = s8[] constant(100)
        b = s8[100] broadcast(c), dimensions={}
        a = s8[100] add(i, b)
        r = pred[100] compare(a, b), direction=GE
        """,
    )


def test_a_float_is_not_known_to_equal_itself():
    check([simplify], "x = f32[9] parameter(0)\nr = pred[9] compare(x, x), direction=EQ")


def test_wide_index_arithmetic_is_narrowed():
    check(
        [simplify],
        """
        i = u64[20,30] iota(), iota_dimension=0
        j = u64[20,30] iota(), iota_dimension=1
        a = u64[20,30] add(i, j)
        r = u32[20,30] convert(a)
        """,
        """
        i = u32[20,30] iota(), iota_dimension=0
        j = u32[20,30] iota(), iota_dimension=1
        r = u32[20,30] add(i, j)
        """,
    )


def test_small_constants_fold():
    check(
        [simplify],
        """
        i = s32[2,2] iota(), iota_dimension=0
        j = s32[2,2] iota(), iota_dimension=1
        e = pred[2,2] compare(i, j), direction=EQ
        r = f32[2,2] convert(e)
        """,
        "r = f32[2,2] constant({{1, 0}, {0, 1}})",
    )


@pytest.mark.parametrize(
    "text",
    [
        "c = f32[2] constant({1, 2})\nr = f32[2] exponential(c)",
        "c = f32[2] constant({0, -0})\nr = f32[500,2] broadcast(c), dimensions={1}",
        "c = f32[2] constant({1, 2})\nz = f32[] constant(0)\nr = f32[1002] pad(c, z), padding=1000_0",
        "i = s32[1000] iota(), iota_dimension=0\nr = s32[1000] multiply(i, i)",
    ],
)
def test_approximations_and_growth_do_not_fold(text):
    check([simplify], text)


def test_a_uniform_constant_becomes_a_broadcast():
    check(
        [simplify],
        "r = f32[3] constant({nan, nan, nan})",
        "c = f32[] constant(nan)\nr = f32[3] broadcast(c), dimensions={}",
    )


def test_large_constants_are_rearranged_only_on_request():
    weights = np.arange(200 * 300, dtype=np.float32).reshape(200, 300)
    module = Module(
        "m", build.computation("main", [], lambda: build.transpose(build.constant(weights), (1, 0)))
    )
    assert simplify(module).entry.root.op is ops.TRANSPOSE
    np.testing.assert_array_equal(fold_rearrangements(module).entry.root.attrs["value"], weights.T)
