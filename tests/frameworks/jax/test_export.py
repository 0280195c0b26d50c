import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import hlow
from hlow.compiler import pipeline
from hlow.hlo.sizes import MAX_SIZE
from hlow.hlo.symbolic import argument_symbols, substituted
from hlow.readers.stablehlo import shape_values

random = np.random.default_rng(0)


def spec(shape, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape, **options), dtype)


def centred(x, unused, parameters):
    return (x - x.sum(0) / x.shape[0]) @ parameters["w"], jnp.arange(2 * x.shape[0])


def exported(batch, **options):
    arguments = spec(f"{batch}, 3"), spec("2"), {"w": spec("3, 4")}
    return export.export(jax.jit(centred), **options)(*arguments)


def check(executable, batch):
    x, w = (random.standard_normal(shape, np.float32) for shape in [(batch, 3), (3, 4)])
    y, numbers = executable(x, np.zeros(2, np.float32), w)
    np.testing.assert_allclose(y, (x - x.mean(0, dtype=float)) @ w, atol=1e-5)
    np.testing.assert_array_equal(numbers, np.arange(2 * batch))


@pytest.mark.parametrize("platforms", [None, ["cuda"], ["tpu", "cpu"]])
def test_fixed_shapes(platforms):
    check(hlow.compile(exported(5, platforms=platforms)), 5)


@pytest.mark.parametrize("platforms", [None, ["tpu", "cpu"]])
def test_one_program_serves_all_sizes(platforms, monkeypatch):
    built, load = [], pipeline.loaded
    monkeypatch.setattr(pipeline, "loaded", lambda *args: built.append(1) or load(*args))
    executable = hlow.compile(exported("b", platforms=platforms))
    for batch in (7, 2, 30, 3):
        check(executable, batch)
    assert len(built) == 1


def test_symbols_keep_their_names_and_constraints(tmp_path):
    scope = export.SymbolicScope(["rows <= 64", "half >= 2", "half >= rows"])
    arguments = spec("rows, 2*half + 1", scope=scope), spec("rows + extra", scope=scope)
    artifact = export.export(jax.jit(lambda x, y: x[:, ::2] * y[x.shape[0] :].sum()))(*arguments)
    module = hlow.parse(bytes(artifact.serialize()))
    assert str(module.entry.root.shape) == "f32[rows,half+1]"
    ranges = {x.name: (x.low, x.high) for x in argument_symbols(module)}
    assert ranges == {"rows": (1, 64), "half": (2, MAX_SIZE), "extra": (1, MAX_SIZE)}
    hlow.compile(artifact).save(tmp_path / "f.hlow")
    loaded, x = hlow.load(tmp_path / "f.hlow"), random.standard_normal((3, 7), np.float32)
    np.testing.assert_array_equal(loaded(x, np.ones(5, "f")), x[:, ::2] * 2)
    with pytest.raises(hlow.HlowError, match="constraint half >= rows"):
        loaded(x[:, :5].copy(), np.ones(5, "f"))
    with pytest.raises(hlow.HlowError, match="rows 65, but it must be at most 64"):
        loaded(np.ones((65, 201), "f"), np.ones(70, "f"))


def recurrent(x):
    last, states = lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, x[0], x)
    return states * lax.cond(last.sum() > 0, lambda: x[::-1], lambda: x)


def shifted(x):
    return lax.dynamic_slice_in_dim(x, x[0].argmax(), x.shape[0] - 1), jnp.zeros((x.shape[1] - 7) // 3 % 4)


WITH_SYMBOLS = {
    "gradient of a loop": jax.grad(lambda x: recurrent(x).sum()),
    "slices": lambda x: (x[1:, ::2], x[-3:], *shifted(x)),
    "padding": lambda x: jnp.pad(jnp.concatenate([x, x]), ((1, 0), (0, x.shape[0]))).reshape(-1),
    "windows": lambda x: (jnp.cumsum(x, 1), lax.conv(x[:, None], jnp.ones((2, 1, 3)), (2,), "SAME")),
    "ranks": lambda x: (*lax.top_k(x, x.shape[1] - 1), lax.approx_max_k(x, x.shape[1] - 1)[0], x.argsort(0)),
    "random bits": lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape),
    "lapack": lambda x: jnp.linalg.cholesky(jnp.eye(2) * (1 + x[..., None, None] ** 2)),
}


@pytest.mark.parametrize("name", WITH_SYMBOLS)
def test_the_dynamic_ops_that_jax_writes(name):
    function = jax.jit(WITH_SYMBOLS[name])
    module = hlow.parse(export.export(function)(spec("b, t", constraints=["t >= 2"])))
    x = random.standard_normal((4, 5), np.float32)
    static = substituted(module, dict(zip(argument_symbols(module), x.shape)))
    results = jax.tree.leaves(hlow.compile(static, "reference")(x))
    for got, expected in zip(results, jax.tree.leaves(function(x)), strict=True):
        np.testing.assert_allclose(got, np.asarray(expected), rtol=1e-5, atol=1e-6, strict=True)


def test_sizes_that_nest_too_deeply_to_follow_are_compiled_one_by_one(monkeypatch):
    def pooled(x, key):
        for _ in range(3):
            x = lax.reduce_window(x, -jnp.inf, lax.max, (3,), (2,), "SAME")
        return x, key

    monkeypatch.setattr(shape_values, "_MAX_NESTING", 1)  # JAX takes minutes to export a deep one.
    key = jax.random.key(1)
    artifact = export.export(jax.jit(pooled))(spec("n", constraints=["n <= 99"]), key)
    with pytest.raises(hlow.HlowError, match="cannot follow: a formula nests"):
        hlow.parse(artifact)
    compiled = hlow.compile(artifact, "reference")
    with pytest.warns(hlow.RecompilationWarning, match="a formula nests"):
        for size in 1, 40, 57:
            x = np.arange(size, dtype=np.float32)
            np.testing.assert_array_equal(compiled(x, jax.random.key_data(key))[0], pooled(x, key)[0])
    with pytest.raises(hlow.HlowError, match="n <= 99"):
        compiled(np.ones(100, "f"), jax.random.key_data(key))


def test_a_serialised_artifact_is_read_from_a_file_and_a_damaged_one_is_refused(tmp_path):
    data = bytes(exported("b").serialize())
    (tmp_path / "f.jax").write_bytes(data)
    check(hlow.compile(tmp_path / "f.jax"), 6)
    with pytest.raises(hlow.HlowError, match="damaged"):
        hlow.compile(data[: data.index(b"ML\xefR") + 40])


def test_wide_types_and_keys_keep_their_types():
    def noisy(key, x):
        return x + jax.random.uniform(key, x.shape, x.dtype)

    key, x = jax.random.key(1), random.standard_normal(5)
    with jax.enable_x64(True):
        artifact, expected = export.export(jax.jit(noisy))(key, spec("n", np.float64)), noisy(key, x)
    np.testing.assert_allclose(hlow.compile(artifact)(jax.random.key_data(key), x), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(4, "f"), np.ones(6, "f")], r"f32\[2\*n\] with n = 2, but .* \[6\]"),
        ([np.ones(3, "f"), np.ones(3, "f")], r"f32\[2\*n\] .* \[3\]"),
        ([np.ones((), "f"), np.ones(4, "f")], r"f32\[2\*n\], but"),
        ([np.ones(4, "f"), np.ones(4, "i")], r"f32\[2\*n\], but"),
        ([np.ones(4, "f")], "takes 2 arguments"),
    ],
)
def test_arguments_that_break_the_symbolic_shapes_are_refused(arguments, message):
    even = spec("2*n")
    with pytest.raises(hlow.HlowError, match=message):
        hlow.compile(export.export(jax.jit(jnp.add))(even, even))(*arguments)


def test_arithmetic_on_a_size_wraps_round():
    def signed(x):
        return lax.cond(jnp.int32(x.shape[0]) * 2**30 > 0, lambda: x, lambda: -x)

    executable = hlow.compile(export.export(jax.jit(signed))(spec("n")))
    assert [executable(np.ones(n, np.float32))[0] for n in (1, 2, 3, 5)] == [1, -1, -1, 1]
