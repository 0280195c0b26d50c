"""Users' names and text, made safe for C."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from hlow.errors import HlowError

# Of C and of C++, since a header serves both.
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl
    concept const constexpr continue decltype default delete do double else enum explicit export extern
    false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
    operator or or_eq private protected public register requires restrict return short signed sizeof static
    struct switch template this throw true try typedef typeid typename typeof union unsigned using virtual
    void volatile while xor xor_eq"""


def c_identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    return name if re.match("[A-Za-z]", name) else f"hlow_{name}"


def library_name(stem: str) -> str:
    """Characters beyond ASCII are spelt by number, or all names of one length in a script would be one."""
    return c_identifier(_in_ascii(stem))


def _in_ascii(text: str) -> str:
    composed = unicodedata.normalize("NFC", text)  # macOS may hand back a file's name decomposed.
    return re.sub(r"[^A-Za-z0-9_]", "_", "".join(c if c.isascii() else f"u{ord(c):04x}" for c in composed))


def distinct_macros(names: Sequence[str], what: str) -> list[str]:
    """How each name is spelt inside a macro's."""
    taken: dict[str, str] = {}
    for name in names:
        if (other := taken.setdefault(macro := _in_ascii(name).upper(), name)) != name:
            raise HlowError(f"the {what} {other!r} and {name!r} would both be {macro} in C: rename one")
    return list(taken)


def function_prefixes(library: str, names: Sequence[str]) -> list[str]:
    """What starts the C names of each function. A lone one is named "", and has the library's."""
    distinct_macros(names, "functions")
    return [f"{library}_{_in_ascii(name)}" if name else library for name in names]


def custom_call_symbol(target: str, taken: dict[str, str]) -> str:
    """The function that the user defines for a custom call. Adds it to `taken`, as symbol -> target."""
    symbol = f"hlow_{target}" if target in _KEYWORDS.split() else c_identifier(target)
    if (other := taken.setdefault(symbol, target)) != target:
        raise HlowError(f"the custom calls {other!r} and {target!r} would both be {symbol} in C")
    return symbol


def comment_text(text: str) -> str:
    """Nothing is left that could end a comment, start one, or be a trigraph."""
    return re.sub(r"[^\w .,:+\[\]()<>'=-]", "_", text[:80], flags=re.ASCII)
