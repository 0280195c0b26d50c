"""A seeded sample of OpInfo. It runs in its own process, since importing OpInfo changes torch's settings."""

import re
import subprocess
import sys

import pytest
from support import ROOT

TOOL = ROOT / "tools/torch_opinfo.py"


@pytest.mark.parametrize(
    "arguments",
    [
        "--ops 40 --dtypes float32,bfloat16,int64",
        "--ops 8 --dtypes float32 --export ^(index_|gather|scatter|take)",
    ],
    ids=["compile", "export"],
)
def test_a_sample_agrees_with_eager(arguments):
    command = [sys.executable, TOOL, "--each", "1", "--seed", "0", *arguments.split()]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = re.search(r"Of (\d+) cases .* (\d+) agree, (\d+) raise", run.stdout)
    cases, agreeing, raising = map(int, counts.groups())
    assert agreeing and raising and agreeing + raising > cases / 2
