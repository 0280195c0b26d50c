"""The thread pool and the futures that handlers use.

hlow's own pool divides a loop whose length is known, while the caller waits. A handler's tasks come one by
one, may block, and may add more, so they have a plain queue and threads of their own.
"""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.runtime.ffi.records import Caller, Context, Future, Shared, Site, Task


def _worker(unit: Unit) -> Function:
    b = Builder(unit, "handler_worker", [POINTER], POINTER)
    queue = Shared(b, b.parameters[0])
    with b.forever():
        queue.acquire()
        queue.idle += 1
        with b.forever():
            b.leave_if(queue.first.ne(0))
            queue.wait()
        task = Task(b, queue.first)
        queue.first = task.next
        queue.idle -= 1
        queue.queued -= 1
        queue.release()
        b.call_pointer(task.function, VOID, task.data)
        b.call_c("free", VOID, task.base)
    b.return_(0)
    return b.function


def schedule(b: Builder, context: Context, function: Value, data: Value) -> None:
    """Threads start as they are needed. With no memory or no thread, the task runs here and now."""
    site, caller, devices = Site(b, context.site), Caller(b, context.caller), b.variable(1, I32)
    with b.if_(caller.base.ne(0)):
        devices.set(caller.replica_count * caller.partition_count)
    most_workers = site.threads * b.resize(devices.get(), I64, False)
    queue, task = Shared(b, site.shared), Task(b, b.call_c("malloc", POINTER, b.constant(Task.SIZE)))
    queue.acquire()
    with b.if_((queue.queued >= queue.idle) & (queue.workers < most_workers)):
        start = b.address_of(_worker(b.unit))
        refusal = b.call_c("pthread_create", I32, b.local(I64), b.constant(0, POINTER), start, queue.base)
        queue.workers += b.cast("zext", refusal.eq(0), I64)
    can_queue = queue.workers.ne(0) & task.base.ne(0)
    with b.if_(can_queue):
        task.next, task.function, task.data = 0, function, data
        with b.if_(queue.first.eq(0)):
            queue.first = task.base
        with b.else_():
            Task(b, queue.last).next = task.base
        queue.last = task.base
        queue.queued += 1
        queue.notify()
    queue.release()
    with b.if_(~can_queue, unlikely=True):
        b.call_c("free", VOID, task.base)
        b.call_pointer(function, VOID, data)


def complete(future: Future, failure: Value) -> None:
    """The waiter frees the future, which it can only do once this has let go of the lock."""
    future.acquire()
    future.failure, future.is_done = failure, 1
    future.notify()
    future.release()


def wait_and_free(future: Future) -> Value:
    """Gives its failure, or null."""
    b = future.b
    future.acquire()
    with b.forever():
        b.leave_if(future.is_done.ne(0))
        future.wait()
    failure = future.failure
    future.release()
    b.call_c("pthread_cond_destroy", I32, future.condition)
    b.call_c("pthread_mutex_destroy", I32, future.mutex)
    b.call_c("free", VOID, future.base)
    return failure
