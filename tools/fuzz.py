"""Compiles random programs and compares them with the reference evaluator. Prints each seed that fails.

Seeds take turns through the stand-in machines, 1 to 4 threads, donation, guard pages and the rarer types. A
crash or a hang fails its seed alone.
"""

import argparse
import mmap
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")

from support.cpu_targets import MACHINES, compile_for
from support.guard_pages import run_guarded
from support.random_programs import random_case
from support.random_sizes import check_with_sizes

import hlow

SECONDS_FOR_A_SEED = 120


def check(seed, large, target):
    case, machine = random_case(seed, large, every_type=seed % 7 < 3), MACHINES[seed % len(MACHINES)]
    arguments = [argument.copy() for argument in case.arguments]
    donate = range(len(arguments) * (seed % 3 == 0))
    if target:
        case.check(hlow.compile(case.module, target, donate=donate)(*arguments))
    elif seed % 5 == 0:
        case.check(run_guarded(case.module, machine, arguments, at_end=seed // 20 % 2))
    else:
        case.check(compile_for(machine, case.module, threads=1 + seed // 4 % 4, donate=donate)(*arguments))


def check_varying(seed, large, target):
    if target or seed % 5 == 0:
        check_with_sizes(seed, large, target or "cpu")
    else:
        check_with_sizes(seed, large, machine=MACHINES[seed % len(MACHINES)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--large", action="store_true", help="arrays that are tiled and shared among threads")
    parser.add_argument("--sizes", action="store_true", help="some sizes are known only at run time")
    parser.add_argument("--target")
    options = parser.parse_args()
    shared = memoryview(mmap.mmap(-1, 16)).cast("q")  # the current seed, and the count of failures
    shared[0] = options.first

    def fail(reason):
        print(f"seed {shared[0]}: {reason}"[:300], flush=True)
        shared[1] += 1

    while shared[0] < options.stop:
        if not os.fork():
            while shared[0] < options.stop:
                signal.alarm(SECONDS_FOR_A_SEED)
                try:
                    (check_varying if options.sizes else check)(shared[0], options.large, options.target)
                except Exception as error:
                    fail(f"{type(error).__name__}: {error}")
                shared[0] += 1
            os._exit(0)
        if status := os.wait()[1]:
            fail(f"died with status {status}")
            shared[0] += 1
    print(f"{options.stop - options.first} programs, {shared[1]} failed")
    return bool(shared[1])


if __name__ == "__main__":
    sys.exit(main())
