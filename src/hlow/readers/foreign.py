"""Tells the model files that hlow does not read, so that a refusal can say how to get their programs in."""

from __future__ import annotations

import io
import zipfile
from contextlib import suppress

from hlow.errors import HlowError

_TORCH_EXPORT = "pass the program itself, as in hlow.compile(torch.export.load(path))"
_TORCH_MODULE = "load the model in PyTorch, and pass torch.export.export(model, arguments) to hlow.compile"
_CONCRETE = "pass a concrete function to hlow.compile"
_ONNX = (
    "an ONNX model",
    "export the model from its own framework instead, with torch.export or jax.export, or as StableHLO",
)
_GRAPH_DEF = (
    "a TensorFlow GraphDef",
    f"import it with tf.compat.v1.wrap_function and tf.import_graph_def, and {_CONCRETE}",
)
SAVED_MODEL = ("a TensorFlow SavedModel", f"open it with tf.saved_model.load, and {_CONCRETE}")
_KERAS = ("a Keras or HDF5 file", f"load the model, wrap it in tf.function, and {_CONCRETE}")
_ARRAYS = ("a file of arrays", "give it after the program, as an input")
_BY_START = {b"\x93NUMPY": _ARRAYS, b"\x89HDF": _KERAS}
_BY_MEMBER = {
    "archive_format": ("a PyTorch .pt2 archive", _TORCH_EXPORT),
    "serialized_exported_program.json": ("a PyTorch .pt2 archive", _TORCH_EXPORT),
    "data.pkl": ("a PyTorch checkpoint or TorchScript archive", _TORCH_MODULE),
    "model.weights.h5": _KERAS,
}


def refusal(origin: str, format_and_way_in: tuple[str, str]) -> HlowError:
    name, way_in = format_and_way_in
    return HlowError(f"{origin} is {name}, which hlow does not read as a program: {way_in}")


def check_not_foreign(data: bytes, origin: str) -> None:
    if known := _format(data):
        raise refusal(origin, known) from None


def _format(data: bytes) -> tuple[str, str] | None:
    if data.startswith(b"PK\x03\x04"):
        return _archive_format(data)
    if data[4:8] == b"TFL3":
        return "a TensorFlow Lite model", f"load the model that it was converted from, and {_CONCRETE}"
    if data[4:9] == b"\0\0\0\0{":  # safetensors: the length of a JSON header, then the header
        return _ARRAYS
    if data.startswith(b"node {"):
        return _GRAPH_DEF
    known = (found for start, found in _BY_START.items() if data.startswith(start))
    return next(known, None) or _message_format(data)


def _archive_format(data: bytes) -> tuple[str, str] | None:
    names: list[str] = []
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        names = [name.rpartition("/")[2] for name in zipfile.ZipFile(io.BytesIO(data)).namelist()]
    if names and all(name.endswith(".npy") for name in names):
        return _ARRAYS
    return next((found for member, found in _BY_MEMBER.items() if member in names), None)


def _message_format(data: bytes) -> tuple[str, str] | None:
    """Protocol buffers have no signature, so these go by the fields that each kind of message must have."""
    fields = _fields(data)
    if isinstance(fields.get(1), int):  # a version
        if isinstance(fields.get(7), bytes):  # ModelProto.graph
            return _ONNX
        return SAVED_MODEL if fields.keys() == {1, 2} else None
    # A NodeDef has a name, an op and attributes. The module in an HloProto has a number in the last place.
    node = _fields(fields.get(1))
    return _GRAPH_DEF if all(isinstance(node.get(number), bytes) for number in (1, 2, 5)) else None


def _fields(message: object) -> dict[int, object]:
    """The first value for each field's number, or none if these are not the bytes of a message."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    if not isinstance(message, bytes):
        return {}
    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        return {}
    return {fields[n].field_number: fields[n].data for n in reversed(range(len(fields)))}
