"""A program's HLO after hlow's passes, which is what `Compiled.as_text` and a trace show.

Compiling keeps no HLO, and reads no source locations. So the passes run again, on the text with its
locations, when someone first asks. They decide the same each time, so the names are those of the kernels.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from hlow.backends.interface import Options
from hlow.compiler import pipeline
from hlow.compiler.executable import origin_of, program_of
from hlow.compiler.lowering import Lowering
from hlow.compiler.partitioning.cached import calls_python
from hlow.compiler.working import compiling as working
from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import compiling
from hlow.frameworks.jax.pjrt.programs import LoadedExecutable
from hlow.hlo import ops
from hlow.hlo.ir import Alias, Module, Node
from hlow.hlo.rewrite import rewrite_ops
from hlow.readers.proto import write_proto
from hlow.readers.proto.messages import Messages
from hlow.readers.proto.schema import message_class
from hlow.readers.source import Source

_TUPLE_SHARDING = 2  # an OpSharding.Type
_SHOWN_CONSTANT_BYTES = 1 << 10

# What XLA's messages have besides the fields that `write_proto` fills, which parsing keeps as they are.
_MESSAGES = Messages(
    {
        "WithConfig": "hlo_module=1:Module config=2:Config",
        "Config": """entry_computation_layout=1:bytes replica_count=4 num_partitions=5
            propagates_to_results=27:bool propagates_to_parameters=33:bool""",
        "Module": """computations=3:*Computation host_program_shape=4:bytes spmd_output_sharding=12:bytes
            spmd_parameters_shardings=14:*bytes""",
        "Computation": "instructions=2:*Instruction",
        "Instruction": "opcode=2:string parameter_number=9 sharding=40:bytes",
        "Sharding": "type=1 tuple_shardings=5:*bytes",
    },
    writes_zeros=True,
)

_modules: WeakKeyDictionary[LoadedExecutable, Module] = WeakKeyDictionary()


def module_of(loaded: LoadedExecutable) -> Module:
    if loaded not in _modules:
        with working():
            _modules[loaded] = _optimised(loaded)
    return _modules[loaded]


def _optimised(loaded: LoadedExecutable) -> Module:
    origin, program = origin_of(loaded.compilation.executable), program_of(loaded.compilation.executable)
    module = pipeline.runnable(_located(loaded))
    module = Lowering(origin.backend, Options(relaxed=origin.relaxed)).shown(module)
    # JAX only offers arguments. These are the ones that the planner took.
    is_tuple = module.entry.root.is_tuple
    taken = sorted(program.runner.donations.items())
    aliases = tuple(Alias((result,) * is_tuple, argument) for result, argument in taken)
    return replace(module, aliases=aliases, donors=tuple(program.donated))


def _located(loaded: LoadedExecutable) -> Source:
    """The source that was compiled, but with the place and the name scope of each op."""
    source, asked = loaded.compilation.source, loaded.request
    text = internals.bytecode_to_text(asked.code, with_locations=True)
    if source.form != "proto":
        return Source("stablehlo", text, source.origin)
    if calls_python(text):  # Partitioning it again would call those functions again.
        return source
    from hlow.compiler.partitioning import xla

    # XLA names instructions after their locations, so take only the metadata.
    protos = source.content, xla.partition(text, xla.settings_in(asked.options)).proto
    bare, located = map(message_class("Module").FromString, protos)
    bare.stack_frame_index.CopyFrom(located.stack_frame_index)
    pairs = zip(
        *([x for each in module.computations for x in each.instructions] for module in (bare, located))
    )
    for ours, theirs in itertools.takewhile(lambda pair: pair[0].opcode == pair[1].opcode, pairs):
        ours.metadata.CopyFrom(theirs.metadata)
    return source._replace(content=bare.SerializeToString())


def with_config(loaded: LoadedExecutable) -> bytes:
    """An HloModuleProtoWithConfig."""
    module = module_of(loaded)
    whole = _MESSAGES["WithConfig"].FromString(write_proto(module, as_hlo_proto=True))
    whole.config.entry_computation_layout = whole.hlo_module.host_program_shape
    whole.config.replica_count, whole.config.num_partitions = module.devices
    whole.config.propagates_to_results = whole.config.propagates_to_parameters = False
    _add_shardings(whole.hlo_module, loaded.compilation, module.entry.root.is_tuple)
    return whole.SerializeToString()


def _add_shardings(message: Any, compilation: compiling.Compilation, gives_tuple: bool) -> None:
    if parameters := compilation.parameter_shardings:
        message.spmd_parameters_shardings.extend(parameters)
        for instruction in message.computations[-1].instructions:
            if instruction.opcode == "parameter" and instruction.parameter_number < len(parameters):
                instruction.sharding = parameters[instruction.parameter_number]
    if results := compilation.result_shardings:
        together = _MESSAGES["Sharding"](type=_TUPLE_SHARDING, tuple_shardings=results).SerializeToString()
        message.spmd_output_sharding = together if gives_tuple else results[0]


def without_weights(module: Module) -> bytes:
    """An HloProto that is small enough to go with every trace."""

    def emptied(node: Node) -> Node | None:
        is_large = node.attrs["value"] is not None and node.array.nbytes > _SHOWN_CONSTANT_BYTES
        return node.with_attrs(value=None) if is_large else None

    return write_proto(rewrite_ops(module, [ops.CONSTANT], emptied), as_hlo_proto=True)
