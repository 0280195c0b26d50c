"""Makes a program that cannot run here fit to compile, so that the rest of it can be explained."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import numpy as np

from hlow.backends.interface import Backend
from hlow.errors import HlowError
from hlow.explain.words import some
from hlow.hlo import build, ops
from hlow.hlo.custom_calls import BUILT_IN_TARGETS, is_check
from hlow.hlo.exchanges import needs_devices
from hlow.hlo.ir import Devices, Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.passes.expand import custom_calls
from hlow.runtime import user_calls

_PRINTED = 10  # XLA prints constants of this many elements. Small ones, such as trip counts, decide too much.


def with_stand_ins(module: Module, backend: Backend) -> tuple[Module, list[str]]:
    """And a note on each thing that was made up. With none, the program can run."""
    filled, unrunnable, notes = rewrite_module(module, _made_up_constant), [], []

    def stand_in(node: Node) -> Node | None:
        if ops.OPAQUE in node.op.traits:
            name, config = node.op.name, repr(node.attrs["attributes"])
        elif node.op is ops.CUSTOM_CALL and not _is_known(node, backend):
            name, config = node.attrs["target"], node.attrs["backend_config"]
        else:
            return None
        unrunnable.append(name)
        # Under its own name, it would pass for known in all that this process compiles.
        user_calls.register_custom_call(target := f"{name} (stand-in)", _never_called)
        return build.make(
            ops.CUSTOM_CALL,
            *node.operands,
            shape=node.shape,
            target=target,
            backend_config=config,
            has_side_effect=node.has_effect,
            output_aliases=node.attrs.get("output_aliases", ()),
        )

    result = rewrite_module(filled, stand_in)
    if filled is not module:
        notes.append("the dump left out some constants: using made-up values, and not running it")
    if unrunnable:
        names = some(list(dict.fromkeys(unrunnable)), 6)
        notes.append(f"hlow cannot run {names} here: showing each as a call that fuses with nothing")
    if needs_devices(module):
        notes.append(f"it needs {module.devices.count} devices: showing one's part, and not running it")
    elif unrunnable:
        result = replace(result, devices=Devices())
    return result, notes


def _made_up_constant(node: Node) -> Node | None:
    """XLA's dumps leave out large constants. Made-up values, not all equal, give much the same kernels."""
    if node.op is not ops.CONSTANT or node.attrs["value"] is not None or node.array.size <= _PRINTED:
        return None
    return node.with_attrs(value=np.resize(np.array([2, 0, 1]).astype(node.dtype.numpy), node.dims))


def _is_known(call: Node, backend: Backend) -> bool:
    if call.attrs["target"] in BUILT_IN_TARGETS | user_calls.registered_targets() or is_check(call):
        return True
    # The CPU takes every instruction, and only then looks up the targets.
    if backend.claim(call) or backend.target.kind != "cpu" and backend.supports(call):
        return True
    with suppress(HlowError):
        return custom_calls.custom_call(call) is not None
    return True  # It is malformed, which compiling will say along with its place.


def _never_called(*operands: object, **attributes: object) -> NoReturn:
    raise HlowError("it only stands in for an instruction that hlow cannot run")
