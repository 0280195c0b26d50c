import ml_dtypes
import numpy as np
import pytest
from support.oracle import assert_identical
from support.stablehlo_text import one_op, read, reprint, run, spell_out

from hlow import HlowError


def constant(literal):
    return one_op(f"s.constant {literal}")


@pytest.mark.parametrize(
    "literal, want",
    [
        ("dense<-0.0> : <f32>", np.float32(-0.0)),
        ("dense<0xFF800000> : <2x2xf32>", np.full((2, 2), -np.inf, np.float32)),
        ("dense<[1.5, 0x7FC0, -2.0e+00]> : <3xbf16>", np.array([1.5, np.nan, -2], ml_dtypes.bfloat16)),
        ("dense<4.940660e-324> : <1x1xf64>", np.array([[5e-324]])),
        ("dense<[[true], [false]]> : <2x1xi1>", np.array([[True], [False]])),
        ("dense<[-8, 7, 15]> : <3xi4>", np.array([-8, 7, -1], ml_dtypes.int4)),
        ("dense<[18446744073709551615, 0x10]> : <2xui64>", np.array([2**64 - 1, 16], np.uint64)),
        ("dense<(1.0,-2.0)> : <2xcomplex<f32>>", np.full(2, 1 - 2j, np.complex64)),
        ("dense<[(1.0, 2.0), (3.0, 4.0)]> : <2xcomplex<f64>>", np.array([1 + 2j, 3 + 4j])),
        ("dense<[6.0, -0.5]> : <2xf4E2M1FN>", np.array([6, -0.5], ml_dtypes.float4_e2m1fn)),
        ("dense<0x7E> : <f8E4M3FN>", np.array(448, ml_dtypes.float8_e4m3fn)),
        ("dense<> : <0x3xf32>", np.zeros((0, 3), np.float32)),
        ("dense<[[], []]> : <2x0xi8>", np.zeros((2, 0), np.int8)),
        ('dense<"0x0000803F"> : <3xf32>', np.ones(3, np.float32)),
        ('dense<"0x0501"> : <9xi1>', np.array([1, 0, 1, 0, 0, 0, 0, 0, 1], bool)),
        ('dense<"0xFF"> : <20xi1>', np.ones(20, bool)),
    ],
)
def test_values(literal, want):
    assert_identical(run(constant(literal)), want)


@pytest.mark.parametrize(
    "name, dtype",
    [("i1", bool), ("i4", ml_dtypes.int4), ("ui2", ml_dtypes.uint2), ("i64", np.int64), ("f16", np.float16)],
)
def test_the_hexadecimal_that_mlir_prints(name, dtype):
    want = np.random.default_rng(0).integers(-2, 2, 131).astype(dtype)
    text = reprint(spell_out(constant(f"dense<{str(want.tolist()).lower()}> : <131x{name}>")))
    assert '"0x' in text
    assert_identical(run(text), want)


def test_resources_come_from_the_end_of_the_file():
    blobs = '{-# dialect_resources: { builtin: { torch.w_1: "0x040000000000803F00000040" } } #-}'
    assert_identical(run(constant("dense_resource<torch.w_1> : <2xf32>") + blobs), np.float32([1, 2]))


def test_an_elided_constant_has_no_value():
    assert read(constant("dense_resource<__elided__> : <200xf32>")).entry.root.attrs["value"] is None


def test_a_splat_takes_no_memory():
    root = read(constant("dense<1.0> : <1000000x1000000xf32>")).entry.root
    assert root.operands[0].attrs["value"].size == 1


@pytest.mark.parametrize(
    "literal, cause",
    [
        ("dense<[1, 2]> : <3xi32>", "has 2 elements"),
        ("dense<[[1, 2, 3], [4, 5, 6]]> : <3x2xi32>", "brackets"),
        ("dense<256> : <i8>", "out of range"),
        ("dense<-1> : <ui8>", "out of range"),
        ("dense<1.5> : <i32>", "not a valid s32"),
        ('dense<"0x0000"> : <2xf32>', "2 bytes"),
        ('dense<"0xZZ"> : <i8>', "hexadecimal"),
    ],
)
def test_misfits_are_refused(literal, cause):
    with pytest.raises(HlowError, match=f"test.mlir:2:3: .*{cause}"):
        read(constant(literal))
