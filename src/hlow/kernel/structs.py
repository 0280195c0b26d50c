"""Records in memory with named fields, laid out as in C, for both native code and Python.

    class Job(Struct):
        tasks = Field(I64)
        claimed = Inline(I64)

    job = Job(b, pointer)  # Reading a field emits a load, and setting it a store.
    b.atomic("add", job.claimed, job.tasks)
    Job.at(address).tasks = 4  # The same memory from Python, with ctypes.

A pointer takes 8 bytes on every target, and is an int in Python.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, ClassVar, Self, overload

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, Operand, Type, Value

_CTYPES: dict[Type, Any] = {
    I8: ctypes.c_int8,
    I32: ctypes.c_int32,
    I64: ctypes.c_int64,
    POINTER: ctypes.c_int64,
}


class Field:
    """It follows the field before it, unless `word` says at which 64-bit word it starts."""

    offset: int  # in bytes

    def __init__(self, type: Type, count: int = 1, word: int | None = None) -> None:
        self.type, self.count, self.word = type, count, word

    @overload
    def __get__(self, record: None, owner: object) -> Self: ...
    @overload
    def __get__(self, record: Struct, owner: object) -> Value: ...
    def __get__(self, record: Struct | None, owner: object) -> Self | Value:
        return self if record is None else self.read(record)

    def __set__(self, record: Struct, x: Operand) -> None:
        record.b.store(record.b.coerce(x, self.type), record.address(self))

    def read(self, record: Struct) -> Value:
        return record.b.load(self.type, record.address(self))


class Inline(Field):
    """An array, an atomic or another library's object: as with an array in C, reading it gives its address.

    With a count of zero, it stands for whatever follows the record.
    """

    def read(self, record: Struct) -> Value:
        return record.address(self)


class Struct:
    """The record at `base`, or that at `index` in an array of them. A subclass adds fields at the end."""

    FIELDS: ClassVar[dict[str, Field]] = {}
    SIZE: ClassVar[int] = 0  # in bytes, a whole number of words

    def __init_subclass__(cls) -> None:
        own = {name: field for name, field in vars(cls).items() if isinstance(field, Field)}
        end = cls.SIZE
        for name, field in own.items():
            field.offset = end + -end % field.type.nbytes if field.word is None else 8 * field.word
            assert field.offset >= end, f"{cls.__name__}.{name} overlaps the field before it"
            end = field.offset + field.type.nbytes * field.count
        cls.FIELDS = cls.FIELDS | own
        cls.SIZE = end + -end % 8

    def __init__(self, b: Builder, base: Value, index: Value | int = 0) -> None:
        self.b = b
        self.base = b.offset(base, index * self.SIZE)

    def address(self, field: Field) -> Value:
        return self.b.offset(self.base, field.offset)

    @classmethod
    def local(cls, b: Builder) -> Self:
        """One on the stack, of zeros."""
        record = cls(b, b.local(I64, cls.SIZE // 8))
        for word in range(cls.SIZE // 8):
            b.store(b.constant(0), record.base, word)
        return record

    @classmethod
    @functools.cache
    def ctype(cls) -> Any:
        members, end = [], 0
        for name, field in cls.FIELDS.items():
            member = _CTYPES[field.type] if field.count == 1 else _CTYPES[field.type] * field.count
            members += [(f"_before_{name}", ctypes.c_char * (field.offset - end)), (name, member)]
            end = field.offset + ctypes.sizeof(member)
        members.append(("_padding", ctypes.c_char * (cls.SIZE - end)))
        # Without slots, ctypes would take a misspelt field as a new attribute.
        return type(cls.__name__, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})

    @classmethod
    def at(cls, address: int) -> Any:
        return cls.ctype().from_address(address)

    @classmethod
    def words(cls, **values: int) -> list[int]:
        """A record as 64-bit words, for a table. The fields that are not given are zero."""
        return memoryview(bytes(cls.ctype()(**values))).cast("q").tolist()
