"""A concrete `tf.function`, which TensorFlow's own bridge turns into HLO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.readers.proto import read_proto

ORIGIN = "<tensorflow>"


class Captures:
    """The variables and tensors that a function closes over: its last parameters, and its last results."""

    def __init__(self, function: Any, module: Module) -> None:
        variables = {id(variable.handle): variable for variable in function.variables}
        self._values = [variables.get(id(tensor), tensor) for tensor in function.captured_inputs]
        self.argument_count = len(function.inputs) - len(self._values)
        self.result_count = len(function.outputs)
        if len(module.entry.parameters) != len(function.inputs):
            raise HlowError(f"{ORIGIN}: a tensor sets a shape or an axis; make it a Python value")
        if any(value.dtype.name == "resource" for value in self._values):
            raise HlowError(f"{ORIGIN}: the function captures a resource that is not a plain tf.Variable")
        self._updates = {}  # TensorFlow marks a variable's new value as an alias of the old
        for alias in module.aliases:
            result = alias.output_path[0] if alias.output_path else 0
            self._updates[result] = self._values[alias.parameter - self.argument_count]
        results = module.entry.root.shape
        if len(getattr(results, "elements", [results])) != self.result_count + len(self._updates):
            raise HlowError(f"{ORIGIN}: cannot tell which variables the function updates")

    def read(self) -> list[Any]:
        import tensorflow as tf

        return [np.asarray(tf.convert_to_tensor(value)) for value in self._values]

    def write(self, results: Sequence[Any]) -> None:
        for number, variable in self._updates.items():
            variable.assign(np.asarray(results[number]))


def read_function(function: Any) -> tuple[bytes, Captures | None]:
    """An HloModuleProto, and what the function captures."""
    import tensorflow as tf
    from tensorflow.python.eager.polymorphic_function import compiler_ir

    inputs = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    for tensor in inputs:
        if tensor.dtype == tf.resource or not tensor.shape.is_fully_defined():
            raise HlowError(
                f"{ORIGIN}: the argument {tensor.op.name} is {tensor.dtype.name}{tensor.shape}, "
                "but every argument must be a tensor of a known shape"
            )
    try:
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
        proto = compiler_ir.from_concrete_function(function, specs)("hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        reason = " ".join(str(error).split())[:1000]
        raise HlowError(f"{ORIGIN}: TensorFlow cannot turn this function into HLO: {reason}") from None
    return proto, Captures(function, read_proto(proto, ORIGIN)) if function.captured_inputs else None
