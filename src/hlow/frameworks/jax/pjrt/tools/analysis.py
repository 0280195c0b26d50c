"""What JAX may ask of a compiled program: its HLO, its costs and its memory. All is worked out on request."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from hlow.compiler.executable import origin_of, program_of
from hlow.errors import HlowError
from hlow.frameworks.jax.pjrt import programs
from hlow.frameworks.jax.pjrt.arguments import HandleArgs, ProgramCode
from hlow.frameworks.jax.pjrt.programs import LoadedExecutable
from hlow.frameworks.jax.pjrt.table import Handler, Words, forever, text
from hlow.hlo.shapes import ArrayShape
from hlow.kernel.ir import I32, I64, POINTER
from hlow.kernel.structs import Field, Struct

_FORMAT = text(forever(b"hlo_with_config"))
_FLOAT = 3  # a PJRT_NamedValue_Type


class ExecutableOptimizedProgramArgs(HandleArgs):
    program = Field(POINTER)


class ExecutableGetCostAnalysisArgs(HandleArgs):
    num_properties = Field(I64)
    properties = Field(POINTER)


class NamedValue(Struct):
    struct_size = Field(I64)
    name = Field(POINTER, word=2)
    name_size = Field(I64)
    type = Field(I32)
    float_value = Field(I32, word=5)  # its bits
    value_size = Field(I64)


class ExecutableSizeOfGeneratedCodeInBytesArgs(HandleArgs):
    size_in_bytes = Field(I64)


class ExecutableGetCompiledMemoryStatsArgs(HandleArgs):
    generated_code_size_in_bytes = Field(I64)
    argument_size_in_bytes = Field(I64)
    output_size_in_bytes = Field(I64)
    alias_size_in_bytes = Field(I64)
    temp_size_in_bytes = Field(I64)
    host_generated_code_size_in_bytes = Field(I64)
    host_argument_size_in_bytes = Field(I64)
    host_output_size_in_bytes = Field(I64)
    host_alias_size_in_bytes = Field(I64)
    host_temp_size_in_bytes = Field(I64)
    peak_memory_in_bytes = Field(I64)
    total_size_in_bytes = Field(I64)


def _optimised_program(address: int) -> None:
    """JAX asks twice: for the size, and then with room for the code."""
    from hlow.frameworks.jax.pjrt.tools import optimised

    args = ExecutableOptimizedProgramArgs.at(address)
    program, code = ProgramCode.at(args.program), optimised.with_config(programs.at(args.handle))
    if program.code:
        assert program.code_size >= len(code)
        ctypes.memmove(program.code, code, len(code))
    program.code_size = len(code)
    program.format, program.format_size = _FORMAT


class _Properties:
    def __init__(self, costs: Mapping[str, float]) -> None:
        self.names, words = [name.encode() for name in costs], []
        for name, value in zip(self.names, costs.values()):
            start, size = text(name)
            (bits,) = struct.unpack("i", struct.pack("f", value))
            fields = {"name": start, "name_size": size, "type": _FLOAT, "float_value": bits, "value_size": 1}
            words += NamedValue.words(struct_size=NamedValue.SIZE, **fields)
        self.table = Words(words)


_properties: WeakKeyDictionary[LoadedExecutable, _Properties] = WeakKeyDictionary()


def _cost_analysis(address: int) -> None:
    from hlow.frameworks.jax.pjrt.tools import optimised
    from hlow.hlo.cost_analysis import cost_analysis

    args = ExecutableGetCostAnalysisArgs.at(address)
    loaded = programs.at(args.handle)
    properties = _properties.setdefault(loaded, _Properties(cost_analysis(optimised.module_of(loaded))))
    args.num_properties, args.properties = len(properties.names), properties.table.address


def costs_of_lowered(stablehlo: str) -> dict[str, float]:
    """Before any pass."""
    from hlow.hlo.cost_analysis import cost_analysis
    from hlow.readers.stablehlo import read_stablehlo

    try:
        return cost_analysis(read_stablehlo(stablehlo, "<jax>"))
    except HlowError as error:  # JAX then gives None. Compiling is where a refusal belongs.
        raise NotImplementedError(str(error)) from None


def _code_bytes(loaded: LoadedExecutable) -> int:
    """With the plan and the constants, which take memory for as long as the code does."""
    compiled = origin_of(loaded.compilation.executable).functions[""].compiled
    return sum(blob.size for blob in compiled.artifact.blobs) if compiled else 0


def _code_size(address: int) -> None:
    args = ExecutableSizeOfGeneratedCodeInBytesArgs.at(address)
    args.size_in_bytes = _code_bytes(programs.at(args.handle))


def _by_memory(arrays: Iterable[tuple[ArrayShape, bool]]) -> tuple[int, int]:
    """The bytes in the device's own memory, and those of the host's kinds."""
    totals = [0, 0]
    for shape, is_of_host in arrays:
        totals[is_of_host] += shape.nbytes
    return totals[0], totals[1]


def _memory_statistics(address: int) -> None:
    """Of one device."""
    args = ExecutableGetCompiledMemoryStatsArgs.at(address)
    loaded = programs.at(args.handle)
    program = program_of(loaded.compilation.executable)
    signature, traits = program.signature, loaded.compilation.traits
    parameters = [(shape, n in traits.parameter_memories) for n, shape in enumerate(signature.parameters)]
    results = [(shape, n in traits.result_memories) for n, shape in enumerate(signature.results)]
    args.argument_size_in_bytes, args.host_argument_size_in_bytes = _by_memory(parameters)
    args.output_size_in_bytes, args.host_output_size_in_bytes = _by_memory(results)
    aliased = [results[number] for number in program.runner.donations]
    args.alias_size_in_bytes, args.host_alias_size_in_bytes = _by_memory(aliased)
    args.temp_size_in_bytes, args.host_temp_size_in_bytes = program.runner.temp_bytes, 0
    args.generated_code_size_in_bytes, args.host_generated_code_size_in_bytes = _code_bytes(loaded), 0
    # A run has its results and its arena from start to end.
    fresh = args.output_size_in_bytes - args.alias_size_in_bytes + args.temp_size_in_bytes
    args.peak_memory_in_bytes = args.total_size_in_bytes = args.argument_size_in_bytes + fresh


HANDLERS: dict[str, Handler] = {
    "Executable_OptimizedProgram": _optimised_program,
    "Executable_GetCostAnalysis": _cost_analysis,
    "Executable_GetCompiledMemoryStats": _memory_statistics,
    "Executable_SizeOfGeneratedCodeInBytes": _code_size,
}
