"""tools/jax_suite.py, on a stand-in for JAX's tests."""

import os
import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[1] / "tools" / "jax_suite.py"

SAMPLE = """
import os, signal, time, unittest

ON_HLOW = os.environ["JAX_PLATFORMS"] == "hlow" and not os.path.exists("mended")

class Sample(unittest.TestCase):
    def test_1_crashes(self):
        if ON_HLOW:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_2_hangs(self):
        if ON_HLOW:
            time.sleep(1000)

    def test_3_is_skipped(self):
        if ON_HLOW:
            self.skipTest("needs 8 devices")

    def test_4_is_wrong(self):
        assert not ON_HLOW, "off by 0.25"

    def test_5_is_wrong_too(self):
        assert not ON_HLOW, "off by 3"

    def test_6_fails_on_both(self):
        assert False

def test_7_passes():
    with open("runs", "a") as runs:
        print(os.environ["JAX_PLATFORMS"], file=runs)
"""


def test_misses_are_counted_and_grouped_and_only_they_are_retried(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "sample_test.py").write_text(SAMPLE)

    def run(*flags):
        command = [sys.executable, TOOL, tmp_path, tmp_path / "results", "sample", "--timeout=3", *flags]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
        return done.returncode, [" ".join(line.split()) for line in done.stdout.splitlines()]

    status, lines = run("--names=0")
    assert status == 1
    assert lines == [
        "sample: 1 of 6",
        "2 AssertionError: off by N assert not True",
        "1 the process ended with status -N",
        "1 hung",
        "1 Skipped: needs N devices",
        "1 of the 6 tests that pass on XLA:CPU pass on hlow",
    ]
    assert run("--names=0", "--quick") == (status, lines)
    (tmp_path / "mended").touch()
    assert run("--retry") == (0, ["sample: 6 of 6", "6 of the 6 tests that pass on XLA:CPU pass on hlow"])
    assert (tmp_path / "runs").read_text().split() == ["cpu", "hlow"]
