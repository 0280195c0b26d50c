"""Loads a GPU module's LLVM IR into this process, launches its kernels, and puts their faults into words."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.gpu.simulator import checker, collectives, fibres, scheduler
from hlow.backends.gpu.simulator.retarget import RECORD_SUFFIX, retarget
from hlow.backends.gpu.simulator.state import (
    STATE_SYMBOL,
    Access,
    Fault,
    KernelRecord,
    LaunchState,
    OtherThread,
    RegionRecord,
    Space,
)
from hlow.errors import HlowError
from hlow.kernel.ir import Unit
from hlow.kernel.render.llvm import render
from hlow.target.cpu import host
from hlow.toolchain import llvm_driver, native

_LAUNCH_LOCK = threading.RLock()  # The runtime has one state.


def _after_fork() -> None:
    with suppress(RuntimeError):  # A fork that was already waiting when this was imported holds no lock.
        _LAUNCH_LOCK.release()


os.register_at_fork(before=_LAUNCH_LOCK.acquire, after_in_parent=_after_fork, after_in_child=_after_fork)


class CheckedMemory(NamedTuple):
    """What a checked kernel may touch."""

    name: str
    start: int
    nbytes: int
    space: Space
    shadow: np.ndarray[Any, Any]

    @staticmethod
    def of(name: str, start: int, nbytes: int, space: Space = Space.GLOBAL) -> CheckedMemory:
        return CheckedMemory(
            name, start, nbytes, space, np.zeros(0 if space == Space.CONSTANT else 2 * nbytes, np.int64)
        )


_RUNTIME = {
    "hlow_sim_launch": scheduler.launch,
    "hlow_sim_check": checker.check,
    "hlow_sim_barrier": collectives.barrier,
    "hlow_sim_trap": collectives.trap,
    "hlow_sim_after_atomic": collectives.after_atomic,
    "hlow_sim_shuffle": collectives.shuffle,
    "hlow_sim_load_matrices": collectives.load_matrices,
    "hlow_sim_mma": collectives.mma,
}


def to_object(text: str, level: int = 0) -> bytes:
    """Without optimising, by default: most simulated kernels take longer to compile than to run."""
    processor = native.processor(host())._replace(level=level)
    return llvm_driver.run(llvm_driver.LlvmRequest(processor, text, "object"))


@functools.cache
def runtime_object() -> bytes:
    unit = Unit(host())
    functions = [build(unit).named(name) for name, build in _RUNTIME.items()]
    state = f"@{STATE_SYMBOL} = protected global [{LaunchState.SIZE} x i8] zeroinitializer, align 64"
    text = render(functions, unit.machine).replace(f"declare void @{STATE_SYMBOL}()", state)
    return to_object(f"{text}\n{fibres.switch_assembly(unit.machine)}", level=1)


class _Runtime:
    def __init__(self) -> None:
        names = STATE_SYMBOL, *_RUNTIME
        self._library = native.Library(runtime_object(), names)
        self.symbols = {name: self._library.address(name) for name in names}
        self.state = LaunchState.at(self.symbols[STATE_SYMBOL])
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3)
        self.launch = prototype(self.symbols["hlow_sim_launch"])


_runtime = functools.cache(_Runtime)


class SimulatedModule:
    def __init__(self, ir: str, warp: int, checked: bool = False) -> None:
        self._ir, self._checked = ir, checked
        self._runtime = _runtime()
        module = retarget(ir, warp, checked)
        records = [name + RECORD_SUFFIX for name in module.kernels]
        try:
            self._library = native.Library(to_object(module.text), records, self._runtime.symbols)
        except RuntimeError as error:
            raise HlowError(f"the GPU simulator cannot load this module: {error}") from None
        self._records = {name: self._library.address(name + RECORD_SUFFIX) for name in module.kernels}
        self._variables = {
            name: self._memories(name, names) for name, names in module.kernels.items() if checked
        }

    def _memories(self, kernel: str, names: list[str]) -> list[CheckedMemory]:
        regions = (RegionRecord.ctype() * len(names)).from_address(
            KernelRecord.at(self._records[kernel]).variables
        )
        return [CheckedMemory.of(name, x.start, x.nbytes, Space(x.space)) for name, x in zip(names, regions)]

    def launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        arguments: Sequence[int],
        cooperative: bool = False,
        buffers: Sequence[CheckedMemory] = (),
    ) -> None:
        """Arguments are addresses or integers. A checked kernel may touch `buffers` and its variables."""
        if kernel not in self._records:
            raise HlowError(f"the module has no kernel {kernel}")
        record = KernelRecord.at(self._records[kernel])
        if len(arguments) != record.parameter_count:
            raise HlowError(f"kernel {kernel} takes {record.parameter_count} arguments, not {len(arguments)}")
        if not (0 < threads <= record.most_threads and 0 < blocks < 1 << 31):
            raise HlowError(f"kernel {kernel} cannot run as {blocks} blocks of {threads} threads")
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_int64 * len(arguments))(*range(first, first + 8 * len(arguments), 8))
        state, memories = self._runtime.state, []
        if self._checked:
            packets = ctypes.addressof(state.dispatch_packet)  # and the implicit arguments after it
            amd_packets = CheckedMemory.of("the grid's description", packets, 128, Space.CONSTANT)
            memories = [*self._variables[kernel], *buffers, amd_packets]
        regions = np.array([(x.start, x.nbytes, x.space, x.shadow.ctypes.data) for x in memories], np.int64)
        with _LAUNCH_LOCK:
            state.regions = regions.ctypes.data if self._checked else 0
            state.region_count = len(regions)
            if fault := self._runtime.launch(self._records[kernel], pointers, blocks, threads, cooperative):
                raise HlowError(f"kernel {kernel}: {self._describe(Fault(fault), memories, cooperative)}")

    def _quote(self, line: int) -> str:
        return f"\n  line {line} of its LLVM IR: " + self._ir.split("\n")[line - 1].strip()

    def _describe(self, fault: Fault, memories: list[CheckedMemory], cooperative: bool) -> str:
        state = self._runtime.state
        thread = f"thread {state.thread_id} of block {state.block_id}"
        other = state.fault_other
        if fault == Fault.OUT_OF_MEMORY:
            return "the simulator has no memory left for its threads' stacks"
        where = self._quote(state.line)
        if fault == Fault.TRAP:
            return f"{thread} trapped{where}"
        if fault == Fault.DEADLOCK:
            hint = "" if cooperative else "; only the blocks of a cooperative launch may wait for each other"
            return f"deadlock: threads poll memory that nothing changes{hint}{where}"
        if fault in (Fault.DIVERGENT_BARRIER, Fault.DIVERGENT_WARP):
            what = "barrier" if fault == Fault.DIVERGENT_BARRIER else "warp instruction"
            line = state.fault_other_line
            elsewhere = f"waits at line {line}" if line else "has finished"
            return f"divergent {what}: {thread} waits at it, but thread {other} {elsewhere}{where}"
        address, nbytes = state.fault_address, state.fault_bytes
        verb = "reads" if state.fault_access in (Access.READ, Access.ATOMIC_READ) else "writes"
        nearest = min(memories, key=lambda x: max(x.start - address, address - x.start - x.nbytes + 1, 0))
        access = (
            f"{thread} {verb} {nbytes} bytes at offset {address - nearest.start} of {nearest.name} "
            f"({nearest.nbytes} bytes of {nearest.space.name.lower()} memory)"
        )
        if fault in (Fault.STRAY, Fault.MISALIGNED):
            return f"{fault.name.lower()} access: {access}{where}"
        others = {OtherThread.SEVERAL: "other threads", OtherThread.OF_ANOTHER_BLOCK: "another block"}
        earlier = "wrote" if fault == Fault.RACE_WITH_WRITE else "read"
        culprit = others.get(other, f"thread {other}")
        return f"race: {access}, which {culprit} {earlier} with no barrier between{where}"
