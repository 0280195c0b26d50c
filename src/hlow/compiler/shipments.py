"""Takes a program's functions through the passes, to become a C library."""

from __future__ import annotations

from hlow.backends.c.shipment import Shipment, ShippedFunction, Variant, without_state
from hlow.backends.interface import Options, Signature
from hlow.compiler import pipeline
from hlow.compiler.compiled import Function, Program
from hlow.compiler.varying.bounds import bounded, padded
from hlow.compiler.varying.ladder import Ladder
from hlow.errors import HlowError
from hlow.hlo import symbolic
from hlow.hlo.ir import Module
from hlow.hlo.sizes import NeedsFixedSize, Symbol
from hlow.hlo.verifier import verify


def shipment_of(program: Program, options: Options, has_weights_file: bool) -> Shipment:
    functions = [_shipped(name, function, program, options) for name, function in program.functions.items()]
    return Shipment(functions, program.state, has_weights_file)


def _shipped(name: str, function: Function, program: Program, options: Options) -> ShippedFunction:
    module, backend = bounded(pipeline.runnable(function.source), program.bounds), program.backend
    signature = without_state(Signature.of(module), len(function.state))
    if not symbolic.is_symbolic(module):
        variant = Variant(pipeline.optimise(module, backend, options), {})
        return ShippedFunction(name, signature, [variant], function.state)

    def variant_of(module: Module, only_for: dict[Symbol, int]) -> Variant:
        static, interface = padded(module, backend)
        optimised = pipeline.optimise(static, backend, options)
        return Variant(optimised, only_for, interface.symbols, interface.result_symbols)

    try:
        general = variant_of(module, {})
    except NeedsFixedSize as error:
        raise HlowError(
            f"one library cannot serve all sizes of {name or module.name}, because {error}"
        ) from None
    special = [variant_of(*one_row)] if (one_row := _with_one_row(module)) else []
    return ShippedFunction(
        name, signature, [*special, general], function.state, general.takes_sizes, general.gives_sizes
    )


def _with_one_row(module: Module) -> tuple[Module, dict[Symbol, int]] | None:
    """A vector times a matrix has kernels of its own, and a language model spends most calls on them."""
    ones = dict.fromkeys(Ladder.of(module, loops_follow=True).rows, 1)
    if not ones or not all(symbol.low <= 1 < symbol.high for symbol in ones):
        return None
    try:
        verify(narrowed := symbolic.substituted(module, ones))
    except HlowError:  # One row breaks a constraint, which the general variant reports.
        return None
    return narrowed, ones
