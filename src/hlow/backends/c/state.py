"""A library's state: one block of memory, which the caller owns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hlow.backends.c import data
from hlow.backends.c.header import comment, describe
from hlow.kernel.builder import Builder
from hlow.kernel.ir import BOOL, I8, POINTER, VOID, Function, Unit
from hlow.readers.state import StateArray


class StateBlock:
    def __init__(self, arrays: Sequence[StateArray], overread_bytes: int) -> None:
        self.arrays = arrays
        rooms = (x.shape.nbytes + -x.shape.nbytes % data.ALIGNMENT for x in arrays)
        *starts, end = [0, *itertools.accumulate(rooms)]
        self.offsets = {array.name: start for array, start in zip(arrays, starts)}
        self.nbytes = end + overread_bytes if arrays else 0

    def reset_function(self, unit: Unit, constants: data.Data, name: str) -> Function:
        b = Builder(unit, "reset", [POINTER])
        (block,) = b.parameters
        zero, is_volatile = b.constant(0, I8), b.constant(0, BOOL)
        b.call_intrinsic("llvm.memset.p0.i64", VOID, block, zero, b.constant(self.nbytes), is_volatile)
        for array in self.arrays:
            if array.initial is not None:
                first = b.offset(b.address_of(constants.symbol), constants.place(array.initial))
                b.copy(b.offset(block, self.offsets[array.name]), first, array.shape.nbytes)
        return b.function.named(f"{name}_reset")

    def definitions(self, name: str) -> list[str]:
        upper = name.upper()
        lines = ["/* The size of a state, and where its arrays lie in it. */"]
        lines.append(f"#define {upper}_STATE_BYTES ((size_t){self.nbytes})")
        for n, array in enumerate(self.arrays):
            lines.append(describe(f"state{n}", array.name, array.shape))
            lines.append(f"#define {upper}_STATE{n}_OFFSET ((size_t){self.offsets[array.name]})")
            lines.append(f"#define {upper}_STATE{n}_BYTES ((size_t){array.shape.nbytes})")
        return [*lines, ""]

    def declarations(self, name: str) -> list[str]:
        about = (
            f"Gives a state its first values. A state is {name.upper()}_STATE_BYTES bytes of yours, aligned "
            "as by malloc; 64-byte alignment is faster. It holds no pointer, so memcpy copies it. Runs "
            "update it in place, and those on one state may not overlap."
        )
        return [*comment(about), f"void {name}_reset(void *state);", ""]
