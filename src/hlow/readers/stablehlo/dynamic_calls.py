"""The custom calls with which JAX writes what StableHLO has no dynamic op for."""

from __future__ import annotations

import re

from hlow.hlo import custom_calls, dtypes, ops
from hlow.hlo.inference.arrays import ShapeError, as_array, require
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.readers.stablehlo.array_ops import window
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.dynamic_ops import result_dims
from hlow.readers.stablehlo.functions import function_named
from hlow.readers.stablehlo.translate import HANDLERS, Handler, OpSite

# JAX goes on to list every argument and variable.
_DETAILS = re.compile(r"\.\s+(?:Expected '|Using the following polymorphic)")
_PLACEHOLDER = re.compile(r"\{([0-9]{1,9})\}")


def _sized(site: OpSite, declared: Shape, shape: Node) -> ArrayShape:
    dims, counts = result_dims(site, shape, as_array(declared))
    require(not counts, "data cannot set the sizes of its results")
    return ArrayShape(as_array(declared).dtype, dims)


def take_shape_operands(site: OpSite) -> Attributes:
    """Moves the results' sizes from the operands to the types. Returns the attributes that are then left."""
    places, declared = site.attrs.integers("indices_of_shape_operands"), leaves(site.shape)
    fits = len(set(places)) == len(places) == len(declared) and all(
        0 <= n < len(site.operands) for n in places
    )
    require(
        fits and not any(site.operands[n].is_tuple for n in places),
        "it needs a shape operand for each result",
    )
    shapes: list[Shape] = [_sized(site, shape, site.operands[n]) for shape, n in zip(declared, places)]
    is_one_tuple = len(site.types) == 1 and isinstance(site.types[0], TupleShape)
    site.types = [TupleShape(tuple(shapes))] if is_one_tuple else shapes
    site.operands = [x for n, x in enumerate(site.operands) if n not in places]
    if "operand_layouts" in site.attrs:
        layouts = [x for n, x in enumerate(site.attrs.items_of("operand_layouts")) if n not in places]
        site.attrs = Attributes(site.attrs, operand_layouts=layouts)
    return site.attrs


def _shape_assertion(site: OpSite) -> list[Node]:
    holds, *details = site.arrays()
    require(holds.shape == ArrayShape(dtypes.PRED), "its condition must be a scalar of type i1")
    values = site.context.values

    def detail(placeholder: re.Match[str]) -> str:
        known = values.known(details[int(placeholder[1])]) if int(placeholder[1]) < len(details) else None
        return str(known[0]) if known else "?"

    message = _DETAILS.split(site.attrs.string("error_message", default="a shape assertion fails"))[0]
    complaint, known = _PLACEHOLDER.sub(detail, message), values.known(holds)
    if known is None:
        site.kept.append(custom_calls.check(holds, complaint))
    elif site.context.sizing:
        site.context.sizing.parameters.assume(known[0], complaint)
    elif not known[0]:
        raise ShapeError(complaint)
    return []


def _reduce_window(site: OpSite) -> Node:
    keys = ("window_strides", "base_dilations", "window_dilations", "padding")
    operands, called = site.arrays(), site.attrs.items_of("called_computations")
    require(len(operands) > 1 + len(keys) and len(called) == 1, "it needs inputs, a window and a reducer")
    sizes, *columns = map(site.sizes_in, operands[-1 - len(keys) :])
    dims = window(sizes, Attributes(zip(keys, map(list, columns))))
    reducer = function_named(site, *called)
    return site.node(ops.REDUCE_WINDOW, *operands[: -1 - len(keys)], window=dims, to_apply=reducer)


def _top_k(site: OpSite) -> Node:
    x, k = site.arrays(2)
    require(not k.dims, "k must be a scalar")
    return site.node(ops.TOPK, x, k=site.sizes_in(k)[0])


def _rng_bit_generator(site: OpSite) -> Node | list[Node]:
    state, shape = site.arrays(2)
    require(len(site.types) == 2, "it gives the new state and the bits")
    site.operands, site.types = [state], [site.types[0], _sized(site, site.types[1], shape)]
    return HANDLERS["rng_bit_generator"](site)


DYNAMIC_TARGETS: dict[str, Handler] = {
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_reduce_window": _reduce_window,
    "stablehlo.dynamic_top_k": _top_k,
    "stablehlo.dynamic_rng_bit_generator": _rng_bit_generator,
}
