"""Tells other tools' model files: those that TensorFlow reads for hlow, and those that it refuses."""

from __future__ import annotations

import io
import re
import zipfile
from contextlib import suppress

from hlow.errors import HlowError

_TORCH_EXPORT = "pass the program itself, as in hlow.compile(torch.export.load(path))"
_TORCH_MODULE = "load the model in PyTorch, and pass torch.export.export(model, arguments) to hlow.compile"
_ONNX = (
    "an ONNX model",
    "export the model from its own framework instead, with torch.export or jax.export, or as StableHLO",
)
_PART_OF_SAVED_MODEL = ("only a part of a TensorFlow SavedModel", "give the folder that it is in")
_ARRAYS = ("a file of arrays", "give it after the program, as an input")
_BY_MEMBER = {
    "archive_format": ("a PyTorch .pt2 archive", _TORCH_EXPORT),
    "serialized_exported_program.json": ("a PyTorch .pt2 archive", _TORCH_EXPORT),
    "data.pkl": ("a PyTorch checkpoint or TorchScript archive", _TORCH_MODULE),
}
_ZIP = b"PK\x03\x04"
_GRAPH_TEXT = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+node\s*+:?\s*+\{\s*+\w++\s*+:")
# A first field that holds a name, and then a word such as Const. An HloProto seldom starts so.
_FIRST_NODE = re.compile(rb"(?:\x0a[\x80-\xff]{0,4}[\0-\x7f]){2}[!-~]++\x12[\0-\x7f][A-Z_]")


def tensorflow_kind(data: bytes) -> str | None:
    if data.startswith(b"\x89HDF") or "model.weights.h5" in _members(data):
        return "Keras model"
    return "GraphDef" if is_graph_text(data) or _is_graph_message(data) else None


def is_graph_text(data: bytes) -> bool:
    return bool(_GRAPH_TEXT.match(data))


def _is_graph_message(data: bytes) -> bool:
    if not _FIRST_NODE.match(data):
        return False
    # A NodeDef's attributes are where the module in an HloProto has a number. That also has computations.
    node = _fields(_fields(data).get(1))
    return isinstance(node.get(5), bytes) or node.keys() == {1, 2}


def check_not_foreign(data: bytes, origin: str) -> None:
    if known := _format(data):
        name, way_in = known
        raise HlowError(f"{origin} is {name}, which hlow does not read as a program: {way_in}")


def _format(data: bytes) -> tuple[str, str] | None:
    if data.startswith(_ZIP):
        return _archive_format(data)
    if data[4:8] == b"TFL3":
        return "a TensorFlow Lite model", "give the model that it was converted from"
    if data[4:9] == b"\0\0\0\0{":  # safetensors: the length of a JSON header, then the header
        return _ARRAYS
    return _ARRAYS if data.startswith(b"\x93NUMPY") else _message_format(data)


def _members(data: bytes) -> list[str]:
    if data.startswith(_ZIP):
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            return [name.rpartition("/")[2] for name in zipfile.ZipFile(io.BytesIO(data)).namelist()]
    return []


def _archive_format(data: bytes) -> tuple[str, str] | None:
    names = _members(data)
    if names and all(name.endswith(".npy") for name in names):
        return _ARRAYS
    return next((found for member, found in _BY_MEMBER.items() if member in names), None)


def _message_format(data: bytes) -> tuple[str, str] | None:
    """Protocol buffers have no signature, so these go by the fields that each kind of message must have."""
    fields = _fields(data)
    if isinstance(fields.get(1), int):  # a version
        if isinstance(fields.get(7), bytes):  # ModelProto.graph
            return _ONNX
        return _PART_OF_SAVED_MODEL if fields.keys() == {1, 2} else None
    return None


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
