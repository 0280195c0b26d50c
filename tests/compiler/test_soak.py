"""A short run of those checks in tools/soak.py that no other test covers. They judge no timings."""

import subprocess
import sys

import pytest
from support import ROOT

SOAK = ROOT / "tools" / "soak.py"


@pytest.mark.parametrize(
    "check", ["fork", "workers", "calls", "cycles", "read_only", "damage", "kills", "sharing"]
)
def test_a_short_soak(check):
    done = subprocess.run([sys.executable, SOAK, check, "--share", "0.01"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
