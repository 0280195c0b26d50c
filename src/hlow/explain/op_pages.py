"""An op's reference entry. `python -m hlow.explain.op_pages > docs/ops.md` writes them all."""

from __future__ import annotations

import itertools
import textwrap
from typing import NamedTuple

from hlow.explain.attribute_reference import attribute_meaning
from hlow.explain.instruction import Instructions, entry_for
from hlow.explain.numpy_form import numpy_form
from hlow.explain.op_reference import ENTRIES
from hlow.hlo import ops
from hlow.hlo.text.syntax import FIELDS

# The computations that the examples call.
EXAMPLE_CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
maximum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
greater { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=GT }
double { a = f32[] parameter(0)  ROOT c = f32[] add(a, a) }
is_small { a = f32[] parameter(0)  b = f32[] constant(9)  ROOT c = pred[] compare(a, b), direction=LT }
"""

_KINDS = {"pred": "booleans", "signed": "integers", "unsigned": "integers", "float": "floats"}

_INTRODUCTION = """# Op reference

`hlow explain OP` prints one of these entries, and `hlow explain 'INSTRUCTION'` takes an instruction apart. An
instruction reads `name = type[dimensions] op(operands), attributes`. The NumPy lines hold for ordinary
values: [Numerics](numerics.md) has the rules for rounding and for edge cases.

`python -m hlow.explain.op_pages > docs/ops.md` makes this page from the op table."""


class OpPage(NamedTuple):
    name: str
    text: str
    attributes: list[tuple[str, str]]
    example: str
    numpy: str | None


def _example(name: str) -> str:
    op, example = ops.BY_NAME.get(name), entry_for(name).example
    if not example and op and ops.ELEMENTWISE in op.traits:
        shape = "f32[4]" if "float" in op.kinds or not op.kinds else "s32[4]"
        example = f"{shape} {name}({', '.join(f'{shape} {x}' for x in 'xyz'[: op.arity])})"
    return example and f"r = {example}"


def op_page(name: str) -> OpPage:
    text, op = entry_for(name).summary, ops.BY_NAME.get(name)
    if op and op.kinds:
        *others, last = dict.fromkeys(_KINDS.get(kind, "complex numbers") for kind in op.kinds)
        text += f" For {', '.join(others)}{' and ' * bool(others)}{last}."
    if op and ops.OPAQUE in op.traits:
        text += " hlow reads and prints it, but does not run it."
    fields = () if op and ops.OPAQUE in op.traits else FIELDS.get(name, ())
    attributes = [(field.key, attribute_meaning(name, field.key) or "") for field in fields]
    numpy = None
    if example := _example(name):
        found = Instructions(f"{EXAMPLE_CALLEES}ENTRY main {{ {example} }}")
        numpy = numpy_form(found.call(*found.named("r")[0]))
    return OpPage(name, text, attributes, example, numpy)


def markdown() -> str:
    blocks = [_INTRODUCTION]
    for group, names in itertools.groupby(ENTRIES, lambda name: ENTRIES[name].group):
        blocks.append(f"## {group}")
        for page in map(op_page, names):
            blocks += [f"### {page.name}", textwrap.fill(page.text, 112, break_on_hyphens=False)]
            if page.example:
                numpy = "".join(f"\n# {line}" for line in (page.numpy or "").splitlines())
                blocks.append(f"```\n{page.example}{numpy}\n```")
            if page.attributes:
                blocks.append("\n".join(f"- `{key}`: {meaning}" for key, meaning in page.attributes))
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(markdown())
