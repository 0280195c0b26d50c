"""The way in from Python. It checks NumPy arrays natively, as a model may pass hundreds in each call."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from time import CLOCK_MONOTONIC

import numpy as np

from hlow.hlo.shapes import ArrayShape
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Type, Unit, Value
from hlow.runtime.interpreter import Context

UNFIT_ARGUMENT = -1
STACK_BYTES = 1 << 15  # a workspace this small need not be allocated


class Program(IntEnum):
    """The words that describe a loaded program. Each argument's dtype, rank and dimensions follow them."""

    TABLE = 0
    STATICS = 1
    THREADS = 2
    POOL = 3  # points to the pool's address, which changes after a fork
    ADDRESSES = 4  # the offset in the workspace of room for each argument's and result's address
    RESULT_COUNT = 5
    ARGUMENT_COUNT = 6
    ARRAY_TYPE = 7
    ARRAY_FLAGS = 8  # those that every argument must have


# Byte offsets in NumPy's PyArrayObject, which is part of its stable ABI.
_DATA, _RANK, _DIMS, _DTYPE, _FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
_TYPE = object.__basicsize__ - 8
DENSE, ALIGNED = 0x1, 0x100

_THREAD_STATE, _TIMES, _LAST_TIME = range(len(Context), len(Context) + 3)


def _signature(shapes: Sequence[ArrayShape]) -> list[int]:
    return [word for shape in shapes for word in (id(shape.dtype.numpy), shape.rank, *shape.dims)]


def describe(words: dict[Program, int], shapes: Sequence[ArrayShape]) -> np.ndarray:
    words = {**words, Program.ARGUMENT_COUNT: len(shapes), Program.ARRAY_TYPE: id(np.ndarray)}
    return np.array([*(words[name] for name in Program), *_signature(shapes)], np.int64)


def _is_cancelled(unit: Unit) -> Function:
    """Runs Python's signal handlers. What one of them raises reaches the caller."""
    b = Builder(unit, "is_cancelled", [POINTER], I32)
    b.call_pointer(
        b.address_of("PyEval_RestoreThread"), VOID, b.load(POINTER, b.parameters[0], _THREAD_STATE)
    )
    status = b.call_pointer(b.address_of("PyErr_CheckSignals"), I32)
    b.call_pointer(b.address_of("PyEval_SaveThread"), POINTER)
    b.return_(status & 1)
    return b.function


def _nanoseconds(b: Builder) -> Value:
    time = b.local(I64, 2)
    b.call_pointer(b.address_of("clock_gettime"), I32, b.constant(CLOCK_MONOTONIC, I32), time)
    return b.load(I64, time) * 10**9 + b.load(I64, time, 1)


def _record_time(unit: Unit) -> Function:
    """Adds to the step's two words: nanoseconds and runs."""
    b = Builder(unit, "record_time", [POINTER, I64])
    context, step = b.parameters
    now, record = _nanoseconds(b), b.offset(b.load(POINTER, context, _TIMES), 2 * step, I64)
    b.store(b.load(I64, record) + now - b.load(I64, context, _LAST_TIME), record)
    b.store(b.load(I64, record, 1) + 1, record, 1)
    b.store(now, context, _LAST_TIME)
    return b.function


def _field(b: Builder, type: Type, array: Value, offset: int) -> Value:
    return b.load(type, b.offset(array, offset))


def dense_data(b: Builder, value: Value, array_type: Value) -> Value:
    """The address of a Python object's elements if it is a dense, aligned ndarray, or else zero."""
    data = b.variable(0)
    with b.if_(_field(b, I64, value, _TYPE).eq(array_type)):
        is_dense = (_field(b, I32, value, _FLAGS) & (DENSE | ALIGNED)).eq(DENSE | ALIGNED)
        data.set(b.select(is_dense, _field(b, I64, value, _DATA), 0))
    return data.get()


def _take_arguments(b: Builder, program: Value, arguments: Value, addresses: Value) -> None:
    cursor = b.variable(b.offset(program, len(Program), I64))
    flags = b.cast("trunc", b.load(I64, program, Program.ARRAY_FLAGS), I32)

    def require(condition: Value) -> None:
        with b.if_(~condition, unlikely=True):
            b.return_(UNFIT_ARGUMENT)

    with b.loop(0, b.load(I64, program, Program.ARGUMENT_COUNT)) as n:
        array, wanted = b.call_pointer(b.address_of("PyTuple_GetItem"), POINTER, arguments, n), cursor.get()
        require(_field(b, I64, array, _TYPE).eq(b.load(I64, program, Program.ARRAY_TYPE)))
        rank, dims = b.resize(_field(b, I32, array, _RANK), I64, True), _field(b, POINTER, array, _DIMS)
        require(_field(b, I64, array, _DTYPE).eq(b.load(I64, wanted)) & rank.eq(b.load(I64, wanted, 1)))
        require((_field(b, I32, array, _FLAGS) & flags).eq(flags))
        with b.loop(0, rank) as d:
            require(b.load(I64, dims, d).eq(b.load(I64, wanted, d + 2)))
        cursor.set(b.offset(wanted, rank + 2, I64))
        b.store(_field(b, POINTER, array, _DATA), addresses, n)


def python_entry(unit: Unit, run: Function, parallel_for: Function) -> Function:
    """i32 f(program, argument tuple, result tuple, workspace or null, times or null). It needs the GIL.

    It leaves set what a signal handler or a custom call raised.
    """
    b = Builder(unit, "enter", [POINTER] * 5, I32)
    program, arguments, results, given, times = b.parameters
    stack = b.local(I8, STACK_BYTES + 64)
    workspace = b.select(given.ne(0), given, b.offset(stack, -b.cast("ptrtoint", stack, I64) & 63))
    addresses = b.offset(workspace, b.load(I64, program, Program.ADDRESSES))
    _take_arguments(b, program, arguments, addresses)
    result_addresses = b.offset(addresses, b.load(I64, program, Program.ARGUMENT_COUNT), POINTER)
    with b.loop(0, b.load(I64, program, Program.RESULT_COUNT)) as n:
        array = b.call_pointer(b.address_of("PyTuple_GetItem"), POINTER, results, n)
        b.store(_field(b, POINTER, array, _DATA), result_addresses, n)

    context, state = b.local(I64, _LAST_TIME + 1), b.call_pointer(b.address_of("PyEval_SaveThread"), POINTER)
    words = {
        Context.THREADS: b.load(I64, program, Program.THREADS),
        Context.POOL: b.load(POINTER, b.load(POINTER, program, Program.POOL)),
        Context.PARALLEL_FOR: b.address_of(parallel_for),
        Context.IS_CANCELLED: b.address_of(_is_cancelled(unit)),
        Context.AFTER_STEP: b.select(times.ne(0), b.address_of(_record_time(unit)), times),
        _THREAD_STATE: state,
        _TIMES: times,
    }
    for index, value in words.items():
        b.store(value, context, index)
    with b.if_(times.ne(0), unlikely=True):
        b.store(_nanoseconds(b), context, _LAST_TIME)
    table, statics = (b.load(POINTER, program, n) for n in (Program.TABLE, Program.STATICS))
    status = b.call(run, table, addresses, result_addresses, statics, workspace, context)
    b.call_pointer(b.address_of("PyEval_RestoreThread"), VOID, state)
    b.return_(status)
    return b.function
