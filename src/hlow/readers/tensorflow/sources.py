"""Tells TensorFlow's objects and files apart, and loads TensorFlow only once it has met one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hlow.errors import HlowError
from hlow.readers import foreign
from hlow.readers.record import Source

ORIGIN = "<tensorflow>"


def kind_of(model: object) -> str | None:
    """Of an object, of a folder's path, or of a file's bytes."""
    if isinstance(model, bytes):
        return foreign.tensorflow_kind(model)
    if isinstance(model, str):
        names = ("saved_model.pb", "saved_model.pbtxt")
        return "SavedModel" if any(os.path.isfile(os.path.join(model, name)) for name in names) else None
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(model).__mro__}
    if classes & {("keras", "Model"), ("tf_keras", "Model")}:
        return "Keras model"
    if ("tensorflow", "ConcreteFunction") in classes:
        return "concrete function"
    if ("tensorflow", "GraphDef") in classes:
        return "GraphDef"
    return "SavedModel" if ("tensorflow", "Trackable") in classes and hasattr(model, "signatures") else None


def read(
    model: Any,
    origin: str,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> Source:
    """For what `kind_of` knows."""
    kind = kind_of(model)
    if outputs is not None and kind != "GraphDef":
        raise HlowError(f"{origin} is a {kind}, and only a GraphDef's outputs can be chosen")
    if not isinstance(shapes, Mapping | None):
        raise HlowError(f"shapes must map the names of arguments to their shapes, not be {shapes!r}")
    if not isinstance(outputs, Sequence | None):
        raise HlowError(f"outputs must be a list of the names of tensors, not {outputs!r}")
    try:
        import tensorflow  # noqa: F401
    except ImportError as error:
        raise HlowError(
            f"{origin} is a {kind}, which hlow reads through TensorFlow: install hlow[tensorflow] ({error})"
        ) from None
    from hlow.readers.tensorflow import models, programs

    outputs = [outputs] if isinstance(outputs, str) else outputs
    match kind, model:
        case "concrete function", _:
            loaded = models.Loaded(os.fsdecode(model.name), {"": model})
        case "SavedModel", str():
            loaded = models.from_folder(model)
        case "SavedModel", _:
            loaded = models.from_saved_model(model, origin)
        case "Keras model", bytes():
            loaded = models.from_keras_file(model, origin)
        case "Keras model", _:
            loaded = models.from_keras(model, origin)
        case "GraphDef", bytes():
            loaded = models.from_graph_bytes(model, foreign.is_graph_text(model), origin, outputs)
        case _:
            loaded = models.from_graph(model, origin, outputs)
    return programs.source_of(loaded, origin, shapes or {}, is_live=kind == "concrete function")
