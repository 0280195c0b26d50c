"""Random numbers. Each random op becomes a draw of one seed, and a pure function of that seed.

So a backward graph that recomputes a dropout mask needs only the seed to get the same mask. The pure
functions are ops of hlow's own. Each also runs in torch, for a graph that hlow leaves to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hlow.hlo import build, dtypes, ops
from hlow.hlo.dtypes import U64, DType
from hlow.hlo.formulas.expression import Term, linear_index, stack
from hlow.hlo.formulas.threefry import hash_counters
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.hlo.sizes import symbols_in
from hlow.readers.aten.arrays import Dims, literal
from hlow.readers.aten.table import OpCall, rule

_FLOAT32_DIGITS = 24
_SEEDS = 2**62


def new_seed() -> Tensor:
    """torch knows that `randint` is random, so it neither merges two draws nor folds one."""
    return torch.ops.aten.randint(_SEEDS, [], device="cpu")


def is_seed(*arguments: Any) -> bool:
    """Whether these are the arguments that `new_seed` gives to `randint`."""
    return len(arguments) == 2 and not arguments[1] and statically_known_true(arguments[0] == _SEEDS)


@rule("randint", unless=lambda high, size, *_: not is_seed(high, size))
def _seed(call: OpCall, *_: Any) -> Term:
    return call.fresh_seed() & _SEEDS - 1


def generator_of(seed: Tensor) -> torch.Generator:
    return torch.Generator().manual_seed(int(seed))


def hashed_places(seed: Term, dims: Dims) -> Term:
    return hash_counters(seed.to(U64), linear_index(dims, range(len(dims)), U64))


def _bits(seed: Term, dims: Dims, dtype: DType) -> Term:
    if symbols_in(dims):  # HLO's generator shares a hash between two elements, in a way that sizes decide.
        return hashed_places(seed, dims).to(dtype)
    state = stack([seed.to(U64), literal(0, U64)], 0).node
    shape = TupleShape((state.shape, ArrayShape(dtype, dims)))
    state_and_bits = build.make(ops.RNG_BIT_GENERATOR, state, shape=shape, algorithm="three_fry")
    return Term(build.element(state_and_bits, 1))


torch.library.define("hlow::bits", "(Tensor seed, SymInt[] size) -> Tensor")
torch.library.register_fake("hlow::bits", lambda seed, size: seed.new_empty(size))
rule("hlow::bits")(lambda call, seed, size: hashed_places(seed, call.dims))


@torch.library.impl("hlow::bits", "cpu")
def _bits_in_torch(seed: Tensor, size: Sequence[int]) -> Tensor:
    return seed.new_empty(size).random_(-(2**63), None, generator=generator_of(seed))


# Multiples of 2^-digits in [0, 1).
torch.library.define("hlow::uniform", "(Tensor seed, SymInt[] size, int digits) -> Tensor")


@torch.library.register_fake("hlow::uniform")
def _example(seed: Tensor, size: Sequence[int], digits: int) -> Tensor:
    return seed.new_empty(size, dtype=torch.float64 if digits > _FLOAT32_DIGITS else torch.float32)


@torch.library.impl("hlow::uniform", "cpu")
def _fractions_in_torch(seed: Tensor, size: Sequence[int], digits: int) -> Tensor:
    whole = torch.randint(2**digits, list(size), generator=generator_of(seed))
    return _example(seed, size, digits).copy_(whole) * 2.0**-digits


@rule("hlow::uniform")
def _fractions(call: OpCall, seed: Term, size: Dims, digits: int) -> Term:
    width = call.dtype.bits
    whole = _bits(seed, call.dims, dtypes.unsigned(width)) >> width - digits
    return whole.to(dtypes.signed(width)).to(call.dtype) * 2.0**-digits
