"""Quantised types, against the specification's formulas in NumPy."""

import io
from dataclasses import dataclass

import jax
import ml_dtypes
import numpy as np
import pytest
from support.decisions import ZEN_5, Decisions
from support.oracle import assert_close, assert_identical
from support.stablehlo_text import one_op, read, spell_out

import hlow
from hlow.hlo import ops
from hlow.hlo.shapes import ArrayShape, leaves

FLOATS = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass
class Q:
    """A quantised element type. With an axis, it has a list of scales and one of zero points."""

    storage: str = "i8"
    scale: object = 0.25
    zero: object = 3
    axis: int | None = None
    expressed: str = "f32"
    limits: tuple | None = None

    def __call__(self, *dims):
        entries = ",".join(f"{float(s):.17e}:{z}" for s, z in np.broadcast(self.scale, self.zero))
        tables = f", {entries}" if self.axis is None else f":{self.axis}, {{{entries}}}"
        limits = "<{}:{}>".format(*self.limits) if self.limits else ""
        element = f"!quant.uniform<{self.storage}{limits}:{self.expressed}{tables}>"
        return f"tensor<{''.join(f'{size}x' for size in dims)}{element}>"

    @property
    def bounds(self):
        bits = int(self.storage[1:])
        whole = (0, 2**bits - 1) if self.storage[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        return self.limits or whole

    @property
    def dtype(self):
        width = next(width for width in (2, 4, 8, 16, 32) if width >= int(self.storage[1:]))
        return getattr(ml_dtypes if width < 8 else np, f"{'u' * (self.storage[0] == 'u')}int{width}")

    def codes(self, *dims, seed=0):
        return np.random.default_rng(seed).integers(*self.bounds, dims, endpoint=True).astype(self.dtype)

    def _tables(self, rank):
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.reshape(self.scale, shape).astype(FLOATS[self.expressed]), np.reshape(self.zero, shape)

    def values(self, codes):
        scale, zero = self._tables(np.ndim(codes))
        return (np.asarray(codes).astype(np.int64) - zero).astype(scale.dtype) * scale

    def nearest(self, values):
        scale, zero = self._tables(np.ndim(values))
        with np.errstate(over="ignore"):
            steps = np.asarray(values).astype(scale.dtype) / scale + zero.astype(scale.dtype)
        return np.clip(np.rint(steps.astype(np.float64)), *self.bounds).astype(np.int64).astype(self.dtype)


A, B, C = Q(), Q("i8", 0.1, -20), Q("i8", 0.7, 11)
WIDE = Q("i32", 0.125, -5)


def compiled(text, *arguments):
    module = read(text)
    shapes = [leaf for each in module.computations for node in each.nodes for leaf in leaves(node.shape)]
    assert {type(shape) for shape in shapes} == {ArrayShape}
    return hlow.compile(module)(*arguments)


def typed(line, operands, result):
    return one_op(f"{line} : ({', '.join(operands)}) -> RESULT", *operands).replace("RESULT", result)


def function(arguments, result, body):
    listed = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abcde", arguments))
    return f"func.func @main({listed}) -> {result} {{\n{body}\nreturn %r : {result}\n}}\n"


TYPES = [
    Q("i2", 0.3, -1),
    Q("u2", 0.3, 2),
    Q("i3", 0.3, 1),
    Q("i4", [0.3, 0.01, 7], [-8, 0, 7], axis=1),
    Q("u4", 0.3, 8, expressed="f16"),
    Q("i8", 0.013, -128),
    Q("i8", [0.3, 0.5, 2], 0, axis=1, limits=(-127, 127)),
    Q("u8", 0.013, 255, expressed="bf16"),
    Q("i16", 0.013, 30001, expressed="bf16"),
    Q("u16", 1e-3, 40000),
    Q("i27", 1.5, 0),
    Q("i32", 1e-3, 2**31 - 3),
    Q("u32", 0.1, 2**31 + 1, expressed="f64"),
]


@pytest.mark.parametrize("q", TYPES, ids=lambda q: f"{q.storage}:{q.expressed}")
def test_conversions(q):
    codes, floats = q.codes(40, 3), f"tensor<40x3x{q.expressed}>"
    codes[:2] = np.array(q.bounds)[:, None].astype(q.dtype)
    assert_identical(compiled(typed("s.uniform_dequantize %a", [q(40, 3)], floats), codes), q.values(codes))
    x = q.values(codes) * np.random.default_rng(1).uniform(0.5, 1.5, codes.shape)
    x = x.astype(FLOATS[q.expressed])
    x[:2] = [[np.inf], [-np.inf]]
    assert_identical(compiled(typed("s.uniform_quantize %a", [floats], q(40, 3)), x), q.nearest(x))


def test_ties_round_to_even_after_the_zero_point_is_added():
    text = typed("s.uniform_quantize %a", ["<4xf32>"], Q("i8", 0.5, 1)(4))
    assert compiled(text, np.float32([-0.25, 0.25, 0.75, np.nan])).tolist() == [0, 2, 2, 0]


def test_blocks_have_scales_of_their_own():
    element = "!quant.uniform<i8:f32:{0:1, 1:2}, {{1.0:1, 2.0}, {0.5:-3, 4.0:4}}>"
    text = f"!q = {element}\n" + typed("s.uniform_dequantize %a", ["tensor<2x4x!q>"], "<2x4xf32>")
    assert compiled(text, np.int8([[1, 2, 3, 4], [5, 6, 7, 8]])).tolist() == [[0, 1, 6, 8], [4, 4.5, 12, 16]]


@pytest.mark.parametrize(
    ("name", "formula"),
    [("add", np.add), ("multiply", np.multiply), ("maximum", np.maximum), ("subtract", np.subtract)],
)
@pytest.mark.parametrize("types", [(A, A, A), (A, B, C), (WIDE, WIDE, WIDE)])
def test_arithmetic_is_on_the_values(name, formula, types):
    left, right, result = types
    a, b = left.codes(99), right.codes(99, seed=1)
    got = compiled(typed(f"s.{name} %a, %b", [left(99), right(99)], result(99)), a, b)
    assert_identical(got, result.nearest(formula(left.values(a), right.values(b))))


def test_requantise_compare_select_iota_and_constants():
    u = Q("u8", 0.2, 128)
    body = f"""%k = s.constant() <{{value = dense<-56> : <50xi8>}}> : () -> {u(50)}
        %i = s.iota dim = 0 : {B(50)}
        %q = s.uniform_quantize %a : ({A(50)}) -> {B(50)}
        %p = s.compare LT, %q, %k : ({B(50)}, {u(50)}) -> <50xi1>
        %r = s.select %p, %i, %a : (<50xi1>, {B(50)}, {A(50)}) -> {C(50)}"""
    a = A.codes(50)
    is_less = B.values(B.nearest(A.values(a))) < u.values(200)
    want = C.nearest(np.where(is_less, B.values(B.nearest(np.arange(50))), A.values(a)))
    assert_identical(compiled(function([A(50)], C(50), body), a), want)


def test_codes_of_one_quantisation_are_chosen_without_floats():
    module = read(typed("s.clamp %a, %b, %c", [B(), B(9), B()], B(9)))
    assert {node.dtype.name for node in module.entry.nodes} == {"s8"}


def test_scales_follow_their_axis():
    def along(axis):
        return Q("i8", [0.1, 0.2, 0.3], [1, 2, 3], axis)

    body = f"""%t = s.transpose %a, dims = [1, 0] : ({along(0)(3, 4)}) -> {along(1)(4, 3)}
        %s = s.reshape %t : ({along(1)(4, 3)}) -> {along(2)(2, 2, 3)}
        %w = s.broadcast_in_dim %s, dims = [2, 3, 0] : ({along(2)(2, 2, 3)}) -> {along(0)(3, 5, 2, 2)}
        %r = s.uniform_dequantize %w : ({along(0)(3, 5, 2, 2)}) -> <3x5x2x2xf32>"""
    a = A.codes(3, 4)
    want = np.broadcast_to(along(0).values(a).reshape(3, 1, 2, 2), (3, 5, 2, 2))
    assert_identical(compiled(function([along(0)(3, 4)], "<3x5x2x2xf32>", body), a), want)


def test_a_reduction_runs_in_its_regions_quantisation():
    body = f"""%r = s.reduce(%a init: %b) across dimensions = [1] : ({A(3, 40)}, {A()}) -> {WIDE(3)}
        reducer(%x: {WIDE()}, %y: {WIDE()}) {{
          %z = s.add %x, %y : {WIDE()}
          s.return %z : {WIDE()}
        }}"""
    a = A.codes(3, 40)
    got = compiled(function([A(3, 40), A()], WIDE(3), body), a, np.int8(A.zero))
    assert_identical(got, WIDE.nearest(A.values(a).sum(1)))


@pytest.mark.parametrize(("name", "formula", "start"), [("add", np.sum, A.zero), ("maximum", np.max, -128)])
def test_a_reduction_in_short_form(name, formula, start):
    a = A.codes(3, 6) // 16
    text = typed(f"s.reduce(%a init: %b) applies s.{name} across dimensions = [1]", [A(3, 6), A()], A(3))
    assert_identical(compiled(text, a, np.int8(start)), A.nearest(formula(A.values(a), 1)))


def test_padding_pooling_and_sorting():
    body = f"""%p = s.pad %a, %b, low = [1], high = [1], interior = [0] : ({B(10)}, {B()}) -> {B(12)}
        %m = "s.reduce_window"(%p, %b) ({{ ^bb0(%x: {B()}, %y: {B()}):
          %z = s.maximum %x, %y : {B()}
          s.return %z : {B()}
        }}) {{window_dimensions = array<i64: 2>, window_strides = array<i64: 2>}} : ({B(12)}, {B()}) -> {B(6)}
        %r = "s.sort"(%m) ({{ ^bb0(%x: {B()}, %y: {B()}):
          %z = s.compare LT, %x, %y : ({B()}, {B()}) -> <i1>
          s.return %z : <i1>
        }}) {{dimension = 0 : i64}} : ({B(6)}) -> {B(6)}"""
    a = B.codes(10)
    want = np.sort(np.pad(a, 1, constant_values=-128).reshape(6, 2).max(1))
    assert_identical(compiled(function([B(10), B()], B(6), body), a, np.int8(-128)), want)


def test_a_scatter_brings_inputs_and_updates_to_its_regions_quantisation():
    body = f"""%r = "s.scatter"(%a, %b, %c) ({{ ^bb0(%x: {WIDE()}, %y: {WIDE()}):
          %z = s.add %x, %y : {WIDE()}
          s.return %z : {WIDE()}
        }}) {{scatter_dimension_numbers = #s.scatter<inserted_window_dims = [0],
          scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}}
        : ({A(3)}, <5xi32>, {A(5)}) -> {WIDE(3)}"""
    a, places, updates = A.codes(3), np.int32([2, 0, 2, 2, 0]), A.codes(5, seed=1)
    want = WIDE.nearest(A.values(a) + np.bincount(places, A.values(updates)))
    assert_identical(compiled(function([A(3), "<5xi32>", A(5)], WIDE(3), body), a, places, updates), want)


def test_loops_calls_tuples_and_captures():
    body = f"""%n = s.constant dense<0> : <i32>
        %w:2 = s.while(%i = %n, %x = %a) : <i32>, {B(5)}
        cond {{
          %3 = s.constant dense<3> : <i32>
          %p = s.compare LT, %i, %3 : (<i32>, <i32>) -> <i1>
          s.return %p : <i1>
        }} do {{
          %1 = s.constant dense<1> : <i32>
          %j = s.add %i, %1 : <i32>
          %y = func.call @step(%x, %b) : ({B(5)}, {A(5)}) -> {B(5)}
          s.return %j, %y : <i32>, {B(5)}
        }}
        %t = s.tuple %b, %w#1 : tuple<{A(5)}, {B(5)}>
        %e = s.get_tuple_element %t[1] : (tuple<{A(5)}, {B(5)}>) -> {B(5)}
        %r = s.bitcast_convert %e : ({B(5)}) -> <5xi8>"""
    step = typed("s.add %a, %b", [B(5), A(5)], B(5)).replace("@main", "private @step")
    a, b = B.codes(5), A.codes(5) // 16
    want = a
    for _ in range(3):
        want = B.nearest(B.values(want) + A.values(b))
    assert_identical(compiled(function([B(5), A(5)], "<5xi8>", body) + step, a, b), want)


def test_a_device_that_is_sent_nothing_gets_the_zero_point():
    line = '"s.collective_permute"(%a) {source_target_pairs = dense<> : <0x2xi64>}'
    assert compiled(typed(line, [B(2)], B(2)), np.int8([5, 6])).tolist() == [B.zero] * 2


def contraction_types(module):
    node = next(node for node in module.entry.nodes if node.op in (ops.DOT, ops.CONVOLUTION))
    return [x.dtype.name for x in (*node.operands, node)]


def random_type(rng, storage, axis=None, count=1):
    """Scales are powers of two, so that floats give the exact answer too."""
    size = None if axis is None else count
    zero = rng.integers(*Q(storage).bounds, size, endpoint=True) * (rng.random() < 0.8)
    return Q(storage, 2.0 ** rng.integers(-3, 1, size), zero, axis)


def random_result(rng, exact, axis):
    result = random_type(rng, str(rng.choice(["i8", "u8", "i16"])), axis, exact.shape[axis or 0])
    result.scale = result.scale * 2.0 ** np.ceil(np.log2(abs(exact).max(initial=1) * 8 / result.bounds[1]))
    return result


@pytest.mark.parametrize("seed", range(12))
def test_random_dots_run_in_integers(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("bcmnkl", rng.integers(2, 6, 6).tolist()))
    left, right = ("".join(rng.permutation(list(letters))) for letters in ("bcmkl", "bcnkl"))
    left_dims, right_dims = ([sizes[letter] for letter in term] for term in (left, right))
    storage, along = str(rng.choice(["i8", "u8", "i4"])), rng.choice(["n", "b", None])
    p = random_type(rng, storage)
    q = random_type(rng, storage, along and right.index(along), sizes.get(along))
    a, b = p.codes(*left_dims, seed=seed), q.codes(*right_dims, seed=seed + 1)
    exact = np.einsum(f"{left},{right}->bcmn", p.values(a).astype(float), q.values(b).astype(float))
    result = random_result(rng, exact, along and "bcmn".index(along))

    def pairs(letters):
        return " x ".join(str([term.index(letter) for letter in letters]) for term in (left, right))

    line = f"s.dot_general %a, %b, batching_dims = {pairs('bc')}, contracting_dims = {pairs('kl')}"
    text = typed(line, [p(*left_dims), q(*right_dims)], result(*exact.shape))
    assert contraction_types(read(text)) == [storage.replace("i", "s")] * 2 + ["s32"]
    assert_identical(compiled(text, a, b), result.nearest(exact))


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_run_in_integers(seed):
    rng = np.random.default_rng(seed)
    features, batches = [(1, 1), (2, 1), (1, 2)][seed % 3]
    strides, dilations, gaps = rng.integers(1, 3, (3, 2)).tolist()
    padding = rng.integers(-1, 3, (2, 2)).tolist()
    storage, is_per_axis = str(rng.choice(["i8", "u8"])), seed % 2
    p, q = random_type(rng, storage), random_type(rng, storage, 3 if is_per_axis else None, 4)
    a, b = p.codes(2, 3 * features, 7, 8, seed=seed), q.codes(2, 3, 3, 4, seed=seed + 1)
    exact = np.asarray(
        jax.lax.conv_general_dilated(
            *(p.values(a), q.values(b), strides, padding, gaps, dilations),
            *(("NCHW", "HWIO", "NHWC"), features, batches),
        )
    )
    result = random_result(rng, exact, q.axis)
    line = f"""s.convolution(%a, %b) dim_numbers = [b, f, 0, 1]x[0, 1, i, o]->[b, 0, 1, f],
        window = {{stride = {strides}, pad = {padding}, lhs_dilate = {gaps}, rhs_dilate = {dilations}}}
        {{feature_group_count = {features} : i64, batch_group_count = {batches} : i64}}"""
    text = typed(line, [p(*a.shape), q(*b.shape)], result(*exact.shape))
    assert contraction_types(read(text)) == [storage.replace("i", "s")] * 2 + ["s32"]
    assert_identical(compiled(text, a, b), result.nearest(exact))


MATMUL = "s.dot_general %a, %b, contracting_dims = [1] x [0]"


@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [
        (Q("i16", 0.5, 0), Q("i16", 0.5, 0), 4),
        (Q("u8", 0.5, 0), Q("u8", 0.5, 0), 40000),
        (A, Q("i8", [0.5, 1, 2, 4], 0, axis=0), 4),
    ],
    ids=["wide codes", "a long sum", "scales along the sum"],
)
def test_a_sum_that_integers_cannot_give_is_in_floats(left, right, depth):
    a, b = np.full((2, depth), left.bounds[1], left.dtype), np.full((depth, 3), right.bounds[1], right.dtype)
    exact = left.values(a).astype(float) @ right.values(b).astype(float)
    result = Q("i8", exact.max() / 100, 0)
    text = typed(MATMUL, [left(2, depth), right(depth, 3)], result(2, 3))
    assert contraction_types(read(text)) == ["f32"] * 3
    assert (compiled(text, a, b) == 100).all()


def test_a_hybrid_dot_dequantises_its_weights():
    q = Q("i4", [0.1, 0.2, 0.3], 0, axis=1)
    x, w = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32), q.codes(8, 3)
    assert_close(compiled(typed(MATMUL, ["<2x8xf32>", q(8, 3)], "<2x3xf32>"), x, w), x @ q.values(w))


def test_a_matmul_reaches_the_integer_unit():
    decisions = Decisions(spell_out(typed(MATMUL, [B(64, 256), A(256, 128)], C(64, 128))), machine=ZEN_5)
    assert decisions.units == ["vpdpbusd"]


def test_sizes_may_vary():
    q = Q("i8", [0.5, 1, 2], [1, 0, -1], axis=1)
    result = Q("i16", 4.0, 7)
    text = typed(MATMUL, [A("?", 8), q(8, "?")], result("?", 3))
    assert contraction_types(read(text)) == ["s8", "s8", "s32"]
    executable = hlow.compile(read(text))
    for rows in (1, 5):
        a, b = A.codes(rows, 8), q.codes(8, 3)
        assert_identical(executable(a, b), result.nearest(A.values(a) @ q.values(b)))


@pytest.mark.parametrize("is_portable", [True, False])
def test_bytecode(is_portable):
    from jax.extend.mlir import deserialize_portable_artifact
    from jax.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    q = Q("u8", [0.1, 1 / 3], [7, 200], axis=0)
    text = spell_out(typed("s.uniform_dequantize %a", [q(2)], "<2xf32>"))
    data = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version())
    if not is_portable:
        with mlir.make_ir_context() as context:
            deserialize_portable_artifact(data, context).operation.write_bytecode(file := io.BytesIO())
        data = file.getvalue()
    assert_identical(hlow.compile(data)(q.codes(2)), q.values(q.codes(2)))


MALFORMED = {
    "i8:f32, 0.0": "scale 0.0 must be positive and finite in f32",
    "i8:f32, -1.0:2": "scale -1.0 must be positive",
    "i8:f32, 0x7FF8000000000000": "scale nan must be",
    "i8:f16, 1.0e5": "finite in f16",
    "i8:f32, 1.0e-60": "scale 1e-60 must be",
    "i8:f32:0, {1.0, inf}": r"scale inf \(entry 1\)",
    "i8:f32, 1.0:128": "zero point 128 lies outside the storage range -128:127",
    "u4<1:9>:f32:0, {1.0:1, 1.0}": r"zero point 0 \(entry 1\) lies outside the storage range 1:9",
    "i8:f32, 1.0:0.5": "INTEGER_ZERO_POINT",
    "i8<5:5>:f32, 1.0:5": "must rise",
    "i4<-9:7>:f32, 1.0": "within -8:7",
    "i8:f32:1, {1.0, 2.0}": "has 2 scales, but needs 6",
    "i8:f32, {1.0, 2.0}": "has 2 scales, but needs 1",
    "i8:f32:2, {1.0}": "rank 2 has no quantised dimension 2",
    "i8:f32:-1, {1.0}": "no quantised dimension -1",
    "i8:f32:{1:4}, {{1.0}}": "blocks of 4 do not divide dimension 1",
    "i8:f32:{1:3}, {{1.0}, {2.0}}": r"nest as \[1, 2\]",
    "i64:f32, 1.0": "2 to 32 bits",
    "i8:i32, 1.0": "must express a float type",
    "i8:f32": "must look like",
}


@pytest.mark.parametrize("body", MALFORMED)
def test_a_malformed_type_is_an_error_at_its_place(body):
    text = "\n" + typed("s.uniform_dequantize %a", [f"tensor<2x6x!quant.uniform<{body}>>"], "<2x6xf32>")
    with pytest.raises(hlow.HlowError, match=f"test.mlir:2:21: .*{MALFORMED[body]}"):
        read(text)


ROWS, COLUMNS = (Q("i8", [1, 2], 0, axis)(2, 2) for axis in (0, 1))
MISUSED = [
    ("must be quantised alike", typed("s.reverse %a, dims = [0]", [A(2)], B(2))),
    ("must be quantised alike", typed("s.concatenate %a, %b, dim = 0", [A(2), "<2xi8>"], A(4))),
    ("must be quantised alike", function([A(2)], B(2), f"%r = s.negate %a : {A(2)}")),
    ("keep each element's", typed("s.transpose %a, dims = [1, 0]", [ROWS], ROWS)),
    ("keep each element's", typed("s.reshape %a", [ROWS], COLUMNS)),
    ("quantised as a whole", typed("s.reverse %a, dims = [0]", [ROWS], ROWS)),
    ("use uniform_quantize", typed("s.convert %a", ["<2xf32>"], A(2))),
    ("expresses f32, but is made from f16", typed("s.uniform_quantize %a", ["<2xf16>"], A(2))),
    ("its type says", typed("s.uniform_quantize %a", ["<3x2xf32>"], ROWS)),
    ("must have a quantised type", typed("s.uniform_quantize %a", ["<2xf32>"], "<2xi8>")),
    ("its operand must be quantised", typed("s.uniform_dequantize %a", ["<2xi8>"], A(2))),
    ("contracting dimensions", typed(MATMUL, [A(2, 3), A(2, 2)], A(2, 2))),
]


@pytest.mark.parametrize(("message", "text"), MISUSED, ids=[message for message, _ in MISUSED])
def test_a_misused_type_is_an_error_at_its_op(message, text):
    with pytest.raises(hlow.HlowError, match=rf"test.mlir:\d+:\d+: .*{message}"):
        read(text)
