"""Where PTX has given wrong answers. The simulator never sees PTX, so each test also reads it."""

import re

import numpy as np
import pytest
from support.gpu_programs import module
from support.gpu_targets import CUDA

import hlow
from hlow.backends import registry
from hlow.backends.interface import Options
from hlow.compiler import pipeline
from hlow.hlo import dtypes
from hlow.toolchain.tools import for_gpu


def ptx(text):
    stages = {}
    pipeline.build(text, registry.find("cuda:sm_90"), Options(observe=stages.__setitem__))
    return str(stages["asm"]())


def filled(name, type, number, size):
    return f"""{name}1 = {type}[] constant({number})
        {name} = {type}[{size}] broadcast({name}1), dimensions={{}}"""


SHIFTS = {"shift-left": lambda x, n: x << n, "shift-right-logical": lambda x, n: x >> n}
AMOUNTS = [3, 31, 63, 64, 2**32, 2**32 + 3, 2**63 + 1, 2**64 - 1]


@pytest.mark.parametrize("op", SHIFTS)
@pytest.mark.parametrize("bits", [64, 32])
def test_a_shift_heeds_the_top_half_of_its_amount(op, bits):
    """With 32 bits, the test that could be lost is the program's own."""
    own_test = f"""m = u32[8] convert(n) s = u32[8] {op}(x, m) {filled("w", "u64", 32, 8)}
        p = pred[8] compare(n, w), direction=LT {filled("z", "u32", 0, 8)} ROOT y = u32[8] select(p, s, z)"""
    body = f"ROOT y = u64[8] {op}(x, n)" if bits == 64 else own_test
    text, x = module(f"x = u{bits}[8] parameter(0) n = u64[8] parameter(1) {body}"), 2**bits - 5
    found = hlow.compile(text, CUDA)(np.full(8, x, f"uint{bits}"), np.array(AMOUNTS, np.uint64))
    assert np.asarray(found).tolist() == [SHIFTS[op](x, n) % 2**bits if n < bits else 0 for n in AMOUNTS]
    assert re.search(r"setp\.\w+\.u64", ptx(text))


@pytest.mark.parametrize("op", ["shift-left", "multiply"])
@pytest.mark.parametrize("bits", [32, 16])
def test_a_shift_into_the_sign_bit_is_negative_when_widened(op, bits):
    narrow, lowest = f"s{bits}[4]", -(2 ** (bits - 1))
    text = module(
        f"""x = {narrow} parameter(0) y = {narrow} parameter(1) p = pred[4] compare(x, y), direction=LT
        q = {narrow} convert(p) m = {narrow} negate(q)
        {filled("k", f"s{bits}", bits - 1 if op == "shift-left" else lowest, 4)}
        s = {narrow} {op}(m, k) ROOT r = s{2 * bits}[4] convert(s)"""
    )
    x = np.arange(4, dtype=f"int{bits}")
    assert np.asarray(hlow.compile(text, CUDA)(x, x[::-1])).tolist() == [lowest, lowest, 0, 0]
    assert not re.search(rf"mul\.wide\.s{bits}.*{lowest};", ptx(text))


def encodings(type, *dims):
    """Of NaNs with either sign and several payloads, and of zeros, ones and infinities."""
    dtype = dtypes.BY_NAME[type]
    numbers = np.array([0, 1, np.inf, np.nan], dtype.numpy).view(f"u{dtype.itemsize}")
    positive = np.concatenate([numbers, numbers[2:] + 1, numbers[2:] + 2])
    return np.random.default_rng(0).choice([*positive, *positive | 1 << dtype.bits - 1], dims)


@pytest.mark.parametrize(("op", "mask"), [("and", 2**31 - 1), ("xor", 2**31), ("or", 2**31)])
def test_integer_ops_on_the_bits_of_a_nan(op, mask):
    text = module(
        f"""x = f32[256] parameter(0) b = u32[256] bitcast-convert(x) {filled("k", "u32", mask, 256)}
        m = u32[256] {op}(b, k) p = f32[256] multiply(x, x) ROOT t = (u32[256], f32[256]) tuple(m, p)"""
    )
    bits = encodings("f32", 256)
    found, _ = hlow.compile(text, CUDA)(bits.view(np.float32))
    np.testing.assert_array_equal(found, getattr(np, f"bitwise_{op}")(bits, np.uint32(mask)))
    assert not re.search(r"(abs|neg)\.f32", ptx(text))


@pytest.mark.parametrize("op", ["and", "xor", "or"])
@pytest.mark.parametrize(("bits", "size"), [(32, 255), (32, 1 << 20), (64, 256)])
def test_a_mask_between_two_bitcasts(op, bits, size):
    floats, integers, mask = f"f{bits}[{size}]", f"u{bits}[{size}]", 2 ** (bits - 1) - (op == "and")
    text = module(
        f"""x = {floats} parameter(0) b = {integers} bitcast-convert(x) {filled("k", f"u{bits}", mask, size)}
        m = {integers} {op}(b, k) f = {floats} bitcast-convert(m) p = {floats} multiply(x, f)
        ROOT t = ({floats}, {floats}) tuple(f, p)"""
    )
    assert not re.search(r"(abs|neg)\.f", ptx(text))
    if size <= 256:
        given = encodings(f"f{bits}", size)
        found, _ = hlow.compile(text, CUDA)(given.view(f"float{bits}"))
        expected = getattr(np, f"bitwise_{op}")(given, given.dtype.type(mask))
        np.testing.assert_array_equal(np.asarray(found).view(given.dtype), expected)


def test_a_mask_of_a_vector_in_a_users_bitcode():
    text = """target triple = "nvptx64-nvidia-cuda"
    define ptx_kernel void @f(ptr %p, <2 x float> %x) noimplicitfloat {
      %bits = bitcast <2 x float> %x to <2 x i32>
      %1 = and <2 x i32> %bits, splat (i32 2147483647)
      %size = bitcast <2 x i32> %1 to <2 x float>
      %product = fmul <2 x float> %size, %x
      store <2 x float> %product, ptr %p
      ret void
    }"""
    code = for_gpu(registry.find("cuda:sm_90").machine, text, "assembly").decode()
    assert "and.b32" in code and "abs.f32" not in code


LESS = "compare(a, b), direction=LT, type=TOTALORDER"
PAIR = "a = f16[] parameter(0) b = f16[] parameter(1)"


def rank(bits):
    """In the total order of f16."""
    return np.where(bits >> 15, 0xFFFF - bits, 0x8000 + bits)


def sorted_rows(bits):
    return np.take_along_axis(bits, rank(bits).argsort(1), 1)


# For x = f16[64,64]: the rest of the entry, what it calls, and the result's bits from those of x.
ORDERINGS = {
    "compare": (
        f"""a = f16[64,64] reverse(x), dimensions={{0}} b = f16[64,64] reverse(x), dimensions={{1}}
        ROOT y = pred[64,64] {LESS}""",
        "",
        lambda x: rank(x[::-1]) < rank(x[:, ::-1]),
    ),
    "reduce": (
        "z = f16[] constant(inf) ROOT y = f16[64] reduce(x, z), dimensions={1}, to_apply=least",
        f"least {{ {PAIR} p = pred[] {LESS} ROOT c = f16[] select(p, a, b) }}",
        lambda x: sorted_rows(x)[:, 0],
    ),
    "sort": (
        "ROOT y = f16[64,64] sort(x), dimensions={1}, to_apply=less",
        f"less {{ {PAIR} ROOT p = pred[] {LESS} }}",
        sorted_rows,
    ),
}


@pytest.mark.parametrize("name", ORDERINGS)
def test_the_total_order_of_f16_nans(name):
    body, callee, expected = ORDERINGS[name]
    text, bits = module(f"x = f16[64,64] parameter(0) {body}", callee), encodings("f16", 64, 64)
    for target in (CUDA, "cpu"):
        found = np.asarray(hlow.compile(text, target)(bits.view(np.float16)))
        np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), expected(bits))
    assert not re.search(r"cvt\S*\.f16", ptx(text))


def test_other_kernels_keep_the_chips_own_conversions_and_wide_loads():
    code = ptx(module("x = f16[1048576] parameter(0) ROOT y = f16[1048576] tanh(x)"))
    assert "cvt.f32.f16" in code and re.search(r"ld\.global\S*\.v[24]", code)
