"""Shrinks a failing case for as long as it fails in the same way."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hlow.errors import HlowError
from hlow.explain.cases import Case
from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Node
from hlow.hlo.rewrite import rewrite_nodes
from hlow.hlo.shapes import leaves
from hlow.reference.values import Value, nested

_TRIPS_TRIED = 4


def _weight(case: Case) -> tuple[int, int]:
    nodes = case.module.nodes
    return sum(node.op is not ops.PARAMETER for node in nodes), len(nodes)


def _values(case: Case) -> dict[Node, Value]:
    """What each node holds, so that cutting there changes nothing. Ones, where the reference cannot say."""
    try:
        return case.reference_values()
    except HlowError:
        return {
            node: nested((np.ones(x.dims, x.dtype.numpy) for x in leaves(node.shape)), node.shape)
            for node in case.module.entry.nodes
        }


def _chunks(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Halves, then quarters, and so on down to single nodes."""
    size = len(nodes)
    while size > 1 or size == len(nodes) == 1:
        size = (size + 1) // 2
        yield from (nodes[start : start + size] for start in range(0, len(nodes), size))
        if size == 1:
            return


def _candidates(case: Case) -> Iterator[Case]:
    """Smaller cases, the boldest first."""
    entry, values = case.module.entry, _values(case)
    root, inner = entry.root, entry.nodes[len(entry.parameters) :]
    yield case.returning(root)
    if root.op is ops.TUPLE:
        for part in _chunks(root.operands):
            yield case.returning(build.one_or_tuple(part))
    readers = entry.users
    for chunk in _chunks(inner):
        members = set(chunk)
        leaving = [x for x in chunk if x is root or not members.issuperset(readers[x])]
        outside = {x: values[x] for node in chunk for x in node.operands if x not in members}
        if leaving:  # Only the chunk; then all up to its end; then all but it.
            yield case.returning(build.one_or_tuple(leaving), outside)
            yield case.returning(build.one_or_tuple(leaving))
        if root not in members:
            yield case.returning(root, {node: values[node] for node in chunk})
    for node in inner:
        try:
            entered = case.inner_cases(node, [values[operand] for operand in node.operands])
            yield from (found for _, found in itertools.islice(entered, _TRIPS_TRIED))
        except HlowError:
            continue
    for node in inner:
        for position, operand in enumerate(node.operands):
            if operand.shape == node.shape:
                yield case.entering(_bypassed(entry, node, position), case.arguments)


def _bypassed(computation: Computation, node: Node, position: int) -> Computation:
    return rewrite_nodes(computation, lambda x: x.operands[position] if x is node else None)


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    tried: set[str] = set()
    while True:
        for candidate in _candidates(case):
            if _weight(candidate) >= _weight(case):
                continue
            if (key := _fingerprint(candidate)) not in tried:
                tried.add(key)
                if fails(candidate):
                    case = candidate
                    break
        else:
            return case


def _fingerprint(case: Case) -> str:
    digest = hashlib.sha256(str(case.module).encode(errors="backslashreplace"))
    for array in case.arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
