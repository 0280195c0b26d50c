"""Seeded random programs whose answers no reordered sum or approximated function can upset.

    module, arguments = random_program(seed)     # its results agree under oracle.assert_close
    case = random_case(seed, large=True)
    case.check(run(case.module, case.arguments))  # tighter: each element within its own bound

The root is always a flat tuple of arrays. To run one on XLA, pass it through `oracle.with_wide_sums`.
"""

import math
from typing import NamedTuple

import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Module, post_order
from hlow.hlo.rewrite import rewrite_computations, rewrite_nodes
from hlow.hlo.shapes import ArrayShape
from support.error_bounds import Bounded, IllConditioned, step
from support.oracle import assert_within
from support.random_recipes import RECIPES

_COMMON_TYPES = {
    dtypes.F32: 12,
    dtypes.F64: 2,
    dtypes.BF16: 2,
    dtypes.F16: 1,
    dtypes.S32: 3,
    dtypes.U8: 1,
    dtypes.S64: 1,
    dtypes.PRED: 0.5,
    dtypes.C64: 1,
}
# Every type that has a zero and a sign, or is unsigned, at about equal odds.
_EVERY_TYPE = {
    dtype: 1 if dtype.bits >= 16 or dtype in (dtypes.S8, dtypes.U8, dtypes.PRED) else 0.4
    for dtype in dtypes.BY_NAME.values()
    if dtype not in (dtypes.TOKEN, dtypes.F8E8M0FNU)
}
_SIZES = [1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 15, 16, 17]
_SIZES += [24, 31, 32, 33, 48, 64, 65, 100, 129, 257]


class Case(NamedTuple):
    module: Module
    arguments: list
    expected: tuple  # the reference evaluator's results
    bounds: list  # how far each may be off: 0, or an array

    def check(self, results):
        assert_within(results, self.expected, self.bounds)


def random_program(seed, large=False):
    return random_case(seed, large)[:2]


def random_case(seed, large=False, every_type=False):
    """With `large`, the main arrays hold 100,000 to 1,000,000 elements."""
    scope = Scope(np.random.default_rng([seed, large]), large, _EVERY_TYPE if every_type else _COMMON_TYPES)
    scope.pool.append(scope.fresh(scope.main_dims(), scope.dtype()))
    scope.grow(scope.between(3, 12 if large or scope.chance(0.6) else 25))
    read = {operand for node in post_order(scope.pool) for operand in node.operands}
    results = [node for node in scope.pool if node not in read or scope.chance(0.08)]
    root = build.tuple_(results)

    used = [node for node in post_order([root]) if node.op is ops.PARAMETER]
    for number, parameter in enumerate(used):
        parameter.attrs = {"number": number}
    bounded = scope.track(root)
    module = Module(f"random_{seed}", Computation("main", used, root))
    return Case(
        _with_barriers(module, scope) if scope.chance(0.25) else module,
        [scope.track(parameter).value for parameter in used],
        tuple(x.value for x in bounded),
        [0 if x.error is None else x.error for x in bounded],
    )


def _with_barriers(module, scope):
    """Some ops read their operands through an opt-barrier, which changes no value."""
    callers = [node for each in module.computations for node in each.nodes]
    combiners = {callee for node in callers if "to_apply" in node.attrs for callee in node.called}

    def hold(node):
        if not node.operands or ops.TUPLES in node.op.traits or scope.chance(0.7):
            return None
        # A constant stays in sight, as the initial value of a reduction must.
        held = build.elements(build.make(ops.OPT_BARRIER, build.tuple_(node.operands)))
        return node.with_operands([x if x.op is ops.CONSTANT else y for x, y in zip(node.operands, held)])

    return rewrite_computations(module, lambda each: each if each in combiners else rewrite_nodes(each, hold))


class Scope:
    """A computation being grown: the arrays so far with their values, and the choices that recipes make."""

    def __init__(self, rng, large, types, depth=0):
        self.rng, self.large, self.types, self.depth = rng, large, types, depth
        self.limit = 1_300_000 if large else 30_000
        self.pool = []
        self._known = {}
        self._seen = set()

    def inner(self, operand):
        """The scope of a loop body or a branch that takes this tuple, and its parameter."""
        scope = Scope(self.rng, self.large, self.types, self.depth + 1)
        parameter = build.parameter(0, operand.shape)
        scope._learn(parameter, self.track(operand))
        scope.pool = build.elements(parameter)
        return scope, parameter

    def _learn(self, node, bounded):
        self._known[node] = bounded
        self._seen.add(node)

    def track(self, root):
        for node in post_order([root], set(self._seen)):
            if not node.is_tuple and node.array.size > self.limit:
                raise IllConditioned
            self._learn(node, step(node, [self._known[operand] for operand in node.operands]))
        return self._known[root]

    def grow(self, count):
        """Applies this many recipes, and tries again where one does not suit its operand."""
        for _ in range(count * 10):
            try:
                made = self.weighted(RECIPES)(self, self.pick())
                arrays = [] if made is None else [x for x in build.elements(made) if x not in self.pool]
                for array in arrays:
                    self.track(array)
            except IllConditioned:
                continue
            self.pool += arrays
            count -= bool(arrays)
            if not count:
                return

    def chance(self, probability):
        return self.rng.random() < probability

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def choice(self, options):
        return options[self.between(0, len(options) - 1)]

    def weighted(self, weights):
        odds = np.array(list(weights.values()))
        return list(weights)[self.rng.choice(len(odds), p=odds / odds.sum())]

    def shuffled(self, items):
        items = list(items)
        return tuple(items[i] for i in self.rng.permutation(len(items)))

    def subset(self, items, least=0):
        items = self.shuffled(items)
        return tuple(sorted(items[: self.between(min(least, len(items)), len(items))]))

    def dtype(self):
        return self.weighted(self.types)

    def size(self, most=math.inf):
        return 0 if self.chance(0.008) else self.choice([size for size in _SIZES if size <= max(most, 1)])

    def main_dims(self):
        """Small sizes, and in a large program one or two that make up the bulk."""
        rank, budget = (
            self.choice([1, 2, 2, 2, 3, 3, 4]),
            self.between(100_000, 1_000_000) if self.large else 8000,
        )
        dims = []
        for _ in range(rank - self.large):
            wide = self.large and not dims and self.chance(0.6)
            dims.append(self.between(100, 1100) if wide else max(self.size(budget // 8), int(self.large)))
            budget //= dims[-1] or 1
        return self.shuffled([*dims, budget] if self.large else dims)

    def pick(self):
        """An array so far, most often a recent one, and in a large program a big one."""
        pool = self.pool
        if self.large and self.chance(0.8):
            pool = [x for x in pool if x.array.size >= 50_000] or pool
        elif self.chance(0.7):
            pool = [x for x in pool if x.array.size >= 8] or pool
        return pool[-1] if self.chance(0.55) else self.choice(pool)

    def data(self, dims, dtype):
        """Floats are mostly eighths, which sum exactly and tie often."""
        if dtype.is_complex:
            return np.asarray(self.data(dims, dtype.real) + 1j * self.data(dims, dtype.real), dtype.numpy)
        if dtype.is_float:
            values = (
                self.rng.uniform(-2, 2, dims) if self.chance(0.2) else self.rng.integers(-16, 17, dims) / 8
            )
            return np.asarray(values, np.float32).astype(dtype.numpy)
        if dtype.is_integer:
            reach = self.choice([4, 40, 40, 2**62])
            return np.asarray(self.rng.integers(-reach, reach, dims)).astype(dtype.numpy)
        return np.asarray(self.rng.random(dims) < 0.5)

    def given(self, value):
        """A new parameter that holds the value. In a closed computation it must be a constant."""
        if value.size > (2000 if self.depth else self.limit):
            raise IllConditioned
        if self.depth or (value.size <= 200 and self.chance(0.15)):
            return build.constant(value)
        parameter = build.parameter(0, ArrayShape(dtypes.from_numpy(value.dtype), value.shape))
        self._learn(parameter, Bounded(value))
        return parameter

    def fresh(self, dims, dtype):
        if math.prod(dims) > self.limit:
            raise IllConditioned
        return self.given(self.data(dims, dtype))

    def operand(self, dims, dtype, besides=None):
        """An array of this shape: an earlier one if any fits or broadcasts, or else something new."""
        dims = tuple(dims)
        fits = [
            (x, axes)
            for x in self.pool
            if x is not besides and (axes := self._place(x.dims, dims)) is not None
        ]
        if fits and self.chance(0.65):
            x, axes = max((self.choice(fits) for _ in range(2)), key=lambda fit: fit[0].rank)
            if x.dims != dims and len(axes) == len(dims):
                return self.cast(build.transpose(x, np.argsort(axes).tolist()), dtype)
            return build.broadcast(self.cast(x, dtype), dims, axes)
        if dims and self.chance(0.12):
            return self.cast(build.iota(dims, self.between(0, len(dims) - 1), dtypes.S32), dtype)
        axes = range(len(dims)) if self.chance(0.6) and not self.depth else self.subset(range(len(dims)))[:2]
        return build.broadcast(self.fresh([dims[d] for d in axes], dtype), dims, axes)

    def like(self, x):
        return x if self.chance(0.04) else self.operand(x.dims, x.dtype, besides=x)

    def _place(self, source, target):
        """The target's axes along which the source lies, if it is a subsequence or a permutation of them."""
        axes = []
        for size in source:
            start = axes[-1] + 1 if axes and len(source) < len(target) else 0
            free = [d for d in range(start, len(target)) if target[d] == size and d not in axes]
            if not free:
                return None
            axes.append(free[0])
        return tuple(axes)

    def cast(self, x, dtype):
        """A conversion that first brings big integers into range."""
        if x.dtype.is_complex and not dtype.is_complex:
            x = build.make(self.choice([ops.REAL, ops.IMAG]), x)
        if x.dtype.is_integer and dtype.real.is_float:
            values = self.track(x).value
            if values.size and not -64 <= int(values.min()) <= int(values.max()) <= 64:
                x = build.make(ops.REMAINDER, x, build.full_like(x, 13))
        return build.convert(x, dtype)
