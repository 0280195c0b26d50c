"""Where a device is, and what carries its messages to other processes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple


class Place(NamedTuple):
    process: int
    device: int  # counted within that process


class Transport(ABC):
    """Supplies the links from this process's devices to those of others."""

    process: int  # this one

    @abstractmethod
    def link(self, own: Place, peer: Place) -> int:
        """The address of a `codegen.communicator.Link`, which lasts as long as the transport.

        Every group that has both devices asks for it, on any thread, and not at the same time as the peer. A
        device runs one program at a time, so they may all be given the same link.
        """

    @abstractmethod
    def fail(self, own: Place, error: BaseException | None) -> None:
        """This device has left a call early, or was stopped. Other processes may be waiting for it.

        It comes at most once for a device and call, on any thread. The error may be a `PeerFailed`.
        """

    def complaint(self, own: Place) -> str | None:
        """Why a link of this device last gave `PEER_FAILED` or `BROKEN`, if that is known."""
        return None


_connected: list[Transport | None] = [None]


def connect(transport: Transport | None) -> None:
    """Sets the transport of the groups that are made from now on, and that are given none of their own."""
    _connected[0] = transport


def connected() -> Transport | None:
    return _connected[0]
