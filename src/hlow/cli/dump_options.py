"""`--dump`, `-v` and XLA's flags, which hold for as long as a command runs."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from hlow.compiler.dump.request import FLAGS, asking, log, split_flags

Command = TypeVar("Command", bound=Callable[..., Any])


@contextmanager
def xla_flags(arguments: list[str]) -> Iterator[list[str]]:
    """Takes the flags out, and gives the other arguments."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, rest = split_flags(arguments[:end])
    if unknown := next((word for word in rest if word.startswith("--xla_")), None):
        known = ", ".join(f"--{name}" for name in sorted(FLAGS))
        raise click.UsageError(f"cannot use {unknown}: write --NAME=VALUE, with one of {known}")
    with asking(flags):
        yield rest + arguments[end:]


@contextmanager
def _logging() -> Iterator[None]:
    handler, level = logging.StreamHandler(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        with asking({"fresh": "yes"}):
            yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)


def _dump(context: click.Context, _: click.Parameter, folder: str | None) -> None:
    if folder is not None:
        context.find_root().with_resource(asking({"dump": folder}))


def _verbose(context: click.Context, _: click.Parameter, is_on: bool) -> None:
    if is_on:
        context.find_root().with_resource(_logging())


def dump_options(command: Command) -> Command:
    shared: dict[str, Any] = {"expose_value": False}
    verbose = click.option(
        "-v", "--verbose", is_flag=True, callback=_verbose, help="Log each stage's time.", **shared
    )
    dump = click.option(
        "--dump", metavar="DIR", callback=_dump, help="Write every stage under DIR.", **shared
    )
    return dump(verbose(command))
