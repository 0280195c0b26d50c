"""However a rank goes, the job ends with the reason. The plug-in's jobs are tested with the plug-in."""

import time
from pathlib import Path

import pytest
from support.mpi_jobs import launch, launcher

SCRIPT = '''
import os, signal, sys, threading, time
import numpy as np
from mpi4py.MPI import COMM_WORLD as comm
import hlow
from hlow.runtime import threads
from hlow.runtime.communicators.mpi import transport_for
from hlow.toolchain import workers

total = hlow.compile("""HloModule m, replica_count=2
add {{
  a = f32[] parameter(0)
  ROOT sum = f32[] add(a, f32[] parameter(1))
}}
ENTRY main {{
  ROOT sum = f32[] all-reduce(f32[] parameter(0)), replica_groups={{}}, to_apply=add
}}""", comm=comm)
assert total(np.float32(comm.rank + 1)) == 3
assert threads.thread_count(None) == max(threads.usable_cores() // 2, 1)
if comm.rank == 1:
    time.sleep(0.1)  # The other is waiting by then.
    {fault}
{then}
print("went on")
'''
STEP = "total(np.float32(1))"
WITH_WORKER = "print(workers.POOL.start().process.pid, flush=True)"


@pytest.mark.parametrize(
    "library, fault, then, message",
    [
        ("mpich", "os._exit(3)", STEP, ""),
        ("mpich", "sys.exit('no data')", "transport_for(comm).allgather(0)", "process 1 has exited"),
        ("openmpi", "sys.exit()", STEP, "process 1 has exited"),
        ("openmpi", "threading.Timer(999, print).start(); 1 / 0", STEP, "ZeroDivisionError"),
    ],
)
def test_a_rank_that_leaves_ends_the_job(library, fault, then, message):
    job = launch(2, "-c", SCRIPT.format(fault=fault, then=then), library=library, HLOW_THREADS="")
    assert job.returncode and message in job.stderr and "went on" not in job.stdout, job.stderr
    assert "AssertionError" not in job.stderr


@pytest.mark.parametrize("library", ["mpich", "openmpi"])
def test_a_killed_rank_ends_the_job_and_its_compiler(library):
    script = SCRIPT.format(fault=f"{WITH_WORKER}; os.kill(os.getpid(), signal.SIGKILL)", then=STEP)
    job = launch(2, "-c", script, library=library, HLOW_THREADS="")
    assert job.returncode and "signal 9" in job.stdout + job.stderr and "went on" not in job.stdout
    worker = Path("/proc", job.stdout.split()[0], "cmdline")
    for _ in range(600):
        try:
            if not worker.read_bytes():  # It has ended, and waits for a parent.
                return
        except OSError:
            return
        time.sleep(0.1)
    pytest.fail("LLVM's worker has outlived its rank")


def test_another_librarys_launcher_is_refused(tmp_path):
    (tmp_path / "m.hlo").write_text("HloModule m\nENTRY e {\n ROOT x = f32[] constant(1)\n}")
    job = launch(2, "-m", "hlow", "run", tmp_path / "m.hlo", library="mpich", **launcher("openmpi")[1])
    assert job.returncode and "Use that library's mpiexec" in job.stderr, job.stderr
