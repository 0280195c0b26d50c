"""The records and numbers of `xla/ffi/api/c_api.h`, whose versions 0.3 to 0.6 differ only by additions."""

from __future__ import annotations

from enum import IntEnum

from hlow.kernel.ir import I32, I64, POINTER
from hlow.kernel.structs import Field, Inline, Struct

MAJOR_VERSION, MINOR_VERSION = 0, 6
BUFFER = 1  # the only kind of argument and of result
METADATA_EXTENSION = 1

# fmt: off
DATA_TYPES = {
    "pred": 1, "s8": 2, "s16": 3, "s32": 4, "s64": 5, "u8": 6, "u16": 7, "u32": 8, "u64": 9, "f16": 10,
    "f32": 11, "f64": 12, "c64": 15, "bf16": 16, "token": 17, "c128": 18, "f8e5m2": 19, "f8e4m3fn": 20,
    "s4": 21, "u4": 22, "f8e4m3b11fnuz": 23, "f8e5m2fnuz": 24, "f8e4m3fnuz": 25, "s2": 26, "u2": 27,
    "f8e4m3": 28, "f8e3m4": 29, "f4e2m1fn": 32, "f8e8m0fnu": 33,
}
# In the order of the table that follows an `Api`. Version 0.3 ends with DeviceOrdinal_Get.
SERVICES = (
    "Error_Create", "Error_GetDetails", "Error_Destroy", "Handler_Register", "Stream_Get", "Type_Register",
    "InvokeContext_Get", "State_Set", "State_Get", "DeviceMemory_Allocate", "DeviceMemory_Free",
    "ThreadPool_Schedule", "ThreadPool_NumThreads", "Future_Create", "Future_SetAvailable", "Future_SetError",
    "RunId_Get", "DeviceOrdinal_Get", "InvokeContext_FindExtension", "CustomOptions_Get",
    "LogicalDeviceInfo_Get",
)
# fmt: on


class Code(IntEnum):
    """Of an error. PJRT numbers its own in the same way."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Stage(IntEnum):
    INSTANTIATE = 0
    PREPARE = 1
    INITIALIZE = 2
    EXECUTE = 3


class AttributeKind(IntEnum):
    ARRAY = 1
    DICTIONARY = 2
    SCALAR = 3
    STRING = 4


class Sized(Struct):
    struct_size = Field(I64)
    extension_start = Field(POINTER)


class Version(Sized):
    major_version = Field(I32)
    minor_version = Field(I32)


class Api(Sized):
    api_version = Inline(I64, Version.SIZE // 8)
    internal_api = Field(POINTER)
    services = Inline(POINTER, 0)


class ByteSpan(Struct):
    ptr = Field(POINTER)
    len = Field(I64)


class Scalar(Struct):
    dtype = Field(I32)
    value = Field(POINTER)


class Array(Struct):
    dtype = Field(I32)
    size = Field(I64)
    data = Field(POINTER)


class Buffer(Sized):
    dtype = Field(I32)
    data = Field(POINTER)
    rank = Field(I64)
    dims = Field(POINTER)


class Args(Sized):
    """The results' list has the same form."""

    size = Field(I64)
    types = Field(POINTER)
    args = Field(POINTER)


class Attrs(Sized):
    """Sorted by name."""

    size = Field(I64)
    types = Field(POINTER)
    names = Field(POINTER)
    attrs = Field(POINTER)


class CallFrame(Sized):
    api = Field(POINTER)
    ctx = Field(POINTER)
    stage = Field(I32)
    args = Inline(I64, Args.SIZE // 8)
    rets = Inline(I64, Args.SIZE // 8)
    attrs = Inline(I64, Attrs.SIZE // 8)
    future = Field(POINTER)


CALL_FRAME_SIZE = CallFrame.future.offset  # A handler insists on this, which leaves out the last field.


class MetadataExtension(Struct):
    struct_size = Field(I64)
    type = Field(I32)
    next = Field(POINTER)
    metadata = Field(POINTER)


class Metadata(Struct):
    struct_size = Field(I64)
    api_version = Inline(I64, Version.SIZE // 8)
    traits = Field(I32)
    state_type_id = Field(I64)


class TypeInfo(Sized):
    deleter = Field(POINTER)


# The arguments of the services


class ErrorCreate(Sized):
    message = Field(POINTER)
    errc = Field(I32)


class ErrorDestroy(Sized):
    error = Field(POINTER)


class ErrorGetDetails(ErrorDestroy):
    message = Field(POINTER)
    errc = Field(I32)  # not in version 0.3


class FutureCreate(Sized):
    future = Field(POINTER)


class FutureSetError(FutureCreate):
    error = Field(POINTER)


class InContext(Sized):
    ctx = Field(POINTER)


class StateGet(InContext):
    """State_Set takes the same."""

    stage = Field(I32)
    type_id = Field(POINTER)
    state = Field(POINTER)


class DeviceMemoryAllocate(InContext):
    size = Field(I64)
    alignment = Field(I64)
    data = Field(POINTER)


class DeviceMemoryFree(InContext):
    size = Field(I64)
    data = Field(POINTER)


class ThreadPoolSchedule(InContext):
    task = Field(POINTER)
    data = Field(POINTER)


class ThreadPoolNumThreads(InContext):
    num_threads = Field(POINTER)


class RunIdGet(InContext):
    run_id = Field(I64)


class DeviceOrdinalGet(InContext):
    device_ordinal = Field(I32)


class InvokeContextFindExtension(InContext):
    extension_type = Field(I64)
    extension = Field(POINTER)


class CustomOptionsGet(InContext):
    attrs = Field(POINTER)


class LogicalDeviceInfoGet(InContext):
    replica_id = Field(I32)
    partition_id = Field(I32)
    replica_count = Field(I32)
    partition_count = Field(I32)
