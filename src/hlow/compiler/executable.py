"""What `hlow.compile` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

from hlow.backends.interface import Runner, Signature
from hlow.compiler.arguments import prepare
from hlow.compiler.compiled import Program
from hlow.compiler.state import State, check_alike
from hlow.compiler.working import compiling
from hlow.errors import HlowError
from hlow.hlo import sizes
from hlow.hlo.shapes import ArrayShape

_Save = Callable[[Any, bool], None]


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


def _most_bytes(shapes: Sequence[ArrayShape]) -> int:
    return sum(sizes.greatest(shape.nbytes) for shape in shapes)


class Executable:
    """A compiled program. Call it with one array for each parameter, from any thread."""

    functions: Mapping[str, Executable] = MappingProxyType({})  # if the program has several, or named ones
    state = State()  # what its calls update
    _on_state: Callable[[State], Executable] | None = None

    def __init__(
        self, program: LoadedProgram, save: _Save | None = None, origin: Program | None = None
    ) -> None:
        self._program, self._origin = program, origin
        self._runner = program.runner
        self._save = save
        signature = program.signature
        # A call with this many arguments may take the runner's short cut, which knows nothing of donation.
        self._direct_count = -1 if program.donated else len(signature.parameters)
        self.fallbacks = program.fallbacks  # one for each instruction that the target leaves to the CPU

    @property
    def memory(self) -> Memory:
        """Where sizes vary, it is for their bounds, and for the variants that have been built."""
        _, _, parameters, results = self._program.signature
        return Memory(self._runner.temp_bytes, _most_bytes(parameters), _most_bytes(results))

    def __repr__(self) -> str:
        name, _, parameters, results = self._program.signature
        return (
            f"<hlow executable {name}({', '.join(map(str, parameters))}) -> {', '.join(map(str, results))}>"
        )

    def __copy__(self) -> Executable:
        return self

    def __reduce__(self) -> NoReturn:
        raise HlowError("an executable cannot be pickled: use its `save`, then `hlow.load`")

    def with_state(self, state: State | None = None) -> Executable:
        """The same code and weights, on this state, or else on a fresh one."""
        if state is not None:
            check_alike(state, self.state)
        return self._on_state(self.state.fresh() if state is None else state) if self._on_state else self

    def save(self, path: str | os.PathLike[str], *, separate_weights: bool = False) -> None:
        """Writes a file for `hlow.load`, whole or not at all. It holds the code and the program's HLO.

        A name that ends in .o, .a, .so or .wasm gets a C library instead, with its header beside it.
        `separate_weights` puts the weights in a file whose name is this one's and ".safetensors".
        """
        if self._save is None:
            raise HlowError("a program that runs on several ranks cannot be saved")
        with compiling():
            self._save(path, separate_weights)

    def __call__(self, *arguments: Any) -> Any:
        """One array, or a flat tuple if the program has several results."""
        results = self._runner.run_unchecked(arguments) if len(arguments) == self._direct_count else None
        if results is None:
            results = self._program.run_checked(arguments)
        return results[0] if len(results) == 1 else tuple(results)


class NamedFunctions(Executable):
    """Only its `functions` can be called."""

    def __init__(self, functions: Mapping[str, Executable], save: _Save | None) -> None:
        self.functions, self._save = MappingProxyType(dict(functions)), save
        self.fallbacks = tuple(each for function in functions.values() for each in function.fallbacks)

    @property
    def memory(self) -> Memory:
        return Memory(*map(max, zip(*(function.memory for function in self.functions.values()))))

    def __repr__(self) -> str:
        return f"<hlow executable with the functions {', '.join(self.functions)}>"

    def __call__(self, *arguments: Any) -> NoReturn:
        names = ", ".join(map(repr, self.functions))
        raise HlowError(f"this executable has named functions: call `.functions[name]` for one of {names}")


def with_own_state(make: Callable[[State], Executable], state: State) -> Executable:
    """What `make` gives for this state, able to make itself anew for another."""
    executable = make(state)
    executable.state, executable._on_state = state, partial(with_own_state, make)
    return executable


def program_of(executable: Executable) -> LoadedProgram:
    return executable._program


def origin_of(executable: Executable) -> Program:
    """The one function that it runs, with the back end and the settings that it was compiled for."""
    assert executable._origin
    return executable._origin
