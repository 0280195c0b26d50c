"""Where the tasks of an FFT find their lines and their tables."""

from __future__ import annotations

import numpy as np

from hlow.codegen.kernels import Table, Task
from hlow.kernel.ir import Type, Value
from hlow.schedule.base import Workspace
from hlow.schedule.library.fft_tables import Array
from hlow.schedule.simd.library.fft import Lines


class Arrays:
    def __init__(self, real: Type) -> None:
        self.real = real
        self._tables: dict[bytes, Table] = {}

    def table(self, b: Task, numbers: Array) -> Value:
        """Integers become i32, and other numbers take the precision of the transform."""
        types = {"i": "i4", "f": f"f{self.real.nbytes}", "c": f"c{2 * self.real.nbytes}"}
        data = np.ascontiguousarray(numbers, types[numbers.dtype.kind])
        return b.resource(self._tables.setdefault(data.tobytes(), Table(data)))

    def address(self, b: Task, lines: Lines, line: Value, outer: Value | int = 0) -> Value:
        if isinstance(lines.buffer, Workspace):
            base = b.resource(lines.buffer)
        else:
            base = b.operand(0) if lines.buffer == "operand" else b.result()
        return b.offset(base, line * lines.line_stride + outer * lines.outer_stride + lines.offset, self.real)
