"""The way in from Python. It checks NumPy arrays natively, as a model may pass hundreds in each call."""

from __future__ import annotations

from collections.abc import Sequence
from time import CLOCK_MONOTONIC

import numpy as np

from hlow.hlo.shapes import ArrayShape
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct
from hlow.runtime.interpreter import RunContext

UNFIT_ARGUMENT = -1
STACK_BYTES = 1 << 15  # a workspace this small need not be allocated
DENSE, ALIGNED = 0x1, 0x100  # NumPy's flags


class _LoadedProgram(Struct):
    table = Field(POINTER)
    statics = Field(POINTER)
    threads = Field(I64)
    pool = Field(POINTER)  # points to the pool's address, which changes after a fork
    addresses = Field(I64)  # the offset in the workspace of room for each argument's and result's address
    result_count = Field(I64)
    argument_count = Field(I64)
    array_type = Field(POINTER)
    array_flags = Field(I32)  # those that every argument must have
    parameters = Inline(I64, 0)  # a `_Parameter` for each argument


class _Parameter(Struct):
    dtype = Field(POINTER)
    rank = Field(I64)
    dims = Inline(I64, 0)


class _NumpyArray(Struct):
    """PyArrayObject, which is part of NumPy's stable ABI. Every object's header ends with its type."""

    type = Field(POINTER, word=object.__basicsize__ // 8 - 1)
    data = Field(POINTER)
    rank = Field(I32)
    dims = Field(POINTER)
    strides = Field(POINTER)
    owner = Field(POINTER)
    dtype = Field(POINTER)
    flags = Field(I32)


class _PythonContext(RunContext):
    thread_state = Field(POINTER)
    times = Field(POINTER)  # a `_StepTime` for each step, or null
    last_time = Field(I64)


class _StepTime(Struct):
    nanoseconds = Field(I64)
    runs = Field(I64)


def describe(shapes: Sequence[ArrayShape], **fields: int) -> np.ndarray:
    """A `_LoadedProgram` that takes arguments of these shapes."""
    words = _LoadedProgram.words(argument_count=len(shapes), array_type=id(np.ndarray), **fields)
    for shape in shapes:
        words += [*_Parameter.words(dtype=id(shape.dtype.numpy), rank=shape.rank), *shape.dims]
    return np.array(words, np.int64)


def _is_cancelled(unit: Unit) -> Function:
    """Runs Python's signal handlers. What one of them raises reaches the caller."""
    b = Builder(unit, "is_cancelled", [POINTER], I32)
    b.call_c("PyEval_RestoreThread", VOID, _PythonContext(b, b.parameters[0]).thread_state)
    status = b.call_c("PyErr_CheckSignals", I32)
    b.call_c("PyEval_SaveThread", POINTER)
    b.return_(status & 1)
    return b.function


def _nanoseconds(b: Builder) -> Value:
    time = b.local(I64, 2)
    b.call_c("clock_gettime", I32, b.constant(CLOCK_MONOTONIC, I32), time)
    return b.load(I64, time) * 10**9 + b.load(I64, time, 1)


def _record_time(unit: Unit) -> Function:
    b = Builder(unit, "record_time", [POINTER, I64])
    context, step = _PythonContext(b, b.parameters[0]), b.parameters[1]
    now, spent = _nanoseconds(b), _StepTime(b, context.times, step)
    spent.nanoseconds += now - context.last_time
    spent.runs += 1
    context.last_time = now
    return b.function


def dense_data(b: Builder, value: Value, array_type: Value) -> Value:
    """The address of a Python object's elements if it is a dense, aligned ndarray, or else null."""
    array, data = _NumpyArray(b, value), b.variable(0, POINTER)
    with b.if_(array.type.eq(array_type)):
        is_dense = (array.flags & (DENSE | ALIGNED)).eq(DENSE | ALIGNED)
        data.set(b.select(is_dense, array.data, 0))
    return data.get()


def _take_arguments(b: Builder, program: _LoadedProgram, arguments: Value, addresses: Value) -> None:
    cursor, flags = b.variable(program.parameters), program.array_flags

    def require(condition: Value) -> None:
        b.return_if(~condition, UNFIT_ARGUMENT, unlikely=True)

    with b.loop(0, program.argument_count) as n:
        array = _NumpyArray(b, b.call_c("PyTuple_GetItem", POINTER, arguments, n))
        wanted = _Parameter(b, cursor.get())
        require(array.type.eq(program.array_type))
        rank, dims = b.resize(array.rank, I64, True), array.dims
        require(array.dtype.eq(wanted.dtype) & rank.eq(wanted.rank))
        require((array.flags & flags).eq(flags))
        with b.loop(0, rank) as d:
            require(b.load(I64, dims, d).eq(b.load(I64, wanted.dims, d)))
        cursor.set(b.offset(wanted.dims, rank, I64))
        b.store(array.data, addresses, n)


def python_entry(unit: Unit, run: Function, parallel_for: Function) -> Function:
    """i32 f(program, argument tuple, result tuple, workspace or null, times or null). It needs the GIL.

    It leaves set what a signal handler or a custom call raised.
    """
    b = Builder(unit, "enter", [POINTER] * 5, I32)
    description, arguments, results, given, times = b.parameters
    program = _LoadedProgram(b, description)
    stack = b.local(I8, STACK_BYTES + 64)
    workspace = b.select(given.ne(0), given, b.offset(stack, -b.cast("ptrtoint", stack, I64) & 63))
    addresses = b.offset(workspace, program.addresses)
    _take_arguments(b, program, arguments, addresses)
    result_addresses = b.offset(addresses, program.argument_count, POINTER)
    with b.loop(0, program.result_count) as n:
        array = _NumpyArray(b, b.call_c("PyTuple_GetItem", POINTER, results, n))
        b.store(array.data, result_addresses, n)

    context = _PythonContext.local(b)
    context.thread_state = b.call_c("PyEval_SaveThread", POINTER)
    context.threads = program.threads
    context.pool = b.load(POINTER, program.pool)
    context.parallel_for = b.address_of(parallel_for)
    context.is_cancelled = b.address_of(_is_cancelled(unit))
    with b.if_(times.ne(0), unlikely=True):
        context.after_step = b.address_of(_record_time(unit))
        context.times = times
        context.last_time = _nanoseconds(b)
    status = b.call(run, program.table, addresses, result_addresses, program.statics, workspace, context.base)
    b.call_c("PyEval_RestoreThread", VOID, context.thread_state)
    b.return_(status)
    return b.function
