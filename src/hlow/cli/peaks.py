"""Measures the most that this machine does in a second, to judge kernels by."""

from __future__ import annotations

import ctypes
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hlow.compiler.dump.request import quietly
from hlow.compiler.entry import compile
from hlow.kernel.builder import Builder
from hlow.kernel.ir import POINTER, Type, Unit
from hlow.kernel.render import llvm
from hlow.runtime import memory
from hlow.target.machine import Machine
from hlow.toolchain import native

_CHAINS = 12  # enough to hide the latency of a multiply-add, and few enough for 16 registers
_STEPS = 1 << 21


def flops_per_second(machine: Machine, bits: int, threads: int) -> float:
    """Independent multiply-adds on whole registers."""
    vector = Type("float", bits, machine.lanes(bits // 8))
    b = Builder(Unit(machine), "peak", [POINTER])
    (data,) = b.parameters
    factor = b.load(vector, data)
    chains = [b.variable(factor + float(n)) for n in range(_CHAINS)]
    with b.loop(0, _STEPS):
        for chain in chains:
            chain.set(
                b.intrinsic(f"llvm.fmuladd.v{vector.lanes}f{bits}", vector, chain.get(), factor, factor)
            )
    b.store(sum((chain.get() for chain in chains), factor), data)
    library = native.Library(native.to_object(llvm.render([b.function], machine), machine), [b.function.name])
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(b.function.name))

    def spin(_: int) -> None:
        values = np.full(vector.lanes, 0.5, f"f{bits // 8}")
        function(values.ctypes.data)

    with ThreadPoolExecutor(threads) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(spin, range(threads))), number=1, repeat=12))
    return 2 * vector.lanes * _CHAINS * _STEPS * threads / seconds


def bytes_per_second(target: str, threads: int) -> float:
    """Reads and writes, in place, an array that is larger than most caches."""
    count = min(1 << 28, memory.physical_bytes() // 16) // 4
    program = f"x = f32[{count}] parameter(0)\nROOT y = f32[{count}] negate(x)"
    with quietly():
        negate, data = compile(program, target, threads=threads, donate=[0]), np.ones(count, np.float32)
    return 2 * data.nbytes / min(timeit.repeat(lambda: negate(data), number=1, repeat=5))
