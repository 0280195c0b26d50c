"""Rigid bodies, an equivariant network and an open quantum system."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from workloads.common import indices, normal, third_party_registrar, weights_like

program = third_party_registrar("libraries", "physics")


@program
def mjx_humanoid(rng):
    import mujoco
    from mujoco import mjx

    description = Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"
    host = mujoco.MjModel.from_xml_path(str(description))
    model, blank = mjx.put_model(host), mjx.make_data(host)

    def step(qpos, qvel, ctrl):
        data = mjx.step(model, blank.replace(qpos=qpos, qvel=qvel, ctrl=ctrl))
        return data.qpos, data.qvel

    qpos = host.qpos0.astype(np.float32) + normal(rng, 64, host.nq, std=0.01)
    return jax.vmap(step), (qpos, normal(rng, 64, host.nv, std=0.1), normal(rng, 64, host.nu, std=0.1))


@program
def e3nn_convolution(rng):
    import e3nn_jax as e3nn

    irreps = e3nn.Irreps("16x0e + 16x1o + 8x2e")
    linear = e3nn.flax.Linear(irreps)

    def energy(weights, position, features, senders, receivers):
        edges = e3nn.IrrepsArray("1o", position[receivers] - position[senders])
        harmonics = e3nn.spherical_harmonics([1, 2], edges, normalize=True)
        sent = e3nn.IrrepsArray(irreps, features)[senders]
        messages = e3nn.tensor_product(sent, harmonics, filter_ir_out=irreps)
        gathered = e3nn.scatter_sum(messages, dst=receivers, output_size=len(position))
        return (linear.apply(weights, gathered).array ** 2).mean()

    product = e3nn.tensor_product(irreps, "1o + 2e", filter_ir_out=irreps)
    weights = weights_like(
        rng, jax.eval_shape(linear.init, jax.random.key(0), e3nn.zeros(product, (1,))), 1.0
    )
    senders = indices(rng, 200, 4000)
    receivers = (senders + rng.integers(1, 200, 4000, np.int32)) % 200
    return jax.grad(energy, (0, 1)), (
        weights,
        normal(rng, 200, 3),
        normal(rng, 200, irreps.dim),
        senders,
        receivers,
    )


@program
def dynamiqs_mesolve(rng):
    precision = jax.config.jax_default_matmul_precision
    import dynamiqs as dq

    # The import changes this for every later program.
    jax.config.update("jax_default_matmul_precision", precision)

    def photons(drive):
        a = dq.destroy(32)
        hamiltonian = 0.5 * a.dag() @ a + 0.05 * a.dag() @ a.dag() @ a @ a + drive * (a + a.dag())
        start, times = dq.coherent(32, 1.0), jnp.linspace(0, 2, 21)
        result = dq.mesolve(hamiltonian, [0.5 * a], start, times, exp_ops=[a.dag() @ a], progress_meter=False)
        return result.expects.real

    return jax.vmap(photons), (rng.uniform(0.1, 1, 4).astype(np.float32),)
