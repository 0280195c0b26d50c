import itertools

import numpy as np
import pytest
from support.expansion import check_against_reference, run_expanded, whole

from hlow.hlo import build, ops
from hlow.hlo.attributes import ConvDims, DotDims, WindowDim
from hlow.hlo.dtypes import BF16, BY_NAME, F16, F32
from hlow.hlo.shapes import ArrayShape


@pytest.mark.parametrize(
    "types",
    [
        *(
            "pred pred pred",
            "pred pred s32",
            "s4 s4 s8",
            "s8 s8 s8",
            "u8 s8 s32",
            "u16 u16 u64",
            "s32 s32 f32",
        ),
        *("f8e4m3fn f8e5m2 f16", "bf16 bf16 bf16", "bf16 f32 f32", "f32 f32 f64", "f64 f64 f32"),
        *("c64 c64 c64", "c64 c64 c128", "f32 c64 c64", "c128 f64 c128"),
    ],
)
def test_dot_types(types):
    lhs, rhs, result = (BY_NAME[name] for name in types.split())
    x, y = whole(0, (2, 3, 4), lhs), whole(1, (2, 4, 5), rhs)
    got = run_expanded(lambda a, b: build.dot(a, b, DotDims((2,), (1,), (0,), (0,)), result), x, y)
    exact = x.astype(complex) @ y.astype(complex)
    want = exact if result.is_complex else exact.real.astype(np.int64)
    assert got.dtype == result.numpy
    np.testing.assert_array_equal(got, want.astype(result.numpy))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("dtype", ["f32", "c64"])
def test_batch_groups_and_reversal(order, dtype):
    dtype, (batch, feature, spatial) = BY_NAME[dtype], order
    sizes = [{batch: 6, feature: 2, spatial: 7}[axis] for axis in range(3)]
    dims = ConvDims(batch, feature, (spatial,), 1, 2, (0,), 0, 2, (1,))
    attrs = {"window": (WindowDim(3, 2, 1, 0, 2, 2, reversed=True),), "dims": dims, "batch_group_count": 3}
    check_against_reference(
        lambda x, w: build.make(ops.CONVOLUTION, x, w, shape=ArrayShape(dtype), **attrs),
        whole(2, sizes, dtype),
        whole(3, (3, 2, 6), dtype),
        tolerance=1e-7,
    )


def test_narrow_sums_round_once():
    x = np.ones(1000, BF16.numpy)  # a running bf16 total stops at 256
    assert run_expanded(lambda x: build.reduce(ops.ADD, x, 0, [0]), x) == 1000

    def windowed(x):
        zero, add = build.constant(0, BF16), build.combiner(ops.ADD, BF16)
        return build.make(ops.REDUCE_WINDOW, x, zero, window=(WindowDim(500, 500),), to_apply=add)

    assert run_expanded(windowed, x).tolist() == [500, 500]


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize(
    "op", [ops.BATCH_NORM_INFERENCE, ops.BATCH_NORM_TRAINING, ops.BATCH_NORM_GRAD], ids=str
)
def test_batch_norm(op, dtype):
    arrays = [whole(4, (4, 3, 5), dtype, 100, 110), *whole(5, (op.arity - 1, 3), dtype, 100, 110)]
    if op is ops.BATCH_NORM_GRAD:
        arrays[-1] = whole(6, (4, 3, 5), dtype)
    check_against_reference(
        lambda *nodes: build.make(op, *nodes, epsilon=0.01, feature_index=1),
        *arrays,
        tolerance=2e-3 if dtype is F16 else 1e-4,
    )
