"""Splits HLO text into computations and instructions, with a few regex matches for each instruction."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo.limits import MAX_CALL_DEPTH
from hlow.hlo.text.notation import STRING_PATTERN
from hlow.readers.places import error_at

NAME = r"[A-Za-z_][\w.-]*+"
_ARRAY = r"\w++\[[^\[\]]*+\](?:\{[^{}]*+\}|\s++\{[\d,\s]*+(?::[^{}]*+)?\}(?=\s*+[\w{]))?"
_BRACES = rf'\{{(?:[^{{}}"]++|{STRING_PATTERN}|\{{[^{{}}"]*+\}})*+\}}'
_WORD = r'[^\s,"\'{}()\[\]]++'

_COMMENT = re.compile(rf'((?:[^"/]++|{STRING_PATTERN}?|/(?![/*]))*+)(//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)|\Z)')
_HEADER = re.compile(r"\s*HloModule\s+%?([\w.-]+):?")  # the oldest dumps have the colon
_TABLE = re.compile(
    r"\s*(FileNames|FunctionNames|FileLocations|StackFrames)((?:[ \t]*+\n[ \t]*+\d++ [^\n]*+)*+)[ \t]*+\n"
)
_COMPUTATION = re.compile(rf"\s*+(ENTRY\s+)?%?({NAME})\s*+(?=[({{])")
_RESULT = re.compile(rf"\s*+->\s*+(?:{_ARRAY}|\w*(?=\())")
_DEFINITION = re.compile(rf"\s*+(ROOT\s+)?(%?{NAME})\s*+=\s*+({_ARRAY})?")
_OPCODE = re.compile(r"\s*+([a-z][\w-]*+)\s*+(?:\(([^()]*+)\)|(?=\())")
_ATTRIBUTE = re.compile(rf"\s*+,\s*+([\w-]++)\s*+=\s*+(?:({_BRACES}|{_WORD}|{STRING_PATTERN})(?![^\s,}}]))?")
# Values such as `[2,4]<=[8]T(1,0)`, `mesh['a'=2], device_ids=(1,0) {'a'}` and `s32[2] {1, 2}` come in pieces.
_PIECE = re.compile(
    rf"{_WORD}|{STRING_PATTERN}|'[^']*+'|(?:(?<=[\])}}]) *)?([({{\[])|(?<=\]) [-\d][\w.+-]*+(?! *=)"
    r"|(?<=\]),\s*+device_ids="
)
_BRACKETS = {
    pair[0]: re.compile(rf'(?:[^\{pair[0]}\{pair[1]}"]++|{STRING_PATTERN})*+([\{pair[0]}\{pair[1]}])')
    for pair in ("()", "{}", "[]")
}
_OPEN, _CLOSE, _NOT_SPACE = re.compile(r"\s*+\{"), re.compile(r"\s*+\}"), re.compile(r"\S")
_MORE_PROGRAM = re.compile(rf"^[ \t]*(?:ENTRY\b|ROOT\b|%?{NAME} = \(*\w+\[)", re.MULTILINE)
_SIGNATURE_OR_BODY = re.compile(rf"\(\s*+(?:%?{NAME}\s*+:[\s(]*+\w++\[|\)\s*+->)|\{{")
_ANY_INSTRUCTION = re.compile(r"=[\s(]*+\w++\[[\d,\s]*+\]")
_CALLEE_KEYS = {
    "to_apply",
    "calls",
    "body",
    "condition",
    "select",
    "scatter",
    "true_computation",
    "false_computation",
}


class Statement(NamedTuple):
    """An instruction, with its parts still as text."""

    position: int
    is_root: bool
    name: str
    shape: str | None
    opcode: str
    operands: str
    attributes: dict[str, str]


class HloScanner:
    """After construction, holds the parts of the module."""

    def __init__(self, text: str, origin: str) -> None:
        self.original, self.origin = text, origin
        self.text = _COMMENT.sub(_blank_comment, text) if "/*" in text or "//" in text else text
        self.name = "module"
        self.header: dict[str, str] = {}
        self.tables: dict[str, str] = {}
        self.blocks: dict[str, list[Statement]] = {}
        self.entry: str | None = None
        self.depth = 0
        self._scan()

    def error(self, position: int, problem: str) -> HlowError:
        """An error at the first token from this position on."""
        token = _NOT_SPACE.search(self.text, position)
        return error_at(self.original, self.origin, token.start() if token else len(self.text), problem)

    def _scan(self) -> None:
        text, position = self.text, 0
        if header := _HEADER.match(text):
            self.name = header[1]
            position = self._attributes(header.end(), self.header)
        while table := _TABLE.match(text, position):
            self.tables[table[1]] = table[2]
            position = table.end()
        if _DEFINITION.match(text, position):
            statements, end = self._statements(position)
            if text[end:].strip():
                raise self.error(end, "expected an instruction")
            self.blocks["main"] = statements
            return
        while not (self.blocks and self._is_over(position)):
            position = self._computation(position)

    def _is_over(self, position: int) -> bool:
        """Whether all that follows is a log or another module."""
        start = _COMPUTATION.match(self.text, position)
        if start and (self.entry is None or _SIGNATURE_OR_BODY.match(self.text, start.end())):
            return False
        more = _MORE_PROGRAM.search(self.text, position)
        if self.entry is None:  # To stop early would make some other computation the entry.
            return not more and not _ANY_INSTRUCTION.search(self.text, position)
        return not more or "HloModule" in self.text[position : more.start()]

    def _computation(self, position: int) -> int:
        text = self.text
        start = _COMPUTATION.match(text, position)
        if start is None:
            raise self.error(position, "expected a computation")
        name, end = start[2], start.end()
        if text[end] == "(":
            end = self._closing(end)
            if result := _RESULT.match(text, end):
                end = self._closing(result.end()) if text.startswith("(", result.end()) else result.end()
        opening = _OPEN.match(text, end)
        if opening is None:
            raise self.error(end, "expected '{'")
        if name in self.blocks:
            raise self.error(position, f"there are two computations named {name}")
        if start[1]:
            if self.entry is not None:
                raise self.error(position, "there are two ENTRY computations")
            self.entry = name
        return self._attributes(self._block(name, opening.end()), {})

    def _block(self, name: str, start: int) -> int:
        statements, end = self._statements(start)
        closing = _CLOSE.match(self.text, end)
        if closing is None or not statements:
            raise self.error(end, "expected an instruction" + " or '}'" * bool(statements))
        self.blocks[name] = statements
        return closing.end()

    def _statements(self, position: int) -> tuple[list[Statement], int]:
        text, statements = self.text, []
        while definition := _DEFINITION.match(text, position):
            is_root, name, shape = definition.groups()
            start, end = definition.start(1 if is_root else 2), definition.end()
            if shape is None and text.startswith(("(", "b("), end):
                end = self._closing(text.index("(", end))
                shape = text[definition.end() : end]
            call = _OPCODE.match(text, end)
            if call is None:
                raise self.error(end, "expected an op and its operands" if shape else "expected a shape")
            opcode, operands = call.groups()
            end = call.end()
            if operands is None:
                end = self._closing(end)
                operands = text[call.end() + 1 : end - 1]
            attributes: dict[str, str] = {}
            statements.append(
                Statement(start, bool(is_root), name.lstrip("%"), shape, opcode, operands, attributes)
            )
            position = self._attributes(end, attributes)
        return statements, position

    def _attributes(self, position: int, found: dict[str, str]) -> int:
        text = self.text
        while attribute := _ATTRIBUTE.match(text, position):
            key, value = attribute.groups()
            position = attribute.end()
            if key in _CALLEE_KEYS and text.startswith("{", start := position - len(value or "")):
                value, position = self._inline_computation(start)
            elif value is None:
                while piece := _PIECE.match(text, position):
                    position = self._closing(piece.start(1)) if piece[1] else piece.end()
                value = text[attribute.end() : position]
                if not value:
                    raise self.error(position, f"expected a value for {key}")
            if key in found:
                raise self.error(attribute.start(1), f"the attribute {key} is given twice")
            found[key] = value
        return position

    def _inline_computation(self, start: int) -> tuple[str, int]:
        """`to_apply={ ... }` defines a computation in place. Returns a name for it, and its end."""
        self.depth += 1
        if self.depth > MAX_CALL_DEPTH:
            raise self.error(start, f"calls nest more than {MAX_CALL_DEPTH} deep")
        name = f"inline:{start}"
        end = self._block(name, start + 1)
        self.depth -= 1
        return name, end

    def _closing(self, start: int) -> int:
        if end := after_brackets(self.text, start):
            return end
        raise self.error(start, f"this '{self.text[start]}' is never closed")


def after_brackets(text: str, start: int) -> int | None:
    """The position after the bracket that closes the one at `start`, if any does."""
    opening = text[start]
    pattern, depth, position = _BRACKETS[opening], 0, start
    while bracket := pattern.match(text, position):
        depth += 1 if bracket[1] == opening else -1
        position = bracket.end()
        if depth == 0:
            return position
    return None


def _blank_comment(match: re.Match[str]) -> str:
    comment = match[2]
    return match[1] + (re.sub(".", " ", comment) if "\n" in comment else " " * len(comment))
