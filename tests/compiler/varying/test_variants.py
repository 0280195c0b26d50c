"""Which variants are built, and what callers see. The answers are NumPy's or XLA's."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlow
from hlow.backends.cpu.backend import CpuBackend
from hlow.compiler.executable import program_of
from hlow.hlo.symbolic import is_symbolic
from hlow.target.names import Target

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((16, 24), np.float32)


def exported(function, *shapes, constraints=()):
    scope = jax.export.SymbolicScope(constraints)
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(x, scope=scope), np.float32) for x in shapes]
    return jax.export.export(jax.jit(function))(*specs)


def normal(*dims):
    return RANDOM.standard_normal(dims, np.float32)


def variants(executable):
    return list(program_of(executable).runner.variants.built)


def layer(x):
    return jax.nn.softmax(x @ WEIGHTS, axis=1)


def test_one_variant_serves_the_usual_batches_and_lengths():
    executable = hlow.compile(exported(layer, "b, t, 16"))
    for dims in ((3, 7), (1, 2), (32, 5), (2, 512), (5, 1)):
        x = normal(*dims, 16)
        np.testing.assert_allclose(executable(x), layer(x), rtol=1e-4, atol=1e-7)
    assert len(variants(executable)) == 1


def test_one_row_and_no_rows_have_their_own():
    executable = hlow.compile(exported(lambda x: (x[1:] @ WEIGHTS).sum(0), "n, 16"))
    for rows in (1, 2, 9):
        x = normal(rows, 16)
        np.testing.assert_allclose(executable(x), (x[1:] @ WEIGHTS).sum(0), atol=1e-4)
    assert variants(executable) == [((1, 1),), ((1, 512),)]


def test_bits_do_not_depend_on_earlier_calls():
    program, x = exported(lambda x: (x * x).sum(0), "n, 5"), normal(300, 5)
    fresh, used = hlow.compile(program), hlow.compile(program)
    used(normal(100_000, 5))
    assert fresh(x).tobytes() == used(x).tobytes()


def test_bits_do_not_depend_on_threads():
    program, x = exported(lambda x: (jnp.exp(x).sum(0), x.T @ x), "n, 40"), normal(30_001, 40)
    one, many = (hlow.compile(program, threads=threads)(x) for threads in (1, 4))
    assert [each.tobytes() for each in one] == [each.tobytes() for each in many]


def test_nans_from_an_earlier_call_stay_out():
    executable = hlow.compile(exported(lambda x: jnp.tanh(x).T @ jnp.tanh(x) + x.max(), "n, m"))
    executable(np.full((30, 400), np.nan, np.float32))
    x = normal(5, 19)
    np.testing.assert_allclose(executable(x), np.tanh(x).T @ np.tanh(x) + x.max(), atol=1e-5)


def test_threads_may_call_with_different_sizes():
    executable = hlow.compile(exported(lambda x: jnp.cumsum(x)[::-1], "n"))
    arrays = [np.ones(n, np.float32) for n in (3, 700, 9000, 5, 513) * 4]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(arrays, pool.map(executable, arrays)):
            np.testing.assert_array_equal(y, np.arange(len(x), 0, -1))


def test_a_size_outside_its_bound_or_unlike_another_is_refused():
    executable = hlow.compile(exported(jnp.add, "n, 3", "n, 3"), bounds={"n": 10})
    with pytest.raises(hlow.HlowError, match="size n 11, but it must be at most 10"):
        executable(normal(11, 3), normal(11, 3))
    with pytest.raises(hlow.HlowError, match=r"parameter 1.*with n = 4.*\[5, 3\]"):
        executable(normal(4, 3), normal(5, 3))
    with pytest.raises(hlow.HlowError, match="parameter 0"):
        executable(normal(4, 2), normal(4, 2))


@pytest.mark.parametrize("bounds", [{"m": 4}, {"n": 0}, {"n": 2.5}, {"n": 2**40}, 7])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(hlow.HlowError, match="bound"):
        hlow.compile(exported(jnp.negative, "n"), bounds=bounds)


def test_what_cannot_be_padded_compiles_for_each_size_and_says_so_once():
    executable = hlow.compile(exported(jnp.linalg.cholesky, "b, n, n"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for dims in ((2, 4), (3, 4), (2, 6), (2, 9), (2, 10), (2, 12)):
            x = np.eye(dims[1], dtype=np.float32) + np.ones((*dims, dims[1]), np.float32)
            np.testing.assert_allclose(executable(x), np.linalg.cholesky(x), atol=1e-5)
    (warning,) = (each for each in caught if each.category is hlow.RecompilationWarning)
    assert "potrf" in str(warning.message) and len(variants(executable)) == 5


def test_a_back_end_from_outside_gets_static_programs(monkeypatch):
    seen = []

    class Outside(CpuBackend):
        def compile(self, module, options):
            seen.append(module)
            return super().compile(module, options)

    monkeypatch.setattr("hlow.backends.registry.find", lambda target: Outside(Target("cpu")))
    x = normal(3, 7, 16)
    np.testing.assert_allclose(hlow.compile(exported(layer, "b, t, 16"))(x), layer(x), rtol=1e-4, atol=1e-7)
    (module,) = seen
    assert not module.varying and not is_symbolic(module) and "$" not in str(module)


def test_variants_come_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    program, x = exported(layer, "b, t, 16"), normal(3, 7, 16)
    first = hlow.compile(program)(x)
    monkeypatch.setattr(CpuBackend, "compile", None)
    np.testing.assert_array_equal(hlow.compile(program)(x), first)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_gradients_of_filters_and_pooling_over_any_length(target):
    def loss(w, x):
        y = jax.lax.conv_general_dilated(x, w, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        return (jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, (1, 3, 1), (1, 1, 1), "SAME") ** 2).sum()

    gradient = jax.grad(loss, (0, 1))
    executable, w = hlow.compile(exported(gradient, "3, 4, 5", "b, 2*t, 4"), target), normal(3, 4, 5)
    for dims in ((2, 10), (3, 14)):
        x = normal(*dims, 4)
        for found, expected in zip(executable(w, x), gradient(w, x)):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
    assert len(variants(executable)) == 1


def test_long_attention_stays_in_strips():
    def loss(q, k, v):
        return (jax.nn.softmax(q @ k.T) @ v).sum()

    executable = hlow.compile(exported(jax.grad(loss, (0, 1, 2)), *["t, 4"] * 3))
    q, k, v = np.zeros((15_000, 4), np.float32), normal(15_000, 4), normal(15_000, 4)
    np.testing.assert_allclose(executable(q, k, v)[2], 1, rtol=1e-4)  # All keys weigh the same.
    assert variants(executable) == [((1, 15_360),)] and executable.memory.temp_bytes < 1 << 27


def test_tuning_leaves_loops_that_stop_at_sizes_alone():
    x = normal(3, 7, 16)
    found = hlow.compile(exported(layer, "b, t, 16"), tune=True)(x)
    np.testing.assert_allclose(found, layer(x), rtol=1e-4, atol=1e-7)


def test_bounds_leave_room_for_a_copy_of_an_argument():
    program = exported(lambda x: jax.lax.cond(x[0, 0] > 0, jnp.max, jnp.min, x), "n, m")
    executable = hlow.compile(program, bounds={"n": 10**6, "m": 10**6})
    assert executable(np.array([[1, 5], [0, 2]], np.float32)) == 5


def test_many_sizes_in_one_shape_get_small_bounds():
    assert hlow.compile(exported(jnp.sum, "a, b, c, d, e, f, g, h"))(np.ones((2,) * 8, np.float32)) == 256


def test_a_broken_constraint_that_makes_a_size_negative_is_refused():
    executable = hlow.compile(exported(lambda x, y: x[y.shape[0] :], "n", "m", constraints=["n >= m"]))
    np.testing.assert_array_equal(executable(np.arange(3, dtype=np.float32), normal(2)), [2])
    with pytest.raises(hlow.HlowError, match="constraint.*n = 2"):
        executable(normal(2), normal(7))


def test_the_right_hand_sides_of_a_triangular_solve_may_vary():
    matrix = np.triu(WEIGHTS[:, :16]) + 9 * np.eye(16, dtype=np.float32)
    executable = hlow.compile(exported(lambda x: jax.scipy.linalg.solve_triangular(matrix, x), "16, n"))
    for x in normal(16, 3), normal(16, 7):
        np.testing.assert_allclose(executable(x), np.linalg.solve(matrix, x), atol=1e-5)
    assert len(variants(executable)) == 1


def test_a_size_that_divides_others_keeps_its_arrays_small():
    text = """HloModule m, symbols={a:1..,b:1..}, sizes={"a","b","b//a"}
    ENTRY e {
      x = f32[$0] parameter(0)
      y = f32[$1] parameter(1)
      ROOT z = s32[$2,$2,$2,$2] iota(), iota_dimension=3
    }"""
    executable = hlow.compile(text)
    np.testing.assert_array_equal(executable(normal(100), normal(300)), np.indices((3,) * 4)[3])
    assert variants(executable) == [((65, 128), (1, 512))]


def test_a_stride_that_varies_compiles_for_each_size():
    text = """HloModule m, symbols={n:1..}, sizes={"n","4*n","(4*n-1)//n+1"}
    ENTRY e {
      x = f32[$1] parameter(0)
      ROOT y = f32[$2] slice(x), slice={[0:$1:$0]}
    }"""
    np.testing.assert_array_equal(hlow.compile(text)(np.arange(12, dtype=np.float32)), [0, 3, 6, 9])


def test_threads_share_a_long_scatter_of_any_length():
    executable = hlow.compile(exported(lambda x, at: jax.ops.segment_sum(x, at.astype(int), 50), "n, 4", "n"))
    for count in (131_072, 9001, 100_003):
        x, at = RANDOM.integers(-9, 9, (count, 4)).astype(np.float32), RANDOM.integers(0, 50, count)
        expected = np.stack([np.bincount(at, column) for column in x.T], 1)
        np.testing.assert_array_equal(executable(x, at.astype(np.float32)), expected)
    assert len(variants(executable)) == 1 and executable.memory.temp_bytes >= 2 * expected.size * 4
