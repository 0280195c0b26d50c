"""Cuts a running total over too few rows into chunks, each of which starts from the total before it."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.combiners import cumulative_axis, plain_ops, running_total
from hlow.hlo.formulas.expression import Term, iota
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.target.gpu import Gpu

_ROW_CHUNK = 2048  # a block shares out a contiguous row
_COLUMN_CHUNK = 32  # otherwise one thread takes each
_LEAST_CHUNKS = 4
_BUSY_THREADS = 512  # on each multiprocessor


def _padded(x: Node, fill: Node, axis: int, edge: Padding) -> Node:
    return build.pad(x, fill, [edge if d == axis else Padding() for d in range(x.rank)])


def _in_chunks(node: Node, gpu: Gpu) -> Node | None:
    found = cumulative_axis(node)
    if not found or node.is_tuple or not (plain := plain_ops(node.attrs["to_apply"])):
        return None
    (axis, is_backwards), (x, neutral), combiner = found, node.operands, node.attrs["to_apply"]
    length, is_row = x.dims[axis], all(size == 1 for size in x.dims[axis + 1 :])
    chunk, enough = (_ROW_CHUNK, 1) if is_row else (_COLUMN_CHUNK, _BUSY_THREADS)
    if length <= _LEAST_CHUNKS * chunk or x.array.size >= length * enough * gpu.multiprocessors:
        return None
    chunk = next((n for n in range(chunk, chunk // 2, -1) if length % n == 0), chunk)  # Padding costs a copy.
    padded = _padded(x, neutral, axis, Padding(0, -length % chunk))
    chunks = build.split_axis(padded, axis, padded.dims[axis] // chunk)

    totals = build.make(ops.REDUCE, chunks, neutral, dimensions=(axis + 1,), to_apply=combiner)
    running = running_total(combiner, totals, neutral, axis, is_backwards)
    running = _in_chunks(running, gpu) or running
    before = _padded(running, neutral, axis, Padding(-1, 1) if is_backwards else Padding(1, -1))
    before = Term(before).repeated(axis + 1, chunk).node

    is_first = iota(chunks.dims, axis + 1, dtypes.S32).equals(chunk - 1 if is_backwards else 0).node
    seeded = build.select(is_first, build.make(plain[0], before, chunks), chunks)
    whole = build.reshape(running_total(combiner, seeded, neutral, axis + 1, is_backwards), padded.dims)
    return build.slice_along(whole, axis, 0, length)


def split_scans(module: Module, gpu: Gpu) -> Module:
    return rewrite_module(module, lambda node: _in_chunks(node, gpu))
