"""Runs a plan from a table of 64-bit words. LLVM would take far longer over one call for each step.

The table holds no address: a header, the steps, then a recipe for each pointer that a step uses.
The workspace holds the run's record, those pointers, the arena, then each thread's scratch.
"""

from __future__ import annotations

from enum import IntEnum

from hlow.codegen.kernels import clear_memo
from hlow.codegen.stopwatch import Stopwatch, start_record
from hlow.hlo.limits import MAX_CALL_DEPTH
from hlow.kernel import float_mode
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Unit, Value


class Header(IntEnum):
    RECIPES = 0  # the word at which they start
    POINTER_COUNT = 1
    ARENA = 2  # this and the next are offsets in the workspace
    SCRATCH = 3
    SCRATCH_STEP = 4


class Step(IntEnum):
    """A step is four words: one of these, a pointer's number, and two more that depend on the kind."""

    SERIAL = 0  # tasks; the pointer is the function, and its buffers follow it
    PARALLEL = 1  # the same
    BRANCH = 2  # the step to go to if the byte at the pointer is zero
    JUMP = 3  # the step to go to, and rough cycles since the last time here
    SWITCH = 4  # the last branch's number; skips as many steps as the i32 at the pointer says
    CALL = 5  # the step to go to
    RETURN = 6


class Base(IntEnum):
    """A recipe is two words: 4 * index + one of these, and an offset from the pointer at that index."""

    ARGUMENT = 0
    RESULT = 1
    STATIC = 2  # functions, constants and externals
    OWN = 3  # the workspace, the arena, null


class Context(IntEnum):
    """What the host lends a run. The functions may be null."""

    THREADS = 0
    POOL = 1
    PARALLEL_FOR = 2  # as in `pool`
    IS_CANCELLED = 3  # i32 f(context), asked every few milliseconds of a loop
    AFTER_STEP = 4  # void f(context, step)


STEP_WORDS = 4
POINTERS_OFFSET = 64


def _make_pointers(b: Builder, table: Value, bases: list[Value], workspace: Value) -> Value:
    own, lists = b.local(POINTER, 3), b.local(POINTER, 4)
    arena = b.offset(workspace, b.load(I64, table, Header.ARENA))
    for array, values in ((own, [workspace, arena, b.constant(0, POINTER)]), (lists, [*bases, own])):
        for index, value in enumerate(values):
            b.store(value, array, index)
    recipes = b.offset(table, b.load(I64, table, Header.RECIPES), I64)
    pointers = b.offset(workspace, POINTERS_OFFSET)
    with b.loop(0, b.load(I64, table, Header.POINTER_COUNT)) as n:
        source, offset = b.load(I64, recipes, 2 * n), b.load(I64, recipes, 2 * n + 1)
        b.store(
            b.offset(b.load(POINTER, b.load(POINTER, lists, source & 3), source >> 2), offset), pointers, n
        )
    return pointers


def _lent(b: Builder, context: Value, word: Context) -> Value:
    """A word has 64 bits even where a pointer has 32."""
    return b.load(POINTER, b.offset(context, word, I64))


def _launch(
    b: Builder, kind: Value, slot: Value, tasks: Value, scratch: Value, step: Value, context: Value
) -> None:
    function, buffers, is_done = b.load(POINTER, slot), b.offset(slot, 1, POINTER), b.variable(0, I32)
    threads = b.load(I64, context, Context.THREADS)
    with b.if_(kind.eq(Step.PARALLEL) & (threads > 1)):
        parallel_for, pool = (_lent(b, context, n) for n in (Context.PARALLEL_FOR, Context.POOL))
        is_done.set(b.call_pointer(parallel_for, I32, pool, threads, function, buffers, tasks, scratch, step))
    with b.if_(is_done.get().eq(0)):
        clear_memo(b, scratch)
        with b.loop(0, tasks) as task:
            b.call_pointer(function, VOID, buffers, task, scratch)


def interpreter(unit: Unit) -> Function:
    """i32 f(table, arguments, results, statics, workspace, context): the status, zero for success."""
    b = Builder(unit, "run", [POINTER] * 6, I32)
    table, *bases, workspace, context = b.parameters
    pointers = _make_pointers(b, table, bases, workspace)
    scratch = b.offset(workspace, b.load(I64, table, Header.SCRATCH))
    scratch_step = b.load(I64, table, Header.SCRATCH_STEP)
    is_cancelled, after_step = (_lent(b, context, n) for n in (Context.IS_CANCELLED, Context.AFTER_STEP))
    stack, depth = b.local(I64, 2 * MAX_CALL_DEPTH), b.variable(0)
    position = b.variable(0)
    start_record(b, workspace, is_cancelled, context)
    with float_mode.standard(b), b.forever():
        here = position.get()
        step = b.offset(table, here * STEP_WORDS + len(Header), I64)
        kind, pointer, first, second = (b.load(I64, step, n) for n in range(STEP_WORDS))
        slot = b.offset(pointers, pointer, POINTER)
        position.set(here + 1)
        with b.if_(kind <= Step.PARALLEL):
            _launch(b, kind, slot, first, scratch, scratch_step, context)
            with b.if_(after_step.ne(0), unlikely=True):
                b.call_pointer(after_step, VOID, context, here)
        with b.else_():
            with b.if_(kind.eq(Step.BRANCH)):
                position.set(b.select(b.load(I8, b.load(POINTER, slot)).eq(0), first, here + 1))
            with b.if_(kind.eq(Step.JUMP)):
                position.set(first)
                stopwatch = Stopwatch(b, workspace)
                stopwatch.spend(second)
                stopwatch.close()
            with b.if_(kind.eq(Step.SWITCH)):
                chosen = b.resize(b.load(I32, b.load(POINTER, slot)), I64, True)
                position.set(here + 1 + b.op("umin", chosen, first))
            with b.if_(kind.eq(Step.CALL)):
                b.store(here + 1, stack, depth.get())
                depth.set(depth.get() + 1)
                position.set(first)
            with b.if_(kind.eq(Step.RETURN)):
                b.leave_if(depth.get().eq(0))
                depth.set(depth.get() - 1)
                position.set(b.load(I64, stack, depth.get()))
        b.leave_if(b.load(I32, workspace).ne(0))
    b.return_(b.load(I32, workspace))
    return b.function
