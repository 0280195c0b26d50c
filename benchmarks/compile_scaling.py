"""Compile time and memory against a program's length: `python benchmarks/compile_scaling.py [KIND ...]`.

Each compile has a fresh process and no cache. Fails if a tenfold length takes over twelve times as long.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time

os.environ.update(JAX_PLATFORMS="cpu", HLOW_CACHE_DIR="")

import hlow

MOST_GROWTH = 12  # in time, for ten times the instructions
WARM_UP = "HloModule m\nENTRY main {\n  x = f32[64] parameter(0)\n  ROOT y = f32[64] add(x, x)\n}"


def peak_megabytes():
    """Of this process. On Linux, `getrusage` would count its parent's too."""
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_here(clock):
    text = sys.stdin.read()
    hlow.compile(WARM_UP)  # Imports would make the short programs look slow, and so the growth small.
    start = clock()
    hlow.compile(text)
    print(json.dumps([clock() - start, peak_megabytes()]))


def measure(text, options):
    """The least seconds and megabytes of a few compiles."""
    command = [sys.executable, __file__, "--child", *["--cpu-time"] * options.cpu_time]
    runs = [
        json.loads(subprocess.check_output(command, input=text, text=True)) for _ in range(options.repeats)
    ]
    return [min(column) for column in zip(*runs)]


def program(make, steps):
    import jax

    function, shapes = make(steps)
    return jax.jit(function).lower(*shapes).as_text()


def instructions(text):
    from hlow.passes.inline import inline_calls

    return len(inline_calls(hlow.parse(text)).nodes)


def sweep(make, options):
    """The seconds and megabytes at each length, and the growth in time for each tenfold."""
    per_step = (instructions(program(make, 32)) - instructions(program(make, 16))) / 16
    steps = [max(round(length / per_step), 1) for length in options.lengths]
    figures = [measure(program(make, count), options) for count in steps]
    pairs = itertools.pairwise(zip(steps, figures))
    return figures, [10 * (long[0] / many) / (short[0] / few) for (few, short), (many, long) in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="from workloads/long_programs.py; all by default")
    parser.add_argument(
        "--shortest", type=int, default=100, help="instructions, which then grow tenfold twice"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; leaves out any workers")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return measure_here(time.process_time if options.cpu_time else time.perf_counter)
    from workloads.long_programs import KINDS

    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no such kind: {', '.join(sorted(unknown))}; there are {', '.join(KINDS)}")
    options.lengths = [options.shortest * 10**n for n in range(3)]
    print(f"{'instructions':24}", *(f"{length:>17,}" for length in options.lengths), "  growth in time")
    worst = (0.0, "")
    for name in options.kinds or KINDS:
        figures, growths = sweep(KINDS[name], options)
        cells = (f"{seconds * 1e3:7.0f} ms{megabytes:4.0f} MB" for seconds, megabytes in figures)
        print(f"{name:24}", *cells, *(f"{growth:6.1f}x" for growth in growths), flush=True)
        worst = max(worst, (max(growths), name))
    print(f"most growth: {worst[0]:.1f}x, for {worst[1]}; the bar is {MOST_GROWTH}x")
    return worst[0] > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
