"""How every benchmark takes a time. Machines drift, so contenders take turns in short rounds."""

import ctypes
import statistics
import time

ROUNDS = 5
ROUND_SECONDS = 0.08
PAUSE_SECONDS = 0.02  # Long enough for XLA's and hlow's idle threads to stop spinning.


def stop_returning_pages():
    """By default glibc unmaps big blocks, and XLA would pay for fresh pages on every run."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        settings = {-1: 2**31 - 1, -2: 64 << 20, -4: 0}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX
        for option, value in settings.items():
            mallopt(option, value)


def one_round(call, seconds=ROUND_SECONDS):
    """The median time of a call, over as many as start within `seconds`."""
    time.sleep(PAUSE_SECONDS)
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        call()
        stamps.append(time.perf_counter())
    return statistics.median(after - before for before, after in zip(stamps, stamps[1:]))


def take_turns(calls, rounds=ROUNDS, seconds=ROUND_SECONDS, rest=0):
    """The median of the rounds' medians, under the name of each call. Empty if there are no rounds.

    `rest` is for libraries whose idle threads spin for longer than the usual pause. A call after such a rest
    finds its own threads asleep, so it is not timed.
    """
    medians = {}
    for _ in range(rounds):
        for name, call in calls.items():
            if rest:
                time.sleep(rest)
                call()
            medians.setdefault(name, []).append(one_round(call, seconds))
    return {name: statistics.median(times) for name, times in medians.items()}
