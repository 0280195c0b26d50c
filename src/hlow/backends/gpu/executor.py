"""Runs a program on a device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hlow.backends.artifact import Array, as_blob
from hlow.backends.donation import overwritable
from hlow.backends.gpu import dlpack
from hlow.backends.gpu.arrays import DeviceArray
from hlow.backends.gpu.device import Address, Device
from hlow.backends.gpu.memory import Allocation, pool_of
from hlow.backends.gpu.program import (
    DeviceLaunch,
    GpuProgram,
    GpuStep,
    MemoryRange,
    Stretch,
    in_stretches,
    is_straight,
)
from hlow.backends.interface import Runner, Signature
from hlow.finalisers import WeakValues
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.weight_store import Lease
from hlow.plan.control import Repeat, StepRunner, with_bodies
from hlow.plan.thunks import Call

_ALIGNMENT = 16  # that kernels assume
_UNROLLED_STEPS = 2048  # A counted loop up to this long is recorded whole.
_RECORDINGS = 8  # kept for each stretch
_TRIPS_BETWEEN_WAITS = 256  # so that a long loop can be interrupted, and its queue stays short

_WEIGHTS: WeakValues[Hashable, Allocation] = WeakValues()

# Of one stretch, by the addresses of its bases. None marks those seen once, not yet worth recording.
_Recordings = dict[tuple[Address, ...], Callable[[], None] | None]


def _unrolled(steps: list[GpuStep]) -> list[GpuStep]:
    unrolled: list[GpuStep] = []
    for step in (with_bodies(step, _unrolled) for step in steps):
        is_short = isinstance(step, Repeat) and step.trips * len(step.body) <= _UNROLLED_STEPS
        if is_short and all(map(is_straight, step.body)):
            unrolled += step.body * step.trips if step.body else []
        else:
            unrolled.append(step)
    return unrolled


def _is_on_device(argument: Any) -> bool:
    return isinstance(argument, DeviceArray)


class Executor(Runner, StepRunner[GpuStep, MemoryRange]):
    """Calls on one device take turns, and each returns when its results are ready."""

    def __init__(
        self, program: GpuProgram, device: Device, signature: Signature, donated: Sequence[int]
    ) -> None:
        self.device, self._pool = device, pool_of(device)
        self.temp_bytes = program.arena_bytes
        self._entries, self.donations = program.entries, program.donations
        self._results, self._donated = signature.results, donated
        self._steps = in_stretches(_unrolled(program.steps))
        self._routines = [in_stretches(_unrolled(routine)) for routine in program.routines]
        self._recordings: dict[Stretch, _Recordings] = {}
        with self._pool.held():
            self._kernels = device.load(program.binary, program.entries) if program.entries else []
            self._constants = list(map(self._constant, program.constants))
        self._bases: list[Address] = []

    def adopt(self, value: Any, shape: ArrayShape) -> DeviceArray | None:
        if isinstance(value, DeviceArray):
            if value.on is not self.device:
                return None
        elif hasattr(value, "__dlpack_device__") and tuple(value.__dlpack_device__()) == self.device.dlpack:
            capsule, address, given = dlpack.borrow(value, self.device.stream)
            value = DeviceArray(self.device, capsule, address, given)
        else:
            return None
        if (value.shape, value.dtype) != (shape.dims, shape.dtype.numpy):
            raise ValueError(f"it is {value.array_shape}")
        return value

    def run(self, arguments: tuple[Any, ...]) -> list[DeviceArray]:
        with self._pool.held():
            shared = self._shared(arguments) if self._donated else ()
            inputs = [self._input(x, n in shared) for n, x in enumerate(arguments)]
            outputs = [
                inputs[self.donations[n]] if n in self.donations else self._fresh(shape.nbytes)
                for n, shape in enumerate(self._results)
            ]
            arena = self._pool.take(self.temp_bytes)
            self._bases = [arena.address, *(address for _, address in inputs + outputs)]
            self._bases += [constant.address for constant in self._constants]
            try:
                self.run_steps(self._steps)
            finally:
                self.device.synchronise()
        return [DeviceArray(self.device, *output, shape) for output, shape in zip(outputs, self._results)]

    def _fresh(self, nbytes: int) -> tuple[object, Address]:
        allocation = self._pool.take(nbytes)
        return allocation, allocation.address

    def _constant(self, data: Array) -> Allocation:
        """The functions and variants of a program share its weights on the device too."""
        if (lease := Lease.behind(data)) is None:
            return self._upload(data)
        key = self._pool, weakref.ref(lease.store), lease.order
        return _WEIGHTS.get(key) or _WEIGHTS.put(key, self._upload(data))

    def _upload(self, data: Array) -> Allocation:
        allocation = self._pool.take(data.nbytes)
        if data.nbytes:
            self.device.write(allocation.address, as_blob(data))
        return allocation

    def _shared(self, arguments: tuple[Any, ...]) -> set[int]:
        """The donated arguments that may not be overwritten."""
        extents = ((x.address, x.nbytes, n) for n, x in enumerate(arguments) if _is_on_device(x))
        return set(self._donated) - overwritable(arguments, self._donated, _is_on_device, extents)

    def _input(self, value: Any, is_shared: bool) -> tuple[object, Address]:
        """What keeps the argument's memory alive, and its address."""
        if not isinstance(value, DeviceArray):
            allocation = self._upload(value)
            return allocation, allocation.address
        if is_shared or value.address % _ALIGNMENT or not value.nbytes:
            value = value.copy()
        return value.owner, value.address

    def read(self, cell: MemoryRange) -> int:
        data = np.empty(cell.nbytes, np.uint8)
        self.device.read(self._bases[cell.base] + cell.offset, data)
        return int.from_bytes(data.tobytes(), "little")

    def after_trip(self, trips: int) -> None:
        if trips % _TRIPS_BETWEEN_WAITS == 0:
            self.device.synchronise()

    def perform(self, step: GpuStep) -> None:
        match step:
            case Stretch():
                self._replay(step)
            case Call():
                self.run_steps(self._routines[step.routine])

    def _replay(self, stretch: Stretch) -> None:
        if len(stretch.work) == 1:
            return self._issue(stretch)
        kept = self._recordings.setdefault(stretch, {})
        key = tuple(self._bases[base] for base in stretch.bases)
        if key not in kept:
            if len(kept) == _RECORDINGS:
                del kept[next(iter(kept))]
            kept[key] = None
            return self._issue(stretch)
        # Putting it back makes it the last to be dropped.
        kept[key] = recording = kept.pop(key) or self.device.record(lambda: self._issue(stretch))
        return recording() if recording else self._issue(stretch)

    def _issue(self, stretch: Stretch) -> None:
        device, bases = self.device, self._bases
        for step in stretch.work:
            addresses = [bases[place.base] + place.offset for place in step.places]
            sizes = [place.nbytes for place in step.places]
            if isinstance(step, DeviceLaunch):
                device.launch_within(self._kernels[step.entry], self._entries[step.entry], addresses, sizes)
            else:
                device.copy(addresses[0], addresses[1], sizes[0])
