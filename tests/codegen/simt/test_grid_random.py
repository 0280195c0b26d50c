"""Seeded random programs on simulated GPUs, against the reference evaluator."""

import pytest
from support.grid_devices import DEVICES, run_on
from support.random_programs import random_case

CASES = [
    *((seed, False) for seed in range(400, 445)),
    *((seed, True) for seed in (401, 402, 404, 406, 407, 408)),
]


@pytest.mark.parametrize("seed, large", CASES)
def test_grid_kernels_agree_with_the_reference(seed, large):
    case = random_case(seed, large)
    donated = range(seed % 2 * len(case.arguments))
    case.check(run_on(list(DEVICES)[seed % 3], case.module, case.arguments, donate=donated))
