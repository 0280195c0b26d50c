"""Readers of HLO text, HLO protos and StableHLO."""

from __future__ import annotations

from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.readers.source import Source, load


def parse(source: object) -> Module:
    """Read a program from a path, text, bytes, a Module or a `jax.stages.Lowered`.

    The form is told by the content. `str(module)` is HLO text that XLA reads.
    """
    if isinstance(source, Module):
        return source
    form, content, origin, constants, *_ = source if isinstance(source, Source) else load(source)
    if form == "functions":
        names = ", ".join(content)
        raise HlowError(f"{origin} holds several functions ({names}), so only hlow.compile can take it")
    if form == "each-size":
        raise content.refusal()
    if form == "hlo":
        from hlow.readers.hlo_text import read_hlo_text

        return _bound(read_hlo_text(content, origin), constants)
    if form == "saved":
        from hlow.readers.saved_form import read_saved_form

        return read_saved_form(content, constants, origin)
    if form == "proto":
        from hlow.readers.proto import read_proto

        return read_proto(content, origin)
    if form == "bytecode":
        from hlow.readers.bytecode import decode_bytecode

        content = decode_bytecode(content, origin)
    from hlow.readers.stablehlo import read_stablehlo

    return _bound(read_stablehlo(content, origin), constants)


def _bound(module: Module, constants: tuple[object, ...]) -> Module:
    if constants:
        from hlow.hlo.rewrite import bind_parameters

        return bind_parameters(module, dict(enumerate(constants)))
    return module
