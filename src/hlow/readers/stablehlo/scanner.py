"""A cursor over MLIR text, which reads its tokens and types and places its errors."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType
from hlow.hlo.inference.arrays import ShapeError
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.text.notation import unquote_mlir
from hlow.hlo.verifier import check_shape
from hlow.readers.places import error_at
from hlow.readers.stablehlo.open_sizes import open_size
from hlow.readers.stablehlo.quantised.types import QUANTISED_TYPE, read_quantised

T = TypeVar("T")

MAX_NESTING = 64

STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
WORD = re.compile(r"[A-Za-z_][\w$.]*")
ALIAS = re.compile(r"[#!][A-Za-z_][\w$.-]*")
_SPACE = re.compile(r"\s*+(?://[^\n]*+\s*+)*+")
_STRING = re.compile(STRING)
_BRACKET = re.compile(STRING + r'|->|[][(){}<>"]')
PLAIN_TENSOR = re.compile(r"tensor<\w++(?:<\w++>)?>")
_TENSOR_BODY = re.compile(
    r"\s*((?:(?:[0-9]{1,19}|\?)\s*x\s*)*+)"
    rf"(complex<\s*\w+\s*>|{QUANTISED_TYPE.pattern}|!?[\w.]+)\s*(,.*)?",
    re.DOTALL,
)
_SCALAR = re.compile(r"(?:index|i1|i32|i64|!shape\.witness)\b")  # those that shapes are computed with
_BOUNDS = re.compile(r"#\w+\.(?:bounds<|type_extensions<\s*bounds\s*=\s*\[)([^]>]*)")
_BOUND = re.compile(r"[0-9]{1,19}|\?|-1")


def _mlir_name(dtype: DType) -> str:
    if dtype.is_complex:
        return f"complex<{dtype.real.name}>"
    if dtype.is_float:
        return dtype.name if dtype.bits > 8 else "f" + dtype.name[1:].upper()
    return f"{'ui' if dtype.kind == 'unsigned' else 'i'}{dtype.bits}"


ELEMENT_TYPES = {
    **{_mlir_name(dtype): dtype for dtype in dtypes.BY_NAME.values() if dtype is not dtypes.TOKEN},
    **{f"si{dtype.bits}": dtype for dtype in dtypes.BY_NAME.values() if dtype.kind == "signed"},
    "index": dtypes.S64,
}


class MlirScanner:
    """Between calls, `position` rests on the next token and `end` just after the last one."""

    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        self.origin = origin
        self.position = self.end = 0
        self.depth = 0
        self.types: dict[str, Shape] = {}  # by spelling, aliases included
        self.alias_texts: dict[str, str] = {}  # of attributes and element types, as written
        self.has_open_sizes = self.has_quantised_types = False
        self.advance(0)

    def error(self, cause: str, position: int | None = None) -> HlowError:
        return error_at(self.text, self.origin, self.position if position is None else position, cause)

    def advance(self, end: int) -> None:
        self.end = end
        self.position = _SPACE.match(self.text, end).end()  # type: ignore[union-attr]  # It always matches.

    def peek(self) -> str:
        return self.text[self.position : self.position + 1]

    def at(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.position)

    def accept(self, token: str) -> bool:
        if not self.text.startswith(token, self.position):
            return False
        self.advance(self.position + len(token))
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected '{token}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.advance(found.end())
        return found

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        found = pattern.match(self.text, self.position)
        if not found:
            raise self.error(f"expected {what}")
        self.advance(found.end())
        return found

    def string(self) -> str:
        return unquote_mlir(self.take(_STRING, "a string")[0])

    def name(self) -> str:
        return self.string() if self.at('"') else self.take(WORD, "a name")[0]

    def descend(self) -> None:
        """The caller lowers `depth` again when it leaves."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.error(f"the text nests more than {MAX_NESTING} levels deep")

    def sequence(self, opener: str, item: Callable[[], T], closer: str) -> list[T]:
        self.expect(opener)
        if self.accept(closer):
            return []
        self.descend()
        items = [item()]
        while self.accept(","):
            items.append(item())
        self.depth -= 1
        self.expect(closer)
        return items

    def bracketed(self) -> str:
        """Pass over the bracket that opens here and all that it holds. Returns what lies inside."""
        start, depth = self.position, 0
        if not self.at(("(", "[", "{", "<")):
            raise self.error("expected a bracket")
        for found in _BRACKET.finditer(self.text, start):
            token = found[0]
            if token == '"':
                raise self.error("this string is never closed", found.start())
            if len(token) == 1:
                depth += 1 if token in "([{<" else -1
                if depth == 0:
                    self.advance(found.end())
                    return self.text[start + 1 : found.start()]
        raise self.error("this bracket is never closed")

    def type(self) -> Shape:
        start = self.position
        if (plain := self.match(PLAIN_TENSOR)) or self.accept("tensor"):
            return self.tensor(plain[0] if plain else f"tensor<{self.bracketed()}>", start)
        if self.accept("memref"):  # A pinned array is a value like any other. Its memory's number may follow.
            return self.tensor(f"tensor<{self.bracketed().partition(',')[0]}>", start)
        if self.accept("tuple"):
            return self._within_limits(TupleShape(tuple(self.sequence("<", self.type, ">"))), start)
        if scalar := self.match(_SCALAR):
            return ArrayShape(ELEMENT_TYPES.get(scalar[0], dtypes.PRED))
        name = self.take(ALIAS, "a tensor, tuple or token type")[0]
        if name in ("!stablehlo.token", "!mhlo.token"):
            return ArrayShape(dtypes.TOKEN)
        if name == "!stablehlo.future":  # an asynchronous op runs at its start
            parts = self.sequence("<", self.type, ">")
            return parts[0] if len(parts) == 1 else self._within_limits(TupleShape(tuple(parts)), start)
        if name not in self.types:
            raise self.error(f"type {name} is not supported", start)
        return self.types[name]

    def tensor(self, spelling: str, start: int) -> Shape:
        """The type that is spelt so, here."""
        shape = self.types.get(spelling)
        if shape is None:
            shape = self.types[spelling] = self._tensor(spelling[len("tensor<") : -1], start)
        return shape

    def plain_tensors(self, start: int, end: int) -> list[Shape]:
        """The types in a stretch of text that has only those and punctuation."""
        try:
            return list(map(self.types.__getitem__, PLAIN_TENSOR.findall(self.text, start, end)))
        except KeyError:
            return [self.tensor(x[0], x.start()) for x in PLAIN_TENSOR.finditer(self.text, start, end)]

    def types_or_type(self) -> list[Shape]:
        return self.sequence("(", self.type, ")") if self.at("(") else [self.type()]

    def _tensor(self, body: str, start: int) -> Shape:
        if body.startswith("*"):
            raise self.error("tensors of unknown rank are not supported", start)
        found = _TENSOR_BODY.fullmatch(body)
        if not found:
            raise self.error("malformed tensor type", start)
        words = found[1].split("x")[:-1]
        dims = self._open_dims(words, found[3] or "", start) if "?" in found[1] else tuple(map(int, words))
        return self._within_limits(self._array(self.alias_texts.get(found[2], found[2]), dims, start), start)

    def _array(self, element: str, dims: tuple[int, ...], start: int) -> Shape:
        if element.startswith("!quant."):
            self.has_quantised_types = True
            self._within_limits(ArrayShape(dtypes.PRED, dims), start)
            try:
                return read_quantised(element, dims, ELEMENT_TYPES)
            except ShapeError as problem:
                raise self.error(str(problem), start) from None
        dtype = ELEMENT_TYPES.get(element.replace(" ", ""))
        if dtype is None:
            raise self.error(f"element type {element} is not supported", start)
        return ArrayShape(dtype, dims)

    def _open_dims(self, words: list[str], encoding: str, start: int) -> tuple[int, ...]:
        self.has_open_sizes = True
        listed = _BOUNDS.search(self.alias_texts.get(encoding.strip(", "), encoding))
        bounds = [word.strip() for word in listed[1].split(",")] if listed else ["?"] * len(words)
        if len(bounds) != len(words) or not all(map(_BOUND.fullmatch, bounds)):
            raise self.error("its bounds must give a number or ? for each dimension", start)
        return tuple(
            open_size(int(bound) if bound.isdigit() else None) if "?" in word else int(word)
            for word, bound in zip(words, bounds)
        )

    def _within_limits(self, shape: Shape, start: int) -> Shape:
        try:
            check_shape(shape)
        except ShapeError as problem:
            raise self.error(str(problem), start) from None
        return shape
