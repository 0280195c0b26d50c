"""One HTML file that shows every stage. Its script builds the page from data, so users' text stays text."""

from __future__ import annotations

import json
import re
from importlib import resources
from typing import Any, NamedTuple

from hlow.backends.interface import Backend
from hlow.compiler.dump import graph
from hlow.compiler.dump.plans import nests_and_schedule
from hlow.errors import HlowError
from hlow.explain import relaxations
from hlow.explain.diffs import Change
from hlow.explain.folder import DumpedModule
from hlow.explain.page.links import Links, tag_origins
from hlow.explain.program import ProgramReport, unfused_in_words
from hlow.explain.record import Record
from hlow.explain.words import count, size, some
from hlow.readers import parse
from hlow.runtime.image import StepInfo

_PARTS = {"style": ["page.css"], "script": ["lines.js", "pictures.js", "page.js"]}


class Profile(NamedTuple):
    kernels: list[tuple[StepInfo, float, int]]  # with its seconds and calls in one run
    flops_per_second: float
    bytes_per_second: float


def traced(source: object, backend: Backend, relaxed: bool = False) -> ProgramReport:
    """Compiles so that each line of each stage can be traced back."""
    module = parse(source)
    tag_origins(module)
    wanted = {"plan", "kernels", "llvm", "asm"} & set(backend.stages)
    return ProgramReport(Record(module, backend, wanted, relaxed=relaxed))


def _html(data: dict[str, Any]) -> str:
    files = resources.files(__name__)
    parts = {
        key: "\n".join(files.joinpath(x).read_text("utf-8") for x in names) for key, names in _PARTS.items()
    }
    parts["data"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(
        r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], files.joinpath("page.html").read_text("utf-8")
    )


def _passes(changes: list[Change]) -> list[dict[str, Any]]:
    return [{**change._asdict(), "summary": change.summary} for change in changes]


def _graph(program: ProgramReport, links: Links) -> dict[str, str]:
    try:
        dot = graph.to_dot(program.module, lambda node: f"v{links.fused[node.name]}")
        return {"svg": graph.to_svg(dot)}
    except HlowError as error:
        return {"missing": f"There is no picture: {error}."}


def _memory(program: ProgramReport, links: Links) -> dict[str, Any]:
    plan = program.plan
    if not plan or not plan.temporaries:
        return {"missing": program.peak_in_words()}
    buffers = [
        {
            "first": each.first,
            "last": each.last,
            "offset": each.buffer.number,
            "bytes": each.buffer.nbytes,
            "name": some(each.holds, 2),
            "title": f"{some(each.holds, 4)}: {size(each.buffer.nbytes)}, steps {each.first}-{each.last}",
            "vertex": links.thunks[each.writers[0]] if each.writers else None,
        }
        for each in plan.temporaries
    ]
    step = plan.peak()[0]
    sizes = {"steps": plan.duration, "bytes": plan.plan.arena_bytes, "peak": step and step.time}
    return {"buffers": buffers, "about": f"{program.peak_in_words()}.", **sizes}


def _roofline(profile: Profile | str, links: Links) -> dict[str, Any]:
    """Each kernel's speed against what the machine allows."""
    if isinstance(profile, str):
        return {"missing": profile}
    total = sum(seconds for _, seconds, _ in profile.kernels)
    points = [
        {
            "name": (name := info.instruction),
            "vertex": links.fused.get(name),
            "seconds": seconds,
            "share": seconds / total,
            "intensity": info.flops / info.nbytes if info.nbytes else 0,
            "flops": info.flops * calls / seconds,
        }
        for info, seconds, calls in profile.kernels
    ]
    return {"points": points, "flops": profile.flops_per_second, "bandwidth": profile.bytes_per_second}


def program_page(program: ProgramReport, profile: Profile | str) -> str:
    links = Links(program)
    kernels = [
        {
            "vertex": links.fused[kernel.node.name],
            "name": kernel.node.name,
            "shape": str(kernel.node.shape),
            "like": kernel.like and kernel.like.name,
            "operations": kernel.operations,
            "lines": kernel.lines,
            "work": kernel.work,
            "nests": nests_and_schedule(kernel.run) if kernel.run and not kernel.like else "",
            "unfused": unfused_in_words(kernel.inputs),
        }
        for kernel in program.kernels
    ]
    return _html(
        {
            "title": program.module.name,
            "headline": program.headline(),
            "relaxed": list(relaxations.in_words(program.record)),
            "columns": links.columns,
            "parents": links.parents,
            "contents": links.contents,
            "notes": links.notes,
            "kernels": kernels,
            "graph": _graph(program, links),
            "modules": [{"name": program.module.name, "passes": _passes(program.record.pass_changes())}],
            "memory": _memory(program, links),
            "roofline": _roofline(profile, links),
        }
    )


def folder_page(name: str, modules: list[DumpedModule]) -> str:
    listed = [{"name": x.name, "passes": _passes(x.changes), "files": list(x.files.items())} for x in modules]
    return _html(
        {
            "title": name,
            "headline": f"a folder of dumps, with {count(len(modules), 'module')}",
            "modules": listed,
        }
    )
