"""`hlow opt` and `hlow explain` take programs that only `hlow run` refuses."""

from pathlib import Path

import pytest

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
    "all-reduce": "y = f32[4] all-reduce(before), channel_id=1, replica_groups={{0}}, to_apply=sum",
    "all-gather": """half = f32[2] slice(before), slice={[0:2]}
        started = (f32[2], f32[4]) all-gather-start(half), channel_id=1, dimensions={0}
        y = f32[4] all-gather-done(started)""",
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
