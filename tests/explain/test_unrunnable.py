"""`hlow opt` and `hlow explain` take programs that only `hlow run` refuses."""

from pathlib import Path

import pytest
from support.stablehlo_text import one_op, spell_out

PROGRAM = """HloModule m, num_partitions=2
sum {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}}
ENTRY e {{
  x = f32[4] parameter(0)
  t = token[] after-all()
  before = f32[4] exponential(x)
  {}
  ROOT after = f32[2] slice(f32[4] tanh(y)), slice={{[1:3]}}
}}"""
MIDDLES = {
    "__cublas$gemm": """pair = (f32[4], s8[64]) custom-call(before), custom_call_target="__cublas$gemm",
        backend_config={"gemm_backend_config":{"alpha_real":1,"epilogue":"DEFAULT"}}
        y = f32[4] get-tuple-element(pair), index=0""",
    "xla.sdy.LocalToGlobalShape": """half = f32[2] slice(before), slice={[0:2]}
        y = f32[4] custom-call(half), custom_call_target="xla.sdy.LocalToGlobalShape" """,
    "mine": """y = f32[4] custom-call(before, t), custom_call_target="mine", called_computations={sum},
        api_version=API_VERSION_TYPED_FFI, backend_config={scale = 2.0 : f32}""",
}


@pytest.mark.filterwarnings("ignore:.*unsharded")
@pytest.mark.parametrize("name", MIDDLES)
def test_all_but_running(cli, name):
    Path("p.hlo").write_text(PROGRAM.format(MIDDLES[name]))
    assert name in cli("opt p.hlo")
    report = cli("explain p.hlo")
    assert "became 3 kernels" in report and all(word in report for word in ("exponential", name, "tanh"))
    assert "fusion" in cli("explain p.hlo --diff fuse")
    assert cli("explain p.hlo --html page.html") and "was not run" in Path("page.html").read_text()
    assert name in cli("run p.hlo", 2)


def test_collectives_are_explained_without_their_devices(cli):
    middle = """half = f32[2] slice(before), slice={[0:2]}
        started = (f32[2], f32[4]) all-gather-start(half), channel_id=1, dimensions={0}
        y = f32[4] all-gather-done(started)"""
    Path("p.hlo").write_text(PROGRAM.format(middle))
    report = cli("explain p.hlo")
    assert all(word in report for word in ("exponential", "all-gather", "tanh"))
    assert cli("explain p.hlo --html page.html") and "was not run" in Path("page.html").read_text()


def test_stablehlo_that_does_not_say_how_many_devices_it_has(cli):
    line = '"s.all_gather"(%a) {replica_groups = [[0, 1, 2]], all_gather_dim = 0} : (<1xf32>) -> <3xf32>'
    Path("p.mlir").write_text(spell_out(one_op(line, "<1xf32>")))
    assert "replica_count=3" in cli("opt p.mlir") and "all-gather" in cli("explain p.mlir")
    assert "mpiexec -n 3" in cli("run p.mlir", 2)


@pytest.mark.filterwarnings("ignore::hlow.FallbackWarning")
def test_every_piece_of_a_split_program_is_shown(cli):
    Path("p.hlo").write_text("""before = f32[2,1] exponential(f32[2,1] parameter(0))
    pair = (f32[2,1], f32[1]) custom-call(before), custom_call_target="Qr"
    ROOT after = f32[2,1] tanh(pair#0)""")
    report = cli("explain p.hlo --target cuda:sm_80")
    assert report.index("leaves custom-call lapack") < report.index("exponential") < report.index("tanh")
    assert cli("explain p.hlo --target cuda:sm_80 --html page.html")
    assert "2 pieces" in Path("page.html").read_text()
    emitted = cli("compile p.hlo --target cuda:sm_80 --emit hlo")
    assert "exponential(" in emitted and "tanh(" in emitted
    assert "cannot emit one proto" in cli("compile p.hlo --target cuda:sm_80 --emit proto", 2)


def test_a_program_that_is_all_left_to_the_cpu(cli):
    Path("p.hlo").write_text('x = f32[4] parameter(0)\ny = f32[4] custom-call(x), custom_call_target="mine"')
    assert "runs 0 pieces" in cli("explain p.hlo --target cuda:sm_80")
    assert "no kernels to show" in cli("explain p.hlo --target cuda:sm_80 --html page.html", 2)
