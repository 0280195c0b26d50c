"""A spectral fluid solver, rigid transforms and splines."""

import jax
import jax.numpy as jnp
import numpy as np

from workloads.common import (
    indices,
    normal,
    third_party_registrar,
)

program = third_party_registrar("tutorials", "science")


@program
def exponax_vorticity(rng):
    """Twenty steps of two-dimensional Navier-Stokes, by a pseudo-spectral exponential integrator."""
    import exponax

    stepper = exponax.stepper.NavierStokesVorticity(2, 1.0, 128, 0.01, diffusivity=1e-3)
    return exponax.repeat(stepper, 20), (normal(rng, 1, 128, 128),)


@program
def jaxlie_pose_graph(rng):
    """The residuals of a pose graph on SE(3), and their Jacobians on the manifold."""
    from jaxlie import SE3

    def edge(start, end, measured):
        def residual(nudges):
            first, second = SE3.exp(start) @ SE3.exp(nudges[0]), SE3.exp(end) @ SE3.exp(nudges[1])
            return (SE3.exp(measured).inverse() @ first.inverse() @ second).log()

        return residual(jnp.zeros((2, 6))), jax.jacfwd(residual)(jnp.zeros((2, 6)))

    def linearise(poses, starts, ends, measured):
        return jax.vmap(edge)(poses[starts], poses[ends], measured)

    poses, measured = normal(rng, 1000, 6, std=0.3), normal(rng, 5000, 6, std=0.3)
    return linearise, (poses, *indices(rng, 1000, 2, 5000), measured)


@program
def interpax_bicubic(rng):
    import interpax

    def resample(at_x, at_y, x, y, table):
        return interpax.interp2d(at_x, at_y, x, y, table, method="cubic")

    x, y = (np.linspace(0, 1, knots, dtype=np.float32) for knots in (200, 300))
    return resample, (*rng.random((2, 100_000), np.float32), x, y, normal(rng, 200, 300))
