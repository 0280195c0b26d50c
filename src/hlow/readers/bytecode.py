"""Decodes MLIR bytecode and StableHLO portable artifacts to text, with JAX.

MLIR may abort on damaged bytecode, so it runs in a process of its own: this file, as a script.
"""

from __future__ import annotations

import importlib.util
import subprocess
import sys

_SECONDS, _BYTES_PER_SECOND = 60, 1 << 20
_REFUSED = 3


def decode_bytecode(data: bytes, origin: str) -> str:
    from hlow.errors import HlowError

    if importlib.util.find_spec("jax") is None:
        raise HlowError(
            f"{origin} is MLIR bytecode, which hlow decodes with JAX. "
            "Install it with `pip install jax`, or pass StableHLO text"
        )
    limit = _SECONDS + len(data) // _BYTES_PER_SECOND
    command = [sys.executable, "-P", __file__, *sys.path]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        raise HlowError(f"{origin}: JAX did not decode this bytecode in {limit} seconds") from None
    except OSError as error:
        raise HlowError(f"{origin}: cannot start Python to decode this bytecode: {error}") from None
    if done.returncode:
        detail = (done.stdout if done.returncode == _REFUSED else done.stderr).decode(errors="replace")
        raise HlowError(
            f"{origin}: JAX cannot decode this MLIR bytecode; it is damaged, or from a newer version. "
            + " ".join(detail.split())[:300]
        )
    return done.stdout.decode(errors="replace")


def _decode(data: bytes) -> str:
    from jax.extend.mlir import deserialize_portable_artifact
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir.dialects import stablehlo

    with make_ir_context() as context:
        context.allow_unregistered_dialects = True
        # Bytecode with quantised types needs their dialect, which JAX loads only to convert an artifact.
        empty = stablehlo.serialize_portable_artifact_str("module {}", stablehlo.get_current_version())
        deserialize_portable_artifact(empty, context)
        module = deserialize_portable_artifact(data, context)
        return module.operation.get_asm(enable_debug_info=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    try:
        sys.stdout.buffer.write(_decode(sys.stdin.buffer.read()).encode(errors="replace"))
    except Exception as problem:
        print(problem)
        sys.exit(_REFUSED)
