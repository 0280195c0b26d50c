"""The `reference` target: no passes and no code, only the NumPy evaluator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hlow.backends.artifact import Array, Artifact
from hlow.backends.interface import Backend, Options, Runner, Signature
from hlow.errors import HlowError, OutOfMemory
from hlow.hlo.ir import Module
from hlow.reference import evaluate
from hlow.reference.values import flatten, nested
from hlow.runtime import memory, user_calls
from hlow.target.names import Target

if TYPE_CHECKING:
    from hlow.passes.pipeline import Pass


class Interpreted(Runner):
    def __init__(self, module: Module, signature: Signature) -> None:
        self._entry, self._signature = module.entry, signature
        self._custom_calls = user_calls.python_functions()

    def run(self, arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        arrays = iter(arguments)
        values = [nested(arrays, parameter.shape) for parameter in self._entry.parameters]
        memory.check_fits(sum(shape.nbytes for shape in self._signature.results), "its results")
        try:
            return tuple(flatten(evaluate(self._entry, values, self._custom_calls)))
        except MemoryError as error:
            raise OutOfMemory(f"the reference evaluator ran out of memory. {error}".strip()) from None


class ReferenceBackend(Backend):
    """a slow, plain NumPy evaluator, to check the others against"""

    storable = False

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.chip:
            raise HlowError(f"unknown target {str(target)!r}: the reference evaluator has no chips")

    def passes(self, standard: list[Pass]) -> list[Pass]:
        return []

    def compile(self, module: Module, options: Options) -> Artifact:
        return Artifact({"module": module}, [])

    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        return Interpreted(artifact.header["module"], signature)
