"""Evaluates HLO together with a bound on how far any correct compiler's answer can be from it.

A compiler may reorder sums, contract a product into a sum and approximate functions. A program in which that
could flip a comparison, or blur a result past `oracle.default_tolerance`, raises IllConditioned.
"""

from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.shapes import ArrayShape
from hlow.reference import evaluate_node
from hlow.reference.reductions import sole_op
from support.oracle import default_tolerance

_LARGEST, _SMALLEST = 3e4, 1e-30  # clear of f16's overflow and of f32's subnormals
_FUNCTION_ULPS, _SUM_ULPS = 8, 8

_MOVES = {
    *(ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE, ops.REVERSE, ops.SLICE, ops.PAD, ops.CONCATENATE),
    *(ops.DYNAMIC_SLICE, ops.DYNAMIC_UPDATE_SLICE, ops.GATHER, ops.SELECT),
}
_NEVER_AMPLIFY = {ops.MAXIMUM, ops.MINIMUM, ops.CLAMP, ops.NEGATE, ops.ABS, ops.REAL, ops.IMAG, ops.COMPLEX}


class IllConditioned(Exception):
    pass


class Bounded(NamedTuple):
    """An array and each element's error, or None if it is exact. Integers always are. A tuple is a list."""

    value: np.ndarray
    error: np.ndarray | None = None


def run(computation, arguments):
    known = dict(zip(computation.parameters, arguments))
    for node in computation.nodes:
        if node not in known:
            known[node] = step(node, [known[operand] for operand in node.operands])
    return known[computation.root]


def step(node, operands):
    match node.op:
        case ops.TUPLE:
            return operands
        case ops.GET_TUPLE_ELEMENT:
            return operands[0][node.attrs["index"]]
        case ops.WHILE:
            while run(node.attrs["condition"], operands).value:
                operands = [run(node.attrs["body"], operands)]
            return operands[0]
        case ops.CONDITIONAL:
            selector, branches = operands[0].value, node.attrs["branches"]
            taken = int(not selector) if selector.dtype == np.bool_ else int(selector)
            taken = taken if 0 <= taken < len(branches) else len(branches) - 1
            return run(branches[taken], [operands[1 + taken]])
    value = evaluate_node(node, [x.value for x in operands])
    if node.is_tuple or not node.dtype.real.is_float or not operands:
        _require_exact(operands)
        return [Bounded(x) for x in value] if node.is_tuple else Bounded(value)
    size = _size(value)
    if not np.all((size <= _LARGEST) & ((size >= _SMALLEST) | (size == 0))):
        raise IllConditioned
    with np.errstate(all="ignore"):
        error = _error(node, operands, value)
    if error is None or not np.any(error):
        return Bounded(value)
    if not np.max(error) <= default_tolerance(value.dtype) * size.max():
        raise IllConditioned
    return Bounded(value, np.broadcast_to(error, value.shape))


def _require_exact(operands):
    if not _exact(operands):
        raise IllConditioned


def _exact(operands):
    return all(x.error is None for x in operands)


def _wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _size(x):
    return abs(_wide(x))


def _errors(operands):
    return [np.broadcast_to(0.0, x.value.shape) if x.error is None else x.error for x in operands]


def _ulp(dtype, size):
    info = ml_dtypes.finfo(dtype.real.numpy)
    return float(info.eps) * size + float(info.smallest_subnormal)


def _in_f64(node, arrays, **attrs):
    """The node's op on other arrays, whose floats are f64."""
    shape = ArrayShape(dtypes.F64, node.dims)
    other = build.make(node.op, *map(build.constant, arrays), shape=shape, **{**node.attrs, **attrs})
    return evaluate_node(other, arrays)


def _replace_floats(node, operands, arrays):
    """The arrays, but the operands themselves where those are indices or conditions."""
    return [new if n.dtype.real.is_float else x.value for n, x, new in zip(node.operands, operands, arrays)]


def _error(node, operands, value):
    op, errors = node.op, _errors(operands)
    if op in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.DIVIDE):
        return _arithmetic_error(node, operands, value)
    if op is ops.SQRT or ops.APPROXIMATE in op.traits:
        return _function_error(node, operands, value)
    if op in (ops.DOT, ops.CONVOLUTION):
        return _contraction_error(node, operands, value)
    if op is ops.SELECT_AND_SCATTER or (
        "to_apply" in node.attrs and sole_op(node.attrs["to_apply"]) is ops.ADD
    ):
        return _sum_error(node, operands, value)
    if op is ops.ABS and node.operands[0].dtype.is_complex:
        return errors[0] + 4 * _ulp(node.dtype, _size(value))
    if _exact(operands):
        return None
    if op in _MOVES:
        return _in_f64(node, _replace_floats(node, operands, errors))
    if op in _NEVER_AMPLIFY:
        return sum(errors)
    if op is ops.CONVERT:
        return errors[0] + _ulp(node.dtype, _size(value))
    if op in (ops.REDUCE, ops.REDUCE_WINDOW, ops.SCATTER):  # each result is one of the elements combined
        largest = build.combiner(ops.MAXIMUM, dtypes.F64)
        return _in_f64(node, _replace_floats(node, operands, errors), to_apply=largest)
    raise IllConditioned


def _arithmetic_error(node, operands, value):
    (a, b), (a_error, b_error) = [_wide(x.value) for x in operands], _errors(operands)
    if node.op is ops.DIVIDE:
        if np.any(abs(b) <= 4 * b_error):
            raise IllConditioned
        return (a_error + abs(a / b) * b_error) / (abs(b) - b_error) + 4 * _ulp(node.dtype, _size(value))
    if node.op is ops.MULTIPLY:
        true, mass, error = a * b, abs(a * b), abs(a) * b_error + (abs(b) + b_error) * a_error
    else:
        true, mass, error = a + b if node.op is ops.ADD else a - b, abs(a) + abs(b), a_error + b_error
    if _exact(operands) and (node.dtype.is_narrow_float or _fits_f32(true)):
        return None
    return error + 2 * _ulp(node.dtype, mass) if node.dtype.is_complex else error + _ulp(node.dtype, mass)


def _fits_f32(x):
    return np.array_equal(x, x.astype(np.complex64 if x.dtype.kind == "c" else np.float32))


def _function_error(node, operands, value):
    """The functions are smooth, so moving each operand to both ends of its range shows what it can do."""
    own = _ulp(node.dtype, _size(value)) * (1 if node.dtype.is_narrow_float else _FUNCTION_ULPS)
    if _exact(operands):
        return own
    points = [_wide(x.value) for x in operands]
    wide = build.make(node.op, *map(build.constant, points))
    centre = evaluate_node(wide, points)
    for index, error in enumerate(_errors(operands)):
        ends = [[*points[:index], points[index] + shift, *points[index + 1 :]] for shift in (error, -error)]
        own = own + np.maximum(*(abs(evaluate_node(wide, end) - centre) for end in ends))
    return own


def _grain(x):
    """The largest power of two, up to 1, of which every element is a multiple; 0 if there is none near."""
    scaled = _wide(x).reshape(-1).view(np.float64) * 2**16
    if np.any(scaled != np.rint(scaled)):
        return 0
    bits = int(np.bitwise_or.reduce(scaled.astype(np.int64), initial=2**16))
    return (bits & -bits) / 2**16


def _summation_error(node, value, mass, grain, accumulator):
    """Multiples of a grain sum exactly in any order, while they fit the accumulator."""
    if mass.max(initial=0) <= grain / float(ml_dtypes.finfo(accumulator.real.numpy).eps) and _fits_f32(value):
        return 0
    return _SUM_ULPS * _ulp(accumulator, mass) + _ulp(node.dtype, _size(value))


def _accumulator(dtype):
    return dtypes.F32 if dtype.is_narrow_float else dtype


def _contraction_error(node, operands, value):
    a, b = (_size(x.value) for x in operands)
    grain = _grain(operands[0].value) * _grain(operands[1].value) if _exact(operands) else 0
    error = _summation_error(node, value, _in_f64(node, [a, b]), grain, _accumulator(node.dtype))
    if _exact(operands):
        return error
    a_error, b_error = _errors(operands)
    return error + _in_f64(node, [a, b_error]) + _in_f64(node, [a_error, b + b_error])


def _sum_error(node, operands, value):
    add = build.combiner(ops.ADD, dtypes.F64)

    def total(arrays):
        arrays = _replace_floats(node, operands, arrays)
        if node.op is not ops.SELECT_AND_SCATTER:
            return _in_f64(node, arrays, to_apply=add)
        _require_exact(operands[:1])
        choice = node.attrs["select"].root.attrs["direction"]
        select = build.computation("select", [ArrayShape(dtypes.F64)] * 2, partial(build.compare, choice))
        return _in_f64(node, [_wide(operands[0].value), *arrays[1:]], select=select, scatter=add)

    terms = [x.value for n, x in zip(node.operands, operands) if n.dtype.real.is_float]
    grain = min(map(_grain, terms)) if _exact(operands) else 0
    accumulator = _accumulator(node.dtype) if node.op in (ops.REDUCE, ops.REDUCE_WINDOW) else node.dtype
    error = _summation_error(node, value, total([_size(x.value) for x in operands]), grain, accumulator)
    return error if _exact(operands) else error + total(_errors(operands))
