"""Against XLA's cost analysis of the same unoptimised programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlow.hlo.cost_analysis import cost_analysis
from hlow.readers import parse


def both(function, *shapes):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return cost_analysis(parse(lowered.as_text())), lowered.cost_analysis()


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 2), "VALID")


PROGRAMS = {
    "elementwise": (lambda x, y: jnp.tanh(x) * y + jnp.sqrt(y), (7, 9), (7, 9)),
    "batched dot": (lambda x, y: jnp.einsum("bij,bkj->bik", x, y), (3, 5, 7), (3, 11, 7)),
    "softmax": (jax.nn.softmax, (12, 33)),
    "pool": (pool, (11, 8)),
    "pool's gradient": (jax.grad(lambda x: pool(x).sum()), (11, 8)),
    "loop": (lambda x: lax.fori_loop(0, 50, lambda _, y: jnp.sin(y @ x), x), (8, 8)),
    "branches": (lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: jnp.exp(x)), (8, 8)),
    "scatter": (lambda x, y: x.at[y[:, 0].astype(np.uint32)].add(y), (6, 20), (3, 20)),
    "sort": (lambda x: lax.sort(x), (5, 100)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_arithmetic_is_counted_as_by_xla(name):
    ours, theirs = both(*PROGRAMS[name])
    assert ours["flops"] > 0
    for key in "flops", "transcendentals":
        assert ours[key] == theirs.get(key, 0)


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_counts_no_padding_and_no_holes(seed):
    random = np.random.default_rng(seed)
    strides, image_spacing, kernel_spacing = random.integers(1, 4, (3, 2)).tolist()
    padding, groups = random.integers(-1, 5, (2, 2)).tolist(), int(random.integers(1, 3))

    def convolve(x, w):
        options = strides, padding, image_spacing, kernel_spacing
        return lax.conv_general_dilated(x, w, *options, feature_group_count=groups)

    ours, theirs = both(convolve, (2, 3 * groups, 13, 11), (4, 3, 3, 2))
    assert ours["flops"] == theirs.get("flops", 0)


@pytest.mark.parametrize(
    "function",
    [lambda x, y: jnp.tanh(x @ y) + x, lambda x, y: x[2:4] * y[:2], lambda x, y: jnp.concatenate([x, y])],
)
def test_traffic_has_the_keys_and_values_of_xla(function):
    ours, theirs = both(function, (16, 16), (16, 16))
    assert {key: value for key, value in ours.items() if value} == theirs


def test_a_fusion_moves_only_what_it_touches():
    costs = cost_analysis(
        parse("""HloModule m
        body {
          x = f32[1000] parameter(0)
          i = s32[] parameter(1)
          part = f32[10] dynamic-slice(x, i), dynamic_slice_sizes={10}
          twice = f32[10] add(part, part)
          ROOT r = f32[1000] dynamic-update-slice(x, twice, i)
        }
        ENTRY main {
          x = f32[1000] parameter(0)
          i = s32[] parameter(1)
          ROOT r = f32[1000] fusion(x, i), kind=kLoop, calls=body
        }""")
    )
    assert (costs["flops"], costs["bytes accessed"], costs["bytes accessed0{}"]) == (10, 84, 40)
