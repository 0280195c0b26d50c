"""The client, which has one device with one memory, and so answers most questions the same way every time.

jaxlib aborts the process if one of these slots fails, so none of them runs Python code.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from hlow.compiler import pipeline
from hlow.errors import HlowError
from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import buffers, programs, table
from hlow.frameworks.jax.pjrt.arguments import (
    CreateClientArgs,
    HandleArgs,
    LookupDeviceArgs,
    QueryArgs,
    TrackingEventArgs,
)
from hlow.frameworks.jax.pjrt.table import NO_DELETER, READY_EVENT, Replies, constant, forever

_NAMED_VALUE_BYTES = 56
_INTEGER_LIST = 2  # a PJRT_NamedValue_Type
_ONE_DEVICE_ASSIGNED = b"\x08\x01\x10\x01\x1a\x03\x0a\x01\x00"  # a DeviceAssignmentProto

_CLIENT, _DEVICE = constant(0), constant(0)


def _text(value: str | bytes) -> tuple[int, int]:
    return table.text(forever(value.encode() if isinstance(value, str) else value))


def _attributes() -> tuple[int, int]:
    """Without our version of StableHLO, JAX would write an old one, which lacks some of its ops."""
    version = [int(part) for part in stablehlo.get_current_version().split(".")]
    name = _text("stablehlo_current_version")
    return constant(_NAMED_VALUE_BYTES, 0, *name, _INTEGER_LIST, constant(*version), len(version)), 1


def _replies(target: str, platform: str) -> Replies:
    memory = table.new_memory()
    devices, memories = (constant(_DEVICE), 1), (constant(memory), 1)
    answers: dict[str, tuple[int, ...]] = {
        "Error_ForEachPayload": (),
        "Plugin_Initialize": (),
        "Event_Destroy": (),
        "Event_IsReady": (True,),
        "Event_Error": (),
        "Event_Await": (),
        "Client_Destroy": (),
        "Client_PlatformName": _text(platform),
        "Client_PlatformVersion": _text(f"hlow for {target}"),
        "Client_ProcessIndex": (0,),
        "Client_UpdateGlobalProcessInfo": (),  # No program waits for another process.
        "Client_Devices": devices,
        "Client_AddressableDevices": devices,
        "Client_AddressableMemories": memories,
        "DeviceDescription_Id": (0,),
        "DeviceDescription_ProcessIndex": (0,),
        "DeviceDescription_Attributes": (0, 0),
        "DeviceDescription_Kind": _text(platform if platform == "cpu" else f"hlow {target}"),
        "DeviceDescription_DebugString": _text(f"{platform}:0"),
        "DeviceDescription_ToString": _text(f"HlowDevice(id=0, target={target})"),
        "Device_GetDescription": (_DEVICE,),
        "Device_GetAttributes": (0, 0, 0, NO_DELETER),
        "Device_IsAddressable": (True,),
        "Device_LocalHardwareId": (0,),
        "Device_AddressableMemories": memories,
        "Device_DefaultMemory": (memory,),
        "Memory_Id": (0,),
        "Memory_Kind": programs.MEMORY_KIND,
        "Memory_Kind_Id": (0,),
        "Memory_DebugString": _text("hlow:0"),
        "Memory_ToString": _text("HlowMemory(id=0)"),
        "Memory_AddressableByDevices": devices,
        "Executable_Destroy": (),  # It is the loaded executable under another name.
        "Executable_NumReplicas": (1,),
        "Executable_NumPartitions": (1,),
        "Executable_SizeOfGeneratedCodeInBytes": (0,),  # The code is not in the device's memory.
        "LoadedExecutable_Delete": (),  # Destroying it frees all.
        "LoadedExecutable_IsDeleted": (False,),
        "LoadedExecutable_AddressableDevices": devices,
        "LoadedExecutable_AddressableDeviceLogicalIds": (constant(0), 1),
        "LoadedExecutable_GetDeviceAssignment": (*_text(_ONE_DEVICE_ASSIGNED), 0, NO_DELETER),
        "Buffer_Device": (_DEVICE,),
        "Buffer_Memory": (memory,),
        "Buffer_DynamicDimensionIndices": (0, 0),
        "Buffer_ReadyEvent": (READY_EVENT,),
        "Layout_Destroy": (),
    }
    return {
        **{name: (QueryArgs.answer, words) for name, words in answers.items()},
        # It is about nothing, so its answer comes first.
        "Plugin_Attributes": (HandleArgs.handle, _attributes()),
        "Client_Create": (CreateClientArgs.client, (_CLIENT,)),
        "Device_CreateAsyncTrackingEvent": (TrackingEventArgs.event, (0,)),  # Null means that none is kept.
    }


def _look_up_device(address: int) -> None:
    args = LookupDeviceArgs.at(address)
    if args.id:
        raise HlowError(f"there is no device {args.id}: the plug-in has one")
    args.device = _DEVICE


@functools.cache
def api() -> Any:
    """The PJRT_Api, in a capsule."""
    target = pipeline.backend_for(None).target
    platform = "cpu" if str(target).partition(":")[0] == "cpu" else internals.PLATFORM
    lookups = dict.fromkeys(["Client_LookupDevice", "Client_LookupAddressableDevice"], _look_up_device)
    address = table.fill(
        _replies(str(target), platform), {**lookups, **buffers.HANDLERS, **programs.HANDLERS}
    )
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(address, forever(b"pjrt_c_api"), None)
