"""Whole convolutional networks, and a perceptron."""

import jax
import jax.numpy as jnp
from jax import lax

from workloads.common import (
    classification_loss,
    convolve,
    indices,
    kernel,
    max_pool,
    normal,
    registrars,
    scale_and_shift,
)

first, second = registrars("model")


def unit_weights(rng, window, inputs, outputs):
    return kernel(rng, window, window, inputs, outputs), *scale_and_shift(rng, outputs)


def unit(x, weights, stride=1, **more):
    """A convolution, then batch norm as it is at inference."""
    filters, scale, shift = weights
    return convolve(x, filters, stride, **more) * scale + shift


@first
def resnet50(rng):
    def classify(stem, stages, head, image):
        x = max_pool(jax.nn.relu(unit(image, stem, 2)), 3, 2)
        for level, stage in enumerate(stages):
            for block in stage:
                stride = 2 if level and "project" in block else 1
                h = jax.nn.relu(unit(x, block["squeeze"]))
                h = unit(jax.nn.relu(unit(h, block["spatial"], stride)), block["expand"])
                x = jax.nn.relu(h + (unit(x, block["project"], stride) if "project" in block else x))
        return x.mean((1, 2)) @ head

    def bottleneck(inputs, inner):
        sizes = {"squeeze": (1, inputs, inner), "spatial": (3, inner, inner), "expand": (1, inner, 4 * inner)}
        if inputs != 4 * inner:
            sizes["project"] = 1, inputs, 4 * inner
        return {name: unit_weights(rng, *size) for name, size in sizes.items()}

    stages = [
        [bottleneck(4 * inner if n else inputs, inner) for n in range(depth)]
        for inputs, inner, depth in ((64, 64, 3), (256, 128, 4), (512, 256, 6), (1024, 512, 3))
    ]
    return classify, (
        unit_weights(rng, 7, 3, 64),
        stages,
        kernel(rng, 2048, 1000),
        normal(rng, 1, 224, 224, 3),
    )


@first
def cnn_train(rng):
    def loss(model, x, classes):
        for filters in model[:-1]:
            x = max_pool(jax.nn.silu(convolve(x, filters)), 2, 2)
        return classification_loss(x.reshape(x.shape[0], -1) @ model[-1], classes)

    shapes = (3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 64), (1024, 10)
    model = [kernel(rng, *shape) for shape in shapes]
    return jax.value_and_grad(loss), (model, normal(rng, 32, 32, 32, 3), indices(rng, 10, 32))


@first
def mlp_train(rng):
    def loss(model, x, classes):
        for depth, (matrix, bias) in enumerate(model):
            x = (jnp.tanh(x) if depth else x) @ matrix + bias
        return classification_loss(x, classes)

    sizes = 784, 128, 128, 10
    model = [(kernel(rng, m, n), normal(rng, n, std=0.1)) for m, n in zip(sizes, sizes[1:])]
    return jax.value_and_grad(loss), (model, normal(rng, 64, 784), indices(rng, 10, 64))


@second
def mobilenet(rng):
    widths, strides = (16, 24, 24, 40, 40, 80, 80, 112), (2, 1, 2, 1, 2, 1, 1)

    def classify(stem, blocks, head, images):
        x = jax.nn.hard_swish(unit(images, stem, 2))
        for (expand, depthwise, project), stride in zip(blocks, strides):
            h = jax.nn.relu6(unit(x, expand))
            h = unit(jax.nn.relu6(unit(h, depthwise, stride, feature_group_count=h.shape[-1])), project)
            x = x + h if x.shape == h.shape else h
        return x.mean((1, 2)) @ head

    blocks = [
        [unit_weights(rng, *size) for size in ((1, m, 6 * m), (3, 1, 6 * m), (1, 6 * m, n))]
        for m, n in zip(widths, widths[1:])
    ]
    return classify, (unit_weights(rng, 3, 3, 16), blocks, kernel(rng, 112, 101), normal(rng, 2, 150, 150, 3))


@second
def unet(rng):
    def segment(down, up, x):
        skips = []
        for filters in down:
            skips.append(jax.nn.relu(convolve(x, filters)))
            x = max_pool(skips[-1], 2, 2)
        for enlarge, mix in up:
            x = lax.conv_transpose(x, enlarge, (2, 2), "SAME")
            x = jax.nn.relu(convolve(jnp.concatenate([x, skips.pop()], -1), mix))
        return jax.nn.softmax(x)

    down = [kernel(rng, 3, 3, m, n) for m, n in ((1, 20), (20, 40), (40, 80))]
    up = [(kernel(rng, 2, 2, m, n), kernel(rng, 3, 3, 2 * n, n)) for m, n in ((80, 80), (80, 40), (40, 20))]
    return segment, (down, up, normal(rng, 1, 136, 104, 1))
