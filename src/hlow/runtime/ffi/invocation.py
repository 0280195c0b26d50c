"""The one function through which kernels call every handler. It is a custom call's C function."""

from __future__ import annotations

from hlow.codegen.call_site import CallHeader
from hlow.codegen.stopwatch import RunRecord
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Value
from hlow.kernel.structs import Field, Struct
from hlow.runtime.ffi import abi, staging, tasks
from hlow.runtime.ffi.abi import Code, Stage
from hlow.runtime.ffi.records import ALIGNMENT, Context, Convention, Future, Passage, Site, State
from hlow.runtime.ffi.services import Services, identify_run
from hlow.runtime.step_log import monotonic_time

_CYCLES_IN_A_NANOSECOND = 3


class _OldStatus(Struct):
    """XlaCustomCallStatus, which a handler sets with its own copy of XLA's code.

    It is a `std::optional<std::string>`. The text and its length are where libstdc++ has them.
    """

    text = Field(POINTER)
    length = Field(I64)
    has_failed_in_libcxx = Field(I8, word=3)
    has_failed = Field(I8, word=4)


def _call_untyped(services: Services) -> Function:
    """Failure *f(site, each array's address)"""
    b = Builder(services.unit, "call_untyped", [POINTER] * 2, POINTER)
    site, operands, status = Site(b, b.parameters[0]), b.parameters[1], _OldStatus.local(b)
    results = b.offset(operands, site.operand_count, POINTER)
    result = b.select(site.has_tuple_result.ne(0), results, b.load(POINTER, results))
    function = b.load(POINTER, site.handlers, Stage.EXECUTE)
    for convention, rest in (
        (Convention.PLAIN, []),
        (Convention.WITH_STATUS, [status.base]),
        (Convention.WITH_TEXT, [site.text, site.text_length, status.base]),
    ):
        with b.if_(site.convention.eq(convention)):
            b.call_pointer(function, VOID, result, operands, *rest)
    with b.if_(status.has_failed.ne(0)):
        b.return_(b.call(services.new_failure, Code.INTERNAL, status.text, status.length))
    with b.if_(status.has_failed_in_libcxx.ne(0)):
        b.return_(services.failure(b, Code.INTERNAL, "it set its status"))
    b.return_(0)
    return b.function


def stage_caller(services: Services) -> Function:
    """Failure *f(handler, frame), which waits for the handler's future if it gives one."""
    b = Builder(services.unit, "call_stage", [POINTER] * 2, POINTER)
    handler, frame = b.parameters[0], abi.CallFrame(b, b.parameters[1])
    frame.future = 0
    failure = b.call_pointer(handler, POINTER, frame.base)
    b.return_if(failure.ne(0) | frame.future.eq(0), failure)
    b.return_(tasks.wait_and_free(Future(b, frame.future)))
    return b.function


def _call_typed(services: Services, call_stage: Function) -> Function:
    """Failure *f(site, the address of each array's `abi.Buffer`, run)"""
    b = Builder(services.unit, "call_typed", [POINTER] * 3, POINTER)
    site, (_, buffers, run) = Site(b, b.parameters[0]), b.parameters
    context, frame = Context.local(b), abi.CallFrame.local(b)
    context.site, context.run = site.base, run
    context.caller = b.call_c("pthread_getspecific", POINTER, site.caller_key)
    b.copy(context.states, site.state, State.SIZE)
    identify_run(b, context)
    b.copy(frame.base, site.frame, abi.CallFrame.SIZE)
    frame.ctx = context.base
    abi.Args(b, frame.args).args = buffers
    abi.Args(b, frame.rets).args = b.offset(buffers, site.operand_count, POINTER)
    failure = b.variable(0, POINTER)
    with b.loop(Stage.PREPARE, len(Stage)) as stage:
        handler = b.load(POINTER, site.handlers, stage)
        with b.if_(handler.ne(0) & failure.get().eq(0)):
            frame.stage = context.stage = b.cast("trunc", stage, I32)
            failure.set(b.call(call_stage, handler, frame.base))
    for own_stage in (Stage.INITIALIZE, Stage.PREPARE):
        state = State(b, context.states, own_stage)
        with b.if_(state.deleter.ne(0)):
            b.call_pointer(state.deleter, VOID, state.object)
    b.return_(failure.get())
    return b.function


def _rounded_up(nbytes: Value) -> Value:
    return nbytes + (ALIGNMENT - 1) & -ALIGNMENT


def invoker(services: Services, call_stage: Function) -> Function:
    """i32 f(operands, results). If it gives 1, the call's header has a `Failure`.

    Several threads may be in it for one site, so a call has a block of its own: the arrays' `abi.Buffer`s,
    their addresses, the addresses of their elements, and then any arrays that had to be copied.
    """
    b = Builder(services.unit, "invoke", [POINTER] * 2, I32)
    operands, results = b.parameters
    header = CallHeader(b, operands, -1)
    site = Site(b, header.site)
    count, operand_count, passages = site.array_count, site.operand_count, site.passages

    def array(n: Value) -> tuple[Passage, Value, Value]:
        """Also its address in the program, and whether the handler gets a copy."""
        passage = Passage(b, passages, n)
        own = b.load(
            POINTER, b.select(n < operand_count, operands, b.offset(results, -operand_count, POINTER)), n
        )
        is_unaligned = (b.cast("ptrtoint", own, I64) & ALIGNMENT - 1).ne(0)
        is_unfit = is_unaligned | passage.is_rearranged.ne(0)
        return passage, own, is_unfit & passage.holder.eq(n) & passage.nbytes.ne(0)

    tables_bytes = _rounded_up(count * (abi.Buffer.SIZE + 16) + 8)
    total = b.variable(tables_bytes)
    with b.loop(0, count) as n:
        passage, _, is_staged = array(n)
        total.set(total.get() + b.select(is_staged, _rounded_up(passage.nbytes), 0))
    block = b.call_c("malloc", POINTER, total.get() + ALIGNMENT)
    with b.if_(block.eq(0), unlikely=True):
        header.failure = services.failure(b, Code.RESOURCE_EXHAUSTED, "no memory for copies of its arrays")
        b.return_(1)
    start = b.offset(block, -b.cast("ptrtoint", block, I64) & ALIGNMENT - 1)
    buffers = b.offset(start, count * abi.Buffer.SIZE)
    elements = b.offset(buffers, count, POINTER)

    total.set(tables_bytes)
    with b.loop(0, count) as n:
        passage, own, is_staged = array(n)
        b.store(b.select(passage.dtype.eq(abi.DATA_TYPES["token"]), 0, own), elements, n)
        with b.if_(is_staged):
            staged = b.offset(start, total.get())
            total.set(total.get() + _rounded_up(passage.nbytes))
            b.store(staged, elements, n)
            with b.if_(passage.is_read.ne(0)):
                b.call(staging.copier(b.unit, is_inward=True), passage.base, own, staged)
    with b.loop(0, count) as n:
        passage, buffer = Passage(b, passages, n), abi.Buffer(b, start, n)
        b.copy(buffer.base, passage.base, abi.Buffer.SIZE)
        buffer.data = data = b.load(POINTER, elements, passage.holder)
        b.store(data, elements, n)
        b.store(buffer.base, buffers, n)

    began = monotonic_time(b)
    with b.if_(site.convention.eq(Convention.TYPED)):
        header.failure = b.call(_call_typed(services, call_stage), site.base, buffers, header.run)
    with b.else_():
        header.failure = b.call(_call_untyped(services), site.base, elements)
    # A loop looks for Ctrl-C by the work that it has done, and the plan knows nothing of a handler's.
    RunRecord(b, header.run).cycles_left -= (monotonic_time(b) - began) * _CYCLES_IN_A_NANOSECOND

    with b.loop(operand_count, count) as n:
        passage, own, is_staged = array(n)
        with b.if_(is_staged & header.failure.eq(0)):
            b.call(staging.copier(b.unit, is_inward=False), passage.base, own, b.load(POINTER, elements, n))
    b.call_c("free", VOID, block)
    b.return_(b.cast("zext", header.failure.ne(0), I32))
    return b.function
