"""What hlow needs of a device. Its work runs in the order in which it was asked for."""

from __future__ import annotations

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hlow.errors import HlowError, OutOfMemory

Bytes = np.ndarray[Any, np.dtype[np.uint8]]  # one dense dimension
Address = int  # in the device's memory; adding n gives the address n bytes further on


class OutOfDeviceMemory(OutOfMemory):
    pass


class Entry(NamedTuple):
    """A kernel of a binary, and the grid that it runs on. Its parameters are all addresses."""

    name: str
    blocks: int
    threads: int  # in each block; 0 for a routine that the back end has claimed, which is not in the binary
    cooperative: bool = False  # all blocks must be resident at once, since they wait for each other


class Device(ABC):
    name: str
    chip: str  # chooses among the binaries of a device module
    # DLPack's device type and number, if other libraries can use our addresses as they are.
    dlpack: tuple[int, int] | None = None
    stream: int | None = None  # the handle that DLPack's producers order their work before
    is_pooled = True  # If not, each allocation is new and of the exact size, which shows up stray accesses.

    def current(self) -> AbstractContextManager[object]:
        """The other methods are called inside this, by one thread at a time. It may be entered again."""
        return nullcontext()

    @abstractmethod
    def allocate(self, nbytes: int) -> Address:
        """At least one byte, aligned to 256. Raises OutOfDeviceMemory."""

    @abstractmethod
    def free(self, address: Address) -> None:
        """The device has been synchronised."""

    @abstractmethod
    def write(self, target: Address, data: Bytes) -> None:
        """`data` may change as soon as this returns."""

    @abstractmethod
    def read(self, source: Address, data: Bytes) -> None:
        """Returns when `data` is filled."""

    @abstractmethod
    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        """The two ranges do not overlap."""

    @abstractmethod
    def load(self, binary: bytes, entries: Sequence[Entry]) -> Sequence[Any]:
        """A handle for each entry. The code stays loaded while any of them lives."""

    @abstractmethod
    def launch(self, kernel: Any, entry: Entry, arguments: Sequence[Address]) -> None: ...

    def launch_within(
        self, kernel: Any, entry: Entry, arguments: Sequence[Address], sizes: Sequence[int]
    ) -> None:
        """For a device that can check that the kernel stays within so many bytes from each argument."""
        self.launch(kernel, entry, arguments)

    @abstractmethod
    def synchronise(self) -> None:
        """Waits for all work so far, and raises if any of it failed."""

    def synchronise_others(self) -> None:
        """Waits for the work of other libraries on this device, before memory lent to them is used again."""
        self.synchronise()

    def record(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """A faster way to do `work`, if there is one. It only launches and copies, and is not done now."""
        return None


class DriverDevice(Device):
    """One behind a vendor's driver, whose threads and contexts a forked child does not get."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def check_process(self) -> None:
        """For the start of `current`. The driver would hang or fail."""
        if self._process != os.getpid():
            raise HlowError(
                f"the driver of {self.name} was started before this process forked, and does not work in a "
                'child: use multiprocessing\'s start method "spawn"'
            )


_Kind = TypeVar("_Kind", bound=Device)
_OPENING = threading.Lock()


@functools.cache
def _opened(kind: Callable[..., Device], *arguments: object) -> Any:
    return kind(*arguments)


def opened(kind: Callable[..., _Kind], *arguments: object) -> _Kind:
    """The process's one `kind(*arguments)`."""
    with _OPENING:
        return _opened(kind, *arguments)
