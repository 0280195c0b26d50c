"""Tells `hlow reduce` whether a case fails, and how."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable

from hlow.cli import arrays, outputs
from hlow.compiler import pipeline
from hlow.errors import HlowError
from hlow.explain.cases import Case
from hlow.explain.nans import has_nan
from hlow.explain.results import as_tuple, differences
from hlow.explain.wrong_numbers import compiled
from hlow.readers import parse

# Describes the failure; empty if there is none.
Trial = Callable[[Case], str]


def kind(failure: str) -> str:
    """A failure without the shapes, names and numbers that change as a case shrinks."""
    return re.sub(r"\[[^\]]*\]|\d+", "", failure.partition("; at ")[0].rpartition(" = ")[2])


def save(case: Case, module_path: str, data_path: str) -> None:
    with outputs.writing(module_path) as file:
        file.write(str(case.module).encode(errors="backslashreplace"))
    arrays.save(data_path, case.arrays)


def command_words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise HlowError(f"cannot read the command {command!r}: {error}") from None
    if not words:
        raise HlowError("--test needs a command")
    return words


def external(words: list[str], seconds: int) -> Trial:
    def trial(case: Case) -> str:
        with tempfile.TemporaryDirectory() as folder:
            paths = [os.path.join(folder, f"case.{suffix}") for suffix in ("hlo", "npz")]
            save(case, *paths)
            try:
                quiet = subprocess.DEVNULL
                done = subprocess.run(
                    [*words, *paths], stdin=quiet, stdout=quiet, stderr=quiet, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                return ""
        return "" if done.returncode else "the test command exits with 0"

    return trial


def built_in(target: str | None, wants_nan: bool, seconds: int) -> Trial:
    backend = pipeline.backend_for(target)
    if backend.target.kind == "cpu":
        # Loads the compiler once, rather than in each child. A GPU's driver would not survive the fork.
        compiled(parse("x = f32[] parameter(0)\nROOT y = f32[] negate(x)"), backend)

    def failure(case: Case) -> str:
        values = as_tuple(compiled(case.module, backend)(*case.arrays))
        if wants_nan:
            is_new = not any(map(has_nan, case.arrays)) and any(map(has_nan, values))
            return "a result has a NaN, and no input has" if is_new else ""
        return "".join(differences(case.module, values, case.reference_results())[:1])

    return lambda case: _in_child(lambda: failure(case), seconds, only_answers=wants_nan)


def _in_child(work: Callable[[], str], seconds: int, only_answers: bool) -> str:
    """A crash or a hang is a failure like any other, unless `only_answers`."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            try:
                answer = work()
            except Exception as error:
                answer = "" if only_answers else f"{type(error).__name__}: {error}"
            os.write(writing, answer.encode(errors="replace")[:4000])
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read().decode(errors="replace")
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) >= 0 or only_answers:
        return answer
    return "it hangs" if -status == signal.SIGALRM else f"it crashes with {signal.Signals(-status).name}"
