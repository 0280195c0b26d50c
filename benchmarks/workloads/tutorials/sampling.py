"""Markov chains and particles, from BlackJAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.common import (
    indices,
    normal,
    raw_key,
    third_party_registrar,
)

program = third_party_registrar("tutorials", "sampling")


def logistic_regression(features, labels):
    def log_density(weights):
        logits = features @ weights
        return (labels * logits - jax.nn.softplus(logits)).sum() - 0.5 * weights @ weights

    return log_density


@program
def blackjax_hmc(rng):
    """In f64, so that rounding does not decide whether a proposal is accepted."""
    import blackjax

    def chain(key, start, features, labels):
        sampler = blackjax.hmc(logistic_regression(features, labels), 0.02, jnp.ones(25), 10)

        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return lax.scan(step, sampler.init(start), jax.random.split(key, 50))[1]

    def chains(key, starts, *data):
        return jax.vmap(chain, (0, 0, None, None))(jax.random.split(key, len(starts)), starts, *data)

    data = rng.standard_normal((1000, 25)), rng.integers(0, 2, 1000).astype(float)
    return chains, (raw_key(1), 0.1 * rng.standard_normal((4, 25)), *data)


@program
def blackjax_svgd(rng):
    """Stein variational gradient descent: a kernel between all pairs, with the median as its bandwidth."""
    import blackjax
    import optax

    def transport(particles, features, labels):
        method = blackjax.svgd(jax.grad(logistic_regression(features, labels)), optax.sgd(0.05))
        start = method.init(particles, {"length_scale": jnp.float32(1)})
        return lax.fori_loop(0, 10, lambda _, state: method.step(state), start).particles

    return transport, (normal(rng, 200, 10), normal(rng, 500, 10), indices(rng, 2, 500).astype(np.float32))
