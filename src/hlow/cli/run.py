"""`hlow run`."""

from __future__ import annotations

import secrets

import click

from hlow.cli.common import (
    SEEDS,
    Shapes,
    bound_option,
    function_option,
    graph_output_option,
    inputs_argument,
    is_relaxed,
    load_program,
    print_table,
    progress,
    relaxed_option,
    shape_option,
    target_option,
)
from hlow.cli.dump_options import dump_options
from hlow.cli.ranks import launched_world, output_of_rank


@click.command()
@click.argument("program")
@inputs_argument
@click.option("-o", "--output", metavar="OUT.npz", help="Save the results, keyed out0, out1 and so on.")
@target_option
@relaxed_option
@function_option
@bound_option
@shape_option
@graph_output_option
@click.option(
    "--seed", type=SEEDS, metavar="N", help="Make the random numbers that the program draws repeatable."
)
@click.option(
    "--check", is_flag=True, help="Compare with the reference evaluator; exit with 1 if they differ."
)
@click.option("--find-nan", is_flag=True, help="If a result has a NaN, name what made it and exit with 1.")
@dump_options
def run(
    program: str,
    inputs: tuple[str, ...],
    output: str | None,
    target: str | None,
    relaxed: bool | None,
    function: str | None,
    bounds: dict[str, int],
    shapes: Shapes,
    graph_outputs: tuple[str, ...],
    seed: int | None,
    check: bool,
    find_nan: bool,
) -> int:
    """Compile a program, run it and summarise its results.

    PROGRAM is a file, a .hlow file too, or - for standard input. The inputs are .npy files in order, or one
    .npz or .safetensors file keyed in0..., arr_0... or by parameter name. With none, they are random.
    """
    from hlow.cli import arrays, outputs
    from hlow.compiler import implicit, saved
    from hlow.compiler.entry import compile, load_saved
    from hlow.compiler.executable import program_of
    from hlow.explain import results
    from hlow.hlo.shapes import ArrayShape
    from hlow.readers import parse
    from hlow.readers.functions import chosen

    world = launched_world()
    rank = str(world.rank if world else 0)
    is_quiet = rank != "0" and not any("{rank}" in path for path in (*inputs, output or ""))
    has_one_output = output is not None and "{rank}" not in output
    inputs_of_all = (
        [x.replace("{rank}", str(n)) for n in range(world.size) for x in inputs] if world else inputs
    )
    if world:
        inputs = tuple(path.replace("{rank}", rank) for path in inputs)
        output = output and output.replace("{rank}", rank)
    if output is not None:
        outputs.check_output(output, program, inputs_of_all)
    stored = saved.Saved.read(program) if saved.is_saved(program) else None
    if stored and bounds:
        raise click.UsageError("a .hlow file has its own bounds: `hlow compile` writes one with others")
    if stored and not (shapes or graph_outputs):
        source = chosen(stored.source(), function)
    else:
        source = chosen(load_program(program, shapes, graph_outputs), function)
    relaxed = is_relaxed(program, relaxed)
    if stored and relaxed != stored.relaxed:
        raise click.UsageError("a .hlow file has its own numerics: `hlow compile` writes one with others")
    with progress("compiling"):
        if stored and not world:
            executable = load_saved(stored, target)
            if named := executable.functions:
                executable = named[function or next(iter(named))]
        else:
            executable = compile(source, target, relaxed=relaxed, bounds=bounds, comm=world)
    signature = program_of(executable).signature
    arguments = arrays.arguments_for(signature, inputs, bounds)
    # Even a fresh seed is chosen here, since a diagnosis must draw the same numbers.
    seed = secrets.randbits(64) if seed is None else (seed + int(rank)) % 2**64
    implicit.seed(seed)
    with progress("running"):
        values = results.as_tuple(executable(*arguments))
    if world and output and has_one_output and (output := output_of_rank(world, output, values)):
        outputs.check_output(output, program, inputs_of_all)  # The name may be a new one.
    if output is not None:
        arrays.save(output, values)
    if is_quiet:
        return 0
    found = [ArrayShape(shape.dtype, x.shape) for shape, x in zip(signature.results, values)]
    print_table([(f"out{n}", str(found[n]), results.summary(x)) for n, x in enumerate(values)])
    if not (check or find_nan):
        return 0
    from hlow.cli import diagnosis

    # To the reference evaluator, state is only more arguments and results.
    arguments += tuple(array.fresh() for array in source.state)
    values += tuple(executable.state[array.name] for array in source.state)
    module = arrays.with_sizes_of(parse(source), arguments)
    return diagnosis.examine(module, arguments, values, target, seed, check, find_nan, relaxed)
