"""What `hlow.compile` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from hlow.backends.interface import Runner, Signature
from hlow.compiler import forks
from hlow.compiler.arguments import prepare
from hlow.errors import HlowError


class Memory(NamedTuple):
    temp_bytes: int  # all scratch: the arena, and every thread's own
    argument_bytes: int
    result_bytes: int


@dataclass(frozen=True)
class LoadedProgram:
    """What an `Executable` holds. The frameworks and the commands use this, and users never see it."""

    signature: Signature
    runner: Runner
    donated: Collection[int]
    fallbacks: tuple[str, ...] = ()

    def run_checked(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        """Converts or refuses each argument, and copies a donated one that may not be overwritten."""
        return self.runner.run(prepare(arguments, self.signature, self.donated, self.runner))

    def run_unshared(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """For a caller that passes every argument, and has applied `backends.donation` itself."""
        results = self.runner.run_unchecked(arguments)
        return tuple(self.run_checked(arguments) if results is None else results)


class Executable:
    """A compiled program. Call it with one array for each parameter, from any thread."""

    def __init__(self, program: LoadedProgram, save: Callable[[Any], None] | None = None) -> None:
        self._program = program
        self._runner = program.runner
        self._save = save
        signature = program.signature
        # A call with this many arguments may take the runner's short cut, which knows nothing of donation.
        self._direct_count = -1 if program.donated else len(signature.parameters)
        self.fallbacks = program.fallbacks  # one for each instruction that the target leaves to the CPU
        self.memory = Memory(
            temp_bytes=program.runner.temp_bytes,
            argument_bytes=sum(shape.nbytes for shape in signature.parameters),
            result_bytes=sum(shape.nbytes for shape in signature.results),
        )

    def __repr__(self) -> str:
        name, _, parameters, results = self._program.signature
        return (
            f"<hlow executable {name}({', '.join(map(str, parameters))}) -> {', '.join(map(str, results))}>"
        )

    def __copy__(self) -> Executable:
        return self

    def __reduce__(self) -> NoReturn:
        raise HlowError("an executable cannot be pickled: use its `save`, then `hlow.load`")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `hlow.load`, whole or not at all. It holds the code and the program's HLO.

        A name that ends in .o, .a, .so or .wasm gets a C library instead, with its header beside it.
        """
        if self._save is None:
            raise HlowError("a program that runs on several ranks, or reads live variables, cannot be saved")
        with forks.held_back():
            self._save(path)

    def __call__(self, *arguments: Any) -> Any:
        """One array, or a flat tuple if the program has several results."""
        results = self._runner.run_unchecked(arguments) if len(arguments) == self._direct_count else None
        if results is None:
            results = self._program.run_checked(arguments)
        return results[0] if len(results) == 1 else tuple(results)


def program_of(executable: Executable) -> LoadedProgram:
    return executable._program
