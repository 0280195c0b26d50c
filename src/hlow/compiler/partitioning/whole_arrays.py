"""A partitioned program that takes and gives whole arrays, as each rank of `hlow.compile` does."""

from __future__ import annotations

import hashlib
import importlib.util
import re
from dataclasses import replace

from hlow.compiler.partitioning import apart, cached, xla
from hlow.compiler.partitioning.records import Partitioned, Settings
from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.readers import shards
from hlow.readers.proto import read_proto
from hlow.readers.proto.meshes import read_sharding

# Those of a `shard_map` are not among them. The reader follows these itself, with no need of JAX.
_AUTOMATIC = re.compile(r"sdy\.sharding =|sdy\.sharding_constraint|sdy\.reshard|mhlo\.sharding =")


def has_automatic_shardings(text: str) -> bool:
    is_partitioned = "mhlo.spmd_output_sharding" in text
    return not is_partitioned and bool(_AUTOMATIC.search(text))


def partitioned(module: Module, text: str, is_from_jax: bool) -> Module:
    """`module` is what the StableHLO `text` reads as."""
    if importlib.util.find_spec("jax") is None:
        raise HlowError("the partitioner comes with JAX, which is not installed")
    settings = Settings(module.devices.partitions, uses_shardy="sdy." in text)
    digest = None if cached.calls_python(text) else hashlib.sha256(text.encode(errors="replace")).hexdigest()
    partition = xla.partition if is_from_jax else apart.partition
    return _around(cached.fetch(digest, settings, lambda: partition(text, settings)), module)


def _around(local: Partitioned, module: Module) -> Module:
    """Each device slices its shards from the arguments, and gathers the others' results."""
    body = read_proto(local.proto, module.name).entry
    device = build.instruction("partition-id", shape=ArrayShape(dtypes.U32))
    parameters = [build.parameter(n, x.shape, x.name) for n, x in enumerate(module.entry.parameters)]
    require(not any(x.is_tuple for x in parameters), "it takes a tuple")

    def shard(x: Node, inner: Node, stated: bytes) -> Node:
        sharding = read_sharding(stated, x.rank)
        return shards.shard(x, inner.shape, sharding, device) if sharding else x

    def whole(x: Node, stated: bytes) -> Node:
        require(not x.is_tuple, "it gives nested tuples")
        sharding = read_sharding(stated, x.rank)
        return shards.whole(x, sharding) if sharding else x

    arguments = map(shard, parameters, body.parameters, local.parameter_shardings)
    call = build.make(ops.CALL, *arguments, to_apply=body)
    results = list(map(whole, build.elements(call) if call.is_tuple else [call], local.result_shardings))
    root = build.tuple_(results) if module.entry.root.is_tuple else build.one_or_tuple(results)
    require(root.shape == module.entry.root.shape, "a result's shards are uneven")
    return replace(module, entry=Computation(body.name, parameters, root, [call]))
