"""The entry point. torch traces the forward and backward graphs in ATen, and hands each to `partition`.

That tracing takes longer than loading compiled code. So the disk cache keeps the ATen graph, where that is
all there is to run: in inference at fixed sizes, if it neither updates an input nor gives a view of one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd

from hlow.compiler import cache, collector, progress
from hlow.compiler.dump import request
from hlow.errors import HlowError
from hlow.frameworks.torch.overlaps import OverlapGuard
from hlow.frameworks.torch.partition import partition
from hlow.frameworks.torch.recomputation import forward_and_backward
from hlow.frameworks.torch.spelling import NotCacheable
from hlow.frameworks.torch.stored_graphs import restored, stored
from hlow.frameworks.torch.trace_keys import trace_key
from hlow.readers.aten.decompositions import decompositions, overriding_torch

_OPTIONS = ("target", "threads", "relaxed")


class _Trace(NamedTuple):
    run: Callable[..., Any]
    whole: fx.GraphModule | None  # the ATen graph, if `run` does no more than that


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
    with progress.shown(), collector.paused():
        progress.report("tracing in torch")
        store, key = cache.DiskStore(), _key(graph, inputs)
        if key and (entry := store.find(key)):
            return _for_inference(restored(entry), options)
        run, whole = _traced(graph, inputs, options)
        if key and whole is not None:
            with suppress(NotCacheable):
                store.keep(key, stored(whole))
        return run


def _key(graph: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    if cache.directory() and not request.bypasses_cache():
        with suppress(NotCacheable):
            return trace_key(graph, inputs)
    return None


def _traced(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> _Trace:
    for_inference: list[fx.GraphModule] = []

    def compile(aten: fx.GraphModule, _: Any) -> Callable[..., Any]:
        return make_boxed_func(partition(aten, options).forward)

    def compile_for_inference(aten: fx.GraphModule, examples: Any) -> Callable[..., Any]:
        for_inference.append(aten)
        return compile(aten, examples)

    context = torch._guards.TracingContext.try_get() or torch._guards.TracingContext(None)
    with overriding_torch(), torch._guards.tracing(context):
        traced = aot_autograd(
            fw_compiler=compile,
            inference_compiler=compile_for_inference,
            decompositions=decompositions(core_aten_decompositions()),
            partition_fn=forward_and_backward,
            keep_inference_input_mutations=True,
        )(graph, inputs)
    updates = [each.mutates_data for each in context.fw_metadata.input_info]
    if any(updates):
        again = partial(torch.compile, backend=backend, options=options)
        return _Trace(OverlapGuard(graph, inputs, traced, updates, again), None)
    is_whole = for_inference and len(updates) == len(inputs) and not _needs_epilogue(context.fw_metadata)
    return _Trace(traced, for_inference[0] if is_whole else None)


def _needs_epilogue(found: Any) -> bool:
    """Whether AOTAutograd's wrapper has work to do around the graph, by what it found while tracing."""
    return bool(
        any(each.mutation_type.name != "NOT_MUTATED" for each in found.input_info)
        or found.num_outputs_aliased
        or found.num_intermediate_bases
        or found.dynamic_outputs
        or found.tokens
        or found.is_rng_op_functionalized
        or found.grad_enabled_mutation is not None
    )


def _for_inference(aten: fx.GraphModule, options: dict[str, Any]) -> Callable[..., Any]:
    """Runs the graph as AOTAutograd would. Autocast's conversions are in it already."""
    forward = partition(aten, options).forward
    without_autocast = torch._C._DisableAutocast if torch._C._is_any_autocast_enabled() else nullcontext

    def run(*inputs: Any) -> Any:
        with torch.no_grad(), without_autocast():
            return forward(*inputs)

    return torch.compiler.disable(run)
