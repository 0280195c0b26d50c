"""Runs Shardy and XLA's SPMD partitioner, and none of the rest of XLA.

jaxlib offers them only as the first passes of a compile. So a private client compiles the program with all
other passes off, and dumps it after these. A hook then fails the compile, before any code is generated.

Shardy's own passes down to local shapes would need no client, but they fail on uneven shards and on top-k,
and know neither GSPMD's annotations nor `custom_partitioning`.
"""

from __future__ import annotations

import functools
import glob
import os
import tempfile
from collections import Counter
from typing import Any

import numpy as np

from hlow.compiler.partitioning.records import Partitioned, Settings
from hlow.errors import HlowError
from hlow.hlo.shapes import leaves, total_bytes
from hlow.readers.proto.messages import Messages
from hlow.readers.proto.schema import message_class
from hlow.readers.proto.values import read_shape

_PARTITIONING = "spmd-partitioner"
# The first two rewrite ops that the partitioner does not take, and the last holds the hook.
_PIPELINES = ("async-collective", "pre-spmd-partitioner", _PARTITIONING, "HLO passes after scheduling")
_AFTER_SCHEDULING = 1  # the stage of the hook
_OUR_NAME = "hlow_partitioning"  # of the module, so that the hook lets the user's own compiles pass
_TUPLE = 2  # in OpSharding.Type

_MESSAGES = Messages(
    {
        "Options": "build=3:Build",
        "Build": """debug=3:Debug replicas=4 partitions=5 free_results=12:*bool free_parameters=18:*bool
            uses_shardy=19:bool""",
        "Debug": """disabled_passes=30:*string disables_all_passes=104:bool only_passes=124:*string
            dump_to=109:string module_re=110:string pass_re=111:string pipeline_re=154:string
            as_text=112:bool as_proto=113:bool as_dot=114:bool as_url=115:bool as_html=116:bool
            max_modules=132:int32 compresses=151:bool as_riegeli=498:bool""",
        "Dump": "module=1:Module",
        "Module": "name=1:string result_sharding=12:bytes parameter_shardings=14:*bytes",
        "Sharding": "type=1 elements=5:*bytes",
    },
    writes_zeros=True,
)


def settings_in(options: bytes) -> Settings:
    """Of a CompileOptionsProto."""
    build = _MESSAGES["Options"].FromString(options).build
    if min(build.replicas, build.partitions) > 1:
        raise HlowError("a program may have several replicas or several partitions, but not both")
    return Settings(
        build.partitions, build.uses_shardy, tuple(build.free_parameters), tuple(build.free_results)
    )


def partition(text: str, settings: Settings) -> Partitioned:
    """Takes StableHLO. XLA may abort on a program that JAX has not made."""
    try:
        from hlow.compiler.partitioning import disguises

        with tempfile.TemporaryDirectory(prefix="hlow-") as folder:
            name, dump = _dump_of(text, settings, folder)
    except OSError as error:
        raise HlowError(f"partitioning needs a temporary folder: {error}") from None
    except (ImportError, AttributeError, TypeError) as error:
        raise HlowError(f"hlow cannot partition with this version of jaxlib: {error}") from error
    chosen = _MESSAGES["Dump"].FromString(dump).module
    result = _MESSAGES["Sharding"].FromString(chosen.result_sharding)
    results = list(result.elements) if result.type == _TUPLE else [chosen.result_sharding]

    module = message_class("Hlo").FromString(dump).hlo_module
    module.DiscardUnknownFields()  # Some differ from run to run, and these bytes are a key of the cache.
    disguises.take_off(module)
    _drop_useless_donors(module)
    module.name = name
    module.ClearField("device_assignment")
    module.device_assignment.replica_count = 1
    module.device_assignment.computation_count = settings.partitions
    return Partitioned(module.SerializeToString(), list(chosen.parameter_shardings), results)


def _drop_useless_donors(module: Any) -> None:
    """JAX offers arguments before it knows the results' shards. As with XLA, one that fits none survives."""
    (entry,) = (each for each in module.computations if each.id == module.entry_computation_id)
    parameters, results = entry.program_shape.parameters, leaves(read_shape(entry.program_shape.result))
    taken = {(*alias.output_shape_index, 0)[0] for alias in module.input_output_alias.entries}
    wanted = Counter(result.nbytes for number, result in enumerate(results) if number not in taken)
    for donor in list(module.buffer_donor.entries):
        nbytes = total_bytes(read_shape(parameters[donor.parameter_number]))
        wanted[nbytes] -= 1
        if wanted[nbytes] < 0:
            module.buffer_donor.entries.remove(donor)


def _dump_of(text: str, settings: Settings, folder: str) -> tuple[str, bytes]:
    """The program's name, and an HloProto of it once it is partitioned."""
    from jax.errors import JaxRuntimeError
    from jax.interpreters.mlir import make_ir_context
    from jaxlib import xla_client
    from jaxlib.mlir import ir

    from hlow.compiler.partitioning import disguises

    _install_hook()
    client, complaint = private_client(), "XLA did not partition it"
    with make_ir_context():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise HlowError(f"JAX cannot read the program, to partition it: {error}") from None
        disguises.put_on(module)
        attributes = module.operation.attributes
        name = ir.StringAttr(attributes["sym_name"]).value if "sym_name" in attributes else "main"
        attributes["sym_name"] = ir.StringAttr.get(_OUR_NAME)
        try:
            devices = xla_client.DeviceList(tuple(client.devices()))
            client.compile_and_load(module, devices, _options(settings, folder))
        except JaxRuntimeError as error:
            complaint = str(error)
    dumps = glob.glob(os.path.join(glob.escape(folder), "**", "*before_pipeline-end*.pb"), recursive=True)
    if not dumps:
        raise HlowError(f"cannot partition {name}: {complaint}")
    with open(dumps[0], "rb") as file:
        return name, file.read()


@functools.cache
def private_client() -> Any:
    """JAX does not know of it. Nothing runs on it, so its one device stands for them all."""
    from jaxlib import _jax

    return _jax.get_tfrt_cpu_client(asynchronous=False, num_devices=1)


@functools.cache
def _install_hook() -> None:
    """It stays for good: cleared during another thread's compile, it would be freed without the GIL."""
    from jaxlib import _xla

    _xla.register_xla_transform(_OUR_NAME, _AFTER_SCHEDULING, _stop_if_ours)


def _stop_if_ours(proto: bytes) -> None:
    if _MESSAGES["Module"].FromString(proto).name == _OUR_NAME:
        raise HlowError("XLA wrote no partitioned program")  # Only then does the user see this.


def _options(settings: Settings, folder: str) -> Any:
    from jaxlib import xla_client

    options = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = 1, settings.partitions
    options.device_assignment = xla_client.DeviceAssignment.create(np.zeros((1, settings.partitions), int))
    build = options.executable_build_options
    build.use_spmd_partitioning, build.use_shardy_partitioner = True, settings.uses_shardy
    build.allow_spmd_sharding_propagation_to_parameters = list(settings.free_parameters or [False])
    build.allow_spmd_sharding_propagation_to_output = list(settings.free_results or [False])
    build.debug_options.xla_detailed_logging = False  # This also fills in XLA's defaults, and XLA_FLAGS.

    # Python's class can neither empty a list of passes nor reach every flag that the user may have set.
    message = _MESSAGES["Options"].FromString(options.SerializeAsString())
    debug = message.build.debug
    for field in debug.DESCRIPTOR.fields:
        debug.ClearField(field.name)
    debug.only_passes.extend(_PIPELINES)
    debug.dump_to, debug.as_proto, debug.max_modules = folder, True, -1
    debug.pipeline_re, debug.pass_re = f"^{_PARTITIONING}$", "^pipeline-end$"
    return xla_client.CompileOptions.ParseFromString(message.SerializeToString())
