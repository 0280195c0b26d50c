"""What a compile leaves in cycles must be found by the collector, which is slow on a large program."""

import gc

import pytest
from support.random_programs import random_case

import hlow
from hlow.kernel.ir import Value
from hlow.plan.flow import Step


@pytest.mark.parametrize("seed", range(4))
def test_steps_and_kernels_are_freed_without_the_collector(seed):
    module = random_case(seed).module
    hlow.compile(module)  # builds what programs share
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        hlow.compile(module)
        gc.collect()
        assert not {Step, Value} & set(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
