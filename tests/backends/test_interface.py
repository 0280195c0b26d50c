"""Target names, finding back ends, and what a back end may ask of the compiler."""

import ctypes
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
from support import ROOT
from support.plugins import install

import hlow
from hlow import backends
from hlow.backends import registry
from hlow.backends.cpu.backend import CpuBackend
from hlow.backends.interface import Options
from hlow.cli import main
from hlow.compiler import pipeline
from hlow.target.names import Target

X = np.arange(2048, dtype=np.float32)
NEGATE = "x = f32[2048] parameter(0)\nROOT y = f32[2048] negate(x)"


def test_target_names():
    assert Target.parse("cuda:sm_90+sim+check") == ("cuda", "sm_90", {"sim", "check"})
    assert str(Target.parse("cuda+sim+check")) == "cuda+check+sim"


@pytest.mark.parametrize(
    "name", ["CPU", "cpu:", "cpu+", ":x", "cpu\n", "cpu+sim", "reference:x", "os.path", 3]
)
def test_a_bad_target_is_refused(name):
    with pytest.raises(hlow.HlowError, match="unknown"):
        hlow.compile(NEGATE, name)


@pytest.mark.parametrize("option", ["colour", "name"])
def test_an_unknown_option_is_refused(option):
    with pytest.raises(hlow.HlowError, match=f"options for the target cpu.*'{option}'"):
        hlow.compile(NEGATE, "cpu", **{option: 1})


def test_the_default_is_found_quickly_and_is_an_entry_point_too():
    script = (
        "import sys, hlow.backends.registry as r; r.find('cpu'); print('importlib.metadata' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
    assert (
        registry._DEFAULT.items()
        <= {x.name: x.value for x in metadata.entry_points(group=registry.GROUP)}.items()
    )


def test_every_public_name_exists_and_is_in_the_guide():
    guide = (ROOT / "docs/backends.md").read_text()
    assert [name for name in backends.__all__ if not getattr(backends, name) or f"`{name}" not in guide] == []


def test_a_broken_back_end_costs_only_its_own_row(monkeypatch, capsys):
    install(monkeypatch, "half", type("Half", (backends.Backend,), {}))
    install(monkeypatch, "other", int)
    monkeypatch.setitem(registry.entry_points(), "gone", "no_such_package:Backend")
    few = {kind: registry.entry_points()[kind] for kind in ("cpu", "half", "other", "gone")}
    monkeypatch.setattr(registry, "entry_points", lambda: few)
    assert main(["targets"]) == 0
    rows = {line.split()[0]: line.split(None, 2)[1:] for line in capsys.readouterr().out.splitlines()}
    assert [rows[kind][0] for kind in ("cpu", "gone", "half", "other")] == ["yes", "no", "no", "no"]
    assert "lacks compile, load" in rows["half"][1] and "no_such_package" in rows["gone"][1]


def test_the_cache_tells_a_back_ends_options_apart(tmp_path, monkeypatch):
    class Scaled(CpuBackend):
        def __init__(self, target, doubles=False):
            super().__init__(target)
            self.doubles = doubles

        def fingerprint(self):
            return str(self.doubles)

        def passes(self, standard):
            def rule(node):
                return backends.instruction("add", node, node) if node.op.name == "negate" else None

            return [
                backends.Pass("double", lambda m: backends.rewrite_module(m, rule))
            ] * self.doubles + standard

    install(monkeypatch, "scaled", Scaled)
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    assert [hlow.compile(NEGATE, "scaled", doubles=x)(X)[1] for x in (False, True, False)] == [-1, -2, -1]


@pytest.mark.parametrize("allowed", [True, False])
def test_a_back_end_can_keep_buffers_apart(allowed, monkeypatch):
    install(monkeypatch, "apart", type("Apart", (CpuBackend,), {"may_share": lambda *_: allowed}))
    backend, plans = registry.find("apart"), []
    options = Options(observe=lambda stage, make: stage == "plan" and plans.append(make()))
    pipeline.build(NEGATE, backend, options, [0])
    run = plans[0].thunks[0]
    assert (run.results[0] is run.operands[0]) == allowed
    assert (hlow.compile(NEGATE, "apart", donate=[0])(X.copy()) == -X).all()


class Claiming(CpuBackend):
    def supports(self, node):
        return node.op.name != "custom-call"

    def claim(self, node):
        return "my_add" if node.op.name == "add" else None


ADD_THEN_SUM = """sum { a = f32[] parameter(0)
          b = f32[] parameter(1)
          ROOT c = f32[] add(a, b) }
    ENTRY e { x = f32[3] parameter(0)
              y = f32[3] add(x, x)
              zero = f32[] constant(0)
              ROOT z = f32[] reduce(y, zero), dimensions={0}, to_apply=sum }"""


def test_a_claimed_op_goes_to_the_routine_but_a_reducer_does_not(monkeypatch):
    install(monkeypatch, "claiming", Claiming)
    hlow.register_custom_call("my_add", lambda x, y: x + y + 100)
    run = hlow.compile(ADD_THEN_SUM, "claiming")
    assert run(X[:3]) == 306 and not run.fallbacks


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_generated_c_leaves_a_claimed_op_to_the_linker(tmp_path):
    backend, options = Claiming(Target("claiming")), Options()
    machine = backends.Machine("portable", "", frozenset(), 8, 16)
    program = backends.CProgram.of(
        pipeline.optimise(hlow.parse(ADD_THEN_SUM), backend, options), machine, options
    )
    (tmp_path / "a.c").write_text(program.source)
    (tmp_path / "b.c").write_text(
        "int my_add(const void *const *in, void *const *out) {"
        " for (int n = 0; n < 3; n++) ((float *)out[0])[n] = ((float *)in[0])[n] + 100; return 0; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "a.c", "b.c", "-o", "a.so"], cwd=tmp_path, check=True)
    result, workspace = np.zeros((), np.float32), np.zeros(program.workspace_bytes, np.uint8)
    given, out, data, scratch = (ctypes.c_void_p(x.ctypes.data) for x in (X, result, program.data, workspace))
    status = ctypes.CDLL(str(tmp_path / "a.so")).hlow_run(
        ctypes.byref(given), ctypes.byref(out), data, scratch
    )
    assert (status, result) == (0, 303)


def test_fusion_gives_a_back_end_no_op_or_type_that_it_refused(monkeypatch):
    """A long concatenation would become updates of a blank array, and its slices dynamic."""
    given = []

    class Picky(CpuBackend):
        ops, types = {"slice", "concatenate"}, {"f32"}

        def compile(self, module, options):
            given.extend(module.nodes)
            return super().compile(module, options)

    starts = [7 * n % 200 for n in range(160)]
    lines = [f"p{n} = f32[2] slice(x), slice={{[{start}:{start + 2}]}}" for n, start in enumerate(starts)]
    parts = ", ".join(f"p{n}" for n in range(len(starts)))
    whole = f"ROOT y = f32[320] concatenate({parts}), dimensions={{0}}"
    install(monkeypatch, "picky", Picky)
    run = hlow.compile("\n".join(["x = f32[2048] parameter(0)", *lines, whole]), "picky")
    assert {node.op.name for node in given} == {"parameter", "fusion", *Picky.ops} and not run.fallbacks
    np.testing.assert_array_equal(run(X), np.concatenate([X[start : start + 2] for start in starts]))
