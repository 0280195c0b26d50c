"""Runs a plan from a table of 64-bit words. LLVM would take far longer over one call for each step.

The table holds no address: a header, the steps, then a recipe for each pointer that a step uses.
The workspace holds the run's record, those pointers, the arena, then each thread's scratch.
"""

from __future__ import annotations

from enum import IntEnum

from hlow.codegen.kernels import THREAD_BITS, clear_memo
from hlow.codegen.stopwatch import RunRecord, Stopwatch
from hlow.hlo.limits import MAX_CALL_DEPTH
from hlow.kernel import float_mode
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct

POINTERS_OFFSET = 64  # in the workspace


class TableHeader(Struct):
    recipes = Field(I64)  # their offset in the table
    recipe_count = Field(I64)
    arena = Field(I64)  # this and the next are offsets in the workspace
    scratch = Field(I64)
    scratch_step = Field(I64)
    steps = Inline(I64, 0)


class Opcode(IntEnum):
    # Runs `count` tasks on up to `width` threads. The pointer is the function, and its buffers follow it.
    # Unless it is 0, `target` is the recipe of an `Upcoming`.
    LAUNCH = 0
    COUNTED = 1  # the same, but the pointer before that one is the `counter` of the `Launch`
    BRANCH = 2  # goes to `target` if the byte at the pointer is zero
    JUMP = 3  # goes to `target`; `count` is the rough cycles since the last time here
    SWITCH = 4  # skips as many steps as the i32 at the pointer says, but at most `count`
    CALL = 5  # goes to `target`, and comes back
    RETURN = 6


class TableStep(Struct):
    opcode = Field(I64)
    pointer = Field(I64)  # the number of its recipe
    target = Field(I64)  # the number of a step
    count = Field(I64)
    width = Field(I64)  # the most threads that a launch pays for


class Upcoming(Struct):
    """The matrix that the next parallel launch streams. Its fields are among the pointers."""

    start = Field(POINTER)
    nbytes = Field(I64)
    width = Field(I64)


class Base(IntEnum):
    ARGUMENT = 0
    RESULT = 1
    STATIC = 2  # functions, constants and externals
    OWN = 3  # the workspace, the arena, null

    def source(self, index: int) -> int:
        """For a `Recipe`: this pointer of this list."""
        return len(Base) * index + self


class Recipe(Struct):
    source = Field(I64)  # from `Base.source`
    offset = Field(I64)


class RunContext(Struct):
    """What the host lends a run. The functions may be null."""

    threads = Field(I64)
    pool = Field(POINTER)
    parallel_for = Field(POINTER)  # as in `pool`
    team = Field(I64)  # the pool's, that this run had last and so tries first
    is_cancelled = Field(POINTER)  # i32 f(context), asked every few milliseconds of a loop
    after_step = Field(POINTER)  # void f(context, step)


def _make_pointers(b: Builder, header: TableHeader, bases: list[Value], workspace: Value) -> Value:
    own, lists = b.local(POINTER, 3), b.local(POINTER, 4)
    arena = b.offset(workspace, header.arena)
    for array, values in ((own, [workspace, arena, b.constant(0, POINTER)]), (lists, [*bases, own])):
        for index, value in enumerate(values):
            b.store(value, array, index)
    recipes, pointers = b.offset(header.base, header.recipes), b.offset(workspace, POINTERS_OFFSET)
    with b.loop(0, header.recipe_count) as n:
        recipe = Recipe(b, recipes, n)
        source = recipe.source
        start = b.load(POINTER, b.load(POINTER, lists, source & 3), source >> 2)
        b.store(b.offset(start, recipe.offset), pointers, n)
    return pointers


def _launch(
    b: Builder, step: TableStep, pointers: Value, scratch: Value, scratch_step: Value, context: RunContext
) -> None:
    opcode, count, slot = step.opcode, step.count, b.offset(pointers, step.pointer, POINTER)
    function, buffers = b.load(POINTER, slot), b.offset(slot, 1, POINTER)
    live, paid, is_done = b.variable(count), b.variable(step.width), b.variable(0, I32)
    with b.if_(opcode.eq(Opcode.COUNTED)):
        counts = b.call_pointer(b.load(POINTER, slot, -1), I64, buffers, count, scratch)
        live.set(counts >> THREAD_BITS)
        paid.set(b.op("smin", paid.get(), b.op("smin", counts & (1 << THREAD_BITS) - 1, live.get())))
    tasks, width = live.get(), b.op("smin", paid.get(), context.threads)
    with b.if_(width > 1):
        upcoming = b.select(step.target.ne(0), b.offset(pointers, step.target, POINTER), 0)
        job = function, buffers, tasks, scratch, scratch_step, upcoming
        is_done.set(b.call_pointer(context.parallel_for, I32, context.base, width, *job))
    with b.if_(is_done.get().eq(0)):
        clear_memo(b, scratch)
        with b.loop(0, tasks) as task:
            b.call_pointer(function, VOID, buffers, task, scratch)


def interpreter(unit: Unit) -> Function:
    """i32 f(table, arguments, results, statics, workspace, context): the status, zero for success."""
    b = Builder(unit, "run", [POINTER] * 6, I32)
    table, *bases, workspace, lent = b.parameters
    header, record, context = TableHeader(b, table), RunRecord(b, workspace), RunContext(b, lent)
    pointers = _make_pointers(b, header, bases, workspace)
    scratch, scratch_step = b.offset(workspace, header.scratch), header.scratch_step
    after_step = context.after_step
    stack, depth = b.local(I64, 2 * MAX_CALL_DEPTH), b.variable(0)
    position = b.variable(0)
    record.start(context.is_cancelled, lent, context.threads)
    with float_mode.standard(b), b.forever():
        here = position.get()
        step = TableStep(b, header.steps, here)
        opcode, slot = step.opcode, b.offset(pointers, step.pointer, POINTER)
        position.set(here + 1)
        with b.if_(opcode <= Opcode.COUNTED):
            _launch(b, step, pointers, scratch, scratch_step, context)
            with b.if_(after_step.ne(0), unlikely=True):
                b.call_pointer(after_step, VOID, lent, here)
        with b.else_():
            with b.if_(opcode.eq(Opcode.BRANCH)):
                position.set(b.select(b.load(I8, b.load(POINTER, slot)).eq(0), step.target, here + 1))
            with b.if_(opcode.eq(Opcode.JUMP)):
                position.set(step.target)
                stopwatch = Stopwatch(record)
                stopwatch.spend(step.count)
                stopwatch.close()
            with b.if_(opcode.eq(Opcode.SWITCH)):
                chosen = b.resize(b.load(I32, b.load(POINTER, slot)), I64, True)
                position.set(here + 1 + b.op("umin", chosen, step.count))
            with b.if_(opcode.eq(Opcode.CALL)):
                b.store(here + 1, stack, depth.get())
                depth.set(depth.get() + 1)
                position.set(step.target)
            with b.if_(opcode.eq(Opcode.RETURN)):
                b.leave_if(depth.get().eq(0))
                depth.set(depth.get() - 1)
                position.set(b.load(I64, stack, depth.get()))
        b.leave_if(record.status.ne(0))
    with b.if_(record.status.ne(0) & record.clean_up.ne(0), unlikely=True):
        b.call_pointer(record.clean_up, VOID, record.to_clean)
    b.return_(record.status)
    return b.function
