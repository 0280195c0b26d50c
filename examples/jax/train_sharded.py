"""Trains a small Flax transformer whose batch and weights are sharded over all of JAX's devices.

JAX_PLATFORMS=hlow JAX_NUM_CPU_DEVICES=4 python examples/jax/train_sharded.py [STEPS]
JAX_PLATFORMS=hlow mpiexec -n 2 python examples/jax/train_sharded.py [STEPS] --mpi
"""

import argparse
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Sizes(NamedTuple):
    layers: int = 2
    width: int = 64
    heads: int = 4
    vocabulary: int = 128
    length: int = 32
    batch: int = 8


def dense(features, *axes):
    return nn.Dense(
        features, use_bias=False, kernel_init=nn.with_partitioning(nn.linear.default_kernel_init, axes)
    )


class Transformer(nn.Module):
    """Heads and hidden features are split along "model". The other axis of each weight is along "data"."""

    sizes: Sizes

    @nn.compact
    def __call__(self, tokens):
        layers, width, heads, vocabulary, length, _ = self.sizes
        x = nn.Embed(vocabulary, width)(tokens) + nn.Embed(length, width)(jnp.arange(length))
        for _ in range(layers):
            h = nn.LayerNorm()(x)
            q, k, v = (dense(width, "data", "model")(h).reshape(*tokens.shape, heads, -1) for _ in "qkv")
            h = nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(tokens))
            x += dense(width, "model", "data")(h.reshape(x.shape))
            h = nn.gelu(dense(4 * width, "data", "model")(nn.LayerNorm()(x)))
            x += dense(width, "model", "data")(h)
        return dense(vocabulary, "data", "model")(nn.LayerNorm()(x))


def trainer(mesh, sizes):
    """Gives the first state, the step, and a function that makes a batch."""
    model, optimiser = Transformer(sizes), optax.adamw(3e-3)
    random = np.random.default_rng(0)
    by_rows = NamedSharding(mesh, PartitionSpec("data"))

    def start():
        weights = model.init(jax.random.key(0), jnp.zeros((sizes.batch, sizes.length), jnp.int32))
        return weights, optimiser.init(weights)

    shardings = nn.get_sharding(jax.eval_shape(start), mesh)

    def loss_of(weights, tokens):
        logits = model.apply(weights, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit(donate_argnums=0, out_shardings=(shardings, NamedSharding(mesh, PartitionSpec())))
    def step(state, tokens):
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
        updates, moments = optimiser.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    def batch():
        """Rows that count upwards. Every process draws them all, and keeps its own."""
        firsts = random.integers(sizes.vocabulary, size=(sizes.batch, 1), dtype=np.int32)
        rows = (firsts + np.arange(sizes.length + 1, dtype=np.int32)) % sizes.vocabulary
        return jax.make_array_from_callback(rows.shape, by_rows, rows.__getitem__)

    return jax.jit(lambda: nn.unbox(start()), out_shardings=shardings)(), step, batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=100)
    parser.add_argument(
        "--model", type=int, help="how many devices share a layer (default: 2, if they pair up)"
    )
    parser.add_argument("--mpi", action="store_true", help="join the other processes that mpiexec started")
    options = parser.parse_args()
    if options.mpi:
        jax.distributed.initialize(cluster_detection_method="mpi4py")
    devices = np.array(jax.devices())
    mesh = Mesh(devices.reshape(-1, options.model or 2 - len(devices) % 2), ("data", "model"))
    state, step, batch = trainer(mesh, Sizes())
    for number in range(options.steps):
        state, loss = step(state, batch())
        if jax.process_index() == 0 and number % max(options.steps // 10, 1) == 0:
            print(f"step {number}: loss {float(loss):.4f}")


if __name__ == "__main__":
    main()
