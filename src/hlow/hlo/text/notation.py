"""How HLO text spells each kind of attribute value. A reader raises ValueError on anything else."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hlow.hlo.attributes import ConvDims, Dims, Padding, WindowDim, precision_of
from hlow.hlo.collectives import read_groups, show_groups
from hlow.hlo.ir import Alias
from hlow.hlo.text.size_table import read_size

STRING_PATTERN = r'"(?:[^"\\]++|\\[\s\S])*+"'


class Notation(NamedTuple):
    read: Callable[[str], Any]
    show: Callable[[Any], str]


def _inside(text: str, brackets: str = "{}") -> str:
    if len(text) < 2 or text[0] + text[-1] != brackets:
        raise ValueError(f"expected {brackets[0]}...{brackets[1]}")
    return text[1:-1].strip()


def read_ints(text: str) -> Dims:
    inner = _inside(text)
    return tuple(map(read_size, inner.split(","))) if inner else ()


def show_ints(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def _read_axis(text: str) -> int:
    axes = read_ints(text)
    if len(axes) != 1:
        raise ValueError("expected one dimension")
    return axes[0]


def choice(spellings: dict[str, Any]) -> Notation:
    """A value with a fixed set of spellings. The last one listed for a value is printed."""
    words = {value: word for word, value in spellings.items()}

    def read(text: str) -> Any:
        if text not in spellings:
            raise ValueError(f"expected one of {', '.join(spellings)}")
        return spellings[text]

    return Notation(read, words.__getitem__)


def words(*names: str, prefix: str = "") -> Notation:
    """An enumeration, which XLA reads in upper or lower case."""
    exact = choice({prefix + name: name for name in names})
    by_lower_case = {(prefix + name).lower(): prefix + name for name in names}
    return Notation(lambda text: exact.read(by_lower_case.get(text.lower(), text)), exact.show)


_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "\\": "\\\\"}
_UNESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"a": b"\a", b"b": b"\b", b"f": b"\f", b"v": b"\v"}
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]{1,2})|([\s\S]))")
_MLIR_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|[\s\S])")
_UNPRINTABLE = re.compile(r"[^ !#-\[\]-~]")


def to_bytes(text: str) -> bytes:
    """Strings hold bytes that are not UTF-8 as lone surrogates."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def quote(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return _ESCAPES.get(match[0]) or "".join(f"\\{byte:03o}" for byte in to_bytes(match[0]))

    return f'"{_UNPRINTABLE.sub(escape, text)}"'


def unquote(text: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        if match[3]:
            return _UNESCAPES.get(match[3], match[3])
        return bytes([int(match[1], 8) & 255 if match[1] else int(match[2], 16)])

    if len(text) < 2 or text[0] + text[-1] != '""':
        raise ValueError("expected a string in double quotes")
    return from_bytes(_ESCAPE.sub(unescape, to_bytes(text[1:-1]))) if "\\" in text else text[1:-1]


def unquote_mlir(literal: str) -> str:
    """The text of an MLIR string, whose escapes are two hexadecimal digits where HLO's are octal."""

    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else _UNESCAPES.get(code, code)

    text = literal[1:-1]
    return from_bytes(_MLIR_ESCAPE.sub(unescape, to_bytes(text))) if "\\" in text else text


def _read_slice(text: str) -> tuple[Dims, Dims, Dims]:
    inner = _inside(text)
    ranges = [_read_numbers(_inside(part.strip(), "[]"), ":", 1) for part in inner.split(",") if inner]
    starts, limits, strides = zip(*ranges) if ranges else ((), (), ())
    return starts, limits, strides


def _show_slice(ranges: tuple[Dims, Dims, Dims]) -> str:
    parts = (f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in zip(*ranges))
    return "{" + ", ".join(parts) + "}"


def _read_numbers(text: str, separator: str, third: int) -> Dims:
    numbers = tuple(map(read_size, text.split(separator)))
    if len(numbers) not in (2, 3):
        raise ValueError(f"expected two or three numbers between '{separator}'")
    return (*numbers, third)[:3]


def _show_padding(padding: tuple[Padding, ...]) -> str:
    width = 3 if any(each.interior for each in padding) else 2
    return "x".join("_".join(map(str, each[:width])) for each in padding)


_WINDOW_PARTS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("dilation",),
    "rhs_reversal": ("reversed",),
}


def _read_window(text: str) -> tuple[WindowDim, ...]:
    columns: dict[str, list[int]] = {}
    for part in re.sub(" ?= ?", "=", " ".join(_inside(text).split())).split():
        key, _, values = part.partition("=")
        rows = [value.split("_") for value in values.split("x")]
        if key not in _WINDOW_PARTS or any(len(row) != len(_WINDOW_PARTS[key]) for row in rows):
            raise ValueError(f"{part} is not part of a window")
        for index, name in enumerate(_WINDOW_PARTS[key]):
            numbers = [read_size(row[index]) for row in rows]
            columns[name] = [number != 0 for number in numbers] if name == "reversed" else numbers
    if any(len(column) != len(columns.get("size", ())) for column in columns.values()):
        raise ValueError("each part needs a value for each size")
    rows_by_name: list[dict[str, Any]] = [dict(zip(columns, row)) for row in zip(*columns.values())]
    return tuple(WindowDim(**row) for row in rows_by_name)


def _show_window(window: tuple[WindowDim, ...]) -> str:
    parts = []
    for key, names in _WINDOW_PARTS.items():
        rows = [[getattr(dim, name) * 1 for name in names] for dim in window]  # A bool becomes an int.
        default = [WindowDim._field_defaults.get(name) for name in names]
        if any(row != default for row in rows):
            parts.append(f"{key}={'x'.join('_'.join(map(str, row)) for row in rows)}")
    return "{" + " ".join(parts) + "}"


_LABEL_LETTERS = ("bf", "io", "bf")


def _read_labels(text: str) -> ConvDims:
    groups = re.split("_|->", text)
    if len(groups) != 3:
        raise ValueError("expected labels such as b01f_01io->b01f")
    fields: list[Any] = []
    for labels, letters in zip(groups, _LABEL_LETTERS):
        digits = "0123456789"[: len(labels) - 2]
        if sorted(labels) != sorted(letters + digits):
            raise ValueError(f"{labels} must hold {letters[0]}, {letters[1]} and digits from 0, once each")
        fields += [*map(labels.index, letters), tuple(map(labels.index, digits))]
    return ConvDims(*fields)


def _show_labels(dims: ConvDims) -> str:
    groups = []
    for axes, letters in zip(dims.by_array, _LABEL_LETTERS):
        groups.append("".join(label for _, label in sorted(zip(axes, letters + "0123456789"))))
    return "{}_{}->{}".format(*groups)


_PATH = r"(\{[\d,\s]*\})"
_ALIAS = re.compile(rf"{_PATH}\s*:\s*\(\s*(\d+)\s*,\s*{_PATH}\s*(?:,\s*[\w-]+\s*)?\)")


def _read_aliases(text: str) -> tuple[Alias, ...]:
    if _ALIAS.sub("", _inside(text)).replace(",", "").strip():
        raise ValueError("expected aliases such as {0}: (1, {})")
    return tuple(
        Alias(read_ints(out), int(number), read_ints(path)) for out, number, path in _ALIAS.findall(text)
    )


def show_aliases(aliases: Iterable[Alias], kind: str = "") -> str:
    parts = (f"{show_ints(out)}: ({number}, {show_ints(path)}{kind})" for out, number, path in aliases)
    return "{" + ", ".join(parts) + "}"


def _read_names(text: str) -> tuple[str, ...]:
    inner = _inside(text)
    return tuple(name.strip().lstrip("%") for name in inner.split(",") if inner)


INT = Notation(read_size, str)
FLOAT = Notation(float, lambda number: repr(float(number)))
BOOL = choice({"false": False, "true": True})
INTS = Notation(read_ints, show_ints)
PRECISION = Notation(
    lambda text: precision_of(_inside(text).split(",")), lambda pair: "{" + ",".join(pair) + "}"
)
AXIS = Notation(_read_axis, lambda axis: show_ints([axis]))
STRING = Notation(unquote, quote)
CONFIG = Notation(lambda text: text if text.startswith("{") else unquote(text), quote)
SLICE = Notation(_read_slice, _show_slice)
PADDING = Notation(
    lambda text: tuple(Padding(*_read_numbers(part, "_", 0)) for part in text.split("x")), _show_padding
)
WINDOW = Notation(_read_window, _show_window)
LABELS = Notation(_read_labels, _show_labels)
GROUPS = Notation(read_groups, show_groups)
ALIASES = Notation(_read_aliases, show_aliases)
# These two convert names; the printer and the readers map between names and computations.
CALLEE = Notation(lambda text: text.lstrip("%"), str)
CALLEES = Notation(_read_names, lambda names: "{" + ", ".join(names) + "}")
