"""The table of rewrites, by the op that they apply to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from hlow.hlo.ir import Op
from hlow.hlo.rewrite import Rule

RULES: defaultdict[Op, list[Rule]] = defaultdict(list)


def rewrite(*targets: Op) -> Callable[[Rule], Rule]:
    """Register a rule. It sees no empty array, and may change no bit of a value except a NaN's."""

    def register(rule: Rule) -> Rule:
        for op in targets:
            RULES[op].append(rule)
        return rule

    return register
