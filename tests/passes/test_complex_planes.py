"""Complex arrays that are only moved stay in two parts, unless something needs them whole."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support.decisions import AVX512, Decisions

import hlow
from hlow.hlo import ops
from hlow.hlo.shapes import leaves

Z = np.random.default_rng(0).standard_normal((24, 32, 2), np.float32).view(np.complex64)[..., 0]


def complex_variables(function):
    """How many each loop has. Also checks the result."""
    got = hlow.compile(jax.jit(function).lower(Z))(Z)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(function(Z)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)
    loops = [node for node in Decisions(function, Z, machine=AVX512).module.nodes if node.op is ops.WHILE]
    return [sum(leaf.dtype.is_complex for leaf in leaves(loop.shape)) for loop in loops]


def moved(z, row):
    z = lax.cond(row[0].real > 0, lambda z: jnp.roll(z, 1, 0) * 1j, lambda z: jnp.full_like(z, 2 - 1j), z)
    picks = jnp.argsort(row.real[:5])
    z = z.at[picks].add(row).at[picks + 7].set(row / 3)
    return jnp.pad(z[1:], [(0, 1), (0, 0)], constant_values=1j).at[2].set(row * z[0]) / 2


def test_loops_and_branches_carry_the_parts():
    assert complex_variables(lambda z: lax.scan(lambda z, row: (moved(z, row), z[3]), jnp.fft.fft(z), z)) == [
        0
    ]


def test_what_each_trip_transforms_stays_whole():
    def step(state, _):
        wave, phase = state
        return (jnp.fft.fft(wave * phase / 8), phase * 1j), None

    assert complex_variables(lambda z: lax.scan(step, (z, z[0] * 0 + 1), length=20)[0]) == [1]
