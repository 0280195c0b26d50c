"""Partitions in a process of its own, since XLA may abort on text that JAX has not just made."""

from __future__ import annotations

import io
import json
import subprocess
import sys

from hlow.backends import container
from hlow.compiler.partitioning.records import Partitioned, Settings
from hlow.errors import HlowError

_REFUSED = 3
_SCRIPT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


def partition(text: str, settings: Settings) -> Partitioned:
    command = [sys.executable, "-c", _SCRIPT, json.dumps(settings), *sys.path]
    try:
        done = subprocess.run(command, input=text.encode(errors="replace"), capture_output=True, check=False)
    except OSError as error:
        raise HlowError(f"cannot start Python to partition it: {error}") from None
    if done.returncode == _REFUSED:
        raise HlowError(done.stdout.decode(errors="replace"))
    if done.returncode:
        raise HlowError(
            f"XLA's partitioner crashed: {' '.join(done.stderr.decode(errors='replace').split())[:300]}"
        )
    return Partitioned.of(container.from_bytes(done.stdout, "the partitioned program"))


def serve(settings: str) -> None:
    from hlow.compiler.partitioning import xla

    try:
        partitioned = xla.partition(sys.stdin.buffer.read().decode(), Settings(*json.loads(settings)))
    except HlowError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(_REFUSED)
    container.write(file := io.BytesIO(), partitioned.as_artifact())
    sys.stdout.buffer.write(file.getvalue())
