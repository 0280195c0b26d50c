"""The thread pool. A caller opens a job, works on it itself, and waits only for the workers that joined.

Each thread owns a run of tasks and takes them from the front; when it has none left it takes from the back of
the others'. So a worker that is asleep or descheduled delays nobody.
"""

from __future__ import annotations

from hlow.codegen.kernels import clear_memo
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Unit, Value

MAX_THREADS = 256

# The pool is zeroed memory. These count 8-byte words, and what threads contend for has its own cache line.
_STATE, _FUNCTION, _BUFFERS, _TASKS, _SCRATCH, _SCRATCH_STEP, _THREADS = range(7)
_IS_TAKEN, _STARTED = 16, 17
_HAS_SLEEPERS, _NUMBERED = 32, 33
_MUTEX, _CONDITION = 48, 64
_CLAIMS, _CLAIM_STEP = 80, 16
POOL_BYTES = 8 * (_CLAIMS + _CLAIM_STEP * MAX_THREADS)

# The state is a job's number, whether it is open, and how many workers are inside.
_JOB, _OPEN = 1 << 32, 1 << 31
_SPINS_BEFORE_SLEEP = 1 << 14  # about half a millisecond
_SPINS_BEFORE_YIELD = 1 << 9


def _word(b: Builder, pool: Value, index: Value | int) -> Value:
    return b.offset(pool, index, I64)


def _libc(b: Builder, name: str, *args: Value) -> Value:
    return b.call_pointer(b.address_of(name), I32, *args)


def _spin(b: Builder, count: Value) -> None:
    if b.machine.triple.startswith("x86"):
        b.call_intrinsic("llvm.x86.sse2.pause", VOID)
    with b.if_((count & _SPINS_BEFORE_YIELD - 1).eq(_SPINS_BEFORE_YIELD - 1)):
        _libc(b, "sched_yield")


def _work(unit: Unit) -> Function:
    b = Builder(unit, "work", [POINTER, I64])
    pool, thread = b.parameters
    function, buffers, base = (b.load(POINTER, pool, n) for n in (_FUNCTION, _BUFFERS, _SCRATCH))
    tasks, step, threads = (b.load(I64, pool, n) for n in (_TASKS, _SCRATCH_STEP, _THREADS))
    with b.if_(thread < threads):
        scratch = b.offset(base, thread * step, I8)
        clear_memo(b, scratch)
        with b.loop(0, threads) as distance:
            owner, is_own = b.op("urem", thread + distance, threads), distance.eq(0)
            first, stop = (b.op("udiv", tasks * n, threads) for n in (owner, owner + 1))
            claims = _word(b, pool, owner * _CLAIM_STEP + _CLAIMS)
            with b.forever():
                taken = b.atomic("add", claims, b.select(is_own, b.constant(1), 1 << 32))
                front, back = first + (taken & 0xFFFFFFFF), stop - (taken >> 32)
                b.leave_if(front >= back)
                b.call_pointer(function, VOID, buffers, b.select(is_own, front, back - 1), scratch)
    return b.function


def _worker(unit: Unit, work: Function) -> Function:
    b = Builder(unit, "worker", [POINTER], POINTER)
    (pool,) = b.parameters
    one, mutex = b.constant(1), _word(b, pool, _MUTEX)
    thread = b.atomic("add", _word(b, pool, _NUMBERED), one) + 1
    seen, spins = b.variable(0), b.variable(0)

    def has_news() -> Value:
        return (b.atomic_load(I64, pool) >> 32).ne(seen.get())

    with b.forever():
        with b.forever():
            b.leave_if(has_news())
            spins.set(spins.get() + 1)
            _spin(b, spins.get())
            with b.if_(spins.get() > _SPINS_BEFORE_SLEEP):
                _libc(b, "pthread_mutex_lock", mutex)
                b.atomic("xchg", _word(b, pool, _HAS_SLEEPERS), one)
                with b.if_(~has_news()):
                    _libc(b, "pthread_cond_wait", _word(b, pool, _CONDITION), mutex)
                _libc(b, "pthread_mutex_unlock", mutex)
        state = b.atomic("add", pool, one)
        seen.set(state >> 32)
        spins.set(0)
        with b.if_((state & _OPEN).ne(0)):
            b.call(work, pool, thread)
        b.atomic("sub", pool, one)
    return b.function


def _start_workers(b: Builder, pool: Value, worker: Function, threads: Value) -> None:
    """If the system refuses a thread, the others do its share."""
    started, null = b.load(I64, pool, _STARTED), b.constant(0, POINTER)
    with b.if_(started < threads - 1, unlikely=True):
        with b.if_(started.eq(0)):
            _libc(b, "pthread_mutex_init", _word(b, pool, _MUTEX), null)
            _libc(b, "pthread_cond_init", _word(b, pool, _CONDITION), null)
        with b.loop(started, threads - 1):
            _libc(b, "pthread_create", b.local(I64), null, b.address_of(worker), pool)
        b.store(threads - 1, pool, _STARTED)


def parallel_for(unit: Unit) -> Function:
    """f(pool, threads, function, buffers, tasks, scratch, its step), which is false if the pool was busy."""
    work = _work(unit)
    b = Builder(unit, "parallel_for", [POINTER, I64, POINTER, POINTER, I64, POINTER, I64], I32)
    pool, threads, *job = b.parameters
    zero, mutex = b.constant(0), _word(b, pool, _MUTEX)
    with b.if_(b.atomic("xchg", _word(b, pool, _IS_TAKEN), b.constant(1)).ne(0)):
        b.return_(0)
    _start_workers(b, pool, _worker(unit, work), threads)
    threads = b.op("smin", threads, job[2])
    with b.loop(0, threads) as thread:
        b.store(zero, pool, thread * _CLAIM_STEP + _CLAIMS)
    for index, value in enumerate([*job, threads], _FUNCTION):
        b.store(value, pool, index)
    b.atomic("add", pool, b.constant(_JOB + _OPEN))
    with b.if_(b.atomic_load(I64, _word(b, pool, _HAS_SLEEPERS)).ne(0)):
        _libc(b, "pthread_mutex_lock", mutex)
        b.atomic("xchg", _word(b, pool, _HAS_SLEEPERS), zero)
        _libc(b, "pthread_mutex_unlock", mutex)
        _libc(b, "pthread_cond_broadcast", _word(b, pool, _CONDITION))
    b.call(work, pool, 0)
    state, spins = b.variable(b.atomic("sub", pool, b.constant(_OPEN))), b.variable(0)
    with b.forever():
        b.leave_if((state.get() & _OPEN - 1).eq(0))
        spins.set(spins.get() + 1)
        _spin(b, spins.get())
        state.set(b.atomic_load(I64, pool))
    b.atomic("xchg", _word(b, pool, _IS_TAKEN), zero)
    b.return_(1)
    return b.function
