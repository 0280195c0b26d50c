"""`hlow compile`."""

from __future__ import annotations

import os

import click

from hlow.cli.common import load_program, progress, target_option
from hlow.cli.dump_options import dump_options


@click.command("compile")
@click.argument("program")
@click.option("-o", "--output", metavar="FILE", help="NAME.hlow, or NAME.o, .a, .so or .wasm with NAME.h.")
@target_option
@click.option(
    "--weights",
    metavar="FILE",
    multiple=True,
    help="Bake in the arrays of a .npz or .safetensors file, keyed by parameter name or in0, in1...",
)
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
    weights: tuple[str, ...],
    link_bitcode: tuple[str, ...],
    freestanding: bool,
    emit: str | None,
) -> None:
    """Compile a program ahead of time.

    PROGRAM is a file, or - for standard input. Without -o, it is only checked to compile.
    """
    from hlow.backends.interface import Signature
    from hlow.cli import arrays, outputs
    from hlow.compiler import pipeline, saved, shipping
    from hlow.compiler.compiled import Origin
    from hlow.compiler.fallback.runner import warn_of_fallbacks

    if emit is not None and output is not None:
        raise click.UsageError("--emit prints to standard output, and cannot be used with -o")
    suffix = ""
    if output is not None:
        outputs.check_output(output, program, weights + link_bitcode)
        suffix = shipping.suffix_of(output)
        if suffix in shipping.LIBRARY_SUFFIXES:
            outputs.check_output(shipping.header_beside(output), program, weights + link_bitcode)
    if freestanding and suffix not in shipping.LIBRARY_SUFFIXES:
        raise click.UsageError("--freestanding needs -o with the name of a library, such as model.o")
    settings: dict[str, object] = (
        {"link_bitcode": list(map(os.path.abspath, link_bitcode))} if link_bitcode else {}
    )
    backend = pipeline.backend_for(target or ("wasm32" if suffix == ".wasm" else None), **settings)
    options, source = pipeline.options_for(backend), load_program(program)
    with progress("Compiling"):
        module = pipeline.runnable(source)
        module = shipping.with_weights(module, arrays.weights_for(Signature.of(module), weights))
        if emit is not None:
            from hlow.explain import record

            text = record.emit(module, backend, emit)
        elif output and suffix in shipping.LIBRARY_SUFFIXES:
            written = shipping.write_library(module, output, backend, options, freestanding)
        else:
            compiled, written = pipeline.build(module, backend, options), [output] if output else []
            warn_of_fallbacks(compiled, backend)
            if output:
                saved.save(output, Origin(module, backend, settings, compiled))
    if emit is not None:
        return click.echo(text, nl=False)
    report = f"wrote {' and '.join(written)}" if written else f"compiled for {backend.target}; -o saves it"
    click.echo(report, err=True)
