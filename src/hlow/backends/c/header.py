"""The parts of a library's header that are the same for every target."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from hlow.backends.c.names import comment_text
from hlow.backends.interface import Signature
from hlow.hlo import sizes
from hlow.hlo.dtypes import DType
from hlow.hlo.shapes import ArrayShape

OPENING = "Compiled by hlow: the program"

_FLOATS = {"f32": "float", "f64": "double"}


def _c_type(dtype: DType) -> str:
    if dtype.real.name in _FLOATS:
        return _FLOATS[dtype.real.name]
    return f"{'int' if dtype.kind == 'signed' else 'uint'}{8 * dtype.itemsize}_t"


def _encoding(dtype: DType) -> str:
    if dtype.is_complex:
        return "; each element is a real part, then an imaginary one"
    if dtype.is_narrow_float:
        return "; the raw bits"
    if dtype.kind == "pred":
        return "; 0 or 1"
    if dtype.kind == "token":
        return "; one byte, ignored"
    return "; in each byte's low bits" if dtype.bits < 8 else ""


def _arrays(signature: Signature) -> Iterator[tuple[str, str, ArrayShape]]:
    """Each array's name in C, its name in the program, and its shape."""
    for n, (label, shape) in enumerate(zip(signature.parameter_names, signature.parameters)):
        yield f"in{n}", label, shape
    for n, shape in enumerate(signature.results):
        yield f"out{n}", "", shape


def describe(array: str, label: str, shape: ArrayShape) -> str:
    called = f" ({comment_text(label)})" if label else ""
    dims = re.sub(r"([*]|//)", r" \1 ", str(list(shape.dims)))  # Spaces keep them from a comment's marks.
    return f"/* {array}{called}: {shape.dtype}{dims}{_encoding(shape.dtype)} */"


def shape_constants(name: str, signature: Signature) -> Iterator[str]:
    """What varies has no constant, but its greatest value has."""
    for array, label, shape in _arrays(signature):
        numbers = {
            "RANK": shape.rank,
            **{f"DIM{d}": size for d, size in enumerate(shape.dims)},
            "COUNT": shape.size,
            "BYTES": shape.nbytes,
        }
        yield describe(array, label, shape)
        for key, number in numbers.items():
            macro = f"{name}_{array}_{'MAX_' * isinstance(number, sizes.Size)}{key}".upper()
            yield f"#define {macro} {sizes.greatest(number)}"
        yield ""


def array_parameters(signature: Signature) -> list[str]:
    """A line of a prototype for each array."""
    return [
        f"    {'const ' if array.startswith('in') else ''}{_c_type(shape.dtype)} *{array},"
        for array, _, shape in _arrays(signature)
    ]


def comment(*paragraphs: str) -> list[str]:
    """Leaves out the empty ones."""
    text = "\n\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs if paragraph)
    return ["/*", *(f" * {line}".rstrip() for line in text.splitlines()), " */"]


def header_file(
    name: str,
    program_name: str,
    *,
    processor: str,
    link_flags: str,
    notes: Sequence[str],
    definitions: Sequence[str],
    declarations: Sequence[str],
) -> bytes:
    """`notes` are paragraphs for the opening comment; `definitions` and `declarations` are lines of C."""
    upper = name.upper()
    lines = [
        *comment(
            f"{OPENING} {comment_text(program_name)}, for {processor}.",
            f"Link with: {link_flags}" if link_flags else "",
            *notes,
        ),
        f"#ifndef HLOW_{upper}_H",
        f"#define HLOW_{upper}_H",
        "",
        "#include <stddef.h>",
        "#include <stdint.h>",
        "",
        f'#define {upper}_LINK_FLAGS "{link_flags}"',
        "",
        *definitions,
        "",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        "",
        *declarations,
        "",
        "#ifdef __cplusplus\n}\n#endif",
        "",
        "#endif",
    ]
    return "".join(f"{line}\n" for line in lines).encode()
