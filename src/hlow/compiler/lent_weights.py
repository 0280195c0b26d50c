"""Keeps a source's own weights out of its entries in the cache.

Whoever has an entry's key has read those weights, and holds them. So the entry only says in what order the
code reads each. Weights that the passes have computed stay in it.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.artifact import Artifact, as_blob
from hlow.hlo.weight_store import Lease, Store


def without_weights(artifact: Artifact, stores: Sequence[Store]) -> Artifact:
    numbers = {store: number for number, store in enumerate(stores)}
    blobs, lent = list(artifact.blobs), []
    for place, lease in enumerate(map(Lease.behind, artifact.blobs)):
        if lease and lease.store in numbers:
            blobs[place] = as_blob(b"")
            lent.append([place, numbers[lease.store], lease.order])
    return Artifact({"whole": artifact.header, "lent": lent}, blobs)


def with_weights(entry: Artifact, stores: Sequence[Store]) -> Artifact:
    """The inverse, given equal stores."""
    blobs = list(entry.blobs)
    for place, number, order in entry.header["lent"]:
        blobs[place] = as_blob(stores[number].laid_out(tuple(map(tuple, order))))
    return Artifact(entry.header["whole"], blobs)
