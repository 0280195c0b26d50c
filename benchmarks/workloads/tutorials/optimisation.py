"""Optimal transport, least squares and a quasi-Newton method. Each takes a fixed number of steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.common import (
    classification_loss,
    normal,
    third_party_registrar,
)

program = third_party_registrar("tutorials", "optimisation")


@program
def ott_sinkhorn(rng):
    """The cost of moving one cloud of points to another, and its gradient by the points."""
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    def cost(source, target):
        geometry = PointCloud(source, target, epsilon=0.1)
        return linear.solve(geometry, min_iterations=30, max_iterations=30).reg_ot_cost

    return jax.value_and_grad(cost), (normal(rng, 600, 3), 1 + normal(rng, 700, 3))


@program
def optimistix_curve_fit(rng):
    """Levenberg-Marquardt on each of 64 spectra, for a peak on a sloping background."""
    import optimistix

    x = np.linspace(-3, 3, 200)

    def peak(parameters, exp):
        height, centre, width, level, slope = parameters
        return height * exp(-(((x - centre) / width) ** 2)) + level + slope * x

    def residuals(parameters, measured):
        return peak(parameters, jnp.exp) - measured

    def fit(measured):
        solver, guess = optimistix.LevenbergMarquardt(rtol=0, atol=0), jnp.array([1.0, 0, 1, 0, 0])
        return optimistix.least_squares(residuals, solver, guess, measured, max_steps=6, throw=False).value

    truths = np.array([2, 0, 1, 0.5, 0]) + rng.uniform(-0.4, 0.4, (64, 5))
    spectra = np.stack([peak(truth, np.exp) for truth in truths])
    return jax.vmap(fit), (spectra + 0.05 * rng.standard_normal(spectra.shape),)


@program
def optax_lbfgs(rng):
    """Multinomial logistic regression, with the default zoom line search."""
    import optax

    def fit(weights, features, classes):
        def loss(weights):
            return classification_loss(features @ weights, classes) + 1e-3 * (weights**2).sum()

        solver, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

        def step(_, carry):
            weights, state = carry
            value, grad = evaluate(weights, state=state)
            updates, state = solver.update(grad, state, weights, value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(weights, updates), state

        return lax.fori_loop(0, 15, step, (weights, solver.init(weights)))[0]

    features = rng.standard_normal((4000, 100))
    classes = (features @ rng.standard_normal((100, 10))).argmax(1).astype(np.int32)
    return fit, (np.zeros((100, 10)), features, classes)
