"""The link between two devices of one process. A message is one copy, from the sender's buffer.

Whichever device first waits for a message with both ends posted makes that copy. So nobody waits for a peer
to do more than post, and the device that is ahead does the work.

A device touches its peer's messages only under a channel's lock, having seen that the peer has not stopped,
or while it is counted as copying. So one that stops need only take each lock, and outlast the copies.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.communicator import Link, Message, Outcome
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Unit, Value
from hlow.kernel.render import llvm
from hlow.kernel.structs import Field, Inline, Struct
from hlow.target import cpu
from hlow.toolchain import native

# A wait spins for some microseconds, then offers its core to others, since devices may outnumber cores.
# Only after a millisecond or more does it sleep, so that waking late adds little to the wait.
_SPINS, _YIELDS, _NAPS = 1 << 8, 1 << 12, 1 << 5
_NAP_MICROSECONDS = 100

_UNMATCHED, _MATCHED, _CLAIMED, _COPIED = range(4)


class _Posted(Struct):
    """A message's state."""

    stage = Inline(I64)
    other = Field(POINTER)  # the next message in the queue, and once it is matched, its other end
    is_send = Field(I64)


class Channel(Struct):
    """For the messages from one device to another. It starts as zeros, and fills a pair of cache lines."""

    lock = Inline(I64)
    copying = Inline(I64)  # the number of copies under way
    # The queue of unmatched messages, which are all sends or all receives.
    first = Field(POINTER)
    last = Field(POINTER)
    padding = Inline(I64, 12)


class MemoryLink(Link):
    outgoing = Field(POINTER)  # a `Channel`, like the next
    incoming = Field(POINTER)
    peer_is_stopped = Field(POINTER)  # in its communicator

    def channel(self, is_send: Value) -> Channel:
        return Channel(self.b, self.b.select(is_send.ne(0), self.outgoing, self.incoming))

    def has_lost_peer(self) -> Value:
        return self.b.atomic_load(I64, self.peer_is_stopped).ne(0)


def _state(message: Message) -> _Posted:
    return _Posted(message.b, message.state)


def _pause(b: Builder, turn: Value) -> None:
    with b.if_(turn < _SPINS):
        if b.machine.triple.startswith("x86"):
            b.call_intrinsic("llvm.x86.sse2.pause", VOID)
    with b.else_():
        with b.if_(turn < _SPINS + _YIELDS):
            b.call_c("sched_yield", I32)
        with b.else_():
            b.call_c("usleep", I32, b.constant(_NAP_MICROSECONDS, I32))


@contextmanager
def _patiently(b: Builder) -> Iterator[Value]:
    """A loop that pauses ever longer between its turns, and yields the number of each."""
    turn = b.variable(0)
    with b.forever():
        yield turn.get()
        _pause(b, turn.get())
        turn.set(turn.get() + 1)


@contextmanager
def _locked(channel: Channel) -> Iterator[None]:
    b = channel.b
    with _patiently(b):
        b.leave_if(b.atomic("xchg", channel.lock, b.constant(1)).eq(0))
    yield
    b.atomic("xchg", channel.lock, b.constant(0))


def _set_stage(message: Message, stage: int) -> None:
    message.b.atomic("xchg", _state(message).stage, message.b.constant(stage))


def _post(unit: Unit, is_send: bool) -> Function:
    b = Builder(unit, "post", [POINTER, POINTER], I32)
    link, message = MemoryLink(b, b.parameters[0]), Message(b, b.parameters[1])
    channel, result = link.channel(b.constant(is_send)), b.variable(Outcome.DONE, I32)
    _state(message).is_send = int(is_send)
    with _locked(channel):
        with b.if_(link.has_lost_peer()):
            result.set(Outcome.PEER_FAILED)
        with b.else_():
            _match_or_queue(channel, message)
    b.return_(result.get())
    return b.function


def _match_or_queue(channel: Channel, message: Message) -> None:
    b, own = channel.b, _state(message)
    first = Message(b, channel.first)
    with b.if_(first.base.eq(0)):
        channel.first = channel.last = message.base
    with b.else_():
        with b.if_(_state(first).is_send.eq(own.is_send)):
            _state(Message(b, channel.last)).other = message.base
            channel.last = message.base
        with b.else_():
            channel.first = _state(first).other
            own.other, _state(first).other = first.base, message.base
            _set_stage(message, _MATCHED)
            _set_stage(first, _MATCHED)


def _wait(unit: Unit) -> Function:
    b = Builder(unit, "wait", [POINTER, POINTER], I32)
    link, message = MemoryLink(b, b.parameters[0]), Message(b, b.parameters[1])
    own = _state(message)
    channel = link.channel(own.is_send)
    with _patiently(b) as turn:
        # In this order, since a peer that finishes its run copies the message first and stops afterwards.
        is_alone = link.has_lost_peer()
        stage = b.atomic_load(I64, own.stage)
        b.return_if(stage.eq(_COPIED), Outcome.DONE)
        b.return_if(is_alone & stage.ne(_CLAIMED), Outcome.PEER_FAILED)
        with b.if_(stage.eq(_MATCHED)), b.if_(_claim(link, channel, message)):
            b.return_(_copy(channel, message))
        b.return_if(turn.eq(_SPINS + _YIELDS + _NAPS), Outcome.PENDING)
    b.return_(Outcome.BROKEN)
    return b.function


def _claim(link: MemoryLink, channel: Channel, message: Message) -> Value:
    """Whether this device is the one to copy."""
    b, own = link.b, _state(message)
    with _locked(channel):
        is_ours = ~link.has_lost_peer() & b.atomic_load(I64, own.stage).eq(_MATCHED)
        with b.if_(is_ours):
            b.atomic("add", channel.copying, b.constant(1))
            _set_stage(message, _CLAIMED)
            _set_stage(Message(b, own.other), _CLAIMED)
    return is_ours


def _copy(channel: Channel, message: Message) -> Value:
    b, own = channel.b, _state(message)
    other, is_send = Message(b, own.other), own.is_send.ne(0)
    agrees = message.nbytes.eq(other.nbytes)
    with b.if_(agrees):
        here, there = message.data, other.data
        b.copy(b.select(is_send, there, here), b.select(is_send, here, there), message.nbytes)
        _set_stage(other, _COPIED)
    with b.else_():
        _set_stage(other, _UNMATCHED)  # The peer waits until this device has stopped.
    b.atomic("sub", channel.copying, b.constant(1))
    return b.select(agrees, b.constant(Outcome.DONE, I32), Outcome.MISMATCH)


def _abandon(unit: Unit) -> Function:
    """The device's own `is_stopped` is set by now."""
    b = Builder(unit, "abandon", [POINTER])
    link = MemoryLink(b, b.parameters[0])
    with b.loop(0, 2) as is_send:
        channel = link.channel(is_send)
        with _locked(channel):
            pass
        with _patiently(b):
            b.leave_if(b.atomic_load(I64, channel.copying).eq(0))
    return b.function


@functools.cache
def _library() -> native.Library:
    unit = Unit(cpu.host())
    functions = _post(unit, True), _post(unit, False), _wait(unit), _abandon(unit)
    names = [f"hlow_memory_{name}" for name in Link.FIELDS]
    text = llvm.render([function.named(name) for function, name in zip(functions, names)], unit.machine)
    return native.Library(native.to_object(text, unit.machine), names)


def functions() -> tuple[native.Library, dict[str, int]]:
    """The fields of a `Link`, and what must be kept for as long as they are used."""
    library = _library()
    return library, {name: library.address(f"hlow_memory_{name}") for name in Link.FIELDS}
