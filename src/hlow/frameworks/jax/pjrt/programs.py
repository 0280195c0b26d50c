"""A compiled program as JAX sees it: on its devices, with a reply to each question about its arrays."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

from hlow.compiler.dump import request
from hlow.compiler.executable import program_of
from hlow.frameworks.jax import interrupts
from hlow.frameworks.jax.pjrt import buffers, callbacks, client, compiler_options, compiling, layouts
from hlow.frameworks.jax.pjrt.abi import ELEMENT_TYPES, ExecutableRecord
from hlow.frameworks.jax.pjrt.arguments import CompileArgs, ProgramCode
from hlow.frameworks.jax.pjrt.devices import MEMORY_KINDS
from hlow.frameworks.jax.pjrt.dispatch import Dispatcher
from hlow.frameworks.jax.pjrt.pace import Pace
from hlow.frameworks.jax.pjrt.shutdown import stopped_at_exit
from hlow.frameworks.jax.pjrt.table import NO_DELETER, Handler, Replier, Words, forever, owner_of, text
from hlow.hlo.shapes import ArrayShape

Compiler = Callable[[compiling.Request], compiling.Compilation]

LIVE: dict[int, weakref.ref[LoadedExecutable]] = forever({})
LISTENERS: list[Callable[[LoadedExecutable], None]] = []  # Each hears of every new one.


class LoadedExecutable:
    """Owns all the memory that JAX is told about."""

    def __init__(self, owner: client.Client, code: bytes, options: bytes, compile: Compiler) -> None:
        self.client, self.assignment = owner, owner.assigned(options)
        devices, process = self.assignment.devices, owner.world.process
        self._ranks = [rank for rank, device in enumerate(devices) if device.place.process == process]
        threads = max(owner.world.threads // max(len(self._ranks), 1), 1)
        self.request = compiling.Request(code, options, len(devices), threads)
        self.compilation = compile(self.request)
        self.callbacks = callbacks.numbered(self.compilation.callbacks)
        program, traits = program_of(self.compilation.executable), self.compilation.traits
        kinds = {*traits.parameter_memories.values(), *traits.result_memories.values()}
        if unknown := kinds - MEMORY_KINDS.keys():
            raise NotImplementedError(f"the plug-in has no memory of the kind {unknown.pop()}")
        self._kept: list[object] = []

        results = program.signature.results
        blanks = [
            buffers.blank(
                _element_type(shape),
                shape.dims,
                devices[rank].memories[traits.result_memories.get(n, "device")],
                traits.result_layouts.get(n),
            )
            for rank in self._ranks
            for n, shape in enumerate(results)
        ]
        self.record = record = Replier(
            ExecutableRecord,
            owner=id(self),
            device_count=len(self._ranks),
            parameter_count=len(program.signature.parameters),
            donated=self._array(list(program.donated)),
            donated_count=len(program.donated),
            results=self._array([blank.address for blank in blanks]),
            result_count=len(results),
        )
        record.reply(self._about_devices() | self._about_arrays())
        places = [device.place for device in devices]
        shares_process = len(devices) == 1 and len(owner.local_devices) > 1
        pace = Pace(program.runner, traits, owner.platform == "cpu", shares_process)
        dispatcher = Dispatcher(program, traits, places, self.assignment.partitions, process, pace, record)
        start: object = dispatcher.start
        if program.donated:
            start = functools.partial(interrupts.held_back, dispatcher.start, lingers=True)
        record.fields.start = id(start)
        self._kept += [blanks, start]

    def _about_devices(self) -> dict[str, Sequence[int]]:
        assignment, ranks = self.assignment, self._ranks
        logical_ids = [rank // assignment.partitions | rank % assignment.partitions << 32 for rank in ranks]
        handles = [assignment.devices[rank].handle for rank in ranks]
        return {
            "Executable_NumReplicas": (assignment.replicas,),
            "Executable_NumPartitions": (assignment.partitions,),
            "LoadedExecutable_AddressableDevices": (self._array(handles), len(ranks)),
            "LoadedExecutable_AddressableDeviceLogicalIds": (self._array(logical_ids), len(ranks)),
            "LoadedExecutable_GetDeviceAssignment": (*text(assignment.serialised), 0, NO_DELETER),
        }

    def _about_arrays(self) -> dict[str, Sequence[int]]:
        compilation, traits = self.compilation, self.compilation.traits
        name, _, parameters, results = program_of(compilation.executable).signature
        types = (ctypes.c_int32 * len(results))(*map(_element_type, results))
        self._kept.append(types)
        dims = self._array([size for shape in results for size in shape.dims])
        return {
            "Executable_Name": self._text(name.encode()),
            "Executable_Fingerprint": self._text(compilation.fingerprint.encode()),
            "Executable_NumOutputs": (len(results),),
            "Executable_OutputElementTypes": (ctypes.addressof(types), len(results)),
            "Executable_OutputDimensions": (len(results), dims, self._array([x.rank for x in results])),
            "Executable_ParameterMemoryKinds": self._memory_kinds(parameters, traits.parameter_memories),
            "Executable_OutputMemoryKinds": self._memory_kinds(results, traits.result_memories),
            "Executable_ParameterLayouts": self._layouts(parameters, traits.parameter_layouts),
            "Executable_OutputLayouts": self._layouts(results, traits.result_layouts),
            "Executable_ParameterShardings": self._shardings(compilation.parameter_shardings),
            "Executable_OutputShardings": self._shardings(compilation.result_shardings),
        }

    def _array(self, values: Sequence[int]) -> int:
        self._kept.append(words := Words(values))
        return words.address

    def _text(self, value: bytes) -> tuple[int, int]:
        self._kept.append(value)
        return text(value)

    def _texts(self, texts: Sequence[tuple[int, int]]) -> tuple[int, ...]:
        return (
            len(texts),
            self._array([start for start, _ in texts]),
            self._array([size for _, size in texts]),
        )

    def _memory_kinds(self, shapes: Sequence[ArrayShape], kinds: Mapping[int, str]) -> tuple[int, ...]:
        return self._texts([MEMORY_KINDS[kinds.get(n, "device")] for n in range(len(shapes))])

    def _layouts(
        self, shapes: Sequence[ArrayShape], unusual: Mapping[int, layouts.Layout]
    ) -> tuple[int, ...]:
        each = (unusual.get(n) or layouts.row_major(shape.rank) for n, shape in enumerate(shapes))
        return len(shapes), self._array([*map(layouts.handle, each)])

    def _shardings(self, shardings: Sequence[bytes] | None) -> tuple[int, ...]:
        return (0, 0, 0) if shardings is None else self._texts([*map(self._text, shardings)])


def _element_type(shape: ArrayShape) -> int:
    return ELEMENT_TYPES.index(shape.dtype.name)


def _compile(address: int) -> None:
    args = CompileArgs.at(address)
    program = ProgramCode.at(args.program)
    if ctypes.string_at(program.format, program.format_size) != b"mlir":
        raise NotImplementedError("the plug-in takes only MLIR programs")
    code = ctypes.string_at(program.code, program.code_size)
    options = ctypes.string_at(args.compile_options, args.compile_options_size)
    args.executable = load(args.handle, code, options)


def load(owner: int, code: bytes, options: bytes, compile: Compiler = compiling.compiled) -> int:
    """From a client's handle to an executable's, which lives until JAX destroys it."""
    with request.asking(compiler_options.dump_flags_in(options)), callbacks.allowed():
        loaded = LoadedExecutable(client.at(owner), code, options, compile)
    LIVE[id(loaded)] = weakref.ref(loaded, functools.partial(LIVE.pop, id(loaded)))
    for listener in LISTENERS.copy():
        listener(loaded)
    return forever(loaded).record.address


def at(handle: int) -> LoadedExecutable:
    executable: LoadedExecutable = owner_of(handle)
    return executable


HANDLERS: dict[str, Handler] = {"Client_Compile": stopped_at_exit(_compile)}
