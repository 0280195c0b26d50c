"""What torch is to break up while it traces, so that only ops with a rule are left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._higher_order_ops.effects import _get_effect, _register_effectful_op

from hlow.readers.aten.compositions import COMPOSITIONS
from hlow.readers.aten.corrections import CORRECTIONS
from hlow.readers.aten.distributions import SEEDED
from hlow.readers.aten.overflow import refusing_overflow
from hlow.readers.aten.quantisation import quantisation_decompositions
from hlow.readers.aten.resizing import RESIZING
from hlow.readers.aten.sampling import SAMPLING
from hlow.readers.aten.table import RULES

_BEYOND_CORE = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional batch_norm_backward native_batch_norm native_group_norm
    linalg_vector_norm addmv dist narrow_copy rrelu_with_noise_backward
"""
_FOR_EACH = "abs add addcdiv addcmul div lerp maximum minimum mul neg pow reciprocal sign sqrt sub"


def _our_own() -> dict[Any, Callable[..., Any]]:
    return COMPOSITIONS | CORRECTIONS | RESIZING | SAMPLING | SEEDED | quantisation_decompositions()


def _for_each(name: str, *arguments: Any, **keywords: Any) -> Any:
    """The optimisers' ops on lists of tensors."""
    count = next(len(x) for x in arguments if isinstance(x, list | tuple))
    rows = zip(*(x if isinstance(x, list | tuple) else [x] * count for x in arguments))
    if not name.startswith("addc"):
        function = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}.get(name, getattr(torch, name))
        return [function(*row, **keywords) for row in rows]
    if isinstance(arguments[-1], Tensor):
        return NotImplemented
    return [getattr(torch, name)(*row[:3], value=row[3] if row[3:] else 1) for row in rows]


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    use_gelu, norm_first, epsilon = arguments[4:7]
    weights = arguments[:4] + arguments[7:15]
    into, out_of, first_norm, second_norm, up, down = zip(weights[::2], weights[1::2])
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        projections = zip(into[0].chunk(3), into[1].chunk(3))
        query, key, value = (
            F.linear(x, *each).unflatten(2, (heads, -1)).transpose(1, 2) for each in projections
        )
        scores = query @ key.mT * (width // heads) ** -0.5
        if mask is not None:
            scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf)
        return F.linear((scores.softmax(3) @ value).transpose(1, 2).flatten(2), *out_of)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in (attend, first_norm), (feed_forward, second_norm):
        normalise = partial(F.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=epsilon)
        x = x + block(normalise(x)) if norm_first else normalise(x + block(x))
    return x


def decompositions(base: Any) -> dict[Any, Callable[..., Any]]:
    """A table of torch's, changed to keep whole the ops that have a rule and to break up some more."""
    aten = torch.ops.aten
    table = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()]) | dict(base.items())
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    for name in _FOR_EACH.split():
        forms = getattr(aten, f"_foreach_{name}")
        table |= {getattr(forms, form): partial(_for_each, name) for form in forms if "out" not in form}
    without_rule = {op: function for op, function in table.items() if op.name() not in RULES}
    return refusing_overflow(without_rule | _our_own())


@contextmanager
def overriding_torch() -> Iterator[None]:
    """torch applies some decompositions above autograd, whatever its table says. Meanwhile they are ours."""
    composite, ours = DispatchKey.CompositeImplicitAutograd, _our_own()
    originals = {
        (op, key): op.py_kernels.get(key)
        for op in ours
        for key in (DispatchKey.Autograd, composite)
        if key in op.py_kernels or key == composite and op.has_kernel_for_dispatch_key(key)
    }

    def install(kernels: dict[Any, Any]) -> None:
        for (op, key), kernel in kernels.items():
            if kernel:
                op.py_kernels[key] = kernel
            else:
                del op.py_kernels[key]
            op._dispatch_cache.clear()

    install({(op, key): ours[op] for op, key in originals})
    # As an effect it would thread tokens through the graph. It becomes an assertion, which needs none.
    linalg_check = torch.ops.aten._linalg_check_errors.default
    effect = _get_effect(linalg_check)
    _register_effectful_op(linalg_check, None)
    try:
        yield
    finally:
        _register_effectful_op(linalg_check, effect)
        install(originals)
