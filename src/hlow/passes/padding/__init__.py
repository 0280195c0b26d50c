"""Turns a module with symbolic sizes into a static one, in which every array is as large as its bound.

The result is right on any back end: wherever padding could reach a real element, it is masked first. That a
CPU's loops then skip the padding is an optimisation, which `passes.fusion.limits` makes from the masks.

A caller's arrays have no gaps. So a parameter or result whose shape varies has its axes merged up to the last
that does, and its real elements come first in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo import build, ops, sizes, symbolic
from hlow.hlo.dtypes import S32, S64
from hlow.hlo.formulas.expression import Term, stack
from hlow.hlo.inference.arrays import ShapeError
from hlow.hlo.ir import Alias, Computation, Module, Node, Op, Varying
from hlow.hlo.rewrite import inlined
from hlow.hlo.shapes import ArrayShape, leaf_paths, leaves
from hlow.hlo.sizes import Symbol
from hlow.hlo.symbolic import Interface
from hlow.hlo.verifier import check_shape
from hlow.passes.expand import batch_norm
from hlow.passes.expand.select_and_scatter import select_and_scatter
from hlow.passes.inline import inline_calls
from hlow.passes.padding import control, indexing, library, movement, reductions, reshapes
from hlow.passes.padding.dense_rows import keep_rows_dense
from hlow.passes.padding.padder import Padder, PaddingRule, at_bounds, varying_axes
from hlow.passes.padding.reshapes import dense_dims

_UNTOUCHED_BY_PADDING = (
    *(ops.IOTA, ops.BROADCAST, ops.TRANSPOSE, ops.MAP, ops.BITCAST_CONVERT, ops.COPY),
    *(ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.ADD_DEPENDENCY, ops.BATCH_NORM_INFERENCE),
)
_RULES: dict[Op, PaddingRule] = {
    **dict.fromkeys(_UNTOUCHED_BY_PADDING, Padder.same),
    ops.OPT_BARRIER: lambda p, node, x: p.same(node, p.all_marked(x, node.shape)),
    ops.SIZE: movement.size,
    ops.SET_DIMENSION_SIZE: movement.set_dimension_size,
    ops.RESHAPE: reshapes.reshape,
    ops.SLICE: movement.slice_,
    ops.PAD: movement.pad,
    ops.REVERSE: movement.reverse,
    ops.CONCATENATE: movement.concatenate,
    ops.RNG: movement.rng,
    ops.DYNAMIC_SLICE: indexing.dynamic_slice,
    ops.DYNAMIC_UPDATE_SLICE: indexing.dynamic_update_slice,
    ops.GATHER: indexing.gather,
    ops.SCATTER: indexing.scatter,
    ops.REDUCE: reductions.reduce,
    ops.DOT: reductions.dot,
    ops.REDUCE_WINDOW: reductions.reduce_window,
    ops.CONVOLUTION: reductions.convolution,
    ops.SELECT_AND_SCATTER: lambda p, node, *_: p.value(select_and_scatter(node)),
    ops.BATCH_NORM_TRAINING: lambda p, node, *_: p.value(batch_norm.training(node)),
    ops.BATCH_NORM_GRAD: lambda p, node, *_: p.value(batch_norm.grad(node)),
    ops.SORT: library.sort,
    ops.TOPK: library.topk,
    ops.FFT: library.fft,
    ops.CHOLESKY: library.on_matrices,
    ops.TRIANGULAR_SOLVE: library.triangular_solve,
    ops.CUSTOM_CALL: library.custom_call,
    ops.WHILE: control.while_,
    ops.CONDITIONAL: control.conditional,
    ops.CALL: control.call,
}


class Padded(NamedTuple):
    module: Module
    interface: Interface


def _dense(shape: ArrayShape) -> ArrayShape:
    return ArrayShape(shape.dtype, dense_dims(shape.dims)) if varying_axes(shape.dims) else shape


def _with_dense_arrays(module: Module) -> Module:
    """Still symbolic. It takes and gives single arrays, in which the real elements come first."""
    entry, arguments, places = module.entry, [], {}
    taken: list[Node] = []
    for old in entry.parameters:
        arrays = []
        for path, shape in zip(leaf_paths(old.shape), leaves(old.shape)):
            places[old.attrs["number"], path] = len(taken)
            taken.append(build.parameter(len(taken), _dense(shape), old.name))
            arrays.append(build.reshape(taken[-1], shape.dims))
        arguments.append(build.nested(iter(arrays), old.shape))
    value, effects = inlined(entry, arguments)
    root = build.tuple_(build.reshape(x, _dense(x.array).dims) for x in build.arrays_of(value))
    results = {path: n for n, path in enumerate(leaf_paths(entry.root.shape))}
    aliases = tuple(
        Alias((results[out],), places[number, path])
        for out, number, path in module.aliases
        if out in results and (number, path) in places
    )
    donors = tuple(place for (number, _), place in places.items() if number in module.donors)
    return replace(
        module, entry=Computation(entry.name, taken, root, effects), aliases=aliases, donors=donors
    )


def _with_data_sizes_bounded(module: Module) -> Module:
    """A size that data set, and that has no bound of its own, is at most that of the array that it cuts."""
    narrowed: dict[Symbol, int] = {}
    # Callers come first, as their sizes reach their callees.
    for computation in reversed(module.computations):
        for node in computation.nodes:
            if node.op is ops.SET_DIMENSION_SIZE:
                axis = node.attrs["dimension"]
                if (symbol := sizes.as_symbol(node.dims[axis])) and symbol.high == sizes.MAX_SIZE:
                    bound = sizes.greatest(sizes.substitute(node.operands[0].dims[axis], narrowed))
                    narrowed.setdefault(symbol, sizes.of(symbol._replace(high=max(bound, symbol.low))))
    return symbolic.substituted(module, narrowed) if narrowed else module


def _rows(arrays: Sequence[Node], symbols: Sequence[Symbol]) -> dict[int, int]:
    """For the arrays whose memory ends with their real rows."""
    sized = {n: sizes.symbols_in(x.dims) for n, x in enumerate(arrays)}
    return {n: arrays[n].dims[0] for n, used in sized.items() if used and set(used) <= set(symbols)}


def pad_to_bounds(module: Module, limits_loops: bool = False) -> Padded:
    """The bounds are the symbols' own. Raises `NeedsFixedSize` for what cannot be padded.

    With `limits_loops`, the masks stay as ops, and a caller's arrays will need no room for padding.
    """
    given = symbolic.argument_symbols(module)
    symbols = tuple(symbol._replace(place=n) for n, symbol in enumerate(given))
    module = symbolic.substituted(inline_calls(module), dict(zip(given, map(sizes.of, symbols))))
    module = _with_data_sizes_bounded(module)
    parameters = tuple(leaf for x in module.entry.parameters for leaf in leaves(x.shape))
    results = tuple(leaves(module.entry.root.shape))
    from_data = tuple(symbol for symbol in symbolic.symbols_of(results) if symbol not in symbols)
    module = keep_rows_dense(_with_dense_arrays(module))

    entry = module.entry
    taken = [build.parameter(n, at_bounds(x.shape), x.name) for n, x in enumerate(entry.parameters)]
    vector = build.parameter(len(taken), ArrayShape(S32, (len(symbols),)), "sizes")
    values = {symbol: Term(vector).at(0, n).to(S64).node for n, symbol in enumerate(symbols)}
    p = Padder(_RULES, values, symbols if limits_loops else ())
    for old, new in zip(entry.parameters, taken):
        p.bind(old, new)
    for node in entry.nodes:
        p.value(node)
    given_back = build.elements(p.all_marked(p.value(entry.root), entry.root.shape))
    if from_data:
        given_back.append(stack((Term(p.size(sizes.of(x), S32)) for x in from_data), 0).node)
    root = build.tuple_(given_back)
    module = replace(module, entry=Computation(entry.name, taken + [vector] * bool(symbols), root, p.effects))
    if limits_loops and symbols:
        rows = (_rows(arrays, symbols) for arrays in (entry.parameters, build.elements(entry.root)))
        module = replace(module, varying=Varying(len(taken), *rows))
    _check_bounds(module, symbols)
    return Padded(module, Interface(symbols, parameters, results, from_data, limits_loops))


def _check_bounds(module: Module, symbols: Sequence[Symbol]) -> None:
    for node in module.nodes:
        try:
            check_shape(node.shape)
        except ShapeError as error:
            bounds = ", ".join(f"{symbol.name} <= {symbol.high}" for symbol in symbols)
            raise HlowError(f"with {bounds}, {error}") from None
