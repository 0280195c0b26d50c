import jax
import numpy as np
import pytest
from jax import lax
from scipy import stats
from support.expansion import assert_close, module_of, run_expanded

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import BF16, F32, F64, S8, S32
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.reference import evaluate


@pytest.mark.parametrize("algorithm", ["default", "three_fry", "philox"])
@pytest.mark.parametrize(
    ("dtype", "dims"),
    [("u32", ()), ("u32", (3, 4, 2)), ("u32", (3, 5, 5)), ("u64", (3, 3)), ("u8", (7,)), ("u16", (0, 2))],
)
def test_bits_match_xla(algorithm, dtype, dims):
    dtype = dtypes.BY_NAME[dtype]
    state = np.array([0x0123456789ABCDEF, 2**64 - 2], np.uint64)  # the counter wraps
    with jax.enable_x64():
        chosen = lax.RandomAlgorithm[f"RNG_{algorithm.upper()}"]
        want = tuple(map(np.asarray, lax.rng_bit_generator(state, dims, dtype.numpy, chosen)))
    shape = TupleShape((ArrayShape(dtypes.U64, (2,)), ArrayShape(dtype, dims)))
    got = run_expanded(
        lambda s: build.make(ops.RNG_BIT_GENERATOR, s, shape=shape, algorithm=algorithm), state
    )
    assert_close(got, want)


def test_philox_with_a_full_counter_matches_the_published_vector():
    state = np.full(3, 2**64 - 1, np.uint64)
    shape = TupleShape((ArrayShape(dtypes.U64, (3,)), ArrayShape(dtypes.U32, (4,))))
    state, bits = run_expanded(
        lambda s: build.make(ops.RNG_BIT_GENERATOR, s, shape=shape, algorithm="philox"), state
    )
    assert bits.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    assert state.tolist() == [2**64 - 1, 0, 0]


def draw(distribution, a, b, dtype, size=4000):
    bounds = build.constant(a, dtype), build.constant(b, dtype)
    return build.make(ops.RNG, *bounds, shape=ArrayShape(dtype, (size,)), distribution=distribution)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_distributions(dtype):
    uniform, normal = run_expanded(
        lambda: build.tuple_([draw("uniform", -1, 3, dtype), draw("normal", 5, 2, dtype)])
    )
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert stats.kstest(normal, stats.norm(5, 2).cdf).pvalue > 0.001
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.06


def test_uniform_intervals_are_half_open():
    assert set(run_expanded(lambda: draw("uniform", -100, 100, S8)).tolist()) == set(range(-100, 100))
    assert set(run_expanded(lambda: draw("uniform", 256, 262, BF16)).tolist()) == {256, 258, 260}


def test_each_step_of_a_loop_draws_afresh_in_its_branches():
    def step(state):
        index, rows = build.elements(state)
        branch = build.computation("branch", [index.shape], lambda _: draw("uniform", 0, 1, F64, 3))
        row = build.make(ops.CONDITIONAL, index, index, index, branches=(branch, branch))
        rows = build.make(
            ops.DYNAMIC_UPDATE_SLICE, rows, build.reshape(row, (1, 3)), index, build.constant(0, S32)
        )
        return build.tuple_([build.make(ops.ADD, index, build.constant(1, S32)), rows])

    def unfinished(state):
        return build.compare("LT", build.element(state, 0), build.constant(5, S32))

    def main():
        start = build.tuple_([build.constant(0, S32), build.full((5, 3), 0, F64)])
        condition = build.computation("condition", [start.shape], unfinished)
        body = build.computation("body", [start.shape], step)
        loops = [build.make(ops.WHILE, start, condition=condition, body=body) for _ in range(2)]
        return build.concatenate([build.element(loop, 1) for loop in loops], 0)

    assert len(np.unique(run_expanded(main))) == 30


def test_an_integer_interval_wraps_as_tensorflows_shuffle_needs():
    def keys():
        return draw("uniform", 0, -1, S32)

    for drawn in (run_expanded(keys), evaluate(module_of(keys).entry, [])):
        assert stats.kstest(drawn, stats.uniform(-(2**31), 2**32).cdf).pvalue > 0.001
