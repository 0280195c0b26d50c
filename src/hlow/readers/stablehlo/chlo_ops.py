"""Handlers of CHLO, and of the other ops that `hlo.special` spells out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from hlow.hlo import build, ops
from hlow.hlo.attributes import precision_of
from hlow.hlo.formulas import special, special_arrays
from hlow.hlo.ir import Computation, Node
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.sizes import Size
from hlow.readers.stablehlo import array_ops
from hlow.readers.stablehlo.closures import Closure, parameters_of
from hlow.readers.stablehlo.shape_ops import broadcast_size, spread
from hlow.readers.stablehlo.translate import HANDLERS, Handler, OpSite, handles


def _formula(builder: Callable[..., Node], arity: int = 1) -> Handler:
    def handler(site: OpSite) -> Node:
        first, *others = site.arrays(arity)
        if sizing := site.context.sizing:
            others = [sizing.with_shape(x, first.shape) for x in others]
        return builder(first, *others)

    return handler


HANDLERS.update(
    {
        "exp2": _formula(special.exp2),
        "log2": _formula(special.log2),
        "chlo.atan": _formula(special.atan),
        "chlo.bessel_i1e": _formula(special.bessel_i1e),
        "chlo.conj": _formula(special.conjugate),
        "chlo.digamma": _formula(special.digamma),
        "chlo.erf_inv": _formula(special.erf_inv),
        "chlo.erfc": _formula(special.erfc),
        "chlo.is_inf": _formula(special.is_infinite),
        "chlo.is_neg_inf": _formula(partial(special.is_infinite, sign=-1)),
        "chlo.is_pos_inf": _formula(partial(special.is_infinite, sign=1)),
        "chlo.lgamma": _formula(special.lgamma),
        "chlo.next_after": _formula(special.next_after, 2),
        "chlo.polygamma": _formula(special.polygamma, 2),
        "chlo.zeta": _formula(special.zeta, 2),
    }
)
for _name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh", "tan", "erf", "mulhi", "topk"):
    HANDLERS[f"chlo.{_name}"] = HANDLERS[_name]
HANDLERS["chlo.top_k"] = HANDLERS["topk"]


def _broadcasting(handler: Handler, site: OpSite) -> Node | list[Node]:
    """Operands line up at their last dimension, unless `broadcast_dimensions` places the shorter one."""
    dims = site.result.dims
    placed = site.attrs.integers("broadcast_dimensions", default=())

    def axes(x: Node) -> Sequence[int]:
        return placed if len(placed) == x.rank < len(dims) else range(len(dims) - x.rank, len(dims))

    if site.context.sizing:
        placed_sizes = [dict(zip(axes(x), x.dims)) for x in site.arrays()]
        dims = tuple(
            reduce(broadcast_size, [each.get(axis, 1) for each in placed_sizes])
            if isinstance(size, Size)
            else size
            for axis, size in enumerate(dims)
        )
    site.operands = [spread(site, x, dims, axes(x)) for x in site.arrays()]
    return handler(site)


for _name in (
    *("add", "and", "atan2", "compare", "complex", "divide", "maximum", "minimum", "multiply", "next_after"),
    *("or", "polygamma", "power", "remainder", "select", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "subtract", "xor", "zeta"),
):
    _handler = HANDLERS.get(f"chlo.{_name}") or HANDLERS[_name]
    HANDLERS[f"chlo.broadcast_{_name}"] = partial(_broadcasting, _handler)


@handles("chlo.square")
def _square(site: OpSite) -> Node:
    return site.node(ops.MULTIPLY, *site.arrays(1) * 2)


@handles("chlo.constant_like")
def _constant_like(site: OpSite) -> Node:
    (like,) = site.arrays(1)
    return build.full(like.dims, site.attrs.scalar("value", site.result.dtype), site.result.dtype)


@handles("chlo.ragged_dot", "ragged_dot")
def _ragged_dot(site: OpSite) -> Node:
    lhs, rhs, sizes = site.arrays(3)
    numbers = site.attrs.record("ragged_dot_dimension_numbers")
    dims = array_ops.dot_dims(numbers.record("dot_dimension_numbers") or numbers)
    ragged = numbers.integers("lhs_ragged_dimensions")
    group = numbers.integers("rhs_group_dimensions", default=())
    precision = precision_of(site.attrs.items_of("precision_config", "precision"))
    as_asked = partial(Node.with_attrs, precision=precision)
    return special_arrays.ragged_dot(lhs, rhs, sizes, dims, ragged, group, site.result.dtype, as_asked)


def _step_shape(x: Node, declared: Shape, axis: int) -> Shape:
    is_carry = isinstance(declared, ArrayShape) and declared.rank == x.rank
    return x.shape if is_carry else ArrayShape(x.dtype, x.dims[:axis] + x.dims[axis + 1 :])


@handles("chlo.scan", "scan")
def _scan(site: OpSite) -> list[Node]:
    (region,), operands = site.regions(1), site.arrays()
    closure = Closure(site, [region])
    shapes = [argument.shape for argument in region.arguments]
    if site.context.sizing:
        shapes = [
            _step_shape(x, shape, site.attrs.integer("dimension")) for x, shape in zip(operands, shapes)
        ]
    parameters = parameters_of([*shapes, *(node.shape for node in closure.passed)])
    results, effects = closure.run(region, parameters[: len(shapes)], parameters[len(shapes) :])
    step = Computation("step", parameters, build.tuple_(results), effects)
    inputs = sum(x.shape != shape for x, shape in zip(operands, shapes))  # only they lose a dimension
    return special_arrays.scan(
        step,
        operands[:inputs],
        operands[inputs:],
        site.attrs.integer("dimension"),
        site.attrs.flag("is_reverse"),
        closure.passed,
        site.attrs.integer("scan_dim_size") if "scan_dim_size" in site.attrs else None,
        site.attrs.flag("is_associative"),
    )
