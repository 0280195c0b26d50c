"""The way in from Python. It checks NumPy arrays natively, as a model may pass hundreds in each call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Sequence

import numpy as np

from hlow.hlo.shapes import ArrayShape
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct
from hlow.runtime import step_log
from hlow.runtime.interpreter import RunContext
from hlow.runtime.stopping import FLAG

UNFIT_ARGUMENT = -1
STACK_BYTES = 1 << 15  # a workspace this small need not be allocated
DENSE, ALIGNED = 0x1, 0x100  # NumPy's flags

_METH_FASTCALL = 0x80
_PYBUF_ND = 0x8  # asks for a buffer without strides, which must then be dense and row-major
_WIDEST_ALIGNMENT = 8  # that an element needs


class _LoadedProgram(Struct):
    table = Field(POINTER)
    statics = Field(POINTER)
    threads = Field(I64)
    pool = Field(POINTER)  # points to the pool's address, which changes after a fork
    addresses = Field(I64)  # the offset in the workspace of the room that `call_bytes` counts
    result_count = Field(I64)
    argument_count = Field(I64)
    array_type = Field(POINTER)
    flag_key = Field(I64)  # of `stopping`
    array_flags = Field(I32)  # those that every argument must have
    parameters = Inline(I64, 0)  # a `_Parameter` for each argument


class _Parameter(Struct):
    dtype = Field(POINTER)
    nbytes = Field(I64)  # negative if the caller answers for the shape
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


class _PythonBuffer(Struct):
    """Py_buffer, which is part of Python's stable ABI, as is the next."""

    data = Field(POINTER)
    owner = Field(POINTER)
    nbytes = Field(I64)
    rest = Inline(I64, 7)


class _MethodDefinition(Struct):
    name = Field(POINTER)
    function = Field(POINTER)
    flags = Field(I32)
    doc = Field(POINTER)


class _Exports(Struct):
    """The buffers that a call has borrowed from its arguments."""

    exporter = Field(POINTER)  # the type of those arguments
    count = Field(I64)
    buffers = Field(POINTER)


class _PythonContext(RunContext):
    thread_state = Field(POINTER)
    flag_key = Field(I64)
    log = Field(POINTER)  # that of a `StepLog`, or null


def call_bytes(argument_count: int, result_count: int) -> int:
    """Room in the workspace for each argument's and result's address, and for each argument's buffer."""
    return 8 * (argument_count + result_count) + _PythonBuffer.SIZE * argument_count


def binder(address: int) -> Callable[[np.ndarray], Callable[..., int]]:
    """Makes built-in functions of the code of `python_entry`, each for a program that `describe` gave.

    A call through ctypes would take longer than a small program.
    """
    name = ctypes.create_string_buffer(b"run_compiled")
    method = _MethodDefinition.ctype()(name=ctypes.addressof(name), function=address, flags=_METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, method)))  # A function reads them even as it is freed.
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    return lambda program: new(ctypes.addressof(method), program, None)


def describe(shapes: Sequence[ArrayShape], unchecked: Collection[int], **fields: int) -> np.ndarray:
    """A `_LoadedProgram` that takes arguments of these shapes, or of any at the `unchecked` places."""
    fields["flag_key"] = FLAG.key
    words = _LoadedProgram.words(argument_count=len(shapes), array_type=id(np.ndarray), **fields)
    for n, shape in enumerate(shapes):
        nbytes, dims = (-1, ()) if n in unchecked else (shape.nbytes, shape.dims)
        words += [*_Parameter.words(dtype=id(shape.dtype.numpy), nbytes=nbytes, rank=len(dims)), *dims]
    return np.array(words, np.int64)


def _is_cancelled(unit: Unit) -> Function:
    """Reads the thread's `StopFlag`, or else runs Python's signal handlers, whose errors reach the caller."""
    b = Builder(unit, "is_cancelled", [POINTER], I32)
    context = _PythonContext(b, b.parameters[0])
    flag = b.call_c("pthread_getspecific", POINTER, context.flag_key)
    with b.if_(flag.ne(0)):
        b.return_(b.resize(b.atomic_load(I64, flag), I32, False))
    b.call_c("PyEval_RestoreThread", VOID, context.thread_state)
    status = b.call_c("PyErr_CheckSignals", I32)
    b.call_c("PyEval_SaveThread", POINTER)
    b.return_(status & 1)
    return b.function


def _record_time(unit: Unit) -> Function:
    b = Builder(unit, "record_time", [POINTER, I64])
    step_log.emit_after_step(b, _PythonContext(b, b.parameters[0]).log, b.parameters[1])
    return b.function


def array_data(b: Builder, value: Value, array_type: Value) -> Value:
    """The address of a Python object's elements if it is an ndarray, or else null."""
    array, data = _NumpyArray(b, value), b.variable(0, POINTER)
    with b.if_(array.type.eq(array_type)):
        data.set(array.data)
    return data.get()


def _take_arguments(unit: Unit) -> Function:
    """i32 f(program, argument tuple, addresses, exports): zero, or `UNFIT_ARGUMENT`."""
    b = Builder(unit, "take_arguments", [POINTER] * 4, I32)
    description, arguments, addresses, borrowed = b.parameters
    program, exports = _LoadedProgram(b, description), _Exports(b, borrowed)
    cursor, flags = b.variable(program.parameters), program.array_flags

    def require(condition: Value) -> None:
        b.return_if(~condition, UNFIT_ARGUMENT, unlikely=True)

    with b.loop(0, program.argument_count) as n:
        argument = b.call_c("PyTuple_GetItem", POINTER, arguments, n)
        array, wanted = _NumpyArray(b, argument), _Parameter(b, cursor.get())
        with b.if_(array.type.eq(program.array_type)):
            rank, dims = b.resize(array.rank, I64, True), array.dims
            require(array.dtype.eq(wanted.dtype) & (rank.eq(wanted.rank) | (wanted.nbytes < 0)))
            require((array.flags & flags).eq(flags))
            with b.loop(0, wanted.rank) as d:
                require(b.load(I64, dims, d).eq(b.load(I64, wanted.dims, d)))
            b.store(array.data, addresses, n)
        with b.else_():
            require(array.type.eq(exports.exporter))
            buffer = _PythonBuffer(b, exports.buffers, exports.count)
            failure = b.call_c("PyObject_GetBuffer", I32, argument, buffer.base, b.constant(_PYBUF_ND, I32))
            with b.if_(failure.ne(0), unlikely=True):
                b.call_c("PyErr_Clear", VOID)  # The caller's slower way reports what is wrong.
                b.return_(UNFIT_ARGUMENT)
            exports.count += 1
            is_aligned = (b.cast("ptrtoint", buffer.data, I64) & _WIDEST_ALIGNMENT - 1).eq(0)
            require(buffer.nbytes.eq(wanted.nbytes) & is_aligned)
            b.store(buffer.data, addresses, n)
        cursor.set(b.offset(wanted.dims, wanted.rank, I64))
    b.return_(0)
    return b.function


def python_entry(unit: Unit, run: Function, parallel_for: Function) -> Function:
    """The built-in `f(argument tuple, result tuple, workspace or 0, log or 0, exporter) -> status`.

    An argument is an ndarray, or is of the class `exporter` and has the buffer protocol. The caller answers
    for the shape and type of the second kind. It raises what a signal handler or a custom call raised.
    """
    b = Builder(unit, "enter", [POINTER, POINTER, I64], POINTER)
    description, objects, _ = b.parameters
    arguments, results, workspace_object, log_object, exporter = (
        b.load(POINTER, objects, n) for n in range(5)
    )
    given, log = (b.call_c("PyLong_AsVoidPtr", POINTER, x) for x in (workspace_object, log_object))
    program = _LoadedProgram(b, _NumpyArray(b, description).data)
    stack = b.local(I8, STACK_BYTES + 64)
    workspace = b.select(given.ne(0), given, b.offset(stack, -b.cast("ptrtoint", stack, I64) & 63))
    addresses = b.offset(workspace, program.addresses)
    result_addresses = b.offset(addresses, program.argument_count, POINTER)
    with b.loop(0, program.result_count) as n:
        array = _NumpyArray(b, b.call_c("PyTuple_GetItem", POINTER, results, n))
        b.store(array.data, result_addresses, n)

    exports = _Exports.local(b)
    exports.exporter = exporter
    exports.buffers = b.offset(result_addresses, program.result_count, POINTER)
    status = b.variable(b.call(_take_arguments(unit), program.base, arguments, addresses, exports.base))

    with b.if_(status.get().eq(0)):
        context = _PythonContext.local(b)
        context.thread_state = b.call_c("PyEval_SaveThread", POINTER)
        context.threads, context.flag_key = program.threads, program.flag_key
        context.pool = b.load(POINTER, program.pool)
        context.parallel_for = b.address_of(parallel_for)
        context.is_cancelled = b.address_of(_is_cancelled(unit))
        with b.if_(log.ne(0), unlikely=True):
            context.after_step = b.address_of(_record_time(unit))
            context.log = log
            step_log.emit_start(b, log)
        status.set(
            b.call(run, program.table, addresses, result_addresses, program.statics, workspace, context.base)
        )
        b.call_c("PyEval_RestoreThread", VOID, context.thread_state)

    with b.loop(0, exports.count) as n:
        b.call_c("PyBuffer_Release", VOID, _PythonBuffer(b, exports.buffers, n).base)
    b.return_if(b.call_c("PyErr_Occurred", POINTER).ne(0), 0, unlikely=True)
    b.return_(b.call_c("PyLong_FromLong", POINTER, b.resize(status.get(), I64, True)))
    return b.function
