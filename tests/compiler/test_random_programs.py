"""Seeded random programs, compiled, against the reference evaluator and XLA."""

import pytest
from support.cpu_targets import CPU_TARGETS, MACHINES, compile_for
from support.oracle import assert_close, assert_identical, run_xla, with_wide_sums
from support.random_programs import random_case

import hlow
from hlow.backends.cpu.build import lower
from hlow.passes.pipeline import run_passes
from hlow.plan.verifier import verify_plan
from hlow.target import cpu

CASES = [*((seed, False) for seed in range(100, 260)), *((seed, True) for seed in range(100, 124))]


@pytest.mark.parametrize("seed, large", CASES)
def test_compiled_code_agrees_with_the_reference(seed, large):
    case = random_case(seed, large)
    copies = [argument.copy() for argument in case.arguments]
    target = CPU_TARGETS[seed % len(CPU_TARGETS)]
    results = hlow.compile(case.module, target, threads=1 + seed % 4)(*copies)
    case.check(results)
    assert_identical(copies, case.arguments)
    if seed % 4 == 0:
        assert_close(results, run_xla(with_wide_sums(case.module), case.arguments))
    if seed % 3 == 0:
        case.check(hlow.compile(case.module, target, donate=range(len(copies)))(*copies))


@pytest.mark.parametrize("seed", range(400, 440))
def test_programs_of_every_type_agree_with_the_reference(seed):
    case = random_case(seed, every_type=True)
    case.check(compile_for(MACHINES[seed % 4], case.module)(*case.arguments))


@pytest.mark.parametrize("seed", [2508, 3522])
def test_programs_that_llvm_has_miscompiled(seed):
    case = random_case(seed)
    case.check(compile_for(MACHINES[seed % 4], case.module)(*case.arguments))


@pytest.mark.parametrize("seed", range(300, 340))
def test_plans_keep_live_values_apart(seed):
    module = run_passes(random_case(seed).module, cpu.host(), verify=True)
    verify_plan(lower(module, cpu.host(), range(seed % 2 * len(module.entry.parameters))).plan)


@pytest.mark.parametrize("seed", range(340, 352))
def test_xla_runs_what_the_passes_print(seed):
    case = random_case(seed)
    case.check(run_xla(run_passes(case.module, cpu.host()), case.arguments))
