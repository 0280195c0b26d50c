"""From a fused module to an image."""

from __future__ import annotations

from collections.abc import Collection

from hlow.backends.interface import Options
from hlow.codegen.generator import Generator
from hlow.codegen.kernels import Launch
from hlow.hlo.ir import Module
from hlow.kernel.printer import Listing
from hlow.kernel.render import llvm
from hlow.plan.planner import make_plan
from hlow.plan.whole_loops import mark_whole_loops
from hlow.runtime.assemble import Assembler
from hlow.runtime.image import Image
from hlow.target.machine import Machine
from hlow.toolchain import native

_DEFAULTS = Options()


def lower(
    module: Module,
    machine: Machine,
    donated: Collection[int] = (),
    options: Options = _DEFAULTS,
    generator: Generator[Launch] | None = None,
) -> Assembler:
    """The start of every form of a CPU's program. Offers "plan", and "kernels" if it has any."""
    generator = generator or Generator(machine)  # A library's functions share one, and so their kernels.
    plan = make_plan(module, generator.schedules.of, donated, options.may_share, options.pinned)
    mark_whole_loops(plan)
    options.observe("plan", lambda: plan)
    assembler = Assembler(plan, generator)
    if assembler.functions:
        options.observe("kernels", lambda: Listing(assembler.functions))
    return assembler


def build_image(module: Module, machine: Machine, options: Options = _DEFAULTS) -> Image:
    assembler, observe = lower(module, machine, options.donated, options), options.observe
    if not assembler.functions:
        return assembler.image(b"")
    text = llvm.render(list(assembler.functions), machine)
    observe("llvm", lambda: text)
    observe("llvm-optimised", lambda: native.to_optimised_text(text, machine))
    observe("asm", lambda: native.to_assembly(text, machine))
    return assembler.image(native.to_object(text, machine))
