"""Programs bound by the multiply-add units."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.common import (
    attention,
    convolve,
    grouped_attention,
    kernel,
    lower_triangle,
    normal,
    registrars,
    with_gradients,
)

first, second = registrars("dense")


@first
def matmul_1024(rng):
    return jnp.matmul, (normal(rng, 1024, 1024), normal(rng, 1024, 1024))


@first
def gram_f64(rng):
    return lambda x, y: x.T @ y, tuple(rng.standard_normal((1500, columns)) for columns in (500, 700))


@first
def small_matmuls(rng):
    return jnp.matmul, (normal(rng, 4096, 12, 12), normal(rng, 4096, 12, 12))


@first
def conv_3x3(rng):
    inputs = normal(rng, 8, 56, 56, 64), kernel(rng, 3, 3, 64, 64)
    return lambda x, filters: jax.nn.relu(convolve(x, filters)), inputs


@first
def attention_1024(rng):
    inputs = tuple(normal(rng, 1024, 8, 64) for _ in range(3))
    return lambda *qkv: attention(*qkv, lower_triangle(qkv[0].shape[0])), inputs


@second
def odd_matmul(rng):
    return lambda x, y: x @ y.T, (normal(rng, 701, 933), normal(rng, 515, 933))


@second
def tall_matmuls(rng):
    return lambda x, y: (x @ y, x.T @ x), (normal(rng, 60_001, 37), normal(rng, 37, 11))


@second
def matmul_bf16(rng):
    return jnp.matmul, tuple(normal(rng, *shape).astype(jnp.bfloat16) for shape in ((500, 900), (900, 650)))


@second
def matmul_f16(rng):
    return jnp.matmul, tuple(normal(rng, 6, *shape).astype(np.float16) for shape in ((200, 310), (310, 170)))


@second
def matmul_int8(rng):
    inputs = tuple(rng.integers(-128, 128, shape, np.int8) for shape in ((250, 700), (700, 380)))
    return lambda x, y: jnp.matmul(x, y, preferred_element_type=np.int32), inputs


@second
def matrix_vector(rng):
    return lambda a, x, y: a.T @ (a @ x - y), (normal(rng, 3001, 2003), normal(rng, 2003), normal(rng, 3001))


@second
def conv_nchw_strided_grad(rng):
    def layer(x, filters):
        return convolve(x, filters, 2, ("NCHW", "OIHW", "NCHW"))

    return with_gradients(layer), (
        normal(rng, 6, 24, 45, 45),
        normal(rng, 40, 24, 5, 5),
        normal(rng, 6, 40, 23, 23),
    )


@second
def conv_dilated_grouped(rng):
    def layers(x, wide, grouped):
        return convolve(jax.nn.relu(convolve(x, wide, rhs_dilation=(3, 3))), grouped, feature_group_count=4)

    return layers, (normal(rng, 2, 65, 65, 40), kernel(rng, 3, 3, 40, 48), kernel(rng, 3, 3, 12, 96))


@second
def depthwise_pool_grad(rng):
    def layer(x, filters):
        x = convolve(x, filters, feature_group_count=24)
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") / 9

    return with_gradients(layer), (
        normal(rng, 4, 37, 37, 24),
        kernel(rng, 3, 3, 1, 24),
        normal(rng, 4, 19, 19, 24),
    )


@second
def grouped_query_attention(rng):
    inputs = tuple(normal(rng, 777, heads, 48) for heads in (12, 3, 3))
    return lambda *qkv: grouped_attention(*qkv, lower_triangle(qkv[0].shape[0])), inputs
