"""Drives a pool of its own with tasks that watch each other. Its workers never end, so give it a process."""

import ctypes
import threading

import numpy as np

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Unit
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field, Inline, Struct
from hlow.runtime.interpreter import RunContext
from hlow.runtime.mailboxes import Mailbox
from hlow.runtime.pool import MAX_THREADS, ThreadPool, parallel_for
from hlow.target import cpu
from hlow.toolchain import native

_SCRATCH_WORDS = 16
HOOK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class _Job(Struct):
    runs = Field(POINTER)  # of each task
    scratch = Field(POINTER)
    hook = Field(POINTER)  # null, or f(task, rank)
    stamp = Field(I64)
    faults = Inline(I64)


def _task(unit):
    b = Builder(unit, "task", [POINTER, I64, POINTER])
    base, task, scratch = b.parameters
    job, one = _Job(b, base), b.constant(1)
    in_use, last_stamp = b.offset(scratch, 8, I64), b.offset(scratch, 9, I64)
    is_shared = b.atomic("add", in_use, one).ne(0)
    # The memo is zero at a thread's first task of a job, and at no later one.
    is_memo_wrong = b.load(I64, scratch).eq(0) ^ b.load(I64, last_stamp).ne(job.stamp)
    b.store(one, scratch)
    b.store(job.stamp, last_stamp)
    with b.if_(is_shared | is_memo_wrong):
        b.atomic("add", job.faults, one)
    with b.if_(job.hook.ne(0)):
        here, first = (b.cast("ptrtoint", x, I64) for x in (scratch, job.scratch))
        b.call_pointer(job.hook, VOID, task, b.op("udiv", here - first, 8 * _SCRATCH_WORDS))
    with b.if_(((task + job.stamp * 7) & 127).eq(0)):
        b.call_c("sched_yield", I32)  # so that few cores still interleave many threads
    b.atomic("add", b.offset(job.runs, task, I64), one)
    b.atomic("sub", in_use, one)
    return b.function


def _address(array):
    return array.ctypes.data


def mail(pool):
    """Each worker's word."""
    first = pool + ThreadPool.mailboxes.offset
    return np.array([Mailbox.at(first + n * Mailbox.SIZE).mail for n in range(MAX_THREADS)])


class Rig:
    def __init__(self, imports=None):
        unit = Unit(cpu.host())
        functions = [parallel_for(unit).named("launch"), _task(unit).named("watching_task")]
        code = native.to_object(llvm.render(functions, unit.machine), unit.machine)
        self._library = native.Library(code, ["launch", "watching_task"], imports)
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 8)(self._library.address("launch"))
        self.task = self._library.address("watching_task")
        self._memory = np.zeros(ThreadPool.SIZE + 128, np.uint8)
        self.pool = _address(self._memory) + -_address(self._memory) % 128
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def mail(self):
        return mail(self.pool)


class Caller:
    def __init__(self, rig, threads):
        self.rig, self.threads, self._stamp = rig, threads, 0
        self._context = RunContext.ctype()(threads=threads, pool=rig.pool)
        self._scratch = np.zeros((threads, _SCRATCH_WORDS), np.int64)

    def run(self, width, tasks, hook=None):
        """Checks one launch, and gives the ranks that took part, or None if no team was free."""
        self._stamp += 1
        runs, callback, scratch = np.zeros(tasks + 1, np.int64), hook and HOOK(hook), _address(self._scratch)
        job = _Job.ctype()(runs=_address(runs), scratch=scratch, stamp=self._stamp)
        job.hook = ctypes.cast(callback, ctypes.c_void_p).value if hook else 0
        context, buffers = ctypes.addressof(self._context), ctypes.addressof(job)
        if not self.rig.launch(context, width, self.rig.task, buffers, tasks, scratch, 8 * _SCRATCH_WORDS, 0):
            assert not runs.any()
            return None
        assert (runs[:-1] == 1).all() and not runs[-1] and not job.faults and not self._scratch[:, 8].any()
        ranks = set(np.flatnonzero(self._scratch[:, 9] == self._stamp).tolist())
        assert max(ranks) < width
        return ranks

    def run_at_random(self, launches, seed):
        random = np.random.default_rng(seed)
        for _ in range(launches):
            width = int(random.integers(2, self.threads + 1))
            self.run(width, width + int(random.integers(0, random.choice([1, 10, 200 * width]))))

    def gather(self, width):
        """A launch that ends only if every rank takes part."""
        barrier = threading.Barrier(width, timeout=30)
        assert self.run(width, width, lambda task, rank: barrier.wait()) == set(range(width))
        assert not barrier.broken
