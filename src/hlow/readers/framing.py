"""Finds where a program starts in text that may also hold a log or prose. Each reader finds its own end."""

from __future__ import annotations

import re
from typing import Literal

from hlow.readers.places import line_number

TextForm = Literal["hlo", "stablehlo"]

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# What glog and TensorFlow put before each line of a logged module.
_LOG_PREFIX = re.compile(r"^(?:[IWEF]\d{4,8} |\d{4}-\d\d-\d\d )[\d:.]+ [^\]\n]{0,200}:\d+\] ?", re.MULTILINE)
_TRAILING_SPACE = re.compile(r"\n(?<=[ \t]\n)")  # Starting at the newline is quick over large constants.
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_NAME = r"%?[A-Za-z_][\w.-]*+"
_DEFINITION = rf"(?:ROOT\s++)?{_NAME}[ \t]*+=[ \t]*+[(\s]*+(?:[a-z]\w*+\[|\))"
_HLO_HEADER = re.compile(
    rf"HloModule[ \t]++%?[\w.-]++[ \t]*+(?:,\s*+(?:\w++\s*+=|\w*+\Z)|\n|\Z|/[/*]|ENTRY\b|{_NAME}\s*+[({{])"
)
# A malformed header counts too: skipping it as prose would drop its aliases and its number of devices.
_HEADLESS_HLO = re.compile(
    rf"^[ \t]*+(?:HloModule\b|ENTRY\s++{_NAME}\s*+[({{]|{_DEFINITION}"
    rf"|{_NAME}[ \t]*+(?:\(\s*+(?:{_NAME}\s*+:|\)\s*+->)|\s*+\{{\s*+(?:/[/*]|{_DEFINITION})))",
    re.MULTILINE,
)
_MLIR_START = re.compile(
    rf"^[ \t]*+(?:module\b[ \t]*+(?:@|attributes\b|\{{(?!\s*+{_DEFINITION}))"
    r'|"?(?:builtin\.module|func\.func|vhlo\.func_v1)\b(?![ \t]*+=)|func[ \t]++@|[#!][\w$.-]++[ \t]*+=)',
    re.MULTILINE,
)
# As in the output of print("lowered:", text).
_LABELLED_MLIR = re.compile(r"\bmodule @[\w$.-]++ (?:attributes \{[^\n]{0,1000}\} )?\{[ \t]*+$", re.MULTILINE)
_LONGEST_LABEL = 300
_OUTER_MLIR_MODULE = re.compile(r'\n(?:module\b|"builtin\.module")')


def find_program(text: str) -> tuple[TextForm, str] | None:
    """The form of the first program, and the text from there on, with its lines numbered as before."""
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = re.sub("\r+\n|\r+", "\n", text)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if _TRAILING_SPACE.search(text):
        text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    start = _find_start(text)
    if start is None or start[1]:
        text = _LOG_PREFIX.sub("", text)
        start = _find_start(text)
    if start is None:
        return None
    form, begin = start
    fence = _FENCE.search(text, begin) if "```" in text or "~~~" in text else None
    margin = "\n" * text.count("\n", 0, begin) + " " * (begin - text.rfind("\n", 0, begin) - 1)
    return form, margin + text[begin : fence.start() if fence else None]


def second_module(form: TextForm, text: str) -> int | None:
    """The line on which another module starts, in what `find_program` gave."""
    start = len(text) - len(text.lstrip())
    if text.startswith(("#", "!"), start):  # Aliases come before the module that uses them.
        start = text.find("{\n", start)
    later = (_HLO_HEADER if form == "hlo" else _OUTER_MLIR_MODULE).search(text, start + 1)
    return line_number(text, later.start() + 1) if later else None


def _find_start(text: str) -> tuple[TextForm, int] | None:
    if _MLIR_START.match(text):
        return "stablehlo", 0
    header = _first_uncommented(_HLO_HEADER, text, len(text))
    if mlir := _MLIR_START.search(text, 0, len(text) if header is None else header):
        labelled = _first_uncommented(_LABELLED_MLIR, text, mlir.start())
        return "stablehlo", mlir.start() if labelled is None else labelled
    if header is not None:
        return "hlo", header
    headless = _HEADLESS_HLO.search(text)
    return ("hlo", headless.start()) if headless else None


def _first_uncommented(pattern: re.Pattern[str], text: str, end: int) -> int | None:
    for match in pattern.finditer(text, 0, end):
        before = text[max(match.start() - _LONGEST_LABEL, 0) : match.start()].rpartition("\n")[2]
        if not before.lstrip().startswith("//"):
            return match.start()
    return None
