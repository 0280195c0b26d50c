"""What a compile leaves in cycles must be found by the collector, which is slow on a large program."""

import gc

import pytest
from support.random_programs import random_case

import hlow
from hlow.kernel.ir import Value
from hlow.plan.flow import Step
from hlow.readers.stablehlo.syntax import Parser


def types_left_in_cycles(action):
    action()  # builds what programs share
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        action()
        gc.collect()
        return set(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("seed", range(4))
def test_steps_and_kernels_are_freed_without_the_collector(seed):
    module = random_case(seed).module
    assert not {Step, Value} & types_left_in_cycles(lambda: hlow.compile(module))


def test_the_text_of_a_program_is_freed_without_the_collector():
    text = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
    assert Parser not in types_left_in_cycles(lambda: hlow.parse(text))
