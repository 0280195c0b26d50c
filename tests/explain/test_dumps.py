import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.explain_programs import MIXED, W, X, mixed_in_numpy

import hlow
from hlow.cli import main
from hlow.passes import pipeline

SMALL = (
    "HloModule small\nENTRY e { x = f32[4] parameter(0)  y = f32[4] negate(x)  ROOT z = f32[4] negate(y) }"
)
PAIR = "x = f32[64] parameter(0)\ny = f32[64] exponential(x)\nROOT z = f32[64] sqrt(y)"


def dumped(folder="d"):
    return [path.name.partition("_")[2] for path in sorted(Path(folder).glob("hlow_*/[0-9]*"))]


def test_every_stage_is_listed_and_compiling_resumes_from_each():
    hlow.compile(MIXED, dump=Path("d"))
    assert dumped()[:2] == ["input.hlo", "inline.hlo"]
    assert dumped()[-10:] == [
        *("optimised.hlo", "optimised.pb", "nests.txt", "schedule.txt", "buffers.txt", "thunks.txt"),
        *("kernels.txt", "llvm.ll", "llvm-optimised.ll", "asm.s"),
    ]
    folder = Path("d/hlow_0000.mixed")
    index = (folder / "index.txt").read_text()
    assert "(expand) changed nothing" in " ".join(index.split())
    for path in folder.glob("[0-9]*"):
        assert path.name in index
        if path.suffix in (".hlo", ".pb"):
            np.testing.assert_allclose(hlow.compile(path)(X, W), mixed_in_numpy(), rtol=1e-5)


def test_a_dump_bypasses_the_cache_and_overwrites_nothing(monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", "cache")
    hlow.compile(SMALL)
    monkeypatch.setenv("HLOW_DUMP", "d")
    hlow.compile(SMALL), hlow.compile(SMALL)
    assert sorted(path.name for path in Path("d").iterdir()) == ["hlow_0000.small", "hlow_0001.small"]


def test_a_failure_leaves_the_stages_before_it(monkeypatch):
    def fail(module):
        raise hlow.HlowError("no")

    table = [*pipeline.PASSES[:-1], pipeline.Pass("bad", fail)]
    monkeypatch.setattr("hlow.compiler.lowering.standard_passes", lambda relaxed: table)
    with pytest.raises(hlow.HlowError, match="in pass 'bad'"):
        hlow.compile(SMALL, dump="d")
    assert dumped() == ["input.hlo", "simplify.hlo"]


@pytest.mark.parametrize("place", ["command line", "XLA_FLAGS", "TF_XLA_FLAGS"])
@pytest.mark.parametrize(
    "flags, present, absent",
    [
        ("--xla_dump_to=d", "input.hlo optimised.hlo buffers.txt", "simplify.hlo optimised.pb"),
        ("--xla_dump_to=d --xla_dump_hlo_pass_re=simp", "simplify.hlo", "fuse.hlo"),
        (
            "--xla_dump_to=d --xla_dump_hlo_as_proto --xla_dump_hlo_as_dot",
            "optimised.pb input.dot",
            "input.hlo",
        ),
        ("--xla_dump_to=d --xla_dump_hlo_module_re=large", "", "input.hlo"),
        ("--xla_generate_hlo_text_to=d", "input.hlo simplify.hlo", "buffers.txt"),
        ("--xla_dump_optimized_hlo_proto_to=d", "optimised.pb", "input.pb optimised.hlo"),
        ("--xla_dump_ir_to=d", "llvm.ll llvm-optimised.ll", "input.hlo"),
    ],
)
def test_xla_flags(cli, monkeypatch, place, flags, present, absent):
    Path("p.hlo").write_text(SMALL)
    if place != "command line":
        monkeypatch.setenv(place, f"--xla_cpu_enable_fast_math=false {flags}")
    cli(f"compile p.hlo {flags * (place == 'command line')}")
    assert set(present.split()) <= set(dumped()) and not set(absent.split()) & set(dumped())


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_html_is_the_graph(cli):
    Path("p.hlo").write_text(PAIR)
    cli("compile p.hlo --xla_dump_to=d --xla_dump_hlo_as_html")
    (page,) = Path("d").glob("*/*optimised.html")
    assert 'class="cluster"' in page.read_text() and ">exponential<" in page.read_text()


def test_passes_can_be_disabled(cli, monkeypatch):
    Path("small.hlo").write_text(SMALL), Path("pair.hlo").write_text(PAIR)
    assert "negate" not in cli("compile small.hlo --emit hlo")
    assert "negate" in cli("compile small.hlo --emit hlo --xla_disable_hlo_passes=algsimp")
    assert "2 kernels" in cli("explain pair.hlo --xla_disable_hlo_passes=fusion")
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=fuse,loops,only-in-xla,expand")
    np.testing.assert_allclose(hlow.compile(MIXED)(X, W), mixed_in_numpy(), rtol=1e-5)


def test_emit(capsysbinary):
    Path("p.hlo").write_text(PAIR)
    signs = {"hlo": b"ENTRY", "buffers": b"arena", "thunks": b"-> result0", "kernel": b"= sqrt"}
    for stage, sign in (signs | {"llvm": b"@llvm.sqrt", "asm": b".globl", "proto": b"sqrt"}).items():
        assert main(["compile", "p.hlo", "--emit", stage]) == 0
        assert sign in (out := capsysbinary.readouterr().out)
    assert hlow.compile(out)(np.zeros(64, np.float32)).tolist() == [1] * 64


def test_stages_are_logged_with_their_times(caplog, capsys):
    Path("p.hlo").write_text(SMALL)
    assert main(["compile", "p.hlo", "-v"]) == 0
    assert " ms  pass expand (changed nothing)\n" in capsys.readouterr().err
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "hlow"):
        hlow.compile(SMALL)
    assert caplog.messages[-1].endswith(" ms  machine code")


@pytest.mark.parametrize(
    "options, message",
    [
        ("--emit ptx", "has hlo, proto"),
        ("--emit hlo -o p.hlow", "cannot be used with -o"),
        ("--dump p.hlo", "cannot dump to p.hlo"),
        ("--xla_dump_to=d --xla_dump_hlo_pass_re=(", "not a regular expression"),
        ("--xla_dump_to d", "write --NAME=VALUE"),
        ("--xla_disable_hlo_passes=expand", "cannot disable the pass 'expand'"),
    ],
)
def test_refusals(cli, options, message):
    Path("p.hlo").write_text(SMALL)
    assert message in cli(f"compile p.hlo {options}", 2)
