"""Flax networks under transformations other than a plain gradient."""

import jax

from workloads.common import indices, normal, third_party_registrar, weights_like

program = third_party_registrar("libraries", "network")


@program
def nnx_dp_sgd(rng):
    import optax
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(1, 16, (8, 8), 2, rngs=rngs)
            self.second = nnx.Conv(16, 32, (4, 4), 2, rngs=rngs)
            self.head = nnx.Linear(7 * 7 * 32, 10, rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.tanh(self.second(nnx.tanh(self.first(x[None])))).ravel())

    graph, shapes = nnx.split(nnx.eval_shape(lambda: Net(nnx.Rngs(0))))

    def loss(weights, image, label):
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, weights)(image), label)

    def clipped(weights, images, labels):
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(weights, images, labels)
        return optax.per_example_global_norm_clip(jax.tree.leaves(each), 1.0)[0]

    return clipped, (weights_like(rng, shapes, 0.05), normal(rng, 128, 28, 28, 1), indices(rng, 10, 128))


@program
def flax_remat(rng):
    """Here for its scratch memory, which `nn.remat` is meant to cut."""
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x + nn.MultiHeadDotProductAttention(4, use_bias=False)(nn.LayerNorm()(x))
            return x + nn.Dense(64)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(x))))

    model = nn.Sequential([nn.remat(Block)() for _ in range(8)])
    x = normal(rng, 4, 256, 64)
    weights = weights_like(rng, jax.eval_shape(model.init, jax.random.key(0), x), 0.2)
    return jax.grad(lambda weights, x: (model.apply(weights, x) ** 2).mean()), (weights, x)
