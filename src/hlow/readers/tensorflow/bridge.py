"""One concrete function, through TensorFlow's bridge."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.polymorphic_function import compiler_ir

from hlow.errors import HlowError
from hlow.hlo import build, dtypes
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Alias, Computation, Module, Node
from hlow.hlo.rewrite import inlined
from hlow.hlo.shapes import ArrayShape
from hlow.readers.bounded import markers
from hlow.readers.bounded.inference import with_sizes
from hlow.readers.bounded.scope import Place
from hlow.readers.proto import read_proto
from hlow.readers.tensorflow.misread import check_sizes_are_followed


class Traced(NamedTuple):
    function: Any  # a concrete function
    name: str
    origin: str
    names: tuple[str, ...]  # of its arguments
    shapes: tuple[tuple[int | None, ...], ...]
    captures: tuple[Any, ...]  # the variables and tensors that it closes over
    owner: Any  # TensorFlow frees the variables of a loaded model with this


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:1000]


def traced(
    function: Any, name: str, origin: str, shapes: Mapping[str, Sequence[int | None]], owner: Any = None
) -> Traced:
    """`shapes` says more about the arguments that it names."""
    inputs = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    names = tuple(tensor.op.name for tensor in inputs)
    found = tuple(_shape(tensor, shapes.get(tensor.op.name), origin) for tensor in inputs)
    try:
        candidates = [*function.variables, *getattr(owner, "variables", ())]
    except AssertionError as error:  # A function does not keep its variables alive.
        raise HlowError(f"{origin}: {reason(error)}") from None
    variables = {id(getattr(variable, "handle", None)): variable for variable in reversed(candidates)}
    captures = tuple(variables.get(id(tensor), tensor) for tensor in function.captured_inputs)
    if any(value.dtype == tf.resource for value in captures):
        raise HlowError(f"{origin}: the function captures a resource that is not a plain tf.Variable")
    return Traced(function, re.sub(r"^__inference_|_\d+$", "", name), origin, names, found, captures, owner)


def _shape(tensor: Any, given: Sequence[int | None] | None, origin: str) -> tuple[int | None, ...]:
    argument = f"{origin}: the argument {tensor.op.name}"
    if tensor.dtype in (tf.resource, tf.string, tf.variant):
        raise HlowError(
            f"{argument} is a {tensor.dtype.name}, but every argument must be a tensor of numbers"
        )
    try:
        shape = tensor.shape.merge_with(given)
    except (TypeError, ValueError):
        raise HlowError(f"{argument} is {tensor.shape}, so its shape cannot be {given!r}") from None
    if shape.rank is None:
        raise HlowError(f"{argument} has no known rank: {how_to_give_a_shape(tensor.op.name, (None, 8))}")
    return tuple(shape.as_list())


def how_to_give_a_shape(name: str, shape: Sequence[int | None]) -> str:
    written = ",".join("?" if size is None else str(size) for size in shape)
    return (
        f"give its shape, as in hlow.from_tensorflow(model, shapes={{{name!r}: {tuple(shape)}}}) "
        f"or --shape {name}={written}"
    )


def lowered(model: Traced, shapes: Sequence[Dims], varying: Sequence[Place] = ()) -> Module:
    """It takes the arguments and then the captures, and gives the results and then the updated variables.

    Each update is an alias of its variable. For a `varying` dimension, `shapes` has the bound.
    """
    function, count = model.function, len(shapes)
    specs = [tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, function.inputs)]
    specs += [tf.TensorSpec([], tf.int32)] * len(varying)

    def with_shapes(*arguments: Any) -> Any:
        arrays = list(arguments[:count])
        for (number, axis), size in zip(varying, arguments[count:]):
            arrays[number] = xla.set_dynamic_dimension_size(arrays[number], axis, size)
        return function._call_flat(arrays, function.captured_inputs)  # the only way to pass them flat

    try:
        is_as_traced = all(x.shape.is_fully_defined() for x in function.inputs[:count])
        outer = (
            function
            if is_as_traced
            else tf.function(with_shapes, autograph=False).get_concrete_function(*specs)
        )
        proto = compiler_ir.from_concrete_function(outer, specs)("hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        raise HlowError(
            f"{model.origin}: TensorFlow cannot turn this function into HLO: {reason(error)}"
        ) from None
    module = read_proto(proto, model.origin, infers_sizes=False)
    if len(module.entry.parameters) != len(outer.inputs):
        raise HlowError(f"{model.origin}: a tensor sets a shape or an axis; make it a Python value")
    module = _in_order(model, module, outer.captured_inputs, varying)
    if not any(map(markers.is_marker, module.nodes)):
        return module
    if not varying:
        check_sizes_are_followed(function, proto, model.origin)
    sized = with_sizes(module, {(number, 0, axis) for number, axis in varying})
    if sized.aliases != module.aliases:
        raise HlowError(f"{model.origin}: the function gives a variable a size that varies")
    return sized


def _in_order(model: Traced, module: Module, captured: Sequence[Any], varying: Sequence[Place]) -> Module:
    """A function that calls another captures only some of that one's tensors, and in any order."""
    entry, count = module.entry, len(model.names)
    parameters = [build.parameter(n, entry.parameters[n].shape, name) for n, name in enumerate(model.names)]
    for value in model.captures:
        dtype = dtypes.from_numpy(np.dtype(value.dtype.as_numpy_dtype))
        shape = ArrayShape(dtype, tuple(tf.shape(value).numpy().tolist()))
        parameters.append(build.parameter(len(parameters), shape, f"captured{len(parameters) - count}"))
    numbers = {id(tensor): count + n for n, tensor in enumerate(model.function.captured_inputs)}
    arguments: list[Node] = parameters[:count] + [
        markers.get_size(parameters[n], axis) for n, axis in varying
    ]
    arguments += [parameters[numbers[id(tensor)]] for tensor in captured]
    code = inlined(entry, arguments)
    results = build.elements(code.value)
    updated = {
        (alias.output_path or (0,))[0]: arguments[alias.parameter].attrs["number"] for alias in module.aliases
    }
    if sorted(updated) != list(range(len(model.function.outputs), len(results))):
        raise HlowError(f"{model.origin}: cannot tell which variables the function updates")
    aliases = tuple(Alias((result,) * (len(results) > 1), updated[result]) for result in sorted(updated))
    main = Computation("main", parameters, build.one_or_tuple(results), code.effects)
    return replace(module, name=model.name, entry=main, aliases=aliases, donors=())
