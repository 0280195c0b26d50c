"""Random chains of views, slices and exact arithmetic keep every bit, on NaN, infinities and signed zeros."""

import math

import numpy as np
import pytest
from support.pass_checks import transformed

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DotDims, Padding
from hlow.hlo.ir import Computation, Module
from hlow.hlo.shapes import ArrayShape
from hlow.passes.layout.dot_transposes import absorb_transposes
from hlow.passes.simplify import simplify


class Chain:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick([dtypes.F32, dtypes.S32])
        self.parameters = []
        self.made = []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def size(self):
        return self.pick([1, 1, 2, 2, 3, 4, 6])

    def axes(self, rank):
        return [int(axis) for axis in self.rng.permutation(rank)[: self.rng.integers(rank + 1)]]

    def parameter(self, dims, dtype=None):
        self.parameters.append(
            build.parameter(len(self.parameters), ArrayShape(dtype or self.dtype, tuple(dims)))
        )
        return self.parameters[-1]

    def array(self, dims):
        """A parameter, a constant, an iota, an earlier value, or a view of one of those."""
        dims, kind = tuple(dims), self.rng.integers(8)
        earlier = [node for node in self.made if node.dims == dims]
        if kind == 0 and dims:
            return build.iota(dims, int(self.rng.integers(len(dims))), self.dtype)
        if kind == 1:
            return build.constant(self.rng.integers(0, 2, dims), self.dtype)
        if kind in (2, 3):
            axes = self.axes(len(dims))
            return build.broadcast(self.array([dims[axis] for axis in axes]), dims, axes)
        if kind == 4:
            return build.reshape(self.array(self.factors(math.prod(dims))), dims)
        return self.pick(earlier) if earlier and kind == 5 else self.parameter(dims)

    def factors(self, size):
        dims = []
        for _ in range(self.rng.integers(4)):
            dims.append(self.pick([d for d in range(1, size + 1) if size % d == 0]))
            size //= dims[-1]
        return [*dims, size] if size > 1 else dims

    def starts(self, rank):
        known = [build.constant(self.rng.integers(-1, 5), dtypes.S32) for _ in range(rank)]
        return [self.parameter((), dtypes.S32) if self.rng.random() < 0.2 else start for start in known]

    def window(self, x):
        return tuple(int(self.rng.integers(1, size + 1)) for size in x.dims)

    def broadcast(self, x):
        rank = x.rank + int(self.rng.integers(3))
        axes = [int(axis) for axis in self.rng.permutation(rank)[: x.rank]]
        axes = self.pick([axes, sorted(axes), sorted(axes)])
        return build.broadcast(
            x, [x.dims[axes.index(a)] if a in axes else self.size() for a in range(rank)], axes
        )

    def reshape(self, x):
        dims = [size for size in x.dims if size != 1]
        padded = list(dims)
        padded.insert(self.rng.integers(len(dims) + 1), 1)
        return build.reshape(x, self.pick([dims, padded, self.factors(x.array.size)]))

    def transpose(self, x):
        return build.transpose(x, map(int, self.rng.permutation(x.rank)))

    def reverse(self, x):
        return build.reverse(x, self.axes(x.rank))

    def slice(self, x):
        ranges = [(0, size, 1) for size in x.dims]
        for axis in self.axes(x.rank):
            start, last = sorted(map(int, self.rng.integers(0, x.dims[axis], 2)))
            ranges[axis] = start, last + 1, self.pick([1, 1, 2, 3])
        return build.slice_(x, *zip(*ranges)) if ranges else x

    def pad(self, x):
        padding = [Padding()] * x.rank
        for axis in self.axes(x.rank)[:2]:
            each = Padding(*map(int, self.rng.integers([-1, -1, 0], 3)))
            padding[axis] = each if each.apply(x.dims[axis]) > 0 else Padding()
        return build.pad(x, self.array(()), padding)

    def concatenate(self, x):
        if not x.rank:
            return x
        axis = int(self.rng.integers(x.rank))
        cuts = sorted(map(int, self.rng.integers(0, x.dims[axis] + 1, 2)))
        pieces = [build.slice_along(x, axis, *ends) for ends in zip([0, *cuts], [*cuts, x.dims[axis]])]
        return build.concatenate(
            self.pick([pieces, pieces[::-1], [self.array(x.dims), x, *pieces[1:]]]), axis
        )

    def dynamic_slice(self, x):
        return build.make(ops.DYNAMIC_SLICE, x, *self.starts(x.rank), sizes=self.window(x))

    def update(self, x):
        return build.make(ops.DYNAMIC_UPDATE_SLICE, x, self.array(self.window(x)), *self.starts(x.rank))

    def elementwise(self, x):
        op = self.pick([ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.MAXIMUM, ops.DIVIDE, ops.NEGATE])
        return build.make(op, *self.pick([[x, self.array(x.dims)], [self.array(x.dims), x]])[: op.arity])

    def select(self, x):
        return build.select(build.compare("LT", x, self.array(x.dims)), x, self.array(x.dims))

    def reduce(self, x):
        return build.reduce(ops.ADD if self.dtype.is_integer else ops.MAXIMUM, x, 0, self.axes(x.rank))

    def dot(self, x):
        if not self.dtype.is_integer:
            return x
        shared = self.axes(x.rank)
        dims = [x.dims[axis] for axis in shared] + [self.size() for _ in range(self.rng.integers(3))]
        order = [int(axis) for axis in self.rng.permutation(len(dims))]
        y, theirs = self.array([dims[axis] for axis in order]), [order.index(a) for a in range(len(shared))]
        (x, left), (y, right) = self.pick([[(x, shared), (y, theirs)], [(y, theirs), (x, shared)]])
        cut = self.rng.integers(len(shared) + 1)
        return build.dot(x, y, DotDims(*map(tuple, (left[cut:], right[cut:], left[:cut], right[:cut]))))

    def module(self):
        steps = [self.broadcast, self.reshape, self.transpose, self.slice, self.elementwise] * 2
        steps += [self.reverse, self.pad, self.concatenate, self.dynamic_slice, self.update]
        steps += [self.select, self.reduce, self.dot]
        x = self.array([self.size() for _ in range(self.rng.integers(4))])
        for _ in range(12):
            result = self.pick(steps)(x)
            if result.array.size <= 2000 and result.rank <= 6:
                self.made.append(x := result)
        return Module("m", Computation("main", self.parameters, build.tuple_(self.made[1::2])))


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_random_chains(first):
    for seed in range(first, first + 100):
        transformed([absorb_transposes, simplify], Chain(seed).module(), trials=3)


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_no_rule_relies_on_another_having_run(depth, monkeypatch):
    monkeypatch.setattr("hlow.passes.cse._CASCADE", depth)
    for seed in range(1000, 1100):
        transformed([simplify], Chain(seed).module(), trials=3)
