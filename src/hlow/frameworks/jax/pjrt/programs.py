"""Compiles what JAX sends, and answers its questions about the result."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
from collections.abc import Sequence

from hlow.backends.artifact import Artifact
from hlow.compiler import cache, entry
from hlow.compiler.dump import request
from hlow.compiler.executable import Executable, Memory, program_of
from hlow.compiler.pipeline import Unprinted
from hlow.frameworks.jax import internals, interrupts
from hlow.frameworks.jax.pjrt import buffers, callbacks
from hlow.frameworks.jax.pjrt.abi import ELEMENT_TYPES, PROGRAM_SLOTS, ExecutableRecord
from hlow.frameworks.jax.pjrt.arguments import CompileArgs, MemoryStatistics, ProgramCode
from hlow.frameworks.jax.pjrt.shutdown import stopped_at_exit
from hlow.frameworks.jax.pjrt.table import Handler, Words, forever, reply, row_major, text
from hlow.hlo.shapes import ArrayShape
from hlow.readers.source import Source

MEMORY_KIND = text(forever(b"device"))

_LAYOUT = re.compile(r'mhlo\.layout_mode = "\{([\d,]+)')  # minor to major


def _compiled(code: bytes, fingerprint: str) -> tuple[Executable, list[int]]:
    """With the numbers of its callbacks.

    A program's key is its text without source locations, so that it hits from any line of any script.
    Printing large constants is slow, so the cache also keeps a summary of the text of each bytecode.
    """
    is_dumped = request.bypasses_cache()
    print_text = functools.cache(lambda: internals.bytecode_to_text(code, with_locations=is_dumped))

    def summarise() -> Artifact:
        content = print_text()
        _refuse_other_layouts(content)
        digest = hashlib.sha256(content.encode()).hexdigest()
        return Artifact({"digest": digest, "callbacks": callbacks.numbers_in(content)}, [])

    key = "summary", internals.versions()
    summary = (summarise() if is_dumped else cache.fetch(key, fingerprint, summarise)).header
    source = Source("stablehlo", Unprinted(summary["digest"], print_text), "<jax>")
    executable = entry.compile(source, donate=True)
    print_text.cache_clear()  # The executable keeps its source.
    return executable, summary["callbacks"]


def _refuse_other_layouts(content: str) -> None:
    for layout in _LAYOUT.findall(content):
        axes = list(map(int, layout.split(",")))
        if axes != sorted(axes, reverse=True):
            raise NotImplementedError(f"arrays are row-major, and cannot have major_to_minor={axes[::-1]}")


class _LoadedExecutable:
    """Owns all the memory that JAX is told about."""

    def __init__(self, code: bytes) -> None:
        digest = hashlib.sha256(code).hexdigest()
        self.executable, numbers = _compiled(code, digest)
        self.callbacks = callbacks.numbered(numbers)
        program = program_of(self.executable)
        signature, donated = program.signature, list(program.donated)
        self.run = program.run_unshared
        if donated:
            self.run = functools.partial(interrupts.held_back, self.run)
        self._kept: list[object] = []

        parameters, results = signature.parameters, signature.results
        types = [ELEMENT_TYPES.index(shape.dtype.name) for shape in results]
        blanks = [buffers.blank(number, shape.dims) for number, shape in zip(types, results)]
        type_array = (ctypes.c_int32 * len(results))(*types)
        name, fingerprint = signature.name.encode(), digest.encode()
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
            "Executable_GetCompiledMemoryStats": _memory_statistics(self.executable.memory),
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
    args.executable = forever(_LoadedExecutable(code)).record.address  # until JAX destroys it


# Executable_OptimizedProgram is left out: given one, jaxlib would parse it twice for every compile.
HANDLERS: dict[str, Handler] = {"Client_Compile": stopped_at_exit(_compile)}
