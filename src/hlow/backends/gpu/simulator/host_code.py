"""Object files for the host: the simulator's runtime, and a retargeted module."""

from __future__ import annotations

import functools

from hlow.backends.gpu.simulator import checker, collectives, fibres, scheduler
from hlow.backends.gpu.simulator.state import STATE_SYMBOL, LaunchState
from hlow.kernel.ir import Unit
from hlow.kernel.render.llvm import render
from hlow.target.cpu import host
from hlow.toolchain import llvm_driver, native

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
RUNTIME_SYMBOLS = (STATE_SYMBOL, *_RUNTIME)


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
