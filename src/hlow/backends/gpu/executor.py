"""Runs a program on a device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hlow.backends.artifact import Array, as_blob
from hlow.backends.donation import overwritable
from hlow.backends.gpu import dlpack
from hlow.backends.gpu.arrays import DeviceArray
from hlow.backends.gpu.device import Address, Device
from hlow.backends.gpu.memory import Allocation, pool_of
from hlow.backends.gpu.program import Place, Program, Step, is_straight
from hlow.backends.interface import Runner, Signature
from hlow.hlo.shapes import ArrayShape

_ALIGNMENT = 16  # that kernels assume
_UNROLLED_STEPS = 2048  # A counted loop up to this long is recorded whole.
_RECORDINGS = 8  # kept for each stretch
_TRIPS_BETWEEN_WAITS = 256  # so that a long loop can be interrupted, and its queue stays short


class _Stretch:
    """Launches and copies with no decision between them."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        places = (place for step in steps for place in (step[2] if step[0] == "launch" else step[1:3]))
        self.bases = sorted({base for base, _ in places})
        # By the addresses of `bases`. None marks those seen once, which are not worth recording yet.
        self.recordings: dict[tuple[Address, ...], Callable[[], None] | None] = {}


def _unrolled(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        if step[0] != "repeat":
            yield step
            continue
        trips, body = step[1], list(_unrolled(step[2]))
        if all(map(is_straight, body)) and trips * len(body) <= _UNROLLED_STEPS:
            yield from body * trips if body else ()
        else:
            yield step


def _grouped(steps: list[Step]) -> list[Any]:
    """The same steps, with each run of launches and copies as one stretch."""
    grouped: list[Any] = []
    for straight, run in itertools.groupby(_unrolled(steps), is_straight):
        if straight:
            grouped.append(_Stretch(list(run)))
            continue
        for step in run:
            match step:
                case ["repeat", trips, body]:
                    step = ["repeat", trips, _grouped(body)]
                case ["while", condition, predicate, body]:
                    step = ["while", _grouped(condition), predicate, _grouped(body)]
                case ["switch", selector, nbytes, branches]:
                    step = ["switch", selector, nbytes, list(map(_grouped, branches))]
            grouped.append(step)
    return grouped


def _is_on_device(argument: Any) -> bool:
    return isinstance(argument, DeviceArray)


class Executor(Runner):
    """Calls on one device take turns, and each returns when its results are ready."""

    def __init__(
        self, program: Program, device: Device, signature: Signature, donated: Sequence[int]
    ) -> None:
        self.device, self._pool = device, pool_of(device)
        self.temp_bytes = program.arena_bytes
        self._entries, self._donations = program.entries, program.donations
        self._results, self._donated = signature.results, donated
        self._steps, *self._routines = map(_grouped, (program.steps, *program.routines))
        with self._pool.held():
            self._kernels = device.load(program.binary, program.entries) if program.entries else []
            self._constants = list(map(self._upload, program.constants))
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
                inputs[self._donations[n]] if n in self._donations else self._fresh(shape.nbytes)
                for n, shape in enumerate(self._results)
            ]
            arena = self._pool.take(self.temp_bytes)
            self._bases = [arena.address, *(address for _, address in inputs + outputs)]
            self._bases += [constant.address for constant in self._constants]
            try:
                self._execute(self._steps)
            finally:
                self.device.synchronise()
        return [DeviceArray(self.device, *output, shape) for output, shape in zip(outputs, self._results)]

    def _fresh(self, nbytes: int) -> tuple[object, Address]:
        allocation = self._pool.take(nbytes)
        return allocation, allocation.address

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

    def _at(self, place: Place) -> Address:
        return self._bases[place[0]] + place[1]

    def _read(self, place: Place, nbytes: int) -> int:
        data = np.empty(nbytes, np.uint8)
        self.device.read(self._at(place), data)
        return int.from_bytes(data.tobytes(), "little")

    def _execute(self, steps: list[Any]) -> None:
        for step in steps:
            match step:
                case _Stretch():
                    self._replay(step)
                case ["repeat", trips, body]:
                    for trip in range(1, trips + 1):
                        self._execute(body)
                        if trip % _TRIPS_BETWEEN_WAITS == 0:
                            self.device.synchronise()
                case ["while", condition, predicate, body]:
                    self._execute(condition)
                    while self._read(predicate, 1):
                        self._execute(body + condition)
                case ["switch", selector, nbytes, branches]:
                    choice = self._read(selector, nbytes)
                    # True takes the first branch. An index is unsigned, so a negative one takes the last.
                    self._execute(branches[not choice if nbytes == 1 else min(choice, len(branches) - 1)])
                case ["call", routine]:
                    self._execute(self._routines[routine])

    def _replay(self, stretch: _Stretch) -> None:
        if len(stretch.steps) == 1:
            return self._issue(stretch.steps)
        key, recordings = tuple(self._bases[base] for base in stretch.bases), stretch.recordings
        if key not in recordings:
            if len(recordings) == _RECORDINGS:
                del recordings[next(iter(recordings))]
            recordings[key] = None
            return self._issue(stretch.steps)
        recording = recordings.pop(key) or self.device.record(lambda: self._issue(stretch.steps))
        recordings[key] = recording
        return recording() if recording else self._issue(stretch.steps)

    def _issue(self, steps: list[Step]) -> None:
        device, bases = self.device, self._bases
        for step in steps:
            match step:
                case ["launch", number, places, sizes]:
                    addresses = [bases[base] + offset for base, offset in places]
                    device.launch_within(self._kernels[number], self._entries[number], addresses, sizes)
                case ["copy", target, source, nbytes]:
                    device.copy(self._at(target), self._at(source), nbytes)
