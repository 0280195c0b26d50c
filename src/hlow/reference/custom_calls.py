"""The custom calls that need no registering."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.custom_calls import (
    ANNOTATIONS,
    DCE_SINK,
    SPARSE_PRODUCT,
    UNINITIALISED,
    check_sparse_product,
    lapack_reorderings,
)
from hlow.hlo.ir import Node
from hlow.hlo.shapes import leaves
from hlow.readers.stablehlo.call_attributes import decode_config
from hlow.reference import elementwise, lapack, sorting
from hlow.reference.values import Apply, Array, Value, flatten, one_or_tuple


def _top_k(apply: Apply, node: Node, x: Array) -> Value:
    return sorting.top_k(x, leaves(node.shape)[0].dims[-1], largest=True)


def _approximate_top_k(apply: Apply, node: Node, *operands: Array) -> Value:
    """The exact answer meets every recall target."""
    axis, results = decode_config(node)["reduction_dim"], leaves(node.shape)
    ordered = sorting.sort_along(apply, node.called[0], operands[: len(results)], axis)
    return one_or_tuple([np.take(x, np.arange(results[0].dims[axis]), axis) for x in ordered])


def _reordered(x: Array, written: tuple[int, ...], read: tuple[int, ...]) -> Array:
    result = np.empty_like(x)
    result.transpose(read[::-1]).flat[:] = x.transpose(written[::-1]).ravel()
    return result


def _lapack(apply: Apply, node: Node, *operands: Array) -> Value:
    if (orders := lapack_reorderings(node)) is None:
        return lapack.run(node, *operands)
    results = flatten(lapack.run(node, *(_reordered(x, *order) for x, order in zip(operands, orders))))
    return one_or_tuple([_reordered(x, *order[::-1]) for x, order in zip(results, orders[len(operands) :])])


def _sparse_product(apply: Apply, node: Node, *operands: Array) -> Value:
    check_sparse_product(node)
    values, row_starts, columns, dense = operands
    result = np.zeros(node.dims, node.dtype.numpy)
    for row in range(len(result)):
        entries = slice(*np.maximum(row_starts[row : row + 2], 0))
        is_inside = (columns[entries] >= 0) & (columns[entries] < len(dense))
        result[row] = values[entries][is_inside] @ dense[columns[entries][is_inside]]
    return result


def _special(name: str) -> Callable[..., Value]:
    def rule(apply: Apply, node: Node, x: Array) -> Value:
        from scipy import special

        return np.asarray(getattr(special, name)(x.astype(np.float64))).astype(x.dtype)

    return rule


_RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(ANNOTATIONS, lambda apply, node, *operands: one_or_tuple(operands)),
    **dict.fromkeys(lapack.TARGETS, _lapack),
    UNINITIALISED: lambda apply, node: np.zeros(node.dims, node.dtype.numpy),
    DCE_SINK: lambda apply, node, *operands: (),
    SPARSE_PRODUCT: _sparse_product,
    "TopK": _top_k,
    "mhlo.topk": _top_k,
    "ApproxTopK": _approximate_top_k,
    "mhlo.erf": lambda apply, node, x: elementwise.RULES[ops.ERF](node, x),
    "cpu_lgamma_ffi": _special("gammaln"),
    "cpu_digamma_ffi": _special("digamma"),
    "mhlo.tan": lambda apply, node, x: elementwise.RULES[ops.TAN](node, x),
}


def built_in(apply: Apply, node: Node, *operands: Value) -> Value:
    target = node.attrs["target"]
    if target not in _RULES:
        raise HlowError(f"{node!r}: no function is registered for the target {target!r}")
    try:
        return _RULES[target](apply, node, *operands)
    except HlowError:
        raise
    except Exception as error:  # the verifier knows no signatures, and SciPy's errors share no base class
        raise HlowError(f"{node!r}: {target} does not take these operands or attributes: {error!r}") from None
