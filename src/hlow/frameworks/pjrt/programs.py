"""Compiles what JAX sends, and answers its questions about the result."""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any

from hlow.backends.artifact import Artifact, as_blob
from hlow.compiler import cache, pipeline
from hlow.compiler.dump import request
from hlow.frameworks import jax_internals
from hlow.frameworks.pjrt import buffers, callbacks
from hlow.frameworks.pjrt.abi import ANSWER, ELEMENT_TYPES, HANDLE, Loaded
from hlow.frameworks.pjrt.shutdown import stopped_at_exit
from hlow.frameworks.pjrt.table import Handler, Words, forever, object_at, text, words_at
from hlow.readers.source import Source

MEMORY_KIND = text(forever(b"device"))

_MAX_CACHED_BYTECODE = 1 << 22  # Larger is mostly constants, which would be stored twice.


def _decoded(code: bytes) -> str:
    """Text without source locations, so that a program hits the cache from any line of any script."""
    is_dumped = request.bypasses_cache()
    if is_dumped or len(code) > _MAX_CACHED_BYTECODE:
        return jax_internals.bytecode_to_text(code, with_locations=is_dumped)

    def decode() -> Artifact:
        return Artifact({}, [as_blob(jax_internals.bytecode_to_text(code).encode())])

    return cache.fetch(("decoded", jax_internals.versions()), code, decode).blobs[0].tobytes().decode()


class _Program:
    """Owns all the memory that JAX is told about."""

    def __init__(self, code: bytes) -> None:
        content = _decoded(code)
        self.callbacks = callbacks.named_in(content)
        self.executable = pipeline.compile(Source("stablehlo", content, "<jax>"), donate=True)
        signature, donated = self.executable._signature, list(self.executable._donated)
        self.run = self.executable._run_unshared
        self.name, self.fingerprint = signature.name.encode(), hashlib.sha256(code).hexdigest().encode()

        results = signature.results
        types = [ELEMENT_TYPES.index(shape.dtype.name) for shape in results]
        self.types = (ctypes.c_int32 * len(results))(*types)
        self.dims = Words([size for shape in results for size in shape.dims])
        self.ranks = Words([shape.rank for shape in results])
        self.kinds, self.kind_sizes = (Words([word] * len(results)) for word in MEMORY_KIND)
        self.blanks = [buffers.blank(number, shape.dims) for number, shape in zip(types, results)]
        self.blank_addresses, self.donated = Words([x.address for x in self.blanks]), Words(donated)
        fields = {
            Loaded.OWNER: id(self),
            Loaded.RUN: id(self.run),
            Loaded.PARAMETER_COUNT: len(signature.parameters),
            Loaded.DONATED: self.donated.address,
            Loaded.DONATED_COUNT: len(donated),
            Loaded.RESULTS: self.blank_addresses.address,
            Loaded.RESULT_COUNT: len(results),
        }
        self.record = Words([fields[field] for field in Loaded])


def _compile(address: int) -> None:
    args = words_at(address)
    code, size, form, form_size = words_at(args[3])[2:6]
    if ctypes.string_at(form, form_size) != b"mlir":
        raise NotImplementedError("the plug-in takes only MLIR programs")
    args[6] = forever(_Program(ctypes.string_at(code, size))).record.address  # until JAX destroys it


def _program(args: Any) -> _Program:
    return object_at(args[HANDLE], Loaded.OWNER)


def _getter(words: Any) -> Handler:
    def answer(address: int) -> None:
        args = words_at(address)
        values = words(_program(args))
        args[ANSWER : ANSWER + len(values)] = values

    return answer


def _memory_statistics(program: _Program) -> tuple[int, ...]:
    memory = program.executable.memory
    return 0, memory.argument_bytes, memory.result_bytes, 0, memory.temp_bytes, 0, 0, 0, 0, 0, sum(memory)


# Executable_OptimizedProgram is left out: given one, jaxlib would parse it twice for every compile.
HANDLERS: dict[str, Handler] = {
    "Client_Compile": stopped_at_exit(_compile),
    "Executable_Name": _getter(lambda p: text(p.name)),
    "Executable_Fingerprint": _getter(lambda p: text(p.fingerprint)),
    "Executable_OutputElementTypes": _getter(lambda p: (ctypes.addressof(p.types), len(p.types))),
    "Executable_OutputDimensions": _getter(lambda p: (len(p.types), p.dims.address, p.ranks.address)),
    "Executable_OutputMemoryKinds": _getter(lambda p: (len(p.types), p.kinds.address, p.kind_sizes.address)),
    "Executable_GetCompiledMemoryStats": _getter(_memory_statistics),
}
