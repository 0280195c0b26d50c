"""The arguments and values of a graph's nodes as JSON, and back."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

_NAMED = torch.dtype, torch.layout, torch.memory_format  # `torch` has each value as an attribute
_DOUBLE = struct.Struct("<d")


class NotCacheable(Exception):
    """The graph holds something that the cache could not tell from another thing, or could not bring back."""


class TensorForm(NamedTuple):
    """All that tracing sees of a plain tensor on the CPU."""

    dtype: torch.dtype
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int

    @staticmethod
    def of(x: torch.Tensor) -> TensorForm:
        is_plain = type(x) in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
        if not is_plain or x.device.type != "cpu" or x.layout != torch.strided:
            raise NotCacheable
        if x.is_nested or x.is_quantized or x.is_conj() or x.is_neg() or not torch._C._has_storage(x):
            raise NotCacheable
        return TensorForm(
            x.dtype, tuple(x.shape), x.stride(), x.storage_offset(), x.untyped_storage().nbytes()
        )


def spelled(x: Any) -> Any:
    """A tensor is spelled as its form. A symbol has no spelling, so all sizes are fixed."""
    kind = type(x)
    if x is None or kind in (bool, int, str):
        return x
    if kind is fx.Node:
        return ["node", x.name]
    if isinstance(x, list):
        return ["list", *map(spelled, x)]
    if kind in (tuple, torch.Size) or kind.__module__ == "torch.return_types":
        return ["tuple", *map(spelled, x)]
    if isinstance(x, torch.Tensor):
        return ["tensor", *map(spelled, TensorForm.of(x))]
    if isinstance(x, dict):
        return ["dict", *map(spelled, x.items())]
    if kind is float:
        return ["float", _DOUBLE.pack(x).hex()]
    if kind is complex:
        return ["complex", spelled(x.real), spelled(x.imag)]
    if kind in _NAMED:
        return ["named", str(x).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", str(x)]
    if kind is slice:
        return ["slice", *map(spelled, (x.start, x.stop, x.step))]
    if x is Ellipsis:
        return ["ellipsis"]
    raise NotCacheable


def reader(nodes: Mapping[str, fx.Node], tensor: Callable[[TensorForm], Any]) -> Callable[[Any], Any]:
    """The inverse of `spelled`, given the nodes so far and a way to make tensors."""
    makers: dict[str, Callable[..., Any]] = {
        "node": nodes.__getitem__,
        "list": lambda *members: list(members),
        "tuple": lambda *members: members,
        "tensor": lambda *form: tensor(TensorForm(*form)),
        "dict": lambda *items: dict(items),
        "float": lambda bits: _DOUBLE.unpack(bytes.fromhex(bits))[0],
        "complex": complex,
        "named": lambda name: getattr(torch, name),
        "device": torch.device,
        "slice": slice,
        "ellipsis": lambda: ...,
    }

    def read(x: Any) -> Any:
        return makers[x[0]](*map(read, x[1:])) if isinstance(x, list) else x

    return read
