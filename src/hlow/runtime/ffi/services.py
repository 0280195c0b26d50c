"""The functions of an XLA_FFI_Api. Each takes one record, and gives an error or null."""

from __future__ import annotations

from collections.abc import Callable

from hlow.codegen.stopwatch import RunRecord
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.runtime.ffi import abi, tasks
from hlow.runtime.ffi.abi import Code, Stage
from hlow.runtime.ffi.records import ALIGNMENT, Caller, Context, Failure, Future, Shared, Site, State

NEWER = "Newer"  # stands for any service that a later version adds


def _failure_maker(unit: Unit) -> Function:
    """Failure *f(code, text, length). Null would mean success, so without memory it can only abort."""
    b = Builder(unit, "new_failure", [I32, POINTER, I64], POINTER)
    code, text, length = b.parameters
    failure = Failure(b, b.call_c("malloc", POINTER, length + Failure.SIZE + 1))
    with b.if_(failure.base.eq(0), unlikely=True):
        b.call_c("abort", VOID)
    failure.code = code
    b.copy(failure.message, text, length)
    b.store(b.constant(0, I8), failure.message, length)
    b.return_(failure.base)
    return b.function


class Services:
    """Each method emits the body of one service."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.new_failure = unit, _failure_maker(unit)

    def failure(self, b: Builder, code: Code, message: str) -> Value:
        return b.call(self.new_failure, code, b.table(message.encode()), len(message))

    def functions(self) -> dict[str, Function]:
        missing = {
            "Handler_Register": "a running handler cannot register another; use jax.ffi.register_ffi_target",
            "Type_Register": "a running handler cannot register a type; use jax.ffi.register_ffi_type",
            "Stream_Get": "a handler for the CPU has no stream",
            "InvokeContext_Get": "hlow passes no user data to handlers",
            NEWER: f"hlow has only the services of XLA's FFI {abi.MAJOR_VERSION}.{abi.MINOR_VERSION}",
        }
        bodies: dict[str, Callable[[Builder, Value], None]] = {
            "Error_Create": self._create_error,
            "Error_GetDetails": self._describe_error,
            "Error_Destroy": lambda b, at: _free(b, abi.ErrorDestroy(b, at).error),
            "State_Set": self._set_state,
            "State_Get": self._get_state,
            "DeviceMemory_Allocate": self._allocate,
            "DeviceMemory_Free": lambda b, at: _free(b, abi.DeviceMemoryFree(b, at).data),
            "ThreadPool_Schedule": self._schedule,
            "ThreadPool_NumThreads": self._count_threads,
            "Future_Create": self._create_future,
            "Future_SetAvailable": self._set_available,
            "Future_SetError": self._set_error,
            "RunId_Get": self._run_id,
            "DeviceOrdinal_Get": self._device_ordinal,
            "InvokeContext_FindExtension": self._find_extension,
            "CustomOptions_Get": self._custom_options,
            "LogicalDeviceInfo_Get": self._logical_device,
        }
        made = {}
        for name in (*abi.SERVICES, NEWER):
            b = Builder(self.unit, name, [POINTER], POINTER)
            if name in missing:
                b.return_(self.failure(b, Code.UNIMPLEMENTED, missing[name]))
            else:
                bodies[name](b, b.parameters[0])
                b.return_(0)
            made[name] = b.function
        return made

    def _require(self, b: Builder, holds: Value, code: Code, complaint: str) -> None:
        with b.if_(~holds, unlikely=True):
            b.return_(self.failure(b, code, complaint))

    def _create_error(self, b: Builder, at: Value) -> None:
        args = abi.ErrorCreate(b, at)
        with b.if_(args.errc.ne(0)):  # An error whose code says that all is well is none.
            b.return_(
                b.call(self.new_failure, args.errc, args.message, b.call_c("strlen", I64, args.message))
            )

    def _describe_error(self, b: Builder, at: Value) -> None:
        args = abi.ErrorGetDetails(b, at)
        failure = Failure(b, args.error)
        args.message = failure.message
        with b.if_(args.struct_size > abi.ErrorGetDetails.errc.offset):
            args.errc = failure.code

    def _state(self, b: Builder, args: abi.StateGet) -> State:
        has_stage = b.compare("ult", args.stage, Stage.EXECUTE)
        self._require(
            b, has_stage, Code.INVALID_ARGUMENT, "state belongs to a stage before the execute stage"
        )
        return State(b, Context(b, args.ctx).states, b.resize(args.stage, I64, False))

    def _set_state(self, b: Builder, at: Value) -> None:
        args = abi.StateGet(b, at)
        state, context, type_id = self._state(b, args), Context(b, args.ctx), b.load(I64, args.type_id)
        is_free = state.type_id.eq(0) & args.stage.eq(context.stage)
        self._require(b, is_free, Code.FAILED_PRECONDITION, "a stage may set only its own state, and once")
        complaint = "the state's type is not registered; see jax.ffi.register_ffi_type"
        self._require(b, type_id.ne(0), Code.FAILED_PRECONDITION, complaint)
        state.type_id, state.object = type_id, args.state
        site = Site(b, context.site)
        with b.loop(0, site.type_count) as n:
            known = State(b, site.types, n)
            with b.if_(known.type_id.eq(type_id)):
                state.deleter = known.deleter

    def _get_state(self, b: Builder, at: Value) -> None:
        args = abi.StateGet(b, at)
        state = self._state(b, args)
        self._require(b, state.type_id.ne(0), Code.NOT_FOUND, "no handler of that stage has set a state")
        is_wanted = state.type_id.eq(b.load(I64, args.type_id))
        self._require(b, is_wanted, Code.INVALID_ARGUMENT, "the state is of another type")
        args.state = state.object

    def _allocate(self, b: Builder, at: Value) -> None:
        args = abi.DeviceMemoryAllocate(b, at)
        alignment, place = (
            b.op("umax", args.alignment, ALIGNMENT),
            args.address(abi.DeviceMemoryAllocate.data),
        )
        refusal = b.call_c("posix_memalign", I32, place, alignment, b.op("umax", args.size, 1))
        self._require(
            b, refusal.eq(0), Code.RESOURCE_EXHAUSTED, "no scratch memory of that size and alignment"
        )

    def _schedule(self, b: Builder, at: Value) -> None:
        args = abi.ThreadPoolSchedule(b, at)
        tasks.schedule(b, Context(b, args.ctx), args.task, args.data)

    def _count_threads(self, b: Builder, at: Value) -> None:
        args = abi.ThreadPoolNumThreads(b, at)
        b.store(_site(args).threads, args.num_threads)

    def _create_future(self, b: Builder, at: Value) -> None:
        future = Future(b, b.call_c("calloc", POINTER, b.constant(1), b.constant(Future.SIZE)))
        self._require(b, future.base.ne(0), Code.RESOURCE_EXHAUSTED, "no memory for a future")
        future.open()
        abi.FutureCreate(b, at).future = future.base

    def _set_available(self, b: Builder, at: Value) -> None:
        tasks.complete(Future(b, abi.FutureCreate(b, at).future), b.constant(0, POINTER))

    def _set_error(self, b: Builder, at: Value) -> None:
        args = abi.FutureSetError(b, at)
        tasks.complete(Future(b, args.future), args.error)

    def _running(self, args: abi.InContext) -> Context:
        context = Context(args.b, args.ctx)
        complaint = "the instantiate stage belongs to no run and to no device"
        self._require(args.b, context.run.ne(0), Code.FAILED_PRECONDITION, complaint)
        return context

    def _run_id(self, b: Builder, at: Value) -> None:
        args = abi.RunIdGet(b, at)
        args.run_id = RunRecord(b, self._running(args).run).id

    def _device_ordinal(self, b: Builder, at: Value) -> None:
        args = abi.DeviceOrdinalGet(b, at)
        caller = Context(b, args.ctx).caller
        args.device_ordinal = 0
        with b.if_(caller.ne(0)):
            args.device_ordinal = Caller(b, caller).device_ordinal

    def _logical_device(self, b: Builder, at: Value) -> None:
        args = abi.LogicalDeviceInfoGet(b, at)
        caller = Caller(b, self._running(args).caller)
        args.replica_id, args.partition_id, args.replica_count, args.partition_count = 0, 0, 1, 1
        with b.if_(caller.base.ne(0)):
            args.replica_id, args.replica_count = caller.replica_id, caller.replica_count
            args.partition_id, args.partition_count = caller.partition_id, caller.partition_count

    def _find_extension(self, b: Builder, at: Value) -> None:
        """There are none. The handler's own code then names the one that it missed."""
        abi.InvokeContextFindExtension(b, at).extension = 0

    def _custom_options(self, b: Builder, at: Value) -> None:
        args = abi.CustomOptionsGet(b, at)
        args.attrs = _site(args).no_options


def identify_run(b: Builder, context: Context) -> None:
    """Gives the run its id at its first handler. The plug-in's are positive, and those made here negative."""
    run, caller = RunRecord(b, context.run), context.caller
    with b.if_(run.id.eq(0)):
        with b.if_(caller.ne(0)):
            run.id = Caller(b, caller).run_id
        with b.else_():
            run.id = ~b.atomic("add", Shared(b, Site(b, context.site).shared).runs, b.constant(1))


def _site(args: abi.InContext) -> Site:
    return Site(args.b, Context(args.b, args.ctx).site)


def _free(b: Builder, pointer: Value) -> None:
    b.call_c("free", VOID, pointer)
