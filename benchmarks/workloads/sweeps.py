"""Programs with one free size, `n`, for sweep.py.

Every list of sizes spans a factor of 1,000 or more in work. Powers of two alternate with odd numbers, most of
them prime, which fill no vector or tile.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads.common import attention, convolve, indices, kernel, layer_norm, normal, with_gradients


@dataclass(frozen=True)
class Sweep:
    shapes: str  # for the reader
    function: Callable
    inputs: Callable  # from a generator and n
    sizes: tuple[int, ...]
    work: Callable[[int], float]
    unit: str = "element"
    rest: float = 0  # seconds between turns, where XLA calls OpenBLAS, whose idle threads go on spinning

    def builder(self, n):
        return lambda rng: (self.function, self.inputs(rng, n))


LENGTHS = 1024, 4099, 16_384, 65_537, 262_144, 1_000_003, 2_097_152, 4_194_301
SIDES = 32, 61, 128, 251, 512, 1021, 1024, 2039, 2048
MATRIX_SIDES = 16, 31, 64, 127, 256, 509, 512, 1021, 1024
WIDTHS = 2, 3, 8, 17, 64, 251, 1024, 4099
SEQUENCES = 16, 37, 64, 127, 256, 509, 1024, 1531
ROW_COUNTS = 128, 509, 2048, 8191, 32_768, 65_537, 131_072
TABLE_ROWS = 10_007


def of_vector(function, sizes=LENGTHS):
    return Sweep("[n]", function, lambda rng, n: (normal(rng, n),), sizes, lambda n: n)


def of_square(function):
    return Sweep("[n, n]", function, lambda rng, n: (normal(rng, n, n),), SIDES, lambda n: n * n)


def of_rows(function, rows=1000, widths=WIDTHS):
    return Sweep(f"[{rows}, n]", function, lambda rng, n: (normal(rng, rows, n),), widths, lambda n: rows * n)


def of_attention(function, operands, products):
    """Each product is 2 flops for each of 4 heads, 64 features and n x n pairs."""

    def inputs(rng, n):
        return tuple(normal(rng, operands, n, 4, 64))

    return Sweep(
        "n tokens, 4 heads of 64", function, inputs, SEQUENCES, lambda n: products * 512 * n * n, "flop"
    )


def moving_average(x):
    def step(mean, sample):
        mean = 0.9 * mean + 0.1 * sample
        return mean, mean

    return lax.scan(step, np.float32(0), x)[1]


def laplacian(x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def positive_definite(rng, n):
    """The noise's eigenvalues are within 3 sqrt(n) of zero."""
    noise = normal(rng, n, n)
    return (noise + noise.T + np.float32(6 * n**0.5) * np.eye(n, dtype=np.float32),)


SWEEPS = {
    "elementwise": of_vector(lambda x: jnp.tanh(x) * x + 1),
    "sum_all": of_vector(lambda x: (x * x).sum()),  # Squares, since a sum near zero has no accurate digits.
    "sum_rows": of_rows(lambda x: x.sum(1)),
    "sum_columns": of_rows(lambda x: x.sum(0)),
    "softmax": of_rows(jax.nn.softmax),
    "layer_norm": Sweep(
        "[1000, n]",
        layer_norm,
        lambda rng, n: (normal(rng, 1000, n), *normal(rng, 2, n)),
        WIDTHS,
        lambda n: 1000 * n,
    ),
    "matmul": Sweep(
        "[n, n] x [n, n]",
        jnp.matmul,
        lambda rng, n: tuple(normal(rng, 2, n, n)),
        MATRIX_SIDES,
        lambda n: 2 * n**3,
        "flop",
    ),
    "matrix_vector": Sweep(
        "[n, n] x [n]",
        jnp.matmul,
        lambda rng, n: (normal(rng, n, n), normal(rng, n)),
        SIDES,
        lambda n: 2 * n**2,
        "flop",
    ),
    "small_matmuls": Sweep(
        "1000 of [n, n] x [n, n]",
        jnp.matmul,
        lambda rng, n: tuple(normal(rng, 2, 1000, n, n)),
        (2, 3, 4, 7, 8, 13, 16, 31, 32),
        lambda n: 2000 * n**3,
        "flop",
    ),
    "convolution": Sweep(
        "4 images of 28 x 28, 3 x 3 filters, n channels in and out",
        convolve,
        lambda rng, n: (normal(rng, 4, 28, 28, n), kernel(rng, 3, 3, n, n)),
        (3, 8, 13, 32, 61, 64, 127, 256),
        lambda n: 2 * 4 * 28 * 28 * 9 * n**2,
        "flop",
    ),
    "attention": of_attention(attention, operands=3, products=2),
    "attention_grad": of_attention(with_gradients(attention), operands=4, products=5),
    "cumsum": of_vector(jnp.cumsum),
    "sort": of_vector(jnp.sort, (128, 509, 2048, 8191, 32_768, 65_537, 131_072)),
    "argmax_rows": of_rows(lambda x: x.argmax(1)),
    "argmax_all": of_vector(jnp.argmax),
    "top_k": of_rows(lambda x: lax.top_k(x, 10), 16, (64, 251, 1024, 4099, 16_384, 50_257, 131_072)),
    "gather": Sweep(
        f"n rows of [{TABLE_ROWS}, 32]",
        lambda table, rows: table[rows],
        lambda rng, n: (normal(rng, TABLE_ROWS, 32), indices(rng, TABLE_ROWS, n)),
        ROW_COUNTS,
        lambda n: 32 * n,
    ),
    "segment_sum": Sweep(
        "[n, 32] into about n / 8 segments",
        lambda x, segments: jax.ops.segment_sum(x, segments, len(x) // 8 + 1),
        lambda rng, n: (normal(rng, n, 32), indices(rng, n // 8 + 1, n)),
        ROW_COUNTS,
        lambda n: 32 * n,
    ),
    "transpose": of_square(jnp.transpose),
    "fft": of_rows(jnp.fft.rfft, 16, (64, 243, 1009, 1024, 4096, 15_625, 16_381, 65_536)),
    "moving_average": of_vector(moving_average, (256, 1021, 4096, 16_381, 65_536, 262_139, 1_048_576)),
    "stencil": of_square(laplacian),
    "cholesky": Sweep(
        "[n, n]", jnp.linalg.cholesky, positive_definite, MATRIX_SIDES, lambda n: n**3 / 3, "flop", 0.15
    ),
}
