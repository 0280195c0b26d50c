import pytest
from support.pass_checks import module_of, nodes_of
from support.random_programs import random_case

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.passes.expand import check_core
from hlow.passes.pipeline import MUST_PRECEDE, PASSES, Pass, run_passes
from hlow.reference import evaluate

NAMES = [step.name for step in PASSES]
# The passes up to the last that needs no description of a machine.
PORTABLE = NAMES[: NAMES.index("hoist") + 1] + ["simplify"]
TEXT = "x = f32[3] parameter(0)\nr = f32[3] copy(x)"


@pytest.mark.parametrize(("first", "second", "why"), MUST_PRECEDE)
def test_the_table_keeps_its_order(first, second, why):
    assert second in NAMES[NAMES.index(first) + 1 :], why


def test_the_observer_sees_each_named_pass():
    seen = []
    run_passes(
        module_of(TEXT),
        None,
        names=["cse", "simplify"],
        observer=lambda name, module, seconds: seen.append((name, len(nodes_of(module)))),
    )
    assert seen == [("cse", 1), ("simplify", 0)]


def test_an_unknown_pass_is_refused_with_the_known_ones():
    with pytest.raises(HlowError, match="no pass named 'simplfy'.*simplify"):
        run_passes(module_of(TEXT), None, names=["simplfy"])


def test_verification_names_the_pass_that_broke_the_module():
    def spoil(module):
        (x,) = module.entry.parameters
        return Module("m", Computation("main", [x], Node(ops.NEGATE, ArrayShape(dtypes.S32), (x,), {})))

    with pytest.raises(HlowError, match="pass 'spoil'"):
        run_passes(module_of(TEXT), None, table=[Pass("spoil", spoil)], verify=True)


def test_a_long_chain_needs_no_recursion():
    def body(x):
        for _ in range(3000):
            x = build.transpose(build.make(ops.TANH, x), (1, 0))
        return x

    module = Module("m", build.computation("main", [ArrayShape(dtypes.F32, (2, 3))], body))
    assert [node.op for node in nodes_of(run_passes(module, None, names=PORTABLE))] == [ops.TANH] * 3000


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_random_programs_keep_their_answers(first):
    for seed in range(first, first + 50):
        case = random_case(seed)
        result = run_passes(case.module, None, names=PORTABLE, verify=True)
        check_core(result)
        case.check(evaluate(result.entry, case.arguments))
