"""The description of a client's devices. Its fingerprint is part of each key of JAX's compilation cache."""

from __future__ import annotations

import hashlib

from hlow.compiler import pipeline
from hlow.frameworks.jax.pjrt import client
from hlow.frameworks.jax.pjrt.arguments import HandleArgs
from hlow.frameworks.jax.pjrt.table import Handler, Replier, constant, forever, lasting_text, owner_of
from hlow.frameworks.jax.pjrt.tools import serialisation
from hlow.kernel.ir import I64, POINTER
from hlow.kernel.structs import Field


class ClientTopologyDescriptionArgs(HandleArgs):
    topology = Field(POINTER)


class TopologyDescriptionFingerprintArgs(HandleArgs):
    fingerprint = Field(I64)


def _describe(address: int) -> None:
    """JAX asks once for each client."""
    args = ClientTopologyDescriptionArgs.at(address)
    owner = client.at(args.handle)
    devices = [device.handle for device in owner.devices.values()]
    answers = {
        "TopologyDescription_PlatformName": lasting_text(owner.platform),
        "TopologyDescription_PlatformVersion": lasting_text(owner.version),
        "TopologyDescription_GetDeviceDescriptions": (constant(*devices), len(devices)),
        "TopologyDescription_Attributes": (0, 0),
        "TopologyDescription_Destroy": (),
    }
    args.topology = forever(Replier(owner=id(owner)).reply(answers)).address


def _fingerprint(address: int) -> None:
    """So an entry of another hlow, chip or setting is a miss, and JAX writes one of ours beside it."""
    args = TopologyDescriptionFingerprintArgs.at(address)
    code = serialisation.made_for(pipeline.backend_for(None), pipeline.chosen_relaxed(None))
    digest = hashlib.sha256(f"{code} {list(owner_of(args.handle).devices)}".encode()).digest()
    args.fingerprint = int.from_bytes(digest[:8], "little", signed=True)


HANDLERS: dict[str, Handler] = {
    "Client_TopologyDescription": _describe,
    "TopologyDescription_Fingerprint": _fingerprint,
}
