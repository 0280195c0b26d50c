"""What `loc(...)` says about where an op came from."""

from __future__ import annotations

import re
from collections.abc import Mapping

from hlow.hlo.ir import Metadata
from hlow.hlo.text.notation import unquote_mlir
from hlow.readers.stablehlo.scanner import STRING

_PART = re.compile(rf"(#[\w$.-]+)|({STRING})(?::([0-9]{{1,9}}))?|(callsite)|<[^<>]*>")
_LIBRARY_FILE = re.compile(r"(?:site|dist)-packages|(?:^|/)(?:jax/_src|tensorflow/python)/")
_NOWHERE = Metadata()


class Locations:
    """The outermost name is the op's; the place is the innermost frame outside a framework."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self._known: dict[str, Metadata] = {}

    def metadata(self, location: str) -> Metadata | None:
        text = self._aliases.get(location, location)
        if text not in self._known:
            self._resolve(text)
        found = self._known[text]
        return None if found == _NOWHERE else found

    def _resolve(self, root: str) -> None:
        # No recursion: a traceback is a chain of aliases as long as the user's stack.
        stack: list[tuple[str, list[tuple[str, ...]] | None]] = [(root, None)]
        while stack:
            text, parts = stack.pop()
            if parts is not None:
                self._known[text] = self._merge(parts)
            elif text not in self._known:
                self._known[text] = _NOWHERE  # what a cycle back to it sees
                parts = _PART.findall(text)
                stack.append((text, parts))
                stack += [(self._aliases.get(part[0], ""), None) for part in parts if part[0]]

    def _merge(self, parts: list[tuple[str, ...]]) -> Metadata:
        op_name = op_type = file = ""
        line, in_traceback = 0, False
        for alias, string, number, callsite in parts:
            in_traceback |= bool(callsite)
            if alias:
                part = self._known[self._aliases.get(alias, "")]
            elif number:
                part = Metadata(source_file=unquote_mlir(string), source_line=int(number))
            elif string.endswith(':"'):
                part = Metadata(op_type=unquote_mlir(string)[:-1])
            else:
                part = Metadata(op_name=unquote_mlir(string))
            if not in_traceback:  # there, names are those of Python functions
                op_name, op_type = op_name or part.op_name, op_type or part.op_type
            if part.source_file and (
                not file or (_LIBRARY_FILE.search(file) and not _LIBRARY_FILE.search(part.source_file))
            ):
                file, line = part.source_file, part.source_line
        return Metadata(op_name, op_type, file, line)
