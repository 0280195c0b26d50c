"""From a fused module to an image."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from hlow.backends.cpu.linkage import SeparateUnit
from hlow.backends.cpu.objects import Objects
from hlow.backends.interface import Options
from hlow.codegen.generator import Generator
from hlow.codegen.kernels import Launch
from hlow.hlo.ir import Module, Node
from hlow.hlo.text.printer import printed_names
from hlow.kernel.printer import Listing
from hlow.kernel.render import llvm
from hlow.plan.cold import cold_kernels, is_small, mostly_calls
from hlow.plan.planner import make_plan
from hlow.plan.side_by_side import group_small_kernels
from hlow.plan.thunks import Plan
from hlow.plan.whole_loops import mark_whole_loops
from hlow.runtime.assemble import Assembler
from hlow.runtime.image import Image
from hlow.runtime.threads import usable_cores
from hlow.schedule.base import Schedule
from hlow.schedule.scheduler import Schedules
from hlow.target.machine import Machine
from hlow.toolchain import native
from hlow.toolchain.workers import Batch

_DEFAULTS = Options()


def _planned(
    module: Module,
    machine: Machine,
    schedule_of: Callable[[Node], Schedule],
    donated: Collection[int],
    options: Options,
) -> Plan:
    group = functools.partial(group_small_kernels, machine=machine)
    plan = make_plan(module, schedule_of, donated, options.may_share, options.pinned, group)
    mark_whole_loops(plan)
    options.observe("plan", lambda: plan)
    return plan


def lower(
    module: Module,
    machine: Machine,
    donated: Collection[int] = (),
    options: Options = _DEFAULTS,
    generator: Generator[Launch] | None = None,
) -> Assembler:
    """For a program that becomes one module. Offers "plan", and "kernels" if it has any."""
    generator = generator or Generator(machine)  # A library's functions share one, and so their kernels.
    assembler = Assembler(_planned(module, machine, generator.schedules.of, donated, options), generator)
    if assembler.functions:
        options.observe("kernels", lambda: Listing(assembler.functions))
    return assembler


def build_image(module: Module, machine: Machine, options: Options = _DEFAULTS) -> Image:
    with Batch(f"cpu:{machine.chip}", min(options.threads, usable_cores())) as batch:
        unit = SeparateUnit(machine, Objects(batch, options))
        generator = Generator[Launch](machine, unit)

        def schedule_of(node: Node) -> Schedule:
            """A large kernel needs nothing from the plan, so LLVM has it while the others are scheduled."""
            schedule = generator.schedules.of(node)
            if not (generator.has_kernel(node) or is_small(schedule)):
                is_cold = mostly_calls(schedule, machine)
                for launch in generator.kernel(node).launches:
                    unit.symbol(launch.function, is_cold)
            return schedule

        plan = _planned(module, machine, schedule_of, options.donated, options)
        cold = cold_kernels(plan)
        assembler = Assembler(
            plan,
            generator,
            lambda function: unit.symbol(function, function.origin in cold),
            printed_names(module),
        )
        image = assembler.image(unit.code())
    if assembler.functions:
        _offer_code(plan, generator.schedules, options)
    return image


def _offer_code(plan: Plan, schedules: Schedules, options: Options) -> None:
    """People read one module, whose functions are named after their instructions. It is made if they ask."""
    machine = schedules.machine
    functions = functools.cache(lambda: [*Assembler(plan, Generator(machine, None, schedules)).functions])
    text = functools.cache(lambda: llvm.render(functions(), machine))
    options.observe("kernels", lambda: Listing(functions()))
    options.observe("llvm", text)
    options.observe("llvm-optimised", lambda: native.to_optimised_text(text(), machine))
    options.observe("asm", lambda: native.to_assembly(text(), machine))
