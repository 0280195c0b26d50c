"""`rng` becomes a hash of each element's position, under a key that comes from the hidden state.

That state is a 128-bit counter. It is read once, and then carried through the program as a value.
"""

from __future__ import annotations

import math
from dataclasses import replace

import ml_dtypes

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import U64, DType
from hlow.hlo.formulas.expression import Term, apply, linear_index, stack, where, widened
from hlow.hlo.formulas.threefry import hash_counters
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import Code
from hlow.passes.carry import carry_state
from hlow.passes.expand.random_bits import advance

_STATES_FOR_EACH_CALL = 1 << 62  # more than any call uses


def _fraction(bits: Term, digits: int, dtype: DType) -> Term:
    """Uniform in [0, 1), with this many binary digits."""
    return (bits >> 64 - digits).to(dtypes.S32 if digits < 32 else dtypes.S64).to(dtype) * 2.0**-digits


def _draw(node: Node, key: Term) -> Node:
    dtype, dims = node.dtype, node.dims
    a, b = (Term(operand).filling(dims) for operand in node.operands)
    positions = linear_index(dims, range(node.rank), U64)
    bits = hash_counters(key, positions)
    uniform = node.attrs["distribution"] == "uniform"
    if not dtype.is_float:  # Only a uniform draw can have such a type.
        # The width wraps in the type: TensorFlow's shuffle asks for all of s32 as [0, -1).
        width = (b.to(U64) - a.to(U64)) & (2**dtype.bits - 1)
        return (a.to(U64) + bits % apply(ops.MAXIMUM, width, 1)).to(dtype).node
    wide = widened(dtype)
    digits = ml_dtypes.finfo((dtype if uniform else wide).numpy).nmant + 1
    fraction = _fraction(bits, digits, wide)
    if uniform:
        value = (a.to(wide) * (1 - fraction) + b.to(wide) * fraction).to(dtype)
        return where((value >= a) & (value < b), value, a).node  # rounding may reach the open end
    # The Box-Muller transform.
    turns = _fraction(hash_counters(key, ~positions), digits, wide)
    radius = apply(ops.SQRT, -2 * apply(ops.LOG, 1 - fraction))
    return (a.to(wide) + b.to(wide) * radius * apply(ops.COSINE, turns * math.tau)).to(dtype).node


DRAWING = (ops.RNG, ops.RNG_GET_AND_UPDATE_STATE)


def draws(node: Node) -> bool:
    return node.op in DRAWING


def _step(node: Node, state: Node) -> tuple[Node, Node]:
    low, high = map(Term, build.elements(state))
    if node.op is ops.RNG:
        value, delta = _draw(node, hash_counters(high, low)), 1
    else:
        value, delta = stack([low, high], 0).node, node.attrs["delta"]
    value = build.labelled(value, node.name, node.metadata)
    return value, build.tuple_(half.node for half in advance(low, high, low.like(delta)))


def draws_from(module: Module, start: Node) -> Code:
    """The entry's code, with this u64[2] as the hidden state that it starts from."""
    halves = build.tuple_(Term(start).at(0, n).node for n in range(2))
    pair, effects = carry_state(module, draws, _step, halves)
    return Code(build.element(pair, 0), effects)


def expand_rng(module: Module) -> Module:
    """Leaves one `rng-get-and-update-state`, at the start of the entry."""
    start = build.make(ops.RNG_GET_AND_UPDATE_STATE, delta=_STATES_FOR_EACH_CALL)
    root, effects = draws_from(module, start)
    entry = module.entry
    return replace(module, entry=Computation(entry.name, entry.parameters, root, (start, *effects)))
