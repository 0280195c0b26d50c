"""The pool of a C library. Its memory is a weak symbol, so the models in a program share its workers."""

from __future__ import annotations

import functools
import hashlib

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, Unit, Value
from hlow.kernel.render import llvm
from hlow.kernel.structs import Inline
from hlow.runtime.interpreter import RunContext
from hlow.runtime.pool import MAX_THREADS, ThreadPool, parallel_for
from hlow.target.machine import Machine


class _SharedPool(ThreadPool):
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
        with b.if_(b.atomic_load(I64, pool.ready_for).ne(process), unlikely=True):
            before = b.atomic("xchg", pool.claimed_by, process)
            with b.if_(before.ne(process)):
                with b.loop(0, b.select(before.eq(0), b.constant(0), ThreadPool.SIZE // 8)) as word:
                    b.store(b.constant(0), pool.base, word)
                b.atomic("xchg", pool.ready_for, process)
        with b.if_(b.atomic_load(I64, pool.ready_for).eq(process)):
            context.threads = b.op("smin", threads, MAX_THREADS)
            context.pool = pool.base
            context.parallel_for = b.address_of(parallel_for(b.unit))
    return {symbol: f"@{symbol} = weak global [{_SharedPool.SIZE} x i8] zeroinitializer, align 128"}
