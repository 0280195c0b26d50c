"""The hlow command. Each of its commands imports the compiler only once it runs."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

import click

from hlow.cli.bench import bench
from hlow.cli.common import print_table
from hlow.cli.compile import compile_command
from hlow.cli.dump_options import xla_flags
from hlow.cli.explain import explain
from hlow.cli.opt import opt
from hlow.cli.porting.commands import backend
from hlow.cli.reduce import reduce
from hlow.cli.run import run
from hlow.errors import HlowError
from hlow.runtime import job

REFUSED, INTERNAL_ERROR, INTERRUPTED, BROKEN_PIPE = 2, 70, 130, 141


@click.command()
def targets() -> None:
    """List the targets: which run here, and how to get the rest."""
    from hlow.backends.registry import survey

    rows = [(row.target, "yes" if row.runs else "no", " ".join(row.note.split())) for row in survey()]
    print_table([("target", "runs", "note"), *rows])


@click.group(
    commands=[run, opt, compile_command, bench, explain, reduce, targets, backend],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="hlow", message="hlow %(version)s")
def commands() -> None:
    """Compile and run StableHLO and HLO programs."""


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except click.ClickException as error:
        error.show()
        return REFUSED
    except HlowError as error:
        return _fail(str(error), REFUSED)
    except MemoryError as error:
        return _fail(f"out of memory. {error}".strip(), REFUSED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        _drop_output()
        return BROKEN_PIPE
    except OSError as error:
        _drop_output()
        return _fail(f"{error.filename or 'input or output'}: {error.strerror or error}", REFUSED)
    except Exception as error:
        if os.environ.get("HLOW_TRACEBACK"):
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return _fail(
            f"this is a bug in hlow ({cause}); set HLOW_TRACEBACK=1 to see the trace", INTERNAL_ERROR
        )


def _dispatch(arguments: list[str]) -> int:
    try:
        with xla_flags(arguments) as rest, commands.make_context("hlow", rest or ["--help"]) as context:
            return commands.invoke(context) or 0
    except click.exceptions.Exit as stop:
        return stop.exit_code


def _warn(message: Warning | str, *place: object, **more: object) -> None:
    click.echo(f"hlow: warning: {message}", err=True)


def _fail(message: str, status: int) -> int:
    click.echo(f"hlow: {message}", err=True)
    job.end(status)
    return status


def _drop_output() -> None:
    """Python flushes standard output as it exits, which would fail again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
