"""Each device has a thread that does its jobs in order, while their caller goes on."""

from __future__ import annotations

import atexit
import functools
import operator
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from hlow.frameworks.jax.pjrt import table
from hlow.runtime.communicators import PeerFailed
from hlow.runtime.stopping import StopFlag

# A caller that is this far ahead waits, since the results of every job that it starts take memory at once.
_MOST_JOBS, _MOST_BYTES = 32, 1 << 28
_GRACE_SECONDS = 2  # that jobs have to finish, once a script has ended with an exception

Part = Callable[[BaseException | None], None]  # It gets the error of an input, and then must raise it.

UNFINISHED: dict[int, Job] = table.forever({})  # by event, oldest first. Native code reads its size.
_queues: dict[int, queue.SimpleQueue[Job]] = {}
_lock = threading.RLock()  # A signal handler or a finaliser may start a job too.


class _ThisThread(threading.local):
    device: int | None = None


_this_thread = _ThisThread()
_is_exiting = False


class Job:
    """Work for some of this process's devices, by their numbers. It starts after the events of its inputs."""

    def __init__(self, parts: Mapping[int, Part], inputs: Iterable[int], nbytes: int = 0) -> None:
        self._inputs = [UNFINISHED.get(event) or table.error_of(event) for event in inputs]
        self.devices, self.nbytes = frozenset(parts), nbytes
        self.error: BaseException | None = None
        self._parts = dict(parts)
        self._countdown = list(range(len(parts)))  # Popping is atomic.
        self._stop = StopFlag()
        self._running = threading.Lock()
        self._running.acquire()
        self.event = table.new_event(references=2)  # the job's and its caller's

    def start(self) -> None:
        steps = [functools.partial(UNFINISHED.__setitem__, self.event, self)]
        with _lock:  # All devices must see their jobs in one order.
            steps += [functools.partial(_queue_of(device).put, self) for device in self.devices]
            # A loop in C, since Ctrl-C must not leave some devices waiting for others that never start.
            list(map(operator.call, steps))

    def wait(self, seconds: float = -1) -> Job:
        if seconds < 0:
            with self._running:
                pass
        elif self._running.acquire(timeout=seconds):
            self._running.release()
        return self

    def complete(self) -> None:
        """Starts the job and waits for it. Ctrl-C stops it."""
        try:
            self.start()
            self.wait()
        except BaseException:
            self.stop()
            if self.event in UNFINISHED:
                self.wait()
            raise
        table.drop_event(self.event)
        if self.error:
            raise self.error

    def stop(self) -> None:
        self._stop.set()

    def do_part(self, device: int) -> None:
        errors = [each.wait().error if isinstance(each, Job) else each for each in self._inputs]
        try:
            with self._stop:
                self._parts.pop(device)(next(filter(None, errors), None))
        except BaseException as error:
            if self.error is None or isinstance(self.error, PeerFailed) and not self._stop.is_set():
                self.error = error
            if not isinstance(error, PeerFailed):
                self.stop()
        if self._countdown.pop() == 0:
            self._inputs = []
            table.finish_event(self.event, self.error)
            del UNFINISHED[self.event]
            self._running.release()
            table.drop_event(self.event)


def wait_for(events: Iterable[int]) -> None:
    """Raises the error of one that has failed. The caller holds a reference to each."""
    for event in events:
        if job := UNFINISHED.get(event):
            job.wait()
        if error := table.error_of(event):
            raise error


def on(devices: Collection[int]) -> list[Job]:
    return [job for job in list(UNFINISHED.values()) if not job.devices.isdisjoint(devices)]


def make_room(devices: Collection[int]) -> None:
    """One job may always stand behind that which runs, so that a device never waits for its caller."""
    ahead = on(devices)
    while len(ahead) >= _MOST_JOBS or len(ahead) > 1 and sum(job.nbytes for job in ahead) > _MOST_BYTES:
        ahead.pop(0).wait()


def is_device_thread() -> bool:
    """Then a callback is calling, and any job that it waited for might be waiting for it."""
    return _this_thread.device is not None


def device_of_this_thread() -> int | None:
    return _this_thread.device


def is_exiting() -> bool:
    return _is_exiting


def _queue_of(device: int) -> queue.SimpleQueue[Job]:
    if device not in _queues:
        jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        threading.Thread(
            target=_serve, args=(device, jobs), name=f"hlow device {device}", daemon=True
        ).start()
        _queues.setdefault(device, jobs)  # A handler may have made one while the thread was starting.
    return _queues[device]


def _serve(device: int, jobs: queue.SimpleQueue[Job]) -> None:
    _this_thread.device = device
    while True:
        jobs.get().do_part(device)


def drain() -> None:
    for job in [] if is_device_thread() else list(UNFINISHED.values()):
        job.wait()


@atexit.register
def _finish_all() -> None:
    """Python would free the code and the arrays of a program that was still running."""
    global _is_exiting
    _is_exiting = True
    try:
        deadline = time.monotonic() + _GRACE_SECONDS if hasattr(sys, "last_value") else None
        for job in list(UNFINISHED.values()):
            job.wait(max(deadline - time.monotonic(), 0) if deadline else -1)
    finally:
        for job in list(UNFINISHED.values()):
            job.stop()
        drain()


def _forget_threads() -> None:
    global _lock
    _lock = threading.RLock()
    _queues.clear()
    UNFINISHED.clear()


# A child has none of the threads, so it must get its arrays finished.
os.register_at_fork(before=drain, after_in_child=_forget_threads)
