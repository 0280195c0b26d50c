"""State: named arrays that a program keeps from call to call.

A function with `k` state arrays takes them as its last `k` parameters, and gives their new values as its last
`k` results, in the same order and with the same shapes. One that it only reads is given back as it came.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape

Array = np.ndarray[Any, Any]


class StateArray(NamedTuple):
    name: str  # Functions share the arrays whose names are equal.
    shape: ArrayShape
    initial: Array | None = None  # its bytes; None if all are zero, so that an empty cache takes no room

    @staticmethod
    def of(name: str, value: Array) -> StateArray:
        """With a copy of this value as its first."""
        shape = ArrayShape(dtypes.from_numpy(value.dtype), value.shape)
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return StateArray(name, shape, content.copy() if content.any() else None)

    def fresh(self) -> Array:
        """A new array that holds the initial value."""
        if self.initial is None:
            return np.zeros(self.shape.dims, self.shape.dtype.numpy)
        return self.initial.copy().view(self.shape.dtype.numpy).reshape(self.shape.dims)
