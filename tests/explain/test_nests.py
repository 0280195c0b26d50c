"""Nests and schedules, wherever they are shown."""

import pytest
from support import ROOT

SOFTMAX = ROOT / "examples/softmax.hlo"


@pytest.mark.parametrize("target", ["cpu", "aarch64", "cuda:sm_90"])
def test_emit_and_the_dump_show_both(cli, tmp_path, target):
    out = cli(f"compile {SOFTMAX} --target {target} --emit nests")
    assert "(reduced):" in out and "exponential(" in out and "launches[0]" in out
    cli(f"compile {SOFTMAX} --target {target} --dump dump")
    assert [file.read_text() for file in tmp_path.glob("dump/*/*nests.txt")] == [out]


def test_explain_names_the_strategy_and_shows_a_kernels_nests(cli):
    report = cli(f"explain {SOFTMAX}")
    assert "schedule    vector loops" in report
    kernel = next(line.split()[0] for line in report.splitlines() if " -> " in line)
    out = cli(f"explain {SOFTMAX} --instruction {kernel}")
    assert "(reduced):" in out and "strategy: vector loops" in out
