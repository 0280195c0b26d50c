"""Says where a compilation used relaxed numerics, and which rewrite."""

from __future__ import annotations

import os
from collections.abc import Iterator

from hlow.explain.record import Record
from hlow.explain.words import count
from hlow.hlo.ir import Node


def _described(node: Node) -> str:
    factors = " x ".join(str(x.shape) for x in node.operands)
    _, _, file, line = node.metadata or ("", "", "", 0)
    return f"%{node.name}, {node.op.name} of {factors}" + f", at {os.path.basename(file)}:{line}" * bool(file)


def in_words(record: Record, most: int = 0) -> Iterator[str]:
    """Nothing without the option. `most` bounds each rewrite's list; 0 means no bound."""
    if not record.options.relaxed:
        return
    if not record.relaxations:
        yield f"Relaxed numerics changed nothing: no rewrite applies and gains on {record.backend.target}."
        return
    yield f"Relaxed numerics changed {count(len(record.relaxations), 'instruction')}:"
    by_rewrite: dict[str, list[Node]] = {}
    for node, rewrite in record.relaxations:
        by_rewrite.setdefault(rewrite, []).append(node)
    for rewrite, nodes in by_rewrite.items():
        yield f"  {rewrite}"
        yield from (f"    {_described(node)}" for node in nodes[: most or None])
        if most and len(nodes) > most:
            yield f"    and {len(nodes) - most:,} more; --top 0 lists all"
