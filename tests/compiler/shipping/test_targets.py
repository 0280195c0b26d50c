"""aarch64, riscv64, hexagon and wasm32, under their emulators."""

import re
from fractions import Fraction

import numpy as np
import pytest
from support.oracle import assert_identical
from support.random_programs import random_case
from support.shipping_tools import CROSS_TARGETS, need_target

import hlow
from hlow.backends.interface import Options
from hlow.compiler import pipeline

RANDOM = np.random.default_rng(0)
VECTOR_MULTIPLY = {
    ("aarch64", "f32"): r"fmla\s+v\d+\.4s",
    ("aarch64", "s8"): r"(mla|mul|smull2?|smlal2?)\s+v\d+\.4s",
    ("riscv64", "f32"): r"vfm(acc|add)\.v",
    ("riscv64", "s8"): r"vw?m(ul|acc|add)\.v",
    ("wasm32", "f32"): r"f32x4\.mul",
    ("wasm32", "s8"): r"i32x4\.dot_i16x8_s",
    ("hexagon", "s8"): r"v\d+:\d+\.w \+?= vmpy\(v\d+\.h,v\d+\.h\)",
}


def program(parameters, *lines):
    declared = [f"{name} = {shape} parameter({n})" for n, (name, shape) in enumerate(parameters.items())]
    return "ENTRY e {\n" + "\n".join([*declared, *lines]) + "\n}"


def with_assembly(text, target):
    need_target(target)
    stages, backend = {}, pipeline.backend_for(target)
    options = Options(observe=lambda stage, make: stages.update({stage: make()} if stage == "asm" else {}))
    program = pipeline.loaded(pipeline.build(text, backend, options), backend, options)
    return hlow.Executable(program), stages["asm"]


def small_integers(dims, type):
    return RANDOM.integers(-128, 128, dims).astype({"f32": np.float32, "s8": np.int8}[type])


@pytest.mark.parametrize("target, type", VECTOR_MULTIPLY)
def test_matmuls_use_the_vector_unit(target, type):
    result = "f32" if type == "f32" else "s32"
    root = f"ROOT c = {result}[13,77] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
    executable, assembly = with_assembly(
        program({"a": f"{type}[13,35]", "b": f"{type}[35,77]"}, root), target
    )
    a, b = small_integers((13, 35), type), small_integers((35, 77), type)
    np.testing.assert_array_equal(executable(a, b), a.astype(np.int64) @ b.astype(np.int64))
    assert re.search(VECTOR_MULTIPLY[target, type], assembly)


def test_an_int8_convolution_uses_hvx():
    root = (
        "ROOT c = s32[1,6,6,32] convolution(a, b), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f"
    )
    executable, assembly = with_assembly(program({"a": "s8[1,6,6,8]", "b": "s8[3,3,8,32]"}, root), "hexagon")
    image, kernel = small_integers((1, 6, 6, 8), "s8"), small_integers((3, 3, 8, 32), "s8")
    padded = np.pad(image[0].astype(np.int64), [(1, 1), (1, 1), (0, 0)])
    expected = sum(padded[y : y + 6, x : x + 6] @ kernel[y, x] for y in range(3) for x in range(3))
    np.testing.assert_array_equal(executable(image, kernel)[0], expected)
    assert re.search(VECTOR_MULTIPLY["hexagon", "s8"], assembly)


@pytest.mark.parametrize("type, dtype", [("s8", np.int8), ("u16", np.uint16), ("s32", np.int32)])
def test_plain_integer_maps_use_hvx(type, dtype):
    shape = f"{type}[643]"
    lines = f"p = {shape} multiply(a, b)", f"m = {shape} maximum(p, b)", f"ROOT s = {shape} subtract(m, a)"
    executable, assembly = with_assembly(program({"a": shape, "b": shape}, *lines), "hexagon")
    a, b = RANDOM.integers(-(1 << 31), 1 << 31, (2, 643)).astype(dtype)
    np.testing.assert_array_equal(executable(a, b), np.maximum(a * b, b) - a)
    assert "vmax(v" in assembly


@pytest.mark.filterwarnings("ignore:.*to the CPU")
@pytest.mark.parametrize("seed", [105, 109, 149, 176, 207])
@pytest.mark.parametrize("target", CROSS_TARGETS)
def test_random_programs_agree_with_the_reference(target, seed):
    need_target(target)
    case = random_case(seed)
    case.check(hlow.compile(case.module, target)(*case.arguments))


@pytest.mark.filterwarnings("ignore:.*to the CPU")
@pytest.mark.parametrize(
    "seed, every_type",
    [
        pytest.param(130, False, id="a load in the packet of its store"),
        pytest.param(687, True, id="an address loaded in the packet of its store"),
        pytest.param(29, True, id="a select that needs LLVM's conditional sets"),
        pytest.param(2326, True, id="a negative stride, shifted"),
        pytest.param(4887, True, id="the last two bytes of a panel"),
    ],
)
def test_hexagon_steers_round_faults_of_llvm_and_qemu(seed, every_type):
    need_target("hexagon")
    case = random_case(seed, every_type=every_type)
    case.check(hlow.compile(case.module, "hexagon")(*case.arguments))


def test_hexagon_clears_every_register_of_a_wide_sum():
    """Partial sums are added in four registers, in which the matmul has just left its own."""
    need_target("hexagon")
    dimensions = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={2}"
    text = program(
        {"a": "s8[2,7,5184]", "b": "s8[2,17,5184]"}, f"ROOT d = s32[2,7,17] dot(a, b), {dimensions}"
    )
    a, b = small_integers((2, 7, 5184), "s8"), small_integers((2, 17, 5184), "s8")
    np.testing.assert_array_equal(hlow.compile(text, "hexagon")(a, b), a.astype(np.int64) @ b.swapaxes(1, 2))


def test_bytes_on_the_stack_are_aligned_for_the_floats_that_they_hold():
    """Hexagon drops the low bits of a misaligned offset. This program has a window sum beside s16 locals."""
    need_target("hexagon")
    case = random_case(4250, every_type=True)
    case.check(hlow.compile(case.module, "hexagon")(*case.arguments))


def hard_floats(dtype):
    """Pairs: all of the special values with each other, any bits at all, and numbers of like size."""
    info = np.finfo(dtype)
    special = [
        0,
        0.5,
        1,
        1.5,
        2.5,
        3,
        1 - info.epsneg,
        1 / info.eps,
        info.max,
        info.tiny,
        5 * info.smallest_subnormal,
    ]
    special = np.array([*special, np.inf, np.nan], dtype)
    grid = np.reshape(np.meshgrid(*[np.concatenate([special, -special])] * 2), (2, -1))
    anything = np.frombuffer(RANDOM.bytes(4000 * info.bits // 8), dtype).reshape(2, -1)
    return np.concatenate([grid, anything, RANDOM.normal(0, 9, (2, 1000)).astype(dtype)], axis=1)


@pytest.mark.parametrize("type, dtype", [("f32", np.float32), ("f64", np.float64)])
@pytest.mark.parametrize("target", ["hexagon", "wasm32"])
def test_arithmetic_in_software_is_exact(target, type, dtype):
    need_target(target)
    x, y = hard_floats(dtype)
    shape = f"{type}[{x.size}]"
    with np.errstate(all="ignore"):
        expected = {
            "multiply(x, y)": x * y,
            "divide(x, y)": x / y,
            "remainder(x, y)": np.fmod(x, y),
            "sqrt(x)": np.sqrt(x),
            "floor(x)": np.floor(x),
            "ceil(x)": np.ceil(x),
            "round-nearest-even(x)": np.rint(x),
        }
    lines = [f"r{n} = {shape} {op}" for n, op in enumerate(expected)]
    root = (
        f"ROOT t = ({', '.join([shape] * len(lines))}) tuple({', '.join(f'r{n}' for n in range(len(lines)))})"
    )
    results = hlow.compile(program({"x": shape, "y": shape}, *lines, root), target)(x, y)
    for op, result in zip(expected, results):
        is_number = ~np.isnan(expected[op])
        assert np.isnan(result[~is_number]).all(), op
        assert_identical([result[is_number]], [expected[op][is_number]])


def test_fused_multiply_add_in_software_rounds_once():
    need_target("wasm32")
    x, y, z = RANDOM.normal(size=(3, 900)) * 2.0 ** RANDOM.integers(-40, 40, (3, 900))
    z[:300] = -x[:300] * y[:300]
    x[600:], z[600:] = x[600:] * 2.0**-1040, z[600:] * 2.0**-1040
    text = program(dict.fromkeys("xyz", "f64[900]"), "ROOT r = f64[900] fma(x, y, z)")
    exact = [float(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in zip(x, y, z)]
    np.testing.assert_array_equal(hlow.compile(text, "wasm32")(x, y, z), exact)


@pytest.mark.parametrize(
    "type, dtype", [("s32", np.int32), ("u32", np.uint32), ("s64", np.int64), ("u64", np.uint64)]
)
def test_hexagon_divides_integers(type, dtype):
    need_target("hexagon")
    x, y = np.frombuffer(RANDOM.bytes(1000 * dtype().itemsize), dtype).reshape(2, 500)
    y = y >> RANDOM.integers(0, 8 * y.itemsize - 8, 500).astype(dtype) | 2
    shape = f"{type}[500]"
    quotient = hlow.compile(program({"x": shape, "y": shape}, f"ROOT q = {shape} divide(x, y)"), "hexagon")(
        x, y
    )
    assert quotient.tolist() == [int(Fraction(a, b)) for a, b in zip(x.tolist(), y.tolist())]


def test_hexagon_keeps_nan_in_a_maximum():
    need_target("hexagon")
    text = program({"x": "f32[3]", "y": "f32[3]"}, "ROOT m = f32[3] maximum(x, y)")
    result = hlow.compile(text, "hexagon")(np.float32([np.nan, 1, 2]), np.float32([1, np.nan, 3]))
    np.testing.assert_array_equal(result, [np.nan, np.nan, 3])


@pytest.mark.parametrize("source, dtype", [("f32", np.float32), ("f64", np.float64)])
def test_riscv_truncates_with_instructions_that_old_qemu_runs(source, dtype):
    lines = [f"to_{name} = {name}[16] convert(x)" for name in ("s16", "u32", "s64")]
    lines.append(f"away = {source}[16] round-nearest-afz(x)")
    root = f"ROOT t = (s16[16], u32[16], s64[16], {source}[16]) tuple(to_s16, to_u32, to_s64, away)"
    executable, assembly = with_assembly(program({"x": f"{source}[16]"}, *lines, root), "riscv64")
    x = np.arange(-8, 8, dtype=dtype) * 1.75
    expected = [np.trunc(x), np.trunc(x).clip(0), np.trunc(x), np.trunc(x + np.copysign(0.5, x))]
    np.testing.assert_array_equal(executable(x), expected)
    assert "vfcvt.x" in assembly and not re.search(r"vf[nw]?cvt\.rtz", assembly)


def test_missing_tools_are_named(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    text = program({"x": "f32[3]"}, "ROOT y = f32[3] negate(x)")
    with pytest.raises(
        hlow.HlowError, match=r"install lld \(for ld.lld\) and qemu-user \(for qemu-hexagon\)"
    ):
        hlow.compile(text, "hexagon")
    assert re.search(r"wasm32 .*install lld \(for wasm-ld\) and nodejs", cli("targets")[1])


def test_a_32_bit_target_refuses_what_it_cannot_address():
    need_target("wasm32")
    with pytest.raises(hlow.HlowError, match="held to 2 GiB"):
        hlow.compile(program({"x": "f32[400000000]"}, "ROOT y = f32[400000000] negate(x)"), "wasm32")


@pytest.mark.parametrize("type, dtype", [("u8", np.uint8), ("u16", np.uint16)])
@pytest.mark.parametrize("target", CROSS_TARGETS)
def test_a_product_that_wraps_is_shifted_by_each_lane(target, type, dtype):
    need_target(target)
    lanes = 16 // np.dtype(dtype).itemsize
    lines = (
        f"square = {type}[] multiply(x, x)",
        f"all = {type}[{lanes}] broadcast(square), dimensions={{}}",
        f"ROOT shifted = {type}[{lanes}] shift-right-logical(all, amounts)",
    )
    executable = hlow.compile(program({"x": f"{type}[]", "amounts": f"{type}[{lanes}]"}, *lines), target)
    x, amounts = np.array(np.iinfo(dtype).max - 20, dtype), np.arange(lanes, dtype=dtype) % 8
    np.testing.assert_array_equal(
        executable(x, amounts), dtype(21 * 21 % (np.iinfo(dtype).max + 1)) >> amounts
    )
