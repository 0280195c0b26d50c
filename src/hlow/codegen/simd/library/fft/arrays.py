"""Where the tasks of an FFT find their lines and their tables."""

from __future__ import annotations

import numpy as np

from hlow.codegen.kernels import Table, Task
from hlow.kernel.ir import Type, Value
from hlow.schedule.base import Workspace
from hlow.schedule.library import fft_tables
from hlow.schedule.library.fft_tables import Array
from hlow.schedule.simd.library.fft import Lines


class Arrays:
    def __init__(self, real: Type) -> None:
        self.real = real
        # Integers become i32, and other numbers take the precision of the transform.
        self._types = {"i": "i4", "f": f"f{real.nbytes}", "c": f"c{2 * real.nbytes}"}
        self._tables: dict[bytes, Table] = {}
        self._bluesteins: dict[tuple[int, int, bool], list[Table]] = {}

    def table(self, b: Task, numbers: Array) -> Value:
        data = np.ascontiguousarray(numbers, self._types[numbers.dtype.kind])
        return b.resource(self._tables.setdefault(data.tobytes(), Table(data)))

    def bluestein(self, length: int, padded: int, inverse: bool) -> list[Table]:
        """The chirp and its spectrum. Those of a long line are too large to tell apart by their bytes."""
        if (key := (length, padded, inverse)) not in self._bluesteins:
            self._bluesteins[key] = list(map(Table, fft_tables.bluestein(*key, self._types["c"])))
        return self._bluesteins[key]

    def address(self, b: Task, lines: Lines, line: Value | int, outer: Value | int = 0) -> Value:
        if isinstance(lines.buffer, Workspace):
            base = b.resource(lines.buffer)
        else:
            base = b.operand(0) if lines.buffer == "operand" else b.result()
        return b.offset(base, line * lines.line_stride + outer * lines.outer_stride + lines.offset, self.real)
