"""The `compiler_options` of `jax.jit`. They are XLA's flags, so XLA says whether they are valid."""

from __future__ import annotations

import functools
from typing import Any

from hlow.errors import HlowError
from hlow.frameworks.jax.internals import private

_LAST_OPTION = "hlow_end_of_options"


@functools.lru_cache(maxsize=64)
def dump_flags_in(options: bytes) -> dict[str, str]:
    """Of a CompileOptionsProto. Its other flags mean nothing to hlow, but a misspelt one is still refused."""
    with private():
        from jax._src.lib import xla_client

        given = xla_client.CompileOptions.ParseFromString(options).env_option_overrides
    if given:
        _check(given)
    return {name: str(value) for name, value in given if name.startswith("xla_dump")}


@private()
def _check(given: list[tuple[str, Any]]) -> None:
    """XLA reads options only as it starts a compile, in order. An unknown last one keeps it from going on."""
    from jax._src.lib import xla_client
    from jax.errors import JaxRuntimeError
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir

    from hlow.compiler.partitioning.xla import private_client

    client, options = private_client(), xla_client.CompileOptions()
    options.env_option_overrides = [*given, (_LAST_OPTION, True)]
    with make_ir_context():
        module = ir.Module.parse("func.func @main() { return }")
        try:
            client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
        except JaxRuntimeError as error:
            if _LAST_OPTION not in str(error):
                complaint = str(error).removeprefix("INVALID_ARGUMENT: ")
                raise HlowError(f"in compiler_options: {complaint}") from None
