"""What `jax.checkpoint` asks to recompute is recomputed, and no sooner than it is needed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.gpu_targets import UNCHECKED
from support.pass_checks import nodes_of

import hlow
from hlow.hlo import ops
from hlow.passes.pipeline import PASSES, run_passes
from hlow.target import cpu

ROWS, WIDTH, HIDDEN, LAYERS = 256, 16, 512, 12
ACTIVATION_BYTES = ROWS * HIDDEN * 4


def layer(x, weights):
    return x + jnp.tanh(x @ weights[0]) @ weights[1]


def normal(*dims):
    return np.random.default_rng(sum(dims)).normal(0, 0.05, dims).astype(np.float32)


def in_a_row(block, weights, x):
    for each in weights:
        x = block(x, each)
    return (x**2).sum()


def side_by_side(block, weights, x):
    return (sum(block(x, each) for each in weights) ** 2).sum()


def unfused(function, *arguments):
    module = hlow.parse(jax.jit(function).lower(*arguments).as_text())
    return run_passes(module, cpu.host(), table=PASSES[:-1], verify=True)


@pytest.mark.parametrize("target", ["cpu", UNCHECKED])
@pytest.mark.parametrize("model", [in_a_row, side_by_side])
def test_only_a_few_activations_are_live(model, target):
    weights = [(normal(WIDTH, HIDDEN) + n / 99, normal(HIDDEN, WIDTH)) for n in range(LAYERS)]
    arguments, temp_bytes = (weights, normal(ROWS, WIDTH)), []
    for block in (layer, jax.checkpoint(layer)):
        gradient = jax.jit(jax.grad(lambda *given, block=block: model(block, *given)))
        executable = hlow.compile(gradient.lower(*arguments).as_text(), target, threads=1)
        temp_bytes.append(executable.memory.temp_bytes)
    for got, want in zip(executable(*jax.tree.leaves(arguments)), jax.tree.leaves(gradient(*arguments))):
        np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())
    assert temp_bytes[0] > LAYERS * ACTIVATION_BYTES and temp_bytes[1] < 5 * ACTIVATION_BYTES


def test_a_barrier_stores_no_view_and_no_constant():
    def function(x, y):
        held = jax.lax.optimization_barrier((x.T, jnp.broadcast_to(y, (5, 4)), jnp.ones((5, 4)), x[:1]))
        return held[0] * held[1] + held[2] + held[3].sum()

    x, y = normal(4, 5), normal(4)
    (barrier,) = nodes_of(unfused(function, x, y), ops.OPT_BARRIER)
    assert [each.op for each in barrier.operands[0].operands] == [ops.PARAMETER] * 2
    np.testing.assert_allclose(hlow.jit(function)(x, y), x.T * y + 1 + x[0].sum(), rtol=1e-6)


def test_the_weights_of_a_checkpointed_loop_are_still_packed_before_it():
    def loss(block):
        def run(x, w):
            return jax.lax.scan(lambda x, _: (block(x, w), None), x, length=50)[0].sum()

        module = unfused(jax.grad(run), normal(64, 512), normal(512, 512))
        return [dot.operands[1].op for dot in nodes_of(module, ops.DOT)]

    def step(x, w):
        return jnp.tanh(x @ w)

    plain, checkpointed = loss(step), loss(jax.checkpoint(step))
    assert len(checkpointed) == 3 and set(checkpointed) == set(plain) == {ops.RESHAPE}
