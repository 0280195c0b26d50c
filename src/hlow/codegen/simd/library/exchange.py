"""Kernels that exchange blocks with other devices: one launch posts the messages, and one waits for them.

Each is a call of a shared function. A table says whom each rank talks to, so all ranks run the same code.
"""

from __future__ import annotations

import numpy as np

from hlow.codegen.communicator import Communicator, Link, Message, Outcome, outcome, thread_key
from hlow.codegen.kernels import CpuKernel, Status, Table, Task
from hlow.codegen.stopwatch import RunRecord, Stopwatch
from hlow.hlo import exchanges
from hlow.hlo.exchanges import Exchange
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Function, Unit, Value
from hlow.kernel.structs import Field, Inline, Struct
from hlow.schedule.simd.library.exchange import MESSAGES, ROOM_BYTES, Messages

_PENDING_CYCLES = 1 << 23  # about how long a link waits before it reports that


class _Route(Struct):
    """One rank's row of the table. The lists of ranks follow the rows, and are given in words."""

    position = Field(I64)  # in its group
    sources = Field(I64)
    source_count = Field(I64)
    targets = Field(I64)
    target_count = Field(I64)


class _InFlight(Message):
    link = Field(POINTER)
    padding = Inline(I64, (ROOM_BYTES - Message.SIZE) // 8 - 1)


class _Posted(Struct):
    """The kernel's workspace."""

    count = Field(I64)
    messages = Inline(I64, 0, word=ROOM_BYTES // 8)


def _routes(exchange: Exchange) -> np.ndarray:
    width = _Route.SIZE // 8
    routes, lists = [[0] * width for _ in range(exchange.devices)], list[int]()

    def listed(ranks: list[int]) -> tuple[int, int]:
        lists.extend(ranks)
        return width * exchange.devices + len(lists) - len(ranks), len(ranks)

    if exchange.kind == exchanges.PERMUTE:
        peers = [(list[int](), list[int]()) for _ in routes]
        for source, target in exchange.groups:
            peers[target][0].append(source)
            peers[source][1].append(target)
        routes = [[0, *listed(sources), *listed(targets)] for sources, targets in peers]
    else:
        for group in exchange.groups:
            members = listed(list(group))
            for position, rank in enumerate(group):
                routes[rank] = [position, *members, *members]
    return np.array([word for route in routes for word in route] + lists, np.int64)


def _abandon(unit: Unit) -> Function:
    b = Builder(unit, "abandon", [POINTER])
    Communicator(b, b.parameters[0]).abandon()
    return b.function


def _communicator(b: Builder, key: Value) -> Communicator:
    """The loader has checked that this thread has one, for the right number of devices."""
    return Communicator(b, b.call_c("pthread_getspecific", POINTER, b.cast("ptrtoint", key, I64)))


def _stop_unless_done(record: RunRecord, status: Value) -> None:
    with record.b.if_(status.ne(Outcome.DONE), unlikely=True):
        record.status = status
        record.b.return_()


def _post(unit: Unit, kind: str) -> Function:
    """f(run record, thread key, routes, workspace, what is sent, what is received, bytes in a block)"""
    b = Builder(unit, "post_messages", [*[POINTER] * 6, I64])
    run, key, table, workspace, sent, received, block = b.parameters
    record, communicator, posted = RunRecord(b, run), _communicator(b, key), _Posted(b, workspace)
    rank, count = communicator.rank, b.variable(0)
    route = _Route(b, table, rank)
    record.clean_up, record.to_clean = b.address_of(_abandon(unit)), communicator.base
    is_stopped = b.atomic_load(I64, communicator.is_stopped).ne(0)
    _stop_unless_done(record, b.select(is_stopped, b.constant(Outcome.PEER_FAILED, I32), Outcome.DONE))

    def post(how: Field, peer: Value, array: Value, number: Value | int) -> None:
        message, link = _InFlight(b, posted.messages, count.get()), communicator.link(peer)
        message.data, message.nbytes, message.link = b.offset(array, block * number), block, link.base
        for word in range(Message.state.count):
            b.store(b.constant(0), message.state, word)
        _stop_unless_done(record, outcome(how.read(link), link, message))
        count.set(count.get() + 1)

    def sent_to(position: Value) -> Value | int:
        """The number of the block."""
        if kind in (exchanges.SCATTER, exchanges.ALL_TO_ALL):
            return position
        return route.position if kind == exchanges.COMPLETE else 0

    copies_own = kind in (exchanges.GATHER, exchanges.ALL_TO_ALL)
    has_room_for_own = copies_own or kind == exchanges.COMPLETE
    # Receives go first, so that what arrives has somewhere to go.
    with b.loop(0, route.source_count) as n, b.if_((peer := b.load(I64, table, route.sources + n)).ne(rank)):
        post(Link.receive, peer, received, n if has_room_for_own else count.get())
    # Each device starts with the one after it, so that they do not all send to the same one at once.
    with b.loop(0, route.target_count) as turn:
        n = b.op("urem", route.position + turn, route.target_count)
        with b.if_((peer := b.load(I64, table, route.targets + n)).ne(rank)):
            post(Link.send, peer, sent, sent_to(n))
    posted.count = count.get()
    if copies_own:
        own = route.position
        b.copy(b.offset(received, block * own), b.offset(sent, block * sent_to(own)), block)
    return b.function


def _wait(unit: Unit) -> Function:
    """f(run record, thread key, workspace)"""
    b = Builder(unit, "wait_for_messages", [POINTER] * 3)
    run, key, workspace = b.parameters
    record, communicator, posted = RunRecord(b, run), _communicator(b, key), _Posted(b, workspace)
    with b.loop(0, posted.count) as n:
        message, status = _InFlight(b, posted.messages, n), b.variable(Outcome.DONE, I32)
        link = Link(b, message.link)
        with b.forever():
            status.set(outcome(link.wait, link, message))
            b.leave_if(status.get().ne(Outcome.PENDING))
            status.set(Outcome.PEER_FAILED)
            b.leave_if(b.atomic_load(I64, communicator.is_stopped).ne(0))
            stopwatch = Stopwatch(record)
            b.return_if(stopwatch.spend(_PENDING_CYCLES))
            stopwatch.close()
        _stop_unless_done(record, status.get())
    return b.function


def emit(kernel: CpuKernel, schedule: Messages) -> None:
    exchange = Exchange.of(kernel.node)
    key = thread_key(exchange.devices)
    if exchange.kind == exchanges.RANK:
        b = Task(kernel, "rank")
        b.store(b.resize(_communicator(b, b.resource(key)).rank, I32, False), b.result())
        return b.launch()
    b = Task(kernel, "post")
    sent = b.result() if exchange.kind == exchanges.COMPLETE else b.operand(0)
    context = b.resource(Status()), b.resource(key), b.resource(Table(_routes(exchange))), b.named(MESSAGES)
    b.call(b.shared_function(_post, exchange.kind), *context, sent, b.result(), schedule.block_bytes)
    b.launch()
    b = Task(kernel, "wait")
    b.call(b.shared_function(_wait), b.resource(Status()), b.resource(key), b.named(MESSAGES))
    b.launch()
