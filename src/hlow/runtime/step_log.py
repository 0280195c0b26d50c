"""When each launch of one run began and ended, for profiles and traces.

A loop may launch kernels millions of times. So the log lists only as many launches as it has room for, and
after those it keeps a total for each step.
"""

from __future__ import annotations

from time import CLOCK_MONOTONIC
from typing import NamedTuple

import numpy as np

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Value
from hlow.kernel.structs import Field, Struct


class _Header(Struct):
    start = Field(I64)  # All times are nanoseconds of the monotonic clock.
    latest = Field(I64)
    room = Field(I64)
    count = Field(I64)
    listed = Field(POINTER)
    totals = Field(POINTER)


class _Listed(Struct):
    step = Field(I64)
    end = Field(I64)


class _Total(Struct):
    nanoseconds = Field(I64)
    runs = Field(I64)
    last_end = Field(I64)


def monotonic_time(b: Builder) -> Value:
    time = b.local(I64, 2)
    b.call_c("clock_gettime", I32, b.constant(CLOCK_MONOTONIC, I32), time)
    return b.load(I64, time) * 10**9 + b.load(I64, time, 1)


def emit_start(b: Builder, address: Value) -> None:
    log = _Header(b, address)
    log.start = log.latest = monotonic_time(b)


def emit_after_step(b: Builder, address: Value, step: Value) -> None:
    log, now = _Header(b, address), monotonic_time(b)
    with b.if_(log.count < log.room):
        entry = _Listed(b, log.listed, log.count)
        entry.step, entry.end = step, now
        log.count += 1
    with b.else_():
        total = _Total(b, log.totals, step)
        total.nanoseconds += now - log.latest
        total.runs += 1
        total.last_end = now
    log.latest = now


class Spans(NamedTuple):
    """Arrays with an element for each span. A span lasts until the next one starts."""

    steps: np.ndarray
    runs: np.ndarray  # how many launches it stands for
    bounds: np.ndarray  # the start of each, and then the end of the last


class StepLog:
    def __init__(self, step_count: int, room: int = 0) -> None:
        self._listed = np.empty((room, _Listed.SIZE // 8), np.int64)
        self.totals = np.zeros((step_count, _Total.SIZE // 8), np.int64)  # of the launches beyond the room
        places = {"listed": self._listed.ctypes.data, "totals": self.totals.ctypes.data}
        self._header = np.array(_Header.words(room=room, **places), np.int64)
        self.address = self._header.ctypes.data

    def spans(self) -> Spans:
        """The totals follow the listed launches, in the order in which their steps last ran.

        They then fill the rest of the run, and whatever ran outside a loop has its true start.
        """
        header = _Header.at(self.address)
        steps, ends = self._listed[: header.count].T
        nanoseconds, runs, last_ends = self.totals.T
        summed = np.argsort(last_ends, kind="stable")[len(runs) - np.count_nonzero(runs) :]
        bounds = np.concatenate([[header.start], ends])
        return Spans(
            np.concatenate([steps, summed]),
            np.concatenate([np.ones_like(steps), runs[summed]]),
            np.concatenate([bounds, bounds[-1] + np.cumsum(nanoseconds[summed])]),
        )
