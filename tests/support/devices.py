"""Runs a program for several devices on threads of this process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hlow.runtime.communicators import Group, Place

_SECONDS = 120  # A rank that hangs fails its test.


def each_rank(count, work):
    """work(rank) inside each rank's end. Gives what each returned, or else what it raised."""
    ends = Group([Place(0, device) for device in range(count)]).ends()

    def run(rank):
        with ends[rank]:
            return work(rank)

    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(run, rank) for rank in range(count)]
        try:
            return [future.exception(_SECONDS) or future.result() for future in futures]
        finally:
            for end in ends.values():
                end.fail()


def run_on_threads(executable, *stacks):
    """Arguments and results have a first axis that counts the ranks."""
    outcomes = each_rank(len(stacks[0]), lambda rank: executable(*(np.array(x[rank]) for x in stacks)))
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return [np.stack(each) for each in zip(*(x if isinstance(x, tuple) else (x,) for x in outcomes))]
