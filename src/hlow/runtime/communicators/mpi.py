"""The transport between processes, over the MPI library that mpi4py has loaded.

No rank is left waiting for one that has gone:

- One that is killed is noticed by the launcher, which ends the job.
- One that fails inside a program, or has an uncaught error, reports it and ends the job.
- One that exits sends each other a farewell, with its counts of their messages. A rank that has posted more
  than that fails.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from hlow.codegen.communicator import Link, Outcome
from hlow.errors import HlowError
from hlow.runtime import job, threads
from hlow.runtime.communicators import mpi_links, neighbours
from hlow.runtime.communicators.mpi_links import FAREWELL_TAG, MpiLink, Network, Traffic
from hlow.runtime.communicators.transport import Place, Transport

_BLOCK_BYTES = 1 << 30
_UNKNOWN = 1 << 62  # the counts of a process that has not left
_GATHERING_NAP_SECONDS = 1e-3

_open: list[MpiTransport] = []
os.register_at_fork(after_in_child=_open.clear)


def transport_for(comm: Any) -> MpiTransport:
    """The one whose processes are an mpi4py communicator's ranks. They must first ask for it together."""
    mpi = job.library()
    if not isinstance(comm, mpi.Intracomm) or not comm:
        raise HlowError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}")
    if (known := comm.Get_attr(_attribute_key(mpi))) is None:
        comm.Set_attr(_attribute_key(mpi), known := MpiTransport(comm))
        atexit.register(_close_all)
    return known


@functools.cache
def _attribute_key(mpi: Any) -> int:
    return mpi.Comm.Create_keyval()


class MpiTransport(Transport):
    """Whoever makes one must close it before Python ends. `drain` waits for programs in the background."""

    def __init__(self, comm: Any, drain: Callable[[], None] = lambda: None) -> None:
        mpi, self._drain = job.library(), drain
        job.end_on_uncaught_errors()
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise HlowError("hlow needs MPI_THREAD_MULTIPLE: leave mpi4py.rc.thread_level at 'multiple'")
        self._mpi, self._comm = mpi, comm.Dup()  # so that no message meets one of the user's
        self._comm.Set_errhandler(mpi.ERRORS_RETURN)
        self.process, self.size = comm.rank, comm.size
        seat = neighbours.own_seat()
        threads.limit_default(neighbours.share(seat, self._comm.allgather(seat)))

        self._code = mpi_links.library(mpi)
        block = mpi.BYTE.Create_contiguous(_BLOCK_BYTES).Commit()
        self._network = Network.ctype()(comm=self._comm.handle, block=block.handle, block_bytes=_BLOCK_BYTES)
        self._others = [process for process in range(self.size) if process != self.process]
        self._traffic = {
            process: Traffic.ctype()(its_sends=_UNKNOWN, its_receives=_UNKNOWN) for process in self._others
        }
        self._links: dict[tuple[Place, Place], Any] = {}
        self._most_devices = math.isqrt(mpi.COMM_WORLD.Get_attr(mpi.TAG_UB))
        self._reported: dict[str, Place] = {}
        self._gatherings = 0
        self._last_gatherings: dict[int, int] = {}  # of the processes that have left
        self._farewells: list[Any] | None = None  # the requests that send this process's
        self._listener = threading.Thread(target=self._listen, name="hlow MPI", daemon=True)
        self._listener.start()
        _close_before_finalising(mpi)
        _open.append(self)

    def link(self, own: Place, peer: Place) -> int:
        if max(own.device, peer.device) >= self._most_devices:
            raise HlowError(f"this MPI library has tags for only {self._most_devices} devices in a process")
        record = MpiLink.ctype()(
            **{name: self._code.address(f"hlow_mpi_{name}") for name in Link.FIELDS},
            network=ctypes.addressof(self._network),
            traffic=ctypes.addressof(self._traffic[peer.process]),
            peer=peer.process,
            send_tag=self._tag(own, peer),
            receive_tag=self._tag(peer, own),
        )
        return ctypes.addressof(self._links.setdefault((own, peer), record))

    def _tag(self, sender: Place, receiver: Place) -> int:
        """MPI keeps the order of the messages that have one tag."""
        return FAREWELL_TAG + 1 + sender.device * self._most_devices + receiver.device

    def allgather(self, value: object) -> list[Any]:
        """As mpi4py's, but it raises if a process has left."""
        self._gatherings += 1
        arrivals = self._comm.Ibarrier()
        while not arrivals.Test():
            for process, last in self._last_gatherings.copy().items():
                if last < self._gatherings:
                    raise HlowError(f"process {process} has exited, and the others cannot go on without it")
            time.sleep(_GATHERING_NAP_SECONDS)
        return self._comm.allgather(value)

    def fail(self, own: Place, error: BaseException | None) -> None:
        """Catching the error could not help: the others' messages would meet those of the next program."""
        try:
            if error is None or isinstance(error, HlowError):
                cause = f"{self.complaint(own) or error or 'its program was stopped'}\n"
            else:
                cause = "".join(traceback.format_exception(error))
            if self._reported.setdefault(cause, own) is own:  # Its devices often fail alike.
                sys.stderr.write(f"hlow: process {self.process} ends the job: {cause}")
        finally:
            job.end(1)

    def complaint(self, own: Place) -> str | None:
        for process, counts in self._traffic.items():
            if counts.sends > counts.its_receives or counts.receives > counts.its_sends:
                return f"process {process} has exited, and will take no part in this collective"
        if self._farewells is not None:
            return "this process has already left the job"
        if code := self._network.error:
            if self._mpi.Get_error_class(code) == self._mpi.ERR_TRUNCATE:
                return "a message has the wrong length, so the processes are not running the same collectives"
            return f"MPI has failed: {self._mpi.Get_error_string(code)}"
        return None

    def _call(self, name: str) -> int:
        function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._code.address(f"hlow_mpi_{name}"))
        return function(ctypes.addressof(self._network))

    def _listen(self) -> None:
        """Keeps messages moving, until all the others have left. Then none can be on its way."""
        counts, status = np.zeros(3, np.int64), self._mpi.Status()
        for _ in self._others:
            if (outcome := self._call("progress")) != Outcome.DONE:
                if outcome == Outcome.BROKEN:
                    self.fail(Place(self.process, 0), None)
                return
            # Over UCX's TCP, MPICH 5.0 has hung in a receive from any source that a probe had matched.
            self._comm.Probe(self._mpi.ANY_SOURCE, FAREWELL_TAG, status)
            self._comm.Recv(counts, status.source, FAREWELL_TAG)
            traffic = self._traffic[status.source]
            traffic.its_sends, traffic.its_receives, self._last_gatherings[status.source] = counts.tolist()

    def say_farewell(self) -> None:
        """No program of this process may post a message after this."""
        if self in _open and self._farewells is None:
            self._drain()
            self._farewells = []
            for process, traffic in self._traffic.items():
                counts = np.array([traffic.sends, traffic.receives, self._gatherings], np.int64)
                self._farewells.append(self._comm.Isend(counts, process, FAREWELL_TAG))

    def close(self) -> None:
        """Waits for the others' farewells, as MPI_Finalize would wait for them."""
        if self in _open:
            self.say_farewell()
            self._listener.join()
            self._call("close")
            self._mpi.Request.Waitall(self._farewells)
            _open.remove(self)


def _close_all(*_: object) -> None:
    for transport in _open:
        transport.say_farewell()  # All come first, as another rank may close them in another order.
    for transport in list(_open):
        transport.close()


@functools.cache
def _close_before_finalising(mpi: Any) -> None:
    """A script's own `MPI.Finalize` first deletes this attribute. mpi4py's comes after Python has gone."""
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_close_all), True)
