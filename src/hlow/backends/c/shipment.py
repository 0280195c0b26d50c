"""What goes into a library."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hlow.backends.interface import Backend, Export, Options, Signature, as_called
from hlow.hlo.ir import Implicit, Module
from hlow.hlo.sizes import Symbol
from hlow.readers.state import StateArray
from hlow.toolchain.tools import Piece


class Variant(NamedTuple):
    """A static module that has been through the passes, and the calls that it serves."""

    module: Module
    only_for: dict[Symbol, int]  # Empty if it serves every call.
    # If there are any, an s32 array with their values follows the state: among its arguments, or its results.
    takes_sizes: tuple[Symbol, ...] = ()
    gives_sizes: tuple[Symbol, ...] = ()


class ShippedFunction(NamedTuple):
    name: str  # "" for a lone function
    signature: Signature  # without the state; its dimensions may be sizes
    variants: list[Variant]  # A call runs the first that serves it.
    state: tuple[str, ...] = ()
    given_sizes: tuple[Symbol, ...] = ()  # by the caller, each within its symbol's range
    found_sizes: tuple[Symbol, ...] = ()  # those of the results that depend on the data

    @property
    def implicit(self) -> Implicit:
        """That of all its variants together."""
        each = [variant.module.implicit for variant in reversed(self.variants)]
        complaints = dict.fromkeys(complaint for x in each for complaint in x.complaints)
        return Implicit(any(x.takes_seed for x in each), tuple(complaints))

    @property
    def pinned(self) -> dict[int, int]:
        """For each array of the state, its number among the results -> that among the arguments."""
        _, _, parameters, results = self.signature
        return {len(results) + n: len(parameters) + n for n in range(len(self.state))}


class Shipment(NamedTuple):
    functions: list[ShippedFunction]
    state: tuple[StateArray, ...] = ()
    has_weights_file: bool = False

    @staticmethod
    def of(module: Module) -> Shipment:
        """One function of fixed shapes, from a module that has been through the passes."""
        signature = as_called(Signature.of(module), module.implicit)
        return Shipment([ShippedFunction("", signature, [Variant(module, {})])])

    @property
    def takes_seed(self) -> bool:
        return any(function.implicit.takes_seed for function in self.functions)

    @property
    def takes_sizes(self) -> bool:
        return any(function.given_sizes for function in self.functions)

    @property
    def gives_sizes(self) -> bool:
        return any(function.found_sizes for function in self.functions)

    @property
    def title(self) -> str:
        return ", ".join(function.name or function.signature.name for function in self.functions)


class ShippingBackend(Backend):
    """Its libraries may have several functions, state and sizes."""

    @abstractmethod
    def ship(self, shipment: Shipment, options: Options, request: Export) -> Mapping[str, Iterable[Piece]]:
        """The files, by suffix."""

    def export(self, module: Module, options: Options, request: Export) -> Mapping[str, bytes]:
        files = self.ship(Shipment.of(module), options, request)
        return {suffix: b"".join(pieces) for suffix, pieces in files.items()}


def without_state(signature: Signature, count: int) -> Signature:
    name, names, parameters, results = signature
    taken, given = len(parameters) - count, len(results) - count
    return Signature(name, names[:taken], parameters[:taken], results[:given])
