"""Oclgrind interprets our OpenCL C, and reports races and stray accesses. It exits with 0 all the same."""

import subprocess
import sys

from support import ROOT

BENCHMARKS = ROOT / "benchmarks"
# Between them: rows and columns reduced, tiles of a matmul and of a transpose, a scan, a scatter and a sort.
PROGRAMS = ["softmax", "column_softmax", "small_matmuls", "transposes", "cumsum", "histogram", "argsort_rows"]
WITHOUT_BARRIERS = "from hlow.kernel.grid import Grid; Grid.barrier = lambda self: None"


def under_oclgrind(names, log, first="pass"):
    """Compares scaled-down workloads with XLA. Gives what that prints, and Oclgrind's report."""
    script = f"{first}; import gpu, sys; sys.exit(gpu.main())"
    options = ["--target", "opencl:oclgrind", "--small", "--no-tests", "--rounds", "0", *names]
    command = ["oclgrind", "--data-races", "--check-api", "--max-errors", "3", "--log", log]
    done = subprocess.run(
        [*command, sys.executable, "-c", script, *options], cwd=BENCHMARKS, capture_output=True
    )
    return (done.stdout + done.stderr).decode(), log.read_text()


def test_kernels_are_clean(tmp_path):
    output, report = under_oclgrind(PROGRAMS, tmp_path / "log")
    assert f"all: {len(PROGRAMS)}/{len(PROGRAMS)} right" in output
    assert report == ""


def test_a_missing_barrier_is_caught(tmp_path):
    _, report = under_oclgrind(["softmax"], tmp_path / "log", WITHOUT_BARRIERS)
    assert "data race at local memory" in report
