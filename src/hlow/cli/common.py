"""What the commands share: options, the program argument and the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from hlow.readers.source import Source

inputs_argument = click.argument("inputs", nargs=-1, metavar="[INPUT]...")
target_option = click.option(
    "--target", metavar="TARGET", help="See `hlow targets`. Default: HLOW_TARGET, or else cpu."
)
function_option = click.option("--function", metavar="NAME", help="Take this one of a program's functions.")
relaxed_option = click.option(
    "--relaxed/--no-relaxed",
    default=None,
    help="Allow quicker products that change values a little. Default: a .hlow file's, or else HLOW_RELAXED.",
)
SEEDS = click.IntRange(0, 2**64 - 1)


def _bounds(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    pairs = [text.partition("=")[::2] for text in given]
    for text, (name, number) in zip(given, pairs):
        if not (name and number.isdecimal()):
            raise click.BadParameter(f"{text!r} is not NAME=N, such as batch=32")
    return {name: int(number) for name, number in pairs}


bound_option = click.option(
    "--bound",
    "bounds",
    metavar="NAME=N",
    multiple=True,
    callback=_bounds,
    help="A size that varies is at most N.",
)


Shapes = dict[str, tuple[int | None, ...]]


def _shapes(context: click.Context, option: click.Parameter, given: Sequence[str]) -> Shapes:
    shapes = {}
    for text in given:
        name, _, dims = text.rpartition("=")
        sizes = dims.split(",") if dims else []
        if not name or not all(size.isdecimal() or size == "?" for size in sizes):
            raise click.BadParameter(f"{text!r} is not NAME=SIZES, such as image=1,224,224,3 or x=?,8")
        shapes[name] = tuple(None if size == "?" else int(size) for size in sizes)
    return shapes


shape_option = click.option(
    "--shape",
    "shapes",
    metavar="NAME=SIZES",
    multiple=True,
    callback=_shapes,
    help="The shape of a TensorFlow model's argument, such as x=8,4. A ? varies.",
)
graph_output_option = click.option(
    "--graph-output",
    "graph_outputs",
    metavar="NAME",
    multiple=True,
    help="A tensor that a GraphDef is to give. Default: those that nothing reads.",
)


def load_program(program: str, shapes: Shapes | None = None, graph_outputs: Sequence[str] = ()) -> Source:
    """Read once, since it may be a pipe. Of a .hlow file, this gives the HLO."""
    from hlow.compiler import saved
    from hlow.readers.source import from_bytes, from_tensorflow, load

    given = Path(program) if program != "-" else sys.stdin.buffer.read() if sys.stdin else b""
    if shapes or graph_outputs:
        return from_tensorflow(given, outputs=graph_outputs or None, shapes=shapes)
    if saved.is_saved(program):
        return saved.Saved.read(program).source()
    return from_bytes(given, "<stdin>") if isinstance(given, bytes) else load(given)


def saved_bounds(program: str) -> dict[str, int]:
    from hlow.compiler import saved

    return saved.Saved.read(program).content.header.get("bounds", {}) if saved.is_saved(program) else {}


def is_relaxed(program: str, asked: bool | None) -> bool:
    from hlow.compiler import pipeline, saved

    if asked is None and saved.is_saved(program):
        return saved.Saved.read(program).relaxed
    return pipeline.chosen_relaxed(asked)


def progress(activity: str) -> AbstractContextManager[None]:
    """A line on standard error, if that is a terminal and this takes long."""
    from hlow.compiler.progress import shown

    return shown(activity)


def print_table(rows: Sequence[Sequence[str]], numbers: int = 0) -> None:
    """The first `numbers` columns align right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = [(x.rjust if n < numbers else x.ljust)(widths[n]) for n, x in enumerate(row)]
        print_lines(["  ".join(cells).rstrip()])


def print_lines(lines: Iterable[str], err: bool = False) -> None:
    """Names come from the user's files, and must not steer the terminal."""
    for line in lines:
        click.echo("".join(c if c.isprintable() else "?" for c in line), err=err)
