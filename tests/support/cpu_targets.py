"""The CPU targets that this machine can run, and descriptions of others that it can stand in for."""

from dataclasses import replace
from unittest import mock

import hlow
from hlow.target import cpu

CPU_TARGETS = ["cpu"] + (["cpu:haswell"] if cpu.X86_CHIPS["haswell"] <= cpu.host().features else [])

# LLVM splits vectors that are too wide, so any host runs the schedules that other machines would get.
MACHINES = [
    cpu.host(),
    replace(cpu.host(), vector_bytes=64, vector_registers=32, l2_bytes=1 << 20, cores=16),
    replace(cpu.host(), vector_bytes=32, vector_registers=16, l2_bytes=1 << 18, cores=2),
    replace(cpu.host(), vector_bytes=16, vector_registers=32, l2_bytes=1 << 17, cores=4),
]


def compile_for(machine, module, **options):
    with mock.patch("hlow.backends.cpu.backend.CpuBackend.machine", machine):
        return hlow.compile(module, "cpu", **options)
