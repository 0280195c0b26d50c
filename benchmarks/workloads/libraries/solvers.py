"""Differential equations and a sparse linear system."""

import jax
import jax.numpy as jnp
import numpy as np

from workloads.common import third_party_registrar

program = third_party_registrar("libraries", "solver")


@program
def diffrax_stiff(rng):
    import diffrax

    def robertson(t, y, k):
        return jnp.stack(
            [
                -k[0] * y[0] + k[2] * y[1] * y[2],
                k[0] * y[0] - k[1] * y[1] ** 2 - k[2] * y[1] * y[2],
                k[1] * y[1] ** 2,
            ]
        )

    def solve(k):
        controller = diffrax.PIDController(rtol=1e-8, atol=1e-8)
        term, solver, start = diffrax.ODETerm(robertson), diffrax.Kvaerno5(), jnp.array([1.0, 0, 0])
        return diffrax.diffeqsolve(
            term, solver, 0.0, 100.0, 2e-4, start, k, stepsize_controller=controller, throw=False
        ).ys

    return jax.vmap(solve), (np.array([0.04, 3e7, 1e4]) * rng.uniform(0.9, 1.1, (32, 3)),)


@program
def diffrax_control(rng):
    """Optimal control: the gradient of a path's cost by the samples of its interpolated input."""
    import diffrax

    def cost(controls):
        signal = diffrax.LinearInterpolation(jnp.linspace(0, 1, len(controls)), controls)
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(signal.evaluate(t)) - y)
        ys = diffrax.diffeqsolve(
            term, diffrax.Heun(), 0.0, 1.0, 1 / 512, jnp.zeros(32), max_steps=512, throw=False
        ).ys
        return (ys**2).sum()

    return jax.grad(cost), (rng.standard_normal((4000, 32)),)


@program
def sparse_cg(rng):
    import scipy.sparse
    from jax.experimental import sparse

    line = scipy.sparse.diags([-1.0, 2.1, -1.0], [-1, 0, 1], (200, 200))
    matrix = scipy.sparse.kronsum(line, line).tocoo()

    def solve(data, positions, b):
        operator = sparse.BCOO((data, positions), shape=matrix.shape)
        return jax.scipy.sparse.linalg.cg(lambda x: operator @ x, b, tol=0, maxiter=50)[0]

    positions = np.stack([matrix.row, matrix.col], 1).astype(np.int32)
    return solve, (matrix.data, positions, rng.standard_normal(40_000))
