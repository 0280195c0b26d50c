"""The steps of a random program. Each takes a `random_programs.Scope` and an array, and builds on the array.

A recipe gives None if the array does not suit it. It need not care for conditioning: the scope checks that.
"""

import math

import ml_dtypes
import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import ConvDims, DotDims, IndexingDims, Padding, WindowDim
from hlow.hlo.build import make
from hlow.hlo.ir import Computation
from hlow.hlo.shapes import ArrayShape

RECIPES = {}


def recipe(weight):
    def register(function):
        RECIPES[function] = weight
        return function

    return register


_ARITHMETIC = [ops.ADD, ops.SUBTRACT, ops.MULTIPLY]
_ORDER = [ops.MAXIMUM, ops.MINIMUM]
_LOGIC = [ops.AND, ops.OR, ops.XOR]
_SHIFTS = [ops.SHIFT_LEFT, ops.SHIFT_RIGHT_LOGICAL, ops.SHIFT_RIGHT_ARITHMETIC]
_BINARY = {
    "float": 3 * _ARITHMETIC + _ORDER,
    "complex": _ARITHMETIC,
    "signed": 2 * _ARITHMETIC + _ORDER + _LOGIC + _SHIFTS + [ops.DIVIDE, ops.REMAINDER],
    "unsigned": 2 * _ARITHMETIC + _ORDER + _LOGIC + _SHIFTS + [ops.DIVIDE, ops.REMAINDER],
    "pred": _LOGIC,
}
_UNARY = {
    "float": [
        *(ops.NEGATE, ops.ABS, ops.SIGN, ops.FLOOR, ops.CEIL, ops.ROUND_NEAREST_EVEN, ops.ROUND_NEAREST_AFZ),
        *(ops.EXPONENTIAL, ops.EXPONENTIAL, ops.TANH, ops.TANH, ops.LOGISTIC, ops.SINE, ops.COSINE, ops.ERF),
    ],
    "complex": [ops.NEGATE, ops.ABS, ops.REAL, ops.IMAG],
    "signed": [ops.NEGATE, ops.ABS, ops.SIGN, ops.NOT, ops.POPCNT, ops.COUNT_LEADING_ZEROS],
    "unsigned": [ops.NOT, ops.POPCNT, ops.COUNT_LEADING_ZEROS],
    "pred": [ops.NOT],
}


def _at_least_one(x):
    return make(ops.ADD, make(ops.ABS, x), build.full_like(x, 1))


def _is_ordered(x):
    return x.dtype.is_float or x.dtype.is_integer


def _ordered(s, x):
    return x if _is_ordered(x) else s.cast(x, dtypes.F32)


def _as_float(s, x):
    return x if x.dtype.is_float else s.cast(x, dtypes.F32)


def _axis(s, x):
    return x.rank - 1 if s.chance(0.3) else s.between(0, x.rank - 1)


def _others(x, axes):
    return [d for d in range(x.rank) if d not in axes]


@recipe(16)
def binary(s, x):
    op, other = s.choice(_BINARY[x.dtype.kind]), s.like(x)
    # XLA takes x / x for 1, even where its own rule makes 0 / 0 all ones.
    return make(ops.ADD if op is ops.DIVIDE and other is x else op, *s.shuffled([x, other]))


@recipe(8)
def unary(s, x):
    return make(s.choice(_UNARY[x.dtype.kind]), x)


@recipe(3)
def function_of_positive(s, x):
    x = _as_float(s, x)
    op = s.choice([ops.DIVIDE, ops.DIVIDE, ops.SQRT, ops.RSQRT, ops.LOG, ops.POWER])
    if op is ops.DIVIDE:
        return make(op, x, _at_least_one(s.like(x)))
    exponent = [build.full_like(x, s.choice([2, 3, -1, 0.5, -1.5]))] if op is ops.POWER else []
    return make(op, _at_least_one(x), *exponent)


def _condition(s, x):
    x = _ordered(s, x)
    return build.compare(s.choice(["EQ", "NE", "LT", "LE", "GT", "GE"]), x, s.like(x))


@recipe(4)
def select(s, x):
    if s.chance(0.25):
        return _condition(s, x)
    if s.chance(0.15) and _is_ordered(x):
        return make(ops.CLAMP, build.full_like(x, 0), x, build.full_like(x, s.between(1, 6)))
    tested = x if s.chance(0.5) else s.operand(x.dims, s.dtype())
    return build.select(tested if tested.dtype is dtypes.PRED else _condition(s, tested), x, s.like(x))


@recipe(4)
def convert(s, x):
    if x.dtype is dtypes.F32 and s.chance(0.1):
        return make(ops.COMPLEX, x, s.like(x))
    return s.cast(x, s.dtype())


@recipe(3)
def broadcast(s, x):
    if x.rank >= 5:
        return None
    axis = s.between(0, x.rank)
    dims = (*x.dims[:axis], s.size(s.limit // max(x.array.size, 1)), *x.dims[axis:])
    spread = build.broadcast(x, dims, [d + (d >= axis) for d in range(x.rank)])
    return binary(s, spread) if s.chance(0.7) else spread


def _factors(s, size, count):
    factors = []
    for _ in range(count - 1):
        factors.append(s.choice([n for n in range(1, min(size, 600) + 1) if size % n == 0] or [2]))
        size //= factors[-1]
    return s.shuffled([*factors, size])


@recipe(4)
def reshape(s, x):
    start = s.between(0, x.rank)
    stop = s.between(min(start + 1, x.rank), x.rank)
    middle = _factors(s, math.prod(x.dims[start:stop]), s.between(1, 2 if x.rank > 3 else 3))
    dims = (*x.dims[:start], *middle, *x.dims[stop:])
    return build.reshape(x, dims) if len(dims) <= 5 else None


@recipe(4)
def transpose(s, x):
    return build.transpose(x, s.shuffled(range(x.rank)))


@recipe(1.5)
def reverse(s, x):
    return build.reverse(x, s.subset(range(x.rank), 1))


@recipe(3)
def slice_(s, x):
    for axis in s.subset(range(x.rank), 1):
        size = x.dims[axis]
        start = s.between(0, size // 3)
        x = build.slice_along(x, axis, start, size - s.between(0, size // 3), s.choice([1, 1, 1, 2, 3]))
    return x


@recipe(1.5)
def stencil(s, x):
    """Shifted slices of one array, combined."""
    if not x.rank or x.dtype is dtypes.PRED:
        return None
    axis = _axis(s, x)
    length = x.dims[axis] - 2
    if length < 1:
        return None
    left, centre, right = (build.slice_along(x, axis, start, start + length) for start in range(3))
    return make(ops.SUBTRACT, make(ops.ADD, left, right), centre)


@recipe(3)
def pad(s, x):
    padding = [Padding()] * x.rank
    for axis in s.subset(range(x.rank), 1):
        least = -min(x.dims[axis] // 2, 3)
        padding[axis] = Padding(s.between(least, 4), s.between(least, 4), s.choice([0, 0, 0, 1, 2]))
    return build.pad(x, s.operand((), x.dtype), padding)


@recipe(3)
def concatenate(s, x):
    if not x.rank:
        return None
    axis, parts = _axis(s, x), [x]
    for _ in range(s.between(1, 3)):
        dims = (*x.dims[:axis], s.size(x.dims[axis] + 4), *x.dims[axis + 1 :])
        parts.append(s.like(x) if s.chance(0.4) else s.operand(dims, x.dtype))
    return build.concatenate(s.shuffled(parts), axis)


def _identity(op, dtype):
    if dtype is dtypes.PRED:
        return op is ops.AND
    if op not in _ORDER:
        return int(op is ops.MULTIPLY)
    if dtype.is_float and np.isinf(np.float32(np.inf).astype(dtype.numpy)):
        return -np.inf if op is ops.MAXIMUM else np.inf
    info = ml_dtypes.finfo(dtype.numpy) if dtype.is_float else ml_dtypes.iinfo(dtype.numpy)
    return info.min if op is ops.MAXIMUM else info.max


def _monoid(s, dtype):
    if dtype.is_integer:
        return s.choice([ops.ADD, ops.ADD, ops.MULTIPLY, ops.XOR, *_ORDER])
    return s.choice({"float": [ops.ADD] * 3 + _ORDER, "complex": [ops.ADD], "pred": _LOGIC[:2]}[dtype.kind])


def _reduced_axes(s, x):
    return (_axis(s, x),) if x.rank and s.chance(0.6) else s.subset(range(x.rank), 1)


def _reduce(op, x, axes):
    return build.reduce(op, x, _identity(op, x.dtype), axes)


def _reduce_and_spread(op, x, axes):
    return build.broadcast(_reduce(op, x, axes), x.dims, _others(x, axes))


@recipe(5)
def reduce(s, x):
    return _reduce(_monoid(s, x.dtype), x, _reduced_axes(s, x))


@recipe(4)
def reduce_and_reuse(s, x):
    spread = _reduce_and_spread(_monoid(s, x.dtype), x, _reduced_axes(s, x))
    return make(s.choice(_BINARY[x.dtype.kind]), x if s.chance(0.7) else s.like(x), spread)


@recipe(2)
def softmax(s, x):
    x = _as_float(s, x)
    axes = _reduced_axes(s, x)
    weights = make(ops.EXPONENTIAL, make(ops.SUBTRACT, x, _reduce_and_spread(ops.MAXIMUM, x, axes)))
    return make(ops.DIVIDE, weights, _reduce_and_spread(ops.ADD, weights, axes))


@recipe(1.5)
def normalise(s, x):
    x = _as_float(s, x)
    axes = _reduced_axes(s, x)
    share = 1 / max(math.prod(x.dims[d] for d in axes), 1)

    def mean(y):
        total = _reduce(ops.ADD, y, axes)
        return make(ops.MULTIPLY, total, build.full_like(total, share))

    centred = make(ops.SUBTRACT, x, build.broadcast(mean(x), x.dims, _others(x, axes)))
    scale = make(ops.RSQRT, _at_least_one(mean(make(ops.MULTIPLY, centred, centred))))
    return make(ops.MULTIPLY, centred, build.broadcast(scale, x.dims, _others(x, axes)))


@recipe(1.5)
def argmax(s, x):
    if not x.rank or not x.array.size:
        return None
    x, axis = _ordered(s, x), _axis(s, x)
    op, direction = s.choice([(ops.MAXIMUM, "GT"), (ops.MINIMUM, "LT")])

    def better(a, i, b, j):
        tie = make(ops.AND, build.compare("EQ", a, b), build.compare("LT", i, j))
        wins = make(ops.OR, build.compare(direction, a, b), build.compare("NE", a, a))
        return build.tuple_([build.select(wins, a, b), build.select(make(ops.OR, wins, tie), i, j)])

    reducer = build.computation("argmax", [ArrayShape(x.dtype), ArrayShape(dtypes.S32)] * 2, better)
    initial = build.constant(_identity(op, x.dtype), x.dtype), build.constant(2**31 - 1, dtypes.S32)
    positions = build.iota(x.dims, axis, dtypes.S32)
    return make(ops.REDUCE, x, positions, *initial, dimensions=(axis,), to_apply=reducer)


def _window_dim(s, size, dilate):
    extent = s.between(1, min(size, 3) + 1) if size else 1
    dilations = [s.choice([1, 1, 1, 1, 2]) if dilate else 1 for _ in range(2)]
    low, high = (s.between(0, extent - 1), s.between(0, extent - 1)) if s.chance(0.6) else (0, 0)
    return WindowDim(extent, s.choice([1, 1, 2, 2, 3]), low, high, *dilations)


def _pooling_window(s, x, dilate):
    axes = s.shuffled(range(x.rank))[: s.between(1, 2)]
    return tuple(_window_dim(s, size, dilate) if d in axes else WindowDim(1) for d, size in enumerate(x.dims))


def _reduce_window(s, x, window):
    op = _monoid(s, x.dtype)
    initial = build.constant(_identity(op, x.dtype), x.dtype)
    return make(ops.REDUCE_WINDOW, x, initial, window=window, to_apply=build.combiner(op, x.dtype))


@recipe(2.5)
def pool(s, x):
    return _reduce_window(s, x, _pooling_window(s, x, dilate=True)) if x.rank and x.array.size else None


@recipe(1.5)
def cumulate(s, x):
    if not x.rank or not x.array.size:
        return None
    axis, window = _axis(s, x), [WindowDim(1)] * x.rank
    size = x.dims[axis]
    window[axis] = WindowDim(size, low=size - 1) if s.chance(0.7) else WindowDim(size, high=size - 1)
    return _reduce_window(s, x, tuple(window))


@recipe(1)
def select_and_scatter(s, x):
    if not x.rank or not x.array.size:
        return None
    x = _as_float(s, x)
    window, direction = _pooling_window(s, x, dilate=False), s.choice(["GE", "LE"])
    source = s.operand([dim.positions(size) for dim, size in zip(window, x.dims)], x.dtype)
    choose = build.computation(
        "choose", [ArrayShape(x.dtype)] * 2, lambda a, b: build.compare(direction, a, b)
    )
    zero, add = build.constant(0, x.dtype), build.combiner(ops.ADD, x.dtype)
    return make(ops.SELECT_AND_SCATTER, x, source, zero, window=window, select=choose, scatter=add)


def _work_limit(s, x):
    """How many multiplications the reference evaluator does in a blink."""
    return s.limit * (6 if x.dtype.is_integer else 150)


_NARROWER = {
    dtypes.F32: [dtypes.BF16, dtypes.F16, dtypes.S8, dtypes.S4, dtypes.U2, dtypes.F4E2M1FN],
    dtypes.F64: [dtypes.F32, dtypes.U8],
    dtypes.S32: [dtypes.S8, dtypes.U8, dtypes.S16, dtypes.S4, dtypes.U4],
}


def _weights(s, dims, x):
    """The other factor of x. Sometimes it is stored narrow, often as a constant."""
    usual, (rng,) = s.operand(dims, x.dtype, besides=x), s.rng.spawn(1)
    if x.dtype not in _NARROWER or rng.random() < 0.7:
        return usual
    value = rng.integers(0, 5, dims).astype(rng.choice(_NARROWER[x.dtype]).numpy)
    narrow = build.constant(value) if rng.random() < 0.6 and value.size <= 30_000 else s.given(value)
    return build.convert(narrow, x.dtype)


@recipe(6)
def dot(s, x):
    if x.dtype is dtypes.PRED:
        return None
    axes = s.shuffled(range(x.rank))
    contracting = axes[: s.choice([0, 1, 1, 1, 1, 1, 1, 2, 2])]
    batch = axes[len(contracting) :][: s.choice([0, 0, 0, 1, 1, 2])]
    shared = [x.dims[d] for d in batch + contracting]
    rows = math.prod(x.dims[d] for d in _others(x, contracting))
    room = min(s.limit // max(rows, math.prod(shared), 1), _work_limit(s, x) // max(x.array.size, 1))
    free = []
    for _ in range(min(s.choice([0, 1, 1, 1, 1, 2]), 5 - x.rank + len(contracting))):
        free.append(s.between(1, max(min(room, 700), 1)) if s.large and s.chance(0.6) else s.size(room))
        room //= free[-1] or 1
    places = s.shuffled(range(len(shared) + len(free)))
    other = _weights(s, [(shared + free)[places.index(d)] for d in range(len(places))], x)
    other_batch, other_contracting = places[: len(batch)], places[len(batch) : len(shared)]
    result = dtypes.F32 if x.dtype.is_narrow_float and s.chance(0.5) else x.dtype
    if s.chance(0.7):
        return build.dot(x, other, DotDims(contracting, other_contracting, batch, other_batch), result)
    return build.dot(other, x, DotDims(other_contracting, contracting, other_batch, batch), result)


@recipe(1)
def attend(s, x):
    """The scores of the rows against some keys, through a softmax, times some values."""
    if x.rank < 2:
        return None
    x, batch = _as_float(s, x), tuple(range(x.rank - 2))
    count = s.size(s.limit // max(math.prod(x.dims[:-1]), math.prod(x.dims[:-2]) * x.dims[-1], 1))
    keys, values = (s.operand((*x.dims[:-2], count, x.dims[-1]), x.dtype) for _ in range(2))
    last = (x.rank - 1,)
    scores = build.dot(x, keys, DotDims(last, last, batch, batch))
    scores = make(ops.MULTIPLY, scores, build.full_like(scores, 0.125))
    weights = make(ops.EXPONENTIAL, make(ops.SUBTRACT, scores, _reduce_and_spread(ops.MAXIMUM, scores, last)))
    weights = make(ops.DIVIDE, weights, _reduce_and_spread(ops.ADD, weights, last))
    return build.dot(weights, values, DotDims(last, (x.rank - 2,), batch, batch))


@recipe(4)
def convolve(s, x):
    if x.rank < 2 or not x.array.size or x.dtype is dtypes.PRED or x.dtype.is_complex:
        return None
    if x.rank == 2 and s.chance(0.9):
        x = build.reshape(x, (*_factors(s, x.dims[0], s.between(2, 3)), x.dims[1]))
    channels_last = (0, x.rank - 1, *range(1, x.rank - 1))
    image, kernel, output = (
        s.choice([usual, tuple(range(x.rank)), s.shuffled(range(x.rank))])
        for usual in (channels_last, (x.rank - 2, x.rank - 1, *range(x.rank - 2)), channels_last)
    )
    batch, features = x.dims[image[0]], x.dims[image[1]]
    window = [_window_dim(s, x.dims[d], dilate=True) for d in image[2:]]
    window = [w._replace(low=-1) if s.chance(0.08) else w._replace(reversed=s.chance(0.08)) for w in window]
    positions = math.prod(w.positions(x.dims[d]) for w, d in zip(window, image[2:]))
    feature_groups = s.choice([features, _factors(s, features, 2)[0]]) if s.chance(0.35) else 1
    batch_groups = _factors(s, batch, 2)[0] if feature_groups == 1 and s.chance(0.12) else 1
    groups, taps = feature_groups * batch_groups, math.prod(w.size for w in window)
    room = min(s.limit, _work_limit(s, x) // (taps * features)) // max(batch * positions, 1)
    if not positions or not room:
        return None
    sizes = [features // feature_groups, groups * max(s.size(min(room // groups, 65)), 1)]
    sizes += [w.size for w in window]
    weights = _weights(s, [sizes[kernel.index(d)] for d in range(x.rank)], x)
    dims = ConvDims(*image[:2], image[2:], *kernel[:2], kernel[2:], *output[:2], output[2:])
    counts = {"feature_group_count": feature_groups, "batch_group_count": batch_groups}
    return make(ops.CONVOLUTION, x, weights, window=tuple(window), dims=dims, **counts)


def _indices(s, dims, reach, dtype=dtypes.S32):
    """Indices that are mostly below `reach`, with some just outside and some wild."""
    if s.chance(0.25):
        computed = s.operand(dims, dtype)
        return make(ops.REMAINDER, computed, build.full_like(computed, int(np.max(reach)) + 2))
    values = s.rng.integers(0, np.maximum(reach, 1), dims)
    wild = s.rng.choice([-1, -7, int(np.max(reach)), 2**31 - 1, -(2**31), 2**30], dims)
    return s.given(np.where(s.rng.random(dims) < 0.15, wild, values).astype(dtype.numpy))


def _box(s, x):
    sizes = tuple(size if s.chance(0.5) else s.between(min(size, 1), size) for size in x.dims)
    dtype = s.choice([dtypes.S32, dtypes.S32, dtypes.S64])
    return sizes, [_indices(s, (), dim - size + 1, dtype) for dim, size in zip(x.dims, sizes)]


@recipe(2)
def dynamic_slice(s, x):
    sizes, starts = _box(s, x)
    return make(ops.DYNAMIC_SLICE, x, *starts, sizes=sizes) if x.rank else None


@recipe(2)
def dynamic_update_slice(s, x):
    if not x.rank:
        return None
    sizes, starts = _box(s, x)
    update = s.operand(sizes, x.dtype)
    if s.chance(0.4):  # reads the very array that it may overwrite in place
        elsewhere = [_indices(s, (), dim - size + 1) for dim, size in zip(x.dims, sizes)]
        update = binary(s, make(ops.DYNAMIC_SLICE, x, *elsewhere, sizes=sizes))
    return make(ops.DYNAMIC_UPDATE_SLICE, x, update, *starts)


def _gather(s, x):
    axes = s.shuffled(range(x.rank))
    indexed = axes[: s.choice([1, 1, 2])]
    batched = axes[len(indexed) :][: s.choice([0, 0, 0, 1])]
    collapsed = tuple(sorted(d for d in indexed if s.chance(0.7)))
    sizes = [
        size if s.chance(0.8) and d not in indexed else s.between(1, size) for d, size in enumerate(x.dims)
    ]
    sizes = tuple(1 if d in collapsed + batched else size for d, size in enumerate(sizes))
    batch = [x.dims[d] for d in batched]
    for _ in range(s.choice([0, 1, 1, 1, 2])):
        room = s.limit // 2 // max(math.prod(sizes) * math.prod(batch), len(indexed))
        batch.append(s.between(1, max(room, 1)) if s.large and s.chance(0.5) else s.size(room))
    indices = _indices(s, (*batch, len(indexed)), [x.dims[d] - sizes[d] + 1 for d in indexed])
    if len(indexed) == 1 and s.chance(0.3):
        indices = build.reshape(indices, batch)
    vector_dim, indices_batch = len(batch), tuple(range(len(batched)))
    if indices.rank > len(batch) and s.chance(0.2):
        indices = build.transpose(indices, (len(batch), *range(len(batch))))
        vector_dim, indices_batch = 0, tuple(d + 1 for d in indices_batch)
    rank = len(batch) + x.rank - len(collapsed + batched)
    window = tuple(sorted((s.shuffled(range(rank)) if s.chance(0.3) else range(rank))[len(batch) :]))
    dims = IndexingDims(window, collapsed, indexed, vector_dim, batched, indices_batch)
    return make(ops.GATHER, x, indices, dims=dims, sizes=sizes)


@recipe(3)
def gather(s, x):
    gathered = _gather(s, x) if x.rank and x.array.size else None
    return gathered if gathered and gathered.rank <= 5 else None


@recipe(3)
def scatter(s, x):
    """The mirror of a gather. Of updates that overwrite one place, the last wins."""
    mirror = gather(s, x)
    if mirror is None:
        return None
    combiner = build.combiner(_monoid(s, x.dtype), x.dtype)
    if s.chance(0.3):
        combiner = build.computation("overwrite", [ArrayShape(x.dtype)] * 2, lambda old, new: new)
    updates = s.operand(mirror.dims, x.dtype)
    return make(ops.SCATTER, x, mirror.operands[1], updates, dims=mirror.attrs["dims"], to_apply=combiner)


@recipe(1.5)
def sort(s, x):
    if not x.rank:
        return None
    x, axis, direction = _ordered(s, x), _axis(s, x), s.choice(["LT", "LT", "GT"])
    if x.array.size * math.log2(x.dims[axis] + 1) ** 2 > 4e7:
        return None
    arrays = [x, *s.choice([[], [build.iota(x.dims, axis, dtypes.S32)], [s.operand(x.dims, s.dtype())]])]
    scalars = [ArrayShape(array.dtype) for array in arrays for _ in range(2)]
    comparator = build.computation("precedes", scalars, lambda a, b, *rest: build.compare(direction, a, b))
    return make(ops.SORT, *arrays, dimension=axis, to_apply=comparator, is_stable=True)


@recipe(1)
def top_k(s, x):
    if not x.rank or not x.array.size:
        return None
    x = _ordered(s, x)
    zero = build.full_like(x, 0)  # a sum leaves the sign of zero open, and top-k would see it
    keys = build.select(build.compare("EQ", x, zero), zero, x) if x.dtype.is_float else x
    return make(ops.TOPK, keys, k=s.between(1, min(x.dims[-1], 20)))


def _result_like(s, shape):
    """The newest array of this shape, or one made to fit."""
    fitting = [x for x in s.pool if x.shape == shape]
    return fitting[-1] if fitting and s.chance(0.8) else s.operand(shape.dims, shape.dtype)


def _next_state(s, count, state):
    """Each element passes through, swaps with another, is updated in place, or is recomputed."""
    following = []
    for x in state:
        kind = s.choice(["keep", "swap", "update", "update", "compute", "compute", "compute"])
        if kind == "swap":
            x = s.choice([other for other in state if other.shape == x.shape and other is not x] or [x])
        elif kind == "update" and x.rank and x.array.size:
            axis = s.choice([0, _axis(s, x)])
            sizes = tuple(1 if d == axis else size for d, size in enumerate(x.dims))
            starts = [count if d == axis else build.constant(0, dtypes.S32) for d in range(x.rank)]
            row = make(ops.DYNAMIC_SLICE, _result_like(s, x.shape), *starts, sizes=sizes)
            x = make(ops.DYNAMIC_UPDATE_SLICE, x, binary(s, row), *starts)
        elif kind != "keep":
            x = binary(s, _result_like(s, x.shape))
        following.append(x)
    return following


@recipe(3)
def loop(s, x):
    if s.depth > 1 or (s.depth and s.large):
        return None
    state = [x, *(s.like(x) if s.chance(0.5) else s.pick() for _ in range(s.between(0, 3)))]
    trips = build.constant(s.between(0, 3 if s.large else 6), dtypes.S32)
    start = build.tuple_([build.constant(0, dtypes.S32), s.given(trips.attrs["value"]), *state])
    inner, parameter = s.inner(start)
    count, limit, *state = inner.pool
    inner.grow(s.between(1, 4))
    following = make(ops.ADD, count, build.full_like(count, 1))
    body = Computation(
        "body", [parameter], build.tuple_([following, limit, *_next_state(inner, count, state)])
    )
    known = s.chance(0.6)

    def unfinished(state):
        return build.compare("LT", build.element(state, 0), trips if known else build.element(state, 1))

    condition = build.computation("unfinished", [start.shape], unfinished)
    return build.tuple_(build.elements(make(ops.WHILE, start, condition=condition, body=body))[2:])


@recipe(1.5)
def branch(s, x):
    if s.depth > 1:
        return None
    count = s.between(2, 3)
    selector = s.operand((), dtypes.PRED) if count == 2 and s.chance(0.6) else _indices(s, (), count)
    shapes = [x.shape, s.pick().shape][: s.between(1, 2)]
    operands, branches = [build.tuple_([x, s.pick()]) for _ in range(count)], []
    for operand in operands:
        inner, parameter = s.inner(operand)
        inner.grow(s.between(1, 3))
        results = [_result_like(inner, shape) for shape in shapes]
        branches.append(Computation("branch", [parameter], build.one_or_tuple(results)))
    return make(ops.CONDITIONAL, selector, *operands, branches=tuple(branches))
