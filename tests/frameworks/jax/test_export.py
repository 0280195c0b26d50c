import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import hlow
from hlow.compiler import adapters, pipeline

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


def test_symbolic_shapes_compile_once_each_and_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(adapters, "KEPT_SHAPES", 2)
    executable, built, load = hlow.compile(exported("b")), [], pipeline.loaded
    monkeypatch.setattr(pipeline, "loaded", lambda *args: built.append(1) or load(*args))
    counts = []
    for batch in (1, 7, 1, 7, 2, 7, 1):
        check(executable, batch)
        counts.append(len(built))
    assert counts == [1, 2, 2, 2, 3, 3, 4]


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
        ([np.ones(4, "f"), np.ones(6, "f")], r"shapes \[4\], \[6\]"),
        ([np.ones(3, "f"), np.ones(3, "f")], "[Dd]ivision"),
        ([np.ones((), "f"), np.ones(4, "f")], "Rank"),
        ([np.ones(4, "f"), np.ones(4, "i")], r"is f32\[4\], but"),
        ([np.ones(4, "f")], "takes 2 arguments"),
    ],
)
def test_arguments_that_break_the_symbolic_shapes_are_refused(arguments, message):
    even = spec("2*n")
    with pytest.raises(hlow.HlowError, match=message):
        hlow.compile(export.export(jax.jit(jnp.add))(even, even))(*arguments)


def test_symbolic_shapes_are_not_one_program(tmp_path):
    artifact = exported("b")
    for action in (lambda: hlow.parse(artifact), lambda: hlow.compile(artifact).save(tmp_path / "f.hlow")):
        with pytest.raises(hlow.HlowError, match="symbolic shapes"):
            action()
