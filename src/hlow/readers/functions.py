"""Several programs as the named functions of one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.hlo.weights import snapshot
from hlow.readers.source import Source, load

ORIGIN = "<functions>"


def load_any(source: object) -> Source | Module:
    """A mapping gives a source of the form "functions"."""
    if isinstance(source, Module | Source):
        return source
    if not isinstance(source, Mapping):
        return load(source)
    if not source or not all(isinstance(name, str) and name for name in source):
        raise HlowError(
            f"functions are given as a dict from names to programs, not with the keys {list(source)}"
        )
    from_torch = _from_torch({name: x for name, x in source.items() if hasattr(x, "run_decompositions")})
    sources = {name: from_torch.get(name) or load_any(each) for name, each in source.items()}
    for name, each in sources.items():
        if isinstance(each, Source) and each.form == "functions":
            raise HlowError(f"the function {name!r} is itself several: {', '.join(each.content)}")
    return Source("functions", sources, ORIGIN)


def _from_torch(programs: Mapping[str, Any]) -> dict[str, Source]:
    """They are read together, since a buffer that one only reads is state if another updates it."""
    if not programs:
        return {}
    from hlow.readers.aten.exported import read_together

    return {
        name: Source("hlo", text, "<torch>", tuple(map(snapshot, weights)), state=state)
        for name, (text, weights, state) in zip(programs, read_together(list(programs.values())))
    }


def chosen(source: Source, name: str | None) -> Source:
    """The function of this name, which is needed if there are several."""
    functions = source.content if source.form == "functions" else {}
    if name is None and len(functions) <= 1:
        return next(iter(functions.values()), source)
    if name not in functions:
        held = f"the functions {', '.join(functions)}" if functions else "one function, with no name"
        problem = "choose one with --function" if name is None else f"none is {name!r}"
        raise HlowError(f"{source.origin} holds {held}: {problem}")
    return functions[name]
