"""Each test plants a fault, and checks that it is the one found."""

import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.explain_programs import MIXED, W, X

import hlow
from hlow.hlo import build, ops
from hlow.hlo.rewrite import rewrite_module
from hlow.kernel import elementwise
from hlow.passes.pipeline import PASSES, Pass

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(autouse=True)
def files(_clean_folder):
    Path("p.hlo").write_text(MIXED)
    Path("model.py").write_text("def f(v):\n    return exp(v)\n")
    np.savez("in.npz", X, W)


def plant_pass(monkeypatch, rule):
    planted = Pass("planted", lambda module: rewrite_module(module, rule))
    table = [*PASSES[:5], planted, *PASSES[5:]]
    monkeypatch.setattr("hlow.compiler.lowering.standard_passes", lambda relaxed: table)


def exp_to_sine(node):
    return build.make(ops.SINE, *node.operands) if node.op is ops.EXPONENTIAL else None


def plant_in_code(monkeypatch):
    apply = elementwise.apply
    monkeypatch.setattr(
        elementwise, "apply", lambda b, op, *rest: apply(b, {ops.COSINE: ops.SINE}.get(op, op), *rest)
    )


def test_check_names_the_instruction_and_the_pass(cli, monkeypatch):
    plant_pass(monkeypatch, exp_to_sine)
    out = cli("run p.hlo in.npz --check", 1)
    assert (
        "differs is\n  %grown = f32[8,16] exponential(%back)\n  at model.py:2, in f/exp\n    return exp(v)"
        in out
    )
    assert "the pass at fault is planted" in out


def test_check_follows_a_fault_in_generated_code_into_a_loop(cli, monkeypatch):
    plant_in_code(monkeypatch)
    out = cli("run p.hlo in.npz --check", 1)
    assert "%waved = f32[8,16] cosine(%v" in out and "in trip 1 of %loop" in out and "no pass changes" in out


def loss(x):
    safe = jnp.where(x > 4, jnp.sqrt(x - 4), x)  # makes NaNs, and drops them

    def step(_, v):
        return jnp.log(v)

    return jax.lax.fori_loop(0, 5, step, safe).sum()


def test_find_nan(cli):
    Path("loss.mlir").write_text(jax.jit(loss).lower(np.ones(2, np.float32)).as_text(debug_info=True))
    np.save("x.npy", np.float32([1e30, 2]))  # log(2) is 0.69, and its log is negative
    out = cli("run loss.mlir x.npy --find-nan", 1)
    assert "log(%" in out and "in trip 3 of" in out and "    return jnp.log(v)" in out
    assert "the first at [1], where it computes log(-0.366" in out
    np.save("x.npy", np.float32([np.nan, 9]))
    assert "passed in as\n  %x = f32[2] parameter(0)" in cli("run loss.mlir x.npy --find-nan", 1)
    assert "no result has a NaN" in cli("run p.hlo in.npz --find-nan")


def test_a_nan_that_only_compiled_code_makes(cli, monkeypatch):
    plant_pass(monkeypatch, lambda x: build.make(ops.LOG, *x.operands) if x.op is ops.EXPONENTIAL else None)
    out = cli("run p.hlo in.npz --find-nan", 1)
    assert "makes no NaN" in out and "%grown" in out and "at fault is planted" in out


def work_in(text):
    nodes = [node for computation in hlow.parse(text).computations for node in computation.nodes]
    return [node.op.name for node in nodes if node.op is not ops.PARAMETER]


def test_reduce_keeps_a_wrong_result(cli, monkeypatch):
    assert "does not fail" in cli("reduce p.hlo in.npz", 2)
    plant_in_code(monkeypatch)
    assert work_in(cli("reduce p.hlo in.npz -o small.hlo")) == ["cosine"]
    assert "check failed" in cli("run small.hlo small.npz --check", 1)
    assert "it is an input" in cli("reduce p.hlo in.npz -o in.hlo", 2)


def test_reduce_keeps_a_crash_that_needs_two_instructions(cli, monkeypatch):
    def crash(node):
        if node.op is ops.ADD and node.operands[0].op is ops.EXPONENTIAL:
            os.kill(os.getpid(), signal.SIGKILL)

    plant_pass(monkeypatch, crash)
    out = cli("reduce p.hlo in.npz")
    assert "crashes with SIGKILL" in out and work_in(out) == ["exponential", "add"]


def test_reduce_keeps_a_refusal_a_nan_or_what_a_command_wants(cli):
    Path("call.hlo").write_text(MIXED.replace("negate(end)", 'custom-call(end), custom_call_target="absent"'))
    assert work_in(cli("reduce call.hlo")) == ["custom-call"]
    Path("nan.hlo").write_text(MIXED.replace("exponential", "sqrt"))
    assert work_in(cli("reduce nan.hlo in.npz --nan")) == ["sqrt"]
    Path("test.py").write_text("import sys\nsys.exit('tanh(' not in open(sys.argv[1]).read())")
    assert work_in(cli(f"reduce p.hlo --test '{sys.executable} -S test.py'")) == ["tanh"]
