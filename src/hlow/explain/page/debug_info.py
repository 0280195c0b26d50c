"""Follows lines through LLVM, by giving each instruction its own line as a debug location."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlow.kernel.render.llvm import LINE_MARK

_FIRST_ID = 1000  # beyond those that the renderers use
_LOCATION = re.compile(r"\s*\.loc\s+\d+\s+(\d+)")
_DEBUG_ONLY = re.compile(r"\s*(\.file|\.cfi_|\.Ltmp\d+:|\.Lfunc_(begin|end)|\.size|\.type|\.p2align|$)")


def llvm_lines(text: str) -> Iterator[tuple[str, int | None]]:
    """Each line, with the line of kernel IR that it was rendered from."""
    origin = None
    for line in text.split("\n"):
        if line.startswith(LINE_MARK):
            origin = int(line.removeprefix(LINE_MARK))
        else:
            yield line, origin
            origin = None if line == "}" else origin


def with_locations(lines: list[str]) -> str:
    file, unit, version, type = range(_FIRST_ID, _FIRST_ID + 4)
    nodes = [
        '!DIFile(filename: "llvm", directory: "")',
        f"distinct !DICompileUnit(language: DW_LANG_C, file: !{file}, emissionKind: LineTablesOnly)",
        '!{i32 2, !"Debug Info Version", i32 3}',
        "!DISubroutineType(types: !{})",
    ]
    result, scope = [], 0
    for number, line in enumerate(lines, 1):
        fresh = _FIRST_ID + len(nodes)
        if line.startswith("define ") and line.endswith("{"):
            place = f"file: !{file}, line: {number}, scopeLine: {number}, type: !{type}, unit: !{unit}"
            nodes.append(f'distinct !DISubprogram(name: "f", {place}, spFlags: DISPFlagDefinition)')
            line, scope = f"{line.removesuffix('{')}!dbg !{fresh} {{", fresh
        elif line == "}":
            scope = 0
        elif scope and not line.endswith(":"):
            nodes.append(f"!DILocation(line: {number}, scope: !{scope})")
            line += f", !dbg !{fresh}"
        result.append(line)
    result += [f"!llvm.dbg.cu = !{{!{unit}}}", f"!llvm.module.flags = !{{!{version}}}"]
    return "\n".join(result + [f"!{n} = {node}" for n, node in enumerate(nodes, _FIRST_ID)])


def assembly_lines(text: str) -> Iterator[tuple[str, int | None]]:
    """Each line that is not only for a debugger, with the index of the LLVM line that it came from."""
    origin, is_debug_section = None, False
    for line in text.split("\n"):
        if line.lstrip().startswith((".section", ".text")):
            origin, is_debug_section = None, ".debug" in line
        if location := _LOCATION.match(line):
            origin = int(location[1]) - 1 if int(location[1]) else None
        elif not is_debug_section and not _DEBUG_ONLY.match(line):
            is_instruction = line[0].isspace() and not line.lstrip().startswith(".")
            yield line.replace("\t", "  ", 1).replace("\t", " "), origin if is_instruction else None
