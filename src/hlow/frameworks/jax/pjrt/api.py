"""Gathers every slot's reply or handler into the table that JAX loads."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from hlow.frameworks.jax.pjrt import buffers, client, jobs, layouts, patches, programs, table
from hlow.frameworks.jax.pjrt.abi import MAX_RANK
from hlow.frameworks.jax.pjrt.arguments import CreateClientArgs, HandleArgs, QueryArgs, TrackingEventArgs
from hlow.frameworks.jax.pjrt.table import Replies, constant, forever, lasting_text
from hlow.frameworks.jax.pjrt.tools import analysis, profiler, serialisation, topology

_NAMED_VALUE_BYTES = 56
_INTEGER_LIST = 2  # a PJRT_NamedValue_Type


def _attributes() -> tuple[int, int]:
    """Without our version of StableHLO, JAX would write an old one, which lacks some of its ops."""
    version = [int(part) for part in stablehlo.get_current_version().split(".")]
    name = lasting_text("stablehlo_current_version")
    return constant(_NAMED_VALUE_BYTES, 0, *name, _INTEGER_LIST, constant(*version), len(version)), 1


def _replies() -> Replies:
    """Those that are the same for every handle."""
    answers: dict[str, tuple[int, ...]] = {
        "Error_ForEachPayload": (),
        "Plugin_Initialize": (),
        "Client_Destroy": (),
        "Client_UpdateGlobalProcessInfo": (),
        "Executable_Destroy": (),  # It is the loaded executable under another name.
        "LoadedExecutable_Delete": (),  # Destroying it frees all.
        "LoadedExecutable_IsDeleted": (False,),
        "Buffer_DynamicDimensionIndices": (0, 0),
        "Layout_Destroy": (),
    }
    return {
        **{name: (QueryArgs.answer, words) for name, words in answers.items()},
        # It is about nothing, so its answer comes first.
        "Plugin_Attributes": (HandleArgs.handle, _attributes()),
        "Device_CreateAsyncTrackingEvent": (TrackingEventArgs.event, (0,)),  # Null means that none is kept.
    }


@functools.cache
def _capsule() -> Any:
    handlers = {**client.HANDLERS, **buffers.HANDLERS, **programs.HANDLERS}
    handlers |= analysis.HANDLERS | profiler.HANDLERS | serialisation.HANDLERS | topology.HANDLERS
    address = table.fill(
        _replies(),
        handlers,
        spare=buffers.spare,
        jobs=jobs.UNFINISHED,
        layouts=[layouts.handle(layouts.row_major(rank)) for rank in range(MAX_RANK + 1)],
    )
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(address, forever(b"pjrt_c_api"), None)
    patches.join_tools(capsule, analysis.costs_of_lowered)
    return capsule


def with_new_client() -> Any:
    """The PJRT_Api, in a capsule. The client is made here, where its errors reach the user as they are."""
    handle, capsule = client.Client().handle, _capsule()
    table.set_replies({"Client_Create": (CreateClientArgs.client, (handle,))})
    return capsule
