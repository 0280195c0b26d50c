import ctypes

import numpy as np
import pytest
from support.kernel_runner import compile_kernel

from hlow.kernel.ir import I8, I32, I64, POINTER
from hlow.kernel.structs import Field, Inline, Struct


class Mixed(Struct):
    small = Field(I8)
    middle = Field(I32)
    pointer = Field(POINTER)
    row = Inline(I32, 3)


class Longer(Mixed):
    count = Field(I64)
    far = Field(I32, word=8)


def test_fields_lie_where_c_puts_them():
    class InC(ctypes.Structure):
        _fields_ = [
            ("small", ctypes.c_int8),
            ("middle", ctypes.c_int32),
            ("pointer", ctypes.c_void_p),
            ("row", ctypes.c_int32 * 3),
        ]

    for name, field in Mixed.FIELDS.items():
        assert field.offset == getattr(InC, name).offset == getattr(Mixed.ctype(), name).offset
    assert Mixed.SIZE == ctypes.sizeof(InC) == ctypes.sizeof(Mixed.ctype())
    assert (Longer.count.offset, Longer.far.offset, Longer.SIZE) == (32, 64, 72)


def test_native_code_and_python_see_the_same_fields():
    def update(b, records):
        record = Longer(b, records, 1)
        record.far = record.middle + 1
        record.count += 5
        b.store(record.middle, record.row, 2)

    words = np.array(Longer.words() + Longer.words(small=-1, middle=7, count=2), np.int64)
    compile_kernel(update, 1)(words)
    second = Longer.at(words.ctypes.data + Longer.SIZE)
    assert (second.small, second.far, second.count, list(second.row)) == (-1, 8, 7, [0, 0, 7])
    assert not words[: Longer.SIZE // 8].any()


def test_a_misspelt_or_overlapping_field_is_refused():
    with pytest.raises(AttributeError, match="midle"):
        Mixed.words(midle=1)
    with pytest.raises(AssertionError, match="Crowded.late overlaps"):

        class Crowded(Mixed):
            late = Field(I64, word=1)
