"""The structured attribute values. All others are ints, strings, bools and tuples of them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple

from hlow.hlo.sizes import Size, maximum

Dims = tuple[int, ...]
Groups = tuple[tuple[int, ...], ...]  # of devices

DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
COMPARISONS = {direction: getattr(operator, direction.lower()) for direction in DIRECTIONS}
FFT_KINDS = ("FFT", "IFFT", "RFFT", "IRFFT")
TRANSPOSES = ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")
DISTRIBUTIONS = ("uniform", "normal")
ALGORITHMS = ("default", "three_fry", "philox")
PRECISIONS = ("default", "high", "highest")
DEFAULT_PRECISION = ("default", "default")  # of a contraction's two operands
# Of a custom call, by number. XLA once wrote 0, "unspecified", for the original one, and now refuses it.
API_VERSIONS = tuple(
    f"API_VERSION_{name}"
    for name in ("ORIGINAL", "ORIGINAL", "STATUS_RETURNING", "STATUS_RETURNING_UNIFIED", "TYPED_FFI")
)


def precision_of(words: Iterable[object]) -> tuple[str, str]:
    """A precision only permits less accuracy, so one that is left out or unknown may be the default."""
    names = [str(word).strip().lower() for word in words]
    left, right, *_ = *(name if name in PRECISIONS else "default" for name in names), *DEFAULT_PRECISION
    return left, right


class Padding(NamedTuple):
    low: int = 0
    high: int = 0
    interior: int = 0

    def apply(self, size: int) -> int:
        return self.low + self.high + size + (self.interior and maximum(size - 1, 0) * self.interior)


class WindowDim(NamedTuple):
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    dilation: int = 1
    reversed: bool = False

    @property
    def padding(self) -> Padding:
        return Padding(self.low, self.high, self.base_dilation - 1)

    def positions(self, size: int) -> int:
        """How many places the window takes along an axis of this size."""
        span = (self.size - 1) * self.dilation + 1 if self.size != 0 else 0
        padded = self.padding.apply(size)
        if isinstance(padded, Size) or isinstance(span, Size):
            return maximum((padded - span + self.stride) // self.stride, 0)
        return (padded - span) // self.stride + 1 if padded >= span and padded > 0 else 0


class DotDims(NamedTuple):
    lhs_contracting: Dims
    rhs_contracting: Dims
    lhs_batch: Dims = ()
    rhs_batch: Dims = ()

    def lhs_free(self, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.lhs_contracting + self.lhs_batch)

    def rhs_free(self, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.rhs_contracting + self.rhs_batch)


class ConvDims(NamedTuple):
    input_batch: int
    input_feature: int
    input_spatial: Dims
    kernel_input: int
    kernel_output: int
    kernel_spatial: Dims
    output_batch: int
    output_feature: int
    output_spatial: Dims

    @property
    def by_array(self) -> tuple[Dims, Dims, Dims]:
        """The axes of the input, the kernel and the output: the two named ones, then the spatial ones."""
        return (
            (self.input_batch, self.input_feature, *self.input_spatial),
            (self.kernel_input, self.kernel_output, *self.kernel_spatial),
            (self.output_batch, self.output_feature, *self.output_spatial),
        )


class IndexingDims(NamedTuple):
    """The dimension numbers of gather and of scatter, which mirror each other."""

    window: Dims  # offset_dims, update_window_dims
    collapsed: Dims  # collapsed_slice_dims, inserted_window_dims
    index_map: Dims  # start_index_map, scatter_dims_to_operand_dims
    index_vector_dim: int
    operand_batch: Dims = ()
    indices_batch: Dims = ()

    def operand_window(self, rank: int) -> Dims:
        """The operand dimension that each of `window` runs along."""
        return tuple(d for d in range(rank) if d not in self.collapsed + self.operand_batch)
