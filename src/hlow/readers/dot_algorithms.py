"""Spells out a dot's algorithm as conversions, so that the reference evaluator and compiled code agree on it.

    dot(x, y), algorithm=dot_bf16_bf16_f32  ->  dot(bf16(x), bf16(y)), operand_precision={highest,highest}

That precision keeps relaxed numerics away from it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import DEFAULT_PRECISION
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.verifier import check_node

_TAKE_ALGORITHMS = ("dot", "convolution", "ragged-dot", "scaled-dot")
_TF32, _ANY_F8 = "tf32", "any f8"
_TF32_EXPONENT_BITS, _TF32_MANTISSA_BITS = 8, 10
_FLOATS = {name for name, dtype in dtypes.BY_NAME.items() if dtype.is_float}
_PRODUCT_COUNTS = (1, 3, 4, 6, 9)  # All pairs of two or three parts, or all but the least.


class Algorithm(NamedTuple):
    """Types go by HLO's names."""

    left: str
    right: str
    total: str
    is_split: bool = False  # Each factor is a sum of parts of its type, which together keep more of its bits.


# In the order of their numbers in XLA's protos, from 1.
_BY_NAME = {
    "dot_any_f8_any_f8_f32": Algorithm(_ANY_F8, _ANY_F8, "f32"),
    "dot_any_f8_any_f8_f32_fast_accum": Algorithm(_ANY_F8, _ANY_F8, "f32"),
    "dot_f16_f16_f16": Algorithm("f16", "f16", "f16"),
    "dot_f16_f16_f32": Algorithm("f16", "f16", "f32"),
    "dot_bf16_bf16_bf16": Algorithm("bf16", "bf16", "bf16"),
    "dot_bf16_bf16_f32": Algorithm("bf16", "bf16", "f32"),
    "dot_bf16_bf16_f32_x3": Algorithm("bf16", "bf16", "f32", is_split=True),
    "dot_bf16_bf16_f32_x6": Algorithm("bf16", "bf16", "f32", is_split=True),
    "dot_tf32_tf32_f32": Algorithm(_TF32, _TF32, "f32"),
    "dot_tf32_tf32_f32_x3": Algorithm(_TF32, _TF32, "f32", is_split=True),
    "dot_f32_f32_f32": Algorithm("f32", "f32", "f32"),
    "dot_f64_f64_f64": Algorithm("f64", "f64", "f64"),
    "dot_bf16_bf16_f32_x9": Algorithm("bf16", "bf16", "f32", is_split=True),
    # These split bf16 factors into 8-bit parts.
    "dot_bf16_bf16_fp8x3": Algorithm("bf16", "bf16", "f32"),
    "dot_bf16_bf16_fp8x4": Algorithm("bf16", "bf16", "f32"),
}


def hlo_attrs(opcode: str, given: str | int | None) -> dict[str, Any]:
    """What to add to an instruction's attributes, for the name in its text or the number in its proto."""
    if opcode not in _TAKE_ALGORITHMS or given in (None, 0, "unset"):
        return {}
    name = dict(enumerate(_BY_NAME, 1)).get(given, "") if isinstance(given, int) else str(given).lower()
    require(name in _BY_NAME, f"unknown algorithm {str(given)[:60]}; hlow knows {', '.join(_BY_NAME)}")
    return {"algorithm": _BY_NAME[name]}


def from_stablehlo(fields: Mapping[str, Any], precision: tuple[str, str]) -> Algorithm:
    def field(key: str) -> Any:
        require(key in fields, f"the algorithm lacks {key}")
        return fields[key]

    def float_type(key: str) -> str:
        name = str(field(key)).lower()
        require(name in _FLOATS or name == _TF32, f"the algorithm's {key} must be a float, not {name[:60]}")
        return name

    def count(key: str) -> int:
        number = field(key)
        require(type(number) is int and number > 0, f"the algorithm's {key} must be a positive integer")
        return int(number)

    require(precision == DEFAULT_PRECISION, "with an algorithm, the precision must be DEFAULT")
    left, right, total = map(float_type, ("lhs_precision_type", "rhs_precision_type", "accumulation_type"))
    parts = count("lhs_component_count") * count("rhs_component_count")
    products = count("num_primitive_operations")
    is_flag = isinstance(field("allow_imprecise_accumulation"), bool)
    require(is_flag, "the algorithm's allow_imprecise_accumulation must be true or false")
    require(products in _PRODUCT_COUNTS, f"hlow knows no algorithm of {products} primitive operations")
    return Algorithm(left, right, total, is_split=parts * products > 1)


def _rounded(x: Node, name: str) -> Node:
    if x.dtype.is_complex:
        parts = (_rounded(build.make(op, x), name) for op in (ops.REAL, ops.IMAG))
        return build.make(ops.COMPLEX, *(build.convert(part, x.dtype.real) for part in parts))
    if name == _ANY_F8:  # XLA takes this type for an operand that does not choose one.
        return x if x.dtype.is_float and x.dtype.bits <= 8 else build.convert(x, dtypes.F8E5M2)
    if name != _TF32:
        return build.convert(x, dtypes.BY_NAME[name])
    if x.dtype.is_narrow_float:
        return x
    wide = x if x.dtype.is_float else build.convert(x, dtypes.F32)
    rounded = build.make(
        ops.REDUCE_PRECISION, wide, exponent_bits=_TF32_EXPONENT_BITS, mantissa_bits=_TF32_MANTISSA_BITS
    )
    return build.convert(rounded, dtypes.F32)


def honouring(contraction: Node, algorithm: Algorithm) -> Node:
    """The contraction, which must be valid, as the algorithm computes it or more exactly."""
    result, factors = contraction.dtype, contraction.operands
    attrs = {**contraction.attrs, "precision": ("highest", "highest")}
    if not result.real.is_float:  # Integers are exact already.
        return Node(contraction.op, contraction.shape, factors, attrs)
    # Whole factors are at least as exact as their parts, and one product is quicker than several.
    if not algorithm.is_split:
        factors = tuple(map(_rounded, factors, (algorithm.left, algorithm.right)))
    total = result  # Every contraction sums in f32 at least.
    if algorithm.total == dtypes.F64.name:
        total = dtypes.C128 if result.is_complex else dtypes.F64
    if total is result:
        return Node(contraction.op, contraction.shape, factors, attrs)
    return build.convert(Node(contraction.op, ArrayShape(total, contraction.dims), factors, attrs), result)


def as_asked(attrs: Mapping[str, Any], dot: Node) -> Node:
    """A dot inside a larger op, with the precision or the algorithm among that op's attributes."""
    if "algorithm" in attrs:
        return honouring(dot, attrs["algorithm"])
    return dot.with_attrs(precision=attrs["precision"])


def spelt_out(node: Node) -> Node:
    """For a contraction of HLO that has the attribute from `hlo_attrs`, and is not checked yet."""
    attrs: dict[str, Any] = dict(node.attrs)
    algorithm = attrs.pop("algorithm")
    plain = Node(node.op, node.shape, node.operands, attrs)
    check_node(plain)
    return honouring(plain, algorithm)
