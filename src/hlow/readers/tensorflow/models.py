"""Loads a SavedModel, a Keras model or a frozen GraphDef as concrete functions."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf import text_format

from hlow.errors import HlowError
from hlow.readers.tensorflow.bridge import reason

_SAFE_KERAS = (3, 12)  # Before it, a crafted file could run code in spite of `safe_mode`.
_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")


class Loaded(NamedTuple):
    name: str
    functions: dict[str, Any]  # A lone one has the name "".
    owner: Any = None


@contextmanager
def _refusing(origin: str, action: str) -> Iterator[None]:
    try:
        yield
    except HlowError:
        raise
    except Exception as error:  # A damaged file makes TensorFlow and Keras raise errors of every class.
        raise HlowError(f"{origin}: {action}: {reason(error) or type(error).__name__}") from None


def from_folder(path: str) -> Loaded:
    with _refusing(path, "TensorFlow cannot load this SavedModel"):
        loaded = tf.saved_model.load(os.path.abspath(path))  # so that no path passes for an address
    return from_saved_model(loaded, path)


def from_saved_model(loaded: Any, origin: str) -> Loaded:
    functions = dict(loaded.signatures)
    if not functions:
        raise HlowError(
            f"{origin} has no signature: save it with signatures=, or load it and pass a concrete function"
        )
    first, *others = map(_identity, functions.values())
    if all(other == first for other in others):  # Keras saves its one function under two names.
        functions = {"": next(iter(functions.values()))}
    return Loaded("model", functions, loaded)


def _identity(function: Any) -> object:
    """Equal for two signatures that do the same, whatever their wrappers are called."""
    graph = function.graph.as_graph_def()
    library = {each.signature.name: each for each in graph.library.function}

    def of_attribute(value: Any) -> object:
        if value.HasField("func") and (callee := library.get(value.func.name)):
            return of_nodes(callee.node_def), dict(callee.ret), list(callee.signature.input_arg)
        return value

    def of_nodes(nodes: Sequence[Any]) -> object:
        return [
            (
                node.name,
                node.op,
                list(node.input),
                {k: of_attribute(v) for k, v in node.attr.items() if k[0] != "_"},
            )
            for node in nodes
        ]

    tensors = [[x.name for x in each] for each in (function.inputs, function.outputs)]
    return of_nodes(graph.node), tensors, list(map(id, function.captured_inputs))


def from_keras_file(data: bytes, origin: str) -> Loaded:
    with _refusing(origin, "Keras cannot load this file as a model"):
        import keras

        if tuple(map(int, keras.__version__.split(".")[:2])) < _SAFE_KERAS:
            raise HlowError(
                f"{origin}: only Keras {_SAFE_KERAS[0]}.{_SAFE_KERAS[1]} and later load a file safely"
            )
        # Keras tells a format by its file's name.
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.keras" if data.startswith(b"PK") else "model.h5")
            with open(path, "wb") as file:
                file.write(data)
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
    return from_keras(model, origin)


def from_keras(model: Any, origin: str) -> Loaded:
    import keras

    is_keras_3 = isinstance(model, keras.Model)
    if is_keras_3 and (backend := keras.backend.backend()) != "tensorflow":
        raise HlowError(f"{origin}: Keras runs on {backend} here; set KERAS_BACKEND=tensorflow")
    if not (inputs := getattr(model, "inputs", None)):
        raise HlowError(
            f"{origin}: the model {model.name} does not know its inputs: begin it with keras.Input, or pass "
            "tf.function(model).get_concrete_function(tf.TensorSpec(...))"
        )
    nested = getattr(model, "input", inputs)
    nested = inputs[0] if len(inputs) == 1 and not isinstance(nested, dict) else nested
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in tf.nest.flatten(nested)]

    def call(*arguments: Any) -> Any:
        return model(tf.nest.pack_sequence_as(nested, arguments), training=False)

    with _refusing(origin, f"TensorFlow cannot trace the model {model.name}"):
        return Loaded(model.name, {"": tf.function(call).get_concrete_function(*specs)}, model)


def from_graph_bytes(data: bytes, is_text: bool, origin: str, outputs: Sequence[str] | None) -> Loaded:
    with _refusing(origin, "this GraphDef is damaged"):
        message = tf.compat.v1.GraphDef
        graph = (
            text_format.Parse(data.decode("utf-8-sig"), message()) if is_text else message.FromString(data)
        )
    return from_graph(graph, origin, outputs)


def from_graph(graph: Any, origin: str, outputs: Sequence[str] | None) -> Loaded:
    """Its arguments are the placeholders, in order, or those of them that the named outputs need."""
    with _refusing(origin, "TensorFlow cannot import this GraphDef"):
        whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph, name=""), [])
    by_name = {op.name: op for op in whole.graph.get_operations()}
    ops = [by_name[node.name] for node in graph.node if node.name in by_name]
    results = _sinks(ops) if outputs is None else [_tensor(by_name, name, ops, origin) for name in outputs]
    if not results:
        raise HlowError(f"{origin}: the graph has no outputs")
    needed = _ancestors([x.op for x in results])
    if variable := next((op for op in ops if op in needed and op.type in _VARIABLE_OPS), None):
        raise HlowError(f"{origin} is not frozen: it has the variable {variable.name}, but not its value")
    inputs = [op.outputs[0] for op in ops if op.type == "Placeholder" and (outputs is None or op in needed)]
    with _refusing(origin, "TensorFlow cannot make a function of this GraphDef"):
        return Loaded("graph", {"": whole.prune(inputs, results)}, whole)


def _sinks(ops: Sequence[Any]) -> list[Any]:
    used = {before for op in ops for before in _predecessors(op)}
    sinks = [op for op in ops if op not in used and op.type not in ("Const", "Placeholder")]
    return [x for op in sinks for x in op.outputs]


def _tensor(by_name: dict[str, Any], name: str, ops: Sequence[Any], origin: str) -> Any:
    node, _, number = str(name).partition(":")
    numbered = {str(n): x for n, x in enumerate(by_name[node].outputs)} if node in by_name else {}
    if (tensor := numbered.get(number or "0")) is None:
        ends = ", ".join(x.name for x in _sinks(ops)[:10])
        raise HlowError(f"{origin} has no tensor {name!r}; those that nothing reads are {ends}")
    return tensor


def _predecessors(op: Any) -> list[Any]:
    return [*(x.op for x in op.inputs), *op.control_inputs]


def _ancestors(pending: list[Any]) -> set[Any]:
    found = set()
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += _predecessors(op)
    return found
