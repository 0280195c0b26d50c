"""The devices of all processes, and the memories of this one's."""

from __future__ import annotations

import zlib
from typing import Any

from hlow.frameworks.jax.pjrt import table
from hlow.frameworks.jax.pjrt.abi import MemoryRecord
from hlow.frameworks.jax.pjrt.table import NO_DELETER, Replier, constant, forever, lasting_text
from hlow.runtime.communicators import Place

# All are the host's memory, as on XLA:CPU.
MEMORY_KINDS = {kind: lasting_text(kind) for kind in ("device", "pinned_host", "unpinned_host")}
_IDS_A_PROCESS = 1 << 11  # as on XLA:CPU, whose checkpoints name devices by id


class Device:
    """It is its own description too. Like its memories, it lasts as long as the process."""

    def __init__(self, place: Place, is_local: bool, platform: str, target: str) -> None:
        self.place, self.id = place, place.process * _IDS_A_PROCESS + place.device
        self.handle: int = (record := forever(Replier(owner=id(forever(self))))).address
        self.memories = {kind: self._memory(n, kind) for n, kind in enumerate(MEMORY_KINDS) if is_local}
        self.default_memory = self.memories.get("device", 0)
        record.reply(
            {
                "DeviceDescription_Id": (self.id,),
                "DeviceDescription_ProcessIndex": (place.process,),
                "DeviceDescription_Attributes": (0, 0),
                "DeviceDescription_Kind": lasting_text("cpu" if platform == "cpu" else f"hlow {target}"),
                "DeviceDescription_DebugString": lasting_text(f"{platform}:{self.id}"),
                "DeviceDescription_ToString": lasting_text(f"HlowDevice(id={self.id}, target={target})"),
                "Device_GetDescription": (self.handle,),
                "Device_GetAttributes": (0, 0, 0, NO_DELETER),
                "Device_IsAddressable": (is_local,),
                "Device_LocalHardwareId": (place.device if is_local else -1,),
                "Device_AddressableMemories": (constant(*self.memories.values()), len(self.memories)),
                "Device_DefaultMemory": (self.default_memory,),
            }
        )

    def _memory(self, position: int, kind: str) -> int:
        number = self.place.device * len(MEMORY_KINDS) + position
        answers = {
            "Memory_Id": (number,),
            "Memory_Kind": MEMORY_KINDS[kind],
            "Memory_Kind_Id": (zlib.crc32(kind.encode()) >> 1,),
            "Memory_DebugString": lasting_text(f"HlowMemory(id={number}, kind={kind})"),
            "Memory_ToString": lasting_text(f"HlowMemory(id={number}, kind={kind})"),
            "Memory_AddressableByDevices": (constant(self.handle), 1),
        }
        functions = table.memory_functions()
        return forever(Replier(MemoryRecord, owner=functions, device=self.handle).reply(answers)).address


def of_memory(memory: int) -> Device:
    device: Any = table.owner_of(MemoryRecord.at(memory).device)
    return device
