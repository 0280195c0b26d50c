"""The op table. Names are XLA's; a node holds every attribute that its op lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from hlow.hlo.attributes import DEFAULT_PRECISION
from hlow.hlo.inference import algorithms, collectives, control, windows
from hlow.hlo.inference import arrays as infer
from hlow.hlo.ir import Attrs, Node, Op

# Traits
ELEMENTWISE = "elementwise"  # all operands have the result's dimensions
COMMUTATIVE = "commutative"
APPROXIMATE = "approximate"  # on floats, correct within a bound and not to the last bit
CALLS = "calls"  # some attributes are computations
EFFECT = "effect"
TUPLES = "tuples"  # operands may be tuples
OPAQUE = "opaque"  # read and printed, but never run

BY_NAME: dict[str, Op] = {}

_INTEGER = ("signed", "unsigned")
_BITS = ("pred", *_INTEGER)
_FLOAT = ("float",)
_INEXACT = ("float", "complex")
_NUMBER = (*_INTEGER, *_INEXACT)


def _op(
    name: str,
    arity: int | None,
    rule: Callable[..., Any],
    required: str = "",
    traits: tuple[str, ...] = (),
    kinds: tuple[str, ...] = (),
    **defaults: Unpack[Attrs],
) -> Op:
    BY_NAME[name] = Op(name, arity, rule, tuple(required.split()), defaults, frozenset(traits), kinds)
    return BY_NAME[name]


def _map(name: str, arity: int, kinds: tuple[str, ...] = (), *traits: str) -> Op:
    return _op(name, arity, infer.same, "", (ELEMENTWISE, *traits), kinds)


def _function(name: str, arity: int = 1, kinds: tuple[str, ...] = _INEXACT) -> Op:
    return _map(name, arity, kinds, APPROXIMATE)


# Sources
PARAMETER = _op("parameter", 0, infer.declared, "number")
CONSTANT = _op("constant", 0, infer.constant, "value")  # an ndarray, or None where a dump left it out
IOTA = _op("iota", 0, infer.iota, "dimension")

# Sizes at run time: see `hlo.sizes`. Padding leaves neither op.
SIZE = _op("size", 0, infer.size, "size")  # hlow's own: a `Size`, as an integer scalar
# (x, count): the first `count` elements along a dimension. This sets the symbol that stands for them.
SET_DIMENSION_SIZE = _op("set-dimension-size", 2, infer.set_dimension_size, "dimension", (EFFECT,))
# hlow's own, from padding until fusion. (x, count, fill): x up to `size` along a dimension, then the fill.
# `count` is the size's value. With x alone, nothing needs what comes after the size.
MASK = _op("mask", None, infer.first, "dimension size")
# hlow's own, in a padded module: reshapes between one dimension, whose real elements come first, and several
# from there on, which have these `Size`s and each their own padding.
SPLIT_ROWS = _op("split-rows", 1, infer.split_rows, "dimension sizes")
MERGE_ROWS = _op("merge-rows", 1, infer.merge_rows, "dimension sizes")

# Exact elementwise ops
ADD = _map("add", 2, (), COMMUTATIVE)
SUBTRACT = _map("subtract", 2, _NUMBER)
MULTIPLY = _map("multiply", 2, (), COMMUTATIVE)
DIVIDE = _map("divide", 2, _NUMBER)
REMAINDER = _map("remainder", 2, (*_INTEGER, "float"))
FMA = _map("fma", 3, _FLOAT)
MULHI = _map("mulhi", 2, _INTEGER, COMMUTATIVE)
MAXIMUM = _map("maximum", 2, (), COMMUTATIVE)
MINIMUM = _map("minimum", 2, (), COMMUTATIVE)
CLAMP = _map("clamp", 3)  # (low, x, high); readers broadcast scalar bounds
NEGATE = _map("negate", 1, _NUMBER)
SIGN = _map("sign", 1, _NUMBER)
SQRT = _map("sqrt", 1, _INEXACT)
FLOOR = _map("floor", 1, _FLOAT)
CEIL = _map("ceil", 1, _FLOAT)
ROUND_NEAREST_AFZ = _map("round-nearest-afz", 1, _FLOAT)
ROUND_NEAREST_EVEN = _map("round-nearest-even", 1, _FLOAT)
AND = _map("and", 2, _BITS, COMMUTATIVE)
OR = _map("or", 2, _BITS, COMMUTATIVE)
XOR = _map("xor", 2, _BITS, COMMUTATIVE)
NOT = _map("not", 1, _BITS)
SHIFT_LEFT = _map("shift-left", 2, _INTEGER)
SHIFT_RIGHT_LOGICAL = _map("shift-right-logical", 2, _INTEGER)
SHIFT_RIGHT_ARITHMETIC = _map("shift-right-arithmetic", 2, _INTEGER)
POPCNT = _map("popcnt", 1, _INTEGER)
COUNT_LEADING_ZEROS = _map("count-leading-zeros", 1, _INTEGER)
ABS = _op("abs", 1, infer.real_part, "", (ELEMENTWISE,), _NUMBER)
REAL = _op("real", 1, infer.real_part, "", (ELEMENTWISE,), _INEXACT)
IMAG = _op("imag", 1, infer.real_part, "", (ELEMENTWISE,), _INEXACT)
COMPLEX = _op("complex", 2, infer.complex_pair, "", (ELEMENTWISE,), _FLOAT)
IS_FINITE = _op("is-finite", 1, infer.predicate, "", (ELEMENTWISE,), _FLOAT)
# direction: EQ, NE, LT, LE, GT or GE
COMPARE = _op("compare", 2, infer.compare, "direction", (ELEMENTWISE,), total_order=False)
SELECT = _op("select", 3, infer.select, "", (ELEMENTWISE,))  # readers broadcast a scalar condition
CONVERT = _op("convert", 1, infer.convert, "", (ELEMENTWISE,))
# Between widths it adds or drops a last dimension; expansion leaves only the elementwise form.
BITCAST_CONVERT = _op("bitcast-convert", 1, infer.bitcast_convert)
REDUCE_PRECISION = _op(
    "reduce-precision", 1, infer.reduce_precision, "exponent_bits mantissa_bits", (ELEMENTWISE,), _FLOAT
)

# Approximated elementwise ops
EXPONENTIAL = _function("exponential")
EXPONENTIAL_MINUS_ONE = _function("exponential-minus-one")
LOG = _function("log")
LOG_PLUS_ONE = _function("log-plus-one")
LOGISTIC = _function("logistic")
POWER = _function("power", 2, _NUMBER)
RSQRT = _function("rsqrt")
CBRT = _function("cbrt")
SINE = _function("sine")
COSINE = _function("cosine")
TAN = _function("tan")
TANH = _function("tanh")
ATAN2 = _function("atan2", 2)
ERF = _function("erf", 1, _FLOAT)
ASIN = _function("asin")
ACOS = _function("acos")
SINH = _function("sinh")
COSH = _function("cosh")
ASINH = _function("asinh")
ACOSH = _function("acosh")
ATANH = _function("atanh")

# Data movement
BROADCAST = _op("broadcast", 1, infer.broadcast, "dimensions")  # never stretches a dimension of size 1
RESHAPE = _op("reshape", 1, infer.reshape)
TRANSPOSE = _op("transpose", 1, infer.transpose, "dimensions")
REVERSE = _op("reverse", 1, infer.reverse, "dimensions")
SLICE = _op("slice", 1, infer.slice_, "starts limits strides")
PAD = _op("pad", 2, infer.pad, "padding")  # a Padding for each dimension
CONCATENATE = _op("concatenate", None, infer.concatenate, "dimension")
DYNAMIC_SLICE = _op("dynamic-slice", None, infer.dynamic_slice, "sizes")  # (x, *scalar starts)
DYNAMIC_UPDATE_SLICE = _op("dynamic-update-slice", None, infer.dynamic_update_slice)  # (x, update, *starts)
GATHER = _op("gather", 2, windows.gather, "dims sizes", indices_are_sorted=False)  # dims: IndexingDims
# (*inputs, indices, *updates); dims: IndexingDims
SCATTER = _op(
    "scatter",
    None,
    windows.scatter,
    "dims to_apply",
    (CALLS,),
    indices_are_sorted=False,
    unique_indices=False,
)
COPY = _op("copy", 1, infer.first, "", (TUPLES,))
# hlow's own: a transpose that is stored, and that no rewrite looks through. Fusion leaves none.
PACK = _op("pack", 1, infer.transpose, "dimensions")
BITCAST = _op("bitcast", 1, infer.bitcast)  # the same bytes, seen through the two shapes' layouts

# Reductions and contractions. Operands are (*inputs, *initial values); a window is a tuple of WindowDim.
REDUCE = _op("reduce", None, windows.reduce, "dimensions to_apply", (CALLS,))
REDUCE_WINDOW = _op("reduce-window", None, windows.reduce_window, "window to_apply", (CALLS,))
SELECT_AND_SCATTER = _op(
    "select-and-scatter", 3, windows.select_and_scatter, "window select scatter", (CALLS,)
)
MAP = _op("map", None, control.map_, "to_apply", (CALLS,))
DOT = _op("dot", 2, windows.dot, "dims", precision=DEFAULT_PRECISION)  # dims: DotDims
# dims: ConvDims
CONVOLUTION = _op(
    "convolution",
    2,
    windows.convolution,
    "window dims",
    feature_group_count=1,
    batch_group_count=1,
    precision=DEFAULT_PRECISION,
)

# Whole-array algorithms
SORT = _op("sort", None, algorithms.sort, "dimension to_apply", (CALLS,), is_stable=False)
TOPK = _op("topk", 1, algorithms.topk, "k", largest=True)
FFT = _op("fft", 1, algorithms.fft, "kind lengths")  # kind: FFT, IFFT, RFFT or IRFFT
CHOLESKY = _op("cholesky", 1, algorithms.cholesky, lower=False)
TRIANGULAR_SOLVE = _op(
    "triangular-solve",
    2,
    algorithms.triangular_solve,
    left_side=False,
    lower=False,
    unit_diagonal=False,
    transpose_a="NO_TRANSPOSE",  # or TRANSPOSE or ADJOINT
)
BATCH_NORM_INFERENCE = _op(
    "batch-norm-inference", 5, algorithms.batch_norm_inference, "epsilon feature_index"
)
BATCH_NORM_TRAINING = _op("batch-norm-training", 3, algorithms.batch_norm_training, "epsilon feature_index")
BATCH_NORM_GRAD = _op("batch-norm-grad", 5, algorithms.batch_norm_grad, "epsilon feature_index")
RNG = _op("rng", 2, algorithms.rng, "distribution", (EFFECT,))  # uniform or normal
RNG_GET_AND_UPDATE_STATE = _op("rng-get-and-update-state", 0, algorithms.rng_state, "delta", (EFFECT,))
# algorithm: default, three_fry or philox
RNG_BIT_GENERATOR = _op("rng-bit-generator", 1, algorithms.rng_bit_generator, "algorithm")

# Structure and control
TUPLE = _op("tuple", None, control.tuple_, "", (TUPLES,))
GET_TUPLE_ELEMENT = _op("get-tuple-element", 1, control.get_tuple_element, "index", (TUPLES,))
CALL = _op("call", None, control.call, "to_apply", (CALLS, TUPLES))
FUSION = _op("fusion", None, control.call, "to_apply", (CALLS, TUPLES), kind="kLoop", backend_config="")
WHILE = _op("while", 1, control.while_, "condition body", (CALLS, TUPLES))
# (selector, *one operand for each branch). A pred selector takes branch 0 when true.
CONDITIONAL = _op("conditional", None, control.conditional, "branches", (CALLS, TUPLES))
OPT_BARRIER = _op("opt-barrier", 1, infer.first, "", (TUPLES,))
AFTER_ALL = _op("after-all", None, control.token)
ADD_DEPENDENCY = _op("add-dependency", 2, control.add_dependency, "", (TUPLES,))
CUSTOM_CALL = _op(
    "custom-call",
    None,
    control.custom_call,
    "target",
    (CALLS, TUPLES),
    backend_config="",  # as written; hlo.custom_calls decodes a typed one
    api_version="API_VERSION_ORIGINAL",
    has_side_effect=False,
    operand_layouts=None,  # minor to major for each operand; the results' layouts are on the shape
    output_aliases=(),  # of Alias, whose `parameter` counts operands
    called_computations=(),
)

# Several devices. `hlo.collectives` says which take part, and `passes.spmd` lowers them all.
_GROUPED: Attrs = {"groups": (), "channel_id": 0}
_SPANNING: Attrs = {**_GROUPED, "use_global_device_ids": False}
REPLICA_ID = _op("replica-id", 0, collectives.device_number)
PARTITION_ID = _op("partition-id", 0, collectives.device_number)
ALL_REDUCE = _op("all-reduce", None, collectives.all_reduce, "to_apply", (CALLS,), **_SPANNING)
ALL_GATHER = _op("all-gather", None, collectives.all_gather, "dimension", **_SPANNING)
REDUCE_SCATTER = _op(
    "reduce-scatter", None, collectives.reduce_scatter, "dimension to_apply", (CALLS,), **_SPANNING
)
# It splits and joins each operand along one dimension. With none, it has an operand for each device.
ALL_TO_ALL = _op("all-to-all", None, collectives.all_to_all, dimensions=(), groups=(), channel_id=0)
COLLECTIVE_BROADCAST = _op("collective-broadcast", None, collectives.unchanged, **_GROUPED)
COLLECTIVE_PERMUTE = _op("collective-permute", None, collectives.unchanged, **_GROUPED)
DEVICE_NUMBERS = (REPLICA_ID, PARTITION_ID)
COLLECTIVES = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, COLLECTIVE_BROADCAST, COLLECTIVE_PERMUTE)
OF_SEVERAL_DEVICES = frozenset({*DEVICE_NUMBERS, *COLLECTIVES})


def is_elementwise(node: Node) -> bool:
    """Whether each element comes from the operands' elements at the same index."""
    if node.op is BITCAST_CONVERT:
        return node.rank == node.operands[0].rank
    return ELEMENTWISE in node.op.traits


MAYBE_ELEMENTWISE = (*(op for op in BY_NAME.values() if ELEMENTWISE in op.traits), BITCAST_CONVERT)

# `verifier.check_runnable` refuses these, which are only read and printed.
# `attributes` holds (name, text) pairs.
for _name in ("ragged-all-to-all", "infeed", "outfeed", "send", "send-done", "recv", "recv-done"):
    _op(_name, None, infer.declared, "", (OPAQUE, CALLS, TUPLES), attributes=(), to_apply=None)  # type: ignore[arg-type]
