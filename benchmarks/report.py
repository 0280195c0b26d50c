"""Draws the chart and prints the table of docs/performance.md, from the JSON of races of any one set.

Each ratio is the median over the races. A program that failed in any is only named. Needs matplotlib.
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch
from race import advantage


def groups(programs):
    return list(dict.fromkeys(rows[0]["group"] for rows in programs.values()))


def ratio(rows, figure):
    return statistics.median(advantage(row, figure) for row in rows)


def print_table(programs):
    print("| Program | XLA, ms | hlow, ms | Run | Compile | Scratch |\n|---|--:|--:|--:|--:|--:|")
    for group in [*groups(programs), None]:
        members = {name: rows for name, rows in programs.items() if group in (None, rows[0]["group"])}
        ratios = {
            name: [ratio(rows, f) for f in ("run", "compile", "temp")] for name, rows in members.items()
        }
        for name, rows in members.items() if group else ():
            times = [
                f"{statistics.median(row[f'{who}_run'] for row in rows) * 1e3:.3g}" for who in ("xla", "hlow")
            ]
            print(f"| `{name}` |", " | ".join(times + [f"{x:.2f}×" for x in ratios[name]]), "|")
        means = [f"**{statistics.geometric_mean(column):.2f}×**" for column in zip(*ratios.values())]
        print(f"| **{group or 'all'}** | | |", " | ".join(means), "|")


def draw(programs, path):
    names = sorted(programs, key=lambda name: ratio(programs[name], "run"))
    gains = [ratio(programs[name], "run") for name in names]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9, "svg.hashsalt": "hlow"})
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    palette = dict(zip(groups(programs), plt.get_cmap("tab10").colors))
    colours = [palette[programs[name][0]["group"]] for name in names]
    bars = axes.bar(names, [gain - 1 for gain in gains], bottom=1, color=colours)
    axes.bar_label(bars, [f"{gain:.{gain < 10:d}f}" for gain in gains], fontsize=8)
    low, high = 0.9 * min(1, min(gains)), 1.3 * max(1, max(gains))
    axes.set(
        yscale="log",
        ylabel="XLA's run time / hlow's",
        xmargin=0.01,
        ylim=(low, high),
    )
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        handles=[Patch(color=colour, label=group) for group, colour in palette.items()], frameon=False
    )
    plt.setp(axes.get_xticklabels(), rotation=55, ha="right", rotation_mode="anchor")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    races = [json.loads(path.read_text()) for path in options.races]
    programs = {name: [race[name] for race in races] for name in races[0]}
    failed = [name for name, rows in programs.items() if any("error" in row for row in rows)]
    programs = {name: rows for name, rows in programs.items() if name not in failed}
    print_table(programs)
    if failed:
        print("\nFailed:", ", ".join(f"`{name}`" for name in failed))
    if options.chart:
        draw(programs, options.chart)
