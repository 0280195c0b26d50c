"""Weights of 2 and 4 bits take that much room in memory and in every kind of file, and keep their values."""

import ctypes
import gc
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.shipping_tools import need

import hlow
from hlow.backends import container
from hlow.compiler import pipeline
from hlow.compiler.executable import program_of
from hlow.hlo import dtypes, ops
from hlow.hlo.rewrite import bind_parameters
from hlow.readers.source import Source

TYPES = [dtypes.BY_NAME[name] for name in ("s4", "u4", "s2", "u2", "f4e2m1fn")]
GPU = "cuda:sm_90+sim+check"


def codes(dtype, *dims, seed=0):
    return np.random.default_rng(seed).integers(1 << dtype.bits, size=dims, dtype=np.uint8).view(dtype.numpy)


def true_bytes(array):
    return array.size * dtypes.from_numpy(array.dtype).bits // 8


def constant_bytes(source, target="cpu"):
    """What the compiled program holds, but for its scalars and short tables."""
    module = pipeline.optimise(pipeline.runnable(source), pipeline.backend_for(target), pipeline.Options())
    values = [node.value for node in module.nodes if node.op is ops.CONSTANT and node.array.size > 64]
    return sum({value.ctypes.data: value.nbytes for value in values}.values())


class Tied:
    """Rows of a table, times the table. Its numbers are small multiples of a half, so every sum is exact."""

    def __init__(self, dtype, words, width, seed=0):
        self.table = codes(dtype, words, width, seed=seed)

    def source(self, tokens):
        (words, width), type = self.table.shape, dtypes.from_numpy(self.table.dtype).name
        text = f"""HloModule tied
        ENTRY e {{
          table = {type}[{words},{width}] parameter(0)
          ids = s32[{tokens},1] parameter(1)
          rows = {type}[{tokens},{width}] gather(table, ids), offset_dims={{1}}, collapsed_slice_dims={{0}},
            start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1,{width}}}
          x = f32[{tokens},{width}] convert(rows)
          w = f32[{words},{width}] convert(table)
          ROOT y = f32[{tokens},{words}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
        }}"""
        return Source("hlo", text, "<tied>", (self.table,))

    def check(self, run, tokens):
        ids = (len(self.table) - 1 - 37 * np.arange(tokens, dtype=np.int32)) % len(self.table)
        table = self.table.astype(np.float64)
        np.testing.assert_array_equal(run(ids[:, None]), table[ids] @ table.T)


@pytest.mark.parametrize("target", ["cpu", GPU])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_program_holds_a_weight_once_at_its_true_size(dtype, target):
    for words, width, tokens in (128, 64, 24), (131, 77, 1):
        m = Tied(dtype, words, width)
        assert 0 <= constant_bytes(m.source(tokens), target) - true_bytes(m.table) <= 16
        m.check(hlow.compile(m.source(tokens), target), tokens)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_arguments_and_results_have_one_element_to_a_byte(dtype):
    weight, other = codes(dtype, 67, 71), codes(dtype, 71, 67, seed=1)
    chosen = np.random.default_rng(0).random((71, 67)) < 0.5
    function = jax.jit(lambda w, p, x: (w, jnp.where(p, w.T, x)))
    module = bind_parameters(hlow.parse(function.lower(weight, chosen, other).as_text()), {0: weight})
    for found, expected in zip(
        hlow.compile(module)(chosen, other), (weight, np.where(chosen, weight.T, other))
    ):
        assert found.dtype == dtype.numpy and found.tobytes() == expected.tobytes()


def test_an_executable_keeps_no_wider_copy():
    hlow.compile(Tied(dtypes.S4, 128, 64).source(24))  # The first compilation imports and caches much.
    m = Tied(dtypes.S4, 8192, 512)
    tracemalloc.start()
    try:
        source = m.source(24)
        executable = hlow.compile(bind_parameters(hlow.parse(source.content), {0: m.table}))
        gc.collect()
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    arrays = snapshot.filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    assert 1 <= sum(trace.size for trace in arrays.traces) / true_bytes(m.table) < 1.05
    m.check(executable, 24)


@pytest.mark.parametrize("dtype, words, width", [(dtypes.S4, 2048, 512), (dtypes.U2, 4099, 517)], ids=str)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_saved_file_has_that_size_and_serves_other_targets(dtype, words, width, is_mapped, monkeypatch):
    if is_mapped:
        monkeypatch.setattr(container, "MAPPED_FROM_BYTES", 0)
    m = Tied(dtype, words, width, seed=1 + is_mapped)
    hlow.compile({"one": m.source(1), "many": m.source(24)}).save("m.hlow")
    assert 1 < Path("m.hlow").stat().st_size / true_bytes(m.table) < 1.25
    gc.collect()  # The file alone must serve.
    for target in None, "reference", "cpu:x86-64":
        loaded = hlow.load("m.hlow", target)
        m.check(loaded.functions["one"], 1)
        m.check(loaded.functions["many"], 24)
        loaded.save("again.hlow", separate_weights=True)
        assert 1 < Path("again.hlow.safetensors").stat().st_size / true_bytes(m.table) < 1.01


def test_the_disk_cache_needs_no_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    m = Tied(dtypes.U4, 2048, 512, seed=3)
    hlow.compile(m.source(24))
    largest = max(entry.stat().st_size for entry in (tmp_path / "cache").iterdir())
    assert largest / true_bytes(m.table) < 0.25
    gc.collect()
    monkeypatch.setattr(pipeline, "runnable", None)
    m.check(hlow.compile(m.source(24)), 24)


@pytest.mark.parametrize(
    "dtype, separate", [(dtypes.S4, False), (dtypes.S2, False), (dtypes.F4E2M1FN, True)], ids=str
)
def test_a_c_library_has_that_size(dtype, separate):
    need("cc")
    m, name = Tied(dtype, 4099, 517), f"tied_{dtype}"
    hlow.compile(m.source(3)).save(f"{name}.so", separate_weights=separate)
    assert 1 < sum(each.stat().st_size for each in Path().glob("*.so*")) / true_bytes(m.table) < 1.25
    library = ctypes.CDLL(f"./{name}.so")
    assert not separate or library[f"{name}_open_weights"](f"{name}.so.safetensors".encode()) == 0

    def run(ids):
        y, workspace = np.empty((3, 4099), np.float32), np.empty(1 << 25, np.uint8)
        assert library[f"{name}_run"](ids.ctypes, y.ctypes, workspace.ctypes, 1) == 0
        return y

    m.check(run, 3)


def nibbles(xp, w):
    return xp.concatenate([w & 15, w >> 4], -1).astype(np.float32) - 8


LEVELS = np.arange(16, dtype=np.float32) ** 2
DEQUANTISATIONS = {
    "s4": (codes(dtypes.S4, 1100, 2, 4), lambda xp, w: w.astype(np.float32)),
    "s8": (codes(dtypes.S8, 1100, 2, 4), lambda xp, w: w.astype(np.float32)),
    "nibbles": (codes(dtypes.U8, 1100, 2, 2), nibbles),
    "table": (codes(dtypes.U4, 1100, 2, 4), lambda xp, w: xp.asarray(LEVELS)[w.astype(np.int32)]),
}


@pytest.mark.parametrize("name", DEQUANTISATIONS)
def test_no_dequantisation_is_folded_even_where_its_result_is_small(name):
    (weight, widened), generator = DEQUANTISATIONS[name], np.random.default_rng(0)
    scales = (2.0 ** generator.integers(-2, 2, (1100, 2, 1))).astype(np.float16)
    x = generator.integers(-3, 4, (5, 8)).astype(np.float32)

    def layer(xp, w, s, x):
        return x @ (widened(xp, w) * s.astype(np.float32)).reshape(1100, 8).T

    text = jax.jit(lambda *all: layer(jnp, *all)).lower(weight, scales, x).as_text()
    module = bind_parameters(hlow.parse(text), {0: weight, 1: scales})
    assert constant_bytes(module) == true_bytes(weight) + scales.nbytes
    np.testing.assert_array_equal(hlow.compile(module)(x), layer(np, weight, scales, x))


def test_stacked_layers_in_a_loop_stay_narrow():
    stack, x = codes(dtypes.S2, 5, 64, 64), np.eye(3, 64, dtype=np.float32)

    def layers(stack, x):
        return jax.lax.scan(lambda x, w: (jnp.sign(x @ w.astype(np.float32)), None), x, stack)[0]

    module = bind_parameters(hlow.parse(jax.jit(layers).lower(stack, x).as_text()), {0: stack})
    assert constant_bytes(module) == true_bytes(stack)
    expected = x
    for w in stack.astype(np.float32):
        expected = np.sign(expected @ w)
    np.testing.assert_array_equal(hlow.compile(module)(x), expected)


@pytest.mark.parametrize("target", ["cpu", GPU])
@pytest.mark.parametrize("tokens", [1, 24])
def test_no_run_stores_an_unpacked_weight(target, tokens):
    m = Tied(dtypes.S4, 4099, 1031)
    assert program_of(hlow.compile(m.source(tokens), target)).runner.temp_bytes < true_bytes(m.table)


def test_weights_from_a_file_are_baked_in_at_that_size(cli):
    m = Tied(dtypes.S4, 2048, 512, seed=4)
    Path("tied.hlo").write_text(m.source(1).content)
    np.savez("weights.npz", table=m.table)
    assert cli("compile tied.hlo --weights weights.npz -o m.hlow")[0] == 0
    assert 1 < Path("m.hlow").stat().st_size / true_bytes(m.table) < 1.25
    m.check(hlow.load("m.hlow"), 1)


VIEWS = [
    lambda xp, w: w,
    lambda xp, w: w.T,
    lambda xp, w: w[3:, ::-1],
    lambda xp, w: w.reshape(w.shape[::-1]),
    lambda xp, w: xp.concatenate([w, w[:7]]),
]


@pytest.mark.parametrize("seed", range(20))
def test_seeded_products_with_any_view_of_a_weight(seed):
    generator = np.random.default_rng(seed)
    dtype, target = TYPES[seed % len(TYPES)], GPU if seed % 4 == 0 else "cpu"
    weight = codes(dtype, *generator.choice([72, 96, 101, 128, 256], 2), seed=seed)
    first, second = generator.choice(VIEWS, 2)
    factor, total = [(np.float32, np.float32), (jnp.bfloat16, np.float32), (np.int8, np.int32)][
        generator.integers(3 if dtype.is_integer else 2)
    ]
    matrix = second(np, first(np, weight)).astype(np.float64)
    x = generator.integers(-3, 4, (generator.choice([1, 3, 40]), len(matrix))).astype(factor)

    def products(w, x):
        w = second(jnp, first(jnp, w)).astype(factor)
        layout = "NWC", "WIO", "NWC"
        convolved = jax.lax.conv_general_dilated(
            x[None], w[None], (1,), "VALID", dimension_numbers=layout, preferred_element_type=total
        )
        return jnp.dot(x, w, preferred_element_type=total), convolved[0]

    module = bind_parameters(hlow.parse(jax.jit(products).lower(weight, x).as_text()), {0: weight})
    for found in hlow.compile(module, target)(x):
        np.testing.assert_array_equal(found, x.astype(np.float64) @ matrix)


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_file_keeps_its_weights(version, tmp_path):
    """Each fixture was saved from x @ weights by a hlow of that version. Never write one again."""
    weights = np.random.default_rng(0).integers(-8, 8, (64, 96))
    x = np.arange(64, dtype=np.float32)
    loaded = hlow.load(Path(__file__).with_name(f"version-{version}-s4.hlow"))
    loaded.save(tmp_path / "again.hlow")
    for executable in loaded, hlow.load(tmp_path / "again.hlow"):
        np.testing.assert_array_equal(executable(x), x @ weights)
