"""What the back ends share whose code a C program calls directly."""

from __future__ import annotations

from collections.abc import Mapping

from hlow.backends.interface import Backend, Export, Options
from hlow.hlo.ir import Module


class LibraryBackend(Backend):
    """Its libraries may have several functions, state, sizes, and weights in a file: see `library.ship`."""

    follows_sizes = True

    def export(self, module: Module, options: Options, request: Export) -> Mapping[str, bytes]:
        from hlow.backends.cpu.standalone.library import library_files

        return library_files(module, self.machine, options, request)
