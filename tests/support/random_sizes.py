"""Makes some sizes of a static program symbols. At their old values it gives the old results.

    lifted = with_symbols(case.module, seed)
    case.check(hlow.compile(lifted.module)(*case.arguments, *lifted.size_arguments))

Where two ops spell one size differently, a `pad` stands between them whose amount comes to zero.
"""

from typing import NamedTuple

import numpy as np

import hlow
from hlow.hlo import build, dtypes, ops, sizes
from hlow.hlo.attributes import Padding, WindowDim
from hlow.hlo.inference.arrays import ShapeError
from hlow.hlo.ir import Computation, Module
from hlow.hlo.shapes import ArrayShape, TupleShape, leaves
from hlow.hlo.sizes import NeedsFixedSize
from hlow.hlo.verifier import verify
from hlow.passes.padding import pad_to_bounds
from hlow.reference import evaluate
from support.guard_pages import run_guarded
from support.random_programs import random_case

_CONTROL = ops.WHILE, ops.CONDITIONAL


class Lifted(NamedTuple):
    module: Module
    size_arguments: list  # empty arrays, from whose shapes the symbols are read
    values: dict  # by name


def with_symbols(module, seed):
    rng = np.random.default_rng([seed, 16])
    dims = [size for node in module.entry.nodes for leaf in leaves(node.shape) for size in leaf.dims if size]
    dims = [size for size in dims if size > 1 or rng.random() < 0.1] or [1]
    chosen = sorted({int(rng.choice(dims)) for _ in range(rng.integers(1, 4))}, reverse=True)
    symbols = {
        value: sizes.symbol(
            f"n{value}", int(rng.integers(0, 2)), value + int(rng.choice([1, 3, value // 2 + 2, value + 7]))
        )
        for value in chosen
    }
    entry = _Lifter(symbols, rng).computation(module.entry)
    carriers = [
        build.parameter(n, ArrayShape(dtypes.PRED, (symbol, 0)))
        for n, symbol in enumerate(symbols.values(), len(entry.parameters))
    ]
    lifted = Module(module.name, Computation(entry.name, [*entry.parameters, *carriers], entry.root))
    return Lifted(
        lifted, [np.empty((value, 0), np.bool_) for value in symbols], {f"n{v}": v for v in symbols}
    )


def _respelt(x, shape):
    if isinstance(shape, TupleShape):
        return x if x.shape == shape else build.tuple_(map(_respelt, build.elements(x), shape.elements))
    nothing = [Padding(high=new - old) for new, old in zip(shape.dims, x.dims)]
    return build.pad(x, build.constant(1, x.dtype), nothing)


class _Lifter:
    def __init__(self, symbols, rng):
        self.symbols, self.rng = symbols, rng
        self.lifts_multiples = rng.random() < 0.7

    def size(self, size):
        for value, symbol in self.symbols.items():
            if size == value or self.lifts_multiples and size and value > 1 and size % value == 0:
                return symbol * (
                    self.symbols.get(size // value)
                    if size // value in self.symbols and size > value
                    else size // value
                )
        return size

    def shape(self, shape):
        if isinstance(shape, TupleShape):
            return TupleShape(tuple(map(self.shape, shape.elements)))
        return ArrayShape(shape.dtype, tuple(map(self.size, shape.dims)))

    def computation(self, old):
        new = {x: build.parameter(x.attrs["number"], self.shape(x.shape)) for x in old.parameters}
        for node in old.nodes[len(new) :]:
            operands = [new[x] for x in node.operands]
            try:
                made = build.make(node.op, *operands, shape=self.declared(node), **self.attrs(node))
            except (ShapeError, NeedsFixedSize):
                made = node.with_operands([_respelt(x, was.shape) for x, was in zip(operands, node.operands)])
            new[node] = _respelt(made, self.shape(node.shape))
        return Computation(old.name, [new[x] for x in old.parameters], new[old.root])

    def declared(self, node):
        return node.shape if node.op is ops.CONSTANT else self.shape(node.shape)

    def counted_from_the_end(self, index, size):
        return (
            self.size(size) - (size - index) if index == size or index and self.rng.random() < 0.5 else index
        )

    def window(self, window, size):
        if size > 1 and window in (WindowDim(size, low=size - 1), WindowDim(size, high=size - 1)):
            more = self.size(size) - size
            return WindowDim(
                size + more, low=window.low and window.low + more, high=window.high and window.high + more
            )
        return (
            window._replace(low=self.size(window.low))
            if window.low > 0 and self.rng.random() < 0.3
            else window
        )

    def attrs(self, node):
        attrs, dims = dict(node.attrs), node.operands[0].shape if node.operands else None
        if node.op in _CONTROL:
            for name in ("condition", "body"):
                attrs |= {name: self.computation(attrs[name])} if name in attrs else {}
            attrs |= (
                {"branches": tuple(map(self.computation, attrs["branches"]))} if "branches" in attrs else {}
            )
        elif node.op is ops.SLICE:
            attrs |= {
                key: tuple(map(self.counted_from_the_end, attrs[key], dims.dims))
                for key in ("starts", "limits")
            }
        elif node.op is ops.PAD:
            attrs["padding"] = tuple(
                p._replace(low=self.size(p.low)) if p.low > 0 else p for p in attrs["padding"]
            )
        elif node.op is ops.REDUCE_WINDOW:
            attrs["window"] = tuple(map(self.window, attrs["window"], dims.dims))
        elif node.op in (ops.GATHER, ops.DYNAMIC_SLICE):
            dropped = (
                node.indexing_dims.collapsed + node.indexing_dims.operand_batch
                if node.op is ops.GATHER
                else ()
            )
            attrs["sizes"] = tuple(x if d in dropped else self.size(x) for d, x in enumerate(attrs["sizes"]))
        elif node.op is ops.TOPK:
            attrs["k"] = self.size(attrs["k"])
        return attrs


def _run_padded(padded, values, arguments):
    """On the reference evaluator, with NaNs as the padding."""
    module, interface = padded
    known = {symbol: values[symbol.name] for symbol in interface.symbols}
    given = []
    for x, parameter in zip(arguments, module.entry.parameters):
        room = np.full(parameter.array.nbytes, 1 if x.dtype == np.bool_ else 0xFF, np.uint8).view(x.dtype)
        room[: x.size] = x.reshape(-1)
        given.append(room.reshape(parameter.dims))
    results = evaluate(module.entry, [*given, np.array(list(known.values()), np.int32)])
    shapes = [[sizes.substitute(size, known) for size in shape.dims] for shape in interface.results]
    return tuple(
        np.asarray(x).reshape(-1)[: int(np.prod(dims))].reshape(dims) for x, dims in zip(results, shapes)
    )


def check_with_sizes(seed, large=False, target=None, machine=None):
    """One random program, on a target or else between guard pages. False if it cannot be padded."""
    case = random_case(seed, large, every_type=seed % 7 < 2)
    module, size_arguments, values = with_symbols(case.module, seed)
    arguments = [*case.arguments, *size_arguments]
    try:
        padded = pad_to_bounds(module)
    except NeedsFixedSize:
        return False
    if target:
        results = hlow.compile(module, target, threads=1 + seed % 4)(*arguments)
        case.check(results if len(case.expected) > 1 else (results,))
    elif machine:
        case.check(run_guarded(module, machine, arguments, seed % 3 > 0, values))
    else:
        verify(padded.module)
        case.check(_run_padded(padded, values, arguments))
    return True
