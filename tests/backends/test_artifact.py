"""Records come back from an artifact's file as they went in."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hlow.backends import artifact, container
from hlow.backends.artifact import Artifact, as_blob
from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass
class Box:
    content: Any


def through_a_file(record, tmp_path):
    with open(tmp_path / "stored", "wb") as file:
        container.write(file, artifact.pack(record))
    with open(tmp_path / "stored", "rb") as file:
        return artifact.unpack(container.read(file), [Pair, Box, ArrayShape])


def test_every_kind_of_member_keeps_its_type(tmp_path):
    shape = ArrayShape(dtypes.BF16, (2, 3))
    record = Box([Pair(None, True), (1, ("blob",)), {4: Box(b"code"), "tuple": []}, shape, b""])
    assert repr(through_a_file(record, tmp_path)) == repr(record)
    assert through_a_file([np.int64(7)], tmp_path) == [7]


def test_a_shared_array_is_stored_once(tmp_path):
    weights = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert len(artifact.pack([weights, weights, weights.copy()]).blobs) == 2
    first, second = through_a_file(Pair(weights, weights), tmp_path)
    assert first is second and first.tobytes() == weights.tobytes()


def test_another_back_ends_header_is_not_interpreted(tmp_path):
    inner = Artifact({"blob": 0, "more": {"Pair": [1.5, None]}}, [as_blob(b"theirs")])
    _, (header, (blob,)) = through_a_file(Pair(b"ours", inner), tmp_path)
    assert (header, blob.tobytes()) == (inner.header, b"theirs")
