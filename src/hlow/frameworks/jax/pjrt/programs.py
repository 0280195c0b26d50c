"""Compiles what JAX sends, and answers its questions about the result."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from hlow.compiler.executable import Memory, program_of
from hlow.frameworks.jax import interrupts
from hlow.frameworks.jax.pjrt import buffers, callbacks, compiling
from hlow.frameworks.jax.pjrt.abi import ELEMENT_TYPES, PROGRAM_SLOTS, ExecutableRecord
from hlow.frameworks.jax.pjrt.arguments import CompileArgs, MemoryStatistics, ProgramCode
from hlow.frameworks.jax.pjrt.shutdown import stopped_at_exit
from hlow.frameworks.jax.pjrt.table import Handler, Words, forever, reply, row_major, text
from hlow.hlo.shapes import ArrayShape
from hlow.runtime.threads import thread_count

MEMORY_KIND = text(forever(b"device"))


class LoadedExecutable:
    """Owns all the memory that JAX is told about."""

    def __init__(self, code: bytes, options: bytes) -> None:
        self.request = compiling.Request(code, options, 1, thread_count(None))
        self.compilation = compiling.compiled(self.request)
        self.callbacks = callbacks.numbered(self.compilation.callbacks)
        program = program_of(self.compilation.executable)
        signature, donated = program.signature, list(program.donated)
        self.run = program.run_unshared
        if donated:
            self.run = functools.partial(interrupts.held_back, self.run)
        self._kept: list[object] = []

        parameters, results = signature.parameters, signature.results
        types = [ELEMENT_TYPES.index(shape.dtype.name) for shape in results]
        blanks = [buffers.blank(number, shape.dims) for number, shape in zip(types, results)]
        type_array = (ctypes.c_int32 * len(results))(*types)
        name, fingerprint = signature.name.encode(), self.compilation.fingerprint.encode()
        dims = self._array([size for shape in results for size in shape.dims])
        answers: dict[str, Sequence[int]] = {
            "Executable_Name": text(name),
            "Executable_Fingerprint": text(fingerprint),
            "Executable_NumOutputs": (len(results),),
            "Executable_OutputElementTypes": (ctypes.addressof(type_array), len(results)),
            "Executable_OutputDimensions": (len(results), dims, self._array([x.rank for x in results])),
            "Executable_OutputMemoryKinds": self._memory_kinds(results),
            "Executable_ParameterMemoryKinds": self._memory_kinds(parameters),
            "Executable_OutputLayouts": self._layouts(results),
            "Executable_ParameterLayouts": self._layouts(parameters),
            "Executable_GetCompiledMemoryStats": _memory_statistics(self.compilation.executable.memory),
        }
        replies = [reply(answers[slot]) for slot in PROGRAM_SLOTS]
        self._kept += [blanks, type_array, name, fingerprint, replies]
        fields = ExecutableRecord.words(
            owner=id(self),
            run=id(self.run),
            parameter_count=len(parameters),
            donated=self._array(donated),
            donated_count=len(donated),
            results=self._array([blank.address for blank in blanks]),
            result_count=len(results),
            replies=self._array([each.address for each in replies]),
        )
        self.record = Words(fields)

    def _array(self, values: Sequence[int]) -> int:
        self._kept.append(words := Words(values))
        return words.address

    def _memory_kinds(self, shapes: Sequence[ArrayShape]) -> tuple[int, ...]:
        return len(shapes), *(self._array([word] * len(shapes)) for word in MEMORY_KIND)

    def _layouts(self, shapes: Sequence[ArrayShape]) -> tuple[int, ...]:
        return len(shapes), self._array([row_major(shape.rank) for shape in shapes])


def _memory_statistics(memory: Memory) -> list[int]:
    return MemoryStatistics.words(
        argument_size_in_bytes=memory.argument_bytes,
        output_size_in_bytes=memory.result_bytes,
        temp_size_in_bytes=memory.temp_bytes,
        peak_memory_in_bytes=sum(memory),
    )


def _compile(address: int) -> None:
    args = CompileArgs.at(address)
    program = ProgramCode.at(args.program)
    if ctypes.string_at(program.format, program.format_size) != b"mlir":
        raise NotImplementedError("the plug-in takes only MLIR programs")
    code = ctypes.string_at(program.code, program.code_size)
    args.executable = load(code, ctypes.string_at(args.compile_options, args.compile_options_size))


def load(code: bytes, options: bytes) -> int:
    """A handle, which lives until JAX destroys it."""
    return forever(LoadedExecutable(code, options)).record.address


def at(handle: int) -> LoadedExecutable:
    return ctypes.py_object.from_address(handle + ExecutableRecord.owner.offset).value


# Executable_OptimizedProgram is left out: given one, jaxlib would parse it twice for every compile.
HANDLERS: dict[str, Handler] = {"Client_Compile": stopped_at_exit(_compile)}
