"""Reads PyTorch's ATen graphs. `table` says what a rule is; each other file holds one kind of op."""

from hlow.readers.aten import (  # noqa: F401  (importing them fills the table)
    attention,
    convolution,
    creation,
    indexing,
    normalisation,
    pointwise,
    pooling,
    products,
    randomness,
    reductions,
    views,
)
