"""`hlow explain`."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hlow.cli.common import (
    inputs_argument,
    is_relaxed,
    load_program,
    print_lines,
    progress,
    relaxed_option,
    target_option,
)
from hlow.cli.dump_options import dump_options
from hlow.cli.outputs import check_output, writing
from hlow.errors import HlowError

if TYPE_CHECKING:
    from hlow.explain.instruction import Explanation
    from hlow.explain.page import Profile
    from hlow.explain.program import ProgramReport

_WIDTH, _LABEL_WIDTH, _PROFILE_RUNS = 110, 26, 5
_LIKE_A_PATH = re.compile(r"[^=(]*[./][^=(]*")


@click.command()
@click.argument("subject")
@inputs_argument
@target_option
@relaxed_option
@click.option("--instruction", metavar="NAME", help="Explain this instruction of the program.")
@click.option("--html", metavar="FILE", help="Write a page that shows every stage.")
@click.option("--no-run", is_flag=True, help="Do not run the program for the page's profile.")
@click.option(
    "--top", type=click.IntRange(0), default=12, metavar="N", help="List N kernels (12); 0 lists all."
)
@click.option("--module", metavar="NAME", help="In a folder: the modules whose names contain NAME.")
@click.option("--diff", metavar="PASS", help="Show what a pass changed: its name, its number, or all.")
@dump_options
def explain(
    subject: str,
    inputs: tuple[str, ...],
    target: str | None,
    relaxed: bool | None,
    instruction: str | None,
    html: str | None,
    no_run: bool,
    top: int,
    module: str | None,
    diff: str | None,
) -> None:
    """Say what the compiler does with a program, and why.

    SUBJECT is a program, a folder that XLA or hlow dumped, the text of an instruction, or the name of an op.
    The inputs, as for `hlow run`, serve the page's profile.
    """
    is_program = subject == "-" or os.path.exists(subject) and not os.path.isdir(subject)
    if instruction is not None and not is_program:
        raise click.UsageError("--instruction needs a program's file")
    if module is not None and not os.path.isdir(subject):
        raise click.UsageError("--module needs a folder of dumps")
    if sum(option is not None for option in (instruction, diff, html)) > 1:
        raise click.UsageError("use only one of --instruction, --diff and --html")
    if inputs and html is None:
        raise click.UsageError(
            f"unexpected argument {inputs[0]!r}: inputs serve only --html, and an instruction needs quotes"
        )
    if html is not None:
        check_output(html, subject, inputs)
    if os.path.isdir(subject):
        print_lines(_folder(Path(subject), module, diff, html))
    elif is_program and instruction is not None:
        print_lines(_named_instruction(subject, instruction.lstrip("%"), target, relaxed))
    elif is_program or html is not None or diff is not None or _LIKE_A_PATH.fullmatch(subject):
        print_lines(_program(subject, None if no_run else inputs, target, relaxed, top, diff, html))
    elif "(" in subject:
        from hlow.explain.instruction import explain_text

        print_lines(_explanations(explain_text(subject)))
    else:
        print_lines(_op(subject.strip().replace("_", "-")))


def _rows(parts: list[tuple[str, str]]) -> Iterator[str]:
    width = max((len(label) for label, _ in parts if len(label) <= _LABEL_WIDTH), default=0) + 4
    for label, meaning in parts:
        if len(label) > _LABEL_WIDTH:
            yield f"  {label[: _WIDTH - 5]}{'...' * (len(label) > _WIDTH - 5)}"
        first = f"  {label if len(label) <= _LABEL_WIDTH else ''}".ljust(width)
        yield from textwrap.wrap(meaning, _WIDTH, initial_indent=first, subsequent_indent=" " * width)


def _numpy(text: str | None) -> list[str]:
    return ["", "In NumPy:", *(f"  {line}" for line in text.splitlines())] if text else []


def _explanations(found: Iterable[Explanation]) -> Iterator[str]:
    for number, (text, parts, numpy) in enumerate(found):
        yield from [""] * bool(number) + [textwrap.shorten(text, 400, placeholder=" ..."), ""]
        yield from [*_rows(parts), *_numpy(numpy)]


def _op(name: str) -> Iterator[str]:
    from hlow.explain.op_pages import op_page

    page = op_page(name)
    yield from textwrap.wrap(f"{name}: {page.text}", _WIDTH)
    yield from ["", *_rows(page.attributes)] if page.attributes else []
    yield from ["", "For example:", f"  {page.example}"] if page.example else []
    yield from _numpy(page.numpy)


def _named_instruction(path: str, name: str, target: str | None, relaxed: bool | None) -> Iterator[str]:
    from hlow.compiler.dump.plans import nests_and_schedule
    from hlow.compiler.pipeline import backend_for
    from hlow.explain.diffs import short_text
    from hlow.explain.instruction import Instructions, suggestion
    from hlow.explain.program import ProgramReport
    from hlow.explain.record import Record
    from hlow.explain.stand_ins import with_stand_ins
    from hlow.readers import parse

    source = load_program(path)
    found = Instructions(source.content if source.form == "hlo" else short_text(parse(source)), source.origin)
    known = [key for block in found.blocks.values() for key in block]
    decisions: list[str] = []
    if not found.named(name):
        backend = backend_for(target)
        module, _ = with_stand_ins(parse(source), backend)
        wanted = {"plan"} & set(backend.stages)
        record = Record(module, backend, wanted, stops=True, relaxed=is_relaxed(path, relaxed))
        for number in range(len(record.pieces)):
            for kernel in ProgramReport(record, number).kernels:
                if kernel.run and kernel.node.name == name:
                    decisions = ["", *nests_and_schedule(kernel.run).splitlines()]
        pieces = (Instructions(short_text(piece.stages["optimised"])) for piece in record.pieces)
        found = max(pieces, key=lambda each: bool(each.named(name)), default=found)
    if not found.named(name):
        known += [key for block in found.blocks.values() for key in block]
        raise HlowError(
            f"{path} has no instruction named {name!r}{suggestion(name, list(dict.fromkeys(known)))}"
        )
    yield from _explanations(found.explain(*place) for place in found.named(name))
    yield from decisions


def _folder(path: Path, wanted: str | None, diff: str | None, html: str | None) -> Iterable[str]:
    from hlow.explain import folder

    dumped = folder.read_folder(path)
    modules = folder.choose(dumped, wanted)
    if html is not None:
        from hlow.explain.page import folder_page

        check_output(html, str(path), [file for module in dumped for file in module.paths])
        return _save(html, folder_page(path.resolve().name, modules))
    if len(modules) > 1 and diff is None:
        return folder.overview(modules)
    if len(modules) > 1:
        raise HlowError(f"--diff needs one module, and {path} has {len(modules)}: choose with --module")
    return folder.report(modules[0], diff)


def _program(
    path: str,
    inputs: tuple[str, ...] | None,
    target: str | None,
    relaxed: bool | None,
    top: int,
    diff: str | None,
    html: str | None,
) -> Iterable[str]:
    from hlow.compiler.pipeline import backend_for
    from hlow.explain import diffs
    from hlow.explain.program import report
    from hlow.explain.record import Record
    from hlow.explain.stand_ins import with_stand_ins
    from hlow.readers import parse

    backend = backend_for(target)
    source, notes = with_stand_ins(parse(load_program(path)), backend)
    relaxed = is_relaxed(path, relaxed)
    if notes:
        print_lines(notes, err=True)
        inputs = None
    with progress("compiling"):
        if html is not None:
            from hlow.explain.page import program_page, traced

            program = traced(source, backend, relaxed)
            return _save(html, program_page(program, _profile(program, inputs)))
        record = Record(source, backend, {"plan"} & set(backend.stages), stops=True, relaxed=relaxed)
    if diff is not None:
        return diffs.selected(record.pass_changes(), diff)
    return report(record, top)


def _profile(program: ProgramReport, inputs: tuple[str, ...] | None) -> Profile | str:
    """Or why there is none."""
    from hlow.cli import arrays, peaks, profile
    from hlow.compiler import pipeline
    from hlow.explain.page import Profile

    record, backend = program.record, program.record.backend
    if inputs is None or backend.target.kind != "cpu":
        return "The program was not run." if inputs is None else "Only programs for the CPU are profiled."
    if record.stages["input"].varying:
        return "A program whose sizes vary is not profiled here: use hlow bench."
    try:
        loaded = pipeline.loaded(record.compiled, backend, record.options)
    except HlowError as error:
        return f"The program does not run here: {error}"
    arguments = arrays.arguments_for(loaded.signature, inputs)
    if not (call := profile.bare_call(loaded, arguments)):
        return "This program cannot be profiled."
    call.run()
    if not (kernels := profile.measure(call, _PROFILE_RUNS)):
        return "The program runs no kernel."
    return Profile(
        [(x.info, x.seconds, x.calls) for x in kernels],
        peaks.flops_per_second(backend.machine, kernels[0].bits, record.options.threads),
        peaks.bytes_per_second(str(backend.target), record.options.threads),
    )


def _save(path: str, page: str) -> list[str]:
    with writing(path) as file:
        file.write(page.encode())
    return [f"wrote {path}"] if os.path.isfile(path) else []  # A device may be standard output itself.
