"""Runs kernel IR on NumPy arrays, without the rest of the compiler."""

import ctypes

import numpy as np

from hlow.kernel.builder import Builder
from hlow.kernel.ir import POINTER, Unit
from hlow.kernel.render import llvm
from hlow.target import cpu
from hlow.toolchain import native


def compile_kernel(build, arrays, machine=None):
    """Compiles build(builder, *pointers) to a function of that many arrays."""
    machine = machine or cpu.host()
    b = Builder(Unit(machine), "test", [POINTER] * arrays)
    build(b, *b.parameters)
    library = native.Library(native.to_object(llvm.render([b.function], machine), machine), [b.function.name])

    def run(*arguments: np.ndarray):
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arrays)(library.address(b.function.name))
        function(*(argument.ctypes.data for argument in arguments))

    return run
