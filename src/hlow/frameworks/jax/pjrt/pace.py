"""Whether the caller of a program should wait for it, from what the program holds and how long it takes."""

from __future__ import annotations

from hlow.backends.cpu.loader import LoadedImage
from hlow.backends.interface import Runner
from hlow.frameworks.jax.pjrt.traits import Traits
from hlow.runtime import user_calls

# Handing a program to another thread and waking its caller takes some tens of microseconds.
_LONG_SECONDS = 1e-3
_TEDIOUS_SECONDS = 5  # Someone may well want to stop a loop that takes longer.
# Those of a few cores. They need be right only within a factor of ten, and only until the first run.
_FLOPS_A_SECOND, _BYTES_A_SECOND = 1e11, 2e10


class Pace:
    """A program `shares_process` if it runs on one device, and its caller may have others to keep busy."""

    def __init__(self, runner: Runner, traits: Traits, is_on_host: bool, shares_process: bool) -> None:
        self._traits, self._shares_process = traits, shares_process
        # A callback's effects and errors belong to its call.
        self._needs_caller = any(map(user_calls.is_registered_here, traits.custom_calls)) or not is_on_host
        steps = runner.image.steps.values() if isinstance(runner, LoadedImage) else ()
        self._seconds = sum(x.flops / _FLOPS_A_SECOND + x.nbytes / _BYTES_A_SECOND for x in steps)
        self._has_run = False

    def note_run(self, seconds: float) -> None:
        self._seconds = min(seconds, self._seconds) if self._has_run else seconds
        self._has_run = True

    def is_long(self) -> bool:
        return self._seconds > _LONG_SECONDS or self._traits.has_loop and not self._has_run

    def must_be_waited_for(self) -> bool:
        """Ctrl-C can stop only a program that its caller is waiting for."""
        is_tedious = self._traits.has_loop and (not self._has_run or self._seconds > _TEDIOUS_SECONDS)
        return self._needs_caller or (self._traits.has_open_loop or is_tedious) and not self._shares_process
