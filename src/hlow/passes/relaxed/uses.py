"""Where relaxed numerics were used, for whoever is listening."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from hlow.hlo.ir import Node


class Use(NamedTuple):
    node: Node  # as it was before
    rewrite: str  # in words


_listener: ContextVar[list[Use] | None] = ContextVar("relaxed uses", default=None)


@contextmanager
def listening() -> Iterator[list[Use]]:
    uses: list[Use] = []
    token = _listener.set(uses)
    try:
        yield uses
    finally:
        _listener.reset(token)


def report(node: Node, rewrite: str) -> None:
    if (uses := _listener.get()) is not None:
        uses.append(Use(node, rewrite))
