"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

from hlow.errors import HlowError

Kind = Literal["pred", "signed", "unsigned", "float", "complex", "token"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Types narrower than a byte take a whole byte in memory, as in NumPy."""

    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_narrow_float(self) -> bool:
        return self.kind == "float" and self.bits < 32

    @cached_property
    def bounds(self) -> tuple[Any, Any]:
        """The least and the greatest value of a real type. For floats they are the infinities."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return (-np.inf, np.inf) if self.is_float else (0, (1 << self.bits) - 1)

    @cached_property
    def real(self) -> DType:
        """The type of one part of a complex number; any other type is its own."""
        return BY_NAME[f"f{self.bits // 2}"] if self.is_complex else self


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: Kind, bits: int, scalar: Any) -> DType:
    BY_NAME[name] = DType(name, kind, bits, np.dtype(scalar))
    return BY_NAME[name]


PRED = _define("pred", "pred", 1, np.bool_)
S2 = _define("s2", "signed", 2, ml_dtypes.int2)
S4 = _define("s4", "signed", 4, ml_dtypes.int4)
S8 = _define("s8", "signed", 8, np.int8)
S16 = _define("s16", "signed", 16, np.int16)
S32 = _define("s32", "signed", 32, np.int32)
S64 = _define("s64", "signed", 64, np.int64)
U2 = _define("u2", "unsigned", 2, ml_dtypes.uint2)
U4 = _define("u4", "unsigned", 4, ml_dtypes.uint4)
U8 = _define("u8", "unsigned", 8, np.uint8)
U16 = _define("u16", "unsigned", 16, np.uint16)
U32 = _define("u32", "unsigned", 32, np.uint32)
U64 = _define("u64", "unsigned", 64, np.uint64)
F4E2M1FN = _define("f4e2m1fn", "float", 4, ml_dtypes.float4_e2m1fn)
F6E2M3FN = _define("f6e2m3fn", "float", 6, ml_dtypes.float6_e2m3fn)
F6E3M2FN = _define("f6e3m2fn", "float", 6, ml_dtypes.float6_e3m2fn)
F8E3M4 = _define("f8e3m4", "float", 8, ml_dtypes.float8_e3m4)
F8E4M3 = _define("f8e4m3", "float", 8, ml_dtypes.float8_e4m3)
F8E4M3FN = _define("f8e4m3fn", "float", 8, ml_dtypes.float8_e4m3fn)
F8E4M3FNUZ = _define("f8e4m3fnuz", "float", 8, ml_dtypes.float8_e4m3fnuz)
F8E4M3B11FNUZ = _define("f8e4m3b11fnuz", "float", 8, ml_dtypes.float8_e4m3b11fnuz)
F8E5M2 = _define("f8e5m2", "float", 8, ml_dtypes.float8_e5m2)
F8E5M2FNUZ = _define("f8e5m2fnuz", "float", 8, ml_dtypes.float8_e5m2fnuz)
F8E8M0FNU = _define("f8e8m0fnu", "float", 8, ml_dtypes.float8_e8m0fnu)
BF16 = _define("bf16", "float", 16, ml_dtypes.bfloat16)
F16 = _define("f16", "float", 16, np.float16)
F32 = _define("f32", "float", 32, np.float32)
F64 = _define("f64", "float", 64, np.float64)
C64 = _define("c64", "complex", 64, np.complex64)
C128 = _define("c128", "complex", 128, np.complex128)

_BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values()}

# A token carries order, not data. At run time it is one ignored byte.
TOKEN = _define("token", "token", 8, np.bool_)


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype not in _BY_NUMPY:
        raise HlowError(f"NumPy type {dtype} has no HLO equivalent")
    return _BY_NUMPY[dtype]


def unsigned(bits: int) -> DType:
    return BY_NAME[f"u{bits}"]


def signed(bits: int) -> DType:
    return BY_NAME[f"s{bits}"]


def complex_of(part: DType) -> DType:
    return BY_NAME[f"c{part.bits * 2}"]
