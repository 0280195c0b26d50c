"""Each collective as exchanges and plain HLO. A stack has a block for each device of a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.hlo import build, dtypes, exchanges, ops
from hlow.hlo.attributes import Groups, Padding
from hlow.hlo.combiners import plain_ops
from hlow.hlo.exchanges import Exchange
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import ArrayShape, ceil_div

# Sending a whole array to every peer takes one round of messages, and scattering and gathering take two. A
# round between threads costs about as much as copying and adding this many bytes more.
_ROUND_BYTES = 1 << 16


def rank_of(devices: int) -> Node:
    return Exchange(exchanges.RANK, devices).call(ArrayShape(dtypes.U32))


def _row(stack: Node, number: int) -> Node:
    return build.reshape(build.slice_along(stack, 0, number, number + 1), stack.dims[1:])


def rows(stack: Node) -> list[Node]:
    return [_row(stack, number) for number in range(stack.dims[0])]


def _where(condition: Node, x: Node, y: Node) -> Node:
    return build.select(build.broadcast(condition, x.dims, ()), x, y)


class Blocks:
    """For one division of the devices into groups, or into pairs of a source and a target."""

    def __init__(self, devices: int, groups: Groups) -> None:
        self.devices, self.groups = devices, groups
        self.width = max(map(len, groups), default=1)

    def _own(self, by_rank: Sequence[Any], dtype: dtypes.DType) -> Node:
        """This device's entry of a table."""
        rank = build.convert(rank_of(self.devices), dtypes.S32)
        if dtype is dtypes.S32 and list(by_rank) == list(range(self.devices)):
            return rank
        return build.row_at(build.constant(np.array(by_rank), dtype), rank)

    def _position(self) -> Node:
        positions = {rank: n for group in self.groups for n, rank in enumerate(group)}
        return self._own([positions[rank] for rank in range(self.devices)], dtypes.S32)

    def _exchange(self, kind: str, dims: Sequence[int], x: Node) -> Node:
        shape = ArrayShape(x.dtype, tuple(dims))
        return Exchange(kind, self.devices, self.groups).call(shape, x) if shape.size else build.zeros(shape)

    def gather(self, block: Node) -> Node:
        if self.width == 1:
            return build.reshape(block, (1, *block.dims))
        return self._exchange(exchanges.GATHER, (self.width, *block.dims), block)

    def all_to_all(self, stack: Node) -> Node:
        return stack if self.width == 1 else self._exchange(exchanges.ALL_TO_ALL, stack.dims, stack)

    def reduce_scatter(self, stack: Node, combiner: Computation) -> Node:
        others = self._exchange(exchanges.SCATTER, (self.width - 1, *stack.dims[1:]), stack)
        return self._combined(build.row_at(stack, self._position()), others, combiner)

    def all_reduce(self, x: Node, combiner: Computation) -> Node:
        width, size = self.width, x.array.size
        extra_bytes = x.array.nbytes * (width - 1) * (width - 2) / width
        if extra_bytes <= _ROUND_BYTES or any(len(group) < width for group in self.groups):
            return self._combined(x, self._exchange(exchanges.SHARE, (width - 1, *x.dims), x), combiner)
        length = ceil_div(size, width)
        filled = [Padding(high=width * length - size)]
        flat = build.pad(build.reshape(x, (size,)), build.constant(0, x.dtype), filled)
        own = self.reduce_scatter(build.reshape(flat, (width, length)), combiner)
        # Its own total is computed straight into its place. `skip-fills` drops the zeros.
        stack = build.with_row(build.full((width, length), 0, x.dtype), self._position(), own)
        totals = self._exchange(exchanges.COMPLETE, stack.dims, stack)
        return build.reshape(build.slice_along(build.reshape(totals, flat.dims), 0, 0, size), x.dims)

    def _combined(self, own: Node, others: Node, combiner: Computation) -> Node:
        """Neighbours are combined pairwise in the group's order, so every device gets the same bits."""
        dtype, operation = combiner.root.dtype, plain_ops(combiner)
        if operation == [ops.ADD] and dtype.is_float and dtype.bits < 32:  # It is rounded once, as in XLA.
            dtype, combiner = dtypes.F32, build.combiner(ops.ADD, dtypes.F32)
        # Two terms that commute need no order.
        terms = [own, *rows(others)] if operation and self.width == 2 else self._in_order(own, rows(others))
        terms, step = [build.convert(term, dtype) for term in terms], 1
        while step < self.width:
            for first in range(0, self.width - step, 2 * step):
                both = build.make(ops.MAP, terms[first], terms[first + step], to_apply=combiner)
                terms[first] = self._if_group_has(first + step, both, terms[first])
            step *= 2
        return build.convert(terms[0], own.dtype)

    def _in_order(self, own: Node, others: list[Node]) -> list[Node]:
        position, terms = self._position(), []
        for n in range(self.width):
            term, number = own, build.constant(n, dtypes.S32)
            if n > 0:
                term = _where(build.compare("LT", position, number), others[n - 1], term)
            if n < len(others):
                term = _where(build.compare("GT", position, number), others[n], term)
            terms.append(term)
        return terms

    def _if_group_has(self, position: int, x: Node, otherwise: Node) -> Node:
        ranks = {rank for group in self.groups if position < len(group) for rank in group}
        return self._on(ranks, x, otherwise)

    def _on(self, ranks: set[int], x: Node, otherwise: Node) -> Node:
        if len(ranks) in (0, self.devices):
            return x if ranks else otherwise
        return _where(self._own([rank in ranks for rank in range(self.devices)], dtypes.PRED), x, otherwise)

    def permute(self, x: Node) -> Node:
        """A device that is no pair's target gets zeros."""
        travelling = tuple(pair for pair in self.groups if pair[0] != pair[1])
        keeping = {target for source, target in self.groups if source == target}
        is_covered = len(self.groups) == self.devices
        local = x if is_covered else self._on(keeping, x, build.full_like(x, 0))
        if not travelling:
            return local
        received = Blocks(self.devices, travelling)._exchange(exchanges.PERMUTE, x.dims, x)
        return self._on({target for _, target in travelling}, received, local)
