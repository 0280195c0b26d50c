"""`hlow bench`."""

from __future__ import annotations

import time
from collections.abc import Callable

import click

from hlow.cli.common import (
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

_SECONDS, _LEAST_RUNS, _MOST_RUNS, _MOST_PROFILES = 0.5, 3, 10_000, 100


@click.command()
@click.argument("program")
@inputs_argument
@target_option
@relaxed_option
@function_option
@bound_option
@shape_option
@graph_output_option
@dump_options
@click.option(
    "--top", type=click.IntRange(0), default=15, metavar="N", help="List N kernels (15); 0 lists all."
)
def bench(
    program: str,
    inputs: tuple[str, ...],
    target: str | None,
    relaxed: bool | None,
    function: str | None,
    bounds: dict[str, int],
    shapes: Shapes,
    graph_outputs: tuple[str, ...],
    top: int,
) -> None:
    """Time a program and each of its kernels.

    PROGRAM and the inputs are as for `hlow run`. The disk cache is not used for the program.
    """
    import importlib
    import statistics

    from hlow.cli import arrays, profile
    from hlow.cli.profile import duration
    from hlow.compiler.dump.request import asking
    from hlow.compiler.entry import compile
    from hlow.compiler.executable import program_of
    from hlow.compiler.implicit import WithImplicit
    from hlow.compiler.pipeline import chosen_target
    from hlow.readers.functions import chosen
    from hlow.runtime.threads import thread_count

    target, threads, source = (
        chosen_target(target),
        thread_count(None),
        chosen(load_program(program, shapes, graph_outputs), function),
    )
    relaxed = is_relaxed(program, relaxed)
    for name in ("hlow.backends.cpu.build", "hlow.codegen.simd.fusion", "hlow.passes.pipeline"):
        importlib.import_module(name)  # Importing is not compiling.
    with progress("compiling"), asking({"fresh": "yes"}):
        start = time.perf_counter()
        executable = compile(source, target, relaxed=relaxed, bounds=bounds)
        compile_seconds = time.perf_counter() - start
    loaded = program_of(executable)
    arguments = arrays.arguments_for(loaded.signature, inputs, bounds)
    bare = profile.bare_call(loaded, arguments)
    # Made-up inputs need not pass the program's checks, and take as long if they fail.
    skips_checks = not inputs and isinstance(loaded.runner, WithImplicit)
    with progress("timing"):
        times = _times(bare.run if bare and skips_checks else lambda: executable(*arguments))
    median = duration(statistics.median(times))
    rows = [
        ("target", f"{target}, {threads} thread{'s' * (threads != 1)}"),
        ("compile", duration(compile_seconds)),
        ("run", f"{median} (median of {len(times):,}; best {duration(min(times))})"),
    ]
    if not bare:
        print_table([("target", target), *rows[1:]])
        return
    print_table([*rows, ("scratch", f"{executable.memory.temp_bytes:,} bytes")])
    with progress("profiling"):
        if not (kernels := profile.measure(bare, min(len(times), _MOST_PROFILES))):
            return
        peaks, table = profile.report(kernels, top, target, threads)
    click.echo(f"peaks    {peaks}\n")
    print_table(table, numbers=7)


def _times(call: Callable[[], object]) -> list[float]:
    call()
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
