"""`hlow backend`."""

from __future__ import annotations

import shlex
from contextlib import closing

import click

from hlow.errors import HlowError


@click.group()
def backend() -> None:
    """Start a back end for a new device, and test it."""


@backend.command()
@click.argument("name")
@click.option(
    "--kind",
    type=click.Choice(["cpu", "gpu", "c", "hlo"]),
    required=True,
    help="A CPU or a GPU that LLVM knows, or a device whose compiler takes C or HLO.",
)
def new(name: str, kind: str) -> None:
    """Write the folder NAME: a working back end, as a package with tests."""
    from hlow.cli.porting.scaffold import write_package

    target = write_package(name, kind)
    folder = shlex.quote(name if "/" in name else f"./{name}")
    click.echo(f"Wrote {folder}. Next:\n  pip install -e {folder}\n  hlow backend test {target}")


def _check_known(words: list[str], known: list[str], what: str) -> None:
    if unknown := [word for word in words if word not in known]:
        raise HlowError(f"the kit has no {what} {unknown[0]!r}; it has: {'; '.join(known)}")


@backend.command()
@click.argument("name")
@click.option("--only", multiple=True, metavar="CASE", help="Run this case or stage. May be repeated.")
@click.option("--types", metavar="A,B", help="Run only these element types.")
@click.option(
    "--timeout", type=click.IntRange(1, 86400), default=120, metavar="SECONDS", help="For one program (120)."
)
def test(name: str, only: tuple[str, ...], types: str | None, timeout: int) -> int:
    """Run the conformance kit on the target NAME.

    Prints a table of ops and types, and what to implement next. Exits with 1 if a case fails.
    """
    from hlow.backends import registry
    from hlow.cli.porting import kit
    from hlow.cli.porting.cases import CASES, STAGES, TYPES

    registry.find(name)
    columns = list(TYPES) if types is None else list(dict.fromkeys(types.replace(",", " ").split()))
    _check_known(columns, list(TYPES), "type")
    _check_known(list(only), [*STAGES, *(case.name for case in CASES)], "case")
    cases = [
        x for x in CASES if (not only or x.name in only or x.stage in only) and any(map(x.applies, columns))
    ]
    if not cases:
        raise HlowError("none of these cases applies to these types")
    width = max(len(text) for case in cases for text in (case.stage, f"  {case.name}"))
    stage = ""
    outcomes: list[kit.Outcome] = []

    def show(title: str, cells: list[str]) -> None:
        click.echo((title.ljust(width) + "".join(f" {cell:>5}" for cell in cells)).rstrip())

    with closing(kit.Worker(name, timeout)) as worker:
        for case in cases:
            if case.stage != stage:
                stage = case.stage
                show(stage, columns)
            row = worker.run(case, list(filter(case.applies, columns)))
            outcomes += row
            verdicts = {x.type: x.verdict.upper() if x.verdict in kit.FAILURES else x.verdict for x in row}
            show(f"  {case.name}", [verdicts.get(type, ".") for type in columns])
            if case is CASES[0] and all(x.verdict in kit.FAILURES for x in row):
                click.echo("The other cases need this one, so they were not run.")
                break
    click.echo("\n" + "\n".join(kit.advice(outcomes, name)))
    return int(any(x.verdict in kit.FAILURES for x in outcomes))
