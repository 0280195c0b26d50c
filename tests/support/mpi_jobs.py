"""Runs MPI jobs on this machine's loopback, under MPICH or Open MPI."""

import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARIES = ["mpich", "openmpi"]
MPICH = [
    Path(sys.executable).with_name("mpiexec"),
    *("-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-iface", "lo"),
]
NEW_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
_SECONDS = 240  # A job that hangs fails its test.


@functools.cache
def has_namespaces():
    has_tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    return has_tools and not subprocess.run([*NEW_NETWORK, "true"], capture_output=True).returncode


def launcher(library):
    """Its command and environment. HLOW_TEST_OPENMPI names the prefix of an Open MPI other than Debian's."""
    if library == "mpich":
        return MPICH, {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    mpiexec, libmpi = "mpiexec.openmpi", "libmpi.so.40"
    if prefix := os.environ.get("HLOW_TEST_OPENMPI"):
        mpiexec, libmpi = f"{prefix}/bin/mpiexec", f"{prefix}/lib/{libmpi}"
    if not shutil.which(mpiexec):
        pytest.skip("Open MPI is not installed")
    settings = {"pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo"}
    environment = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    command = [mpiexec, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return command, environment | {"MPI4PY_LIBMPI": libmpi}


def run(command, **environment):
    """Launchers listen on every interface, so where it can the command gets a network of only loopback."""
    if has_namespaces():
        command = [*NEW_NETWORK, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    names = ["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"]
    environment = os.environ | dict.fromkeys(names, coordinator) | environment
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = list(map(str, command))
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as job:
        try:
            output = job.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)  # A launcher that is killed outright leaves its ranks running.
            pytest.fail("the job hangs:\n" + "".join(job.communicate(timeout=_SECONDS)))
    return subprocess.CompletedProcess(command, job.returncode, *output)


def launch(ranks, *arguments, library="mpich", **environment):
    """Runs Python with these arguments on each rank."""
    command, settings = launcher(library)
    return run([*command, "-n", ranks, sys.executable, *arguments], **settings | environment)


def check(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return job
