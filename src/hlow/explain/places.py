"""Says where an instruction is, in the module and in the user's source."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Sequence
from contextlib import suppress

from hlow.explain.words import some
from hlow.hlo.ir import Node

_MOST_SOURCE_BYTES = 1 << 21
_MOST_OPERANDS = 8


def source_lines(path: str) -> list[str]:
    """A module may name any file, so only Python is read."""
    with suppress(OSError, ValueError, SyntaxError):
        real = os.path.realpath(path)
        if real.endswith(".py") and os.path.isfile(real) and os.path.getsize(real) <= _MOST_SOURCE_BYTES:
            with tokenize.open(real) as file:
                return file.read().removesuffix("\n").split("\n")
    return []


def located(node: Node, within: Sequence[str] = ()) -> list[str]:
    operands = some([f"%{operand.name}" for operand in node.operands], _MOST_OPERANDS)
    lines = [f"  %{node.name} = {node.shape} {node.op.name}({node.attrs.get('number', operands)})"]
    if within:
        lines.append(f"  {', '.join(within)}")
    op_name, _, file, number = node.metadata or ("", "", "", 0)
    if file:
        lines.append(f"  at {file}:{number}" + f", in {op_name}" * bool(op_name))
        lines += [f"    {text.strip()}" for text in source_lines(file)[number - 1 : number]]
    elif op_name:
        lines.append(f"  in {op_name}")
    return lines
