"""The reference evaluator, the random programs' error bounds and XLA check one another."""

import numpy as np
import pytest
from support.error_bounds import Bounded, IllConditioned, run
from support.oracle import assert_close, assert_identical, run_xla, with_wide_sums
from support.random_programs import random_case, random_program

from hlow.hlo import build, dtypes, ops
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.verifier import verify
from hlow.reference import evaluate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("seed, large", [*((seed, False) for seed in range(60)), (0, True), (1, True)])
def test_reference_agrees_with_xla(seed, large):
    case = random_case(seed, large)
    verify(case.module)
    from_xla = run_xla(with_wide_sums(case.module), case.arguments)
    case.check(from_xla)
    assert_close(evaluate(case.module.entry, case.arguments), from_xla)


def test_a_seed_gives_the_same_program_every_time():
    (first, first_arguments), (second, second_arguments) = random_program(7), random_program(7)
    assert str(first) == str(second)
    assert_identical(first_arguments, second_arguments)


def test_an_approximated_value_may_not_reach_a_comparison():
    shapes = [ArrayShape(dtypes.F32)]
    fragile = build.computation("f", shapes, lambda x: build.compare("LT", build.make(ops.TANH, x), x))
    with pytest.raises(IllConditioned):
        run(fragile, [Bounded(np.asarray(np.float32(0.5)))])


@pytest.mark.parametrize(
    "got, want",
    [
        (np.float32([1, 1.001]), np.float32([1, 1])),
        (np.float32([np.nan]), np.float32([1])),
        (np.float32([np.inf]), np.float32([-np.inf])),
        (np.complex64([1 + 1j]), np.complex64([1 - 1j])),
        (np.int64([2**60 + 1]), np.int64([2**60])),
        (np.float64([1]), np.float32([1])),
        ([np.float32(1)] * 2, np.float32(1)),
    ],
)
def test_the_comparer_sees_differences(got, want):
    with pytest.raises(AssertionError):
        assert_close(got, want)
