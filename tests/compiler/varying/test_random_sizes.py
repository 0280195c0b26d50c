"""Random programs, some of whose sizes are made symbols, against the reference evaluator."""

import pytest
from support.cpu_targets import MACHINES
from support.gpu_targets import CUDA, OPENCL, ROCM
from support.random_sizes import check_with_sizes
from support.shipping_tools import CROSS_TARGETS, need_target


def test_padding_changes_no_result():
    assert sum(map(check_with_sizes, range(300))) > 285


@pytest.mark.parametrize("seed, large", [*((seed, False) for seed in range(100)), (1, True), (2, True)])
def test_loops_stop_within_arrays_between_guard_pages(seed, large):
    assert check_with_sizes(seed, large, machine=MACHINES[seed % 4])


@pytest.mark.parametrize("seed, large", [(seed, seed % 4 == 0) for seed in range(100, 124)])
def test_threads_share_the_real_tiles(seed, large):
    assert check_with_sizes(seed, large, "cpu")


@pytest.mark.parametrize("target", [CUDA, ROCM, OPENCL, *CROSS_TARGETS])
def test_other_targets(target):
    if target in CROSS_TARGETS:
        need_target(target)
    assert all(check_with_sizes(seed, target=target) for seed in range(130, 133))
