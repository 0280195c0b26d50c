"""Sharded programs on four of the plug-in's devices. As a script, it prints how each check ended."""

import functools
import json
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

CHECKS = {}
SPECS = [P(), P("a"), P("b"), P(None, "a"), P("a", "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))]
X = np.random.default_rng(0).integers(-9, 10, (8, 12)).astype(np.float32)  # whole, so that sums are exact


def check(function):
    CHECKS[function.__name__] = function


def mesh(kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices(), (2, 2))[::-1], ("a", "b"), axis_types=(kind, kind))


def on(*spec):
    return NamedSharding(mesh(), P(*spec))


def put(x, *spec):
    return jax.device_put(x, on(*spec))


def same(got, want):
    """Every device's shard counts, and not only one replica's."""
    for array, whole in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert array.shape == np.shape(whole) and len(array.addressable_shards) == 4
        for shard in array.addressable_shards:
            assert_array_equal(shard.data, np.asarray(whole)[shard.index])


@check
def automatic_shardings():
    product = jax.jit(lambda x, y: x @ y.T)(put(X, "a", "b"), put(X, None, "b"))
    same(product, X @ X.T)
    assert product.addressable_shards[0].data.shape == (4, 8)


@check
def a_parameter_gets_the_sharding_of_its_use():
    compiled = jax.jit(jnp.add).lower(put(X, "b"), X).compile()
    assert compiled.input_shardings[0][1].is_equivalent_to(on("b"), 2)
    same(compiled(put(X, "b"), X), 2 * X)


@check
def explicit_shardings_and_unreduced_axes():
    @jax.jit
    def product(x):
        partial = jnp.einsum("ik,jk->ij", x, x, out_sharding=P(unreduced={"b"}))
        return partial, jax.reshard(partial, P("a"))

    with jax.set_mesh(mesh(AxisType.Explicit)):
        partial, total = product(jax.device_put(X, P(None, "b")))
    same(total, X @ X.T)
    assert_array_equal(partial.addressable_shards[1].data, X[:, 6:] @ X[:, 6:].T)


@check
def an_unreduced_gradient_counts_a_constant_once():
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, P(reduced={"a"}))
        same(jax.reshard(jax.jit(jax.grad(lambda x: (x + x).sum()))(x), P()), np.full(X.shape, 2))


@check
def gspmd_annotations():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        total = jax.shard_map(lambda x: lax.psum(x, "a"), mesh=mesh(), in_specs=P("a"), out_specs=P())
        same(jax.jit(lambda x: total(x @ x.T))(put(X, "a", "b")), (X @ X.T).reshape(2, 4, 8).sum(0))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@check
def pmap():
    same(
        jax.pmap(lambda x: x - lax.psum(x, "i") + lax.axis_index("i"), "i")(X[:4]),
        X[:4] - X[:4].sum(0) + np.c_[:4],
    )


@check
def a_shard_map_over_some_axes():
    gram = jax.shard_map(
        lambda x: lax.psum(x.T @ x, "a"), mesh=mesh(), in_specs=P("a"), out_specs=P(), axis_names={"a"}
    )
    same(jax.jit(gram)(put(X, "a", "b")), X.T @ X)


@check
def uneven_shards():
    def function(x):
        x = lax.with_sharding_constraint(x[:7, :5] - 10, on("a", "b"))
        return x.max(0), x.sum(1), x[::-1]

    part = X[:7, :5] - 10
    same(jax.jit(function)(put(X, "b", "a")), (part.max(0), part.sum(1), part[::-1]))


@check
def a_convolution_with_halos():
    kernel, padded = X[:3, :3], np.pad(X, 1)
    want = sum(padded[i : i + 8, j : j + 12] * kernel[i, j] for i in range(3) for j in range(3))
    convolve = jax.jit(lambda x: lax.conv(x[None, None], kernel[None, None], (1, 1), "SAME")[0, 0])
    same(convolve(put(X, "a", "b")), want)


@check
def gather_scatter_sort_and_top_k():
    def function(x, rows):
        return x[rows], x.at[rows].add(1), jnp.sort(x, 0), lax.top_k(x, 2)[0]

    rows = np.int32([7, 0, 7, 3])
    counts = np.bincount(rows, minlength=8)[:, None]
    want = X[rows], X + counts, np.sort(X, 0), np.sort(X)[:, :-3:-1]
    same(jax.jit(function)(put(X, "a", "b"), put(rows, "b")), want)


@check
def bits_are_those_of_one_device():
    @jax.jit
    def function(x, key):
        y = x / 7 + jax.random.normal(key, x.shape)
        z = jnp.sqrt(lax.complex(x, y))
        return (
            lax.erf(y),
            jnp.sinh(y),
            lax.lgamma(y),
            jnp.arcsin(y / 9),
            y * y + x,
            1 / (-x + 0),
            z.real,
            z.imag,
        )

    same(function(put(X, "a", "b"), jax.random.key(3)), function(X, jax.random.key(3)))


@check
def constants_are_not_folded_by_xla():
    @jax.jit
    def function(x, trips):
        def full(value):
            return lax.full(x.shape, value)

        carried = lax.fori_loop(0, trips, lambda _, c: (c[0] + c[1], c[1]), (-x, full(0.0)))[0]
        pairs = [(full(5), full(0)), (full(-(2**31)), full(-1))]
        trapping = [x + divide(*pair) for divide in (lax.div, lax.rem) for pair in pairs]
        return 1 / carried, x + 1 / lax.sign(full(-0.0)), trapping

    same(function(put(X, "a", "b"), 1), function(X, 1))


@check
def complex_functions_are_those_of_one_device():
    functions = lax.exp, lax.sinh, lax.cosh, lax.asin, lax.acos, lax.asinh, lax.acosh, lax.atanh
    function, z = jax.jit(lambda z: [each(z) for each in functions]), X / 7 + 1e-5j * X[::-1]
    same(function(put(z, "a", "b")), function(z))


@check
def a_dots_algorithm_rounds_its_factors():
    def function(x, y):
        return jnp.dot(x, y, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)

    same(jax.jit(function)(put(X * 1.001, "a", "b"), put(X.T, "b")), X @ X.T)


@check
def factorisations_of_a_sharded_batch():
    matrices = X.reshape(4, 4, 6) @ X.reshape(4, 4, 6).mT + np.eye(4, dtype=np.float32)
    values = jax.jit(jnp.linalg.eigvalsh)(put(matrices, ("a", "b")))
    assert values.addressable_shards[0].data.shape == (1, 4)
    assert_allclose(values, np.linalg.eigvalsh(matrices.astype(float)), rtol=1e-4)


@check
def a_callback_runs_once_on_whole_arrays():
    seen = []

    @functools.partial(jax.jit, out_shardings=on("a"))
    def function(x):
        io_callback(lambda x: seen.append(np.array(x)), None, x + 1)
        return jax.pure_callback(np.flipud, jax.ShapeDtypeStruct(x.shape, x.dtype), x) * 2

    same(function(put(X, "a", "b")), X[::-1] * 2)
    jax.effects_barrier()
    assert_array_equal(seen, [X + 1])


@check
def a_donated_array_is_deleted():
    x = put(X, "a", "b")
    same(jax.jit(lambda x: x + x.sum(), donate_argnums=0)(x), X + X.sum())
    assert x.is_deleted()


@check
def the_partitioner_calls_the_users_functions():
    seen = []
    reverse = custom_partitioning(lambda x: x[:, ::-1])

    def partition(mesh, operands, result):
        seen.append("partition")
        return mesh, lambda x: x[:, ::-1], on("a"), (on("a"),)

    reverse.def_partition(partition=partition, sharding_rule="i j -> i j")

    def function(x):
        jax.debug.inspect_array_sharding(x, callback=lambda how: seen.append(how.shard_shape(x.shape)))
        return reverse(x)

    same(jax.jit(function)(put(X, "a", "b")), X[:, ::-1])
    assert set(seen) == {"partition", (4, 6)}


# Each takes a module, and two square arrays. Values stay whole numbers, of bounded size.
STEPS = [
    lambda m, x, y: x @ y % 17,
    lambda m, x, y: x.T - y,
    lambda m, x, y: m.maximum(x, y.sum(0)) % 19,
    lambda m, x, y: m.cumsum(x, 0) % 13,
    lambda m, x, y: m.sort(x, 1) + y[::-1],
    lambda m, x, y: m.roll(x, 3, 1),
    lambda m, x, y: m.concatenate([x[:3], y[1:6]]),
    lambda m, x, y: x.reshape(4, 16).T.reshape(8, 8),
    lambda m, x, y: x[m.argmax(y, 1)],
    lambda m, x, y: m.pad(x[1:, :5], ((0, 1), (2, 1))),
    lambda m, x, y: m.where(x > y, x, y.min(1, keepdims=True)),
    lambda m, x, y: m.take_along_axis(x, (y % 8).astype(np.int32), 0),
]


def random_program(seed):
    rng = np.random.default_rng(seed)

    def sharding():
        return on(*SPECS[rng.integers(len(SPECS))])

    inputs = list(rng.integers(-9, 10, (2, 8, 8)).astype(np.float32))
    plan = [
        (STEPS[rng.integers(len(STEPS))], rng.integers(n + 1), rng.random() < 0.5, sharding())
        for n in range(6)
    ]

    def function(m, *values):
        for step, other, is_constrained, how in plan:
            value = step(m, values[-1], values[other])
            values += (lax.with_sharding_constraint(value, how) if m is jnp and is_constrained else value,)
        return values[-1], values[-3]

    compiled = jax.jit(functools.partial(function, jnp), out_shardings=(None, sharding()))
    same(compiled(*(jax.device_put(x, sharding()) for x in inputs)), function(np, *inputs))


CHECKS |= {f"random_program_{seed}": functools.partial(random_program, seed) for seed in range(12)}


def failure_of(function):
    try:
        return function()
    except Exception:
        return traceback.format_exc()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    assert "hlow" in jax.devices()[0].client.platform_version
    print(json.dumps({name: failure_of(function) for name, function in CHECKS.items()}))
