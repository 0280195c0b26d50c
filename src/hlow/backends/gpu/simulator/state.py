"""The records that simulated kernels, their scheduler and Python share. Every field is 64 bits wide."""

from __future__ import annotations

from enum import IntEnum

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, POINTER, Value
from hlow.kernel.structs import Field, Inline, Struct

STATE_SYMBOL = "hlow_sim_state"
PAYLOAD_BYTES = 64  # what each lane offers its warp in a shuffle or a matrix instruction
WIDEST_WARP = 64


class LaunchState(Struct):
    """The one launch that is running."""

    thread_id = Field(I64)
    block_id = Field(I64)
    threads = Field(I64)
    blocks = Field(I64)
    warp = Field(I64)
    line = Field(I64)  # of the IR, at which the thread last waited or made a checked access
    kernel = Field(POINTER)
    arguments = Field(POINTER)
    cooperative = Field(I64)
    thread = Field(POINTER)  # the running one's record, or null if threads are plain calls
    scheduler_stack = Field(POINTER)
    memory = Field(POINTER)  # for threads' records and stacks; it only grows
    memory_bytes = Field(I64)
    idle_rounds = Field(I64)
    # The checker's clock. It ticks at each barrier, and whenever another block takes its turn.
    epoch = Field(I64)
    turn_start = Field(I64)
    round_start = Field(I64)  # all that came before this is visible to every block
    regions = Field(POINTER)  # null unless the launch is checked
    region_count = Field(I64)
    fault = Field(I64)
    fault_address = Field(I64)
    fault_bytes = Field(I64)
    fault_access = Field(I64)
    fault_other = Field(I64)  # the other thread, or one of `OtherThread`
    fault_other_line = Field(I64)  # where it waits; zero if it has finished
    dispatch_packet = Inline(I64, 8, word=32)  # the start of HSA's kernel dispatch packet
    implicit_arguments = Inline(I64, 8)  # the start of AMD's hidden kernel arguments, as in code object 5
    staged = Inline(I64, 32)  # the value that a checked store is about to write
    exchange = Inline(I64, WIDEST_WARP * PAYLOAD_BYTES // 8)  # each lane's payload


class KernelRecord(Struct):
    entry = Field(POINTER)  # void entry(void **arguments)
    waits = Field(I64)  # whether its threads need stacks of their own
    stack_bytes = Field(I64)
    warp = Field(I64)
    variables = Field(POINTER)  # the regions of the module that it uses
    variable_count = Field(I64)
    parameter_count = Field(I64)
    most_threads = Field(I64)


class RegionRecord(Struct):
    start = Field(POINTER)
    nbytes = Field(I64)
    space = Field(I64)
    shadow = Field(POINTER)  # two stamps for each byte: of its writes, and of its reads


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    CONSTANT = 2


class Access(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC_READ = 2
    ATOMIC_WRITE = 3


class Thread(Struct):
    stack_pointer = Field(POINTER)
    status = Field(I64)
    line = Field(I64)
    stack_top = Field(POINTER)
    payload = Inline(I64, PAYLOAD_BYTES // 8)


class ThreadStatus(IntEnum):
    READY = 0
    AT_BARRIER = 1
    AT_EXCHANGE = 2
    PAUSED = 3  # after an atomic, so that whoever it may be waiting for can run
    FINISHED = 4


class Fault(IntEnum):
    NONE = 0
    OUT_OF_MEMORY = 1
    TRAP = 2
    DIVERGENT_BARRIER = 3
    DIVERGENT_WARP = 4
    DEADLOCK = 5
    STRAY = 6
    MISALIGNED = 7
    RACE_WITH_WRITE = 8
    RACE_WITH_READ = 9


class OtherThread(IntEnum):
    SEVERAL = 2047
    OF_ANOTHER_BLOCK = -1


class Runtime(Builder):
    """Builds a function that reads and writes the state."""

    @property
    def state(self) -> LaunchState:
        return LaunchState(self, self.address_of(STATE_SYMBOL))

    @property
    def kernel(self) -> KernelRecord:
        return KernelRecord(self, self.state.kernel)

    @property
    def thread(self) -> Thread:
        return Thread(self, self.state.thread)

    def tick(self) -> Value:
        self.state.epoch = epoch = self.state.epoch + 1
        return epoch
