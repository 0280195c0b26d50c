"""The native side of every slot. Those that each call uses never enter Python, or do so only to run it."""

from __future__ import annotations

from hlow.frameworks.jax.pjrt.abi import (
    DELETED,
    DROP_EVENT,
    FINISH_EVENT,
    MAX_RANK,
    NEW_BUFFER,
    WHEN_READY,
    BufferRecord,
    ErrorRecord,
    ExecutableRecord,
    MemoryRecord,
    Replying,
    slot_symbol,
)
from hlow.frameworks.jax.pjrt.arguments import DefaultLayoutArgs, HandleArgs, OnReadyArgs, QueryArgs
from hlow.frameworks.jax.pjrt.native import events, records
from hlow.frameworks.jax.pjrt.native.buffers import NativeBuffers
from hlow.frameworks.jax.pjrt.native.code import Code
from hlow.frameworks.jax.pjrt.native.execute import execute
from hlow.frameworks.jax.pjrt.native.into_python import IntoPython, Writer
from hlow.frameworks.jax.pjrt.slot_names import SLOTS, is_about_a_replier
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field
from hlow.target import cpu
from hlow.toolchain import native

_READERS = ("Buffer_ToHostBuffer", "Buffer_CopyToDevice", "Buffer_CopyToMemory")
_AWAIT_MICROSECONDS = 50  # jaxlib itself never polls: it asks to be called back.


def _field(field: Field) -> Writer:
    return lambda b, args, record: b.answer(args, b.load(field.type, b.offset(record, field.offset)))


def _flag(b: Code, args: Value, condition: Value) -> None:
    b.answer(args, b.resize(condition, I64, False))


def _dimensions(b: Code, args: Value, buffer: Value) -> None:
    b.answer(args, BufferRecord(b, buffer).dims)
    QueryArgs(b, args).answer_size = BufferRecord(b, buffer).rank


def _device_of_buffer(b: Code, args: Value, buffer: Value) -> None:
    b.answer(args, MemoryRecord(b, BufferRecord(b, buffer).memory).device)


def _destroy_executable(b: Code, args: Value, loaded: Value) -> None:
    b.call_c("Py_DecRef", VOID, ExecutableRecord(b, loaded).owner)


def _error_message(b: Code, args: Value, error: Value) -> None:
    b.answer(args, ErrorRecord(b, error).message)
    QueryArgs(b, args).answer_size = ErrorRecord(b, error).length


def _default_layout(b: Code, address: Value, client: Value) -> None:
    args = DefaultLayoutArgs(b, address)
    with b.if_(args.num_dims > MAX_RANK, unlikely=True):
        b.return_(b.copied_error(b.state.rank_error))
    args.layout = b.load(POINTER, b.state.layouts, args.num_dims)


def _await(b: Code, args: Value, event: Value) -> None:
    with b.forever():
        b.leave_if(b.is_ready(event))
        b.call_c("usleep", I32, b.constant(_AWAIT_MICROSECONDS, I32))
    error = b.error_of(event)
    b.return_if(error.ne(0), error)


def _writers(python: IntoPython, buffers: NativeBuffers, when_ready: Function) -> dict[str, Writer]:
    def on_ready(b: Code, address: Value, event: Value) -> None:
        args = OnReadyArgs(b, address)
        b.call(when_ready, event, args.callback, args.user_arg)

    return {
        "Error_Destroy": lambda b, args, error: b.call_c("free", VOID, error),
        "Error_Message": _error_message,
        "Error_GetCode": _field(ErrorRecord.code),
        "Event_Destroy": lambda b, args, event: b.call(buffers.drop_event, event),
        "Event_IsReady": lambda b, args, event: _flag(b, args, b.is_ready(event)),
        "Event_Error": _await,
        "Event_Await": _await,
        "Event_OnReady": on_ready,
        "LoadedExecutable_Destroy": python.destructor(_destroy_executable),
        "LoadedExecutable_GetExecutable": lambda b, args, loaded: b.answer(args, loaded),
        "LoadedExecutable_Execute": python.locked(execute(python, buffers), must_run=True),
        **{name: buffers.pinned(name) for name in _READERS},
        "Buffer_Destroy": python.destructor(buffers.destroy),
        "Buffer_Delete": python.locked(buffers.delete),
        "Buffer_IncreaseExternalReferenceCount": python.locked(buffers.pin),
        "Buffer_DecreaseExternalReferenceCount": python.locked(buffers.unpin),
        "Buffer_ElementType": _field(BufferRecord.element_type),
        "Buffer_OnDeviceSizeInBytes": _field(BufferRecord.nbytes),
        "Buffer_IsDeleted": lambda b, args, buffer: b.answer(args, b.uses(buffer) & DELETED),
        "Buffer_UnsafePointer": _field(BufferRecord.data),
        "Buffer_OpaqueDeviceMemoryDataPointer": _field(BufferRecord.data),
        "Buffer_IsOnCpu": lambda b, args, buffer: _flag(b, args, BufferRecord(b, buffer).data.ne(0)),
        "Buffer_Dimensions": _dimensions,
        "Buffer_UnpaddedDimensions": _dimensions,
        "Buffer_Device": _device_of_buffer,
        "Buffer_Memory": _field(BufferRecord.memory),
        "Buffer_ReadyEvent": lambda b, args, buffer: b.answer(args, b.shared(BufferRecord(b, buffer).filled)),
        "Buffer_Layout": _field(BufferRecord.layout),
        "Client_DefaultLayout": _default_layout,
        "Layout_Serialize": lambda b, args, layout: b.give(args, layout),
    }


def _own_reply(python: IntoPython) -> Function:
    """Like `dispatch`, but the handle that the slot is about may have a reply of its own."""
    b = python.function("own_reply", POINTER, I64)
    args, slot = b.parameters
    reply = b.load(POINTER, Replying(b, HandleArgs(b, args).handle).replies, slot)
    with b.if_(reply.eq(0)):
        b.return_(b.call(python.dispatch, args, slot))
    b.give(args, reply)
    b.return_(b.null)
    return b.function


def object_code() -> bytes:
    unit = Unit(cpu.host())
    python, when_ready = IntoPython(unit), events.when_ready(unit)
    buffers, own_reply = NativeBuffers(python), _own_reply(python)
    writers = _writers(python, buffers, when_ready)
    functions = [
        buffers.new.named(NEW_BUFFER),
        buffers.finish_event.named(FINISH_EVENT),
        buffers.drop_event.named(DROP_EVENT),
        when_ready.named(WHEN_READY),
        *records.functions(unit),
    ]
    for name, slot in SLOTS.items():
        b = python.function(name, POINTER)
        (args,) = b.parameters
        if name in writers:
            writers[name](b, args, HandleArgs(b, args).handle)
            b.return_(b.null)
        else:
            b.return_(b.call(own_reply if is_about_a_replier(name) else python.dispatch, args, slot))
        functions.append(b.function.named(slot_symbol(slot)))
    return native.to_object(llvm.render(functions, unit.machine), unit.machine)
