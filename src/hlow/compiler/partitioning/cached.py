"""The partitioner behind the disk cache."""

from __future__ import annotations

from collections.abc import Callable

from hlow.backends.artifact import Artifact
from hlow.compiler import cache
from hlow.compiler.dump import request
from hlow.compiler.partitioning.records import Partitioned, Settings

# The partitioner calls a Python function for each of these, which the text knows only by its address.
_CALLING_PYTHON = ("@CustomSPMDPartitioning", "@InspectSharding")


def calls_python(text: str) -> bool:
    return any(target in text for target in _CALLING_PYTHON)


def fetch(digest: str | None, settings: Settings, partition: Callable[[], Partitioned]) -> Partitioned:
    """`digest` is of the program's text, or None if that does not decide the result."""
    if digest is None or cache.directory() is None or request.bypasses_cache():
        return partition()
    from jaxlib.version import __version__ as version

    def make() -> Artifact:
        return partition().as_artifact()

    return Partitioned.of(cache.fetch(("partitioned", version, settings), digest, make))
