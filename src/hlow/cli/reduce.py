"""`hlow reduce`."""

from __future__ import annotations

import click

from hlow.cli.common import SEEDS, inputs_argument, load_program, progress, target_option


@click.command()
@click.argument("program")
@inputs_argument
@click.option("-o", "--output", metavar="OUT.hlo", help="Save the module, and its inputs as OUT.npz.")
@target_option
@click.option("--seed", type=SEEDS, default=0, metavar="N", help="For the random numbers that it draws (0).")
@click.option("--nan", is_flag=True, help="The failure is that finite inputs give a NaN.")
@click.option(
    "--test", metavar="COMMAND", help="The failure is that `COMMAND CASE.hlo CASE.npz` exits with 0."
)
@click.option(
    "--timeout", type=click.IntRange(1), default=60, metavar="S", help="A trial that takes longer hangs (60)."
)
def reduce(
    program: str,
    inputs: tuple[str, ...],
    output: str | None,
    target: str | None,
    seed: int,
    nan: bool,
    test: str | None,
    timeout: int,
) -> None:
    """Shrink a failing program to a few lines, and print them.

    A program fails if hlow refuses it, crashes, hangs, or gives other results than the reference evaluator.
    PROGRAM and the inputs are as for `hlow run`.
    """
    import os

    from hlow.backends.interface import Signature
    from hlow.cli import arrays, outputs, trials
    from hlow.compiler.dump.request import quietly
    from hlow.errors import HlowError
    from hlow.explain.cases import Case
    from hlow.explain.shrink import shrink
    from hlow.readers import parse

    if nan and test is not None:
        raise click.UsageError("--nan and --test each say what the failure is: use one")
    command = [] if test is None else trials.command_words(test)
    if output is not None:
        if output.endswith(".npz"):
            raise click.BadParameter("it names the module; the inputs go beside it", param_hint="-o")
        data = os.path.splitext(output)[0] + ".npz"
        for path in (output, data):
            outputs.check_output(path, program, [*inputs, *command])
    module = parse(load_program(program))
    arguments = arrays.arguments_for(Signature.of(module), inputs)
    case = Case.seeded(module := arrays.with_sizes_of(module, arguments), arguments, seed)
    with quietly(), progress("reducing"):
        trial = trials.external(command, timeout) if command else trials.built_in(target, nan, timeout)
        if not (failure := trial(case)):
            raise HlowError(f"{program} does not fail, so there is nothing to reduce")
        case = shrink(case, lambda smaller: trials.kind(trial(smaller)) == trials.kind(failure))
        failure = trial(case)
    click.echo(f"// {len(module.nodes):,} instructions reduced to {len(case.module.nodes):,}")
    click.echo(f"// {' '.join(failure.split())}\n{case.module}".encode(errors="backslashreplace"), nl=False)
    if output is not None:
        trials.save(case, output, data)
