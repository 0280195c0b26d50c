"""A compiled program with all that calling it takes, in a form that can be stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from hlow.backends.artifact import Artifact
from hlow.backends.interface import Backend, Signature
from hlow.hlo.ir import Implicit
from hlow.hlo.shapes import ArrayShape


class Compiled(NamedTuple):
    signature: Signature
    donated: list[int]
    artifact: Artifact
    # None unless the program is split. It then holds code for this host's CPU, which runs these instructions.
    fallbacks: list[str] | None = None
    implicit: Implicit = Implicit()  # `signature` includes them


COMPILED_CLASSES = Compiled, Signature, ArrayShape, Implicit  # for `artifact.unpack`


class Origin(NamedTuple):
    """A compiled program, with all that it takes to compile it again."""

    source: object  # a Source or a Module
    backend: Backend
    settings: dict[str, Any]  # the back end's
    compiled: Compiled
