"""The client, which lists the devices.

jaxlib aborts the process if a question about a client, a device or a memory fails, so those have fixed
replies and run no Python code.
"""

from __future__ import annotations

import ctypes
import functools

from hlow.compiler import pipeline
from hlow.errors import HlowError
from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import processes
from hlow.frameworks.jax.pjrt.arguments import DefaultAssignmentArgs, LookupDeviceArgs
from hlow.frameworks.jax.pjrt.devices import Device
from hlow.frameworks.jax.pjrt.table import Handler, Replier, constant, forever, lasting_text, owner_of
from hlow.runtime.communicators import Place


class Client:
    """JAX makes a new one after its back ends are cleared. Arrays may outlive the old, so none is freed."""

    def __init__(self) -> None:
        target = str(pipeline.backend_for(None).target)
        # Libraries, checkpoints and exported artifacts know the CPU by this name.
        self.platform = "cpu" if target.partition(":")[0] == "cpu" else internals.PLATFORM
        self.version = f"hlow for {target}"
        self.world = world = processes.joined(internals.cpu_device_count())
        self.is_alone = len(world.device_counts) == 1
        places = [
            Place(process, n) for process, count in enumerate(world.device_counts) for n in range(count)
        ]
        devices = [Device(place, place.process == world.process, self.platform, target) for place in places]
        self.devices = {device.id: device for device in devices}
        self.local_devices = [device for device in devices if device.place.process == world.process]
        memories = [memory for device in self.local_devices for memory in device.memories.values()]
        answers = {
            "Client_PlatformName": lasting_text(self.platform),
            "Client_PlatformVersion": lasting_text(self.version),
            "Client_ProcessIndex": (world.process,),
            "Client_Devices": _listed([device.handle for device in devices]),
            "Client_AddressableDevices": _listed([device.handle for device in self.local_devices]),
            "Client_AddressableMemories": _listed(memories),
        }
        self.handle: int = forever(Replier(owner=id(forever(self))).reply(answers)).address

    def device(self, number: int) -> Device:
        if number not in self.devices:
            raise HlowError(f"there is no device {number}: the plug-in has {len(self.devices)}")
        return self.devices[number]

    def assigned(self, options: bytes) -> Assignment:
        return _assigned(self, options)


def _listed(handles: list[int]) -> tuple[int, int]:
    return constant(*handles), len(handles)


def at(handle: int) -> Client:
    client: Client = owner_of(handle)
    return client


class Assignment:
    """The devices that a program is compiled for, in the order of their ranks."""

    def __init__(self, replicas: int, devices: list[Device]) -> None:
        self.replicas, self.partitions, self.devices = replicas, len(devices) // replicas, devices
        self.serialised = internals.serialised_assignment([device.id for device in devices], replicas)


@functools.lru_cache(maxsize=64)
def _assigned(client: Client, options: bytes) -> Assignment:
    replicas, partitions, serialised = internals.assignment_in(options)
    if serialised is None:
        return Assignment(replicas, [*map(client.device, _first_ids(client, replicas * partitions))])
    if replicas * partitions == 1:  # This spares a short script the import of protobuf.
        for device in client.devices.values():
            if (alone := Assignment(1, [device])).serialised == serialised:
                return alone
    from hlow.readers.proto.schema import message_class

    columns = message_class("DeviceAssignment").FromString(serialised).computation_devices
    rows = list(zip(*(column.replica_ids for column in columns)))
    return Assignment(len(rows), [client.device(number) for row in rows for number in row])


def _first_ids(client: Client, count: int) -> list[int]:
    devices = client.local_devices if count <= len(client.local_devices) else client.devices.values()
    if count > len(devices):
        raise HlowError(f"this program is for {count} devices, but the plug-in has {len(devices)}")
    return [device.id for device in devices][:count]


def _default_assignment(address: int) -> None:
    args = DefaultAssignmentArgs.at(address)
    numbers = _first_ids(at(args.handle), args.num_replicas * args.num_partitions)
    assignment = (ctypes.c_int32 * args.default_assignment_size).from_address(args.default_assignment)
    assignment[: len(numbers)] = numbers


def _look_up_device(address: int) -> None:
    args = LookupDeviceArgs.at(address)
    args.device = at(args.handle).device(args.id).handle


def _look_up_local_device(address: int) -> None:
    args = LookupDeviceArgs.at(address)
    devices = at(args.handle).local_devices
    if not 0 <= args.id < len(devices):
        raise HlowError(f"there is no local device {args.id}: this process has {len(devices)}")
    args.device = devices[args.id].handle


HANDLERS: dict[str, Handler] = {
    "Client_LookupDevice": _look_up_device,
    "Client_LookupAddressableDevice": _look_up_local_device,
    "Client_DefaultDeviceAssignment": _default_assignment,
}
