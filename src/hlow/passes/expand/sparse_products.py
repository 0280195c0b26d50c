"""A matrix in compressed sparse rows times a dense vector or matrix, which JAX leaves to jaxlib."""

from __future__ import annotations

from hlow.hlo import build, ops
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.combiners import running_total
from hlow.hlo.custom_calls import check_sparse_product
from hlow.hlo.formulas.expression import Term, where
from hlow.hlo.ir import Node


def _by_row(rank: int) -> IndexingDims:
    return IndexingDims(window=tuple(range(1, rank)), collapsed=(0,), index_map=(0,), index_vector_dim=1)


def _summed_into(dims: tuple[int, ...], rows: Node, terms: Node) -> Node:
    """Terms whose row is out of range are dropped."""
    zeros, add = build.full(dims, 0, terms.dtype), build.combiner(ops.ADD, terms.dtype)
    return build.make(ops.SCATTER, zeros, rows, terms, dims=_by_row(len(dims)), to_apply=add)


def sparse_product(node: Node) -> Node:
    check_sparse_product(node)
    values, row_starts, columns, dense = node.operands
    if 0 in (*values.dims, *dense.dims, *node.dims):
        return build.zeros(node.shape)
    # An entry's row is the last that starts at or before it. Padding after the last row gets one too many.
    starts_here = _summed_into(values.dims, row_starts, build.full_like(row_starts, 1))
    add, zero = build.combiner(ops.ADD, row_starts.dtype), build.constant(0, row_starts.dtype)
    rows = Term(running_total(add, starts_here, zero, axis=0)) - 1
    rows = where((Term(columns) >= 0) & (Term(columns) < dense.dims[0]), rows, -1)
    picked = build.make(ops.GATHER, dense, columns, dims=_by_row(dense.rank), sizes=(1, *dense.dims[1:]))
    terms = Term(build.broadcast(values, picked.dims, (0,))) * Term(picked)
    return _summed_into(node.dims, rows.node, terms.node)
