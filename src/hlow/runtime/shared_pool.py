"""A library's thread pool. Its memory is a weak symbol, so the models in a program share its workers."""

from __future__ import annotations

import functools
import hashlib

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, Unit, Value
from hlow.kernel.render import llvm
from hlow.runtime.interpreter import Context
from hlow.runtime.pool import MAX_THREADS, POOL_BYTES, parallel_for
from hlow.target.machine import Machine

# Two words after the pool hold the process that has begun to clear it, and the one that has finished.
_CLAIMED, _READY = POOL_BYTES, POOL_BYTES + 8


@functools.cache
def _symbol() -> str:
    """Named after the pool's code, so that libraries from a hlow with another pool keep apart."""
    machine = Machine("", "", frozenset(), 16, 16)
    text = llvm.render([parallel_for(Unit(machine))], machine) + str((_CLAIMED, _READY))
    return f"hlow_pool_{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def lend(b: Builder, context: Value, threads: Value) -> dict[str, str]:
    """Fills in the context, and gives the pool's definition."""
    pool = b.address_of(_symbol())
    with b.if_(threads > 1):
        # A forked child has none of the workers, so it starts anew.
        process = b.resize(b.call_pointer(b.address_of("getpid"), I32), I64, True)
        ready = b.offset(pool, _READY)
        with b.if_(b.atomic_load(I64, ready).ne(process), unlikely=True):  # noqa: SIM117
            with b.if_(b.atomic("xchg", b.offset(pool, _CLAIMED), process).ne(process)):
                with b.loop(0, POOL_BYTES // 8) as word:
                    b.store(b.constant(0), pool, word)
                b.atomic("xchg", ready, process)
        with b.if_(b.atomic_load(I64, ready).eq(process)):
            b.store(b.op("smin", threads, MAX_THREADS), context, Context.THREADS)
            b.store(pool, b.offset(context, Context.POOL, I64))
            b.store(b.address_of(parallel_for(b.unit)), b.offset(context, Context.PARALLEL_FOR, I64))
    return {_symbol(): f"@{_symbol()} = weak global [{_READY + 8} x i8] zeroinitializer, align 128"}
