"""Ops on whole arrays, control flow, and what the evaluator promises its callers."""

import tracemalloc

import numpy as np
import pytest
from support.oracle import assert_close, assert_identical, run_xla

import hlow
from hlow.hlo import build, dtypes, ops
from hlow.hlo.shapes import ArrayShape
from hlow.reference import evaluate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ADD = "sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"


def text(body, helpers=""):
    return f"HloModule m\n{helpers}\nENTRY main {{\n{body}\n}}"


def run(body, *arguments, helpers="", custom_calls=None):
    return evaluate(hlow.parse(text(body, helpers)).entry, arguments, custom_calls)


def check_against_xla(body, *arguments, helpers="", compare=assert_close):
    compare(run(body, *arguments, helpers=helpers), run_xla(text(body, helpers), arguments))


def normal(*dims, dtype=np.float32):
    real, imag = np.random.default_rng(dims).normal(size=(2, *dims))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize("dtype", [dtypes.BF16, dtypes.F16, dtypes.F8E5M2], ids=str)
def test_narrow_sums_do_not_stall(dtype):
    total = build.computation("f", [], lambda: build.reduce(ops.ADD, build.full([4096], 1, dtype), 0, [0]))
    assert float(evaluate(total, [])) == 4096


def test_a_long_reduction_keeps_the_order_of_its_operands():
    last_nonzero = """pick { a = s32[] parameter(0)  b = s32[] parameter(1)  z = s32[] constant(0)
        p = pred[] compare(b, z), direction=NE  ROOT c = s32[] select(p, b, a) }"""
    x = np.arange(1001, dtype=np.int32) * (np.arange(1001) % 7 == 3).astype(np.int32)
    body = """x = s32[1001] parameter(0)  z = s32[] constant(0)
        ROOT r = s32[] reduce(x, z), dimensions={0}, to_apply=pick"""
    assert run(body, x, helpers=last_nonzero) == 997


def test_a_long_cumulative_sum():
    x = normal(200_001)
    body = """x = f32[200001] parameter(0)  z = f32[] constant(0)
        ROOT r = f32[200001] reduce-window(x, z), window={size=200001 pad=200000_0}, to_apply=sum"""
    assert_close(run(body, x, helpers=ADD), np.cumsum(x, dtype=np.float64).astype(np.float32), 1e-7)


def test_a_big_dilated_window():
    body = """x = f32[40,50] parameter(0)  z = f32[] constant(0)
        ROOT r = f32[12,27] reduce-window(x, z), to_apply=sum,
            window={size=7x11 stride=2x3 pad=-1_2x3_-1 lhs_dilate=1x2 rhs_dilate=3x2}"""
    check_against_xla(body, normal(40, 50), helpers=ADD)


def test_a_scalar_computation_with_arrays_inside_runs_element_by_element():
    triple = """triple { x = f32[] parameter(0)  b = f32[3] broadcast(x), dimensions={}  z = f32[] constant(0)
        ROOT r = f32[] reduce(b, z), dimensions={0}, to_apply=sum }"""
    body = "x = f32[2,2] parameter(0)  ROOT r = f32[2,2] map(x), dimensions={0,1}, to_apply=triple"
    x = np.float32([[1, 2], [3, 4]])
    assert_identical(run(body, x, helpers=f"{ADD}\n{triple}"), 3 * x)


def test_scatter_applies_updates_in_order_and_skips_a_window_that_sticks_out():
    horner = """horner { a = s32[] parameter(0)  b = s32[] parameter(1)  ten = s32[] constant(10)
        m = s32[] multiply(a, ten)  ROOT c = s32[] add(m, b) }"""
    body = """x = s32[4] parameter(0)  i = s32[5,1] parameter(1)  u = s32[5,2] parameter(2)
        ROOT r = s32[4] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={},
            scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=horner"""
    indices, updates = (
        np.int32([[0], [1], [3], [-1], [0]]),
        np.int32([[1, 2], [3, 4], [9, 9], [9, 9], [5, 6]]),
    )
    assert run(body, np.zeros(4, np.int32), indices, updates, helpers=horner).tolist() == [15, 236, 4, 0]


def test_huge_unsigned_indices_clamp_to_the_end():
    body = """x = f32[5] parameter(0)  i = u64[] parameter(1)
        s = f32[2] dynamic-slice(x, i), dynamic_slice_sizes={2}
        g = f32[2] gather(x, i), offset_dims={0}, collapsed_slice_dims={}, start_index_map={0},
            index_vector_dim=0, slice_sizes={2}
        ROOT t = (f32[2], f32[2]) tuple(s, g)"""
    assert_identical(
        run(body, np.arange(5, dtype=np.float32), np.uint64(2**64 - 1)), [np.float32([3, 4])] * 2
    )


@pytest.mark.parametrize("length", [1, 2, 7, 64, 301])
def test_sort_is_stable_under_any_comparator(length):
    by_second = """by_second { a = f32[] parameter(0)  b = f32[] parameter(1)  c = s32[] parameter(2)
        d = s32[] parameter(3)  ROOT p = pred[] compare(c, d), direction=GT }"""
    body = f"""x = f32[{length},3] parameter(0)  k = s32[{length},3] parameter(1)
        ROOT r = (f32[{length},3], s32[{length},3]) sort(x, k), dimensions={{0}}, to_apply=by_second"""
    x, keys = normal(length, 3), (normal(3, length).T * 3).astype(np.int32)
    order = np.argsort(-keys, axis=0, kind="stable")
    assert_identical(
        run(body, x, keys, helpers=by_second), [np.take_along_axis(y, order, 0) for y in (x, keys)]
    )


def test_an_inconsistent_comparator_still_permutes():
    greater = (
        "gt { a = f32[] parameter(0) b = f32[] parameter(1) ROOT p = pred[] compare(a, b), direction=GT }"
    )
    x = np.where(normal(99) > 0.5, np.nan, normal(1, 99)[0])
    got = run(
        "x = f32[99] parameter(0)  ROOT r = f32[99] sort(x), dimensions={0}, to_apply=gt", x, helpers=greater
    )
    assert_identical(np.sort(got), np.sort(x))


def test_top_k_uses_the_total_order_and_prefers_early_elements():
    body = "x = f32[6] parameter(0)  ROOT r = (f32[5], s32[5]) topk(x), k=5, largest="
    x = np.float32([-0.0, 2, np.nan, 0, 2, -np.inf])
    assert run(body + "true", x)[1].tolist() == [2, 1, 4, 3, 0]
    assert run(body + "false", x)[1].tolist() == [5, 0, 3, 1, 4]


def test_bitcast_sees_memory_through_both_layouts():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    got = run("x = f32[2,3,4]{0,2,1} parameter(0)  ROOT r = f32[4,6]{0,1} bitcast(x)", x)
    assert_identical(got, x.transpose(1, 2, 0).reshape(6, 4).T)


@pytest.mark.parametrize("algorithm, words", [("three_fry", 2), ("philox", 2), ("philox", 3), ("default", 3)])
def test_random_bits_match_xla(algorithm, words):
    shapes = ["u32[]", "u32[3,5,3]", "u32[3,4,2]", "u8[7]", "u16[2,3]", "u64[5]"]
    lines = [f"state0 = u64[{words}] parameter(0)"]
    for n, shape in enumerate(shapes):
        lines += [
            f"r{n} = (u64[{words}], {shape}) rng-bit-generator(state{n}), algorithm=rng_{algorithm}",
            f"state{n + 1} = u64[{words}] get-tuple-element(r{n}), index=0",
            f"b{n} = {shape} get-tuple-element(r{n}), index=1",
        ]
    lines.append(f"ROOT t = (u64[{words}], {', '.join(shapes)}) tuple(state6, b0, b1, b2, b3, b4, b5)")
    state = np.uint64([0x0123_4567_89AB_CDEF, 2**64 - 5, 7][:words])  # the counter carries
    check_against_xla("\n".join(lines), state, compare=assert_identical)


def test_rng_follows_its_distribution():
    def draw(dtype, distribution):
        body = f"""a = {dtype}[] constant(3)  b = {dtype}[] constant(7)
            ROOT r = {dtype}[20000] rng(a, b), distribution=rng_{distribution}"""
        return run(body).astype(float)

    assert set(draw("s32", "uniform")) == {3, 4, 5, 6}
    uniform, gaussian = draw("bf16", "uniform"), draw("f32", "normal")
    assert uniform.min() == 3 and 6.9 < uniform.max() < 7
    np.testing.assert_allclose([uniform.mean(), gaussian.mean(), gaussian.std()], [5, 3, 7], atol=0.15)


@pytest.mark.parametrize(
    "kind, source, result",
    [
        ("FFT", "c64[2,5,6]", "c64[2,5,6]"),
        ("IFFT", "c64[2,5,6]", "c64[2,5,6]"),
        ("RFFT", "f32[2,5,6]", "c64[2,5,4]"),
        ("IRFFT", "c64[2,5,4]", "f32[2,5,6]"),
    ],
)
def test_fft_matches_xla(kind, source, result):
    x = normal(2, 5, int(source[-2]), dtype=dtypes.BY_NAME[source[:3]].numpy)
    check_against_xla(
        f"x = {source} parameter(0) ROOT r = {result} fft(x), fft_type={kind}, fft_length={{5,6}}", x
    )


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_triangular_solve_reads_one_triangle(left, lower, transpose):
    a, b = normal(2, 4, 4, dtype=complex), normal(1, 2, 4, 4, dtype=complex)[0]
    body = f"""a = c128[2,4,4] parameter(0)  b = c128[2,4,4] parameter(1)
        ROOT x = c128[2,4,4] triangular-solve(a, b),
            left_side={left}, lower={lower}, transpose_a={transpose}"""
    x = run(body.replace("True", "true").replace("False", "false"), a, b)
    a = np.tril(a) if lower else np.triu(a)
    a = {"NO_TRANSPOSE": a, "TRANSPOSE": a.mT, "ADJOINT": a.mT.conj()}[transpose]
    assert_close(a @ x if left else x @ a, b)


@pytest.mark.parametrize("lower", ["true", "false"])
def test_cholesky_reads_one_triangle_and_marks_failure_with_nan(lower):
    factor = np.float32([[2, 0], [1, 3]])
    a = np.stack([np.tril(factor @ factor.T), np.float32([[1, 0], [5, 1]])])
    body = f"a = f32[2,2,2] parameter(0)  ROOT r = f32[2,2,2] cholesky(a), lower={lower}"
    got = run(body, a) if lower == "true" else run(body, a.mT).mT
    assert_identical(got, np.stack([factor, np.full((2, 2), np.nan, np.float32)]))


def test_batch_norm_matches_xla():
    body = """x = f32[4,3,5] parameter(0)  g = f32[4,3,5] parameter(1)  s = f32[3] parameter(2)
        o = f32[3] parameter(3)
        t = (f32[4,3,5], f32[3], f32[3]) batch-norm-training(x, s, o), epsilon=0.01, feature_index=1
        m = f32[3] get-tuple-element(t), index=1  v = f32[3] get-tuple-element(t), index=2
        i = f32[4,3,5] batch-norm-inference(g, s, o, m, v), epsilon=0.01, feature_index=1
        d = (f32[4,3,5], f32[3], f32[3]) batch-norm-grad(x, s, m, v, g), epsilon=0.01, feature_index=1
        ROOT r = ((f32[4,3,5], f32[3], f32[3]), f32[4,3,5], (f32[4,3,5], f32[3], f32[3])) tuple(t, i, d)"""
    check_against_xla(body, *normal(2, 4, 3, 5), *normal(2, 3))


def test_results_never_share_memory_with_arguments():
    x = np.arange(4, dtype=np.float32)
    body = """x = f32[4] parameter(0)  k = token[] after-all()  d = f32[4] add-dependency(x, k)
        ROOT t = (f32[4], token[]) tuple(d, k)"""
    result, token = run(body, x)
    assert_identical(result, x)
    assert not np.shares_memory(result, x) and (token.dtype, token.shape) == (np.bool_, ())


def test_dead_values_are_freed():
    def chain(x):
        for _ in range(100):
            x = build.make(ops.NEGATE, x)
        return x

    x = np.ones(250_000, np.float32)
    computation = build.computation("chain", [ArrayShape(dtypes.F32, x.shape)], chain)
    tracemalloc.start()
    evaluate(computation, [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * x.nbytes


def test_registered_calls_run_in_order_and_cannot_change_arguments():
    seen = []

    def note(node, x):
        seen.append(x.tolist())
        x[...] = 0

    body = """x = f32[2] parameter(0)
        a = () custom-call(x), custom_call_target="note", custom_call_has_side_effect=true
        y = f32[2] custom-call(x), custom_call_target="twice"
        b = () custom-call(y), custom_call_target="note", custom_call_has_side_effect=true
        ROOT r = f32[2] add(x, y)"""
    got = run(body, np.float32([1, 2]), custom_calls={"note": note, "twice": lambda node, x: 2 * x})
    assert (got.tolist(), seen) == ([3, 6], [[1, 2], [2, 4]])


@pytest.mark.parametrize(
    "root, argument, message",
    [
        ("f32[20] constant({...})", np.float32(1), "xla_dump_large_constants"),
        ('f32[] custom-call(x), custom_call_target="missing"', np.float32(1), "registered.*missing"),
        ('f32[] custom-call(x), custom_call_target="wrong"', np.float32(1), r"'wrong' must be f32\[\]"),
        ('f32[] custom-call(x), custom_call_target="lapack_spotrf_ffi"', np.float32(1), "does not take"),
        ("f32[] negate(x)", np.float64(1), r"parameter 0 must be f32\[\]"),
    ],
)
def test_refusals(root, argument, message):
    with pytest.raises(hlow.HlowError, match=message):
        run(
            f"x = f32[] parameter(0)  ROOT r = {root}",
            argument,
            custom_calls={"wrong": lambda node, x: [x, x]},
        )


def test_select_and_scatter_gives_the_type_of_its_source():
    greater = "ge { a = s32[] parameter(0)  b = s32[] parameter(1)  c = pred[] compare(a, b), direction=GE }"
    body = """r = f32[2] select-and-scatter(s32[2] constant({1, 2}), f32[1] constant({0.5}),
        f32[] constant(0.25)), window={size=2}, select=ge, scatter=sum"""
    assert_identical(run(body, helpers=f"{ADD}\n{greater}"), np.float32([0.25, 0.75]))
