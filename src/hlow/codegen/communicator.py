"""What a program's kernels and the links between devices agree on.

A device has a `Communicator`, which holds its rank and a `Link` to each other rank. Only the thread that runs
the device's program calls its links, and without the GIL. The rules:

- `send` and `receive` post a `Message`, and never block.
- From one device to another, the nth message sent meets the nth received. Their lengths are equal and not
  zero. No device has a link to itself.
- Until `wait` has given `DONE` for it, a message stays where it is and belongs to the link. So does the
  memory that it names, though the program may read what it is sending.
- Messages are waited for in any order. A wait ends, at the latest, once the peer has posted its end and
  is itself waiting for something.
- A run that stops early calls `abandon` on every link, before any of its memory is freed.
"""

from __future__ import annotations

from enum import IntEnum

from hlow.codegen.kernels import External
from hlow.kernel.ir import I32, I64, POINTER, VOID, Value
from hlow.kernel.structs import Field, Inline, Struct

PROVIDER = "communicator"


def thread_key(devices: int) -> External:
    """Under this, `pthread_getspecific` gives a thread's `Communicator`, which must be this large."""
    return External(PROVIDER, str(devices))


class Outcome(IntEnum):
    """What `send`, `receive` and `wait` return. The failures become the status of the run."""

    DONE = 0  # from `send` and `receive`: it is posted
    PENDING = 3  # only from `wait`, after a few milliseconds, so that the run can be interrupted
    PEER_FAILED = 4  # the peer has stopped, and the message will never complete
    MISMATCH = 5  # the two ends differ in length, so the devices are not running the same program
    BROKEN = 6  # the link itself has failed


class Message(Struct):
    """It fills a cache line."""

    data = Field(POINTER)
    nbytes = Field(I64)
    state = Inline(I64, 6)  # the link's own, and zeros when the message is posted


class Link(Struct):
    """One device's way to one peer. Each kind of link adds its own fields."""

    send = Field(POINTER)  # i32 f(link, message), like the next two
    receive = Field(POINTER)
    wait = Field(POINTER)
    # void f(link), or null. Once it has returned, nothing touches this device's messages or their memory.
    abandon = Field(POINTER)


class Communicator(Struct):
    rank = Field(I64)
    size = Field(I64)
    is_stopped = Inline(I64)  # Any thread may set it. The run then gives up at its next wait.
    links = Inline(POINTER, 0)  # by rank, with null for its own

    def link(self, peer: Value) -> Link:
        return Link(self.b, self.b.load(POINTER, self.links, peer))

    def abandon(self) -> None:
        b = self.b
        b.atomic("xchg", self.is_stopped, b.constant(1))
        with b.loop(0, self.size) as peer, b.if_(peer.ne(self.rank)):
            link = self.link(peer)
            with b.if_(link.abandon.ne(0)):
                b.call_pointer(link.abandon, VOID, link.base)


def outcome(function: Value, link: Link, message: Message) -> Value:
    """Calls the link's `send`, `receive` or `wait`."""
    return link.b.call_pointer(function, I32, link.base, message.base)
