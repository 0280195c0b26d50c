"""The functions of PJRT's C API and of the extensions that we offer, in the order of their tables."""

from __future__ import annotations

VERSION = (0, 115)

API_SLOTS = """
Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes Event_Destroy Event_IsReady
Event_Error Event_Await Event_OnReady Client_Create Client_Destroy Client_PlatformName Client_ProcessIndex
Client_PlatformVersion Client_Devices Client_AddressableDevices Client_LookupDevice
Client_LookupAddressableDevice Client_AddressableMemories Client_Compile Client_DefaultDeviceAssignment
Client_BufferFromHostBuffer DeviceDescription_Id DeviceDescription_ProcessIndex DeviceDescription_Attributes
DeviceDescription_Kind DeviceDescription_DebugString DeviceDescription_ToString Device_GetDescription
Device_IsAddressable Device_LocalHardwareId Device_AddressableMemories Device_DefaultMemory
Device_MemoryStats Memory_Id Memory_Kind Memory_DebugString Memory_ToString Memory_AddressableByDevices
Executable_Destroy Executable_Name Executable_NumReplicas Executable_NumPartitions Executable_NumOutputs
Executable_SizeOfGeneratedCodeInBytes Executable_GetCostAnalysis Executable_OutputMemoryKinds
Executable_OptimizedProgram Executable_Serialize LoadedExecutable_Destroy LoadedExecutable_GetExecutable
LoadedExecutable_AddressableDevices LoadedExecutable_Delete LoadedExecutable_IsDeleted
LoadedExecutable_Execute Executable_DeserializeAndLoad LoadedExecutable_Fingerprint Buffer_Destroy
Buffer_ElementType Buffer_Dimensions Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices
Buffer_GetMemoryLayout Buffer_OnDeviceSizeInBytes Buffer_Device Buffer_Memory Buffer_Delete Buffer_IsDeleted
Buffer_CopyToDevice Buffer_ToHostBuffer Buffer_IsOnCpu Buffer_ReadyEvent Buffer_UnsafePointer
Buffer_IncreaseExternalReferenceCount Buffer_DecreaseExternalReferenceCount
Buffer_OpaqueDeviceMemoryDataPointer CopyToDeviceStream_Destroy CopyToDeviceStream_AddChunk
CopyToDeviceStream_TotalBytes CopyToDeviceStream_GranuleSize CopyToDeviceStream_CurrentBytes
TopologyDescription_Create TopologyDescription_Destroy TopologyDescription_PlatformName
TopologyDescription_PlatformVersion TopologyDescription_GetDeviceDescriptions TopologyDescription_Serialize
TopologyDescription_Attributes Compile Executable_OutputElementTypes Executable_OutputDimensions
Buffer_CopyToMemory Client_CreateViewOfDeviceBuffer Executable_Fingerprint Client_TopologyDescription
Executable_GetCompiledMemoryStats Memory_Kind_Id ExecuteContext_Create ExecuteContext_Destroy
Buffer_CopyRawToHost AsyncHostToDeviceTransferManager_Destroy AsyncHostToDeviceTransferManager_TransferData
Client_CreateBuffersForAsyncHostToDevice AsyncHostToDeviceTransferManager_RetrieveBuffer
AsyncHostToDeviceTransferManager_Device AsyncHostToDeviceTransferManager_BufferCount
AsyncHostToDeviceTransferManager_BufferSize AsyncHostToDeviceTransferManager_SetBufferError
AsyncHostToDeviceTransferManager_AddMetadata Client_DmaMap Client_DmaUnmap Client_CreateUninitializedBuffer
Client_UpdateGlobalProcessInfo TopologyDescription_Deserialize Client_CreateAliasBuffer
Client_FulfillAliasBuffer LoadedExecutable_GetDeviceAssignment Client_CreateErrorBuffer
AsyncHostToDeviceTransferManager_TransferLiteral Buffer_CopyRawToHostFuture Device_PoisonExecution
Device_CreateAsyncTrackingEvent AsyncTrackingEvent_Destroy Executable_GetCompileOptions
Buffer_DonateWithControlDependency Event_Create Event_Set Device_GetAttributes Client_Load
LoadedExecutable_AddressableDeviceLogicalIds Buffer_Bitcast Error_ForEachPayload
TopologyDescription_Fingerprint Executable_ParameterMemoryKinds Device_ClearMemoryStats
TopologyDescription_MakeCanonicalShapeForMemorySpace TopologyDescription_GetMemorySpaceKindIds
""".split()  # noqa: SIM905

# By PJRT_Extension_Type.
EXTENSION_SLOTS = {
    4: [
        "Layout_Destroy",
        "Layout_Serialize",
        "Client_DefaultLayout",
        "Buffer_Layout",
        "Topology_DefaultLayout",
        "Executable_OutputLayouts",
        "Executable_ParameterLayouts",
    ],
    19: ["Executable_ParameterShardings", "Executable_OutputShardings"],
}

# The profiler's extension points to a table of its own, whose first slots take the same errors as PJRT's.
PROFILER_EXTENSION = 1
PROFILER_SLOTS = [
    *API_SLOTS[:3],
    *("Profiler_Create", "Profiler_Destroy", "Profiler_Start", "Profiler_Stop", "Profiler_CollectData"),
]

# We number the extensions' slots after the others.
_ALL_SLOTS = dict.fromkeys(sum([*EXTENSION_SLOTS.values(), PROFILER_SLOTS], API_SLOTS))
SLOTS = {name: number for number, name in enumerate(_ALL_SLOTS)}

_REPLIERS = (
    "Client",
    "Device",
    "DeviceDescription",
    "Memory",
    "Executable",
    "LoadedExecutable",
    "TopologyDescription",
)
_WITHOUT_HANDLE = ("Client_Create", "TopologyDescription_Create", "TopologyDescription_Deserialize")


def is_about_a_replier(slot: str) -> bool:
    """Whether its first argument is an `abi.Replying`."""
    return slot.partition("_")[0] in _REPLIERS and slot not in _WITHOUT_HANDLE
