"""Executables as bytes, for `serialize_executable` and JAX's compilation cache.

The bytes are a container, with its checksum. Any hlow reads "format" and "made_for", and the first two blobs:
JAX's bytecode and its compile options. The rest is for the hlow and the chip that it was made for, and any
other compiles the bytecode again.
"""

from __future__ import annotations

import ctypes
import functools
import io
import json
import os
from typing import NamedTuple

from hlow.backends import container
from hlow.backends.artifact import Artifact, as_blob, pack, unpack
from hlow.backends.interface import Backend
from hlow.compiler import pipeline
from hlow.compiler import programs as functions
from hlow.compiler.compiled import COMPILED_CLASSES, Compiled, Function, Program
from hlow.compiler.dump import request
from hlow.compiler.executable import origin_of
from hlow.compiler.partitioning.cached import calls_python
from hlow.compiler.working import compiling as working
from hlow.errors import HlowError
from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import callbacks, compiling, patches, programs
from hlow.frameworks.jax.pjrt.arguments import HandleArgs
from hlow.frameworks.jax.pjrt.compiling import Compilation, Request
from hlow.frameworks.jax.pjrt.programs import LoadedExecutable
from hlow.frameworks.jax.pjrt.shutdown import stopped_at_exit
from hlow.frameworks.jax.pjrt.table import Handler
from hlow.frameworks.jax.pjrt.traits import Traits
from hlow.kernel.ir import I64, POINTER
from hlow.kernel.structs import Field
from hlow.readers.source import Source

_FORMAT = "a JAX executable"
_NAME = "this serialised executable"
_SECRET = os.urandom(16).hex()


class ExecutableSerializeArgs(HandleArgs):
    serialized_bytes = Field(POINTER)
    serialized_bytes_size = Field(I64)
    serialized_executable = Field(POINTER)
    serialized_executable_deleter = Field(POINTER)


class ExecutableDeserializeAndLoadArgs(HandleArgs):
    serialized_executable = Field(POINTER)
    serialized_executable_size = Field(I64)
    loaded_executable = Field(POINTER)
    overridden_serialized_compile_options = Field(POINTER)
    overridden_serialized_compile_options_size = Field(I64)


class _Built(NamedTuple):
    compiled: Compiled
    compilation: Compilation  # with no executable and no source
    partitioned: bytes | None  # the source, if that is not the bytecode


def made_for(backend: Backend, relaxed: bool) -> str:
    """Equal wherever the same code may run, and gives the answers that compiling there would."""
    from hlow.compiler import saved

    return json.dumps([saved.made_for(backend, uses_host=True), relaxed, internals.versions()])


def _this_process() -> str:
    return f"{_SECRET} {os.getpid()}"


def _serialised(loaded: LoadedExecutable) -> bytes:
    compilation, asked = loaded.compilation, loaded.request
    origin, source = origin_of(compilation.executable), compilation.source
    compiled = origin.functions[""].compiled if origin.backend.storable else None
    bare = compilation._replace(executable=None, source=None)  # type: ignore[arg-type]
    built = pack(compiled and _Built(compiled, bare, source.content if source.form == "proto" else None))
    header = {
        "format": _FORMAT,
        "made_for": compiled and made_for(origin.backend, origin.relaxed),
        "devices": asked.device_count,
        "process": _this_process() if compilation.callbacks else None,
        "built": built.header,
    }
    file = io.BytesIO()
    container.write(file, Artifact(header, [as_blob(asked.code), as_blob(asked.options), *built.blobs]))
    return file.getvalue()


def _read(data: bytes) -> Artifact:
    stored = container.from_bytes(data, _NAME) if data.startswith(container.MAGIC) else None
    if stored is None or stored.header.get("format") != _FORMAT:
        raise HlowError(f"{_NAME} is not hlow's: it is damaged, or XLA made it. Compile the function again")
    return stored


def _restored(stored: Artifact, asked: Request) -> Compilation:
    header, (_, _, *blobs) = stored
    if header["devices"] != asked.device_count:
        raise HlowError(f"{_NAME} is for {header['devices']} devices, not for {asked.device_count}")
    backend, relaxed = pipeline.backend_for(None), pipeline.chosen_relaxed(None)
    if header["made_for"] == made_for(backend, relaxed) and not (request.wanted() and _can_compile(asked)):
        built = unpack(Artifact(header["built"], blobs), [*COMPILED_CLASSES, _Built, Compilation, Traits])
        compilation = _loaded(built, asked, backend, relaxed)
    elif not _can_compile(asked):
        raise HlowError(f"{_NAME} is for another hlow, chip or setting, and Python functions partitioned it")
    else:
        compilation = compiling.compiled(asked)
    if compilation.callbacks and header["process"] != _this_process():
        _check_callbacks(compilation.callbacks)
    return compilation


def _can_compile(asked: Request) -> bool:
    """The bytecode knows a partitioning function by its address, which may mean nothing now."""
    return asked.device_count == 1 or not calls_python(internals.bytecode_to_text(asked.code))


def _loaded(built: _Built, asked: Request, backend: Backend, relaxed: bool) -> Compilation:
    source = (
        Source("proto", built.partitioned, "<jax>")
        if built.partitioned
        else Source("bytecode", asked.code, "<jax>")
    )
    function = Function(source, compiled=built.compiled, donated=tuple(built.compiled.donated))
    program = Program({"": function}, (), {}, backend, {}, relaxed)
    with working():
        executable = functions.executable(program, pipeline.options_for(backend, asked.threads), None)
    return built.compilation._replace(executable=executable, source=source)


def _check_callbacks(numbers: list[int]) -> None:
    """Another process's numbers are this one's only if JAX has just lowered the same program here."""
    offered = {id(function) for function in patches.callbacks_looked_up()}
    if not all(id(function) in offered for function in callbacks.numbered(numbers)):
        raise HlowError(f"{_NAME} calls Python functions of another process. Compile the function again")


_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype, _LIBC.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]


def _give(address: int, data: bytes) -> None:
    """In memory that JAX frees. Every slot that gives something serialised has this structure."""
    args, memory = ExecutableSerializeArgs.at(address), _LIBC.malloc(len(data) + 1)
    if not memory:
        raise MemoryError(f"Serialising takes {len(data):,} bytes")
    ctypes.memmove(memory, data, len(data))
    args.serialized_bytes, args.serialized_bytes_size, args.serialized_executable = memory, len(data), memory
    args.serialized_executable_deleter = ctypes.cast(_LIBC.free, ctypes.c_void_p).value


def _serialise(address: int) -> None:
    _give(address, _serialised(programs.at(HandleArgs.at(address).handle)))


def _compile_options(address: int) -> None:
    _give(address, programs.at(HandleArgs.at(address).handle).request.options)


def _deserialise(address: int) -> None:
    args = ExecutableDeserializeAndLoadArgs.at(address)
    stored = _read(bytes_at(args.serialized_executable, args.serialized_executable_size))
    code, options = (blob.tobytes() for blob in stored.blobs[:2])
    overriding = args.overridden_serialized_compile_options, args.overridden_serialized_compile_options_size
    options = bytes_at(*overriding) if all(overriding) else options
    args.loaded_executable = programs.load(args.handle, code, options, functools.partial(_restored, stored))


def bytes_at(address: int, count: int) -> bytes:
    """`ctypes.string_at` stops at 2 GiB."""
    return bytes((ctypes.c_char * count).from_address(address)) if count else b""


HANDLERS: dict[str, Handler] = {
    "Executable_Serialize": _serialise,
    "Executable_GetCompileOptions": _compile_options,
    "Executable_DeserializeAndLoad": stopped_at_exit(_deserialise),
}
