"""Turns whatever the user has into clean text or a proto's bytes, and tells the form by its content."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.limits import MAX_SOURCE_BYTES
from hlow.hlo.weights import snapshot
from hlow.readers import foreign
from hlow.readers.framing import find_program, second_module
from hlow.readers.record import Source
from hlow.readers.tensorflow import sources as tensorflow

FORMS = "HLO text, StableHLO text or bytecode, an HloModuleProto or an HloProto"

_CONTROL_BYTES = re.compile(rb"[\x00-\x06\x0e-\x19]")
# The tag of its first or second field, then that field's length. The rest is full of small numbers.
_PROTO_START = re.compile(rb"[\x0a\x12][^\0]")
_UNDECODED = "\ufffd"
_HEADER = re.compile(r"HloModule |ENTRY |func\.func|module [@{]")
_CHUNK_BYTES = 1 << 24
_START = 1 << 16  # characters that tell a text's form


def load(source: object) -> Source:
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        path = os.fsdecode(source)
        return tensorflow.read(path, path) if tensorflow.kind_of(path) else from_bytes(_read_file(path), path)
    if isinstance(source, str):
        if foreign.is_graph_text(source[:_START].encode(errors="replace")):
            return from_tensorflow(source)
        return _from_text(source, "<text>")
    if isinstance(source, bytes | bytearray | memoryview):
        return from_bytes(bytes(source), "<bytes>")
    if hasattr(source, "as_text") and hasattr(source, "compiler_ir"):
        return _from_lowered(source)
    if hasattr(source, "mlir_module_serialized"):
        return _from_exported(source, "<jax>")
    if tensorflow.kind_of(source):
        return tensorflow.read(source, tensorflow.ORIGIN)
    if hasattr(source, "get_concrete_function"):
        raise HlowError("a tf.function has no signature yet: pass what its get_concrete_function returns")
    if hasattr(source, "graph_signature") and hasattr(source, "run_decompositions"):
        from hlow.readers.aten.exported import read_exported

        text, weights, state = read_exported(source)
        return Source("hlo", text, "<torch>", tuple(map(snapshot, weights)), state=state)
    raise HlowError(
        f"cannot read a program from a {type(source).__name__}: "
        "pass a path, text, bytes, a Module or the result of jax.jit(f).lower(...)"
    )


def from_tensorflow(
    model: object,
    *,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> Source:
    """A concrete function, SavedModel, Keras model or frozen GraphDef, for `hlow.compile` or `hlow.parse`.

    Those take the model itself too, where neither option is needed.
    `outputs` names the tensors that a GraphDef is to give. The default is those that nothing reads.
    `shapes` gives the shapes of arguments, by their names, where the model leaves them open. None stays open.
    """
    origin = tensorflow.ORIGIN
    if isinstance(model, os.PathLike) or (isinstance(model, str) and _is_path(model)):
        origin = os.fsdecode(model)
        model = origin if tensorflow.kind_of(origin) else _read_file(origin)
    elif isinstance(model, str):
        model = model.encode(errors="replace")
    if isinstance(model, bytes | bytearray | memoryview):
        model = _gunzip(bytes(model), origin)
    if not tensorflow.kind_of(model):
        raise HlowError(f"{origin} is no TensorFlow model, so it has no outputs or shapes to choose")
    return tensorflow.read(model, origin, outputs, shapes)


def _is_path(text: str) -> bool:
    if "\n" in text or not text.strip():
        return False
    return os.path.exists(text) or not (find_program(text) or "{" in text)


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return _read_within_limit(file, path)
    except (OSError, ValueError) as error:
        raise HlowError(f"cannot read {path[:300]}: {getattr(error, 'strerror', None) or error}") from None


def _gunzip(data: bytes, origin: str) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), origin)
    except (OSError, EOFError, zlib.error) as error:
        raise HlowError(f"{origin}: damaged gzip data: {error}") from None


def _read_within_limit(file: io.BufferedIOBase, origin: str) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(_CHUNK_BYTES):
        size += len(chunk)
        if size > MAX_SOURCE_BYTES:
            raise HlowError(f"{origin}: a program may take at most {MAX_SOURCE_BYTES:,} bytes")
        chunks.append(chunk)
    return b"".join(chunks)


def _from_lowered(lowered: Any) -> Source:
    # Newer JAX turns the arrays that a function closes over into parameters, and has no public way to get
    # them. These two attributes are all that the readers use of its private API.
    closed_over = getattr(getattr(lowered, "_lowering", None), "const_args", ())
    arrays = tuple(getattr(x, "_base_array", x) for x in closed_over)  # a random key wraps its array
    return Source("stablehlo", lowered.as_text(debug_info=True), "<jax>", arrays)


def _from_exported(exported: Any, origin: str) -> Source:
    from hlow.readers.jax_export import source_of

    return source_of(exported, origin)


def from_bytes(data: bytes, origin: str) -> Source:
    data = _gunzip(data, origin)
    if data.startswith(b"\x89HLOW"):
        raise HlowError(f"{origin} is a compiled program: open the file with hlow.load")
    if data.startswith(b"ML\xefR"):
        return Source("bytecode", data, origin)
    # A flatbuffer starts with the small offset of its root.
    if data[1:4] == bytes(3) and b"ML\xefR" in data:
        from hlow.readers.jax_export import deserialise

        return _from_exported(deserialise(data, origin), origin)
    if tensorflow.kind_of(data):
        return tensorflow.read(data, origin)
    is_binary = _CONTROL_BYTES.search(data, 0, 1 << 16)
    if is_binary and _PROTO_START.match(data):
        return Source("proto", data, origin)
    if is_binary:
        foreign.check_not_foreign(data, origin)
    text = data.decode(json.detect_encoding(data), "replace")  # As in JSON, a program starts in ASCII.
    # Enough random bytes hold something like the start of a program. A log may hold a few beside a real one.
    if is_binary and _UNDECODED in text and not _HEADER.search(text):
        raise HlowError(f"{origin} is not a program: expected {FORMS}, found binary data")
    return _from_text(text, origin)


def _from_text(text: str, origin: str) -> Source:
    if found := find_program(text):
        if line := second_module(*found):
            warnings.warn(
                f"{origin}:{line}: a second module starts here; only the first is read", stacklevel=2
            )
        return Source(*found, origin)
    if start := text.removeprefix("\ufeff").lstrip()[:60]:
        shown = repr(start) if "".join(start.split()).isprintable() else "binary data"
        raise HlowError(f"{origin} is not a program: expected {FORMS}, found {shown}")
    raise HlowError(f"{origin} is empty; expected {FORMS}")
