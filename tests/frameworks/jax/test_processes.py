"""`jax.distributed` jobs under the plug-in."""

import shlex
import sys
from pathlib import Path

import pytest
from support.mpi_jobs import MPICH, NEW_NETWORK, check, has_namespaces, launch, run

RANKS = Path(__file__).with_name("process_ranks.py")
TRAINING = Path(__file__).parents[3] / "examples" / "jax" / "train_sharded.py"
PROGRAMS = ["devices", "host_utilities", "automatic", "manual", "subset"]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    """The jobs share a disk cache, which the ranks of each fill at the same time."""
    return {"JAX_PLATFORMS": "hlow", "HLOW_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}


def finished(folder):
    return sorted(int(path.name[4:]) for path in folder.glob("done*"))


@pytest.mark.parametrize(
    "library, count, start, end",
    [("mpich", 3, "at_exit reversed_ranks", "unawaited"), ("openmpi", 2, "detected", "shut_down_by_one")],
)
def test_programs_span_processes(library, count, start, end, plugin, tmp_path):
    job = check(launch(count, RANKS, tmp_path, *start.split(), *PROGRAMS, end, library=library, **plugin))
    assert finished(tmp_path) == list(range(count)) and "Traceback" not in job.stderr
    assert job.stdout.count("total at exit: 6.0") == count * ("at_exit" in start)


def test_a_sharded_transformer_trains_as_on_one_device(plugin):
    def losses(job):
        return [float(line.rpartition(" ")[2]) for line in check(job).stdout.splitlines()]

    alone = losses(run([sys.executable, TRAINING, 8], **plugin))
    assert len(alone) == 8 and alone[-1] < alone[0]
    assert losses(launch(2, TRAINING, 8, "--mpi", **plugin)) == pytest.approx(alone, abs=2e-4)


@pytest.mark.parametrize(
    "library, fault, message",
    [
        ("mpich", "raise", "ValueError: a bad batch"),
        ("mpich", "exit", "process 1 has exited"),
        ("mpich", "compile", "nobody_has_this"),
        ("openmpi", "callback", "a bad batch"),
    ],
)
def test_a_process_that_fails_ends_the_job(library, fault, message, plugin, tmp_path):
    job = launch(2, RANKS, tmp_path, "detected", "fault", library=library, FAULT=fault, **plugin)
    assert job.returncode and message in job.stderr and not finished(tmp_path), job.stderr


def test_without_a_launcher_only_collectives_are_refused(plugin, tmp_path):
    script = shlex.join([sys.executable, str(RANKS), str(tmp_path), "by_hand", "devices", "total"])
    job = run(["sh", "-c", f"INDEX=0 {script} & INDEX=1 {script}; wait"], **plugin)
    refusal = "no MPI launcher has started process 0. Start them with `mpiexec -n 2 python SCRIPT`"
    assert job.stderr.count(refusal) == 2 and not finished(tmp_path), job.stderr


# Run in a new network namespace, it makes a second and joins the two. Rank 1 then moves to the second.
TWO_NETWORKS = """
set -e
unshare --net sleep 600 >/dev/null 2>&1 & far=$!
trap 'kill $far' EXIT
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
export FAR="nsenter --net=/proc/$far/ns/net"
ip link add wire type veth peer name wire netns $far
ip address add 10.99.0.1/24 dev wire; $FAR ip address add 10.99.0.2/24 dev wire
for device in lo wire; do ip link set $device up; $FAR ip link set $device up; done
for side in '' "$FAR"; do until $side ip link show wire | grep -q 'state UP'; do sleep 0.05; done; done
"$@"
grep wire: /proc/net/dev
"""
# UCX finds devices in sysfs, which shows the network of whoever mounted it.
IN_OWN_NETWORK = """
[ "$PMI_RANK" = 1 ] || FAR=
exec $FAR unshare --mount sh -c 'mount -t sysfs sysfs /sys && exec "$@"' sh "$@"
"""


@pytest.mark.skipif(not has_namespaces(), reason="this kernel gives users no network namespaces")
def test_over_tcp_between_two_networks(plugin, tmp_path):
    rank = ["sh", "-c", IN_OWN_NETWORK, "sh", sys.executable, RANKS, tmp_path, "told", *PROGRAMS, "megabytes"]
    tcp = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "wire"}
    coordinator = dict.fromkeys(["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"], "10.99.0.1:7000")
    command = [*NEW_NETWORK, "sh", "-c", TWO_NETWORKS, "sh", *MPICH, "-n", 2, *rank]
    job = check(run(command, **tcp, **coordinator, **plugin))
    received = int(job.stdout.partition("wire:")[2].split()[0])
    assert finished(tmp_path) == [0, 1] and received > 8 << 20
