"""Bits depend on the program and the target, and not on the cores of the machine that compiles it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cpu_targets import MACHINES, compile_for
from support.oracle import assert_identical
from support.random_programs import random_case

import hlow
from hlow.hlo import ops
from hlow.passes.pipeline import run_passes
from hlow.schedule.scheduler import decide
from hlow.target import cpu


def attention(q, k):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k)) @ k


def convolution(x, w):
    return jnp.tanh(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))


def segment_sum(x):
    return jax.ops.segment_sum(x, (abs(x) * 1e4).astype(int) % 50, 50)


def layer_loss(x, positions, w, gain):
    y = (x + positions) @ w
    return jnp.tanh(y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True)) * gain).sum()


PROGRAMS = {
    "sum": (jnp.sum, (3_000_001,)),
    "column sums": (lambda x: x.sum(0), (20_000, 70)),
    "short rows": (lambda x: x.sum(1), (3000, 100)),
    "matmul": (jnp.matmul, (500, 1100), (1100, 700)),
    "few rows": (jnp.matmul, (20, 1500), (1500, 2048)),
    "deep matmul": (lambda x, y: x.T @ y, (30_000, 48), (30_000, 64)),
    "matrix times vector": (jnp.matmul, (900, 3000), (3000,)),
    "attention": (attention, (3, 1100, 64), (3, 200, 64)),
    "convolution": (convolution, (2, 28, 28, 96), (3, 3, 96, 128)),
    "sums of a matmul": (lambda x, y: ((x @ y) ** 2).sum(1), (256, 700), (700, 1024)),
    "running sums": (lambda x: x.cumsum(1), (70, 5000)),
    "segment sum": (segment_sum, (200_000,)),
    "layers' gradient": (jax.grad(layer_loss, (0, 1, 2, 3)), (8, 64, 128), (64, 128), (128, 256), (256,)),
}


def lowered(name):
    function, *shapes = PROGRAMS[name]
    arguments = [np.random.default_rng(0).normal(size=dims).astype(np.float32) for dims in shapes]
    return hlow.parse(jax.jit(function).lower(*arguments).as_text()), arguments


def assert_same_bits(machine, module, arguments, counts):
    first, *others = (compile_for(replace(machine, cores=n), module)(*arguments) for n in counts)
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize("machine", MACHINES[1:3], ids=["wide", "narrow"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_cores_change_no_bit(name, machine):
    assert_same_bits(machine, *lowered(name), (2, 16, 192))


@pytest.mark.parametrize("seed", range(8))
def test_nor_in_random_programs(seed):
    assert_same_bits(MACHINES[seed % len(MACHINES)], *random_case(seed, large=True)[:2], (2, 48))


@pytest.mark.parametrize("name", ["matmul", "attention", "convolution"])
def test_more_cores_still_get_more_tasks(name):
    def tasks(cores):
        machine = replace(MACHINES[1], cores=cores)
        fusions = [x for x in run_passes(lowered(name)[0], machine).entry.nodes if x.op is ops.FUSION]
        return max(each.tiling.task_count for x in fusions for each in decide(x, machine).launches)

    assert tasks(64) > max(tasks(2), 32)


def test_a_named_chip_does_not_take_the_hosts_caches(monkeypatch):
    before = cpu.named("x86-64") if cpu.host().triple.startswith("x86") else pytest.skip("needs x86")
    monkeypatch.setattr(cpu.topology, "cache_bytes", lambda level, default: 3 << 10)
    assert cpu.named.__wrapped__("x86-64") == before != cpu.host.__wrapped__()
