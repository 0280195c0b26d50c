"""Writes a concatenation of very many parts into its result a run of them at a time, in place.

As one stage it would be a function of any length. As a tree of stages, each level would copy everything.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlow.hlo import build, dtypes, ops
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Computation, Node
from hlow.passes.fusion.replacing import replace_nodes

_MOST_PARTS = 128  # Up to so many, the launches for the runs would cost more than their code saves.
_RUN = 16  # parts
_FEWEST_RUNS = 8  # A few long parts are each written in runs of their own.
_LEVELS = 2  # of concatenations within parts, that are counted


def _joins_along(node: Node, axis: int) -> bool:
    return node.op is ops.CONCATENATE and node.attrs["dimension"] == axis


def _part_count(node: Node, levels: int) -> int:
    """With those that its parts have along other axes."""
    is_joined = levels and node.op is ops.CONCATENATE
    return sum(_part_count(part, levels - 1) for part in node.operands) if is_joined else 1


def _runs(parts: list[Node]) -> Iterator[list[Node]]:
    first = count = 0
    for end, part in enumerate(parts, 1):
        count += _part_count(part, _LEVELS)
        if count >= _RUN or end == len(parts):
            yield parts[first:end]
            first, count = end, 0


def _long_ones(computation: Computation) -> dict[Node, list[Node]]:
    """The parts of each. Frameworks spell one as a tree, and a loop that appends as a chain."""
    found: dict[Node, list[Node]] = {}
    inner: set[Node] = set()
    for node in reversed(computation.nodes_of({ops.CONCATENATE})):
        parts, pending = [], [] if node in inner else list(reversed(node.operands))
        while pending:
            part = pending.pop()
            is_private = len(computation.users[part]) == 1 and part not in inner
            if is_private and _joins_along(part, node.attrs["dimension"]):
                inner.add(part)
                pending += reversed(part.operands)
            else:
                parts.append(part)
        if sum(_part_count(part, _LEVELS) for part in parts) > _MOST_PARTS and node.array.size:
            found[node] = parts
    return found


def _in_runs(whole: Node, parts: list[Node]) -> Node | None:
    if len(parts) < _FEWEST_RUNS:
        return None
    axis, start = whole.attrs["dimension"], 0
    result = build.make(ops.CUSTOM_CALL, shape=whole.shape, target=UNINITIALISED)
    for run in (build.concatenate(each, axis) for each in _runs(parts)):
        corner = [build.constant(start if d == axis else 0, dtypes.S64) for d in range(whole.rank)]
        result = build.make(ops.DYNAMIC_UPDATE_SLICE, result, run, *corner)
        start += run.dims[axis]
    return result


def write_in_runs(computation: Computation) -> Computation:
    return replace_nodes(computation, _long_ones(computation), _in_runs)
