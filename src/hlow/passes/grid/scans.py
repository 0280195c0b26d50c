"""Cuts a running total over too few rows into chunks, each of which starts from the total before it."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.combiners import cumulative_axis, plain_ops, running_window
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.target.gpu import Gpu

_ROW_CHUNK = 2048  # a block shares out a contiguous row
_COLUMN_CHUNK = 32  # otherwise one thread takes each
_LEAST_CHUNKS = 4
_BUSY_THREADS = 512  # on each multiprocessor


def _scan(like: Node, x: Node, axis: int, is_backwards: bool) -> Node:
    window = running_window(x.dims, axis, is_backwards)
    return build.make(ops.REDUCE_WINDOW, x, like.operands[1], **like.attrs | {"window": window})


def _padded(x: Node, fill: Node, axis: int, edge: Padding) -> Node:
    return build.pad(x, fill, [edge if d == axis else Padding() for d in range(x.rank)])


def _in_chunks(node: Node, gpu: Gpu) -> Node | None:
    found = cumulative_axis(node)
    if not found or node.is_tuple or not (plain := plain_ops(node.attrs["to_apply"])):
        return None
    (axis, is_backwards), (x, neutral) = found, node.operands
    length, is_row = x.dims[axis], all(size == 1 for size in x.dims[axis + 1 :])
    chunk, enough = (_ROW_CHUNK, 1) if is_row else (_COLUMN_CHUNK, _BUSY_THREADS)
    if length <= _LEAST_CHUNKS * chunk or x.array.size >= length * enough * gpu.multiprocessors:
        return None
    chunk = next((n for n in range(chunk, chunk // 2, -1) if length % n == 0), chunk)  # Padding costs a copy.
    padded = _padded(x, neutral, axis, Padding(0, -length % chunk))
    dims = (*x.dims[:axis], padded.dims[axis] // chunk, chunk, *x.dims[axis + 1 :])
    chunks = build.reshape(padded, dims)

    totals = build.make(ops.REDUCE, chunks, neutral, dimensions=(axis + 1,), to_apply=node.attrs["to_apply"])
    running = _scan(node, totals, axis, is_backwards)
    running = _in_chunks(running, gpu) or running
    before = _padded(running, neutral, axis, Padding(-1, 1) if is_backwards else Padding(1, -1))
    before = build.broadcast(before, dims, [d for d in range(len(dims)) if d != axis + 1])

    first = build.full(dims, chunk - 1 if is_backwards else 0, dtypes.S32)
    is_first = build.compare("EQ", build.iota(dims, axis + 1, dtypes.S32), first)
    seeded = build.select(is_first, build.make(plain[0], before, chunks), chunks)
    whole = build.reshape(_scan(node, seeded, axis + 1, is_backwards), padded.dims)
    return build.slice_along(whole, axis, 0, length)


def split_scans(module: Module, gpu: Gpu) -> Module:
    return rewrite_module(module, lambda node: _in_chunks(node, gpu))
