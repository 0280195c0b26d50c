"""The records that simulated kernels, their scheduler and Python share. Every field is 64 bits wide."""

from __future__ import annotations

from enum import IntEnum, auto

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Operand, Type, Value

STATE_SYMBOL = "hlow_sim_state"
PAYLOAD_BYTES = 64  # what each lane offers its warp in a shuffle or a matrix instruction
WIDEST_WARP = 64


class _FromZero(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class State(_FromZero):
    """The one launch that is running."""

    THREAD_ID = auto()
    BLOCK_ID = auto()
    THREADS = auto()
    BLOCKS = auto()
    WARP = auto()
    LINE = auto()  # of the IR, at which the thread last waited or made a checked access
    KERNEL = auto()
    ARGUMENTS = auto()
    COOPERATIVE = auto()
    THREAD = auto()  # the running one's record, or null if threads are plain calls
    SCHEDULER_STACK = auto()
    MEMORY = auto()  # for threads' records and stacks; it only grows
    MEMORY_BYTES = auto()
    IDLE_ROUNDS = auto()
    # The checker's clock. It ticks at each barrier, and whenever another block takes its turn.
    EPOCH = auto()
    TURN_START = auto()
    ROUND_START = auto()  # all that came before this is visible to every block
    REGIONS = auto()  # null unless the launch is checked
    REGION_COUNT = auto()
    FAULT = auto()
    FAULT_ADDRESS = auto()
    FAULT_BYTES = auto()
    FAULT_ACCESS = auto()
    FAULT_OTHER = auto()  # the other thread, or one of `OtherThread`
    FAULT_OTHER_LINE = auto()  # where it waits; zero if it has finished
    DISPATCH_PACKET = 32  # the start of HSA's kernel dispatch packet
    IMPLICIT_ARGUMENTS = 40  # the start of AMD's hidden kernel arguments, as in code object 5
    STAGED = 48  # the value that a checked store is about to write
    EXCHANGE = 80  # each lane's payload


STATE_WORDS = State.EXCHANGE + WIDEST_WARP * PAYLOAD_BYTES // 8


class Kernel(_FromZero):
    ENTRY = auto()  # void entry(void **arguments)
    WAITS = auto()  # whether its threads need stacks of their own
    STACK_BYTES = auto()
    WARP = auto()
    VARIABLES = auto()  # the regions of the module that it uses
    VARIABLE_COUNT = auto()
    PARAMETER_COUNT = auto()
    MOST_THREADS = auto()


class Region(_FromZero):
    START = auto()
    BYTES = auto()
    SPACE = auto()
    SHADOW = auto()  # two stamps for each byte: of its writes, and of its reads


class Space(_FromZero):
    GLOBAL = auto()
    SHARED = auto()
    CONSTANT = auto()


class Access(_FromZero):
    READ = auto()
    WRITE = auto()
    ATOMIC_READ = auto()
    ATOMIC_WRITE = auto()


class Thread(_FromZero):
    STACK_POINTER = auto()
    STATUS = auto()
    LINE = auto()
    STACK_TOP = auto()
    PAYLOAD = auto()


THREAD_BYTES = 8 * Thread.PAYLOAD + PAYLOAD_BYTES


class Status(_FromZero):
    READY = auto()
    AT_BARRIER = auto()
    AT_EXCHANGE = auto()
    PAUSED = auto()  # after an atomic, so that whoever it may be waiting for can run
    FINISHED = auto()


class Fault(_FromZero):
    NONE = auto()
    OUT_OF_MEMORY = auto()
    TRAP = auto()
    DIVERGENT_BARRIER = auto()
    DIVERGENT_WARP = auto()
    DEADLOCK = auto()
    STRAY = auto()
    MISALIGNED = auto()
    RACE_WITH_WRITE = auto()
    RACE_WITH_READ = auto()


class OtherThread(IntEnum):
    SEVERAL = 2047
    OF_ANOTHER_BLOCK = -1


class Runtime(Builder):
    """Builds a function that reads and writes the state."""

    def address(self, field: int) -> Value:
        return self.offset(self.address_of(STATE_SYMBOL), int(field), I64)

    def get(self, field: State, type: Type = I64) -> Value:
        return self.load(type, self.address(field))

    def set(self, field: State, x: Operand) -> None:
        self.put(self.address(field), 0, x)

    def field(self, record: Value, field: int, type: Type = I64) -> Value:
        return self.load(type, record, int(field))

    def put(self, record: Value, field: int, x: Operand) -> None:
        self.store(x if isinstance(x, Value) else self.constant(int(x)), record, int(field))

    def of_kernel(self, field: Kernel, type: Type = I64) -> Value:
        return self.field(self.get(State.KERNEL, POINTER), field, type)

    def external(self, name: str, result: Type, *args: Value) -> Value:
        return self.call_pointer(self.address_of(name), result, *args)

    def tick(self) -> Value:
        epoch = self.get(State.EPOCH) + 1
        self.set(State.EPOCH, epoch)
        return epoch
