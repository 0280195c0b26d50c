"""Sums of products whose factors are narrow, so that a 32-bit lane holds two or four steps of the sum."""

from __future__ import annotations

from hlow.hlo.dtypes import BF16, S16, U8, DType
from hlow.hlo.packing import Packing
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I16, I32, Value

SIGN_BITS = -0x7F7F7F80  # of each byte in a lane

_PAIRED_PRODUCTS = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


def multiply_add(b: Builder, x: Value, y: Value, total: Value, packing: Packing | None) -> Value:
    if packing is None:
        return b.op("muladd", x, y, total) if total.type.is_float else total + x * y
    lanes = total.type.lanes
    x, y = (b.reinterpret(b.splat(factor, lanes), I32.times(lanes)) for factor in (x, y))
    if (native := _natively(b, x, y, total, packing)) is not None:
        return native
    for number in range(packing.parts):
        left, right = (_part(b, factor, dtype, number) for factor, dtype in zip((x, y), packing))
        total = multiply_add(
            b, b.reinterpret(left, total.type), b.reinterpret(right, total.type), total, None
        )
    return total


def _part(b: Builder, x: Value, dtype: DType, number: int) -> Value:
    """The bits of one part, widened to s32 or f32."""
    spare = 32 - dtype.bits
    top = x << spare - number * dtype.bits
    return top & -1 << spare if dtype is BF16 else b.op("lshr" if dtype is U8 else "ashr", top, spare)


def _natively(b: Builder, x: Value, y: Value, total: Value, packing: Packing) -> Value | None:
    lanes, machine = total.type.lanes, b.machine
    if packing.left is S16:
        products = _integer_pairs(b, x, y)
        return None if products is None else total + products
    if packing.needs_bias or not 4 <= lanes <= (16 if machine.has("avx512f") else 8):
        return None
    if packing.left is BF16:
        return b.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", total.type, total, x, y)
    unsigned_first = (x, y) if packing.left is U8 else (y, x)
    factors = (b.reinterpret(factor, I8.times(4 * lanes)) for factor in unsigned_first)
    return b.intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, *factors)


def _integer_pairs(b: Builder, x: Value, y: Value) -> Value | None:
    lanes = x.type.lanes
    feature, name = _PAIRED_PRODUCTS.get(lanes, ("", ""))
    if lanes == 4 and b.machine.has("simd128"):
        feature, name = "simd128", "llvm.wasm.dot"
    if b.machine.has(feature):
        return b.intrinsic(name, x.type, *(b.reinterpret(v, I16.times(2 * lanes)) for v in (x, y)))
    if lanes == 32 and b.machine.has("hvx-length128b"):
        both = b.intrinsic("llvm.hexagon.V6.vmpyhv.128B", I32.times(64), x, y)  # even products, then odd
        return b.shuffle(both, both, range(32)) + b.shuffle(both, both, range(32, 64))
    return None
