"""Modules, their variants and their weights in the disk cache."""

import gc

import numpy as np
import pytest
from support.random_programs import random_case

import hlow
from hlow.compiler import cache
from hlow.compiler.lowering import Lowering
from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.readers.source import Source

PRODUCT = """HloModule m
ENTRY e {
  w = TYPE[256,512] parameter(0)
  x = f32[ROWS,256] parameter(1)
  wide = f32[256,512] convert(w)
  ROOT y = f32[ROWS,512] dot(x, wide), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
VARYING = """func.func @main(%w: tensor<256x512xf32>, %x: tensor<?x256xf32>) -> tensor<?x512xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
    : (tensor<?x256xf32>, tensor<256x512xf32>) -> tensor<?x512xf32>
  return %y : tensor<?x512xf32>
}"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    calls, build = [], Lowering.compile
    monkeypatch.setattr(Lowering, "compile", lambda *given: calls.append(None) or build(*given))
    return calls


def whole_numbers(*dims, dtype=np.float32):
    return np.random.default_rng(dims).integers(-7, 8, dims).astype(dtype)


def product(weight, type_name="f32"):
    return Source("hlo", PRODUCT.replace("TYPE", type_name).replace("ROWS", "32"), "<test>", (weight,))


@pytest.mark.parametrize("seed", range(6))
def test_a_module_hits_without_being_printed(builds, monkeypatch, seed):
    cases = [random_case(seed), random_case(seed)]
    monkeypatch.setattr(Module, "printer", None)
    for case in cases:
        results = hlow.compile(case.module)(*case.arguments)
        case.check(results if isinstance(results, tuple) else (results,))
    assert len(builds) == 1


def test_constants_that_differ_in_one_bit_do_not_share_an_entry(builds):
    for bits in [0, 1 << 31, 0x7FC00000, 0x7FC00001] * 2:
        module = hlow.parse("ROOT c = f32[2] constant({1, 2})")
        value = np.array([bits, 5], np.uint32).view(np.float32)
        module = Module("m", Computation("e", [], module.entry.root.with_attrs(value=value)))
        assert hlow.compile(module)().tobytes() == value.tobytes()
    assert len(builds) == 4


def test_a_module_with_an_unknown_value_is_compiled_each_time(builds):
    shape = hlow.parse("ROOT c = f32[] constant(1)").entry.root.shape
    root = Node(ops.CONSTANT, shape, (), {"value": np.array(3, np.float32)}, metadata=None)
    module = Module("m", Computation("e", [], root), donors=frozenset())
    assert hlow.compile(module)() == hlow.compile(module)() == 3 and len(builds) == 2


@pytest.mark.parametrize("form", [lambda source: source, hlow.parse], ids=["source", "module"])
@pytest.mark.parametrize("type_name", ["f32", "bf16", "s8", "s4"])
def test_an_entry_borrows_its_sources_weights(builds, tmp_path, monkeypatch, form, type_name):
    weight, x = whole_numbers(256, 512, dtype=dtypes.BY_NAME[type_name].numpy), whole_numbers(32, 256)
    for count in 1, 2:
        for _ in range(2):
            executable = hlow.compile(form(product(weight, type_name)))
            np.testing.assert_array_equal(executable(x), x @ weight.astype(np.float32))
            del executable
            gc.collect()  # The next compile makes its store anew, as another process would.
        assert len(builds) == count
        weight[100, 101] = 1 if weight[100, 101] == 0 else 0
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < weight.size // 2


def test_weights_larger_than_the_whole_cache_hit(builds, monkeypatch):
    weight = whole_numbers(256, 512)
    monkeypatch.setattr(cache, "LIMIT_BYTES", weight.nbytes - 1)
    hlow.compile(product(weight)), hlow.compile(product(weight))
    assert len(builds) == 1


def test_a_hit_can_be_saved_with_its_weights(builds, tmp_path):
    weight, x = whole_numbers(256, 512), whole_numbers(32, 256)
    hlow.compile(product(weight))
    hlow.compile(product(weight)).save(tmp_path / "model.hlow")
    np.testing.assert_array_equal(hlow.load(tmp_path / "model.hlow")(x), x @ weight)
    assert len(builds) == 1 and (tmp_path / "model.hlow").stat().st_size < 1.5 * weight.nbytes


def test_a_weight_of_another_type_than_its_parameter_is_converted(builds):
    weight, x = whole_numbers(256, 512, dtype=np.float64), whole_numbers(32, 256)
    for _ in range(2):
        np.testing.assert_array_equal(hlow.compile(product(weight))(x), x @ weight)
    assert len(builds) == 1


@pytest.mark.parametrize("form", [lambda source: source, hlow.parse], ids=["source", "module"])
def test_variants_hit_and_keep_the_weights_that_they_were_compiled_with(builds, form):
    weight = whole_numbers(256, 512)
    first, counts = weight.copy(), []
    for given in weight, first.copy(), -first:
        expected = given.copy()
        executable = hlow.compile(form(Source("stablehlo", VARYING, "<test>", (given,))))
        given *= -1  # before any variant is built
        for rows in 1, 40:
            x = whole_numbers(rows, 256)
            np.testing.assert_array_equal(executable(x), x @ expected)
        counts.append(len(builds))
    assert counts[0] == counts[1] == counts[2] / 2
