"""The thread pool. A caller posts a job, works on it itself, and waits only for tasks that others have begun.

A job's tasks are cut into one run for each thread of its width, and the caller has rank 0. A thread takes
from the front of its own run, and then from the back of the others', nearest first. So nobody waits for a
worker that is asleep, descheduled or busy elsewhere. Ranks form a tree, and whoever first takes from a run,
its owner or a thief, rings the workers below it.

Each caller at once has a team, whose ranks start at a different worker. A worker serves the team in which its
rank is lowest, and others while that one has nothing for it.

Nobody joins or leaves a job, so a worker may still be looking at one that has ended. That is safe because a
claim carries its job's number, and fails once the run is empty or another job's. A worker touches the
caller's memory only between a claim and its report of that work, which the caller waits for. All atomics are
sequentially consistent, which orders the tasks' plain loads and stores on any processor.
"""

from __future__ import annotations

from hlow.codegen.kernels import clear_memo
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct
from hlow.runtime.interpreter import RunContext, Upcoming
from hlow.runtime.mailboxes import TEAMS, Mailbox, rings_of
from hlow.target.machine import LINE_BYTES, MOST_CORES

MAX_THREADS = MOST_CORES

_CALLER = MAX_THREADS - 1  # as the number of a worker; nobody rings that mailbox
_FAN_OUT = 4  # Each ring waits for a cache line, and each level of the tree for about four.
# A claim waits for all of a thread's stores, so many short tasks are claimed in batches.
_BATCHES_IN_A_RUN = 64
_END_BITS = _BATCHES_IN_A_RUN.bit_length()
_END_MASK = (1 << _END_BITS) - 1
# Where each team's ranks start, in eighths of the workers, a hexadecimal digit for each from the right. Two
# teams have halves, and four have quarters.
_HOMES = 0x73516240
_SPINS_BEFORE_SLEEP = 1 << 16  # a millisecond or two, which outlasts the Python between a model's steps
_SPINS_BEFORE_YIELD = 1 << 9
_LINES_A_SPIN = 8  # about as long as a pause takes
_MOST_FETCHED_BYTES = 1 << 18  # It must stay in the second cache.


class _Run(Struct):
    """It has a pair of cache lines, which processors fetch together."""

    # A job's number, then the front and the back of the batches that are left. An older number means all.
    left = Inline(I64)
    begun = Field(I64)  # the last job in which the thread of this rank ran a task
    padding = Inline(I64, 14)


class _Team(Struct):
    # The job, in one cache line.
    number = Inline(I64)  # zero between jobs, when the rest may be written
    tasks = Field(I64)
    width = Field(I32)
    workers = Field(I32)  # that the caller may use
    function = Field(POINTER)
    buffers = Field(POINTER)
    scratch = Field(POINTER)
    scratch_step = Field(I64)
    upcoming = Field(POINTER)  # or null
    # The caller's.
    is_taken = Inline(I64, word=16)
    jobs = Field(I64)
    awaited = Field(I64)  # all tasks so far that callers have not run themselves
    worker = Field(POINTER)  # what a new thread runs
    reported = Inline(I64, word=32)  # all tasks so far that workers have finished
    runs = Inline(I64, MAX_THREADS * _Run.SIZE // 8, word=48)

    def peek(self, field: Field) -> Value:
        """A caller may be writing it."""
        return self.b.resize(self.b.atomic_load(field.type, self.address(field)), I64, True)

    def is_finished(self) -> Value:
        return self.b.atomic_load(I64, self.reported).eq(self.awaited)


class ThreadPool(Struct):
    """It starts as zeros."""

    teams = Inline(I64, TEAMS * _Team.SIZE // 8)
    mailboxes = Inline(I64, MAX_THREADS * Mailbox.SIZE // 8)


class _Waiting(Struct):
    """A thread that waits fetches its part of the next launch's weights, or memory would stand idle."""

    spins = Field(I64)
    next = Field(POINTER)
    nbytes = Field(I64)

    def prepare(self, team: _Team, rank: Value) -> None:
        b = self.b
        self.nbytes = 0
        with b.if_(team.upcoming.ne(0)):
            matrix = Upcoming(b, team.upcoming)
            width = b.op("smin", matrix.width, team.peek(_Team.workers) + 1)
            share = b.op("udiv", matrix.nbytes, width)
            self.next = b.offset(matrix.start, share * rank)
            self.nbytes = b.select(rank < width, b.op("smin", share, _MOST_FETCHED_BYTES), 0)


def _spin(unit: Unit) -> Function:
    b = Builder(unit, "spin", [POINTER])
    waiting = _Waiting(b, b.parameters[0])
    with b.if_(waiting.nbytes > 0):
        start = waiting.next
        for line in range(_LINES_A_SPIN):
            b.prefetch(b.offset(start, line * LINE_BYTES), cache_level=2)
        waiting.next = b.offset(start, _LINES_A_SPIN * LINE_BYTES)
        waiting.nbytes -= _LINES_A_SPIN * LINE_BYTES
    with b.else_():
        waiting.spins = count = waiting.spins + 1
        if b.machine.triple.startswith("x86"):
            b.call_intrinsic("llvm.x86.sse2.pause", VOID)
        with b.if_((count & _SPINS_BEFORE_YIELD - 1).eq(0)):
            b.call_c("sched_yield", I32)
    return b.function


def _fetch_to_write(b: Builder, pointer: Value) -> None:
    """Lets the wait for this cache line overlap with that for another."""
    is_write, locality, is_data = (b.constant(n, I32) for n in (1, 3, 1))
    b.call_intrinsic("llvm.prefetch.p0", VOID, pointer, is_write, locality, is_data)


def _home(b: Builder, team: Value, workers: Value) -> Value:
    """The worker that has rank 1."""
    return workers * (b.op("lshr", b.constant(_HOMES), team * 4) & 7) >> 3


def _rank(b: Builder, worker: Value, team: Value, workers: Value) -> Value:
    after_home = worker - _home(b, team, workers)
    rank = 1 + b.select(after_home < 0, after_home + workers, after_home)
    return b.select(worker < workers, rank, MAX_THREADS)


def _ring_below(unit: Unit) -> Function:
    """f(pool, team, rank), while the team's job cannot end."""
    b = Builder(unit, "ring_below", [POINTER, I64, I64])
    pool, (_, which, rank) = ThreadPool(b, b.parameters[0]), b.parameters
    team = _Team(b, pool.teams, which)
    workers, first = team.peek(_Team.workers), rank * _FAN_OUT
    with b.loop(first, b.op("smin", first + _FAN_OUT, team.peek(_Team.width) - 1)) as after_home:
        worker = _home(b, which, workers) + after_home
        mailbox = Mailbox(b, pool.mailboxes, b.select(worker < workers, worker, worker - workers))
        mailbox.ring(which, pool.base, team.address(_Team.worker))
    return b.function


class _Work:
    """Builds f(pool, team, worker, the rings that it has seen, waiting), where a caller is `_CALLER`.

    It gives 0 once it has found every run empty, and 1 if a worker stops for new mail.
    """

    def __init__(self, unit: Unit, ring_below: Function) -> None:
        self.b = b = Builder(unit, "work", [POINTER, I64, I64, I64, POINTER], I32)
        base, self.which, worker, self.seen, waiting = b.parameters
        self.pool, self.waiting, self.ring_below = ThreadPool(b, base), _Waiting(b, waiting), ring_below
        self.team = team = _Team(b, self.pool.teams, self.which)
        self.mailbox, self.is_worker = Mailbox(b, self.pool.mailboxes, worker), worker.ne(_CALLER)

        # These are one job's if the number is the same before and after, as in a seqlock.
        self.number = b.atomic_load(I64, team.number)
        self.tasks, self.width, workers = map(team.peek, (_Team.tasks, _Team.width, _Team.workers))
        is_torn = self.number.eq(0) | b.atomic_load(I64, team.number).ne(self.number)
        self.rank = b.select(self.is_worker, _rank(b, worker, self.which, workers), 0)
        b.return_if(is_torn | (self.rank >= self.width), 0)

        self.batch = b.op("udiv", self.tasks - 1, self.width * _BATCHES_IN_A_RUN) + 1
        self.batches = b.op("udiv", self.tasks + self.batch - 1, self.batch)
        # Flipping ever higher bits of the rank visits its pair, then its four, and so on.
        with b.loop(0, 2 * self.width) as distance:
            owner = self.rank ^ distance
            # Looking first keeps the line shared, so threads that come too late contend for nothing.
            with b.if_(owner < self.width), b.if_(self._has_batches(self._look_at(owner))):
                self._report(self._empty(owner))
        b.return_(0)

    def _has_mail(self) -> Value:
        return self.mailbox.rings().ne(self.seen)

    def _look_at(self, owner: Value) -> Value:
        return self.b.atomic_load(I64, _Run(self.b, self.team.runs, owner).left)

    def _has_batches(self, left: Value) -> Value:
        job, front, back = left >> 2 * _END_BITS, left >> _END_BITS & _END_MASK, left & _END_MASK
        return (job < self.number) | job.eq(self.number) & front.ne(back)

    def _empty(self, owner: Value) -> Value:
        """Takes batches from a run until it has none, or mail comes. Gives the number of tasks run."""
        b, is_own = self.b, owner.eq(self.rank)
        first, stop = (b.op("udiv", self.batches * n, self.width) for n in (owner, owner + 1))
        whole = (self.number << 2 * _END_BITS) + stop - first
        left, done = b.variable(self._look_at(owner)), b.variable(0)
        with b.forever():
            before = left.get()
            b.leave_if(~self._has_batches(before))
            is_untouched = before >> 2 * _END_BITS < self.number
            ends = b.select(is_untouched, whole, before)
            after = ends + b.select(is_own, b.constant(1 << _END_BITS), -1)
            found = b.effect("compare_exchange", I64, _Run(b, self.team.runs, owner).left, before, after)
            left.set(b.select(found.eq(before), after, found))
            with b.if_(found.eq(before)):
                with b.if_(done.get().eq(0)):
                    self._begin(owner, is_untouched)
                taken = b.select(is_own, ends >> _END_BITS, after) & _END_MASK
                done.set(done.get() + self._run_batch(first + taken))
            b.leave_if(self._has_mail())
        return done.get()

    def _scratch(self) -> Value:
        return self.b.offset(self.team.scratch, self.rank * self.team.scratch_step)

    def _begin(self, owner: Value, is_untouched: Value) -> None:
        """After a thread's first claim on a run."""
        b, own = self.b, _Run(self.b, self.team.runs, self.rank)
        with b.if_(is_untouched & owner.ne(0)):
            b.call(self.ring_below, self.pool.base, self.which, owner)
        with b.if_(own.begun.ne(self.number)):
            own.begun = self.number
            clear_memo(b, self._scratch())
            self.waiting.prepare(self.team, self.rank)

    def _run_batch(self, batch: Value) -> Value:
        b, start = self.b, batch * self.batch
        function, buffers, scratch = self.team.function, self.team.buffers, self._scratch()
        stop = b.op("smin", start + self.batch, self.tasks)
        with b.loop(start, stop) as task:
            b.call_pointer(function, VOID, buffers, task, scratch)
        return stop - start

    def _report(self, tasks: Value) -> None:
        """At once, so that the caller does not wait while a worker looks through empty runs."""
        b, team = self.b, self.team
        with b.if_(self.is_worker):
            with b.if_(tasks > 0):
                b.atomic("add", team.reported, tasks)
            b.return_if(self._has_mail(), 1)
        with b.else_():
            team.awaited -= tasks
            _fetch_to_write(b, team.number)
            b.return_if(team.is_finished(), 0)


def _worker(unit: Unit, work: Function, spin: Function) -> Function:
    b = Builder(unit, "worker", [POINTER], POINTER)
    mailbox, waiting = Mailbox(b, b.parameters[0]), _Waiting.local(b)
    pool = ThreadPool(b, mailbox.pool)
    place, first = (b.cast("ptrtoint", x, I64) for x in (mailbox.base, pool.mailboxes))
    worker = b.op("udiv", place - first, Mailbox.SIZE)
    seen, unanswered, last_run = b.variable(0), b.variable(0), b.variable(waiting.base)
    mailbox.open()
    with b.forever():
        rings = mailbox.rings()
        unanswered.set(unanswered.get() | rings ^ seen.get())
        seen.set(rings)
        with b.if_(unanswered.get().eq(0)):
            b.call(spin, waiting.base)
            with b.if_(waiting.spins > _SPINS_BEFORE_SLEEP):
                mailbox.sleep(rings)
        with b.else_():
            _fetch_to_write(b, last_run.get())
            nearest = b.variable(TEAMS * (MAX_THREADS + 1))  # a rank, and below it a team
            with b.loop(0, TEAMS) as which, b.if_((unanswered.get() & rings_of(b, which)).ne(0)):
                rank = _rank(b, worker, which, _Team(b, pool.teams, which).peek(_Team.workers))
                nearest.set(b.op("smin", nearest.get(), rank * TEAMS + which))
            chosen, rank = nearest.get() & TEAMS - 1, b.op("udiv", nearest.get(), TEAMS)
            last_run.set(_Run(b, _Team(b, pool.teams, chosen).runs, rank).left)
            with b.if_(b.call(work, pool.base, chosen, worker, rings, waiting.base).eq(0)):
                unanswered.set(unanswered.get() & ~rings_of(b, chosen))
            waiting.spins = 0
    return b.function


def parallel_for(unit: Unit) -> Function:
    """f(context, width, function, buffers, tasks, scratch, its step, upcoming): false if no team was free.

    The width is at least 2, and at most both the tasks and the context's threads.
    """
    ring_below, spin = _ring_below(unit), _spin(unit)
    work = _Work(unit, ring_below).b.function
    b = Builder(unit, "parallel_for", [POINTER, I64, POINTER, POINTER, I64, POINTER, I64, POINTER], I32)
    lent, width, function, buffers, tasks, scratch, scratch_step, upcoming = b.parameters
    context, zero = RunContext(b, lent), b.constant(0)
    pool, tried = ThreadPool(b, context.pool), b.variable(0)
    with b.forever():
        b.leave_if(b.atomic("xchg", _Team(b, pool.teams, context.team).is_taken, b.constant(1)).eq(0))
        context.team = context.team + 1 & TEAMS - 1
        tried.set(tried.get() + 1)
        b.return_if(tried.get().eq(TEAMS), 0)
    which = context.team
    team, waiting = _Team(b, pool.teams, which), _Waiting.local(b)

    _fetch_to_write(b, team.runs)
    team.tasks, team.function, team.buffers, team.upcoming = tasks, function, buffers, upcoming
    team.width, team.workers = (b.resize(x, I32, True) for x in (width, context.threads - 1))
    team.scratch, team.scratch_step = scratch, scratch_step
    team.worker = b.address_of(_worker(unit, work, spin))
    team.awaited += tasks
    team.jobs = number = team.jobs + 1
    b.atomic("xchg", team.number, number)

    b.call(ring_below, pool.base, which, 0)
    b.call(work, pool.base, which, _CALLER, 0, waiting.base)
    # Closing the job now wins its cache line back while the workers finish. On Arm the next job's plain
    # stores could pass this exchange, but not the atomic load that follows it.
    b.atomic("xchg", team.number, zero)
    with b.forever():
        b.leave_if(team.is_finished())
        b.call(spin, waiting.base)
    b.atomic("xchg", team.is_taken, zero)
    b.return_(1)
    return b.function
