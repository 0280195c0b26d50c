"""XLA's optimised HLO, with its layouts, bitcasts and fusions, compiles to the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib import _hlo
from support.oracle import assert_close

import hlow


def pooled_convolution(x, w):
    y = lax.conv(x, w, (1, 1), "SAME")
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum()


PROGRAMS = {
    "attention": (lambda q, k: jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k)), [(9, 2, 8), (7, 2, 8)]),
    "convolution": (jax.grad(pooled_convolution, 1), [(2, 3, 8, 8), (5, 3, 3, 3)]),
    "scan": (lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs), [(6, 6), (30, 6)]),
    "solve": (lambda a, b: jnp.linalg.solve(a + 9 * jnp.eye(7), b), [(7, 7), (7, 2)]),
    "order": (lambda x: (jnp.argsort(x), lax.top_k(x.T, 3), jnp.cumsum(x, 1)), [(5, 70)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_optimised_hlo_runs(name):
    function, shapes = PROGRAMS[name]
    arguments = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    peer = jax.jit(function).lower(*arguments).compile()
    module = peer.runtime_executable().hlo_modules()[0]
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    for source in (module.to_string(options), module.as_serialized_hlo_module_proto()):
        assert_close(hlow.compile(source)(*arguments), jax.tree.leaves(peer(*arguments)))
