"""The cache's key for one of Dynamo's graphs: all that decides what AOTAutograd traces it to.

Tracing runs the functions that the graph calls. A key can only name them, so they must all be torch's own.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import fx

from hlow.frameworks.torch.spelling import NotCacheable, spelled

_OP_NAMESPACES = ("aten::", "prims::")
_NATIVE_MODULES = {"_operator", "math", "torch", "torch._C"}
_NATIVE_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special")}
_PYTHON_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch.amp.autocast_mode"}


def trace_key(graph: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Raises `NotCacheable`. The tensors' elements are no part of it, as tracing never sees them."""
    if not all(isinstance(x, torch.Tensor) for x in inputs):
        raise NotCacheable
    tensors = [[spelled(x), x.requires_grad, x.is_inference()] for x in inputs]
    return json.dumps(
        ["a trace of torch's", _settings(), tensors, list(map(_spelled_node, graph.graph.nodes))]
    )


def _settings() -> list[Any]:
    is_intercepted = (
        torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )
    if is_intercepted or torch.compiler.config.force_disable_caches:
        raise NotCacheable
    backends = torch.backends
    return [
        torch.__version__,
        torch.version.git_version,
        # What Dynamo itself guards on: grad mode, autocast, the default type, determinism, threads and so on.
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        torch.is_inference_mode_enabled(),
        repr(sorted(torch._functorch.config.get_config_copy().items())),
        # These choose among torch's ways to break up attention, recurrent layers and einsums.
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.math_sdp_enabled(),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch._C._get_sdp_priority_order(),
        backends.mkldnn.enabled,
        backends.cpu.get_cpu_capability(),
        backends.opt_einsum.is_available() and [backends.opt_einsum.enabled, backends.opt_einsum.strategy],
        # The kernels that Python code has registered for torch's ops.
        sorted(name for name in torch.library._impls if name.startswith("aten/") and "/Meta" not in name),
    ]


def _spelled_node(node: fx.Node) -> list[Any]:
    """With the value that Dynamo found for it, which shows the effect of any setting on types or strides."""
    if node.op == "call_function":
        target = _function_name(node.target)
    elif node.op == "call_method" and _is_tensor_method(node):
        target = node.target
    elif node.op == "output" or node.op == "placeholder" and "example_value" in node.meta:
        target = ""
    else:
        raise NotCacheable
    example = node.meta.get("example_value")
    if not isinstance(example, torch.Tensor | list | tuple | torch.SymInt | torch.SymFloat | torch.SymBool):
        example = None  # such as the context manager that entering autocast gives
    parts = spelled((node.args, node.kwargs, example))
    return [node.op, node.name, target, parts, node.meta.get("stack_trace")]


def _function_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload) and function.name().startswith(_OP_NAMESPACES):
        return f"overload {function}"
    if isinstance(function, torch._ops.OpOverloadPacket):
        if function._qualified_op_name.startswith(_OP_NAMESPACES):
            return f"packet {function}"
    elif isinstance(function, BuiltinFunctionType):
        if function is getattr or function.__module__ in _NATIVE_MODULES:
            return f"native {function.__module__}.{function.__name__}"
    elif _is_in_torch(function) and function.__module__ in _PYTHON_MODULES:
        # A decorator of torch's may wrap a user's function, and take on its name.
        is_public = getattr(sys.modules[function.__module__], function.__name__, None) is function
        if is_public and not hasattr(function, "__wrapped__"):
            return f"python {function.__module__}.{function.__name__}"
    raise NotCacheable


def _is_tensor_method(node: fx.Node) -> bool:
    receiver, method = node.args[0], getattr(torch.Tensor, node.target, None)
    is_torchs = isinstance(method, MethodDescriptorType | WrapperDescriptorType) or _is_in_torch(method)
    return (
        isinstance(receiver, fx.Node)
        and isinstance(receiver.meta.get("example_value"), torch.Tensor)
        and is_torchs
        and method.__name__ == node.target  # type: ignore[union-attr]
    )


def _is_in_torch(function: Any) -> bool:
    folder = torch.__path__[0] + os.sep
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(folder)
