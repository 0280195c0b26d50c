"""HLO text for reading, and what a pass changed in it, line by line."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.hlo.text.notation import STRING_PATTERN

_MOST_ELEMENTS = 16
_METADATA = re.compile(
    rf'({STRING_PATTERN})|, metadata=\{{(?:[^{{}}"]++|{STRING_PATTERN}|\{{[^{{}}]*+\}})*+\}}'
)
_FRAME_TABLE = re.compile(r"\d+ |(?:FileNames|FunctionNames|FileLocations|StackFrames)?$")


class Change(NamedTuple):
    name: str
    note: str  # its pipeline, or its time
    diff: list[str]  # in unified form; empty if it changed nothing

    @property
    def summary(self) -> str:
        added, removed = (sum(line.startswith(sign) for line in self.diff) for sign in "+-")
        return f"+{added:,} -{removed:,} lines" if self.diff else "changed nothing"


def short_text(module: Module) -> str:
    """With the values of large constants left out."""

    def elide(node: Node) -> Node | None:
        is_large = node.op is ops.CONSTANT and node.array.size > _MOST_ELEMENTS
        return node.with_attrs(value=None) if is_large else None

    return str(rewrite_module(module, elide))


def without_metadata(line: str) -> str:
    return _METADATA.sub(lambda match: match[1] or "", line) if "metadata=" in line else line


def essential_lines(text: str) -> list[str]:
    """Without where things came from, which is long and never affects a result."""
    return [without_metadata(line) for line in text.splitlines() if not _FRAME_TABLE.match(line)]


def changes(first: str, later: Iterable[tuple[str, str, str | None]]) -> list[Change]:
    """From each pass's name, note and text, which is None if it is known to be the same as before."""
    before, found = essential_lines(first), []
    for name, note, text in later:
        after = before if text is None else essential_lines(text)
        diff = [] if after == before else list(difflib.unified_diff(before, after, n=2, lineterm=""))[2:]
        found.append(Change(name, note, diff))
        before = after
    return found


def selected(found: list[Change], wanted: str) -> list[str]:
    """The diffs of the passes with this name or number, or of "all"."""
    chosen = [(n, change) for n, change in enumerate(found, 1) if wanted in ("all", str(n), change.name)]
    if not chosen:
        names = ", ".join(dict.fromkeys(change.name for change in found if change.diff))
        raise HlowError(f"there is no pass {wanted!r}; those that changed the module are {names or 'none'}")
    return [
        line for n, change in chosen for line in (f"== {n}. {change.name}: {change.summary}", *change.diff)
    ]
