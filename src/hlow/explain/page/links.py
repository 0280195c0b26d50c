"""The page's columns, and which line comes from which.

Every line is a vertex, and so are a few unseen go-betweens. `parents` leads towards the source. `contents`
leads from a thunk to its instruction, and from a fusion to its body and its code.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from hlow.explain.diffs import short_text, without_metadata
from hlow.explain.instruction import Instructions, entry_for, shape_in_words
from hlow.explain.numpy_form import numpy_form
from hlow.explain.page import debug_info
from hlow.explain.places import source_lines
from hlow.explain.program import ProgramReport
from hlow.hlo import ops
from hlow.hlo.costs import inside
from hlow.hlo.ir import Metadata, Module, Node
from hlow.kernel.ir import Function, If, Loop, Value
from hlow.kernel.printer import Listing
from hlow.plan.thunks import Call, Copy, Thunk
from hlow.target.gpu import Gpu
from hlow.toolchain import native

_DEFINITION = re.compile(r"  (?:ROOT )?%([\w.-]+) = ")
_LLVM_FUNCTION = re.compile(r"define [^@]*@(\w+)")
_CONTEXT_LINES = 2
_LONGEST_LINE = 400

_COLUMNS = {
    "source": ("Source", "The lines of your program."),
    "hlo": ("HLO", "As hlow read it: one operation on whole arrays to a line."),
    "fused": ("Fused HLO", "Optimised. Each fusion, a group of ops, becomes one kernel."),
    "thunks": ("Thunks", "What a call runs, in order."),
    "kernels": ("Kernel IR", "Each kernel as loops. Kernels that are alike appear once."),
    "llvm": ("LLVM IR", "The same kernels as hlow hands them to LLVM."),
    "asm": ("Assembly", "The machine instructions that they became."),
}
_NO_SOURCE = [
    "# The program names no source lines.",
    "# From JAX, save it with",
    "# as_text(debug_info=True)",
]


def tag_origins(module: Module) -> None:
    """Gives each node a metadata object of its own. Passes hand those on, so identity tells the origin."""
    is_located = any(node.metadata for node in module.nodes)
    for computation in module.computations:
        for node in computation.nodes:
            if node.metadata or not is_located or computation is module.entry:  # Others take their caller's.
                node.metadata = Metadata(*node.metadata or ())


def _origin(statement: Value | Loop | If | None) -> Node | None:
    if isinstance(statement, Loop | If):
        statement = statement.index if isinstance(statement, Loop) else statement.condition
    return statement.origin if statement is not None else None


class Links:
    def __init__(self, program: ProgramReport) -> None:
        self.program, self.stages = program, program.record.stages
        self.columns: list[dict[str, Any]] = []
        self.parents: list[list[int]] = []
        self.contents: dict[int, list[int]] = {}
        self.notes: dict[int, str] = {}
        self.thunks: dict[Thunk, int] = {}
        self._hlo()
        self._thunks()
        if "kernels" in self.stages or "asm" in self.stages:
            self._code()

    def _vertex(self, parents: Iterable[int] = ()) -> int:
        self.parents.append(list(parents))
        return len(self.parents) - 1

    def _column(self, key: str, lines: list[str]) -> int:
        """The vertex of its first line."""
        title, about = _COLUMNS[key]
        shown = [line[:_LONGEST_LINE] + " ..." * (len(line) > _LONGEST_LINE) for line in lines]
        start = len(self.parents)
        self.columns.append({"key": key, "title": title, "about": about, "start": start, "lines": shown})
        self.parents += [[] for _ in lines]
        return start

    def _source(self, module: Module) -> dict[tuple[str, int], int]:
        used: dict[str, dict[int, str]] = {}
        for node in module.nodes:
            if node.metadata and node.metadata.source_file:
                op_name, _, file, number = node.metadata
                used.setdefault(file, {}).setdefault(number, op_name)
        lines: list[str] = []
        places = {}
        for file, names in used.items():
            text = dict(enumerate(source_lines(file), 1))
            lines += [""] * bool(lines) + [f"# {os.path.basename(file)}" + ", which is not here" * (not text)]
            near = {n + d for n in names for d in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)} & text.keys()
            for number in sorted(near | names.keys()):
                lines += ["   ⋮"] * (number - 1 not in near and number > min(near, default=number))
                places[file, number] = len(lines)
                lines.append(f"{number:4}  {text.get(number, names.get(number, '')).expandtabs(4)}")
        start = self._column("source", lines or _NO_SOURCE)
        return {place: start + index for place, index in places.items()}

    def _module(self, key: str, module: Module) -> dict[str, int]:
        text = short_text(module)
        lines = [without_metadata(line) for line in text.splitlines()]
        start = self._column(key, lines)
        vertices = {m[1]: start + n for n, line in enumerate(lines) if (m := _DEFINITION.match(line))}
        found = Instructions(text)
        for block, statements in found.blocks.items():
            for name, statement in statements.items():
                call = found.call(block, statement)
                summary = entry_for(call.opcode).summary
                note = f"{call.opcode}: {summary} Its value is {shape_in_words(call.shape)}."
                numpy = call.opcode != "fusion" and numpy_form(call)
                self.notes[vertices[name]] = f"{note}\n{numpy}"[: 2 * _LONGEST_LINE] if numpy else note
        return vertices

    def _hlo(self) -> None:
        given = self.stages["input"]
        places, read = self._source(given), self._module("hlo", given)
        self.fused = self._module("fused", self.program.module)
        by_tag = {id(node.metadata): read[node.name] for node in given.nodes if node.metadata}
        for node in given.nodes:
            if node.metadata and node.metadata[2:] in places:
                self.parents[read[node.name]].append(places[node.metadata[2:]])
        for node in self.program.module.nodes:
            if node.op is ops.FUSION:
                self.contents[self.fused[node.name]] = [self.fused[part.name] for part in inside(node)]
                for inner, outer in zip(node.called[0].parameters, node.operands):
                    if outer.op in (ops.PARAMETER, ops.CONSTANT) and id(outer.metadata) in by_tag:
                        self.parents[self.fused[inner.name]].append(by_tag[id(outer.metadata)])
            elif id(node.metadata) in by_tag:
                self.parents[self.fused[node.name]].append(by_tag[id(node.metadata)])

    def _thunks(self) -> None:
        if plan := self.program.plan:
            start = self._column("thunks", [line[1:] for line in plan.thunks_text().split("\n")])
            for vertex, (thunk, _, _) in enumerate(plan.steps, start):
                self.thunks.setdefault(thunk, vertex)
                if not isinstance(thunk, Copy | Call) and thunk.node.name in self.fused:
                    self.contents[vertex] = [self.fused[thunk.node.name]]

    def _kernels(self, listing: Listing) -> tuple[int, dict[str, int]]:
        """Code that is shared stands for the same places in all the fusions that share it."""
        start = self._column("kernels", str(listing).split("\n"))
        sharers: dict[Node, list[Node]] = {}
        for kernel in self.program.kernels:
            sharers.setdefault(kernel.like or kernel.node, []).append(kernel.node)
        between: dict[Node, int] = {}  # for each instruction, inside a fusion or not
        for nodes in sharers.values():
            whole = self._vertex()
            for node in nodes:
                between[node] = whole
                if node.op is ops.FUSION:
                    self.contents[self.fused[node.name]].append(whole)
                else:
                    self.parents[whole].append(self.fused[node.name])
            for parts in zip(*map(inside, nodes)) if nodes[0].op is ops.FUSION else ():
                between |= dict.fromkeys(parts, self._vertex(self.fused[part.name] for part in parts))
        heads: dict[Function, int] = {}
        for vertex, line in enumerate(listing.lines, start):
            heads.setdefault(line.function, vertex)
        for vertex, (text, function, statement) in enumerate(listing.lines, start):
            origin = function.origin if vertex == heads[function] else _origin(statement)
            if text and origin in between:
                self.parents[vertex].append(between[origin])
            if text and vertex != heads[function]:
                self.parents[vertex].append(heads[function])
            if isinstance(statement, Value) and statement.op == "call" and not statement.detail.origin:
                self.parents[heads[statement.detail]].append(vertex)
        return start, {function.name: vertex for function, vertex in heads.items()}

    def _code(self) -> None:
        listing, machine = self.stages.get("kernels"), self.program.record.backend.machine
        kernel_start, heads = self._kernels(listing) if isinstance(listing, Listing) else (0, {})
        assembly, start = str(self.stages.get("asm", "")), 0
        if "llvm" in self.stages:
            lines = list(debug_info.llvm_lines(str(self.stages["llvm"])))
            is_flush = re.compile(r"define |declare |attributes |target |[@!}]|.*:$").match
            start = self._column("llvm", [text if is_flush(text) else f"  {text}" for text, _ in lines])
            for vertex, (text, origin) in enumerate(lines, start):
                if origin is not None:
                    self.parents[vertex].append(kernel_start + origin)
                elif (function := _LLVM_FUNCTION.match(text)) and function[1] in heads:
                    self.parents[vertex].append(heads[function[1]])
            if not isinstance(machine, Gpu):
                assembly = native.to_assembly(debug_info.with_locations([text for text, _ in lines]), machine)
        lines = list(debug_info.assembly_lines(assembly))
        for vertex, (text, origin) in enumerate(lines, self._column("asm", [text for text, _ in lines])):
            if origin is not None:
                self.parents[vertex].append(start + origin)
            elif named := [heads[word] for word in re.findall(r"\w+", text) if word in heads]:
                self.parents[vertex] += named[:1]
