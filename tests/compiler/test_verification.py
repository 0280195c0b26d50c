"""HLOW_VERIFY: a fault that is planted in any stage is reported with that stage's name."""

import numpy as np
import pytest
from support.plugins import install
from support.random_programs import random_case
from support.shipping_tools import need_target

import hlow
from hlow.backends import Pass
from hlow.backends.cpu.backend import CpuBackend
from hlow.compiler import pipeline
from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.rewrite import rewrite_module
from hlow.kernel.ir import If
from hlow.kernel.printer import Listing
from hlow.plan.thunks import Plan

PROGRAM = """x = f32[64,64] parameter(0)
    y = f32[64,64] sine(x)
    ROOT z = f32[64,64] dot(y, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
TARGETS = ["cpu", "aarch64", "cuda:sm_90+sim", "cuda:sm_80,sm_90", "rocm:gfx942+sim", "opencl"]


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setenv("HLOW_VERIFY", "1")


def build(program, target):
    """It loads nothing, so that the device need not be here."""
    if target == "aarch64":
        need_target(target)
    backend = pipeline.backend_for(target)
    return pipeline.build(program, backend, pipeline.options_for(backend))


def plant(monkeypatch, kind, spoil):
    """Spoils each object of this kind as it is made."""
    original = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda made, *x, **y: original(made, *x, **y) or spoil(made))


def lose_thunks(plan):
    plan.thunks.clear()


def branch_on_a_parameter(listing):
    function = listing.functions[0]
    function.body.statements.append(If(function.parameters[0], function.body))


def give_sine_two_operands(module):
    def rule(node):
        return Node(ops.SINE, node.shape, node.operands * 2, {}) if node.op is ops.SINE else None

    return rewrite_module(module, rule)


class Careless(CpuBackend):
    def passes(self, standard):
        return [Pass("careless", give_sine_two_operands), *standard]


class Idle(CpuBackend):
    ops = ()


@pytest.mark.parametrize("target", TARGETS)
def test_sound_programs_pass(target):
    build(PROGRAM, target)
    for seed in range(3):
        build(random_case(seed)[0], target)


def test_a_fault_in_a_pass(monkeypatch):
    install(monkeypatch, "careless", Careless)
    with pytest.raises(hlow.HlowError, match="stage 'pass:careless' is invalid: .*sine takes 1 operand"):
        hlow.compile(PROGRAM, "careless")


@pytest.mark.parametrize("target", TARGETS)
def test_a_fault_in_the_plan(monkeypatch, target):
    plant(monkeypatch, Plan, lose_thunks)
    with pytest.raises(hlow.HlowError, match="stage 'plan' is invalid: .* is never written"):
        build(PROGRAM, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_fault_in_kernel_ir(monkeypatch, target):
    plant(monkeypatch, Listing, branch_on_a_parameter)
    with pytest.raises(hlow.HlowError, match="stage 'kernels' is invalid: .*an if needs one truth"):
        build(PROGRAM, target)


def test_what_is_left_to_the_cpu_is_verified(monkeypatch):
    install(monkeypatch, "idle", Idle)
    plant(monkeypatch, Listing, branch_on_a_parameter)
    with pytest.raises(hlow.HlowError, match="stage 'kernels' is invalid"):
        hlow.compile(PROGRAM, "idle")


def test_a_dump_ends_with_the_stage_at_fault(monkeypatch, tmp_path):
    plant(monkeypatch, Listing, branch_on_a_parameter)
    with pytest.raises(hlow.HlowError, match="stage 'kernels'"):
        hlow.compile(PROGRAM, dump=tmp_path)
    assert max(tmp_path.glob("*/[0-9]*")).name.endswith("kernels.txt")


@pytest.mark.parametrize("off", ["", "0"])
def test_it_can_be_off_and_bypasses_the_cache(monkeypatch, tmp_path, off):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    plant(monkeypatch, Listing, branch_on_a_parameter)
    monkeypatch.setenv("HLOW_VERIFY", off)
    assert not hlow.compile(PROGRAM)(np.zeros((64, 64), np.float32)).any()
    monkeypatch.setenv("HLOW_VERIFY", "1")
    with pytest.raises(hlow.HlowError, match="stage 'kernels'"):
        hlow.compile(PROGRAM)
