"""Finds the objects that only variables and containers refer to.

Python counts an object's references, but does not say whose they are. So this looks for them near a call. It
never counts one twice, and so an object with a holder of any other kind, such as a view, is never cleared.
"""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

_CALLERS = 4
_MOST_MEMBERS = 2000  # of the containers under one frame, beyond what the call's own arguments need
_MEMBERS_A_LEAF = 16
_SIZED = (tuple, list, dict)


def plainly_held(
    leaves: list[Any], candidates: list[int], trees: Sequence[Any], caller: FrameType | None
) -> set[int]:
    """Those of the candidates whose every reference is found. The `trees` have these leaves."""
    unexplained = {id(leaves[n]): sys.getrefcount(leaves[n]) - 1 for n in candidates}
    for references in _HolderSearch(_MOST_MEMBERS + _MEMBERS_A_LEAF * len(leaves)).run(leaves, trees, caller):
        for key in filter(unexplained.__contains__, map(id, references)):
            unexplained[key] -= 1
        if not any(unexplained.values()):
            break
    return {n for n in candidates if not unexplained[id(leaves[n])]}


class _HolderSearch:
    """Yields what variables and containers refer to, nearest first, once for each reference."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._seen: set[int] = set()
        self._cells: set[str] = set()  # Frames share a closure's variables.

    def run(self, leaves: list[Any], trees: Sequence[Any], frame: FrameType | None) -> Iterator[list[Any]]:
        self._seen.add(id(leaves))
        yield leaves
        for tree in trees:
            yield from self._within([tree])
        for _ in range(_CALLERS):
            if frame is None:
                return
            variables = self._variables(frame)
            if sys.version_info < (3, 14):  # Later ones may borrow a reference, which is not counted.
                yield variables
            yield from self._within(variables)
            yield from self._within([frame.f_globals])
            frame = frame.f_back

    def _within(self, members: list[Any]) -> Iterator[list[Any]]:
        room = self._budget
        while members and room > 0:
            kinds = set(filter(_is_container, set(map(type, members))))  # A model has hundreds of arrays.
            containers = [x for x in members if type(x) in kinds and id(x) not in self._seen]
            fresh = {id(x): x for x in containers if not isinstance(x, _SIZED) or len(x) <= room}
            self._seen |= fresh.keys()
            members = gc.get_referents(*fresh.values())
            room -= len(members)
            yield members

    def _variables(self, frame: FrameType) -> list[Any]:
        code = frame.f_code
        if not code.co_flags & inspect.CO_OPTIMIZED:
            return []
        known, cells = frame.f_locals, {*code.co_cellvars, *code.co_freevars}
        names = [name for name in {*code.co_varnames, *cells} if name in known]
        values = [known[name] for name in names if name not in cells & self._cells]
        self._cells |= cells
        if isinstance(known, dict):
            # Before Python 3.13 this is a copy that stays with the frame, and would keep its values alive.
            self._seen.add(id(known))
            is_private = sys.getrefcount(known) == 3  # the frame, `known` and the argument
            for name in names if is_private else ():
                del known[name]
        return values


def _is_container(kind: type) -> bool:
    if issubclass(kind, _SIZED):
        return True
    if hasattr(kind, "_b_base_") or kind.__module__.startswith(("numpy", "jaxlib")):
        return False  # What ctypes, NumPy and JAX wrap around an array has its address too.
    has_attributes = kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
    return has_attributes and kind.__module__ != "builtins" and not issubclass(kind, type)
