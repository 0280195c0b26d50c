"""The register of programs, random inputs, and layers that several programs use."""

import functools
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SETS = {"first": {}, "second": {}, "libraries": {}, "tutorials": {}}


def registrar(set_name, group):
    """A decorator that enters a builder in a set."""

    def enter(build):
        SETS[set_name][build.__name__] = group, build
        return build

    return enter


def registrars(group):
    return registrar("first", group), registrar("second", group)


def third_party_registrar(set_name, group):
    """For builders that import a library. Its settings wait for the call, to leave the other sets alone."""

    def enter(build):
        @functools.wraps(build)
        def configured(rng):
            # Equinox raises through a callback, which `hlow.compile` refuses.
            os.environ["EQX_ON_ERROR"] = "off"
            # Otherwise the libraries' tables become extra parameters.
            jax.config.update("jax_embedded_constants_max_bytes", 2**30)
            return build(rng)

        return registrar(set_name, group)(configured)

    return enter


def normal(rng, *shape, std=1.0):
    return np.float32(std) * rng.standard_normal(shape, np.float32)


def kernel(rng, *shape):
    """Weights that keep the variance of their input; outputs are the last axis."""
    return normal(rng, *shape, std=1 / math.sqrt(math.prod(shape[:-1])))


def indices(rng, limit, *shape):
    return rng.integers(0, limit, shape, np.int32)


def scale_and_shift(rng, width):
    return 1 + normal(rng, width, std=0.1), normal(rng, width, std=0.1)


def raw_key(seed):
    return np.array([0, seed], np.uint32)


def raw_keys(rng, *shape):
    return rng.integers(0, 2**32, (*shape, 2), np.uint32)


def weights_like(rng, shapes, std):
    """Weights for a tree of shapes, without running a library's initialisers."""
    return jax.tree.map(lambda leaf: normal(rng, *leaf.shape, std=std).astype(leaf.dtype), shapes)


def with_gradients(function):
    """The pullback of `function`, taking the cotangent as the last argument."""
    return lambda *values: jax.vjp(function, *values[:-1])[1](values[-1])


def layer_norm(x, scale, shift):
    x = x - x.mean(-1, keepdims=True)
    variance = (x**2).mean(-1, keepdims=True)
    return x * lax.rsqrt(variance + 1e-5) * scale + shift


def rms_norm(x, scale, epsilon=1e-6):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale


def rotate(x, positions, base=10_000):
    """Rotary embedding of x[..., position, head, feature]."""
    half = x.shape[-1] // 2
    angle = positions[:, None, None] * base ** (-jnp.arange(half) / half)
    low, high, cos, sin = x[..., :half], x[..., half:], jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def convolve(x, filters, stride=1, layout=("NHWC", "HWIO", "NHWC"), **more):
    return lax.conv_general_dilated(x, filters, (stride,) * 2, "SAME", dimension_numbers=layout, **more)


def max_pool(x, window, stride):
    return lax.reduce_window(x, -np.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), "SAME")


def lower_triangle(size):
    return jnp.tril(jnp.ones((size, size), bool))


def attention(queries, keys, values, mask=None):
    logits = jnp.einsum("...tnf,...snf->...nts", queries, keys) * queries.shape[-1] ** -0.5
    weights = jax.nn.softmax(logits if mask is None else jnp.where(mask, logits, -1e9))
    return jnp.einsum("...nts,...snf->...tnf", weights, values)


def grouped_attention(queries, keys, values, mask):
    """Each head of keys and values serves several heads of queries."""
    length, _, features = queries.shape
    grouped = queries.reshape(length, keys.shape[1], -1, features)
    logits = jnp.einsum("tngf,snf->ngts", grouped, keys) / math.sqrt(features)
    weights = jax.nn.softmax(jnp.where(mask, logits, -np.inf))
    return jnp.einsum("ngts,snf->tngf", weights, values).reshape(length, -1)


def classification_loss(logits, classes):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), classes[..., None], axis=-1)
    return -picked.mean()
