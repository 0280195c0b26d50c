"""What the partitioner is asked, and what it gives."""

from __future__ import annotations

from typing import NamedTuple

from hlow.backends.artifact import Artifact, as_blob


class Settings(NamedTuple):
    partitions: int
    uses_shardy: bool  # If not, GSPMD propagates the shardings.
    # Whose shardings GSPMD may choose: a flag for each, or one for all. Shardy goes by the annotations.
    free_parameters: tuple[bool, ...] = ()
    free_results: tuple[bool, ...] = ()


class Partitioned(NamedTuple):
    proto: bytes  # an HloModuleProto, of local shapes and with collectives
    # Each is a serialised OpSharding.
    parameter_shardings: list[bytes]
    result_shardings: list[bytes]

    def as_artifact(self) -> Artifact:
        header = {
            "parameters": [sharding.hex() for sharding in self.parameter_shardings],
            "results": [sharding.hex() for sharding in self.result_shardings],
        }
        return Artifact(header, [as_blob(self.proto)])

    @staticmethod
    def of(artifact: Artifact) -> Partitioned:
        header, (proto,) = artifact
        parameters, results = (list(map(bytes.fromhex, header[key])) for key in ("parameters", "results"))
        return Partitioned(proto.tobytes(), parameters, results)
