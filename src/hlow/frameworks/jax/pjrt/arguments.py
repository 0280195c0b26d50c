"""The structures that PJRT's slots take, with the names of pjrt_c_api.h. Only the fields that we use."""

from __future__ import annotations

from hlow.kernel.ir import I32, I64, POINTER
from hlow.kernel.structs import Field, Inline, Struct


class HandleArgs(Struct):
    """Every structure starts with its size and its extensions. Most then have what the slot is about."""

    handle = Field(POINTER, word=2)


class QueryArgs(HandleArgs):
    answer = Inline(I64)  # a number or a pointer
    answer_size = Field(I64)  # only if the answer is an array


class OnReadyArgs(HandleArgs):
    callback = Field(POINTER)
    user_arg = Field(POINTER)


class CreateClientArgs(Struct):
    client = Field(POINTER, word=8)


class TrackingEventArgs(HandleArgs):
    event = Field(POINTER, word=5)


class LookupDeviceArgs(HandleArgs):
    id = Field(I32)
    device = Field(POINTER)


class DefaultAssignmentArgs(HandleArgs):
    num_replicas = Field(I32)
    num_partitions = Field(I32)
    default_assignment_size = Field(I64)
    default_assignment = Field(POINTER)


class DefaultLayoutArgs(HandleArgs):
    num_dims = Field(I64, word=5)
    layout = Field(POINTER)


class CompileArgs(HandleArgs):
    program = Field(POINTER)  # a `ProgramCode`
    compile_options = Field(POINTER)
    compile_options_size = Field(I64)
    executable = Field(POINTER)


class ProgramCode(Struct):
    code = Field(POINTER, word=2)
    code_size = Field(I64)
    format = Field(POINTER)
    format_size = Field(I64)


class ExecuteArgs(HandleArgs):
    options = Field(POINTER)
    argument_lists = Field(POINTER)  # one for each device
    num_devices = Field(I64)
    num_args = Field(I64)
    output_lists = Field(POINTER)
    device_complete_events = Field(POINTER)


class ExecuteOptions(Struct):
    non_donatable_input_indices = Field(POINTER, word=7)
    num_non_donatable_input_indices = Field(I64)


class FromHostArgs(HandleArgs):
    data = Field(POINTER)
    type = Field(I32)
    dims = Field(POINTER)
    num_dims = Field(I64)
    byte_strides = Field(POINTER)
    num_byte_strides = Field(I64)
    host_buffer_semantics = Field(I32)
    device = Field(POINTER)
    memory = Field(POINTER)
    device_layout = Field(POINTER)  # a `MemoryLayout`, or null
    done_with_host_buffer = Field(POINTER)  # an event
    buffer = Field(POINTER)


class CreateViewArgs(HandleArgs):
    device_buffer_ptr = Field(POINTER)
    dims = Field(POINTER)
    num_dims = Field(I64)
    element_type = Field(I32)
    layout = Field(POINTER)  # a `MemoryLayout`, or null
    device = Field(POINTER)
    on_delete_callback = Field(POINTER)
    on_delete_callback_arg = Field(POINTER)
    buffer = Field(POINTER, word=12)
    memory = Field(POINTER)


class MemoryLayout(Struct):
    minor_to_major = Field(POINTER, word=4)
    num_tiles = Field(I64, word=8)
    type = Field(I32)  # 0 for this form, and 1 for one with strides


class ToHostArgs(HandleArgs):
    host_layout = Field(POINTER)  # a `MemoryLayout`, or null
    dst = Field(POINTER)
    dst_size = Field(I64)
    event = Field(POINTER)


class CopyToDeviceArgs(HandleArgs):
    dst_device = Field(POINTER)
    dst_buffer = Field(POINTER)


class CopyToMemoryArgs(HandleArgs):
    dst_memory = Field(POINTER)
    dst_buffer = Field(POINTER)
