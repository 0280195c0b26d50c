"""Writes each stage as it arrives, so that a compilation which fails leaves what led up to it."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hlow.compiler.dump import graph
from hlow.compiler.dump.names import StableNames
from hlow.compiler.dump.plans import PlanView
from hlow.compiler.dump.request import STANDARD_OUTPUT, Request, log
from hlow.compiler.files import replacing
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.hlo.text.printer import Names
from hlow.plan.thunks import Plan

INDEX, INDEX_TITLE, UNCHANGED = "index.txt", "hlow dump, version 1", "changed nothing"

_CODE = {
    "split": (".txt", "what is left to the CPU; the later stages come once for each piece between those"),
    "kernels": (".txt", "kernel IR: the loops of each kernel; kernels that are alike appear once"),
    "llvm": (".ll", "the kernels as LLVM IR, as hlow wrote it"),
    "llvm-optimised": (".ll", "the same after LLVM's passes"),
    "asm": (".s", "the kernels as assembly"),
}
_MODULES = {
    "input": "the program as hlow read it",
    "optimised": "the program after all passes; each fusion becomes one kernel",
}


class File(NamedTuple):
    kind: str  # what a request must ask for
    name: str
    about: str
    make: Callable[[], str | bytes]


def _proto(module: Module) -> bytes:
    from hlow.readers.proto import write_proto

    if module.varying:
        raise HlowError("a proto cannot say where the loops of a program with varying sizes stop")
    return write_proto(module, as_hlo_proto=True)


def _page(module: Module) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n{graph.to_svg(graph.to_dot(module))}'


def files_of(stage: str, make: Callable[[], Any]) -> Iterator[File]:
    """The forms in which a stage can be shown."""
    if stage in _MODULES or stage.startswith("pass:"):
        name = stage.removeprefix("pass:")
        about = _MODULES.get(stage, f"after the pass {name}")
        yield File("text", f"{name}.hlo", f"HLO: {about}", lambda: str(make()))
        yield File("proto", f"{name}.pb", f"an HloProto: {about}", lambda: _proto(make()))
        yield File("dot", f"{name}.dot", f"a graph for Graphviz: {about}", lambda: graph.to_dot(make()))
        yield File("html", f"{name}.html", f"a graph for a browser: {about}", lambda: _page(make()))
    elif stage == "plan" and isinstance(make(), Plan):
        view = functools.cache(lambda: PlanView(make()))
        about = "each kernel's loop nests, and its schedule: all that was decided about how to run them"
        yield File("plan", "nests.txt", about, lambda: view().nests_text())
        about = "the order in which the instructions run, by step"
        yield File("plan", "schedule.txt", about, lambda: view().schedule_text())
        about = "buffer assignment: each temporary's place in the arena, and the steps in which it is live"
        yield File("plan", "buffers.txt", about, lambda: view().buffers_text())
        about = "what a call runs: each step's kernel, with the memory that it reads and writes"
        yield File("plan", "thunks.txt", about, lambda: view().thunks_text())
    elif stage != "machine code":  # That is only the end, for the log.
        suffix, about = _CODE.get(stage, (".txt", f"the back end's stage {stage}"))
        yield File("code", stage + suffix, about, lambda: x if isinstance(x := make(), bytes) else str(x))


def as_bytes(content: str | bytes) -> bytes:
    if isinstance(content, bytes):
        return content
    return (content.rstrip("\n") + "\n").encode(errors="backslashreplace")


class _Folder:
    """A new folder for one module, so that nothing of XLA's, or of an earlier dump, is overwritten."""

    def __init__(self, parent: str, module_name: str) -> None:
        os.makedirs(parent, exist_ok=True)
        earlier = sum(name.startswith("hlow_") for name in os.listdir(parent))
        for number in itertools.count(earlier):
            self.path = os.path.join(parent, f"hlow_{number:04}.{module_name}")
            try:
                os.mkdir(self.path)
                break
            except FileExistsError:
                continue
        self.index = [f"{INDEX_TITLE}: {module_name}. hlow compiles any .hlo or .pb file here.", ""]

    def note(self, name: str, about: str) -> None:
        self.index.append(f"{name:30}  {about}")
        self._write(INDEX, "\n".join(self.index))

    def add(self, file: File) -> None:
        name = f"{len(self.index) - 2:02}_{Names().unique(file.name)[-100:]}"
        try:
            content = file.make()
        except HlowError as error:
            log.warning("%s is not dumped: %s", name, error)
            return self.note(f"({name})", f"not written: {error}")
        self._write(name, content)
        self.note(name, file.about)

    def _write(self, name: str, content: str | bytes) -> None:
        with replacing(os.path.join(self.path, name)) as file:
            file.write(as_bytes(content))


class Dumper:
    """The observer that logs and dumps."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._clock = time.perf_counter()
        self._module: object = None
        self._wanted: dict[str, frozenset[str]] = {}
        self._folders: dict[str, _Folder] = {}

    def __call__(self, stage: str, make: Callable[[], Any]) -> None:
        milliseconds = 1e3 * (time.perf_counter() - self._clock)
        make = functools.cache(make)
        is_pass = stage.startswith("pass:")
        is_unchanged = is_pass and make() is self._module
        if stage not in ("optimised", "llvm-optimised", "asm"):  # Those are made only to be shown.
            log.debug(
                "%8.1f ms  %s%s", milliseconds, stage.replace(":", " "), f" ({UNCHANGED})" * is_unchanged
            )
        if is_pass or stage == "input":
            self._module = make()
        try:
            if stage == "input":
                self._start(make())
            if self._wanted and (is_pass or stage == "input") and not is_unchanged:
                self._names.apply(make())
            for parent, kinds in self._wanted.items():
                self._dump(parent, kinds, stage, make, is_unchanged)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            raise HlowError(f"cannot dump to {error.filename}: {error.strerror or error}") from None
        self._clock = time.perf_counter()

    def _start(self, module: Module) -> None:
        pattern, name = self.request.module_pattern, Names().unique(module.name)[:100]
        self._wanted = self.request.folders if not pattern or pattern.search(module.name) else {}
        self._folders = {path: _Folder(path, name) for path in self._wanted if path != STANDARD_OUTPUT}
        self._names = StableNames()

    def _dump(self, parent: str, kinds: frozenset[str], stage: str, make: Any, is_unchanged: bool) -> None:
        folder = self._folders.get(parent)
        if stage.startswith("pass:"):
            name, pattern = stage.removeprefix("pass:"), self.request.pass_pattern
            if "passes" not in kinds or pattern and not pattern.search(name):
                return
            if is_unchanged:
                return folder.note(f"({name})", UNCHANGED) if folder else None
        has_every_pass_as_text = {"passes", "text"} <= kinds
        wants_one_proto = has_every_pass_as_text or (stage == "input" and kinds == {"proto"})
        if wants_one_proto and stage != "optimised" or getattr(self._module, "varying", None):
            kinds -= {"proto"}
        for file in files_of(stage, make):
            if folder and file.kind in kinds:
                folder.add(file)
            elif not folder and file.kind == "text":
                sys.stdout.write(f"// {file.about}\n{file.make()!s}\n")
