"""What the back ends share whose code a C program calls directly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hlow.backends.c.shipment import Shipment, ShippingBackend
from hlow.backends.interface import Export, Options
from hlow.toolchain.tools import Piece


class LibraryBackend(ShippingBackend):
    follows_sizes = True

    def ship(self, shipment: Shipment, options: Options, request: Export) -> Mapping[str, Iterable[Piece]]:
        from hlow.backends.cpu.standalone.library import ship

        return ship(shipment, self.machine, options, request)
