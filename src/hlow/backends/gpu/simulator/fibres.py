"""Gives each simulated thread a stack of its own, so that it can stop at a barrier and go on later."""

from __future__ import annotations

from typing import NamedTuple

from hlow.backends.gpu.simulator.state import Fault, LaunchState, Runtime, Thread, ThreadStatus
from hlow.errors import HlowError
from hlow.kernel.ir import I64, VOID, Function, Value
from hlow.target.machine import Machine

# void switch(void **save, void *stack): saves the callee's registers on this stack, and takes them from that.
_SWITCH = "hlow_sim_switch"


class _Convention(NamedTuple):
    instructions: list[str]
    frame_words: int
    return_word: int


_X86_SAVED = ("rbp", "rbx", "r12", "r13", "r14", "r15")
_ARM_SAVED = [f"x{n}, x{n + 1}" for n in range(19, 31, 2)] + [f"d{n}, d{n + 1}" for n in range(8, 16, 2)]
_CONVENTIONS = {
    "x86_64": _Convention(
        [
            *(f"pushq %{register}" for register in _X86_SAVED),
            *("movq %rsp, (%rdi)", "movq %rsi, %rsp"),
            *(f"popq %{register}" for register in reversed(_X86_SAVED)),
            "retq",
        ],
        frame_words=8,
        return_word=6,
    ),
    "aarch64": _Convention(
        [
            "sub sp, sp, #160",
            *(f"stp {pair}, [sp, #{16 * n}]" for n, pair in enumerate(_ARM_SAVED)),
            *("mov x2, sp", "str x2, [x0]", "mov sp, x1"),
            *(f"ldp {pair}, [sp, #{16 * n}]" for n, pair in enumerate(_ARM_SAVED)),
            *("add sp, sp, #160", "ret"),
        ],
        frame_words=20,
        return_word=11,
    ),
}


def _convention(machine: Machine) -> _Convention:
    architecture = machine.triple.partition("-")[0]
    if architecture not in _CONVENTIONS or "linux" not in machine.triple:
        raise HlowError(f"the GPU simulator runs on Linux for x86-64 or AArch64, not on {machine.triple}")
    return _CONVENTIONS[architecture]


def switch_assembly(machine: Machine) -> str:
    lines = [".text", ".p2align 4", f".globl {_SWITCH}", f".hidden {_SWITCH}", f"{_SWITCH}:"]
    return "\n".join(f'module asm "{line}"' for line in lines + _convention(machine).instructions)


def prepare(b: Runtime, thread: Thread, stack_top: Value, main: Function) -> None:
    """Makes the thread's first `resume` call `main`, which must not return."""
    convention = _convention(b.machine)
    frame = b.offset(stack_top, -convention.frame_words, I64)
    b.store(b.address_of(main), frame, convention.return_word)
    thread.stack_pointer = frame
    thread.stack_top = stack_top
    thread.status = ThreadStatus.READY


def resume(b: Runtime, thread: Thread) -> None:
    b.state.thread = thread.base
    b.call_c(_SWITCH, VOID, b.state.address(LaunchState.scheduler_stack), thread.stack_pointer)


def suspend(b: Runtime, status: ThreadStatus) -> None:
    thread = b.thread
    thread.status = status
    thread.line = b.state.line
    b.call_c(_SWITCH, VOID, thread.address(Thread.stack_pointer), b.state.scheduler_stack)


def abort(b: Runtime, fault: Fault) -> None:
    """Ends the launch from within a thread."""
    b.state.fault = fault
    suspend(b, ThreadStatus.FINISHED)
