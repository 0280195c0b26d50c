"""The approximated functions: their errors, their special values, and their independence of lanes."""

import dataclasses
import re

import numpy as np
import pytest
from support import accuracy
from support.elementwise_runner import machines, run

from hlow.hlo import dtypes, ops
from hlow.kernel import elementwise, formats
from hlow.kernel.builder import Builder
from hlow.kernel.ir import POINTER, Unit
from hlow.kernel.render import llvm
from hlow.target import cpu
from hlow.toolchain import native

MACHINES = machines()
BOUNDS = dict.fromkeys((ops.LOGISTIC, ops.TANH, ops.ASIN, ops.ASINH, ops.ACOSH, ops.ATANH), 2.6) | {
    ops.POWER: 1
}

every_function = pytest.mark.parametrize("op", accuracy.TRUTH, ids=lambda op: op.name)
both_precisions = pytest.mark.parametrize("dtype", [dtypes.F32, dtypes.F64], ids=str)


def assert_within(bound, op, got, *operands):
    if got.dtype == np.float64 and not accuracy.LONG_DOUBLE_IS_WIDER:
        pytest.skip("no wider float to compare with")
    errors = accuracy.ulp_errors(op, got, *operands)
    at = np.argmax(errors)
    assert errors[at] <= bound, f"{op.name}{[x[at] if x.ndim else x for x in operands]} gave {got[at]}"


def test_every_approximated_op_is_covered():
    assert set(accuracy.TRUTH) == {op for op in ops.BY_NAME.values() if ops.APPROXIMATE in op.traits}


@every_function
@both_precisions
def test_error_bound(op, dtype):
    operands = accuracy.operands_for(op, dtype.numpy, 4000, seed=1)
    for machine in MACHINES.values():
        assert_within(BOUNDS.get(op, 2.1), op, run(op, *operands, machine=machine), *operands)


@every_function
@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.BF16], ids=str)
def test_every_16_bit_input(op, dtype):
    operands = accuracy.operands_for(op, dtype.numpy, 0)
    assert_within(0.501, op, run(op, *operands), *operands)


@every_function
@both_precisions
def test_lanes_are_independent(op, dtype):
    operands = accuracy.operands_for(op, dtype.numpy, 2000)
    order = np.random.default_rng(0).permutation(operands[0].size)
    alone = run(op, *operands, lanes=1)[order]
    together = run(op, *(x[order] for x in operands), lanes=16 if dtype is dtypes.F32 else 2)
    numbers = ~np.isnan(alone)
    assert np.array_equal(np.isnan(together), ~numbers)
    assert alone[numbers].tobytes() == together[numbers].tobytes()


@both_precisions
@pytest.mark.parametrize("exponent", [*accuracy.CONSTANT_EXPONENTS, 0, 7, -0.3, np.inf, np.nan])
def test_constant_exponents(exponent, dtype):
    x, y = accuracy.samples(dtype.numpy, 4000), dtype.numpy.type(exponent)
    assert_within(3.5 if exponent == -1.5 else 2, ops.POWER, run(ops.POWER, x, y), x, y)


@pytest.mark.parametrize("base", [2, 10_000, 1, 0, -3])
def test_constant_bases(base):
    x, y = np.float32(base), accuracy.samples(np.float32, 4000)
    assert_within(1, ops.POWER, run(ops.POWER, x, y), x, y)


@both_precisions
def test_representable_powers_and_roots_are_exact(dtype):
    info = np.finfo(dtype.numpy)
    pairs = [(2, n) for n in range(info.minexp - info.nmant, info.maxexp)]
    pairs += [(x, n) for x in range(-60, 60) for n in range(16) if abs(x**n) <= 2**info.nmant]
    x, y = np.array(pairs, dtype.numpy).T
    assert run(ops.POWER, x, y).tolist() == [float(x**n) for x, n in pairs]
    roots = np.arange(-200, 200, dtype=dtype.numpy)
    assert np.array_equal(run(ops.CBRT, roots * roots * roots), roots)


@both_precisions
@pytest.mark.parametrize(
    ("op", "inputs", "outputs"),
    [
        (ops.EXPONENTIAL, [0, -1e9, -np.inf, 1e9], [1, 0, 0, np.inf]),
        (ops.EXPONENTIAL_MINUS_ONE, [0, -50, -np.inf], [0, -1, -1]),
        (ops.LOG, [1, 0], [0, -np.inf]),
        (ops.LOGISTIC, [0, 50, np.inf, -np.inf], [0.5, 1, 1, 0]),
        (ops.TANH, [0, 25, -25, np.inf], [0, 1, -1, 1]),
        (ops.ERF, [0, 7, -np.inf], [0, 1, -1]),
        (ops.COSINE, [0], [1]),
        (ops.COSH, [0], [1]),
        (ops.ACOS, [1, -1], [0, np.pi]),
        (ops.RSQRT, [1, 4, 64], [1, 0.5, 0.125]),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_landmarks_are_exact(op, inputs, outputs, dtype):
    x, want = np.array([inputs, outputs], dtype.numpy)
    for machine in MACHINES.values():
        assert np.array_equal(run(op, x, machine=machine), want)


@both_precisions
@pytest.mark.parametrize("op", [ops.TANH, ops.ERF, ops.LOGISTIC, ops.SINE], ids=lambda op: op.name)
def test_bounded_functions_never_pass_one(op, dtype):
    x = np.linspace(-40, 40, 400_001, dtype=dtype.numpy)
    for machine in MACHINES.values():
        assert abs(run(op, x, machine=machine)).max() <= 1


def test_angles_nearest_to_a_right_angle():
    """Where reduction cancels most: just below and far above the switch to the long method."""
    single = np.float32([252.89821, 4476.7695, 52516.434, 16367173 * 2.0**72])
    double = np.array([45.553093477052, 1000530444.7757926, 6381956970095103 * 2.0**797])
    for op in (ops.SINE, ops.COSINE, ops.TAN):
        for x in (single, double):
            assert_within(2, op, run(op, x), x)


@pytest.mark.skipif(not cpu.host().triple.startswith("x86"), reason="reads x86 assembly")
@pytest.mark.parametrize(("chip", "vector_bytes"), [("haswell", 32), ("skylake-avx512", 64)])
def test_nothing_calls_a_library(chip, vector_bytes):
    machine = dataclasses.replace(
        cpu.host(), chip=chip, features=cpu.X86_CHIPS[chip], vector_bytes=vector_bytes
    )
    b = Builder(Unit(machine), "all", [POINTER])
    (memory,) = b.parameters
    rounding = ops.REMAINDER, ops.FMA, ops.ROUND_NEAREST_AFZ, ops.ROUND_NEAREST_EVEN, ops.FLOOR
    for dtype, lanes in ((dtypes.F16, vector_bytes // 4), (dtypes.F64, 1)):
        for op in (*accuracy.TRUTH, *rounding):
            stored = [
                b.load(formats.storage_type(dtype).times(lanes), memory, 64 * k) for k in range(op.arity)
            ]
            value = elementwise.apply(b, op, {}, dtype, dtype, [formats.decode(b, x, dtype) for x in stored])
            b.store(formats.encode(b, value, dtype), memory)
    callees = re.findall(r"\bcallq?\s+(\S+)", native.to_assembly(llvm.render([b.function], machine), machine))
    assert callees and all("reduce_huge_angles" in name for name in callees)
