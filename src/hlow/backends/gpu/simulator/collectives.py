"""What a thread does with others: barriers, shuffles and matrix instructions, as the PTX ISA defines them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlow.backends.gpu.simulator import fibres
from hlow.backends.gpu.simulator.state import PAYLOAD_BYTES, Fault, Runtime, ThreadStatus
from hlow.kernel.ir import F32, I16, I32, I64, POINTER, Function, Unit, Value


def barrier(unit: Unit) -> Function:
    b = Runtime(unit, "barrier", [])
    fibres.suspend(b, ThreadStatus.AT_BARRIER)
    return b.function


def trap(unit: Unit) -> Function:
    b = Runtime(unit, "trap", [])
    fibres.abort(b, Fault.TRAP)
    return b.function


def after_atomic(unit: Unit) -> Function:
    """(whether it wrote). A thread that only reads may be waiting for another."""
    b = Runtime(unit, "after_atomic", [I64])
    wrote = b.parameters[0].ne(0)
    with b.if_(wrote):
        b.state.idle_rounds = 0
    with b.if_(~wrote | b.state.cooperative.ne(0)):
        fibres.suspend(b, ThreadStatus.PAUSED)
    return b.function


def _offered_by(b: Runtime, lane: Value) -> Value:
    return b.offset(b.state.exchange, lane * PAYLOAD_BYTES)


def _lane(b: Runtime) -> Value:
    return b.state.thread_id & b.state.warp - 1


def shuffle(unit: Unit) -> Function:
    """(word, lane) -> the word of that lane."""
    b = Runtime(unit, "shuffle", [I32, I32], I32)
    word, lane = b.parameters
    b.store(word, b.thread.payload)
    fibres.suspend(b, ThreadStatus.AT_EXCHANGE)
    b.return_(b.load(I32, _offered_by(b, b.resize(lane, I64, False) & b.state.warp - 1)))
    return b.function


def load_matrices(unit: Unit) -> Function:
    """ldmatrix.m8n8.x4: (this lane's row, whether transposed, where to put four words)."""
    b = Runtime(unit, "load_matrices", [POINTER, I64, POINTER])
    row, transposed, words = b.parameters
    b.copy(b.thread.payload, row, 16)
    fibres.suspend(b, ThreadStatus.AT_EXCHANGE)
    lane = _lane(b)
    with b.loop(0, 8) as element:
        along, across = lane >> 2, (lane & 3) * 2 + (element & 1)
        flip = transposed.ne(0)
        source = _offered_by(b, (element >> 1) * 8 + b.select(flip, across, along))
        b.store(b.load(I16, source, b.select(flip, along, across)), words, element)
    return b.function


# The fragments of mma.m16n8k16: (groupID, threadID_in_group, i) -> the row and column of a_i, b_i or c_i.
def _a_element(group: int, member: int, i: int) -> tuple[int, int]:
    return group + (0 if i in (0, 1, 4, 5) else 8), member * 2 + (i & 1) + (0 if i < 4 else 8)


def _b_element(group: int, member: int, i: int) -> tuple[int, int]:
    return member * 2 + (i & 1) + (0 if i < 2 else 8), group


def _c_element(group: int, member: int, i: int) -> tuple[int, int]:
    return group + (0 if i < 2 else 8), member * 2 + (i & 1)


def _owners(element: Callable[[int, int, int], tuple[int, int]], first: int, count: int) -> dict[tuple, int]:
    """(row, column) -> which float of the exchange holds it."""
    return {
        element(lane >> 2, lane % 4, i): lane * PAYLOAD_BYTES // 4 + first + i
        for lane in range(32)
        for i in range(count)
    }


def mma(unit: Unit) -> Function:
    """mma.m16n8k16 on sixteen floats: a0 to a7, b0 to b3, and c0 to c3, which become the result."""
    lefts, rights = _owners(_a_element, 0, 8), _owners(_b_element, 8, 4)
    results = [_c_element(lane >> 2, lane % 4, i) for lane in range(32) for i in range(4)]
    factors = [[(lefts[row, k], rights[k, column]) for k in range(16)] for row, column in results]
    b = Runtime(unit, "mma", [POINTER])
    (fragments,) = b.parameters
    b.copy(b.thread.payload, fragments, PAYLOAD_BYTES)
    fibres.suspend(b, ThreadStatus.AT_EXCHANGE)
    table = b.offset(b.table(np.array(factors, np.int16).tobytes()), _lane(b) * (4 * 16 * 2), I16)
    with b.loop(0, 4) as i:
        total = b.variable(b.load(F32, fragments, i + 12))
        with b.loop(i * 32, i * 32 + 32, 2) as pair:
            x, y = (b.load(F32, b.state.exchange, b.load(I16, table, pair + n)) for n in (0, 1))
            total.set(total.get() + x * y)
        b.store(total.get(), fragments, i + 12)
    return b.function
