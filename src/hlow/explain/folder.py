"""Makes sense of a folder of dumps, XLA's or hlow's."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from hlow.compiler.dump.writer import INDEX, INDEX_TITLE, UNCHANGED
from hlow.errors import HlowError
from hlow.explain.diffs import Change, changes, selected
from hlow.explain.words import count, some
from hlow.readers.source import load

_XLA_FILE = re.compile(
    r"((?:\d+\.)?module_\d+(?:\..+?)??)(?:\.(\d{4,}\..*after_.*|before_optimizations.*|\w*after_optimizations.*"
    r"|debug_options|ir-(?:no|with)-opt.*|obj-file.*|thunk.*|[^.]*(?:\.[\w-]+\.(?:ll|mlir)|\.ptx|config\.pbtxt)))?"
)
_XLA_PASS = re.compile(r"\d+\.(.*)\.after_(.*?)(?:\.before_.*)?\.txt")
_OWN_ROW = re.compile(r"(\S+) +(.*)")

# The first pattern that a file's name has.
_KINDS = {
    r"^\d{4}.*\.txt$": "the module after one pass",
    r"\.pb$": "a module as a binary proto; `hlow opt FILE --passes ''` prints it",
    r"\.(dot|html)$": "a module drawn as a graph",
    r"^before_optimizations": "the program as the framework handed it over. Start here",
    r"buffer-assignment": "where each value lies in memory",
    r"live-range": "the schedule, and when each value is needed",
    r"memory-usage": "the largest allocations",
    r"after_optimizations": "after all passes; each fusion becomes one kernel",
    r"ir-no-opt": "kernels as LLVM IR, as XLA wrote it",
    r"ir-with-opt": "kernels as LLVM IR, after LLVM's passes",
    r"\.ll$": "a kernel as LLVM IR",
    r"\.mlir$": "a kernel in MLIR, on its way to LLVM IR",
    r"\.o$": "machine code; `objdump -d FILE` prints it",
    r"\.ptx$": "kernels as PTX, NVIDIA's assembly",
    r"thunk": "what a call runs, in order",
    r"debug_options|config": "the options that it was compiled with",
    r"": "other files",
}


@dataclass
class DumpedModule:
    name: str
    files: dict[str, list[str]] = field(default_factory=dict)  # by what they are
    steps: list[tuple[str, str, Path | None]] = field(default_factory=list)  # pass, pipeline and text
    first: Path | None = None
    paths: list[Path] = field(default_factory=list)  # all that was dumped

    @cached_property
    def changes(self) -> list[Change]:
        start = self.first or next((path for *_, path in self.steps if path), None)
        if not start:
            return []
        found = changes(
            _text(start), ((name, note, _text(path) if path else None) for name, note, path in self.steps)
        )
        return [change for change in found if change.diff or not change.name.startswith("(")]


def _text(path: Path) -> str:
    source = load(path)
    if source.form != "hlo":
        raise HlowError(f"{path} is not HLO text")
    return source.content


def _own_module(folder: Path) -> DumpedModule | None:
    index = folder / INDEX
    lines = index.read_text("utf-8", "replace").splitlines() if index.is_file() else []
    if not lines or not lines[0].startswith(INDEX_TITLE):
        return None
    module = DumpedModule(folder.resolve().name, paths=[index])
    for name, about in (row.groups() for row in map(_OWN_ROW.fullmatch, lines[2:]) if row):
        path = folder / Path(name).name
        module.paths.append(path)
        if about == UNCHANGED:
            module.steps.append((name.strip("()"), "", None))
        elif about.startswith("HLO: after the pass "):
            module.steps.append((about.rpartition(" ")[2], "", path))
            module.files.setdefault("the module after one pass", []).append(name)
        elif not name.startswith("("):
            module.first = path if name.endswith("_input.hlo") else module.first
            module.files.setdefault(about, []).append(name)
    return module


def _add_xla_file(module: DumpedModule, path: Path, rest: str) -> None:
    about = next(text for pattern, text in _KINDS.items() if re.search(pattern, rest))
    module.files.setdefault(about, []).append(rest)
    module.paths.append(path)
    plain = rest.removesuffix(".gz")
    if step := _XLA_PASS.fullmatch(plain):
        name = "(between pipelines)" if step[2] == "pipeline-start" else step[2]
        module.steps.append((name, step[1], path))
    elif plain == "before_optimizations.txt":
        module.first = path
    elif plain.endswith("after_optimizations.txt"):
        module.steps.append(("(the rest)" if module.steps else "(all passes)", "", path))


def _in_order(path: Path) -> list[tuple[bool, int | str]]:
    return [(not x.isdecimal(), int(x) if x.isdecimal() else x) for x in path.name.split(".")]


def read_folder(folder: Path) -> list[DumpedModule]:
    if own := _own_module(folder):
        return [own]
    modules: dict[str, DumpedModule] = {}
    for path in sorted(folder.iterdir(), key=_in_order):
        if path.is_dir():
            if own := _own_module(path):
                modules[own.name] = own
        elif (file := _XLA_FILE.fullmatch(path.name)) and file[2]:
            _add_xla_file(modules.setdefault(file[1], DumpedModule(file[1])), path, file[2])
    if not (found := [module for module in modules.values() if module.first or module.steps]):
        raise HlowError(
            f"{folder} holds no HLO text dumped by XLA or hlow. Make some with "
            "XLA_FLAGS='--xla_dump_to=DIR --xla_dump_hlo_as_text --xla_dump_hlo_pass_re=.+'"
        )
    return found


def choose(modules: list[DumpedModule], wanted: str | None) -> list[DumpedModule]:
    chosen = [module for module in modules if not wanted or wanted in module.name]
    if not chosen:
        raise HlowError(
            f"no module's name contains {wanted!r}; there are {some([m.name for m in modules], 10)}"
        )
    return chosen


def overview(modules: list[DumpedModule]) -> Iterator[str]:
    yield f"{len(modules):,} modules, one for each function that was compiled. Choose one with --module NAME."
    for module in modules:
        yield f"  {module.name:50} {count(sum(map(len, module.files.values())), 'file')}"


def report(module: DumpedModule, diff_of: str | None) -> Iterator[str]:
    if diff_of is not None:
        yield from selected(module.changes, diff_of)
        return
    yield from [module.name, "", "Files"]
    for about, names in module.files.items():
        yield f"  {names[0] if len(names) == 1 else count(len(names), 'file'):47}  {about}"
    yield from ["", "Passes"]
    for is_idle, run in itertools.groupby(enumerate(module.changes, 1), lambda pair: not pair[1].diff):
        if is_idle:
            text = f"changed nothing: {', '.join(change.name for _, change in run)}"
            yield from textwrap.wrap(
                text, 110, initial_indent=" " * 9, subsequent_indent=" " * 11, break_on_hyphens=False
            )
        else:
            yield from (
                f"{n:7}. {x.name:36} {x.summary:20} {x.note and 'in ' + x.note}".rstrip() for n, x in run
            )
    yield from ["", "--diff NAME or --diff NUMBER shows what one pass changed, and --diff all every change."]
    if all(change.diff for change in module.changes):
        yield "With --xla_dump_hlo_pass_re=.+ XLA dumps every pass, and with .* those that change the module."
