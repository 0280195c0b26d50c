"""Samples a Bayesian logistic regression with NumPyro's NUTS.

JAX_PLATFORMS=hlow python examples/jax/nuts.py [SAMPLES [CHAINS]]
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def model(features, outcomes):
    scale = numpyro.sample("scale", dist.HalfNormal(2.0))
    weights = numpyro.sample("weights", dist.Normal(0.0, scale).expand([features.shape[1]]))
    numpyro.sample("outcomes", dist.Bernoulli(logits=features @ weights), obs=outcomes)


random = np.random.default_rng(0)
features = random.standard_normal((10_000, 12), np.float32)
outcomes = random.random(len(features)) < 1 / (1 + np.exp(-features @ np.linspace(-1, 1, 12)))

count = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
chains = int(sys.argv[2]) if len(sys.argv) > 2 else 1
numpyro.set_host_device_count(chains)  # Each chain then runs on a device of its own.
sampler = MCMC(NUTS(model), num_warmup=500, num_samples=count, num_chains=chains, progress_bar=False)
sampler.run(jax.random.key(0), features, outcomes.astype(np.float32))
weights = sampler.get_samples()["weights"]
print("posterior means", *(f"{x:.4f}" for x in np.mean(weights, axis=0)))
print("posterior deviations", *(f"{x:.4f}" for x in np.std(weights, axis=0)))
