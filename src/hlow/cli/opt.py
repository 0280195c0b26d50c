"""`hlow opt`."""

from __future__ import annotations

import click

from hlow.cli.common import function_option, is_relaxed, load_program, progress, relaxed_option


@click.command()
@click.argument("program")
@click.option("--passes", metavar="A,B", help="Run only these, in this order. An empty list runs none.")
@click.option("--target", metavar="TARGET", default="cpu", help="Whose passes to run. Default: cpu.")
@relaxed_option
@function_option
def opt(program: str, passes: str | None, target: str, relaxed: bool | None, function: str | None) -> None:
    """Optimise a program and print it as HLO.

    PROGRAM is a file, or - for standard input.
    """
    from hlow.compiler.dump.request import enabled_passes
    from hlow.compiler.pipeline import backend_for
    from hlow.compiler.varying.bounds import first_variant
    from hlow.passes.pipeline import run_passes, standard_passes
    from hlow.readers import parse
    from hlow.readers.functions import chosen

    backend = backend_for(target)
    if not (table := enabled_passes(backend.passes(standard_passes(is_relaxed(program, relaxed))))):
        raise click.BadParameter(f"the {backend.target} target runs no passes", param_hint="--target")
    names = None if passes is None else passes.replace(",", " ").split()
    source = chosen(load_program(program), function)
    with progress("optimising"):
        module = parse(source) if names == [] else first_variant(parse(source), backend)
        text = str(run_passes(module, backend.machine, table=table, names=names, verify=True))
    click.echo(text.rstrip("\n").encode(errors="backslashreplace"))
