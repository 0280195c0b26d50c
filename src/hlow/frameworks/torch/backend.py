"""The entry point. torch traces the forward and backward graphs in ATen, and hands each to `partition`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd

from hlow.errors import HlowError
from hlow.frameworks.torch.overlaps import OverlapGuard
from hlow.frameworks.torch.partition import partition
from hlow.frameworks.torch.recomputation import forward_and_backward
from hlow.readers.aten.decompositions import decompositions, overriding_torch

_OPTIONS = ("target", "threads", "relaxed")


def backend(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and is ignored."""
    options = dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise HlowError(f"unknown option {unknown[0]!r}; hlow's options are {', '.join(_OPTIONS)}")
    context = torch._guards.TracingContext.try_get() or torch._guards.TracingContext(None)
    with overriding_torch(), torch._guards.tracing(context):
        traced = aot_autograd(
            fw_compiler=lambda aten, _: make_boxed_func(partition(aten, options).forward),
            decompositions=decompositions(core_aten_decompositions()),
            partition_fn=forward_and_backward,
            keep_inference_input_mutations=True,
        )(graph, inputs)
    updates = [each.mutates_data for each in context.fw_metadata.input_info]
    if not any(updates):
        return traced
    return OverlapGuard(
        graph, inputs, traced, updates, partial(torch.compile, backend=backend, options=options)
    )
