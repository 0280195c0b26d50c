"""The native side of the link between processes: MPI's non-blocking sends and receives.

Handles are ints in MPICH and pointers in Open MPI, so the code is made for the library that is loaded.

MPI moves a message only while some thread is inside it. So each process has a thread in `progress`, which
polls between naps while the devices compute.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from hlow.codegen.communicator import Link, Message, Outcome
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F64, I32, I64, POINTER, Function, Operand, Unit, Value
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field, Inline, Struct
from hlow.target import cpu
from hlow.toolchain import native

FAREWELL_TAG = 0

_CALLED = ("Isend", "Irecv", "Test", "Get_count", "Iprobe", "Wtime")
_STATUS_WORDS = 16  # room for any library's MPI_Status
_PARTS = 2  # MPI counts in 32 bits, so a message goes as its whole blocks and then the bytes left over.

# A wait polls, and soon offers its core between polls, since ranks may outnumber cores. A round of these
# takes a millisecond or two. The nap after it grows with the rounds, so it adds about 1 % to the wait.
_POLLS_BEFORE_YIELDING, _POLLS_IN_A_ROUND = 1 << 7, 1 << 12
_NAP_MICROSECONDS_A_ROUND, _LONGEST_WAITING_NAP = 20, 2000

# The naps of `progress`, in microseconds. It never stops, as a send may finish with bytes still queued.
_SHORTEST_NAP, _LONGEST_NAP_IN_FLIGHT, _LONGEST_NAP = 100, 1000, 20_000
_POLLS_IN_A_BURST = 64  # MPICH takes one cell of shared memory in a poll, and has 64.
_NOISE_NANOSECONDS = 20_000  # what cold caches add to a burst that finds nothing to do


class Network(Struct):
    """What all the links over one MPI communicator share."""

    comm = Field(I64)  # a handle, like the next
    block = Field(I64)  # the datatype of `block_bytes` bytes
    block_bytes = Field(I64)
    error = Field(I64)  # the last code that MPI has failed with
    is_closed = Inline(I64)  # From then on, nothing here enters MPI.
    callers = Inline(I64)  # threads that may be inside MPI
    in_flight = Inline(I64)  # messages posted, and not yet waited for

    def enter(self) -> Value:
        """Whether MPI may be called. Either way, `leave` must follow."""
        self.b.atomic("add", self.callers, self.b.constant(1))
        return self.b.atomic_load(I64, self.is_closed).eq(0)

    def leave(self) -> None:
        self.b.atomic("sub", self.callers, self.b.constant(1))


class Traffic(Struct):
    """The counts of messages between this process and another."""

    sends = Inline(I64)
    receives = Inline(I64)
    # The other's own counts, from its farewell. Until then they are larger than any count.
    its_sends = Inline(I64)
    its_receives = Inline(I64)

    def is_forsaken(self) -> Value:
        """Whether something was posted here that the other has left without meeting."""
        sends, receives, its_sends, its_receives = (
            self.b.atomic_load(I64, self.address(field)) for field in self.FIELDS.values()
        )
        return (sends > its_receives) | (receives > its_sends)


class MpiLink(Link):
    network = Field(POINTER)
    traffic = Field(POINTER)
    peer = Field(I32)  # its process's rank
    send_tag = Field(I32)
    receive_tag = Field(I32)


class _Posted(Struct):
    """A message's state."""

    requests = Inline(I64, _PARTS)
    parts_done = Field(I64)
    is_send = Field(I64)
    rounds = Field(I64)  # of waiting


class _Calls:
    """Emits calls of the loaded library."""

    def __init__(self, b: Builder, mpi: Any, network: Value) -> None:
        self.b, self.mpi, self.network = b, mpi, Network(b, network)

    def handle(self, word: Value) -> Value:
        return self.b.resize(word, I32 if self.mpi._sizeof(self.mpi.Comm) == 4 else I64, False)

    def part(self, message: Message, part: Value) -> tuple[Value, Value, Value]:
        """Its address, count and datatype. One whose count is zero is not sent."""
        b, is_blocks = self.b, part.eq(0)
        blocks = b.op("udiv", message.nbytes, self.network.block_bytes)
        rest = blocks * self.network.block_bytes
        return (
            b.offset(message.data, b.select(is_blocks, b.constant(0), rest)),
            b.resize(b.select(is_blocks, blocks, message.nbytes - rest), I32, False),
            self.handle(b.select(is_blocks, self.network.block, self.mpi.BYTE.handle)),
        )

    def give(self, outcome: Operand) -> None:
        self.network.leave()
        self.b.return_(outcome)

    def checked(self, name: str, *arguments: Value) -> None:
        code = self.b.call_c(f"MPI_{name}", I32, *arguments)
        with self.b.if_(code.ne(0), unlikely=True):
            self.network.error = self.b.resize(code, I64, True)
            self.give(Outcome.BROKEN)

    def nanoseconds(self) -> Value:
        return self.b.cast("fptosi", self.b.call_c("MPI_Wtime", F64) * 1e9, I64)


def _link_function(unit: Unit, name: str, mpi: Any) -> tuple[_Calls, MpiLink, Message]:
    """The start of one, which must return through `give`."""
    b = Builder(unit, name, [POINTER, POINTER], I32)
    link, message = MpiLink(b, b.parameters[0]), Message(b, b.parameters[1])
    calls = _Calls(b, mpi, link.network)
    with b.if_(~calls.network.enter(), unlikely=True):
        calls.give(Outcome.PEER_FAILED)
    return calls, link, message


def _post(unit: Unit, mpi: Any, is_send: bool) -> Function:
    calls, link, message = _link_function(unit, "post", mpi)
    b, network = calls.b, calls.network
    state, traffic = _Posted(b, message.state), Traffic(b, link.traffic)
    state.is_send = int(is_send)
    b.atomic("add", traffic.sends if is_send else traffic.receives, b.constant(1))
    b.atomic("add", network.in_flight, b.constant(1))
    name, tag = ("Isend", link.send_tag) if is_send else ("Irecv", link.receive_tag)
    with b.loop(0, _PARTS) as part:
        data, count, datatype = calls.part(message, part)
        with b.if_(count.ne(0)):
            request = b.offset(state.requests, part, I64)
            calls.checked(name, data, count, datatype, link.peer, tag, calls.handle(network.comm), request)
    calls.give(Outcome.DONE)
    return b.function


def _wait(unit: Unit, mpi: Any) -> Function:
    calls, link, message = _link_function(unit, "wait", mpi)
    b, state = calls.b, _Posted(calls.b, message.state)
    flag, received, status = b.local(I32), b.local(I32), b.local(I64, _STATUS_WORDS)
    with b.loop(0, _POLLS_IN_A_ROUND) as polls:
        part = state.parts_done
        with b.if_(part.eq(_PARTS)):
            b.atomic("sub", calls.network.in_flight, b.constant(1))
            calls.give(Outcome.DONE)
        _, count, datatype = calls.part(message, part)
        with b.if_(count.eq(0)):
            state.parts_done = part + 1
        with b.else_():
            calls.checked("Test", b.offset(state.requests, part, I64), flag, status)
            with b.if_(b.load(I32, flag).ne(0)):
                state.parts_done = part + 1
                with b.if_(state.is_send.eq(0)):  # MPI itself refuses only a message that is too long.
                    calls.checked("Get_count", status, datatype, received)
                    with b.if_(b.load(I32, received).ne(count), unlikely=True):
                        calls.give(Outcome.MISMATCH)
            with b.else_(), b.if_(polls > _POLLS_BEFORE_YIELDING):
                with b.if_(Traffic(b, link.traffic).is_forsaken(), unlikely=True):
                    calls.give(Outcome.PEER_FAILED)
                b.call_c("sched_yield", I32)
    calls.network.leave()
    state.rounds += 1
    _nap(b, b.op("smin", state.rounds * _NAP_MICROSECONDS_A_ROUND, _LONGEST_WAITING_NAP))
    b.return_(Outcome.PENDING)
    return b.function


def _nap(b: Builder, microseconds: Value) -> None:
    b.call_c("usleep", I32, b.resize(microseconds, I32, False))


def _close(unit: Unit) -> Function:
    """f(network). Once it returns, this process moves no more of its messages."""
    b = Builder(unit, "close", [POINTER])
    network = Network(b, b.parameters[0])
    b.atomic("xchg", network.is_closed, b.constant(1))
    with b.forever():
        b.leave_if(b.atomic_load(I64, network.callers).eq(0))
        _nap(b, b.constant(_SHORTEST_NAP))
    return b.function


def _abandon(unit: Unit, close: Function) -> Function:
    """MPI cannot take back a send, so the whole network stops, and the transport then ends the job."""
    b = Builder(unit, "abandon", [POINTER])
    b.call(close, MpiLink(b, b.parameters[0]).network)
    return b.function


def _progress(unit: Unit, mpi: Any) -> Function:
    """f(network) polls until a farewell has come, and gives `DONE`, or until the network closes or fails."""
    b = Builder(unit, "progress", [POINTER], I32)
    calls = _Calls(b, mpi, b.parameters[0])
    network, flag, status = calls.network, b.local(I32), b.local(I64, _STATUS_WORDS)
    anyone, tag = b.constant(mpi.ANY_SOURCE, I32), b.constant(FAREWELL_TAG, I32)
    nap, quickest = b.variable(_SHORTEST_NAP), b.variable(1 << 40)
    with b.forever():
        with b.if_(~network.enter()):
            calls.give(Outcome.PEER_FAILED)
        is_in_flight = b.atomic_load(I64, network.in_flight).ne(0)
        # A device that waits does its own polling.
        is_needed = is_in_flight & b.atomic_load(I64, network.callers).eq(1)
        start = calls.nanoseconds()
        with b.loop(0, b.select(is_needed, b.constant(_POLLS_IN_A_BURST), 1)):
            calls.checked("Iprobe", anyone, tag, calls.handle(network.comm), flag, status)
            with b.if_(b.load(I32, flag).ne(0)):
                calls.give(Outcome.DONE)
        taken = calls.nanoseconds() - start
        network.leave()

        # MPI does not say whether a poll moved anything, but one that did takes longer.
        with b.if_(is_needed):
            quickest.set(b.op("smin", quickest.get(), taken))
        with b.if_(is_needed & (taken > 2 * quickest.get() + _NOISE_NANOSECONDS)):
            nap.set(_SHORTEST_NAP)
        with b.else_():
            longest = b.select(is_in_flight, b.constant(_LONGEST_NAP_IN_FLIGHT), _LONGEST_NAP)
            nap.set(b.op("smin", nap.get() + (nap.get() >> 1), longest))
            _nap(b, nap.get())
    b.return_(Outcome.BROKEN)
    return b.function


@functools.cache
def library(mpi: Any) -> native.Library:
    """For mpi4py's `MPI`. It has `hlow_mpi_` and each field of a `Link`, `close` or `progress`."""
    unit = Unit(cpu.host())
    close = _close(unit)
    functions = {
        "send": _post(unit, mpi, True),
        "receive": _post(unit, mpi, False),
        "wait": _wait(unit, mpi),
        "abandon": _abandon(unit, close),
        "close": close,
        "progress": _progress(unit, mpi),
    }
    named = {f"hlow_mpi_{name}": function for name, function in functions.items()}
    text = llvm.render([function.named(name) for name, function in named.items()], unit.machine)
    loaded = ctypes.CDLL(mpi.__file__)  # Its dependencies are searched too.
    imports = {
        f"MPI_{name}": ctypes.cast(loaded[f"MPI_{name}"], ctypes.c_void_p).value or 0 for name in _CALLED
    }
    return native.Library(native.to_object(text, unit.machine), named, imports)
