"""MLIR attributes as plain Python values, and checked access to them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.hlo.dtypes import DType
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.sizes import Size
from hlow.hlo.text.notation import unquote_mlir
from hlow.readers.stablehlo.literals import Dense
from hlow.readers.stablehlo.open_sizes import is_open
from hlow.readers.stablehlo.scanner import ALIAS, STRING, WORD, MlirScanner

_MAX_LIST_LENGTH = 1 << 20

SYMBOL = re.compile(rf"@([\w$.-]+|{STRING})")
_NUMBER = re.compile(r"-?(?:(0x[0-9A-Fa-f]{1,32})|[0-9]{1,400}(\.[0-9]*(?:[eE][-+]?[0-9]+)?)?)")
_SCALAR_TYPE = re.compile(r":\s*(?:[su]?i[0-9]+|index|(b?f[0-9]\w*))")
_INTEGER = r"-?[0-9]{1,19}+"
INTEGERS = rf"(?:{_INTEGER}(?:, {_INTEGER})*+)?"
_INTEGER_LIST = re.compile(rf"(?:\[|array<i64: )(?=-?[0-9])({INTEGERS})[]>]")
# The commonest entries, each as one token. Their values are a plain string, an integer, or a list of those.
_PLAIN_ENTRY = re.compile(
    rf'({WORD.pattern}) = (?:"([^"\\\n]*+)"|({_INTEGER})(?: : i[0-9]+)?|\[({INTEGERS})\])(?=[,}}>])'
)
_FLAT_DICTIONARY = re.compile(r"\{[^{}\n]{0,1000}+\}")
_ARRAY_HEAD = re.compile(r"array\s*<\s*\w+")
_COMPLEX = re.compile(r"<\s*:\s*\w+\s([^<>]*)>")
_ENUM = re.compile(r"<\s*\w+\s+(\w+)\s*>")
_STRUCT_HEAD = re.compile(r"<\s*(?:raw\s+(?=\w+\s*=)|(?=\w+\s*=|>))")


class Symbol(str):
    """A reference to a function."""


class Scalar(str):
    """A number that Python has no type for, as a dense literal would spell it."""


class Attributes(dict[str, Any]):
    """A dictionary attribute. Getters take every spelling of a key, as the pretty forms have their own."""

    text = "{}"  # as written

    def _get(self, keys: tuple[str, ...], default: Any, kind: Any, what: str) -> Any:
        for key in keys:
            if key in self:
                if not isinstance(self[key], kind):
                    raise ShapeError(f"attribute '{key}' must be {what}")
                return self[key]
        if default is None:
            raise ShapeError(f"attribute '{keys[0]}' is missing")
        return default

    def integer(self, *keys: str, default: int | None = None) -> int:
        return int(self._get(keys, default, int, "an integer"))

    def number(self, *keys: str) -> float:
        return float(self._get(keys, None, float, "a floating-point number"))

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self._get(keys, default, int, "true or false"))

    def string(self, *keys: str, default: str | None = None) -> str:
        return str(self._get(keys, default, str, "a name or a string"))

    def choice(self, *keys: str, among: Sequence[str], default: str | None = None) -> str:
        value = self.string(*keys, default=default)
        if value not in among:
            raise ShapeError(f"attribute '{keys[0]}' must be one of {', '.join(among)}")
        return value

    def record(self, *keys: str) -> Attributes:
        return self._get(keys, Attributes(), Attributes, "a dictionary")

    def items_of(self, *keys: str) -> list[Any]:
        return self._get(keys, [], list, "a list")

    def records(self, *keys: str) -> list[Attributes]:
        found = self.items_of(*keys)
        require(all(isinstance(item, Attributes) for item in found), f"'{keys[0]}' must list dictionaries")
        return found

    def scalar(self, key: str, dtype: DType) -> np.ndarray:
        value = self._get((key,), None, (int, float, Scalar), "a number")
        decoded = Dense(ArrayShape(dtype), str(value).lower()).decode()
        assert decoded is not None
        return decoded

    def literal(self, *keys: str) -> Dense:
        return self._get(keys, None, Dense, "a dense literal")

    def integers(self, *keys: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list of integers, flattened if it has rows."""
        return as_integers(self._get(keys, default, (list, Dense), "a list of integers"), keys[0])


def as_integers(value: Any, key: str) -> tuple[int, ...]:
    if isinstance(value, Dense) and value.shape.size <= _MAX_LIST_LENGTH:
        array = value.decode()
        value = None if array is None else np.broadcast_to(array, value.shape.dims).ravel().tolist()
    if isinstance(value, (list, tuple)):
        if not value or ({*map(type, value)} == {int} and max(map(abs, value)) < 2**63):
            return tuple(value)
        flat = tuple([item for row in value for item in (row if isinstance(row, list) else (row,))])
        if all(isinstance(item, Size) or (isinstance(item, int) and abs(item) < 2**63) for item in flat):
            return flat
    raise ShapeError(f"attribute '{key}' must be a list of integers")


def integers_in(listed: str) -> list[int]:
    return list(map(int, listed.split(","))) if listed else []


class AttributeParser(MlirScanner):
    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text, origin)
        self.aliases: dict[str, Any] = {}
        self.resources: dict[str, str] = {}
        self._dictionaries: dict[str, Attributes] = {}  # by their text

    def symbol(self) -> Symbol:
        name = self.take(SYMBOL, "a name that starts with '@'")[1]
        return Symbol(unquote_mlir(name) if name.startswith('"') else name)

    def dictionary(self) -> Attributes:
        """Those that are written alike are read once, so nobody may change one."""
        start = self.position
        flat = _FLAT_DICTIONARY.match(self.text, start)
        if flat and flat[0] in self._dictionaries:
            self.advance(flat.end())
            return self._dictionaries[flat[0]]
        found = Attributes(self.sequence("{", self._entry, "}"))
        found.text = self.text[start : self.end]
        if flat and flat.end() == self.end:
            self._dictionaries[found.text] = found
        return found

    def _entry(self) -> tuple[str, Any]:
        if plain := self.match(_PLAIN_ENTRY):
            key, string, integer, listed = plain.groups()
            return key, int(integer) if integer else string if listed is None else integers_in(listed)
        return self.name(), self.attribute() if self.accept("=") else True

    def attribute(self) -> Any:
        """Any attribute. One that no op reads may come back as its text."""
        if simple := self.match(_INTEGER_LIST):
            return integers_in(simple[1])
        match self.peek():
            case "[":
                return self.sequence("[", self.attribute, "]")
            case "{":
                return self.dictionary()
            case '"':
                return self.string()
            case "@":
                return self.symbol()
            case "#":
                return self._dialect_attribute()
            case "<":
                return self._struct() if self.match(_STRUCT_HEAD) else self.bracketed()
            case "(":
                inputs = self.types_or_type()
                self.expect("->")
                return inputs, self.types_or_type()
        if number := self.match(_NUMBER):
            return self._number(number)
        if self.match(_ARRAY_HEAD):
            return self.sequence(":" if self.at(":") else "", self.attribute, ">")
        if self.at(("dense<", "dense_resource<", "opaque<")):
            return self.dense()
        word = self.take(ALIAS if self.at("!") else WORD, "an attribute")[0]
        if self.position == self.end and self.at(("<", "(")):
            return f"{word}<{self.bracketed()}>"
        return {"true": True, "false": False}.get(word, word)

    def _number(self, number: re.Match[str]) -> int | float | Scalar:
        suffix = self.match(_SCALAR_TYPE)
        float_type = suffix and suffix[1]
        if not number[1]:
            return float(number[0]) if number[2] or float_type else int(number[0])
        bits = int(number[0], 16)
        if float_type in ("f32", "f64") and 0 <= bits < 1 << int(float_type[1:]):
            width = int(float_type[1:]) // 8
            return float(np.array(bits, f"u{width}").view(f"f{width}"))
        return Scalar(number[0]) if float_type else bits

    def _dialect_attribute(self) -> Any:
        name = self.take(ALIAS, "an attribute")[0]
        if self.position != self.end or not self.at("<"):
            return self.aliases.get(name, name)
        if enum := self.match(_ENUM):
            return enum[1]
        if name.startswith(("#stablehlo.", "#mhlo.", "#chlo.")) and self.match(_STRUCT_HEAD):
            return self._struct()
        if name == "#complex.number" and (parts := self.match(_COMPLEX)):
            if self.accept(":"):
                self.attribute()
            return Scalar(f"({parts[1]})")
        return self.bracketed()

    def _struct(self) -> Attributes:
        return Attributes(self.sequence("", self._entry, ">"))

    def dense(self) -> Dense:
        form = "dense"
        if not self.accept("dense<"):
            form = self.take(WORD, "a literal")[0]
            self.expect("<")
        start, end = self.position, self.text.find(">", self.position)
        if end < 0:
            raise self.error("this literal is never closed")
        self.advance(end + 1)
        self.expect(":")
        shape = self.type()
        if not isinstance(shape, ArrayShape) or (self.has_open_sizes and is_open(shape)):
            raise self.error("a literal must have a tensor type of fixed sizes", start)
        body = self.text[start:end]
        if form == "dense" and "//" in body:
            body = re.sub(r"//[^\n]*", "", body)
        return Dense(shape, body, None if form == "dense" else self.resources)
