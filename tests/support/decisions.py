"""What the compiler decides for a JAX function or a text on a described CPU. Nothing here runs."""

import re
from dataclasses import replace
from functools import cached_property

import jax
import numpy as np

import hlow
from hlow.backends.cpu.build import lower
from hlow.hlo import ops
from hlow.kernel.printer import Listing
from hlow.passes.pipeline import run_passes, standard_passes
from hlow.passes.relaxed import uses
from hlow.plan.thunks import Copy, Run, walk
from hlow.schedule.simd.register_tiles import Reading, RegisterTiles
from hlow.target.cpu import X86_CHIPS
from hlow.target.machine import Machine

_X86 = "x86_64-unknown-linux-gnu"
AVX2 = Machine(_X86, "haswell", X86_CHIPS["haswell"], 32, 16, cores=2)
AVX512 = Machine(_X86, "skylake-avx512", X86_CHIPS["skylake-avx512"], 64, 32, l2_bytes=1 << 20, cores=2)
MANY_CORES = replace(AVX512, cores=64)
DESCRIBED = {"avx2": AVX2, "avx512": AVX512, "64 cores": MANY_CORES}
ZEN_5 = replace(AVX512, chip="znver5", features=AVX512.features | {"avx512vnni", "avx512bf16"})
SAPPHIRE_RAPIDS = Machine(_X86, "sapphirerapids", X86_CHIPS["sapphirerapids"], 64, 32, 48 << 10, 2 << 20, 2)


def array(*dims, dtype=np.float32):
    return jax.ShapeDtypeStruct(dims, dtype)


class Decisions:
    def __init__(self, function, *arguments, machine, donated=(), relaxed=False):
        self.machine, self._donated = machine, donated
        text = function if isinstance(function, str) else jax.jit(function).lower(*arguments).as_text()
        with uses.listening() as found:
            self.module = run_passes(hlow.parse(text), machine, table=standard_passes(relaxed), verify=True)
        self.relaxations = [use.rewrite for use in found]

    @cached_property
    def _lowered(self):
        return lower(self.module, self.machine, self._donated)

    @property
    def plan(self):
        return self._lowered.plan

    @property
    def runs(self):
        return [thunk for thunk in walk(self.plan.thunks) if isinstance(thunk, Run)]

    @property
    def strategies(self):
        """Of every nest of every fusion, in running order."""
        fusions = [run.schedule for run in self.runs if run.schedule.nests]
        return [nest.strategy for each in fusions for launch in each.launches for nest in launch.nests]

    @property
    def units(self):
        """The instruction of each matmul."""
        return [each.matmul.unit.instruction for each in self.strategies if hasattr(each, "matmul")]

    @property
    def copied_bytes(self):
        return sum(thunk.target.nbytes for thunk in walk(self.plan.thunks) if isinstance(thunk, Copy))

    @property
    def launches(self):
        return [launch for run in self.runs for launch in self._lowered.generator.kernel(run.node).launches]

    @property
    def constants(self):
        """The shapes of those that are more than a few numbers."""
        nodes = [node for each in self.module.computations for node in each.nodes]
        return [str(node.shape) for node in nodes if node.op is ops.CONSTANT and node.array.size > 64]

    @cached_property
    def code(self):
        return str(Listing(self._lowered.functions))

    @property
    def packs_right_factor(self):
        """Whether any matmul copies panels as it runs."""
        matmuls = [each for each in self.strategies if isinstance(each, RegisterTiles)]
        assert matmuls
        return any(each.right.reading is not Reading.IN_PLACE for each in matmuls)

    @property
    def register_tiles(self):
        """The rows and columns of each."""
        return [(int(r), int(c)) for r, c in re.findall(r"function @matmul(\d+)x(\d+)", self.code)]
