"""What JAX emits, in every way of printing it, gives what JAX computes."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.oracle import assert_close
from support.stablehlo_text import reprint

import hlow
from hlow.hlo import ops
from hlow.hlo.ir import Alias
from hlow.readers.stablehlo import read_stablehlo
from hlow.reference import evaluate

X, Y = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32)
GROUPS = np.array([1, 0, 2], np.int32)


def pool(x, y):
    image = x.reshape(1, 4, 3, 2)
    features = lax.conv_general_dilated(
        image, y.reshape(2, 2, 1, 6), (1, 1), ((1, 2), (0, 1)), (2, 1), (1, 2), ("NHWC", "HWIO", "NHWC"), 2
    )
    return (lax.reduce_window(features, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 1, 1), "SAME") ** 2).sum()


def sharded(x, y):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("d",)), jax.sharding.PartitionSpec("d")
    x = lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, spec))

    def local(a):
        moved = lax.ppermute(lax.all_gather(a, "d", tiled=True), "d", [(0, 0)])
        return lax.psum(a, "d") + moved + lax.axis_index("d")

    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec)(x) + y


PROGRAMS = {
    "elementwise": lambda x, y: (jnp.where(x > y, jnp.tanh(x), y**3), jnp.clip(x, -1, 1), jnp.arctan(x)),
    "bits": lambda x, y: (x.view(jnp.uint8) >> 2, lax.reduce_precision(y, 5, 3), jnp.nextafter(x, y)),
    "special": lambda x, y: (
        lax.erfc(x),
        lax.lgamma(y),
        lax.digamma(y),
        lax.polygamma(2.0, abs(x)),
        jnp.log2(jnp.exp2(x)),
    ),
    "movement": lambda x, y: (jnp.pad(x.T[::-1, 1::2], 1), jnp.concatenate([x, y]), x[:, None] + y),
    "indexing": lambda x, y: (
        x[GROUPS, 1:3],
        x.at[GROUPS].add(y[1:]),
        jnp.take_along_axis(x, y.argsort(), 1),
    ),
    "reductions": lambda x, y: (x.argmax(1), jax.nn.softmax(y), x.cumsum(0), lax.top_k(y, 2), jnp.sort(x)),
    "contractions": lambda x, y: (x @ y.T, jnp.einsum("bi,bj->bij", x, y)),
    "convolution": jax.grad(pool, (0, 1)),
    "loops": lambda x, y: lax.scan(lambda c, row: (jnp.sin(c + row) * y[0], c.sum()), y[1], x),
    "branches": lambda x, y: (
        lax.cond(x.sum() > 0, lambda: x, lambda: x * y),
        lax.switch(x.argmin() % 3, [jnp.sin, lambda a: a + x, jnp.abs], y),
    ),
    "fft": lambda x, y: (jnp.fft.rfft2(x), jnp.fft.ifft(x + 1j * y).conj()),
    "barrier": lambda x, y: lax.optimization_barrier((x + 1, y)),
    "composite": lambda x, y: lax.composite(lambda a, b, scale: a * b * scale, "my.product")(x, y, scale=2.0),
    "random": lambda x, y: x + y * jax.random.normal(jax.random.key(1), x.shape),
    "sharded": sharded,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_printing_gives_what_jax_computes(name):
    function = jax.jit(PROGRAMS[name])
    located = function.lower(X, Y).as_text(debug_info=True)
    want = jax.tree.leaves(function(X, Y))
    for text in (
        located,
        reprint(located),
        reprint(located, print_generic_op_form=True),
        reprint(located, print_generic_op_form=True, enable_debug_info=True, use_local_scope=True),
        reprint(located).replace("\n", " "),
    ):
        assert_close(evaluate(read_stablehlo(text, name).entry, [X, Y]), want)


@pytest.mark.parametrize("inline", [False, True])
def test_nodes_know_the_users_line_and_parameters_their_names(inline):
    def model(weights, x):
        with jax.named_scope("layer"):
            return jnp.tanh(weights["w"] * x)

    text = jax.jit(model).lower({"w": X}, Y).as_text(debug_info=True)
    if inline:
        text = reprint(text, enable_debug_info=True, use_local_scope=True)
    entry = read_stablehlo(text, "model").entry
    assert [parameter.name for parameter in entry.parameters] == ["weights['w']", "x"]
    assert entry.root.metadata.op_name.endswith("layer/tanh")
    assert entry.root.metadata.source_file == __file__
    assert entry.root.metadata.source_line == inspect.getsourcelines(model)[1] + 2


def test_donation_becomes_aliases():
    text = jax.jit(lambda x, y: (x.sum(), x + y), donate_argnums=1).lower(X, Y).as_text()
    assert read_stablehlo(text, "f").aliases == (Alias((1,), 1),)
    text = jax.jit(lambda x: x + 1, donate_argnums=0).lower(X).as_text()
    assert read_stablehlo(text, "f").aliases == (Alias((), 0),)


def test_a_lapack_call_keeps_its_config_and_layouts():
    module = read_stablehlo(jax.jit(jnp.linalg.cholesky).lower(X @ X.T).as_text(), "f")
    (call,) = [node for c in module.computations for node in c.nodes if node.op is ops.CUSTOM_CALL]
    assert call.attrs["backend_config"] == "{uplo = 76 : ui8}"
    assert call.attrs["api_version"] == "API_VERSION_TYPED_FFI"
    assert call.attrs["operand_layouts"] == ((0, 1),)
    assert call.attrs["output_aliases"] == (Alias((0,), 0),)
    assert [part.layout for part in call.shape.elements] == [(0, 1), ()]


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_value_that_is_kept_from_dead_code_elimination(target):
    x = np.float32([1, 2])
    lowered = jax.jit(lambda x: (jax.lax.dce_sink(x * 3, prevent_mlir_dce=True), x + 1)[1]).lower(x)
    assert "@dce_sink" in lowered.as_text() and hlow.compile(lowered, target)(x).tolist() == [2, 3]
