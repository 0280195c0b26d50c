"""What a loaded program holds for each call site of a user's function."""

from __future__ import annotations

import ctypes
from typing import Any, Protocol

from hlow.codegen.call_site import CallHeader, CallSite
from hlow.errors import HlowError
from hlow.finalisers import Finalised

_Reference: Any = ctypes.py_object


class Binding(Finalised):
    """The kernel puts `record` in the call's header. Its first word is this object."""

    def __init__(self, site: CallSite, record: int = 0) -> None:
        self._owner = ctypes.c_int64(id(self))
        self.site, self.record = site, record or ctypes.addressof(self._owner)

    @staticmethod
    def of(operand_list: int) -> Binding:
        """That of a call which is running."""
        binding: Binding = _Reference.from_address(CallHeader.at(operand_list - CallHeader.SIZE).site).value
        return binding

    def error(self, status: int, failure: int) -> HlowError:
        """For a call that gave a nonzero status, and left `failure` in its header."""
        return HlowError(f"{self.site.describe()} failed with status {status}")


class Target(Protocol):
    """What a custom call's name stands for."""

    def address(self) -> int:
        """Of `int f(operands, results)`, valid for the life of the process."""

    def bind(self, site: CallSite, threads: int) -> Binding: ...
