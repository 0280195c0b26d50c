"""From the bytecode that JAX sends to one device's program, and what JAX must know of its arrays."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from hlow.backends.artifact import Artifact
from hlow.compiler import cache, entry
from hlow.compiler.dump import request
from hlow.compiler.executable import Executable
from hlow.compiler.partitioning import cached
from hlow.compiler.partitioning.records import Partitioned
from hlow.compiler.pipeline import Unprinted
from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import callbacks, traits
from hlow.readers.source import Source


class Request(NamedTuple):
    code: bytes  # of StableHLO
    options: bytes  # a CompileOptionsProto
    device_count: int
    threads: int  # for each device


class Compilation(NamedTuple):
    executable: Executable  # of one device's shards
    source: Source
    fingerprint: str
    traits: traits.Traits
    callbacks: list[int]  # their numbers
    # Each is a serialised OpSharding. A program for one device has none.
    parameter_shardings: list[bytes] | None = None
    result_shardings: list[bytes] | None = None


def compiled(asked: Request) -> Compilation:
    """A program's key is its text without source locations, so that it hits from any line of any script.

    Printing large constants is slow, so the cache also keeps a summary of the text of each bytecode.
    """
    is_dumped, fingerprint = request.bypasses_cache(), hashlib.sha256(asked.code).hexdigest()
    print_text = functools.cache(lambda: internals.bytecode_to_text(asked.code, with_locations=is_dumped))

    def summarise() -> Artifact:
        content = print_text()
        header = {
            "digest": hashlib.sha256(content.encode()).hexdigest(),
            "callbacks": callbacks.numbers_in(content),
            "traits": traits.of(content),
            "partitions_in_python": asked.device_count > 1 and cached.calls_python(content),
        }
        return Artifact(header, [])

    key = "summary", internals.versions(), asked.device_count
    summary = (summarise() if is_dumped else cache.fetch(key, fingerprint, summarise)).header
    source = Source("stablehlo", Unprinted(summary["digest"], print_text), "<jax>")
    shardings: tuple[list[bytes], ...] = ()
    if asked.device_count > 1:
        digest = None if summary["partitions_in_python"] else summary["digest"]
        if local := _partitioned(print_text, digest, asked.options):
            source = Source("proto", local.proto, "<jax>")
            shardings = local.parameter_shardings, local.result_shardings
    executable = entry.compile(source, threads=asked.threads, donate=True)
    print_text.cache_clear()  # The executable keeps its source.
    known = traits.from_stored(summary["traits"])
    return Compilation(executable, source, fingerprint, known, summary["callbacks"], *shardings)


def _partitioned(print_text: Callable[[], str], digest: str | None, options: bytes) -> Partitioned | None:
    """None if the devices are replicas, which each run the program as it is."""
    from hlow.compiler.partitioning import xla

    settings = xla.settings_in(options)
    if settings.partitions == 1:
        return None
    return cached.fetch(digest, settings, lambda: xla.partition(print_text(), settings))
