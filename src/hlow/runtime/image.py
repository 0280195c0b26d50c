"""A compiled program as plain data, with no address in it: what the JIT loads and the cache stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hlow.codegen.kernels import External
from hlow.runtime import memory
from hlow.runtime.interpreter import TableHeader

# The name of one of the image's functions, constant data, or something to look up.
Static = str | np.ndarray[Any, Any] | External


class StepInfo(NamedTuple):
    """What a profile says about a kernel."""

    name: str
    flops: int
    nbytes: int
    sources: tuple[str, ...]

    @property
    def instruction(self) -> str:
        """Its name in the optimised module, or the first one's if several kernels run side by side."""
        return self.name.partition(" ")[0]


class Code(NamedTuple):
    """Object files."""

    own: list[bytes]
    # Each has one function, under this name, which any program may call. It calls only those before it.
    shared: dict[str, bytes]


@dataclass(eq=False)
class Image:
    code: Code
    table: np.ndarray[Any, Any]  # its bytes, for `runtime.interpreter`
    statics: list[Static]
    arena_bytes: int
    is_parallel: bool
    donations: dict[int, int]  # result -> the argument whose memory it takes
    steps: dict[int, StepInfo]

    @property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return TableHeader.at(self.table.ctypes.data).scratch_step

    def workspace_bytes(self, threads: int) -> int:
        return TableHeader.at(self.table.ctypes.data).scratch + threads * self.scratch_bytes

    def align_constants(self) -> None:
        self.statics = [memory.aligned(x) if isinstance(x, np.ndarray) else x for x in self.statics]


STORED_CLASSES = Image, Code, StepInfo, External
