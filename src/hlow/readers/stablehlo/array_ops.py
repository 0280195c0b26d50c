"""Handlers of the ops that compute on arrays and have no regions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_type_hints

from hlow.hlo import build, ops
from hlow.hlo.attributes import DIRECTIONS, ConvDims, Dims, DotDims, WindowDim, precision_of
from hlow.hlo.inference.arrays import ShapeError, check_axes, require
from hlow.hlo.ir import Attrs, Node, Op
from hlow.hlo.shapes import ArrayShape
from hlow.readers import dot_algorithms
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.dynamic_ops import counted, padded_by_data, result_dims
from hlow.readers.stablehlo.syntax import RNG_STATE
from hlow.readers.stablehlo.translate import HANDLERS, OpSite, checked, handles

# The elementwise ops that have no attributes and differ from HLO's only in their hyphens.
PLAIN = {
    name.replace("-", "_"): op
    for name, op in ops.BY_NAME.items()
    if op in ops.MAYBE_ELEMENTWISE and not op.required
}

# The other ops that differ from HLO's only in spelling. Each has the attributes that its row in the op table
# lists. Where StableHLO names one otherwise, these are its keys in the generic form and in the pretty one.
_KEYS: dict[Op, dict[str, tuple[str, ...]]] = {
    ops.TRANSPOSE: {"dimensions": ("permutation", "dims")},
    ops.REVERSE: {"dimensions": ("dimensions", "dims")},
    ops.CONCATENATE: {"dimension": ("dimension", "dim")},
    ops.SLICE: {"starts": ("start_indices",), "limits": ("limit_indices",)},
    ops.DYNAMIC_SLICE: {"sizes": ("slice_sizes", "sizes")},
    ops.FFT: {"kind": ("fft_type", "type"), "lengths": ("fft_length", "length")},
    **{op: {} for op in (ops.DYNAMIC_UPDATE_SLICE, ops.TOPK, ops.CHOLESKY, ops.TRIANGULAR_SOLVE)},
    **{op: {} for op in (ops.BATCH_NORM_INFERENCE, ops.BATCH_NORM_TRAINING, ops.BATCH_NORM_GRAD)},
}
_TYPES = get_type_hints(Attrs)
_GETTERS: dict[Any, Callable[..., Any]] = {
    int: Attributes.integer,
    float: Attributes.number,
    str: Attributes.string,
    Dims: Attributes.integers,
}


def _as_in_hlo(op: Op, site: OpSite) -> Node:
    """Only a flag may be left out."""
    attrs: dict[str, Any] = {}
    for name in op.attribute_names:
        if _TYPES[name] is bool:
            attrs[name] = site.attrs.flag(name, default=bool(op.defaults.get(name)))
        else:
            keys = _KEYS.get(op, {}).get(name, (name,))
            get = _GETTERS[_TYPES[name]]
            attrs[name] = get(site.attrs, *keys)
    return site.node(op, *site.arrays(op.arity), **attrs)


HANDLERS.update({op.name.replace("-", "_"): partial(_as_in_hlo, op) for op in (*PLAIN.values(), *_KEYS)})
HANDLERS[RNG_STATE] = partial(_as_in_hlo, ops.RNG_GET_AND_UPDATE_STATE)


def _spread(x: Node, like: Node) -> Node:
    return x if x.dims else build.broadcast(x, like.dims, ())


@handles("select")
def _select(site: OpSite) -> Node:
    condition, if_true, if_false = site.arrays(3)
    return site.node(ops.SELECT, _spread(condition, if_true), if_true, if_false)


@handles("clamp")
def _clamp(site: OpSite) -> Node:
    low, x, high = site.arrays(3)
    return site.node(ops.CLAMP, _spread(low, x), x, _spread(high, x))


@handles("compare")
def compare(site: OpSite) -> Node:
    x, y = site.arrays(2)
    direction = site.attrs.choice("comparison_direction", "0", among=DIRECTIONS)
    kinds = ("NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED")
    kind = site.attrs.choice("compare_type", "1", among=kinds, default="NOTYPE")
    total_order = kind == "TOTALORDER" and x.dtype.is_float
    return site.node(ops.COMPARE, x, y, direction=direction, total_order=total_order)


@handles("reduce_precision")
def _reduce_precision(site: OpSite) -> Node:
    if found := re.fullmatch(r"e([0-9]{1,9})m([0-9]{1,9})", site.attrs.string("format", default="")):
        exponent, mantissa = map(int, found.groups())
    else:
        exponent, mantissa = site.attrs.integer("exponent_bits"), site.attrs.integer("mantissa_bits")
    return site.node(ops.REDUCE_PRECISION, *site.arrays(1), exponent_bits=exponent, mantissa_bits=mantissa)


def dot_dims(numbers: Attributes) -> DotDims:
    keys = ("lhs_contracting", "rhs_contracting", "lhs_batching", "rhs_batching")
    return DotDims(*(numbers.integers(f"{key}_dimensions", default=()) for key in keys))


def _precision(site: OpSite) -> tuple[str, str]:
    return precision_of(site.attrs.items_of("precision_config", "precision"))


@handles("dot_general")
def _dot_general(site: OpSite) -> Node:
    if "dot_dimension_numbers" in site.attrs:
        dims = dot_dims(site.attrs.record("dot_dimension_numbers"))
    else:
        pairs = site.attrs.record("contracting_dims"), site.attrs.record("batching_dims")
        dims = DotDims(*(pair.integers(side, default=()) for pair in pairs for side in ("lhs", "rhs")))
    dot = site.node(ops.DOT, *site.arrays(2), dims=dims, precision=_precision(site))
    if "algorithm" not in site.attrs:
        return dot
    algorithm = dot_algorithms.from_stablehlo(site.attrs.record("algorithm"), _precision(site))
    return dot_algorithms.honouring(dot, algorithm)


@handles("dot")
def _dot(site: OpSite) -> Node:
    lhs, rhs = site.arrays(2)
    return site.node(ops.DOT, lhs, rhs, dims=DotDims((lhs.rank - 1,), (0,)), precision=_precision(site))


@handles("einsum", "unary_einsum")
def _einsum(site: OpSite) -> Node:
    operands = site.arrays()
    formula = site.attrs.string("einsum_config", "config").replace(" ", "")
    if len(operands) == 1:
        operands, formula = [build.constant(1, operands[0].dtype), *operands], "," + formula
    found = re.fullmatch(r"([A-Za-z]*),([A-Za-z]*)->([A-Za-z]*)", formula)
    if not found or len(operands) != 2 or any(len(set(term)) != len(term) for term in found.groups()):
        raise ShapeError(f"formula '{formula}' is not supported")
    left, right, out = found.groups()

    def sum_unshared(x: Node, term: str, wanted: str) -> tuple[Node, list[str]]:
        require(len(term) == x.rank, f"'{term}' does not fit {x.shape}")
        axes = [axis for axis, letter in enumerate(term) if letter not in wanted]
        summed = build.reduce(ops.ADD, build.convert(x, site.result.dtype), 0, axes) if axes else x
        return build.convert(summed, site.result.dtype), [letter for letter in term if letter in wanted]

    lhs, a = sum_unshared(operands[0], left, right + out)
    rhs, b = sum_unshared(operands[1], right, left + out)
    contracted, batch = [c for c in a if c not in out], [c for c in a if c in b and c in out]
    dims = DotDims(*(tuple(map(term.index, letters)) for letters in (contracted, batch) for term in (a, b)))
    order = batch + [c for c in a if c not in b] + [c for c in b if c not in a]
    require(sorted(order) == sorted(out), f"'{out}' names a dimension that no operand has")
    return build.transpose(build.dot(lhs, rhs, dims), map(order.index, out))


def window(sizes: Sequence[int], attrs: Attributes) -> tuple[WindowDim, ...]:
    """The window of a convolution, a reduce_window or a select_and_scatter."""

    def column(*keys: str, default: int = 1, width: int = 1) -> tuple[int, ...]:
        values = attrs.integers(*keys, default=()) or (default,) * (len(sizes) * width)
        require(len(values) == len(sizes) * width, f"'{keys[0]}' must fit {len(sizes)} window dimensions")
        return values

    padding = column("padding", "pad", default=0, width=2)
    strides = column("window_strides", "stride")
    base_dilations = column("base_dilations", "lhs_dilation", "lhs_dilate")
    dilations = column("window_dilations", "rhs_dilation", "rhs_dilate")
    reversals = map(bool, column("window_reversal", "reverse", default=0))
    rows = zip(sizes, strides, padding[::2], padding[1::2], base_dilations, dilations, reversals)
    return tuple(map(WindowDim._make, rows))


def _conv_dims(attrs: Attributes) -> ConvDims:
    if isinstance(raw := attrs.get("dimension_numbers"), Attributes):
        return ConvDims(
            raw.integer("input_batch_dimension", default=0),
            raw.integer("input_feature_dimension", default=0),
            raw.integers("input_spatial_dimensions", default=()),
            raw.integer("kernel_input_feature_dimension", default=0),
            raw.integer("kernel_output_feature_dimension", default=0),
            raw.integers("kernel_spatial_dimensions", default=()),
            raw.integer("output_batch_dimension", default=0),
            raw.integer("output_feature_dimension", default=0),
            raw.integers("output_spatial_dimensions", default=()),
        )
    layouts = re.findall(r"\[([^][]*)\]", attrs.string("dimension_numbers", "dim_numbers"))
    require(len(layouts) == 3, "its dimension numbers must give three layouts")

    def roles(layout: str, first: str, second: str) -> tuple[int, int, tuple[int, ...]]:
        labels = [label.strip() for label in layout.split(",")]
        spatial = [str(axis) for axis in range(len(labels) - 2)]
        require(sorted(labels) == sorted([first, second, *spatial]), f"layout [{layout}] is malformed")
        return labels.index(first), labels.index(second), tuple(map(labels.index, spatial))

    return ConvDims(*roles(layouts[0], "b", "f"), *roles(layouts[1], "i", "o"), *roles(layouts[2], "b", "f"))


@handles("convolution", "dynamic_conv")
def _convolution(site: OpSite) -> Node:
    image, kernel, *padding = site.arrays(3 if site.name == "dynamic_conv" else 2)
    window_attrs = site.attrs.record("window") or site.attrs
    if padding and (known := site.known(*padding)) is not None:
        window_attrs, padding = Attributes(window_attrs, padding=list(known)), []
    dims = _conv_dims(site.attrs)
    check_axes(dims.kernel_spatial, kernel.rank)
    sides = window([kernel.dims[axis] for axis in dims.kernel_spatial], window_attrs)
    if padding:
        image = padded_by_data(site, image, padding[0], dims, sides)
        sides = tuple(side._replace(low=0, high=0, base_dilation=1) for side in sides)
    return site.node(
        ops.CONVOLUTION,
        image,
        kernel,
        window=sides,
        dims=dims,
        feature_group_count=site.attrs.integer("feature_group_count", default=1),
        batch_group_count=site.attrs.integer("batch_group_count", default=1),
        precision=_precision(site),
    )


@handles("rng")
def _rng(site: OpSite) -> Node:
    a, b, shape = site.arrays(3)
    distribution = site.attrs.choice("rng_distribution", "distribution", among=("UNIFORM", "NORMAL"))
    dims, counts = result_dims(site, shape)
    return counted(
        checked(ops.RNG, ArrayShape(site.result.dtype, dims), a, b, distribution=distribution.lower()), counts
    )


@handles("rng_bit_generator")
def _rng_bit_generator(site: OpSite) -> Node:
    algorithm = site.attrs.choice("rng_algorithm", "algorithm", among=("DEFAULT", "THREE_FRY", "PHILOX"))
    return site.node(ops.RNG_BIT_GENERATOR, *site.arrays(1), algorithm=algorithm.lower())
