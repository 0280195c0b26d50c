"""Times a sharded Flax transformer's training step on several devices and ranks, hlow beside XLA:CPU.

    python benchmarks/scaling.py [--ways N] [--sharding tensor|data]

"tensor" splits each layer's heads and features. "data" splits the batch, and the weights too (FSDP).
Everything runs on N cores of this machine, over loopback. XLA's ranks use gloo, since its MPI mode needs an
MPItrampoline build. The row "apart" runs N copies of the one-core step at once, with no messages, and counts
each as 1/N of a step. It shows what the machine allows: two hardware threads of one core give little over 1×.
"Waiting" is the share of a device's step that the profiler finds in collectives, their copies included.
"""

import argparse
import json
import os
import re
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "jax" / "train_sharded.py"
SIZES = {"layers": 4, "width": 256, "heads": 8, "vocabulary": 1024, "length": 128, "batch": 8}
WARM_STEPS, TRACED_STEPS = 3, 5
COLLECTIVE = re.compile(r"all.(reduce|gather|to.all)|reduce.scatter|collective|psum|exchange")


def training_step(sharding):
    """Gives a function that takes one step on all of JAX's devices, and gives its loss."""
    import jax
    import numpy as np

    example = runpy.run_path(str(EXAMPLE))
    devices = np.array(jax.devices()).reshape((1, -1) if sharding == "tensor" else (-1, 1))
    mesh = jax.sharding.Mesh(devices, ("data", "model"))
    state, update, batch = example["trainer"](mesh, example["Sizes"](**SIZES))
    tokens = batch()

    def step():
        nonlocal state
        state, loss = jax.block_until_ready(update(state, tokens))
        return float(loss)

    return step


def waiting_share(step):
    import jax

    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter_ns()
            for _ in range(TRACED_STEPS):
                step()
            taken = time.perf_counter_ns() - start
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    waited = sum(event.duration_ns for event in events if COLLECTIVE.match(event.name))
    return waited / jax.local_device_count() / taken


def work(layout, options):
    """One process of a row."""
    cores, rank = sorted(os.sched_getaffinity(0))[: options.ways], 0
    if layout in ("apart", "ranks"):
        from mpi4py.MPI import COMM_WORLD as world

        rank = world.rank
    os.sched_setaffinity(0, cores if layout in ("threads", "devices") else [cores[rank]])
    import jax

    jax.config.update("jax_num_cpu_devices", options.ways if layout == "devices" else 1)
    if layout == "ranks":
        jax.distributed.initialize(None, options.ways, rank, cluster_detection_method="deactivate")
    step = training_step(options.sharding)
    losses = [step() for _ in range(WARM_STEPS)]
    if layout == "apart":
        world.Barrier()
    seconds = []
    for _ in range(options.steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds)
    if layout == "apart":
        median = 1 / world.allreduce(1 / median)
    waiting = waiting_share(step) if layout in ("devices", "ranks") else 0
    if rank == 0:
        print(json.dumps({"seconds": median, "waiting": waiting, "loss": losses[-1]}))


def measure(platform, layout, options):
    command = [sys.executable, __file__, *sys.argv[1:], "--worker", layout]
    if layout in ("apart", "ranks"):
        command = [*options.mpiexec.split(), "-n", str(options.ways), *command]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {
        "JAX_PLATFORMS": platform,
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "UCX_TLS": "self,sm",
        # Otherwise XLA would pay for fresh pages on every step.
        "GLIBC_TUNABLES": f"glibc.malloc.trim_threshold={1 << 32}:glibc.malloc.mmap_max=0",
    }
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{layout} failed on {platform}:\n{job.stderr}")
    return json.loads(next(line for line in job.stdout.splitlines() if line.startswith("{")))


def main():
    loopback = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -iface lo"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ways", type=int, default=2, choices=[2, 4, 8], help="cores, devices and ranks")
    parser.add_argument("--sharding", choices=["tensor", "data"], default="tensor")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", nargs="+", default=["core", "apart", "threads", "devices", "ranks"])
    parser.add_argument("--mpiexec", default=f"{Path(sys.executable).with_name('mpiexec')} {loopback}")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker, options)
    if len(os.sched_getaffinity(0)) < options.ways:
        sys.exit(f"this machine has fewer than {options.ways} cores")
    titles = {
        "core": "1 device on 1 core",
        "apart": f"{options.ways} processes apart",
        "threads": f"1 device on {options.ways} cores",
        "devices": f"{options.ways} devices",
        "ranks": f"{options.ways} ranks",
    }
    print("| Run | hlow (ms) | Speed-up | Waiting | XLA (ms) | Speed-up | Waiting | XLA ÷ hlow |")
    print("|---|" + "--:|" * 7)
    first = None
    for layout in options.rows:
        both = [measure(platform, layout, options) for platform in ("hlow", "cpu")]
        first, cells = first or both, [titles[layout]]
        for found, base in zip(both, first):
            if abs(found["loss"] / first[1]["loss"] - 1) > 1e-3:
                sys.exit(f"{titles[layout]}: the loss is {found['loss']}, and not {first[1]['loss']}")
            speed_up = base["seconds"] / found["seconds"]
            cells += [f"{found['seconds'] * 1e3:.1f}", f"{speed_up:.2f}×", f"{found['waiting']:.0%}"]
        print("|", " | ".join(cells), f"| {both[1]['seconds'] / both[0]['seconds']:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
