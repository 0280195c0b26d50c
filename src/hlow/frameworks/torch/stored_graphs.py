"""An ATen graph of fixed sizes as an entry of the cache, with all that partitioning and translating read."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor, FakeTensorMode

from hlow.backends.artifact import Array, Artifact, as_blob
from hlow.frameworks.torch.spelling import NotCacheable, TensorForm, reader, spelled
from hlow.readers.aten.types import FROM_TORCH, to_array, to_tensor

_SELECTION = "getitem"


def stored(module: fx.GraphModule) -> Artifact:
    """Raises `NotCacheable`."""
    rows: list[Any] = []
    constants: dict[str, torch.Tensor] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            constants[node.target] = getattr(module, node.target, None)
        meta = {key: node.meta[key] for key in ("val", "stack_trace") if key in node.meta}
        rows.append([node.op, node.name, _target_name(node), spelled((node.args, node.kwargs, meta))])
    blobs = [as_blob(_constant_array(x)) for x in constants.values()]
    forms = [[name, spelled(x.dtype), list(x.shape)] for name, x in constants.items()]
    return Artifact({"nodes": rows, "constants": forms}, blobs)


def _constant_array(x: Any) -> Array:
    """A tensor that the traced code made from Python's numbers."""
    if type(x) is not torch.Tensor or x.dtype not in FROM_TORCH or not x.is_contiguous():
        raise NotCacheable
    TensorForm.of(x)
    return to_array(x)


def _target_name(node: fx.Node) -> str:
    if node.op in ("placeholder", "get_attr", "output"):
        return node.target
    if node.target is operator.getitem:
        return _SELECTION
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target)
    raise NotCacheable


def restored(entry: Artifact) -> fx.GraphModule:
    graph, mode = fx.Graph(), FakeTensorMode()
    nodes: dict[str, fx.Node] = {}
    read = reader(nodes, functools.cache(functools.partial(_example, mode)))
    for op, name, target, parts in entry.header["nodes"]:
        if op == "call_function":
            target = operator.getitem if target == _SELECTION else operator.attrgetter(target)(torch.ops)
        arguments, keywords, meta = read(parts)
        nodes[name] = graph.create_node(op, target, arguments, keywords, name)
        nodes[name].meta.update(meta)
    constants = {
        name: to_tensor(blob.view(FROM_TORCH[read(dtype)].numpy).reshape(dims).copy())
        for (name, dtype, dims), blob in zip(entry.header["constants"], entry.blobs)
    }
    return fx.GraphModule(constants, graph)


def _example(mode: FakeTensorMode, form: TensorForm) -> FakeTensor:
    storage = torch.UntypedStorage(form.storage_bytes, device="meta")
    view = torch.empty(0, dtype=form.dtype, device="meta").set_(storage, form.offset, form.dims, form.strides)
    return FakeTensor(mode, view, torch.device("cpu"))
