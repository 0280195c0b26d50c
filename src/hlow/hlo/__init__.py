"""The HLO IR: types, shapes, instructions, the op table, builder, verifier and printer."""

from hlow.hlo.ir import Module


def _print_module(module: Module) -> str:
    from hlow.hlo.text.printer import print_module  # A run from the cache prints nothing.

    return print_module(module)


Module.printer = _print_module
