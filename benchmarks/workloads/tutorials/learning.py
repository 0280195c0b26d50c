"""Gradients of a recurrent network, a U-shaped one and a graph network, and the augmentation of images."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.common import (
    classification_loss,
    indices,
    kernel,
    normal,
    raw_key,
    third_party_registrar,
    weights_like,
)

program = third_party_registrar("tutorials", "learning")


def equinox_gradient(rng, make, loss):
    """The gradient of `loss(model, *data)` as a function of a list of weights, and such a list."""
    import equinox as eqx

    model = eqx.filter_eval_shape(make, jax.random.key(0))
    shapes, static = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    shapes, tree = jax.tree.flatten(shapes)
    gradient = jax.grad(lambda weights, *data: loss(eqx.combine(tree.unflatten(weights), static), *data))
    return gradient, weights_like(rng, shapes, 0.1)


@program
def equinox_gru(rng):
    import equinox as eqx

    def make(key):
        return (
            eqx.nn.Embedding(1000, 32, key=key),
            eqx.nn.GRUCell(32, 96, key=key),
            eqx.nn.Linear(96, 5, key=key),
        )

    def loss(model, sentences, classes):
        embed, cell, head = model

        def classify(tokens):
            hidden, _ = lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(96), jax.vmap(embed)(tokens))
            return head(hidden)

        return classification_loss(jax.vmap(classify)(sentences), classes)

    gradient, weights = equinox_gradient(rng, make, loss)
    return gradient, (weights, indices(rng, 1000, 32, 100), indices(rng, 5, 32))


@program
def equinox_unet(rng):
    """Equinox's layers take one image with its channels first, and `vmap` adds the batch."""
    import equinox as eqx

    def make(key):
        return {
            "enter": eqx.nn.Conv2d(1, 16, 3, padding=1, key=key),
            "pool": eqx.nn.AvgPool2d(2, 2),
            "middle": eqx.nn.Conv2d(16, 32, 3, padding=1, key=key),
            "norm": eqx.nn.GroupNorm(4, 32),
            "up": eqx.nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1, key=key),
            "leave": eqx.nn.Conv2d(32, 1, 3, padding=1, key=key),
        }

    def loss(layers, images, noise):
        def predict(image):
            fine = jax.nn.silu(layers["enter"](image))
            coarse = jax.nn.silu(layers["norm"](layers["middle"](layers["pool"](fine))))
            return layers["leave"](jnp.concatenate([fine, layers["up"](coarse)]))

        return ((jax.vmap(predict)(images + noise) - noise) ** 2).mean()

    gradient, weights = equinox_gradient(rng, make, loss)
    return gradient, (weights, normal(rng, 16, 1, 28, 28), normal(rng, 16, 1, 28, 28))


@program
def jraph_attention(rng):
    """Two layers of graph attention, on a graph the size of Cora."""
    import jraph

    def layer(graph, project, score):
        return jraph.GAT(
            attention_query_fn=lambda nodes: (nodes @ project).reshape(len(nodes), 8, -1),
            attention_logit_fn=lambda sent, received, _: jax.nn.leaky_relu(
                jnp.concatenate([sent, received], -1) @ score
            ),
            node_update_fn=lambda nodes: jax.nn.elu(nodes).reshape(len(nodes), -1),
        )(graph)

    def loss(weights, nodes, senders, receivers, classes):
        counts = jnp.array([len(nodes)]), jnp.array([len(senders)])
        graph = jraph.GraphsTuple(nodes, None, receivers, senders, None, *counts)
        *layers, head = weights
        for pair in layers:
            graph = layer(graph, *pair)
        return classification_loss(graph.nodes @ head, classes)

    weights = [(kernel(rng, width, 64), kernel(rng, 16, 1)) for width in (128, 64)] + [kernel(rng, 64, 7)]
    edges = indices(rng, 2708, 2, 13_264)
    return jax.grad(loss), (weights, normal(rng, 2708, 128), *edges, indices(rng, 7, 2708))


@program
def pix_augment(rng):
    import dm_pix as pix

    def augment(key, image):
        crop, flip, angle, hue, contrast = jax.random.split(key, 5)
        image = pix.rotate(image, jax.random.uniform(angle, minval=-0.3, maxval=0.3))
        image = pix.random_flip_left_right(flip, pix.random_crop(crop, image, (96, 96, 3)))
        image = pix.random_contrast(contrast, pix.random_hue(hue, image, 0.1), 0.8, 1.2)
        return pix.gaussian_blur(image, sigma=1.0, kernel_size=5)

    def batch(key, images):
        return jax.vmap(augment)(jax.random.split(key, len(images)), images)

    return batch, (raw_key(2), rng.random((16, 128, 128, 3), np.float32))
