"""The table of rewrites, by the ops of a node and of its operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from hlow.hlo.ir import Op
from hlow.hlo.rewrite import Rule


class _Entry(NamedTuple):
    rule: Rule
    first: Collection[Op]
    last: Collection[Op]


_ENTRIES: defaultdict[Op, list[_Entry]] = defaultdict(list)


def rewrite(*targets: Op, first: Collection[Op] = (), last: Collection[Op] = ()) -> Callable[[Rule], Rule]:
    """Register a rule. It sees no empty array, and may change no bit of a value except a NaN's.

    `first` and `last` spare it most nodes: it is asked only where that operand has one of these ops.
    """

    def register(rule: Rule) -> Rule:
        for op in targets:
            _ENTRIES[op].append(_Entry(rule, first, last))
        rules_for.cache_clear()
        return rule

    return register


@cache
def rules_for(op: Op, first: Op | None = None, last: Op | None = None) -> list[Rule]:
    """Those for a node whose first and last operands have these ops, in the order of their registration."""
    return [
        entry.rule
        for entry in _ENTRIES[op]
        if (not entry.first or first in entry.first) and (not entry.last or last in entry.last)
    ]
