"""Short ways to write and run StableHLO in tests."""

import re

from hlow.hlo.verifier import verify
from hlow.readers.stablehlo import read_stablehlo
from hlow.reference import evaluate


def spell_out(text):
    """`<2xf32>` stands for `tensor<2xf32>`, and `s.add` for `stablehlo.add`."""
    text = re.sub(r"(?<!\w)<((?:[\d?]+x)*(?:complex<\w+>|[a-z]+\d\w*|index))>", r"tensor<\1>", text)
    return re.sub(r"(?<![\w.])s\.", "stablehlo.", text)


def read(text):
    module = read_stablehlo(spell_out(text), "test.mlir")
    verify(module)
    return module


def run(text, *arguments):
    return evaluate(read(text).entry, list(arguments))


def one_op(line, *operand_types):
    """A function of %a, %b, ... that returns the one result of `line`, whose type ends the line."""
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abcde", operand_types))
    result = line.split()[-1]
    return f"func.func @main({arguments}) -> {result} {{\n  %0 = {line}\n  return %0 : {result}\n}}\n"


def reprint(text, **options):
    """The same module as MLIR itself prints it."""
    from jax.interpreters import mlir

    return mlir.ir.Module.parse(text, mlir.make_ir_context()).operation.get_asm(**options)
