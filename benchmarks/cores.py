"""Predict each program's speed-up on many cores, and measure it beside XLA's where this machine has them.

A program is compiled for each number of cores, and its tasks are timed on one thread here. From those times
and the plan comes a prediction of the speed-up over one thread that runs the code for two cores. The figure
in brackets is for memory that is never the limit. If a program of over 5 ms gains less than 10 times on 16
cores, or in that proportion on the fewest asked for, the reasons follow, each with its part of the predicted
time. The exit status is 1 if any program fails, or if its bits depend on the cores.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")

import jax
import numpy as np
from agreement import require_agreement
from outcomes import attempt
from speed_up import Assumptions, predict, reasons
from task_times import Timer, backend_with
from timing import stop_returning_pages, take_turns
from workloads import SETS

from hlow.compiler import pipeline

LONG_SECONDS, GOOD_SHARE = 5e-3, 10 / 16
LEAST_RUNS, MOST_RUNS, TIMING_SECONDS = 4, 30, 0.5


def lowered(build):
    function, inputs = build(np.random.default_rng(0))
    with jax.enable_x64(any(x.dtype == np.float64 for x in jax.tree.leaves(inputs))):
        inputs = jax.device_put(inputs)
        return jax.jit(function, keep_unused=True).lower(*inputs), inputs


def predicted(build, counts, assumed):
    program, inputs = lowered(build)
    text, arguments = program.as_text(), [np.asarray(x) for x in jax.tree.leaves(inputs)]
    timers = {cores: Timer(text, arguments, cores) for cores in dict.fromkeys((2, *counts))}
    start = time.thread_time()
    for done in range(MOST_RUNS):
        if done >= LEAST_RUNS and time.thread_time() - start > TIMING_SECONDS:
            break
        for timer in timers.values():
            timer.run()
    for cores, timer in timers.items():
        if any(x.tobytes() != y.tobytes() for x, y in zip(timer.results, timers[2].results)):
            raise AssertionError(f"the bits for {cores} cores are not those for 2")

    # Two threads would each pack their own panels, which is a little more than one thread does.
    alone = timers[2].measured.seconds
    row = {"seconds": alone, "predicted": {}}
    for cores in counts:
        measured = timers[cores].measured
        prediction = predict(measured, cores, assumed)
        row["predicted"][cores] = {
            "speed_up": alone / prediction.seconds,
            "with_free_memory": alone / prediction.seconds_with_free_memory,
            "reasons": reasons(prediction, (measured.seconds - alone) / cores),
        }
    return row


def race(build, cores):
    """The seconds of each compiler, in a process that has only so many cores."""
    program, inputs = lowered(build)
    theirs, backend = program.compile(), backend_with(max(cores, 2))
    options = pipeline.options_for(backend, threads=cores)
    ours = pipeline.loaded(pipeline.build(program.as_text(), backend, options), backend, options)
    views = tuple(np.asarray(x) for x in jax.tree.leaves(inputs))
    calls = {"xla": lambda: jax.block_until_ready(theirs(*inputs)), "hlow": lambda: ours.run_unshared(views)}
    with jax.enable_x64(any(x.dtype == np.float64 for x in views)):
        require_agreement(calls["hlow"](), calls["xla"]())
        return take_turns(calls)


def measured(cores):
    """XLA takes all the cores that its process starts with, so each count needs a process of its own."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(own)[:cores])
    try:
        command = [sys.executable, __file__, *sys.argv[1:], "--race-on", str(cores)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    finally:
        os.sched_setaffinity(0, own)


def format_prediction(row):
    if "error" in row:
        return "FAILED " + row["error"]
    text = f"{row['seconds'] * 1e3:9.2f} ms"
    for cores, each in row["predicted"].items():
        text += f"   {cores} cores {each['speed_up']:5.1f}x ({each['with_free_memory']:5.1f}x)"
    cores, fewest = min(row["predicted"].items())
    if row["seconds"] > LONG_SECONDS and fewest["speed_up"] < GOOD_SHARE * cores:
        text += "".join(f"\n    {line}" for line in fewest["reasons"])
    return text


def format_races(races):
    if errors := [each["error"] for each in races.values() if "error" in each]:
        return "FAILED " + errors[0]
    return "   ".join(
        f"{cores} cores: XLA {races[1]['xla'] / each['xla']:5.1f}x,"
        f" hlow {races[1]['hlow'] / each['hlow']:5.1f}x, ahead {each['xla'] / each['hlow']:6.2f}x"
        for cores, each in races.items()
        if cores > 1
    )


def parsed():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs or groups; the default is the whole set")
    parser.add_argument("--set", choices=SETS, default="first")
    parser.add_argument("--programs", type=Path, help="a Python file whose PROGRAMS is a set like those")
    parser.add_argument("--cores", type=int, action="append", help="may be repeated; by default 16 and 64")
    usual = Assumptions()
    parser.add_argument("--bandwidth", type=float, default=usual.bandwidth / 1e9, help="GB/s for each core")
    parser.add_argument("--cache", type=float, default=usual.cache_bytes / 2**20, help="MiB for each core")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    parser.add_argument("--race-on", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.cores or [2]) < 2 or options.bandwidth <= 0 or options.cache < 0:
        parser.error("--cores must be at least 2, --bandwidth positive and --cache not negative")
    programs, wanted = SETS[options.set], set(options.names)
    if options.programs:
        sys.path.insert(0, str(options.programs.parent))
        if not options.programs.is_file() or not (
            programs := runpy.run_path(options.programs).get("PROGRAMS")
        ):
            parser.error(f"{options.programs} is not a Python file that defines PROGRAMS")
    if unknown := wanted - {label for name, (group, _) in programs.items() for label in (name, group)}:
        parser.error(f"the set has no {', '.join(sorted(unknown))}")
    return options, {
        name: build for name, (group, build) in programs.items() if not wanted or wanted & {name, group}
    }


def main():
    options, programs = parsed()
    stop_returning_pages()
    if options.race_on:
        print(json.dumps({name: attempt(race, build, options.race_on) for name, build in programs.items()}))
        return 0

    assumed = Assumptions(bandwidth=options.bandwidth * 1e9, cache_bytes=options.cache * 2**20)
    counts, rows = sorted(set(options.cores or (16, 64))), {}
    print(f"Predicted, not measured, speed-ups over one thread.\n{assumed}")
    for name, build in programs.items():
        rows[name] = attempt(predicted, build, counts, assumed)
        print(f"{name:24}{format_prediction(rows[name])}", flush=True)
    failed = any("error" in row for row in rows.values())

    # Without affinity, as on macOS, XLA cannot be held to fewer cores.
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    real = [cores for cores in counts if cores <= usable] or [usable] * (usable > 2)
    if real:
        print(f"Measured speed-ups over one core, and how far hlow is ahead of XLA (jax {jax.__version__})")
        races = {cores: measured(cores) for cores in (1, *real)}
        for name, row in rows.items():
            row["measured"] = {cores: each[name] for cores, each in races.items()}
            failed |= any("error" in each for each in row["measured"].values())
            print(f"{name:24}{format_races(row['measured'])}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
