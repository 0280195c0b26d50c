"""`hlow compile`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from hlow.cli.common import (
    Shapes,
    bound_option,
    function_option,
    graph_output_option,
    is_relaxed,
    load_program,
    progress,
    relaxed_option,
    saved_bounds,
    shape_option,
    target_option,
)
from hlow.cli.dump_options import dump_options

if TYPE_CHECKING:
    from hlow.compiler.compiled import Program
    from hlow.hlo.ir import Module


@click.command("compile")
@click.argument("program")
@click.option("-o", "--output", metavar="FILE", help="NAME.hlow, or NAME.o, .a, .so or .wasm with NAME.h.")
@target_option
@relaxed_option
@click.option(
    "--weights",
    metavar="FILE",
    multiple=True,
    help="Bake in the arrays of a .npz or .safetensors file, keyed by parameter name or in0, in1...",
)
@click.option(
    "--separate-weights", is_flag=True, help="Put the weights in a file beside it, FILE.safetensors."
)
@function_option
@bound_option
@shape_option
@graph_output_option
@click.option("--freestanding", is_flag=True, help="Write a library with one thread and no need of libc.")
@click.option(
    "--link-bitcode",
    metavar="FILE",
    multiple=True,
    help="For cuda and rocm: link this LLVM bitcode, whose functions custom calls may then name.",
)
@click.option(
    "--emit",
    metavar="STAGE",
    help="Print one of hlo, proto, nests, schedule, buffers, thunks, kernel, llvm, asm.",
)
@dump_options
def compile_command(
    program: str,
    output: str | None,
    target: str | None,
    relaxed: bool | None,
    weights: tuple[str, ...],
    separate_weights: bool,
    function: str | None,
    bounds: dict[str, int],
    shapes: Shapes,
    graph_outputs: tuple[str, ...],
    link_bitcode: tuple[str, ...],
    freestanding: bool,
    emit: str | None,
) -> None:
    """Compile a program ahead of time.

    PROGRAM is a file, or - for standard input. Without -o, it is only checked to compile.
    """
    from hlow.cli import outputs
    from hlow.compiler import pipeline, programs, saved, shipping
    from hlow.compiler.fallback.runner import warn_of_fallbacks
    from hlow.readers.functions import chosen

    if emit is not None and output is not None:
        raise click.UsageError("--emit prints to standard output, and cannot be used with -o")
    suffix = ""
    if output is not None:
        outputs.check_output(output, program, weights + link_bitcode)
        suffix = shipping.suffix_of(output)
        if suffix in shipping.LIBRARY_SUFFIXES:
            outputs.check_output(shipping.header_beside(output), program, weights + link_bitcode)
        if separate_weights:
            outputs.check_output(shipping.weights_beside(output), program, weights + link_bitcode)
    elif separate_weights:
        raise click.UsageError("--separate-weights needs -o")
    if freestanding and suffix not in shipping.LIBRARY_SUFFIXES:
        raise click.UsageError("--freestanding needs -o with the name of a library, such as model.o")
    settings: dict[str, object] = (
        {"link_bitcode": list(map(os.path.abspath, link_bitcode))} if link_bitcode else {}
    )
    backend = pipeline.backend_for(target or ("wasm32" if suffix == ".wasm" else None), **settings)
    options = pipeline.options_for(backend, relaxed=is_relaxed(program, relaxed))
    source = load_program(program, shapes, graph_outputs)
    if function is not None or weights or emit is not None:
        source = chosen(source, function)
    with progress("compiling"):
        whole = programs.declared(source, backend, settings, saved_bounds(program) | bounds, options.relaxed)
        whole = _with_weights(whole, weights)
        programs.check_bounds(whole, bounds)
        if emit is not None:
            from hlow.explain import record

            text = record.emit(_static_module(whole), backend, emit, options.relaxed)
        elif output and suffix in shipping.LIBRARY_SUFFIXES:
            written = shipping.write_library(whole, output, options, freestanding, separate_weights)
        else:
            whole, written = programs.built(whole, options), []
            for each in whole.functions.values():
                if each.compiled:
                    warn_of_fallbacks(each.compiled, backend)
            if output:
                written = [output, *[shipping.weights_beside(output)] * separate_weights]
                saved.save(output, whole, *written[1:])
    if emit is not None:
        return click.echo(text, nl=False)
    report = f"wrote {' and '.join(written)}" if written else f"compiled for {backend.target}; -o saves it"
    click.echo(report, err=True)


def _with_weights(program: Program, paths: tuple[str, ...]) -> Program:
    """Its functions as modules. If there are weights to bake in, it has only one."""
    from hlow.backends.c.shipment import without_state
    from hlow.backends.interface import Signature
    from hlow.cli import arrays
    from hlow.compiler import pipeline, shipping

    functions = {}
    for name, function in program.functions.items():
        module = pipeline.runnable(function.source)
        weights = arrays.weights_for(without_state(Signature.of(module), len(function.state)), paths)
        functions[name] = function._replace(source=shipping.with_weights(module, weights))
    return program._replace(functions=functions)


def _static_module(program: Program) -> Module:
    """Its one function, or if its sizes vary, the variant for small ones."""
    from hlow.compiler import pipeline
    from hlow.compiler.varying.bounds import bounded, first_variant

    module = pipeline.runnable(program.functions[""].source)
    return first_variant(bounded(module, program.bounds), program.backend)
