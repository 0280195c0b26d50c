"""Programs of any length, as Python's loops make them. Each gives a function and its arguments' shapes."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

KINDS = {}


def kind(make):
    KINDS[make.__name__] = make
    return make


def array(*dims):
    return jax.ShapeDtypeStruct(dims, np.float32)


def repeated(step, count):
    """The function that takes x = step(x, i, *others) for each i."""

    def function(x, *others):
        for i in range(count):
            x = step(x, i, *others)
        return x

    return function


def gradient_of_total(function):
    return jax.grad(lambda *xs: function(*xs).sum())


@kind
def chain(n):
    return repeated(lambda x, i, y: jnp.tanh(x) * y + 0.5, n), [array(4096)] * 2


@kind
def polynomial(n):
    """Every step has a constant of its own."""
    return repeated(lambda total, i, x: total * x + 1 / (i + 2), n), [array(4096)] * 2


@kind
def irregular_chain(n):
    """No stretch repeats, and eight values are live throughout."""

    def function(*values):
        rng, values = random.Random(0), list(values)
        for i in range(n):
            op = rng.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum])
            values[i % 8] = op(values[i % 8], values[(i + rng.randrange(1, 8)) % 8])
        return values

    return function, [array(4096)] * 8


@kind
def gradient_of_chain(n):
    return gradient_of_total(chain(n)[0]), [array(4096)] * 2


@kind
def scalar_steps(n):
    def step(state, i):
        position, speed = state
        return position + 0.01 * speed, speed - 0.01 * jnp.sin(position)

    return repeated(step, n), [(array(), array())]


@kind
def stencil_steps(n):
    return repeated(lambda x, i: x + 0.1 * jnp.pad(x[2:] + x[:-2] - 2 * x[1:-1], 1), n), [array(4096)]


@kind
def sum_of_arguments(n):
    return lambda *xs: sum(xs), [array(512)] * n


@kind
def many_results(n):
    return lambda xs, gs: [x - 0.1 * g for x, g in zip(xs, gs)], [[array(64, 8)] * n] * 2


@kind
def many_readers(n):
    return lambda x: [jnp.sum(jnp.abs(x - i)) for i in range(n)], [array(4096)]


@kind
def sum_of_rows(n):
    return lambda x: sum(jnp.sin(x[i]).sum() * i for i in range(n)), [array(n, 512)]


@kind
def gradient_of_rows(n):
    return jax.grad(sum_of_rows(n)[0]), [array(n, 512)]


@kind
def gradient_of_columns(n):
    return jax.grad(lambda x: sum(jnp.sin(x[:, i]).sum() * i for i in range(n))), [array(64, n)]


@kind
def gradient_of_elements(n):
    return jax.grad(lambda x: sum(x[i] * x[i + 1] for i in range(n))), [array(n + 1)]


@kind
def gradient_of_windows(n):
    """They overlap, and have a stride."""
    return jax.grad(lambda x: sum(jnp.sin(x[i : i + 6 : 2]).sum() for i in range(n))), [array(n + 6, 64)]


@kind
def set_rows(n):
    return repeated(lambda x, i: x.at[i + 1].set(jnp.tanh(x[i])), n), [array(n + 1, 64)]


@kind
def add_to_elements(n):
    return repeated(lambda x, i, y: x.at[i].add(y[i] * x[i // 2]), n), [array(n)] * 2


@kind
def finite_differences(n):
    """Every update starts from the same array."""
    return lambda x: [(x.at[i].add(1e-3) ** 2).sum() for i in range(n)], [array(n + 64)]


@kind
def stack(n):
    return lambda x: jnp.stack([jnp.sin(x * i) for i in range(n)]), [array(512)]


@kind
def concatenate(n):
    return lambda *xs: jnp.concatenate([2 * x for x in xs]), [array(1 + 7 * i % 23) for i in range(n)]


@kind
def append(n):
    return repeated(lambda x, i: jnp.concatenate([x, jnp.cos(x[-1:])]), n), [array(1, 16)]


@kind
def layers(n):
    def function(x, weights):
        for w in weights:
            x = x + jnp.tanh(x @ w)
            x = x * lax.rsqrt((x * x).mean(-1, keepdims=True))
        return x

    return function, [array(32, 64), [array(64, 64)] * n]


@kind
def gradient_of_layers(n):
    function, shapes = layers(n)
    return jax.grad(lambda x, weights: function(x, weights).sum(), 1), shapes


@kind
def gradient_of_recurrence(n):
    def loss(w, inputs):
        states = [inputs[0]]
        for i in range(n):
            states.append(jnp.tanh(states[-1] @ w + inputs[i]))
        return (jnp.stack(states) ** 2).sum()

    return jax.grad(loss, (0, 1)), [array(32, 32), array(n, 8, 32)]


@kind
def checkpointed_layers(n):
    layer = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))
    loss = repeated(lambda x, i, weights: layer(x, weights[i]), n)
    return jax.grad(lambda x, weights: loss(x, weights).sum(), 1), [array(32, 64), [array(64, 64)] * n]


@kind
def long_attention(n):
    """Its scores are made in strips."""
    return repeated(lambda x, i: x + jax.nn.softmax(x @ x.T) @ x, n), [array(16384, 64)]


@kind
def convolutions(n):
    def step(x, i, filters):
        return jax.nn.relu(lax.conv(x, filters[i], (1, 1), "SAME"))

    return repeated(step, n), [array(1, 16, 32, 32), [array(16, 16, 3, 3)] * n]


@kind
def random_walk(n):
    def step(x, i, key):
        return x + jax.random.uniform(jax.random.fold_in(key, i), x.shape)

    return repeated(step, n), [array(256), jax.ShapeDtypeStruct((2,), np.uint32)]


@kind
def loops(n):
    def step(x, i):
        return lax.while_loop(lambda x: x[0] < i, lambda x: x * x + 1, x)

    return repeated(step, n), [array(256)]


@kind
def branches(n):
    return repeated(lambda x, i: lax.cond(x[0] > i, jnp.sin, jnp.cumsum, x), n), [array(256)]


@kind
def wide_loop(n):
    def trip(i, xs):
        return [x * y + 1 for x, y in zip(xs, xs[1:] + xs[:1])]

    return lambda xs: lax.fori_loop(0, 100, trip, xs), [[array(64)] * n]
