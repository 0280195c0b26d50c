"""A compiled program with all that calling it takes, in a form that can be stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from hlow.backends.artifact import Artifact
from hlow.backends.interface import Backend, Signature
from hlow.hlo import dtypes
from hlow.hlo.ir import Implicit
from hlow.hlo.shapes import ArrayShape


class Compiled(NamedTuple):
    signature: Signature
    donated: list[int]
    artifact: Artifact
    # None unless the program is split. It then holds code for this host's CPU, which runs these instructions.
    fallbacks: list[str] | None = None
    implicit: Implicit = Implicit()  # `signature` includes them

    def pack(self) -> Artifact:
        name, names, parameters, results = self.signature
        shapes = [[(x.dtype.name, [int(n) for n in x.dims]) for x in each] for each in (parameters, results)]
        header = {"signature": [name, names, *shapes], "donated": self.donated, "code": self.artifact.header}
        header |= {"fallbacks": self.fallbacks, "implicit": self.implicit}
        return Artifact(header, self.artifact.blobs)

    @staticmethod
    def unpack(stored: Artifact) -> Compiled:
        header, blobs = stored
        name, names, *lists = header["signature"]
        shapes = [tuple(ArrayShape(dtypes.BY_NAME[t], tuple(dims)) for t, dims in each) for each in lists]
        signature = Signature(name, tuple(names), *shapes)
        takes_seed, complaints = header["implicit"]
        code = Artifact(header["code"], blobs)
        implicit = Implicit(takes_seed, tuple(complaints))
        return Compiled(signature, header["donated"], code, header["fallbacks"], implicit)


class Origin(NamedTuple):
    """A compiled program, with all that it takes to compile it again."""

    source: object  # a Source or a Module
    backend: Backend
    settings: dict[str, Any]  # the back end's
    compiled: Compiled
