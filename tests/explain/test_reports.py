from pathlib import Path

import jax
import pytest
from support.explain_programs import ADD, MIXED
from support.random_programs import random_program

import hlow
from hlow.compiler.pipeline import backend_for
from hlow.explain.program import ProgramReport
from hlow.explain.record import Record
from hlow.hlo import ops
from hlow.kernel.verifier import verify
from hlow.passes.pipeline import run_passes


def flat(text):
    return " ".join(text.split())


def test_a_program(cli):
    Path("p.hlo").write_text(MIXED)
    out = flat(cli("explain p.hlo"))
    assert "reads 1.5 KiB, writes 512 bytes, 4.2 kFLOP" in out  # 2 * 8 * 16 * 16 + 8 * 16
    assert "computes exp source model.py:2" in out and "The memory peak is in step" in out
    assert "Into %ordered: a sort has no loops" in out and "across the border of a while" in out
    assert "-  %flipped = f32[8,16] negate(%end)" in cli("explain p.hlo --diff simplify")
    assert "np.sort(shifted, axis=1)" in cli("explain p.hlo --instruction %ordered")
    assert "becomes one kernel" in flat(cli("explain p.hlo --instruction tanh_fusion"))
    assert "did you mean ordered" in cli("explain p.hlo --instruction orderd", 2)


def test_a_dump_that_left_out_its_constants(cli):
    Path("p.hlo").write_text(
        "x = f32[99] parameter(0)\nc = f32[99] constant({...})\nROOT y = f32[99] add(x, c)"
    )
    assert "reads 792 bytes" in cli("explain p.hlo")
    assert "the dump left out" in cli("explain p.hlo --instruction c")


def test_the_reasons_are_those_of_the_fusion_pass(cli):
    Path("p.hlo").write_text(f"""HloModule m\n{ADD}\nENTRY e {{
      x = f32[2048,2048] parameter(0)
      zero = f32[] constant(0)
      rows = f32[2048] reduce(x, zero), dimensions={{1}}, to_apply=add
      across = f32[2048,2048] broadcast(rows), dimensions={{1}}
      ROOT y = f32[2048,2048] divide(x, across) }}""")
    assert "1 kernel" not in (out := flat(cli("explain p.hlo")))
    assert "%rows (8 KiB) from reduce_fusion. Into %y: " in out and "live in 1 temporary: 8 KiB" in out
    assert "Into %y: fusion is disabled" in flat(cli("explain p.hlo --xla_disable_hlo_passes=fuse"))


@pytest.mark.parametrize("seed", range(12))
def test_listening_changes_nothing_and_every_edge_has_a_reason(seed, monkeypatch):
    monkeypatch.setattr(
        "hlow.passes.fusion.simd_costs._SMALL_CYCLES", 1
    )  # so that small programs meet refusals
    text, backend = str(random_program(seed)[0]), backend_for("cpu")
    record = Record(text, backend, ["plan", "kernels"], stops=True)
    verify(record.stages["kernels"].functions if "kernels" in record.stages else [])
    assert all(edge.reason for edge in record.unfused)
    for kernel in ProgramReport(record).kernels:
        makers = [x.operands[0] if x.op is ops.GET_TUPLE_ELEMENT else x for x in kernel.node.operands]
        assert {x.name for x in makers if x.op is ops.FUSION} <= {maker for maker, _ in kernel.inputs}

    def shapes(module):
        return [[(node.op, node.shape) for node in computation.nodes] for computation in module.computations]

    assert shapes(record.stages["optimised"]) == shapes(run_passes(hlow.parse(text), backend.machine))


def test_a_folder_that_xla_and_hlow_dumped_to(cli, tmp_path, monkeypatch):
    def lowered_rows(x):
        return x - x.max(1, keepdims=True)

    lowered = jax.jit(lowered_rows).lower(jax.ShapeDtypeStruct((4, 8), "float32"))
    lowered.compile({"xla_dump_to": str(tmp_path / "d"), "xla_dump_hlo_pass_re": ".+"})
    theirs = {path: path.read_bytes() for path in Path("d").iterdir()}
    hlow.compile(lowered, dump="d")
    assert all(path.read_bytes() == content for path, content in theirs.items())

    assert "2 modules" in cli("explain d") and "choose with --module" in cli("explain d --diff all", 2)
    out = flat(cli("explain d --module module_"))
    assert "before_optimizations.txt the program as the framework" in out and "other files" not in out
    assert ". algsimp +" in out and "changed nothing: " in out
    assert out.index("algsimp") < out.index("layout-assignment")
    for module, name in (("module_", "algsimp"), ("hlow_", "simplify")):
        diff = cli(f"explain d --module {module} --diff {name}").splitlines()
        assert any(line.startswith("-") and " reshape(" in line for line in diff)


def test_the_values_that_fusion_makes_of_a_long_loop_have_names_and_kernels():
    def function(x):
        pads = sum(jax.lax.pad(x[i], 0.0, [(i, 40 - i, 1)]) for i in range(40))
        return pads, jax.numpy.concatenate([x[7 * i % 40] * i for i in range(600)])

    text = jax.jit(function).lower(jax.ShapeDtypeStruct((40, 2), "float32")).as_text()
    record = Record(text, backend_for("cpu"), ["plan"], stops=True)
    names = {node.name for node in record.stages["optimised"].nodes}
    assert record.unfused and not any("%," in edge.reason for edge in record.unfused)
    assert {node.name for edge in record.unfused for node in (edge.value, edge.reader)} <= names
