"""The thread pool. A caller opens a job, works on it itself, and waits only for the workers that joined.

Each thread owns a run of tasks and takes them from the front; when it has none left it takes from the back of
the others'. So a worker that is asleep or descheduled delays nobody. One that waits fetches its part of the
next launch's weights, or memory would stand idle between launches.
"""

from __future__ import annotations

import functools
import hashlib

from hlow.codegen.kernels import clear_memo
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field, Inline, Struct
from hlow.runtime.interpreter import RunContext, Upcoming
from hlow.target.machine import LINE_BYTES, Machine

MAX_THREADS = 256

_CLAIM_WORDS = 16  # a pair of cache lines for each thread's counters
_FROM_THE_BACK = 1 << 32  # A claim counts those made at the front below this, and at the back above.
# A claim waits for all of a thread's stores, so many short tasks are claimed in batches.
_CLAIMS_FOR_EACH_THREAD = 64
# The state is a job's number, whether it is open, and how many workers are inside.
_JOB, _OPEN = 1 << 32, 1 << 31
_SPINS_BEFORE_SLEEP = 1 << 16  # a millisecond or two, which outlasts the Python between a model's steps
_SPINS_BEFORE_YIELD = 1 << 9
_LINES_A_SPIN = 8  # about as long as a pause takes
_MOST_FETCHED_BYTES = 1 << 18  # It must stay in the second cache.


class ThreadPool(Struct):
    """It starts as zeros. What threads contend for has its own pair of cache lines."""

    state = Inline(I64)
    function = Field(POINTER)
    buffers = Field(POINTER)
    tasks = Field(I64)
    scratch = Field(POINTER)
    scratch_step = Field(I64)
    threads = Field(I64)
    upcoming = Field(POINTER)  # or null
    is_taken = Inline(I64, word=16)
    started = Field(I64)
    has_sleepers = Inline(I64, word=32)
    numbered = Inline(I64)
    mutex = Inline(I64, 16, word=48)
    condition = Inline(I64, 16)
    claims = Inline(I64, _CLAIM_WORDS * MAX_THREADS)

    def claim(self, thread: Value) -> Value:
        return self.b.offset(self.claims, thread * _CLAIM_WORDS, I64)


class _Waiting:
    """What one thread does while it waits."""

    def __init__(self, b: Builder) -> None:
        self.b, self.spins = b, b.variable(0)
        self._next, self._left = b.variable(0, POINTER), b.variable(0)

    def prepare(self, pool: ThreadPool, thread: Value) -> None:
        """While the thread is inside a job. It will own about this part of the next one's tasks."""
        b, threads = self.b, pool.threads
        self._left.set(0)
        with b.if_(pool.upcoming.ne(0) & (thread < threads)):
            matrix = Upcoming(b, pool.upcoming)
            share = b.op("udiv", matrix.nbytes, threads)
            self._next.set(b.offset(matrix.start, share * thread))
            self._left.set(b.op("smin", share, _MOST_FETCHED_BYTES))

    def spin(self) -> None:
        b = self.b
        with b.if_(self._left.get() > 0):
            start = self._next.get()
            for line in range(_LINES_A_SPIN):
                b.prefetch(b.offset(start, line * LINE_BYTES), cache_level=2)
            self._next.set(b.offset(start, _LINES_A_SPIN * LINE_BYTES))
            self._left.set(self._left.get() - _LINES_A_SPIN * LINE_BYTES)
        with b.else_():
            self.spins.set(count := self.spins.get() + 1)
            if b.machine.triple.startswith("x86"):
                b.call_intrinsic("llvm.x86.sse2.pause", VOID)
            with b.if_((count & _SPINS_BEFORE_YIELD - 1).eq(_SPINS_BEFORE_YIELD - 1)):
                b.call_c("sched_yield", I32)


def _work(unit: Unit) -> Function:
    b = Builder(unit, "work", [POINTER, I64])
    pool, thread = ThreadPool(b, b.parameters[0]), b.parameters[1]
    function, buffers, tasks, threads = pool.function, pool.buffers, pool.tasks, pool.threads
    with b.if_(thread < threads):
        scratch = b.offset(pool.scratch, thread * pool.scratch_step)
        clear_memo(b, scratch)
        batch = b.op("udiv", tasks - 1, threads * _CLAIMS_FOR_EACH_THREAD) + 1
        batches = b.op("udiv", tasks + batch - 1, batch)
        with b.loop(0, threads) as distance:
            owner, is_own = b.op("urem", thread + distance, threads), distance.eq(0)
            first, stop = (b.op("udiv", batches * n, threads) for n in (owner, owner + 1))
            with b.forever():
                taken = b.atomic("add", pool.claim(owner), b.select(is_own, b.constant(1), _FROM_THE_BACK))
                front, back = first + (taken & _FROM_THE_BACK - 1), stop - (taken >> 32)
                b.leave_if(front >= back)
                start = b.select(is_own, front, back - 1) * batch
                with b.loop(start, b.op("smin", start + batch, tasks)) as task:
                    b.call_pointer(function, VOID, buffers, task, scratch)
    return b.function


def _worker(unit: Unit, work: Function) -> Function:
    b = Builder(unit, "worker", [POINTER], POINTER)
    pool, one = ThreadPool(b, b.parameters[0]), b.constant(1)
    thread = b.atomic("add", pool.numbered, one) + 1
    seen, waiting = b.variable(0), _Waiting(b)

    def has_news() -> Value:
        return (b.atomic_load(I64, pool.state) >> 32).ne(seen.get())

    with b.forever():
        with b.forever():
            b.leave_if(has_news())
            waiting.spin()
            with b.if_(waiting.spins.get() > _SPINS_BEFORE_SLEEP):
                b.call_c("pthread_mutex_lock", I32, pool.mutex)
                b.atomic("xchg", pool.has_sleepers, one)
                with b.if_(~has_news()):
                    b.call_c("pthread_cond_wait", I32, pool.condition, pool.mutex)
                b.call_c("pthread_mutex_unlock", I32, pool.mutex)
        state = b.atomic("add", pool.state, one)
        seen.set(state >> 32)
        waiting.spins.set(0)
        with b.if_((state & _OPEN).ne(0)):
            b.call(work, pool.base, thread)
            waiting.prepare(pool, thread)
        b.atomic("sub", pool.state, one)
    return b.function


def _start_workers(b: Builder, pool: ThreadPool, worker: Function, threads: Value) -> None:
    """If the system refuses a thread, the others do its share."""
    started, null = pool.started, b.constant(0, POINTER)
    with b.if_(started < threads - 1, unlikely=True):
        with b.if_(started.eq(0)):
            b.call_c("pthread_mutex_init", I32, pool.mutex, null)
            b.call_c("pthread_cond_init", I32, pool.condition, null)
        with b.loop(started, threads - 1):
            b.call_c("pthread_create", I32, b.local(I64), null, b.address_of(worker), pool.base)
        pool.started = threads - 1


def parallel_for(unit: Unit) -> Function:
    """f(pool, threads, function, buffers, tasks, scratch, its step, upcoming): false if the pool was busy."""
    work = _work(unit)
    b = Builder(unit, "parallel_for", [POINTER, I64, POINTER, POINTER, I64, POINTER, I64, POINTER], I32)
    base, threads, function, buffers, tasks, scratch, scratch_step, upcoming = b.parameters
    pool, zero = ThreadPool(b, base), b.constant(0)
    b.return_if(b.atomic("xchg", pool.is_taken, b.constant(1)).ne(0), 0)
    _start_workers(b, pool, _worker(unit, work), threads)
    threads = b.op("smin", threads, tasks)
    with b.loop(0, threads) as thread:
        b.store(zero, pool.claim(thread))
    pool.function, pool.buffers, pool.tasks = function, buffers, tasks
    pool.upcoming = upcoming
    pool.scratch, pool.scratch_step, pool.threads = scratch, scratch_step, threads
    b.atomic("add", pool.state, b.constant(_JOB + _OPEN))
    with b.if_(b.atomic_load(I64, pool.has_sleepers).ne(0)):
        b.call_c("pthread_mutex_lock", I32, pool.mutex)
        b.atomic("xchg", pool.has_sleepers, zero)
        b.call_c("pthread_mutex_unlock", I32, pool.mutex)
        b.call_c("pthread_cond_broadcast", I32, pool.condition)
    b.call(work, base, 0)
    state, waiting = b.variable(b.atomic("sub", pool.state, b.constant(_OPEN))), _Waiting(b)
    waiting.prepare(pool, zero)
    with b.forever():
        workers_inside = state.get() & _OPEN - 1
        b.leave_if(workers_inside.eq(0))
        waiting.spin()
        state.set(b.atomic_load(I64, pool.state))
    b.atomic("xchg", pool.is_taken, zero)
    b.return_(1)
    return b.function


class _SharedPool(ThreadPool):
    """A library's. Its memory is a weak symbol, so the models in a program share its workers."""

    claimed_by = Inline(I64)  # the process that has begun to clear the pool
    ready_for = Inline(I64)  # the one that has finished


@functools.cache
def _shared_symbol() -> str:
    """Named after the pool's code, so that libraries from a hlow with another pool keep apart."""
    machine = Machine("", "", frozenset(), 16, 16)
    text = llvm.render([parallel_for(Unit(machine))], machine) + str(_SharedPool.SIZE)
    return f"hlow_pool_{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def lend_shared_pool(b: Builder, context: RunContext, threads: Value) -> dict[str, str]:
    """Fills in the context, and gives the pool's definition."""
    symbol = _shared_symbol()
    pool = _SharedPool(b, b.address_of(symbol))
    with b.if_(threads > 1):
        # A forked child has none of the workers, so it starts anew.
        process = b.resize(b.call_c("getpid", I32), I64, True)
        with b.if_(b.atomic_load(I64, pool.ready_for).ne(process), unlikely=True):  # noqa: SIM117
            with b.if_(b.atomic("xchg", pool.claimed_by, process).ne(process)):
                with b.loop(0, ThreadPool.SIZE // 8) as word:
                    b.store(b.constant(0), pool.base, word)
                b.atomic("xchg", pool.ready_for, process)
        with b.if_(b.atomic_load(I64, pool.ready_for).eq(process)):
            context.threads = b.op("smin", threads, MAX_THREADS)
            context.pool = pool.base
            context.parallel_for = b.address_of(parallel_for(b.unit))
    return {symbol: f"@{symbol} = weak global [{_SharedPool.SIZE} x i8] zeroinitializer, align 128"}
