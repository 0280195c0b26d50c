"""Lasting processes that run LLVM beside the Python, several at once, and whose crash is only an error.

Threads would not do: llvmlite lets one into LLVM at a time, and LLVM ends the process over what it cannot
compile. Nothing here has a thread either. A `Batch` hands out work whenever it is called.
"""

from __future__ import annotations

import atexit
import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, cast

import llvmlite

from hlow.errors import HlowError
from hlow.toolchain import llvm_driver
from hlow.toolchain.llvm_driver import LlvmRequest

# LLVM takes some 0.15 s over these. A worker takes 0.1 s to start, and may slow the Python meanwhile.
_START_LINES = 5000
_LARGE_PROGRAM_LINES = 1500  # A smaller one would be held up by more than all its own time.
# A worker that ends so was idle for too long, or was stopped from outside. It says nothing about its request.
_BLAMELESS_ENDS = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
_MOST_ATTEMPTS = 3
_KEPT_COMPLAINT_BYTES = 1 << 14
_REPLY_HEAD = re.compile(rb"(\w+) (\d+)\n")


def cause_in(complaints: str) -> str:
    """The first few lines of what a program that failed has said, without its warnings."""
    lines = complaints.strip().splitlines()
    errors = [line for line in lines if "warning:" not in line] or lines
    return " ".join(line.strip() for line in errors[:3])[:600]


def _import_path() -> str:
    """A relative entry is left out, as the working folder may have changed or gone since it was of use."""
    entries = [*sys.path, str(Path(llvmlite.__file__).parents[1])]
    return os.pathsep.join(entry for entry in entries if isinstance(entry, str) and os.path.isabs(entry))


def _off_standard_streams(pipe: IO[bytes]) -> IO[bytes]:
    """A pipe that kept the number of a closed stream would get whatever is printed.

    It has no buffer, so that a forked child has nothing to flush.
    """
    with pipe:
        return open(fcntl.fcntl(pipe, fcntl.F_DUPFD_CLOEXEC, 3), pipe.mode, buffering=0)


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", str(Path(__file__).with_name("llvm_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            env=os.environ | {"PYTHONPATH": _import_path()},
            start_new_session=True,  # Ctrl-C on the terminal is for the parent to act on.
        )
        pipes = cast(list[IO[bytes]], [self.process.stdin, self.process.stdout, self.process.stderr])
        self.requests, self.replies, self.complaints = map(_off_standard_streams, pipes)
        os.set_blocking(self.complaints.fileno(), False)
        self.is_ready = False
        self._said = b""

    def send(self, request: LlvmRequest) -> None:
        """If the worker has ended, `receive` will tell."""
        self._said, unsent = b"", memoryview(json.dumps(request).encode() + b"\n")
        with suppress(BrokenPipeError):
            while unsent and self.process.poll() is None:
                unsent = unsent[self.requests.write(unsent) :]

    def receive(self) -> tuple[bytes, bytes] | None:
        """The reply's word and its data, or None if the worker has ended."""
        line = self.replies.readline()
        if not (head := _REPLY_HEAD.fullmatch(line)):
            if line:  # `sys.executable` may be an application that embeds Python.
                self.process.kill()
            return None
        word, length = head.groups()
        data = bytearray()
        while len(data) < int(length):
            if not (part := self.replies.read(int(length) - len(data))):
                return None
            data += part
        return word, bytes(data)

    def listen(self) -> str:
        """What it has said about this request. A full pipe would hold it up."""
        self._said += (self.complaints.read(1 << 16) or b"")[: _KEPT_COMPLAINT_BYTES - len(self._said)]
        return self._said.decode(errors="replace")

    def close(self) -> None:
        for pipe in (self.requests, self.replies, self.complaints):
            pipe.close()


class _Pool:
    """This process's workers. Each is either idle or lent to one batch."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.all: set[_Worker] = set()
        self._idle: list[_Worker] = []
        # An application that embeds Python may have no interpreter to start.
        self.can_start = bool(sys.executable) and not getattr(sys, "frozen", False)
        self.own_lines = 0  # that this process has compiled for want of a worker

    def borrow(self) -> _Worker | None:
        with self._lock:
            # After a pause all have ended, and would use up a request's attempts between them.
            for worker in [each for each in self._idle if each.is_ready and each.process.poll() is not None]:
                self._idle.remove(worker)
                self.end(worker)
            self._idle.sort(key=lambda worker: worker.is_ready)
            return self._idle.pop() if self._idle else None

    def start(self) -> _Worker:
        with self._lock:
            self.all.add(worker := _Worker())
            return worker

    def give_back(self, worker: _Worker) -> None:
        with self._lock:
            self._idle.append(worker)

    def end(self, worker: _Worker) -> None:
        with self._lock:
            self.all.discard(worker)
            self.own_lines = 0
            worker.close()
        worker.process.kill()
        worker.process.wait()

    def end_idle(self) -> None:
        while worker := self.borrow():
            self.end(worker)

    def in_child(self) -> None:
        """The workers are the parent's, and must see their input end when the parent does."""
        for worker in self.all:
            worker.close()
            worker.process.returncode = 0
        self.all, self._idle, self.own_lines = set(), [], 0
        self._lock = threading.RLock()


POOL = _Pool()
atexit.register(POOL.end_idle)
os.register_at_fork(after_in_child=POOL.in_child)


class _Job(NamedTuple):
    request: LlvmRequest
    finish: Callable[[bytes], None]
    lines: int
    needs_worker: bool  # It may crash LLVM.
    attempts: int = 0


class Batch:
    """One thread's requests, for use in a `with` block, at whose end all are done. `target` is for errors.

    Workers start for a large program, once the process has had more work for LLVM than a start takes.
    Until one is ready, or if there is only one core to use, requests run in this process.
    """

    def __init__(self, target: str, cores: int = 1) -> None:
        self._target, self._most_workers = target, cores if cores > 1 else 0
        self._most_busy = max(cores - 1, 1)  # The Python keeps a core, until it has only to wait.
        self._waiting: list[_Job] = []
        self._workers: dict[_Worker, _Job | None] = {}  # One with no job is starting, or was just borrowed.

    def add(self, request: LlvmRequest, finish: Callable[[bytes], None], needs_worker: bool = False) -> None:
        """`finish` gets the result, during this call or a later one."""
        self._waiting.append(_Job(request, finish, request.text.count("\n"), needs_worker))
        self._waiting.sort(key=lambda job: job.lines)  # The longest go first, so that all end together.
        self.attend()

    def attend(self) -> None:
        """Takes what is finished, and hands out what waits. It never waits itself."""
        self._collect(wait=False)
        self._hand_out()

    def __enter__(self) -> Batch:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_orderly = False
        try:
            if kind is None:
                self.drain()
                is_orderly = True
        finally:
            for worker, job in self._workers.items():
                # After an error or a Ctrl-C, one may be in the middle of a request or of a reply.
                if job or not (is_orderly or worker.is_ready):
                    POOL.end(worker)
                else:
                    POOL.give_back(worker)

    def drain(self) -> None:
        self._most_busy = max(self._most_workers, 1)
        while self._waiting or any(self._workers.values()):
            self.attend()
            if any(self._workers.values()) or self._waiting and self._waiting[-1].needs_worker:
                self._collect(wait=True)
            elif self._waiting:
                job = self._waiting.pop()
                POOL.own_lines += job.lines
                job.finish(llvm_driver.run(job.request))

    def _hand_out(self) -> None:
        while self._waiting and sum(map(bool, self._workers.values())) < self._most_busy:
            free = [worker for worker, job in self._workers.items() if worker.is_ready and job is None]
            if free:
                job = self._workers[free[0]] = self._waiting.pop()
                free[0].send(job.request)
            elif worker := self._another_worker():
                self._workers[worker] = None
            else:
                return

    def _another_worker(self) -> _Worker | None:
        is_needed = not self._workers and self._waiting[-1].needs_worker
        if not is_needed and len(self._workers) >= self._most_workers:
            return None
        if worker := POOL.borrow():
            return worker
        may_start = POOL.can_start and len(POOL.all) < min(self._worthwhile_workers(), self._most_workers)
        if not (is_needed or may_start):
            return None
        try:
            return POOL.start()
        except OSError as error:
            if is_needed:
                raise HlowError(f"cannot run {sys.executable}: {error.strerror}") from None
            POOL.can_start = False
            return None

    def _worthwhile_workers(self) -> int:
        """Two share what this process would have done alone. Any more must repay their start at once."""
        waiting = sum(job.lines for job in self._waiting)
        can_share = len(self._waiting) > 1 and waiting >= _LARGE_PROGRAM_LINES
        if not can_share or POOL.own_lines + waiting < _START_LINES:
            return 0
        return max(2, waiting // _START_LINES)

    def _collect(self, wait: bool) -> None:
        watched = [worker for worker, job in self._workers.items() if job or not worker.is_ready]
        poll = select.poll()  # `select` itself fails in a process with over a thousand files open.
        for worker in watched:
            poll.register(worker.replies, select.POLLIN)
            poll.register(worker.complaints, select.POLLIN)
        readable = dict(poll.poll(None if wait else 0)) if watched else {}
        for worker in watched:
            if worker.replies.fileno() in readable:
                self._take_reply(worker)
            elif worker.complaints.fileno() in readable:
                worker.listen()

    def _take_reply(self, worker: _Worker) -> None:
        if (reply := worker.receive()) is None:
            return self._bury(worker)
        job, self._workers[worker] = self._workers[worker], None
        worker.is_ready = True
        word, data = reply
        if word == b"failed":
            raise HlowError(f"cannot make code for {self._target}: {cause_in(data.decode())}")
        if job:
            self._hand_out()  # First, as finishing may write a file.
            job.finish(data)

    def _bury(self, worker: _Worker) -> None:
        status, said = worker.process.wait(), worker.listen()
        job = self._workers.pop(worker)
        POOL.end(worker)
        if job is None:  # It never got ready.
            POOL.can_start = False
            if not (self._waiting and self._waiting[-1].needs_worker):
                return
            job = self._waiting.pop()
        if status in _BLAMELESS_ENDS and job.attempts + 1 < _MOST_ATTEMPTS:
            self._waiting.append(job._replace(needs_worker=True, attempts=job.attempts + 1))
            return
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        cause = cause_in(said) or f"LLVM's process ended: {ending}"
        raise HlowError(f"cannot make code for {self._target}: {cause}")


def in_worker(request: LlvmRequest, target: str) -> bytes:
    """`llvm_driver.run`, for a request on which LLVM may abort."""
    results: list[bytes] = []
    with Batch(target) as batch:
        batch.add(request, results.append, needs_worker=True)
    return results[0]
