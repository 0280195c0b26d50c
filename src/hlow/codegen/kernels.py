"""What code generation makes of one HLO node."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from hlow.hlo import dtypes, ops, sizes
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ceil_div, leaves
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, VOID, Function, Type, Unit, Value
from hlow.schedule.base import MEMO_BYTES, Schedule, Tasks, Workspace
from hlow.target.machine import MOST_CORES

THREAD_BITS = MOST_CORES.bit_length()


def clear_memo(b: Builder, scratch: Value) -> None:
    b.store(b.constant(0, I64.times(MEMO_BYTES // 8)), scratch)


@dataclass(eq=False)
class Table:
    """Constant data. Launches that share it must name the same object."""

    data: np.ndarray[Any, Any]


class External(NamedTuple):
    """An address that is looked up when the program is loaded: `provider` knows it as `name`."""

    provider: str
    name: str


class Status(NamedTuple):
    """An i32 that is zero while all is well. The program stops after a kernel that sets it."""


@dataclass(frozen=True)
class Sizes:
    """The i32 values of a padded module's symbols."""


Resource = Workspace | Table | External | Status | Sizes


class Launch(NamedTuple):
    """Runs function(buffers, task, scratch) for each task, in any order and on any thread."""

    function: Function
    tasks: int = 1
    cycles: float = 0  # a rough estimate, for all tasks together
    # Where sizes vary, the two above are for the bounds. This then takes what `function` does, and gives the
    # real number of tasks, and in the low `THREAD_BITS` the most threads that they pay for.
    counter: Function | None = None
    streams: int | None = None  # an operand that the tasks read from its start to its end


LaunchT = TypeVar("LaunchT")


class Kernel(Generic[LaunchT]):
    """Launches that run in turn. Their buffers are the operands' arrays, the results', then the resources.

    Arrays are row-major and aligned to their element. The first resources are the schedule's workspaces.
    """

    def __init__(self, unit: Unit, node: Node, schedule: Schedule) -> None:
        assert len({each.name for each in schedule.workspaces}) == len(schedule.workspaces)
        self.unit, self.node = unit, node
        self.operand_count = sum(len(leaves(operand.shape)) for operand in node.operands)
        self.array_count = self.operand_count + len(leaves(node.shape))
        self.launches: list[LaunchT] = []
        self.resources: list[Resource] = list(schedule.workspaces)
        self.scratch_bytes = 0  # for each of a CPU's threads, after the memo
        # The buffers that a schedule knows by name: a fusion's operands and results, and any workspaces.
        arrays = schedule.nests.operands + schedule.nests.results if schedule.nests else []
        self.places = {array.name: n for n, array in enumerate(arrays)}
        self.places |= {each.name: n for n, each in enumerate(schedule.workspaces, self.array_count)}


CpuKernel = Kernel[Launch]


def _orders_f16_nans(node: Node) -> bool:
    if node.op is ops.COMPARE:
        return node.attrs["total_order"] and node.operands[0].dtype is dtypes.F16
    return any(_orders_f16_nans(inner) for callee in node.called for inner in callee.nodes)


class LaunchBuilder(Builder, ABC):
    """Builds the function of one launch of `kernel`, on any machine."""

    kernel: Kernel[Any]

    @cached_property
    def needs_nan_bits(self) -> bool:
        return _orders_f16_nans(self.kernel.node)

    @abstractmethod
    def buffer(self, place: int) -> Value: ...

    def operand(self, index: int) -> Value:
        return self.buffer(index)

    def result(self, index: int = 0) -> Value:
        return self.buffer(self.kernel.operand_count + index)

    def named(self, name: str) -> Value:
        return self.buffer(self.kernel.places[name])

    def resource(self, resource: Resource) -> Value:
        resources = self.kernel.resources
        if resource not in resources:
            resources.append(resource)
        return self.buffer(self.kernel.array_count + resources.index(resource))


class Task(LaunchBuilder):
    """What a CPU's thread runs."""

    def __init__(self, kernel: CpuKernel, name: str, result: Type = VOID) -> None:
        super().__init__(kernel.unit, name, [POINTER, I64, POINTER], result)
        self.kernel, self.function.origin = kernel, kernel.node
        self._buffers, self.number, self.memo = self.parameters
        self._start = self.mark()

    def buffer(self, place: int) -> Value:
        return self.load(POINTER, self._buffers, place, since=self._start)

    def size(self, size: int) -> Value | int:
        """The value of a `Size`. An int stays as it is."""
        if not isinstance(size, sizes.Size):
            return size

        def symbol(x: sizes.Symbol) -> Value:
            given = self.resize(self.load(I32, self.resource(Sizes()), x.place, since=self._start), I64, True)
            return self.clamp_index(given, x.low, x.high, True)  # No input may lead a loop out of its arrays.

        functions = {
            "//": self._floor_divide,
            "max": partial(self.op, "smax"),
            "min": partial(self.op, "smin"),
        }
        return sizes.fold(size, symbol, functions)

    def _floor_divide(self, a: Value | int, b: Value | int) -> Value:
        a, divisor = self.coerce(a, I64), self.op("smax", self.coerce(b, I64), 1)
        sign = self.op("ashr", a, 63)  # For a negative a, ~(~a / b) rounds down.
        quotient = self.op("udiv", a ^ sign, divisor) ^ sign
        return quotient if isinstance(b, int) else self.select(b.eq(0), 0, quotient)

    def shared_function(self, build: Callable[..., Function], *options: Hashable) -> Function:
        """build(unit, *options), once for all the kernels that a process compiles."""
        return self.unit.shared((build, *options), lambda: build(self.unit, *options))

    def scratch(self, offset: int, nbytes: int = 0) -> Value:
        """Memory of this thread's own. Offset 0 is aligned to 64 bytes."""
        self.kernel.scratch_bytes = max(self.kernel.scratch_bytes, offset + nbytes)
        return self.offset(self.memo, MEMO_BYTES + offset)

    def launch(
        self, tasks: int = 1, cycles: float = 0, counter: Function | None = None, streams: int | None = None
    ) -> None:
        """Adds the finished function to the kernel. `cycles` estimates the work of all tasks together."""
        self.kernel.launches.append(Launch(self.function, tasks, cycles, counter, streams))

    @contextmanager
    def launch_each(self, tasks: Tasks) -> Iterator[Value]:
        """Yields the number of each piece, then launches the task, which must need nothing more."""
        pieces = tasks.pieces if tasks.live_pieces is None else self.size(tasks.live_pieces)
        if tasks.count <= 1:
            with self.loop(0, pieces) as piece:
                yield piece
        elif tasks.pieces_per_task == 1:
            yield self.number
        else:
            first = self.number * tasks.pieces_per_task
            with self.loop(first, self.op("smin", first + tasks.pieces_per_task, pieces)) as piece:
                yield piece
        if tasks.live_pieces is None or tasks.count <= 1:
            return self.launch(tasks.count, tasks.cycles)
        # There are several tasks only where each is worth a thread.
        live_tasks = ceil_div(tasks.live_pieces, tasks.pieces_per_task)
        self.launch(tasks.count, tasks.cycles, self.counter(live_tasks, threads=MOST_CORES))

    def counter(self, tasks: int, threads: int) -> Function:
        """A launch's `counter`, from two `Size`s."""
        b = Task(self.kernel, "count", I64)
        count, paid = (b.coerce(b.size(x), I64) for x in (tasks, threads))
        b.return_((count << THREAD_BITS) + b.clamp_index(paid, 1, MOST_CORES, True))
        return b.function
