"""Writes a concatenation of very many parts into its result a run of them at a time, in place.

As one stage it would be a function of any length. As a tree of stages, each level would copy everything.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from hlow.hlo import build, dtypes, ops
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Computation, Node
from hlow.passes.fusion.replacing import replace_nodes

_MOST_PARTS = 128  # Up to so many, the launches for the runs would cost more than their code saves.
_RUN = 16  # parts
_FEWEST_RUNS = 8  # A few long parts are each written in runs of their own.


def _flattened(node: Node, counts: dict[Node, int], absorbed: set[Node]) -> Iterator[Node]:
    """Its parts. Frameworks spell a long concatenation as a tree, and a loop that appends as a chain."""
    pending = list(reversed(node.operands))
    while pending:
        part = pending.pop()
        if part in counts and part.attrs["dimension"] == node.attrs["dimension"]:
            absorbed.add(part)
            pending += reversed(part.operands)
        else:
            yield part


def _long_ones(computation: Computation) -> dict[Node, list[list[Node]]]:
    """The runs of each."""
    joins = computation.nodes_of({ops.CONCATENATE})
    reads = Counter(x for node in joins for x in node.operands)
    counts: dict[Node, int] = {}  # for those that are only a part of another: their parts, along any axes
    long = []
    for node in joins:
        count = sum(counts.get(part, 1) for part in node.operands)
        if reads[node] == len(computation.users[node]) == 1:
            counts[node] = count
        if count > _MOST_PARTS and node.array.size:
            long.append(node)
    found, absorbed = {}, set[Node]()
    for node in (node for node in reversed(long) if node not in absorbed):
        runs: list[list[Node]] = []
        count = _RUN
        for part in _flattened(node, counts, absorbed):
            if count >= _RUN:
                runs.append([])
                count = 0
            runs[-1].append(part)
            count += counts.get(part, 1)
        if len(runs) >= _FEWEST_RUNS:
            found[node] = runs
    return found


def write_in_runs(computation: Computation) -> Computation:
    runs_of = _long_ones(computation)

    def in_runs(whole: Node, parts: list[Node]) -> Node:
        axis, start, remaining = whole.attrs["dimension"], 0, iter(parts)
        result = build.make(ops.CUSTOM_CALL, shape=whole.shape, target=UNINITIALISED)
        for length in map(len, runs_of[whole]):
            run = build.concatenate(list(itertools.islice(remaining, length)), axis)
            corner = [build.constant(start if d == axis else 0, dtypes.S64) for d in range(whole.rank)]
            result = build.make(ops.DYNAMIC_UPDATE_SLICE, result, run, *corner)
            start += run.dims[axis]
        return result

    parts_of = {whole: list(itertools.chain(*runs)) for whole, runs in runs_of.items()}
    return replace_nodes(computation, parts_of, in_runs)
