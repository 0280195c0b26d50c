"""Each op's attributes as XLA names them, for the printer, the text reader and the proto code alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.attributes import (
    ALGORITHMS,
    API_VERSIONS,
    DEFAULT_PRECISION,
    DIRECTIONS,
    DISTRIBUTIONS,
    FFT_KINDS,
    TRANSPOSES,
    DotDims,
    IndexingDims,
)
from hlow.hlo.ir import Node
from hlow.hlo.text import notation
from hlow.hlo.text.notation import (
    ALIASES,
    AXIS,
    BOOL,
    CALLEE,
    CALLEES,
    CONFIG,
    FLOAT,
    INT,
    INTS,
    Notation,
    words,
)

REQUIRED: Any = object()


class Spelling(NamedTuple):
    key: str  # in the text
    attr: str  # on the node: a name, `dims.part`, or several names that share one value
    notation: Notation
    proto: str  # the path to it in HloInstructionProto
    absent: Any = REQUIRED  # its value when it is not written


def _plain(name: str, spelling: Notation, absent: Any = REQUIRED, within: str = "") -> Spelling:
    return Spelling(name, name, spelling, within + name, absent)


def _callee(key: str, attr: str = "") -> Spelling:
    return Spelling(key, attr or key, CALLEE, "called_computation_ids")


def _indexing(message: str, *keys: str) -> list[Spelling]:
    return [
        Spelling(key, f"dims.{part}", INT, f"{message}.{key}")
        if part == "index_vector_dim"
        else Spelling(key, f"dims.{part}", INTS, f"{message}.{key}", () if "batch" in part else REQUIRED)
        for key, part in zip(keys, IndexingDims._fields)
    ]


def _dot(message: str) -> list[Spelling]:
    return [
        Spelling(f"{p}_dims", f"dims.{p}", INTS, f"{message}.{p}_dimensions", ()) for p in DotDims._fields
    ]


_DIMENSIONS = _plain("dimensions", INTS)
_AXIS = Spelling("dimensions", "dimension", AXIS, "dimensions")
_WINDOW = Spelling("window", "window", notation.WINDOW, "window.dimensions", ())
_PRECISION = Spelling(
    "operand_precision",
    "precision",
    notation.PRECISION,
    "precision_config.operand_precision",
    DEFAULT_PRECISION,
)
_TO_APPLY = _callee("to_apply")
_SORTED = _plain("indices_are_sorted", BOOL, False)
_CONFIG = _plain("backend_config", CONFIG, "")
_BATCH_NORM = [_plain("epsilon", FLOAT), _plain("feature_index", INT)]
_COMPARISON = notation.choice({"SIGNED": False, "UNSIGNED": False, "FLOAT": False, "TOTALORDER": True})
_API_VERSION = notation.choice({"API_VERSION_UNSPECIFIED": API_VERSIONS[0]} | {v: v for v in API_VERSIONS})
_CHANNEL = _plain("channel_id", INT, 0)
_GROUPED = [_CHANNEL, Spelling("replica_groups", "groups", notation.GROUPS, "replica_groups", ())]
_SPANNING = [*_GROUPED, _plain("use_global_device_ids", BOOL, False)]
_SOLVE = "triangular_solve_options."

# By opcode. Callees stand in the order of the proto's `called_computation_ids`.
FIELDS: dict[str, list[Spelling]] = {
    "iota": [Spelling("iota_dimension", "dimension", INT, "dimensions")],
    "size": [_plain("size", INT)],
    "set-dimension-size": [_AXIS],
    **{name: [_AXIS, _plain("sizes", INTS)] for name in ("split-rows", "merge-rows")},
    "mask": [_AXIS, _plain("size", INT)],
    "compare": [
        Spelling("direction", "direction", words(*DIRECTIONS), "comparison_direction"),
        Spelling("type", "total_order", _COMPARISON, "comparison_type", False),
    ],
    "reduce-precision": [_plain("exponent_bits", INT), _plain("mantissa_bits", INT)],
    "broadcast": [_DIMENSIONS._replace(absent=())],
    "transpose": [_DIMENSIONS],
    "pack": [_DIMENSIONS],
    "reverse": [_DIMENSIONS],
    "slice": [Spelling("slice", "starts limits strides", notation.SLICE, "slice_dimensions")],
    "pad": [Spelling("padding", "padding", notation.PADDING, "padding_config.dimensions", ())],
    "concatenate": [_AXIS],
    "dynamic-slice": [Spelling("dynamic_slice_sizes", "sizes", INTS, "dynamic_slice_sizes")],
    "gather": [
        *_indexing(
            "gather_dimension_numbers",
            *("offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim"),
            *("operand_batching_dims", "start_indices_batching_dims"),
        ),
        Spelling("slice_sizes", "sizes", INTS, "gather_slice_sizes"),
        _SORTED,
    ],
    "scatter": [
        *_indexing(
            "scatter_dimension_numbers",
            *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
            *("index_vector_dim", "input_batching_dims", "scatter_indices_batching_dims"),
        ),
        _SORTED,
        _plain("unique_indices", BOOL, False),
        _TO_APPLY,
    ],
    "reduce": [_DIMENSIONS, _TO_APPLY],
    "reduce-window": [_WINDOW, _TO_APPLY],
    "select-and-scatter": [_WINDOW, _callee("select"), _callee("scatter")],
    "map": [_TO_APPLY],
    "dot": [*_dot("dot_dimension_numbers"), _PRECISION],
    "convolution": [
        _WINDOW,
        Spelling("dim_labels", "dims", notation.LABELS, "convolution_dimension_numbers"),
        _plain("feature_group_count", INT, 1),
        _plain("batch_group_count", INT, 1),
        _PRECISION,
    ],
    "sort": [_AXIS, _plain("is_stable", BOOL, False), _TO_APPLY],
    "topk": [_plain("k", INT), _plain("largest", BOOL, True)],
    "fft": [
        Spelling("fft_type", "kind", words(*FFT_KINDS), "fft_type"),
        Spelling("fft_length", "lengths", INTS, "fft_length"),
    ],
    "cholesky": [_plain("lower", BOOL, False, "cholesky_options.")],
    "triangular-solve": [
        *(_plain(name, BOOL, False, _SOLVE) for name in ("left_side", "lower", "unit_diagonal")),
        _plain("transpose_a", words(*TRANSPOSES), "NO_TRANSPOSE", _SOLVE),
    ],
    "batch-norm-inference": _BATCH_NORM,
    "batch-norm-training": _BATCH_NORM,
    "batch-norm-grad": _BATCH_NORM,
    "rng": [_plain("distribution", words(*DISTRIBUTIONS, prefix="rng_"))],
    "rng-get-and-update-state": [_plain("delta", INT)],
    "rng-bit-generator": [
        Spelling("algorithm", "algorithm", words(*ALGORITHMS, prefix="rng_"), "rng_algorithm")
    ],
    "get-tuple-element": [Spelling("index", "index", INT, "tuple_index")],
    "call": [_TO_APPLY],
    "fusion": [
        Spelling("kind", "kind", words("kLoop", "kInput", "kOutput", "kCustom"), "fusion_kind"),
        _callee("calls", "to_apply"),
        _CONFIG,
    ],
    "while": [_callee("body"), _callee("condition")],
    "conditional": [Spelling("branch_computations", "branches", CALLEES, "called_computation_ids")],
    "custom-call": [
        Spelling("custom_call_target", "target", notation.STRING, "custom_call_target"),
        Spelling(
            "custom_call_has_side_effect", "has_side_effect", BOOL, "custom_call_has_side_effect", False
        ),
        Spelling("output_to_operand_aliasing", "output_aliases", ALIASES, "output_operand_aliasing", ()),
        Spelling("called_computations", "called_computations", CALLEES, "called_computation_ids", ()),
        Spelling("api_version", "api_version", _API_VERSION, "custom_call_api_version", API_VERSIONS[1]),
        _CONFIG,
    ],
    "all-reduce": [*_SPANNING, _TO_APPLY],
    "all-gather": [*_SPANNING, _AXIS],
    "reduce-scatter": [*_SPANNING, _AXIS, _TO_APPLY],
    "all-to-all": [*_GROUPED, _DIMENSIONS._replace(absent=())],
    "collective-broadcast": _GROUPED,
    "collective-permute": [
        _CHANNEL,
        Spelling("source_target_pairs", "groups", notation.GROUPS, "source_target_pairs"),
    ],
    # The readers turn these into the ops above.
    "get-dimension-size": [_AXIS],
    "async-start": [_callee("calls", "to_apply")],
    "ragged-dot": [
        *_dot("ragged_dot_dimension_numbers.dot_dimension_numbers"),
        Spelling("lhs_ragged_dims", "ragged", INTS, "ragged_dot_dimension_numbers.lhs_ragged_dimensions"),
        Spelling("rhs_group_dims", "group", INTS, "ragged_dot_dimension_numbers.rhs_group_dimensions", ()),
        _PRECISION,
    ],
    "scaled-dot": [*_dot("dot_dimension_numbers"), _PRECISION],
    "scan": [
        _AXIS,
        _plain("num_carries", INT),
        _plain("is_reverse", BOOL, False),
        _plain("is_associative", BOOL, False),
        _TO_APPLY,
    ],
}
FIELDS |= {
    name: [_TO_APPLY._replace(absent=None)] for name, op in ops.BY_NAME.items() if ops.OPAQUE in op.traits
}


def xla_opcode(node: Node) -> str:
    """XLA has no `pack`, and a transpose has the same value."""
    return ops.TRANSPOSE.name if node.op is ops.PACK else node.op.name


def wrapped_opcode(opcode: str) -> str:
    """The op whose attributes an instruction has: `slice-start` begins an asynchronous `slice`."""
    return opcode if opcode == "async-start" else opcode.removesuffix("-start")


def field_values(node: Node) -> Iterator[tuple[Spelling, Any]]:
    attrs: Mapping[str, object] = node.attrs
    for field in FIELDS.get(node.op.name, ()):
        if field.attr in attrs:
            yield field, attrs[field.attr]
        elif "." in field.attr:
            yield field, getattr(attrs["dims"], field.attr.removeprefix("dims."))
        else:
            yield field, tuple(attrs[name] for name in field.attr.split())


def read_attrs(opcode: str, value_of: Callable[[Spelling], Any]) -> dict[str, Any]:
    """The inverse of `field_values`. `value_of` gives a field's `absent` value if it is not there."""
    attrs: dict[str, Any] = {}
    parts: list[Any] = []
    for field in FIELDS.get(opcode, ()):
        value = value_of(field)
        if value is REQUIRED:
            raise HlowError(f"{opcode} needs the attribute {field.key}")
        if "." in field.attr:
            parts.append(value)
        elif " " in field.attr:
            attrs.update(zip(field.attr.split(), value))
        else:
            attrs[field.attr] = value
    if parts:
        attrs["dims"] = DotDims(*parts) if opcode.endswith("dot") else IndexingDims(*parts)
    return attrs
