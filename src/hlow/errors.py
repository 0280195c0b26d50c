"""The exceptions that users see, and the warnings."""

from collections.abc import Sequence
from typing import Any


class HlowError(Exception):
    """hlow refused a program, an argument or an option. The message names the place and the cause."""

    __module__ = "hlow"


class OutOfMemory(HlowError):
    """The host or a device has no room for a program's arrays."""


class FailedCheck(HlowError, RuntimeError):
    """A program's own check of its data failed. Code written for eager torch catches a RuntimeError."""

    def __init__(self, complaint: str, results: Sequence[Any] = ()) -> None:
        super().__init__(complaint)
        self.results = results  # They mean nothing, but for those that are state.


class HandlerError(HlowError):
    """A handler for XLA's FFI failed. `code` is the number that XLA has for the kind of error."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


class RecompilationWarning(UserWarning):
    """A program is compiled again for each new size. The message says why."""

    __module__ = "hlow"


class FallbackWarning(UserWarning):
    """Some of a program's ops run on the CPU, since its target does not take them."""

    __module__ = "hlow"
