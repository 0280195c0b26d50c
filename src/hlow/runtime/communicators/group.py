"""The devices that run one program, and each one's end of their links for one call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from weakref import WeakValueDictionary

import numpy as np

from hlow.codegen.communicator import Communicator, Outcome
from hlow.errors import HlowError
from hlow.runtime.communicators import shared_memory
from hlow.runtime.communicators.shared_memory import Channel, MemoryLink
from hlow.runtime.communicators.transport import Place, Transport, connected
from hlow.runtime.thread_pointers import ThreadPointer

COMMUNICATOR = ThreadPointer()  # where kernels find theirs
_ALIGNMENT = 128  # a pair of cache lines, which processors fetch together


class _Current(threading.local):
    end: End | None = None


_current = _Current()


def _make_current(end: End | None) -> None:
    _current.end = end
    COMMUNICATOR.set(end.address if end else None)


def among(devices: int, program: str, enter: Callable[..., int]) -> Callable[..., int]:
    """Guards the native entry of a program for so many devices, and raises what its links report."""

    def guarded(*arguments: object) -> int:
        if (end := _current.end) is None:
            raise HlowError(
                f"{program} is written for {devices} devices, and was called on one alone: "
                f"use `mpiexec -n {devices} hlow run`, or compile it with comm="
            )
        if end.group.size != devices:
            raise HlowError(
                f"{program} is written for {devices} devices, but {end.group.size} are running it"
            )
        if (status := enter(*arguments)) and (error := end.error(status)):
            raise error
        return status

    return guarded


class PeerFailed(HlowError):
    """This device gave up because another did. The other's error is the one to report."""


class Group:
    """`places` has each rank's device. Without a transport, here or connected, all are in this process."""

    def __init__(self, places: Sequence[Place], transport: Transport | None = None) -> None:
        self.places, self.size = tuple(places), len(places)
        self.transport = transport or connected()
        if len(set(places)) != self.size:
            raise HlowError("a program's devices must all be different")
        if self.transport is None and len({place.process for place in places}) > 1:
            raise HlowError("this program's devices are in several processes, which need MPI to link them")
        process = self.transport.process if self.transport else places[0].process
        self.local_ranks = [rank for rank, place in enumerate(places) if place.process == process]
        self._lay_out()

    @staticmethod
    def of(places: Sequence[Place]) -> Group:
        """Programs on the same devices share one, since its size grows with the square of their number."""
        key = tuple(places), connected()
        return _in_use.get(key) or _in_use.setdefault(key, Group(places))

    def _lay_out(self) -> None:
        """Makes the native records once, with offsets for pointers. Each call gets a copy."""
        local, words = self.local_ranks, 0

        def room(nbytes: int) -> int:
            nonlocal words
            start, words = words, words + (nbytes + -nbytes % _ALIGNMENT) // 8
            return start

        pairs = [(own, peer) for own in local for peer in local if own != peer]
        self._starts = {rank: room(Communicator.SIZE + 8 * self.size) for rank in local}
        channels = {pair: room(Channel.SIZE) for pair in pairs}
        links = {pair: room(MemoryLink.SIZE) for pair in pairs}
        self._template, self._is_offset = np.zeros((2, words), np.int64)

        def point(record: int, byte: int, offset: int) -> None:
            self._template[record + byte // 8], self._is_offset[record + byte // 8] = offset, 1

        for own, start in self._starts.items():
            header = Communicator.words(rank=own, size=self.size)
            self._template[start : start + len(header)] = header
            for peer in set(range(self.size)).difference(local):
                assert self.transport
                link = self.transport.link(self.places[own], self.places[peer])
                self._template[start + len(header) + peer] = link
        if pairs:
            self._code, functions = shared_memory.functions()
            blank = MemoryLink.words(**functions)
        for (own, peer), link in links.items():
            self._template[link : link + len(blank)] = blank
            point(self._starts[own], Communicator.links.offset + 8 * peer, 8 * link)
            point(link, MemoryLink.outgoing.offset, 8 * channels[own, peer])
            point(link, MemoryLink.incoming.offset, 8 * channels[peer, own])
            flag = 8 * self._starts[peer] + Communicator.is_stopped.offset
            point(link, MemoryLink.peer_is_stopped.offset, flag)

    def ends(self) -> dict[int, End]:
        """For one call. Its links in this process are new, so that a call that fails spoils no other."""
        block = np.empty(len(self._template) + _ALIGNMENT // 8, np.int64)
        address = block.ctypes.data
        padding = -address % _ALIGNMENT
        records = block[padding // 8 :][: len(self._template)]
        np.add(self._template, self._is_offset * (address + padding), out=records)
        return {
            rank: End(self, rank, records[start:], address + padding + 8 * start)
            for rank, start in self._starts.items()
        }


_in_use: WeakValueDictionary[tuple[tuple[Place, ...], Transport | None], Group] = WeakValueDictionary()


class End:
    """Programs that a thread runs inside `with end:` are this rank. It serves for one such block."""

    def __init__(self, group: Group, rank: int, record: np.ndarray, address: int) -> None:
        self.group, self.rank = group, rank
        self.address = address  # of its `Communicator`
        self._record = record
        self._unreported = [True]  # Popping is atomic.
        self._outer: End | None = None

    def __enter__(self) -> End:
        self._outer = _current.end
        _make_current(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        _make_current(self._outer)
        if error is not None:
            self.fail(error)
        self._unreported.clear()
        self._stop()  # A peer that still expects a message must not wait for ever.

    def fail(self, error: BaseException | None = None) -> None:
        """From any thread. The rank raises `PeerFailed` at its next wait, as do those that wait for it."""
        self._stop()
        try:
            self._unreported.pop()
        except IndexError:
            return
        if self.group.transport and len(self.group.local_ranks) < self.group.size:
            self.group.transport.fail(self.group.places[self.rank], error)

    def _stop(self) -> None:
        self._record[Communicator.is_stopped.offset // 8] = 1

    def error(self, status: int) -> HlowError | None:
        """For the status of a run, if a link caused it."""
        transport, place = self.group.transport, self.group.places[self.rank]
        complaint = transport and transport.complaint(place)
        detail = f": {complaint}" if complaint else ""
        match status:
            case Outcome.PEER_FAILED:
                return PeerFailed(f"device {self.rank} of {self.group.size} stopped, as another has{detail}")
            case Outcome.MISMATCH:
                return HlowError(
                    f"device {self.rank} met a message of the wrong length: all must run the same collectives"
                )
            case Outcome.BROKEN:
                return HlowError(f"a link from device {self.rank} to another process has failed{detail}")
        return None
