"""What `hlow.compile` returns."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, NoReturn

from hlow.backends.interface import Runner, Signature
from hlow.compiler import forks
from hlow.compiler.arguments import prepare
from hlow.compiler.compiled import Origin
from hlow.errors import HlowError


class Memory(NamedTuple):
    temp_bytes: int  # all scratch: the arena, and every thread's own
    argument_bytes: int
    result_bytes: int


class Executable:
    """A compiled program. Call it with one array for each parameter, from any thread."""

    def __init__(
        self, signature: Signature, runner: Runner, donated: Collection[int], fallbacks: Sequence[str] = ()
    ) -> None:
        self.fallbacks = tuple(fallbacks)  # one for each instruction that the target leaves to the CPU
        self._signature, self._runner, self._donated = signature, runner, donated
        self._direct_count = -1 if donated else len(signature.parameters)
        sizes = (
            sum(shape.nbytes for shape in shapes) for shapes in (signature.parameters, signature.results)
        )
        self.memory = Memory(runner.temp_bytes, *sizes)
        self._origin: Origin | None = None

    def __repr__(self) -> str:
        name, _, parameters, results = self._signature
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
        from hlow.compiler import shipping

        if self._origin is None:
            raise HlowError("a program that runs on several ranks, or reads live variables, cannot be saved")
        with forks.held_back():
            shipping.save(path, self._origin)

    def __call__(self, *arguments: Any) -> Any:
        """One array, or a flat tuple if the program has several results."""
        results = self._runner.run_unchecked(arguments) if len(arguments) == self._direct_count else None
        if results is None:
            results = self._run_checked(arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_unshared(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """For a framework, which passes every argument and vouches that the donated ones share no memory."""
        results = self._runner.run_unchecked(arguments)
        return tuple(self._run_checked(arguments) if results is None else results)

    def _run_checked(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        return self._runner.run(prepare(arguments, self._signature, self._donated, self._runner))
