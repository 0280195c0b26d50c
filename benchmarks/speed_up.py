"""Predicts a program's time on many cores from the times of its tasks on one, and says what holds it back."""

import heapq
from collections import Counter
from typing import NamedTuple


class Assumptions(NamedTuple):
    """What no run on a small machine can measure."""

    hertz: float = 3e9  # for the cycles that it takes to start a launch
    step_seconds: float = 1e-8  # in the interpreter
    cache_bytes: float = 4 * 2**20  # for each core: its second cache, and its share of the last
    bandwidth: float = 10e9  # of memory, in bytes a second for each core, when all of them ask at once

    def __str__(self):
        return (
            "Assumed:\n"
            "- Every core is as quick as this one, and a task goes to the first free thread.\n"
            f"- A launch costs the cycles of hlow/target/widths.py, at {self.hertz / 1e9:g} GHz.\n"
            f"- Each core brings {self.cache_bytes / 2**20:g} MiB of cache"
            f" and {self.bandwidth / 1e9:g} GB/s of memory bandwidth.\n"
            "- As much of a launch's data comes from memory as the caches lack of the program's.\n"
            "- A line in another core's cache costs no more than one in this machine's last cache."
        )


class Prediction(NamedTuple):
    seconds: float
    seconds_with_free_memory: float
    losses: Counter  # (why, the launch's name) -> seconds more than an even share of the work would take


def finishing_time(task_seconds, width):
    free = [0.0] * width
    for seconds in task_seconds:
        heapq.heapreplace(free, free[0] + seconds)
    return max(free)


def _why_uneven(launch, cores):
    tasks = len(launch.task_seconds)
    if "whole loop" in launch.name:
        return "a loop of short trips, which runs on one thread"
    if tasks == 1:
        return "one task"
    if launch.width < min(tasks, cores):
        return "too little work for all the threads"
    return "fewer tasks than cores" if tasks < cores else "uneven tasks"


def predict(measured, cores, assumed):
    from_memory = max(1 - cores * assumed.cache_bytes / max(measured.footprint, 1), 0)
    total, free, losses = 0.0, 0.0, Counter()
    for launch in measured.launches:
        work = launch.task_seconds.sum()
        computing = finishing_time(launch.task_seconds.tolist(), launch.width)
        # The measured time already includes what one core waits for memory.
        moving = min(from_memory * launch.nbytes / (cores * assumed.bandwidth), work)
        starting = assumed.step_seconds + launch.starting_cycles / assumed.hertz
        total += launch.runs * (max(computing, moving) + starting)
        free += launch.runs * (computing + starting)
        losses[_why_uneven(launch, cores), launch.name] += launch.runs * (computing - work / cores)
        losses["memory bandwidth", launch.name] += launch.runs * max(moving - computing, 0)
        losses["starting and joining launches", launch.name] += launch.runs * starting
    return Prediction(total, free, losses)


def reasons(prediction, extra_seconds, least_share=0.05):
    """Lines, the weightiest first. `extra_seconds` is what finer tasks add to each core's work."""
    by_cause = {}
    for (cause, name), seconds in prediction.losses.most_common():
        if seconds > 0:
            by_cause.setdefault(cause, []).append((seconds, name))
    found = [(extra_seconds, "more work than on two cores, to pack or to read data again")]
    for cause, launches in by_cause.items():
        names = ", ".join(name[:48] for _, name in launches[:2])
        others = f" and {len(launches) - 2} more" if len(launches) > 2 else ""
        found.append((sum(seconds for seconds, _ in launches), f"{cause}: {names}{others}"))
    shares = ((seconds / prediction.seconds, text) for seconds, text in sorted(found, reverse=True))
    return [f"{share:4.0%} {text}" for share, text in shares if share >= least_share]
