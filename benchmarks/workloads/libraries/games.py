"""Board games, which are all integers and look-ups."""

import jax
import jax.numpy as jnp
from jax import lax

from workloads.common import raw_keys, third_party_registrar

program = third_party_registrar("libraries", "game")


@program
def pgx_chess(rng):
    """Eight random legal moves on each of 32 boards."""
    import pgx

    env = pgx.make("chess")

    def move(state, key):
        legal = state.legal_action_mask
        score = jnp.where(legal, jax.random.bits(key, legal.shape) | 1, 0)
        return env.step(state, jnp.argmax(score), key), None

    def game(key):
        state = lax.scan(move, env.init(key), jax.random.split(key, 8))[0]
        return state.observation, state.legal_action_mask, state.terminated

    return jax.vmap(game), (raw_keys(rng, 32),)
