""".hlow files. Each holds a program twice: as code for one hlow and one chip, and as HLO for all others."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from hlow.backends import artifact
from hlow.backends.artifact import Artifact, as_blob
from hlow.backends.interface import Backend
from hlow.compiler import cache, pipeline
from hlow.compiler.compiled import COMPILED_CLASSES, Compiled, Origin
from hlow.compiler.files import writing
from hlow.errors import HlowError
from hlow.readers import parse
from hlow.readers.source import Source
from hlow.target import cpu
from hlow.target.names import Target

# Covers the first blob, an HloModuleProto, and the header's "target", "settings", "donated", "uses_host"
# and "made_for". The rest is read only by the hlow that wrote it.
VERSION = 1
SUFFIX = ".hlow"


def _made_for(backend: Backend, uses_host: bool) -> list[Any]:
    """Caches and cores are left out: code that was shaped for others is still right."""
    machines = [backend.machine, *[cpu.host()] * uses_host]
    processors = [[machine.triple, machine.chip, sorted(machine.features)] for machine in machines]
    code = [cache.source_digest("hlow"), *pipeline.backend_digests(backend)]
    return [str(backend.target), *processors, backend.fingerprint(), *code]


def checked_path(path: object, function: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise HlowError(f"{function} takes the path of a {SUFFIX} file, not a {type(path).__name__}")
    return os.fsdecode(path)


def save(path: str, origin: Origin) -> None:
    from hlow.readers.proto.write import write_proto

    source, backend, settings, compiled = origin
    try:
        settings = json.loads(json.dumps(settings, default=os.fspath))
    except TypeError:
        raise HlowError(f"cannot save the options {settings!r}: they must be plain data") from None
    code = artifact.pack(compiled) if backend.storable else Artifact({}, [])
    header = {
        "saved_version": VERSION,
        "target": str(backend.target),
        "settings": settings,
        "donated": compiled.donated,
        "uses_host": compiled.fallbacks is not None,
        "made_for": _made_for(backend, compiled.fallbacks is not None) if backend.storable else None,
        "compiled": code.header,
    }
    program = source.content.blobs[0] if isinstance(source, Saved) else as_blob(write_proto(parse(source)))
    with writing(path) as file:
        artifact.write(file, Artifact(header, [program, *code.blobs]))


class Saved(NamedTuple):
    path: str
    content: Artifact

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Saved:
        path = checked_path(path, "hlow.load")
        try:
            with open(path, "rb") as file:
                content = artifact.read(file)
        except (OSError, ValueError) as error:
            raise HlowError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        if (version := content.header.get("saved_version")) is None:
            raise HlowError(f"{path} is not a saved program")
        if version != VERSION:
            raise HlowError(
                f"{path} has version {version}, and this hlow reads version {VERSION}: upgrade hlow"
            )
        return Saved(path, content)

    def source(self) -> Source:
        return Source("proto", self.content.blobs[0].tobytes(), self.path)

    def target_and_settings(self, target: str | None) -> tuple[str, dict[str, Any]]:
        """What to load it for. The saved options apply only to the saved kind of target."""
        saved, settings = Target.parse(self.content.header["target"]), self.content.header["settings"]
        if target:
            return target, settings if Target.parse(target).kind == saved.kind else {}
        try:
            pipeline.backend_for(str(saved), **settings).machine.description()
        except HlowError:  # This machine cannot stand in for the saved chip, so take its own.
            saved = saved._replace(chip="")
        return str(saved), settings

    def compiled_for(self, backend: Backend) -> Compiled | None:
        """The saved code, unless it is from another hlow or for another chip."""
        header, blobs = self.content
        if header["made_for"] != _made_for(backend, header["uses_host"]):
            return None
        return artifact.unpack(Artifact(header["compiled"], blobs[1:]), COMPILED_CLASSES)


def is_saved(path: str) -> bool:
    """By its name, or else by how it starts. A pipe is left unread."""
    if path.endswith(SUFFIX):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(len(artifact.MAGIC)) == artifact.MAGIC
