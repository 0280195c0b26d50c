"""Guards a graph that updates its inputs against inputs that share memory.

torch traces for the way in which the first call's inputs overlap, and does not look at later calls.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from hlow.backends.donation import overlapping
from hlow.frameworks.torch.segment import KEPT_VERSIONS


def _storage(x: torch.Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _elements(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return x.data_ptr(), (last + 1) * x.element_size()


def _has_memory(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and torch._C._has_storage(x) and not x.is_meta and x.numel() > 0


def _overlapping(
    inputs: Sequence[Any], updated: Collection[int], extent: Callable[[torch.Tensor], tuple[int, int]]
) -> Iterator[list[int]]:
    """Each group of inputs whose extents run into each other, if one of them is updated."""
    groups = overlapping((*extent(x), place) for place, x in enumerate(inputs) if _has_memory(x))
    return (sorted(group) for group in groups if any(place in updated for place in group))


def _view(x: torch.Tensor) -> Hashable:
    """What torch compiles in, when it rebuilds a view from its base."""
    return x.shape, x.stride(), x.storage_offset(), x._base is not None and _view(x._base)


def _can_trace(group: Sequence[torch.Tensor]) -> bool:
    """torch rebuilds them from one base. `detach` and `inference_mode` make views that have forgotten it."""
    has_lost_base = any(x._base is None and x.nbytes < x.untyped_storage().nbytes() for x in group)
    return not has_lost_base and len({x.untyped_storage()._cdata for x in group}) == 1


class OverlapGuard:
    """Calls `traced` if the inputs overlap as the examples do, and else a version traced for them."""

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        traced: Callable[..., Any],
        updates: Sequence[bool],
        compile: Callable[[fx.GraphModule], Callable[..., Any]],
    ) -> None:
        """`updates` is torch's record for each input, after it has merged those that overlap."""
        self._graph, self._traced = graph, traced
        self._has_merged = len(updates) != len(examples)
        self._updated = {place for place in range(len(examples)) if self._has_merged or updates[place]}
        self._traced_sharing = self._sharing(examples)
        self._version = functools.lru_cache(KEPT_VERSIONS)(lambda sharing: compile(copy.deepcopy(graph)))

    def _sharing(self, inputs: Sequence[Any]) -> Hashable:
        groups = sorted(_overlapping(inputs, self._updated, _storage))
        return tuple(tuple((place, _view(inputs[place])) for place in group) for group in groups)

    def __call__(self, *inputs: Any) -> Any:
        sharing = self._sharing(inputs)
        overlaps = list(_overlapping(inputs, self._updated, _elements)) if sharing else []
        if not overlaps and not self._has_merged:
            return self._traced(*inputs)
        if not all(_can_trace([inputs[place] for place in group]) for group in overlaps):
            warnings.warn(
                "hlow leaves this call to torch: it updates an input that shares memory with another, "
                "and they are not views of one tensor",
                stacklevel=1,
            )
            return self._graph(*inputs)
        return (self._traced if sharing == self._traced_sharing else self._version(sharing))(*inputs)
