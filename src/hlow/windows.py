"""The compiler and its runtime need pthreads, `fork` and `flock`, which Windows lacks.

Importing `hlow` itself must still work there, since JAX does that in every process.
"""

import sys

from hlow.errors import HlowError

_MESSAGE = "on Windows, hlow needs WSL: install and run it there"


class Refusal:
    """For `sys.meta_path`. It stops every way in before the first import that would fail obscurely."""

    def find_spec(self, name: str, *place: object) -> None:
        if name == "hlow.cli":
            print(f"hlow: {_MESSAGE}", file=sys.stderr)
            sys.exit(2)
        if name in ("hlow.compiler", "hlow.backends", "hlow.runtime"):
            raise HlowError(_MESSAGE)
