"""Handlers of the few ops that still know of a quantisation after `legalise`."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Node
from hlow.readers.stablehlo.quantised.contractions import in_integers
from hlow.readers.stablehlo.quantised.conversions import dequantise, quantise, spread_table
from hlow.readers.stablehlo.quantised.types import as_expressed
from hlow.readers.stablehlo.translate import HANDLERS, OpSite, handles

# No text can spell these names.
QUANTISE, DEQUANTISE, TOGGLE_ZERO, CONTRACT = (f"quantised {verb}" for verb in ("in", "out", "xor", "sum"))


@handles("uniform_quantize", "uniform_dequantize")
def _without_quantised_types(site: OpSite) -> Node:
    raise ShapeError("it must have a quantised type")


@handles(QUANTISE)
def _quantise(site: OpSite) -> Node:
    (x,), target = site.arrays(1), site.attrs["type"]
    expressed = target.quantisation.expressed
    require(x.dtype is expressed, f"its result expresses {expressed}, but is made from {x.dtype}")
    if site.context.sizing:
        (x,) = site.context.as_declared([x], [as_expressed(target)], "it takes {declared}, not {given}")
    require(site.context.sizing or x.dims == target.dims, f"it gives {x.shape}, but its type says {target}")
    return quantise(x, target.quantisation)


@handles(DEQUANTISE)
def _dequantise(site: OpSite) -> Node:
    return dequantise(site.arrays(1)[0], site.attrs["type"].quantisation)


@handles(TOGGLE_ZERO)
def _toggle_zero(site: OpSite) -> Node:
    """Swaps the zero point with the code 0, and back."""
    codes = Term(site.arrays(1)[0])
    return (codes ^ spread_table(site.attrs["type"].quantisation.zero_points, codes)).node


@handles(CONTRACT)
def _contract(site: OpSite) -> Node:
    """The op's own handler reads and checks it as one of floats, which stands unless integers can serve."""
    codes, (*operand_types, result_type) = site.arrays()[:2], site.attrs["types"]
    types = [each.quantisation for each in (*operand_types, result_type)]
    values = list(map(dequantise, codes, types))
    site.name, site.attrs = site.attrs["name"], site.attrs["attrs"]
    site.operands, site.types = values + site.operands[2:], [as_expressed(result_type)]
    model = build.one_or_tuple(made) if isinstance(made := HANDLERS[site.name](site), list) else made
    (model,) = site.context.as_declared([model], site.types, "it gives {given}, but its type says {declared}")
    is_direct = model.op in (ops.DOT, ops.CONVOLUTION) and list(model.operands) == values
    return (in_integers(model, codes, types) if is_direct else None) or quantise(model, types[-1])
