"""A program as a .hlow file keeps it: HLO text, and its constants apart from it, in any size and bit for bit.

%w = f32[512,512] custom-call(), custom_call_target="hlow_saved_constant", backend_config="3"
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.hlo import build, ops
from hlow.hlo.ir import Module, Node
from hlow.hlo.orders import Array
from hlow.hlo.rewrite import rewrite_module, with_weights
from hlow.hlo.weights import Weight, is_splat
from hlow.readers.hlo_text import read_hlo_text

_TARGET = "hlow_saved_constant"

Constant = Weight | Array  # flat; an array is the constant's bytes


def write_saved_form(module: Module) -> tuple[str, tuple[Constant, ...]]:
    constants: list[Constant] = []

    def stand_in(node: Node, constant: Constant) -> Node:
        constants.append(constant)
        number = str(len(constants) - 1)
        return build.make(ops.CUSTOM_CALL, shape=node.shape, target=_TARGET, backend_config=number)

    def rule(node: Node) -> Node | None:
        value = node.attrs["value"] if node.op is ops.CONSTANT else None
        if isinstance(value, Weight):
            return stand_in(node, value.reshape([value.size]))
        is_exact_as_text = value is None or value.size == 0 or value.size == 1 and (value == value).all()
        if value is None or is_exact_as_text:  # Text has no place for the bits of a NaN.
            return None
        if value.size > 1 and is_splat(value):
            scalar = build.constant(value.flat[:1].reshape(()), node.dtype)
            return build.broadcast(rule(scalar) or scalar, node.dims, ())
        return stand_in(node, np.ascontiguousarray(value).reshape(-1).view(np.uint8))

    return str(rewrite_module(with_weights(module), rule)), tuple(constants)


def read_saved_form(text: str, constants: Sequence[Constant], origin: str) -> Module:
    def rule(node: Node) -> Node | None:
        if node.op is not ops.CUSTOM_CALL or node.attrs["target"] != _TARGET:
            return None
        constant = constants[int(node.attrs["backend_config"])]
        flat = constant if isinstance(constant, Weight) else constant.view(node.dtype.numpy)
        return Node(ops.CONSTANT, node.shape, (), {"value": flat.reshape(node.dims)})

    return rewrite_module(read_hlo_text(text, origin), rule)
