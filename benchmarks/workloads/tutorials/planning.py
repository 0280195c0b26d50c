"""Reinforcement learning: a tree search and an off-policy loss."""

import jax
import jax.numpy as jnp
import numpy as np

from workloads.common import (
    indices,
    normal,
    raw_key,
    third_party_registrar,
)

program = third_party_registrar("tutorials", "planning")


@program
def mctx_search(rng):
    """Gumbel MuZero with a small learned model. In f64, so that rounding does not choose a branch."""
    import mctx

    def search(key, states, dynamics, moves, heads):
        def expand(_, key, action, state):
            state = jnp.tanh(state @ dynamics + moves[action])
            out = state @ heads
            step = mctx.RecurrentFnOutput(
                reward=out[:, 0],
                discount=jnp.full(len(state), 0.99),
                prior_logits=out[:, 2:],
                value=out[:, 1],
            )
            return step, state

        out = states @ heads
        root = mctx.RootFnOutput(prior_logits=out[:, 2:], value=out[:, 1], embedding=states)
        policy = mctx.gumbel_muzero_policy((), key, root, expand, num_simulations=32)
        return policy.action, policy.action_weights

    weights = (rng.standard_normal(shape) / 8 for shape in ((64, 64), (18, 64), (64, 20)))
    return search, (raw_key(3), rng.standard_normal((64, 64)), *weights)


@program
def rlax_vtrace(rng):
    """The gradient of IMPALA's loss by the logits and values of 256 trajectories."""
    import rlax

    def trajectory_loss(logits, values, behaviour, actions, rewards, discounts):
        ratios = rlax.categorical_importance_sampling_ratios(logits, behaviour, actions)
        trace = rlax.vtrace_td_error_and_advantage(values[:-1], values[1:], rewards, discounts, ratios)
        mask = jnp.ones_like(rewards)
        policy = rlax.policy_gradient_loss(logits, actions, trace.pg_advantage, mask)
        return policy + 0.5 * (trace.errors**2).mean() + 0.01 * rlax.entropy_loss(logits, mask)

    gradient = jax.grad(lambda *batch: jax.vmap(trajectory_loss)(*batch).mean(), (0, 1))
    logits, behaviour = normal(rng, 2, 256, 100, 18)
    discounts = np.float32(0.99) * (rng.random((256, 100)) > 0.02)
    steps = indices(rng, 18, 256, 100), normal(rng, 256, 100), discounts
    return gradient, (logits, normal(rng, 256, 101), behaviour, *steps)
