"""Shape inference for sorting, transforms, linear algebra, batch normalisation and random numbers."""

from __future__ import annotations

from hlow.hlo import dtypes
from hlow.hlo.attributes import ALGORITHMS, DISTRIBUTIONS, FFT_KINDS, TRANSPOSES
from hlow.hlo.inference.arrays import (
    Arrays,
    ShapeError,
    as_array,
    check_axes,
    check_choice,
    check_signature,
    one_or_tuple,
    require,
)
from hlow.hlo.inference.windows import common_dims
from hlow.hlo.ir import Attrs
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.sizes import may_be_ordered


def sort(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    check_axes([attrs["dimension"]], len(common_dims(operands)))
    pairs = [ArrayShape(x.dtype) for x in operands for _ in range(2)]
    check_signature(attrs["to_apply"], pairs, ArrayShape(dtypes.PRED))
    return one_or_tuple(operands)


def topk(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    (x,) = operands
    require(x.rank and may_be_ordered(0, attrs["k"], x.dims[-1]), "k must be within the last dimension")
    is_sortable = not x.dtype.is_complex and may_be_ordered(x.dims[-1], 2**31)
    require(is_sortable, "it needs ordered elements, and indices that fit s32")
    dims = (*x.dims[:-1], attrs["k"])
    return TupleShape((ArrayShape(x.dtype, dims), ArrayShape(dtypes.S32, dims)))


def fft(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    (x,), kind, lengths = operands, attrs["kind"], tuple(attrs["lengths"])
    check_choice(attrs, "kind", FFT_KINDS)
    require(1 <= len(lengths) <= min(3, x.rank), "it needs one to three lengths, and no more than the rank")
    if not (x.dtype in (dtypes.F32, dtypes.F64) if kind == "RFFT" else x.dtype.is_complex):
        raise ShapeError(f"{kind} does not take elements of type {x.dtype}")
    batch, last = x.dims[: -len(lengths)], lengths[-1]
    full, half = batch + lengths, (*batch, *lengths[:-1], last // 2 + 1 if last != 0 else 0)
    if x.dims != (half if kind == "IRFFT" else full) or not may_be_ordered(0, last):
        raise ShapeError(f"{kind} of lengths {list(lengths)} does not fit {x}")
    if kind == "RFFT":
        return ArrayShape(dtypes.complex_of(x.dtype), half)
    return ArrayShape(x.dtype.real, full) if kind == "IRFFT" else x


def cholesky(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    a = operands[0]
    if not (a.dtype.is_float or a.dtype.is_complex) or a.rank < 2 or a.dims[-1] != a.dims[-2]:
        raise ShapeError(f"it needs square matrices of real or complex numbers, not {a}")
    return a


def triangular_solve(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    a, b = operands
    cholesky([a], attrs, None)
    check_choice(attrs, "transpose_a", TRANSPOSES)
    alike = (a.dtype, a.rank, a.dims[:-2]) == (b.dtype, b.rank, b.dims[:-2])
    if not alike or a.dims[-1] != b.dims[-2 if attrs["left_side"] else -1]:
        raise ShapeError(f"{a} and {b} do not make a linear system")
    return b


def _check_features(x: ArrayShape, vectors: Arrays, attrs: Attrs) -> None:
    require(x.dtype.is_float, "the operand must hold floats")
    check_axes([attrs["feature_index"]], x.rank, "feature_index")
    for vector in vectors:
        if vector != ArrayShape(x.dtype, (x.dims[attrs["feature_index"]],)):
            raise ShapeError(f"{vector} must have one element for each feature of {x}, of the same type")


def batch_norm_inference(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    _check_features(operands[0], operands[1:], attrs)
    return operands[0]


def batch_norm_training(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    _check_features(operands[0], operands[1:], attrs)
    return TupleShape((operands[0], operands[1], operands[1]))


def batch_norm_grad(operands: Arrays, attrs: Attrs, given: Shape | None) -> Shape:
    require(operands[4] == operands[0], "the gradient must have the operand's shape")
    return batch_norm_training(operands[:4], attrs, given)


def rng(operands: Arrays, attrs: Attrs, given: Shape) -> Shape:
    dtype = as_array(given).dtype
    check_choice(attrs, "distribution", DISTRIBUTIONS)
    are_scalars = all(x == ArrayShape(dtype) for x in operands)
    require(are_scalars, "the operands must be scalars of the result's type")
    if not (dtype.is_float or (attrs["distribution"] == "uniform" and not dtype.is_complex)):
        raise ShapeError(f"there is no {attrs['distribution']} distribution of {dtype}")
    return given


def rng_state(operands: Arrays, attrs: Attrs, given: Shape) -> Shape:
    require(0 <= attrs["delta"] < 2**63, "delta must be from 0 to 2^63 - 1")
    return ArrayShape(dtypes.U64, (2,))


def rng_bit_generator(operands: Arrays, attrs: Attrs, given: Shape) -> Shape:
    (state,) = operands
    check_choice(attrs, "algorithm", ALGORITHMS)
    is_vector_of_words = state.dtype.is_integer and state.rank == 1 and state.dtype.bits >= 32
    if not is_vector_of_words or state.nbytes not in (16, 24):
        raise ShapeError(f"the state must be a vector of two or three 64-bit words, not {state}")
    if not isinstance(given, TupleShape) or len(given.elements) != 2:
        raise ShapeError("the result must be a tuple of the new state and the bits")
    bits = as_array(given.elements[1])
    require(bits.dtype.is_integer or bits.dtype.is_float, "the bits must be integers or floats")
    return TupleShape((state, bits))
