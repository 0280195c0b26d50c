"""The targets of custom calls that hlow knows, and their options."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, lapack, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.shapes import ArrayShape, TupleShape, leaf_paths, leaves

EXCHANGE = "hlow_exchange"  # the target that collectives are lowered to
CLAIMED = "hlow_claimed"  # the backend_config of a call to one of a back end's own routines
UNINITIALISED = "AllocateBuffer"  # the target that gives an array of any value
DCE_SINK = "dce_sink"  # JAX's way to keep a value from being optimised away. It gives nothing.
# A run-time check, which as a custom call survives text and protos. Its backend_config is the complaint.
# A call in which one fails gives an error in place of its results, on every target.
CHECK = "hlow_check"
# XLA's own factorisations, which it expands for any device.
QR, HOUSEHOLDER_PRODUCT = "Qr", "ProductOfElementaryHouseholderReflectors"
LU, EIGH = "LuDecomposition", "Eigh"
# JAX's product of a sparse matrix and a dense array. The matrix is its values, row starts and columns.
SPARSE_PRODUCT = "cpu_csr_sparse_dense_ffi"
# Before Shardy, these marked the borders of a manual computation. The way in follows a `Sharding` call that
# says how the array is cut, and the way out says so itself.
FULL_TO_SHARD, SHARD_TO_FULL = "SPMDFullToShardShape", "SPMDShardToFullShape"
SHARD_BORDERS = (FULL_TO_SHARD, SHARD_TO_FULL, "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")
# These targets say where or how a value is kept, which means nothing on one device with one memory.
ANNOTATIONS = (
    *SHARD_BORDERS,
    "Sharding",
    "xla.sdy.FuncResultSharding",
    "annotate_device_placement",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "Pin",
    "Unpin",
)
# What is left after expansion, and has a kernel on the CPU.
BUILT_IN_TARGETS = frozenset({*lapack.TARGETS, UNINITIALISED, EXCHANGE})


def user_targets(module: Module) -> list[str]:
    """The targets that are not built in, in a module that has been expanded."""
    calls = (node for node in module.nodes if node.op is ops.CUSTOM_CALL)
    targets = dict.fromkeys(node.attrs["target"] for node in calls)
    return [target for target in targets if target not in BUILT_IN_TARGETS]


def eigh_options(node: Node) -> tuple[bool, bool]:
    """Whether to read the lower triangle, and whether to sort. The other two bound XLA's iteration."""
    text = node.attrs["backend_config"]
    if not (options := re.fullmatch(r"([01]), *([01]),[^,]+,[^,]+", text)):
        raise HlowError(f"expected the options lower,sort,sweeps,tolerance, not {text[:100]!r}")
    return options[1] == "1", options[2] == "1"


class Reordering(NamedTuple):
    """An array's layout in a call, and the one that LAPACK takes it to have. Both are minor to major."""

    named: tuple[int, ...]
    usual: tuple[int, ...]


def lapack_reorderings(node: Node) -> list[Reordering] | None:
    """For each operand and then each result, if this is a LAPACK call that names any unusual layout."""
    layouts = node.attrs["operand_layouts"]
    if node.attrs["target"] not in lapack.TARGETS or not layouts or any(x.is_tuple for x in node.operands):
        return None
    results, matrix_rank = leaves(node.shape), max(2, *(x.rank for x in node.operands))
    orders = []
    arrays = [x.array for x in node.operands] + results
    for array, named in zip(arrays, [*layouts, *(x.layout for x in results)]):
        usual = tuple(reversed(range(array.rank)))
        if array.rank == matrix_rank:
            usual = (usual[1], usual[0], *usual[2:])
        orders.append(Reordering(tuple(named or usual), usual))
    return orders if any(order.named != order.usual for order in orders) else None


def check_sparse_product(node: Node) -> None:
    if len(node.operands) != 4 or any(x.is_tuple for x in (node, *node.operands)):
        raise HlowError("it takes values, row starts, columns and a dense array, and gives an array")
    values, row_starts, columns, dense = node.operands
    if not (values.dtype is dense.dtype is node.dtype and columns.dtype is row_starts.dtype):
        raise HlowError("its values must be of one type, and so must its indices")
    if columns.dtype not in (dtypes.S32, dtypes.S64):
        raise HlowError(f"its indices must be s32 or s64, not {columns.dtype}")
    is_product = dense.rank == node.rank in (1, 2) and dense.dims[1:] == node.dims[1:]
    if not (is_product and values.rank == 1 and columns.dims == values.dims):
        raise HlowError(f"{values.shape} at {columns.shape}, times {dense.shape}, cannot give {node.shape}")
    if row_starts.dims != (node.dims[0] + 1,):
        raise HlowError(f"{node.dims[0]} rows need one more start than that, not {row_starts.shape}")


def aliased_results(node: Node) -> dict[int, int]:
    """Result -> operand, counting arrays, for the results that start out as an operand."""
    operands = leaf_paths(TupleShape(tuple(operand.shape for operand in node.operands)))
    results = leaf_paths(node.shape)
    return {
        number: operands.index((operand, *operand_path, *path[len(output_path) :]))
        for output_path, operand, operand_path in node.attrs["output_aliases"]
        for number, path in enumerate(results)
        if path[: len(output_path)] == output_path
    }


def check(holds: Node, complaint: str) -> Node:
    """A check that a pred[] is true. Nothing reads it, so list it in its computation's `keep`."""
    token = ArrayShape(dtypes.TOKEN)
    return build.make(
        ops.CUSTOM_CALL, holds, shape=token, target=CHECK, backend_config=complaint, has_side_effect=True
    )


def is_check(node: Node) -> bool:
    """Any other use of the target's name is an unknown custom call."""
    return (
        node.op is ops.CUSTOM_CALL
        and node.attrs["target"] == CHECK
        and node.shape == ArrayShape(dtypes.TOKEN)
        and [operand.shape for operand in node.operands] == [ArrayShape(dtypes.PRED)]
    )
