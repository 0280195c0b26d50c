"""Errors that point into a program's text."""

from __future__ import annotations

from hlow.errors import HlowError

_EXCERPT_WIDTH = 160


def line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def error_at(text: str, origin: str, position: int, problem: str) -> HlowError:
    """The problem, with its line and column, over the source line and a caret."""
    if position >= len(text):
        position, problem = len(text.rstrip()), f"{problem}, but the text ends here"
    line_start = text.rfind("\n", 0, position) + 1
    left = max(line_start, position - _EXCERPT_WIDTH // 2)
    excerpt = text[left : left + _EXCERPT_WIDTH].partition("\n")[0]
    excerpt = "".join(c if c.isprintable() else " " for c in excerpt).rstrip()
    place = f"{origin}:{line_number(text, position)}:{position - line_start + 1}"
    return HlowError(f"{place}: {problem}\n  {excerpt}\n  {' ' * (position - left)}^")
