"""One module for all the sizes of a function's `None` dimensions, where the bridge can be trusted to give it.

The bridge takes such a dimension only with a bound, and some of its ops take the bound for the size, in
silence. So the function is lowered for several bounds. At its bound each module is right. If they are all the
same module, the bound is taken to play no part in it. That needs bounds that differ in every way that an op
can tell: they pass the graph's limits, and leave other remainders. What no large bound shows is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from hlow.errors import HlowError
from hlow.hlo import ops, sizes, symbolic
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import ceil_div, leaves
from hlow.hlo.sizes import NeedsFixedSize, Size, Symbol
from hlow.readers.tensorflow.bridge import Traced, lowered
from hlow.readers.tensorflow.misread import graph_nodes

# Most bounds are multiples of this, as a function may take only sizes that it can split or halve.
_STEP = 64
FIRST_BOUND = 17 * _STEP
_LARGEST_LIMIT = 2**30  # A larger constant stands for "no limit".


def filled(model: Traced, size: int) -> list[Dims]:
    return [tuple(size if each is None else each for each in shape) for shape in model.shapes]


def size_names(model: Traced) -> dict[tuple[int, int], str]:
    """For each (argument, axis) that varies."""
    places = [
        (n, axis) for n, shape in enumerate(model.shapes) for axis, size in enumerate(shape) if size is None
    ]
    batch = next((place for place in places if place[1] == 0), None)
    return {(n, axis): "batch" if (n, axis) == batch else f"{model.names[n]}_dim{axis}" for n, axis in places}


def for_any_size(model: Traced, fixed: Module) -> Module:
    """`fixed` is the static module for `FIRST_BOUND`. Raises NeedsFixedSize, with the cause."""
    _check_ranks(model)
    bounded = _bounded(model, filled(model, FIRST_BOUND))
    symbols = symbolic.argument_symbols(bounded)
    _check_results(symbolic.substituted(bounded, dict.fromkeys(symbols, FIRST_BOUND)), fixed)
    _check_reads(symbolic.substituted(bounded, {x: sizes.of(x._replace(low=1)) for x in symbols}))
    module = _unbounded(model, bounded)
    _check_no_size_is_capped(module, fixed)
    # The bridge drops a limit, as in x[:4096], if the bound is below it, so each size passes them all.
    highest = max([*_limits(model, module), (len(symbols) + 1) * FIRST_BOUND])
    high = (ceil_div(highest, _STEP) + 1) * _STEP
    usual = {symbol: FIRST_BOUND + (n + 1) * _STEP for n, symbol in enumerate(symbols)}
    parameters = bounded.entry.parameters[: len(model.shapes)]

    def shapes_for(bounds: Mapping[Symbol, int]) -> list[Dims]:
        return [tuple(sizes.substitute(size, bounds) for size in x.dims) for x in parameters]

    for symbol in symbols:
        _check_same(module, _unbounded(model, _bounded(model, shapes_for(usual | {symbol: high}))))
        # One more has another remainder for every stride, on which SAME padding depends.
        uneven = shapes_for(usual | {symbol: FIRST_BOUND + 1})
        try:
            _check_same(module, _unbounded(model, _bounded(model, uneven)))
        except NeedsFixedSize:
            if _can_take(model, uneven):
                raise
    return module


def _can_take(model: Traced, shapes: Sequence[Dims]) -> bool:
    try:
        lowered(model, shapes)
    except HlowError:
        return False
    return True


def _bounded(model: Traced, shapes: Sequence[Dims]) -> Module:
    try:
        module = lowered(model, shapes, list(size_names(model)))
    except HlowError as error:
        raise NeedsFixedSize(str(error).removeprefix(f"{model.origin}: ")[:300]) from None
    for number, axis in size_names(model):
        if not isinstance(module.entry.parameters[number].dims[axis], Size):
            raise NeedsFixedSize(f"an op needs dimension {axis} of {model.names[number]} as a number")
    return module


def _unbounded(model: Traced, module: Module) -> Module:
    names: dict[Symbol, int] = {}
    for (number, axis), name in size_names(model).items():
        if symbol := sizes.as_symbol(module.entry.parameters[number].dims[axis]):
            names.setdefault(symbol, sizes.symbol(name))
    return symbolic.substituted(module, names)


def _refusal(node: Node, problem: str) -> NeedsFixedSize:
    where = node.metadata
    op = f"{where.op_type} ({where.op_name})" if where and where.op_type else "an op"
    return NeedsFixedSize(f"TensorFlow's bridge {problem}, in {op}")


def _check_ranks(model: Traced) -> None:
    if any(x.shape.rank is None for x in model.function.outputs):
        raise NeedsFixedSize("the rank of a result may depend on the sizes")
    for node in graph_nodes(model.function):
        if node.op == "Squeeze" and not node.attr["squeeze_dims"].list.i:
            shapes = node.attr["_output_shapes"].list.shape
            if not shapes or shapes[0].unknown_rank:
                raise NeedsFixedSize(f"Squeeze ({node.name}) names no axis, so it drops any size that is 1")


def _check_no_size_is_capped(module: Module, fixed: Module) -> None:
    """A size such as min(n, 3) has one bound in every lowering, so comparing them says nothing about it.

    Sizes that the data sets even in `fixed` were checked when that was lowered.
    """
    arguments = set(symbolic.argument_symbols(module))
    large, larger = dict.fromkeys(arguments, 2**20), dict.fromkeys(arguments, 2**30)
    for node in module.nodes:
        for size in (size for leaf in leaves(node.shape) for size in leaf.dims):
            follows_an_argument = not arguments.isdisjoint(sizes.symbols_in([size]))
            if follows_an_argument and sizes.substitute(size, large) == sizes.substitute(size, larger):
                raise _refusal(node, f"may take a bound for the size {size}")
    ours, theirs = ([x for x in each.nodes if x.op is ops.SET_DIMENSION_SIZE] for each in (module, fixed))
    if len(ours) > len(theirs):
        raise _refusal(ours[-1], "may take a bound for a size that it computes")


def _check_results(module: Module, fixed: Module) -> None:
    for ours, theirs in zip(leaves(module.entry.root.shape), leaves(fixed.entry.root.shape)):
        if ours != theirs:
            raise NeedsFixedSize("TensorFlow's bridge loses track of a result's size")


def _check_reads(module: Module) -> None:
    """Inference pads an array that is read past its size. In an array that is not empty, that is a fault."""
    for node in module.nodes:
        if node.op is ops.PAD and any(isinstance(each.high, Size) for each in node.attrs["padding"]):
            raise _refusal(node, "reads past a size")


def _check_same(module: Module, other: Module) -> None:
    for node, ours, theirs in zip([*module.nodes, module.entry.root], _structure(module), _structure(other)):
        if ours != theirs:
            raise _refusal(node, "takes a bound for a size")


def _structure(module: Module) -> Iterator[object]:
    """All that decides each node's value, and last the roots."""
    numbers: dict[object, int] = {each: n for n, each in enumerate([*module.nodes, *module.computations])}

    def plain(value: Any) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if isinstance(value, Node | Computation):
            return numbers[value]
        return value.tobytes() if hasattr(value, "tobytes") else value

    for node in module.nodes:
        attrs: Mapping[str, Any] = node.attrs
        yield node.op, node.shape, plain(node.operands), {name: plain(value) for name, value in attrs.items()}
    yield [numbers[computation.root] for computation in module.computations]


def _limits(model: Traced, module: Module) -> Iterator[int]:
    """The numbers that a size could be compared with: the graph's integer constants, and fixed sizes."""
    for tensor in (node.attr["value"].tensor for node in graph_nodes(model.function) if node.op == "Const"):
        shape = tf.TensorShape(tensor.tensor_shape)
        if tensor.dtype in (tf.int32, tf.int64) and shape.num_elements() <= _STEP:
            yield from (abs(x) for x in tf.make_ndarray(tensor).ravel().tolist() if abs(x) < _LARGEST_LIMIT)
    for node in module.nodes:
        yield from (size for leaf in leaves(node.shape) for size in leaf.dims if not isinstance(size, Size))
