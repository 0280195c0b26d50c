"""What the user asked to see: by `dump=`, by HLOW_DUMP and by XLA's flags. And whether to verify it."""

from __future__ import annotations

import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from hlow.errors import HlowError

if TYPE_CHECKING:
    from hlow.backends.interface import Observer
    from hlow.passes.pipeline import Pass

STANDARD_OUTPUT = "-"

_FORMATS = ("text", "proto", "dot", "html")
_SWITCHES = {f"xla_dump_hlo_as_{name}" for name in _FORMATS}
_EVERYTHING = frozenset({"text", "proto", "passes", "plan", "code"})
_OLD_FOLDERS = {
    "xla_generate_hlo_text_to": frozenset({"text", "passes"}),
    "xla_dump_optimized_hlo_proto_to": frozenset({"proto"}),
    "xla_dump_ir_to": frozenset({"code"}),
}
_DISABLE = "xla_disable_hlo_passes"
FLAGS = {*_SWITCHES, *_OLD_FOLDERS, _DISABLE, "xla_dump_to", "xla_dump_hlo_pass_re", "xla_dump_hlo_module_re"}

_XLA_PASS_NAMES = {"algsimp": "simplify", "while-loop-invariant-code-motion": "hoist", "fusion": "fuse"}
_NEEDED_PASSES = {"inline", "expand", "contractions", "fuse"}

log = logging.getLogger("hlow")
_asked: ContextVar[Mapping[str, str] | None] = ContextVar("asked", default=None)


class Request(NamedTuple):
    folders: dict[str, frozenset[str]]  # what to write in each
    pass_pattern: re.Pattern[str] | None
    module_pattern: re.Pattern[str] | None


def split_flags(words: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """XLA's flags that hlow knows, and the other words."""
    flags, rest = {}, []
    for word in words:
        name, has_value, value = word.removeprefix("--").partition("=")
        if word.startswith("--") and name in FLAGS and (has_value or name in _SWITCHES):
            flags[name] = value if has_value else "true"
        else:
            rest.append(word)
    return flags, rest


@contextmanager
def asking(flags: Mapping[str, object]) -> Iterator[None]:
    """Besides XLA's flags, "dump" names a folder, and "fresh" only keeps the cache out."""
    asked = dict(_asked.get() or {})
    for name, value in flags.items():
        if isinstance(value, str | os.PathLike):
            asked[name] = os.fsdecode(value)
        elif value is not None:
            raise HlowError(f"dump must be the path of a folder, not {value!r}")
    token = _asked.set(asked)
    try:
        yield
    finally:
        _asked.reset(token)


def quietly() -> AbstractContextManager[None]:
    """For programs that hlow makes for itself."""
    return asking({"quiet": "yes"})


def _flags() -> dict[str, str]:
    flags = {"dump": os.environ.get("HLOW_DUMP", "")}
    for variable in ("TF_XLA_FLAGS", "XLA_FLAGS"):
        if text := os.environ.get(variable):
            try:
                flags |= split_flags(shlex.split(text))[0]
            except ValueError:  # An open quote, which is for XLA to complain of.
                flags |= split_flags(text.split())[0]
    flags |= _asked.get() or {}
    return {
        key: x for key, x in flags.items() if x and not (key in _SWITCHES and x.lower() in ("false", "0"))
    }


def verifies() -> bool:
    return os.environ.get("HLOW_VERIFY", "").lower() not in ("", "0", "false")


def bypasses_cache() -> bool:
    return bool(_flags()) or verifies()


def checked(observe: Observer) -> Observer:
    """With the verifiers behind it, if they are asked for."""
    if not verifies():
        return observe
    from hlow.compiler.verification import verifying

    return verifying(observe)


def _pattern(flags: Mapping[str, str], name: str) -> re.Pattern[str] | None:
    try:
        return re.compile(flags[name]) if name in flags else None
    except re.error as error:
        raise HlowError(f"--{name}={flags[name]} is not a regular expression: {error}") from None


def wanted() -> Request | None:
    """None unless someone wants dumps or the log."""
    flags = _flags()
    formats = frozenset(name for name in _FORMATS if f"xla_dump_hlo_as_{name}" in flags)
    # As in XLA, text goes to standard output if it is asked for and no folder is named.
    prints_text = "text" in formats and "dump" not in flags
    xla_folder = flags.get("xla_dump_to", STANDARD_OUTPUT if prints_text else None)
    xla_kinds = formats or frozenset({"text"})
    if "xla_dump_hlo_pass_re" in flags:
        xla_kinds |= {"passes"}
    if xla_folder != STANDARD_OUTPUT:
        xla_kinds |= {"plan", "code"}
    places = [(flags.get(name), kinds) for name, kinds in _OLD_FOLDERS.items()]
    places += [(flags.get("dump"), _EVERYTHING | formats), (xla_folder, xla_kinds)]
    folders: dict[str, frozenset[str]] = {}
    for path, kinds in places:
        if path:
            folders[path] = folders.get(path, frozenset()) | kinds
    patterns = _pattern(flags, "xla_dump_hlo_pass_re"), _pattern(flags, "xla_dump_hlo_module_re")
    is_wanted = folders or log.isEnabledFor(logging.DEBUG)
    return Request(folders, *patterns) if is_wanted and "quiet" not in flags else None


def enabled_passes(table: list[Pass]) -> list[Pass]:
    """The environment's list is also meant for XLA, so a name there that does not fit hlow is no error."""
    if not (listed := _flags().get(_DISABLE)):
        return table
    from hlow.passes.fusion.fuse import fuse, fuse_only_views

    names = {_XLA_PASS_NAMES.get(name, name) for name in listed.replace(",", " ").split()}
    optional = {step.name: None for step in table if step.name not in _NEEDED_PASSES or step.run is fuse}
    if (wrong := sorted(names - optional.keys())) and table and _DISABLE in (_asked.get() or {}):
        raise HlowError(f"cannot disable the pass {wrong[0]!r}; those that can be are {', '.join(optional)}")
    names &= optional.keys()
    kept = [step for step in table if step.name not in names or step.run is fuse]
    return [step._replace(run=fuse_only_views) if step.name in names else step for step in kept]
