"""Sort and top-k against NumPy's stable sorts. Shapes are chosen to reach each algorithm and its tails."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.cpu_targets import CPU_TARGETS, MACHINES, compile_for
from support.gpu_targets import CUDA, OPENCL, ROCM, UNCHECKED

import hlow
from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.schedule.library.keys import find_keys


def shape_of(x):
    return ArrayShape(dtypes.from_numpy(x.dtype), x.shape)


def run(body, arrays, target="cpu"):
    results = hlow.compile(Module("test", build.computation("main", map(shape_of, arrays), body)), target)(
        *arrays
    )
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else (results,))]


def comparator(rule, types):
    return build.computation("precedes", [ArrayShape(type) for type in types for _ in range(2)], rule)


def sort(rule, arrays, axis, target="cpu"):
    precedes = comparator(rule, [shape_of(x).dtype for x in arrays])
    return run(lambda *xs: build.make(ops.SORT, *xs, dimension=axis, to_apply=precedes), arrays, target)


def total(direction, x, y):
    return build.make(ops.COMPARE, x, y, direction=direction, total_order=x.dtype.is_float)


def canonical(x):
    zero = build.constant(0, x.dtype)
    unsigned_zero = build.select(build.compare("EQ", x, zero), zero, x)
    return build.select(build.compare("NE", x, x), build.constant(np.nan, x.dtype), unsigned_zero)


def like_jax(x, y, *payloads):
    return total("LT", canonical(x), canonical(y))


def three_keys(a, b, c, d, e, f, *payloads):
    """Up by the first operand, down by the second, up by the third."""
    tail = build.select(total("NE", c, d), total("LT", d, c), total("LT", e, f))
    return build.make(ops.OR, total("LT", a, b), build.make(ops.AND, total("EQ", a, b), tail))


def sample(dims, name, seed=0):
    """Values from all over the type's range, with repeats, and its special ones."""
    rng, dtype = np.random.default_rng(seed), dtypes.BY_NAME[name]
    count = max(dims) // 2 + 1
    if dtype is dtypes.PRED:
        return rng.random(dims) < 0.5
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        drawn = rng.integers(limits.min, limits.max, count, f"{dtype.kind[0]}8".replace("s", "i"))
        pool = np.array([*drawn.tolist(), limits.min, limits.max], drawn.dtype)
    else:
        pool = np.array([*rng.standard_normal(count), 0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan])
    return rng.choice(pool, dims).astype(dtype.numpy)


def ranks(x):
    """Small integers in the total order of x."""
    if shape_of(x).dtype.is_float:
        bits = x.astype(np.float64).view(np.int64)
        x = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    elif x.itemsize == 1:
        x = x.astype(np.int64)
    return np.unique(x, return_inverse=True)[1].reshape(x.shape)


def assert_permuted(results, arrays, order, axis):
    for got, x in zip(results, arrays, strict=True):
        want = np.take_along_axis(x, order, axis)
        assert got.shape == want.shape and got.tobytes() == want.tobytes()


LAYOUTS = [
    ((5, 1), 1),
    ((19, 7), 1),
    ((3, 33, 5), 1),
    ((9, 32), 0),
    ((2, 1501), 1),
    ((1100, 3), 0),
    ((40_001,), 0),
]


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize(("dims", "axis"), LAYOUTS)
def test_argsort_is_stable_with_equal_zeros_and_nan_last(dims, axis, target):
    x = sample(dims, "f32")
    arrays = [x, np.arange(x.size, dtype=np.int32).reshape(dims)]
    assert_permuted(sort(like_jax, arrays, axis, target), arrays, np.argsort(x, axis, kind="stable"), axis)


@pytest.mark.parametrize("dims", [(11, 13), (2, 1100)])
@pytest.mark.parametrize(
    "name", ["pred", "s4", "u8", "s16", "u32", "s64", "u64", "f8e5m2", "bf16", "f16", "f64"]
)
def test_every_kind_of_key_descends_in_total_order(name, dims):
    arrays = [sample(dims, name), sample(dims, "f64", seed=1)]
    results = sort(lambda x, y, *payloads: total("GT", x, y), arrays, 1)
    assert_permuted(results, arrays, np.argsort(-ranks(arrays[0]), kind="stable"), 1)


@pytest.mark.parametrize("dims", [(10, 50), (2, 1203), (1, 33_000)])
def test_keys_that_span_several_words(dims):
    arrays = [sample(dims, "pred"), sample(dims, "s8", seed=1) // 64, sample(dims, "f64", seed=2)]
    order = np.lexsort([ranks(arrays[2]), -ranks(arrays[1]), ranks(arrays[0])])
    assert_permuted(sort(three_keys, arrays, 1), arrays, order, 1)


def test_plain_less_than_leaves_zeros_of_either_sign_in_place():
    x = np.random.default_rng(0).choice(np.array([0.0, -0.0, 1.0, -1.0], np.float32), (3, 40))
    results = sort(lambda x, y: build.compare("LT", x, y), [x], 1)
    assert_permuted(results, [x], np.argsort(x, kind="stable"), 1)


def test_digits_that_all_keys_share_are_skipped_safely():
    x = np.random.default_rng(0).integers(0, 3, (2, 2000)) << 40
    arrays = [x, sample(x.shape, "f32")]
    results = sort(lambda x, y, *payloads: total("LT", x, y), arrays, 1)
    assert_permuted(results, arrays, np.argsort(x, kind="stable"), 1)


def by_difference(x, y, *payloads):
    return build.compare("LT", build.make(ops.SUBTRACT, x, y), build.constant(0, x.dtype))


@pytest.mark.parametrize(("dims", "axis"), LAYOUTS[:-1])
def test_a_comparator_without_keys_sorts_stably(dims, axis):
    arrays = [np.random.default_rng(0).integers(-9, 9, dims, np.int32), sample(dims, "f16")]
    order = np.argsort(arrays[0], axis, kind="stable")
    assert_permuted(sort(by_difference, arrays, axis), arrays, order, axis)


def erratic(x, y):
    return build.compare("GT", build.make(ops.MULTIPLY, x, y), build.make(ops.XOR, x, y))


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_an_inconsistent_comparator_gives_a_permutation(target):
    x = sample((3, 777), "s32")
    np.testing.assert_array_equal(np.sort(sort(erratic, [x], 1, target)[0]), np.sort(x))


@pytest.mark.parametrize(
    ("rule", "descending"),
    [
        (like_jax, [False]),
        (three_keys, [False, True, False]),
        (lambda x, y, *rest: build.make(ops.NOT, total("GE", y, x)), [True]),
        (by_difference, None),
        (lambda x, y, *rest: total("LE", x, y), None),
        (lambda x, y, *rest: total("LT", canonical(x), y), None),
        (lambda x, y, z, *rest: total("LT", x, z), None),
        (lambda a, b, c, d, *rest: build.make(ops.OR, total("LT", a, b), total("LT", c, d)), None),
    ],
)
def test_only_strict_lexicographic_orders_have_keys(rule, descending):
    keys = find_keys(comparator(rule, [dtypes.F32] * 3))
    assert (keys and [key.order.descending for key in keys]) == descending


def check_top_k(x, k, largest=True, target="cpu"):
    values, positions = run(lambda x: build.make(ops.TOPK, x, k=k, largest=largest), [x], target)
    order = np.argsort(-ranks(x) if largest else ranks(x), kind="stable")[..., :k]
    np.testing.assert_array_equal(positions, order)
    assert_permuted([values], [x], order, -1)


@pytest.mark.parametrize("target", CPU_TARGETS)
@pytest.mark.parametrize(
    ("dims", "k"),
    [
        ((3, 1), 1),
        ((9, 5), 2),
        ((2, 3, 100), 3),
        ((64,), 1),
        ((5, 5001), 40),
        ((2, 3000), 3000),
        ((200_001,), 99),
    ],
)
def test_top_k_takes_the_lower_position_of_equals(dims, k, target):
    check_top_k(sample(dims, "f32"), k, target=target)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("name", ["pred", "s8", "u32", "s64", "f8e4m3fn", "bf16", "f16", "f64"])
def test_top_k_of_every_kind_of_type(name, largest):
    check_top_k(sample((4, 1000), name), 20, largest)


def test_top_k_of_sorted_constant_and_extreme_rows():
    ascending = np.arange(4100, dtype=np.int32)
    lowest = np.full_like(ascending, np.iinfo(np.int32).min)
    few_above_lowest = np.where(ascending % 4090 < 5, ascending, lowest)
    check_top_k(np.stack([ascending, ascending[::-1], ascending * 0, lowest, few_above_lowest]), 150)


def on_any_number_of_cores(body, arrays):
    """The results, which must have the same bits on each."""
    module = Module("test", build.computation("main", map(shape_of, arrays), body))
    outcomes = [compile_for(replace(MACHINES[0], cores=cores), module)(*arrays) for cores in (2, 16, 64)]
    first, *others = ([np.asarray(x) for x in (xs if isinstance(xs, tuple) else [xs])] for xs in outcomes)
    assert all(x.tobytes() == y.tobytes() for other in others for x, y in zip(first, other))
    return first


def sort_on_any_number_of_cores(rule, arrays, axis):
    precedes = comparator(rule, [shape_of(x).dtype for x in arrays])
    return on_any_number_of_cores(
        lambda *xs: build.make(ops.SORT, *xs, dimension=axis, to_apply=precedes), arrays
    )


@pytest.mark.parametrize(("dims", "axis", "name"), [((600_001,), 0, "f32"), ((50_001, 5), 0, "f64")])
def test_cores_share_a_radix_sort(dims, axis, name):
    x = sample(dims, name)
    arrays = [x, np.arange(x.size, dtype=np.int32).reshape(dims)]
    results = sort_on_any_number_of_cores(like_jax, arrays, axis)
    assert_permuted(results, arrays, np.argsort(x, axis, kind="stable"), axis)


@pytest.mark.parametrize(("dims", "axis"), [((4096,), 0), ((32_769,), 0), ((5, 10_001), 1), ((7000, 2), 0)])
@pytest.mark.parametrize("trend", [0, 1, -1])
def test_cores_share_a_merge_sort(dims, axis, trend):
    keys = np.random.default_rng(0).integers(-9, 9, dims) + trend * np.indices(dims)[axis]
    arrays = [keys.astype(np.int32), sample(dims, "f32")]
    order = np.argsort(keys, axis, kind="stable")
    assert_permuted(sort_on_any_number_of_cores(by_difference, arrays, axis), arrays, order, axis)


def test_cores_that_share_an_inconsistent_comparator_give_one_permutation():
    x = sample((2, 20_011), "s32")
    np.testing.assert_array_equal(np.sort(sort_on_any_number_of_cores(erratic, [x], 1)[0]), np.sort(x))


@pytest.mark.parametrize(
    ("dims", "name", "k"),
    [
        ((5, 140_001), "f32", 30),
        ((300_001,), "f32", 5000),
        ((3, 70_001), "bf16", 3000),
        ((100_000,), "s8", 4000),
        ((100_000,), "f64", 20_000),
        ((100_000,), "one digit", 4000),
    ],
)
def test_cores_share_a_top_k(dims, name, k):
    x = sample(dims, "u32") % 999 if name == "one digit" else sample(dims, name)
    values, positions = on_any_number_of_cores(lambda x: build.make(ops.TOPK, x, k=k, largest=True), [x])
    order = np.argsort(-ranks(x), kind="stable")[..., :k]
    np.testing.assert_array_equal(positions, order)
    assert_permuted([values], [x], order, -1)


# The grid kernels. A tile holds 4096 items of one word, and fewer of several.


@pytest.mark.parametrize(
    ("dims", "axis", "target"),
    [
        *((dims, axis, CUDA) for dims, axis in LAYOUTS[:-1]),
        ((2, 9001), 1, ROCM),
        ((2, 9001), 1, OPENCL),
        ((40_001,), 0, UNCHECKED),
    ],
)
def test_grid_argsort(dims, axis, target):
    x = sample(dims, "f32")
    arrays = [x, np.arange(x.size, dtype=np.int32).reshape(dims)]
    assert_permuted(sort(like_jax, arrays, axis, target), arrays, np.argsort(x, axis, kind="stable"), axis)


@pytest.mark.parametrize(("dims", "target"), [((2, 300), CUDA), ((1, 70_000), UNCHECKED)])
def test_grid_keys_that_span_several_words(dims, target):
    arrays = [sample(dims, "s64") >> 62, sample(dims, "s64", seed=1) >> 61, sample(dims, "f64", seed=2)]
    order = np.lexsort([ranks(arrays[2]), -ranks(arrays[1]), ranks(arrays[0])])
    assert_permuted(sort(three_keys, arrays, 1, target), arrays, order, 1)


@pytest.mark.parametrize(("dims", "axis"), [((5, 1), 1), ((3, 33, 5), 1), ((4100, 2), 0)])
def test_grid_comparator_without_keys(dims, axis):
    arrays = [np.random.default_rng(0).integers(-9, 9, dims, np.int32), sample(dims, "f16")]
    order = np.argsort(arrays[0], axis, kind="stable")
    assert_permuted(sort(by_difference, arrays, axis, CUDA), arrays, order, axis)


@pytest.mark.parametrize(
    ("dims", "name", "k", "target"),
    [
        ((3, 1), "f32", 1, CUDA),
        ((9, 5), "s8", 5, CUDA),
        ((2, 3, 100), "bf16", 3, ROCM),
        ((3, 5001), "f64", 40, CUDA),
        ((3, 5001), "f32", 1, OPENCL),
        ((2, 5000), "u32", 3000, UNCHECKED),
        ((70_001,), "f32", 600, UNCHECKED),
    ],
)
def test_grid_top_k(dims, name, k, target):
    check_top_k(sample(dims, name), k, largest=k != 40, target=target)


def test_top_k_where_a_vector_has_one_lane():
    x = np.random.default_rng(0).normal(size=(3, 50))
    program = "x = f64[3,50] parameter(0)\nROOT r = (f64[3,4], s32[3,4]) topk(x), k=4, largest=true"
    _, places = compile_for(replace(MACHINES[0], vector_bytes=8), hlow.parse(program))(x)
    np.testing.assert_array_equal(places, np.argsort(-x)[:, :4])
