"""`hlow.jit` with axes that vary."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlow

random = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error::hlow.RecompilationWarning")


def floats(*dims):
    return random.standard_normal(dims, np.float32)


def test_it_traces_once_for_all_sizes():
    traces = []

    def pooled(weights, batch, scale, bias=0.0):
        traces.append(1)
        x = batch["x"] @ weights * batch["mask"][..., None]
        return {"mean": x.mean(1) * scale + bias, "places": jnp.arange(x.shape[1])}

    shapes = {"batch": {"x": "b, t, _", "mask": "b, t"}}
    fast, weights = hlow.jit(pooled, shapes=shapes, static_argnames="scale"), floats(4, 3)
    for rows, length, kind in (2, 5, np.asarray), (3, 9, jnp.asarray), (7, 2, np.float64):
        x, mask = floats(rows, length, 4), floats(rows, length)
        got = fast(weights, {"x": kind(x), "mask": mask}, scale=2, bias=1.5)
        np.testing.assert_allclose(got["mean"], (x @ weights * mask[..., None]).mean(1) * 2 + 1.5, atol=1e-5)
        np.testing.assert_array_equal(got["places"], np.arange(length))
    assert len(traces) == 1


def test_one_shape_covers_a_whole_tree_by_position_or_by_keyword():
    def totals(arrays):
        return [x.sum(0) for x in arrays]

    fast = hlow.jit(totals, shapes="n, ...", target="reference")
    for rows in 0, 1, 4:
        arrays = [floats(rows), floats(rows, 2, 3)]
        for got in fast(arrays), fast(arrays=arrays):
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), got, totals(arrays))


def test_donation_and_keys():
    def step(weights, key, x):
        key, noise = jax.random.split(key)
        return weights - (x + jax.random.uniform(noise, x.shape)).mean(0), key

    fast, state = hlow.jit(step, shapes={"x": "n, _"}, donate_argnums=0), (floats(9000), jax.random.key(0))
    expected = state
    for rows in 2, 5, 3:
        x = floats(rows, 9000)
        state, expected = fast(*state, x), jax.jit(step)(*expected, x)
    np.testing.assert_allclose(state[0], expected[0], atol=1e-5)


def test_bounds_and_constraints_help_tracing_and_are_checked():
    def best(x, y):
        return jax.lax.top_k(x + y, 3)[0] if x.shape[0] >= 3 else x

    fast = hlow.jit(best, shapes=("n", "n"), bounds={"n": 8}, constraints="n >= 3", target="reference")
    x = floats(5)
    np.testing.assert_array_equal(fast(x, x), np.sort(2 * x)[:-4:-1])
    for sizes, message in ((9, 9), "at most 8"), ((2, 2), "at least 3"), ((4, 5), r"\(y\) .* n = 4"):
        with pytest.raises(hlow.HlowError, match=message):
            fast(*map(floats, sizes))
    with pytest.raises(hlow.HlowError, match=r"'n' does not fit argument y, which is \[4, 1\]"):
        fast(floats(4), floats(4, 1))


def test_a_function_that_needs_numbers_is_compiled_for_each_size_with_one_warning():
    fast = hlow.jit(lambda x: sum(x[n] for n in range(x.shape[0])), shapes="n", target="reference")
    with pytest.warns(
        hlow.RecompilationWarning, match="JAX cannot trace it with sizes that vary: .+shapes.py"
    ) as seen:
        for size in range(1, 8):
            assert fast(np.ones(size, "f")) == size
    assert [each.filename for each in seen] == [__file__]
    with pytest.raises(TypeError, match="incompatible shapes"):  # A plain mistake is reported as one.
        hlow.jit(lambda x: x + jnp.ones(2), shapes="n")(floats(3))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((9,), (3, 19)), "n = 9, which breaks n <= 8"),
        (((9,), (0, 19)), "n = 9, which breaks n <= 8"),
        (((0,), (0, 1)), "n = 0, which breaks n >= 2"),
        (((2,), (5, 5)), r"m = 5 and n = 2, which breaks n\^2 - 9 >= floordiv\(m, 2\) - 6"),
        (((4,), (3, 8)), r"argument y is \[m, 2\*n \+ 1\] with n = 4, but its shape is \[3, 8\]"),
    ],
)
def test_a_program_for_one_size_has_its_sizes_checked_too(shapes, message):
    fast = hlow.jit(
        lambda x, y: x[: len(range(x.shape[0]))] + y.sum(),
        shapes=("n", "m, 2*n + 1"),
        bounds={"n": 8},
        constraints=["n >= 2", "n^2 - 9 >= floordiv(m, 2) - 6"],
        target="reference",
    )
    with pytest.warns(hlow.RecompilationWarning):
        for rows in 3, 0:
            np.testing.assert_array_equal(fast(np.ones(2, "f"), np.ones((rows, 5), "f")), [1 + 5 * rows] * 2)
    with pytest.raises(hlow.HlowError, match=message):
        fast(*(floats(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, n: f({"x": floats(n, 2)}, 1), r"""argument batch\['x'\] keeps.*option shapes.*"n0, _\""""),
        (lambda f, n: f({"x": floats(2)}, n), "static argument 1 keeps changing"),
    ],
)
def test_compiling_on_call_after_call_is_reported_once(call, cause):
    fast = hlow.jit(lambda batch, k: batch["x"] * k, static_argnums=1, target="reference")
    for n in (1, 2, 3) * 3:
        call(fast, n)
    with pytest.raises(hlow.RecompilationWarning, match=cause):
        for n in range(4, 9):
            call(fast, n)
    for n in range(9, 15):
        call(fast, n)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": 3}, "shapes takes a tuple"),
        ({"shapes": ((2, 3),)}, "must be text"),
        ({"shapes": {"z": "n"}}, "no parameter 'z'"),
        ({"shapes": {0: "n", "x": "n"}}, "twice"),
        ({"shapes": "n", "static_argnums": 0}, "static"),
        ({"shapes": "n", "bounds": {"m": 4}}, "size m, which is not in shapes"),
        ({"shapes": "n", "bounds": {"n": 0.5}}, "whole number"),
        ({"shapes": "n", "constraints": ["n"]}, "constraints"),
        ({"shapes": "n +"}, "does not fit argument x"),
        ({"shapes": ({"a": "n"},)}, "does not fit the tree"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(hlow.HlowError, match=message):
        hlow.jit(lambda x: x, **options)(floats(2))
