"""Sweep the size of common programs, to find cliffs that the race's fixed sizes would miss.

Each size is measured as in race.py, more briefly. A row has XLA's and hlow's time and scratch for a unit of
work, which is an element or a flop. Flags:

  JUMP   hlow's time for a unit is over twice what it was at the size before
  DROP   it is under half, so the size before was slow; a call's fixed cost does not count
  SWELL  hlow's scratch for a unit is over twice what it was; under 2 MiB does not count
  LOSS   XLA is faster

The exit status is 1 if any result disagrees with XLA's.
"""

import argparse
import json
import sys
from pathlib import Path

import race  # first, since it sets the environment

# isort: split
from outcomes import attempt, tally
from timing import stop_returning_pages
from workloads.sweeps import SWEEPS

ROUNDS, ROUND_SECONDS = 3, 0.015
CLIFF = 2
# A shorter run is mostly the call and the waking of threads, so its time for a unit falls with any growth.
FIXED_COST_SECONDS = 50e-6


def per_unit(row, figure):
    return row[figure] / row["work"]


def flags(row, before):
    """What stands out in a row, given the row of the last size that ran."""
    found = []
    if before:
        slowdown = per_unit(row, "hlow_run") / per_unit(before, "hlow_run")
        if slowdown > CLIFF:
            found.append(f"JUMP {slowdown:.1f}x")
        if slowdown < 1 / CLIFF and before["hlow_run"] > FIXED_COST_SECONDS:
            found.append(f"DROP {1 / slowdown:.1f}x")
        swells = per_unit(row, "hlow_temp") > CLIFF * per_unit(before, "hlow_temp")
        if swells and row["hlow_temp"] > race.NEGLIGIBLE_SCRATCH:
            found.append("SWELL")
    if race.advantage(row, "run") < 1:
        found.append("LOSS")
    return found


def format_row(row):
    if "error" in row:
        return "FAILED " + row["error"]
    times = (f"{per_unit(row, f'{who}_run') * 1e9:10.4g}" for who in ("xla", "hlow"))
    scratch = (f"{per_unit(row, f'{who}_temp'):10.3g}" for who in ("xla", "hlow"))
    return (
        f"{row['hlow_run'] * 1e3:10.3f}{''.join(times)}{race.advantage(row, 'run'):7.2f}x{''.join(scratch)}"
        f"  {', '.join(row['flags'])}"
    ).rstrip()


def run_sweep(name, sweep, sizes):
    print(f"\n{name}: {sweep.shapes}; ns and bytes for each {sweep.unit}")
    print(
        f"{'n':>10}{'hlow, ms':>10}{'XLA, ns':>10}{'hlow, ns':>10}{'ratio':>8}{'XLA, B':>10}{'hlow, B':>10}"
    )
    rows, before = {}, None
    for n in sizes:
        row = rows[n] = attempt(race.measure, sweep.builder(n), ROUNDS, ROUND_SECONDS, sweep.rest)
        if "error" not in row:
            row["work"] = sweep.work(n)
            row["flags"] = flags(row, before)
            before = row
        print(f"{n:10}{format_row(row)}", flush=True)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(SWEEPS)}")
    parser.add_argument("--sizes", nargs="+", type=int, metavar="N", help="in place of each program's own")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SWEEPS):
        parser.error(f"there is no {', '.join(sorted(unknown))}")

    stop_returning_pages()
    results = {
        name: run_sweep(name, SWEEPS[name], options.sizes or SWEEPS[name].sizes)
        for name in options.names or SWEEPS
    }
    rows = {f"{name} at {n}": row for name, each in results.items() for n, row in each.items()}
    print(f"\n{tally(rows.values())}")
    for label, row in rows.items():
        if "error" in row or row["flags"]:
            print(f"{label}: {', '.join(row.get('flags', ['FAILED']))}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return int(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
