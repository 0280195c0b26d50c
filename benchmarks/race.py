"""Time hlow and XLA:CPU side by side, and check that their results agree.

Each compiler gets the same StableHLO, and neither has a cache. Inputs are already where each one
wants them. The two take turns in short rounds, and a time is the median of the rounds' medians.
Ratios are XLA over hlow: more than 1 means that hlow is ahead. The exit status is 1 if any program fails.
The sets `libraries` and `tutorials` need the packages of benchmarks/requirements.txt.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")

import jax
import numpy as np
from agreement import require_agreement
from outcomes import attempt, tally
from timing import ROUND_SECONDS, ROUNDS, stop_returning_pages, take_turns
from workloads import SETS

import hlow

NEGLIGIBLE_SCRATCH = 2 << 20
FIGURES = {"run": (1e3, "ms"), "compile": (1e3, "ms"), "temp": (2**-20, "MiB")}


def measure(build, rounds, seconds=ROUND_SECONDS, rest=0):
    function, inputs = build(np.random.default_rng(0))
    with jax.enable_x64(any(x.dtype == np.float64 for x in jax.tree.leaves(inputs))):
        inputs = jax.device_put(inputs)
        views = [np.asarray(x) for x in jax.tree.leaves(inputs)]
        lowered = jax.jit(function, keep_unused=True).lower(*inputs)
        text = lowered.as_text()

        start = time.perf_counter()
        theirs = lowered.compile()
        middle = time.perf_counter()
        ours = hlow.compile(text)
        row = {
            "hlow_compile": time.perf_counter() - middle,
            "xla_compile": middle - start,
            "hlow_temp": ours.memory.temp_bytes,
            "xla_temp": theirs.memory_analysis().temp_size_in_bytes,
        }

        def run_xla():
            return jax.block_until_ready(theirs(*inputs))

        expected = run_xla()
        require_agreement(ours(*views), expected)
        row |= take_turns({"xla_run": run_xla, "hlow_run": lambda: ours(*views)}, rounds, seconds, rest)
        require_agreement(ours(*views), expected)  # now with recycled buffers
    return row


def advantage(row, figure):
    least = NEGLIGIBLE_SCRATCH if figure == "temp" else 0
    return max(least, row[f"xla_{figure}"]) / max(least, row[f"hlow_{figure}"])


def format_row(row):
    if "error" in row:
        return "FAILED " + row["error"]
    return "   ".join(
        f"{figure} {row[f'xla_{figure}'] * scale:8.2f} /{row[f'hlow_{figure}'] * scale:8.2f} {unit}"
        f" {advantage(row, figure):6.2f}x"
        for figure, (scale, unit) in FIGURES.items()
        if f"xla_{figure}" in row
    )


def format_summary(rows):
    text = tally(rows)
    if timed := [row for row in rows if "hlow_run" in row]:
        for figure in FIGURES:
            text += f", {figure} {statistics.geometric_mean(advantage(row, figure) for row in timed):.2f}x"
        text += f", worst run {min(advantage(row, 'run') for row in timed):.2f}x"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs or groups; the default is the whole set")
    parser.add_argument("--set", choices=SETS, default="first")
    parser.add_argument("--check-only", action="store_true", help="compare results, but time no runs")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    programs, wanted = SETS[options.set], set(options.names)
    if unknown := wanted - {label for name, (group, _) in programs.items() for label in (name, group)}:
        parser.error(f"the {options.set} set has no {', '.join(sorted(unknown))}")

    stop_returning_pages()
    measure(lambda rng: (lambda x: x + 1, (np.ones(8, np.float32),)), 0)  # Start-up is nobody's compile time.
    print(f"XLA (jax {jax.__version__}) / hlow, on {os.cpu_count()} cores; summaries are geometric means")
    rows, groups = {}, {}
    for name, (group, build) in programs.items():
        if wanted and wanted.isdisjoint((name, group)):
            continue
        row = attempt(measure, build, 0 if options.check_only else ROUNDS)
        rows[name] = row | {"group": group}
        groups.setdefault(group, []).append(row)
        print(f"{name:24}{format_row(row)}", flush=True)
    for label, members in (groups | {"all": list(rows.values())}).items():
        print(f"{label}: {format_summary(members)}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(any("error" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
