"""Probabilistic models and Gaussian processes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.common import indices, normal, third_party_registrar

program = third_party_registrar("libraries", "inference")


@program
def numpyro_svi(rng):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model(county, floor, counts):
        mean = numpyro.sample("mean", dist.Normal())
        spread = numpyro.sample("spread", dist.HalfNormal())
        slope = numpyro.sample("slope", dist.Normal())
        shape = numpyro.sample("shape", dist.Gamma(2.0, 1.0))
        with numpyro.plate("counties", 85):
            level = numpyro.sample("level", dist.Normal(mean, spread))
        with numpyro.plate("houses", len(county)):
            rate = jnp.exp(level[county] + slope * floor)
            numpyro.sample("counts", dist.NegativeBinomial2(rate, shape), obs=counts)

    data = indices(rng, 85, 2000), normal(rng, 2000), rng.poisson(3, 2000).astype(np.int32)
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    start = svi.init(jax.random.PRNGKey(0), *data)

    def fit(*data):
        state, losses = lax.scan(lambda s, _: svi.update(s, *data), start, length=200)
        return svi.get_params(state), losses

    return fit, data


@program
def numpyro_state_space(rng):
    """The gradient that NUTS takes, for a model with group effects looked up inside `scan`."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.contrib.control_flow import scan
    from numpyro.infer.util import log_density

    def model(player, score):
        skill = numpyro.sample("skill", dist.Normal().expand([4000]).to_event())

        def game(form, row):
            numpyro.sample("score", dist.Normal(form + skill[row[0]]), obs=row[1])
            return 0.9 * form + 0.1 * (row[1] - skill[row[0]]), None

        scan(game, 0.0, (player, score))

    def density(skill, *data):
        return log_density(model, data, {}, {"skill": skill})[0]

    return jax.grad(density), (normal(rng, 4000), indices(rng, 4000, 250_000), normal(rng, 250_000))


@program
def tinygp_quasisep(rng):
    from tinygp import GaussianProcess, kernels

    def loss(theta, t, y):
        scale = jnp.exp(theta)
        kernel = kernels.quasisep.SHO(scale[0], 1 + scale[1]) + kernels.quasisep.Matern32(scale[2])
        return -GaussianProcess(kernel, t, diag=scale[3], assume_sorted=True).log_probability(y)

    t = np.sort(rng.uniform(0, 1000, 10_000))
    return jax.value_and_grad(loss), (
        rng.standard_normal(4) * 0.1,
        t,
        np.sin(t) + rng.standard_normal(10_000),
    )
