"""What two ranks run to test the links between them: `link_ranks.py FOLDER CHECK...`."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from mpi4py import MPI

from hlow.codegen.communicator import Link, Message, Outcome
from hlow.runtime.communicators import Place
from hlow.runtime.communicators.mpi import transport_for

FOLDER, COMM = Path(sys.argv[1]), MPI.COMM_WORLD
RANK, OTHER = COMM.rank, 1 - COMM.rank
TRANSPORT = transport_for(COMM)
LINK_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


class Posted:
    def __init__(self, verb, array, own=0, peer=0):
        self.link, self.array = TRANSPORT.link(Place(RANK, own), Place(OTHER, peer)), array
        self.message = Message.ctype()(data=array.ctypes.data, nbytes=array.nbytes)
        assert self._call(verb) == Outcome.DONE

    def _call(self, verb):
        return LINK_FUNCTION(getattr(Link.at(self.link), verb))(self.link, ctypes.addressof(self.message))

    def outcome(self):
        while (outcome := self._call("wait")) == Outcome.PENDING:
            pass
        return outcome

    def finished(self):
        assert self.outcome() == Outcome.DONE
        return self.array


def until(condition):
    while not condition():
        time.sleep(0.005)


def devices():
    """Three threads here and two there, each with messages of many lengths, waited for in reverse."""
    counts, lengths = (3, 2), [1, 100_003, 7, 5000, 1 << 20, 2]

    def content(rank, sender, receiver, length):
        return np.random.default_rng([rank, sender, receiver, length]).integers(0, 256, length, np.uint8)

    def run(own):
        pairs = [(peer, length) for peer in range(counts[OTHER]) for length in lengths]
        sends = [Posted("send", content(RANK, own, peer, n), own, peer) for peer, n in pairs]
        receives = [Posted("receive", np.zeros(n, np.uint8), own, peer) for peer, n in pairs]
        for (peer, n), sent, received in reversed(list(zip(pairs, sends, receives))):
            assert np.array_equal(received.finished(), content(OTHER, peer, own, n))
            sent.finished()

    with ThreadPoolExecutor(counts[RANK]) as threads:
        list(threads.map(run, range(counts[RANK])))


def apart_from_the_user():
    theirs = np.zeros(1, np.int64)
    request = COMM.Irecv(theirs, MPI.ANY_SOURCE, MPI.ANY_TAG)
    sent, received = Posted("send", np.int64([5])), Posted("receive", np.zeros(1, np.int64))
    assert received.finished() == sent.finished() == 5
    COMM.Send(np.int64([9]), OTHER, 1)
    request.Wait()
    assert theirs == 9


def overlap():
    """The whole of a long message arrives while neither rank waits for it, or otherwise calls MPI."""
    numbers, arrived = np.arange(1, 1 << 21), FOLDER / "arrived"
    posted = Posted("receive", np.zeros_like(numbers)) if RANK else Posted("send", numbers)
    if RANK:
        until(posted.array.all)
        arrived.touch()
    until(arrived.exists)
    assert np.array_equal(posted.finished(), numbers)


def huge():
    """Over 2 GiB. The sender's pages are mostly never written, so they take no memory."""
    array = np.zeros((1 << 31) + 4099, np.uint8)
    places = np.sort([*range(5, len(array), 50_000_017), (1 << 31) - 1, 1 << 31, len(array) - 1])
    if not RANK:
        array[places] = np.arange(len(places)) + 1
    Posted("receive" if RANK else "send", array).finished()
    assert np.count_nonzero(array) == len(places) and array[places].tolist() == [*range(1, len(places) + 1)]


def wrong_lengths():
    for length, outcome in [(7, Outcome.MISMATCH), (9, Outcome.BROKEN)]:
        if RANK:
            assert Posted("receive", np.zeros(8, np.uint8)).outcome() == outcome
        else:
            Posted("send", np.ones(length, np.uint8)).finished()
    assert not RANK or "wrong length" in TRANSPORT.complaint(Place(RANK, 0))


def farewell():
    """What a rank sent before it left still arrives, and a wait for more fails. It must come last."""
    if not RANK:
        Posted("send", np.int64([3])).finished()
        TRANSPORT.say_farewell()
        (FOLDER / "left").touch()
        return MPI.Finalize()  # as some scripts do themselves
    until((FOLDER / "left").exists)
    assert Posted("receive", np.zeros(1, np.int64)).finished() == 3
    kept.append(Posted("receive", np.zeros(1, np.int64)))
    assert kept[0].outcome() == Outcome.PEER_FAILED
    assert "process 0 has exited" in TRANSPORT.complaint(Place(RANK, 0))


kept = []
for name in sys.argv[2:]:
    globals()[name]()
(FOLDER / f"done{RANK}").touch()
