"""A whole program as one file of C, for a device that has only a C compiler."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hlow.backends.artifact import Array
from hlow.backends.c.data import Data
from hlow.backends.c.names import custom_call_symbol
from hlow.backends.cpu.build import lower
from hlow.backends.interface import Options
from hlow.codegen.kernels import External
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, POINTER, Function, Unit
from hlow.kernel.render import c
from hlow.passes.plain import from_plain
from hlow.runtime.interpreter import RunContext, interpreter
from hlow.target.machine import Machine


def _external(external: External, unit: Unit, symbols: dict[str, str]) -> Function | str:
    if external.provider == "user":
        return custom_call_symbol(external.name, symbols)
    if external.provider in ("user-failure", "user-site"):  # The status says enough, and no site is read.
        return Builder(unit, "ignore_failure", [POINTER, I32]).function
    raise HlowError(
        f"this program calls {external.provider} ({external.name}), which generated C cannot reach"
    )


class CProgram(NamedTuple):
    """`source` is C11 that needs only libm, memcpy and memmove. It uses one thread, and defines

        uint32_t hlow_run(uint8_t *arguments, uint8_t *results, uint8_t *data, uint8_t *workspace)

    `arguments` and `results` are arrays of pointers to dense, row-major arrays. `data` and the workspace
    are aligned to 8 bytes, or better 64. Compile it without fast math and contraction.

    A custom call is left for the linker, as `int NAME(const void *const *operands, void *const *results)`.
    `hlow_run` returns 0, or 1 if one of those did not.
    """

    source: str
    data: Array  # constant bytes
    workspace_bytes: int

    @staticmethod
    def of(module: Module, machine: Machine, options: Options) -> CProgram:
        """From a fused module. Offers the stages "plan", "kernels" and "c"."""
        assembler = lower(from_plain(module), machine, (), options)
        image, unit = assembler.image(), assembler.generator.unit
        functions = {function.name: function for function in assembler.functions}
        b = Builder(unit, "run", [POINTER] * 4, I32)
        arguments, results, data, workspace = b.parameters
        constants = Data()
        table = b.offset(data, constants.place(image.table))
        statics = b.local(POINTER, len(image.statics) + 1)
        symbols: dict[str, str] = {}
        for n, static in enumerate(image.statics):
            if isinstance(static, np.ndarray):
                address = b.offset(data, constants.place(static))
            elif isinstance(static, str):
                address = b.address_of(functions[static])
            else:
                address = b.address_of(_external(static, unit, symbols))
            b.store(address, statics, n)
        context = RunContext.local(b).base
        b.return_(b.call(interpreter(unit), table, arguments, results, statics, workspace, context))
        source = c.render([b.function.named("hlow_run")], machine)
        options.observe("c", lambda: source)
        return CProgram(source, constants.joined(), image.workspace_bytes(1))
