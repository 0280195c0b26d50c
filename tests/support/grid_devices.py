"""Simulated GPUs that check for races, so small that small programs get the schedules of large ones."""

from dataclasses import replace
from unittest import mock

import jax
import numpy as np

import hlow
from hlow.backends import registry
from hlow.codegen.generator import Generator
from hlow.hlo import ops
from hlow.passes.pipeline import grid_passes, run_passes
from hlow.schedule.scheduler import decide
from hlow.target.gpu import amd, nvidia
from support.gpu_targets import HARDWARE
from support.oracle import flatten

DEVICES = {
    "nvidia": replace(nvidia("sm_90"), multiprocessors=2),
    "amd": replace(amd("gfx942"), multiprocessors=6),
    # What OpenCL 1.2 offers.
    "plain": replace(
        nvidia("sm_70"),
        multiprocessors=16,
        shared_bytes=16 << 10,
        max_threads=128,
        max_buffers=60,
        has_shuffles=False,
        has_cooperative_launch=False,
    ),
}


def lowered(function, *arguments):
    with jax.enable_x64():
        return jax.jit(function, keep_unused=True).lower(*arguments)


def xla_results(program, arguments):
    with jax.enable_x64():
        return flatten(program.compile()(*arguments))


def run_on(device, program, arguments, **options):
    gpu = DEVICES[device]
    if HARDWARE:
        executable = hlow.compile(hlow.parse(program), HARDWARE, **options)
    else:
        with mock.patch.object(registry.backend_class(gpu.kind), "describe", lambda self, chip: gpu):
            executable = hlow.compile(hlow.parse(program), f"{gpu.kind}:{gpu.chip}+sim+check", **options)
    assert not executable.fallbacks
    return flatten(executable(*(np.copy(x) for x in arguments)))


def scheduled_nodes(function, *shapes, gpu, dtype=np.float32):
    """Those that have kernels, in a program without control flow."""
    program = lowered(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    module = run_passes(hlow.parse(program), gpu, table=grid_passes(), verify=True)
    kinds = ops.FUSION, ops.SORT, ops.TOPK, ops.FFT, ops.CUSTOM_CALL
    return [node for node in module.entry.nodes if node.op in kinds]


def schedules(function, *shapes, gpu, dtype=np.float32):
    return [decide(node, gpu) for node in scheduled_nodes(function, *shapes, gpu=gpu, dtype=dtype)]


def launches(function, *shapes, gpu, dtype=np.float32):
    generator = Generator(gpu)
    nodes = scheduled_nodes(function, *shapes, gpu=gpu, dtype=dtype)
    return [launch for node in nodes for launch in generator.kernel(node).launches]
