import numpy as np
import pytest
from support.decisions import AVX2
from support.pass_checks import module_of, nodes_of
from support.plugins import install
from support.random_programs import random_case

import hlow
from hlow.backends.cpu.backend import CpuBackend
from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.passes.expand import check_core
from hlow.passes.pipeline import PASSES, Pass, check_order, grid_passes, run_passes
from hlow.reference import evaluate

NAMES = [step.name for step in PASSES]
# The passes up to the last that needs no description of a machine.
PORTABLE = NAMES[: NAMES.index("hoist") + 1] + ["simplify"]
TEXT = "x = f32[3] parameter(0)\nr = f32[3] copy(x)"


@pytest.mark.parametrize("table", [PASSES, grid_passes()], ids=["simd", "simt"])
def test_the_table_keeps_its_order(table):
    check_order(table)


@pytest.mark.parametrize(
    "names, complaint",
    [
        (
            [*NAMES[:-1], "simplify", "fuse"],
            "'skip-fills' must not come before any simplifying pass: .*blank",
        ),
        ([*NAMES[:-1], "hoist", "fuse"], "'hoist' must come before some simplify"),
        ([*NAMES, "dce"], "'fuse' must not come before any pass"),
        (["simplify", *NAMES], "'simplify' must come after some expand"),
        ([x for x in NAMES if x != "contractions"], "'fuse' must come after some contractions"),
        ([*NAMES[: NAMES.index("skip-fills")], "planes", "simplify"], "'planes' must not come before"),
    ],
)
def test_a_table_in_a_bad_order_is_refused(names, complaint):
    with pytest.raises(HlowError, match=complaint):
        check_order([PASSES[NAMES.index(name)] for name in names])


def test_a_back_end_may_order_its_passes_as_it_likes(monkeypatch):
    def passes(self, standard):
        return [*standard[:-1], standard[NAMES.index("simplify")], standard[-1]]

    install(monkeypatch, "late", type("Late", (CpuBackend,), {"passes": passes}))
    assert list(hlow.compile(module_of(TEXT), "late")(np.ones(3, np.float32))) == [1, 1, 1]


def test_a_gpu_keeps_a_back_ends_own_passes_and_drops_those_for_cores():
    own = Pass("own", lambda module: module)
    names = [step.name for step in grid_passes([*PASSES[:-1], own, PASSES[-1]])]
    assert names[-6:] == ["skip-fills", "own", "split-scans", "sort-scatters", "split-concatenations", "fuse"]
    assert "arrange-weights" not in names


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


@pytest.mark.parametrize("seed", range(20))
def test_no_pass_changes_a_node_that_is_built(monkeypatch, seed):
    def set_once(node, name, value):
        assert not hasattr(node, name), f"{name} is assigned again"
        object.__setattr__(node, name, value)

    module = hlow.parse(str(random_case(seed).module))  # Now its nodes have names.
    monkeypatch.setattr(Node, "__setattr__", set_once)
    run_passes(module, AVX2)
